"""argmax and argmin, as maxima of integers that hold an element's rank."""

import math
from dataclasses import dataclass, replace
from functools import partial

from polyops.codegen.formula import Formula, Index, Named, Scope, Vectors
from polyops.codegen.selection.ranking import key_of
from polyops.codegen.simd import Ramp, Value, where
from polyops.core import shapes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import INT64
from polyops.core.problem import Operand, Problem
from polyops.core.shapes import Axis
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Op
from polyops.ops._extrema import choosing
from polyops.ops._samples import Sampler

_LOW_WORD = 2**32 - 1


@dataclass(frozen=True)
class Ranking(Formula):
    least: bool = False

    max_count = 1

    def indices(self, problem: Problem) -> dict[str, Index]:
        reduced = shapes.contiguous_strides(tuple(problem.shape[axis] for axis in problem.axes), 1)
        strides = dict(zip(problem.axes, reduced, strict=True))
        return {"column": Index(tuple(strides.get(axis, 0) for axis in range(len(problem.shape))))}

    def key(self, at: Scope) -> Value:
        """NaN wins in either order."""
        if not self.least:
            return key_of(at.x).astype(INT64)
        return (key_of(-at.x) if at.x.dtype.kind == "f" else ~key_of(at.x)).astype(INT64)

    def column(self, at: Scope) -> Value:
        return at.column.value() if isinstance(at.column, Ramp) else at.column


@dataclass(frozen=True)
class PackedRank(Ranking):
    """For a key and a column of 32 bits each, which one maximum finds together."""

    def keys(self, at: Scope) -> Vectors:
        return ((self.key(at) << 32) + (_LOW_WORD - self.column(at)),)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"result": ~maxima[0] & _LOW_WORD}


@dataclass(frozen=True)
class TopKey(Ranking):
    carried = ("top",)

    def keys(self, at: Scope) -> Vectors:
        return (self.key(at),)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"top": maxima[0]}


@dataclass(frozen=True)
class FirstAtTop(Ranking):
    def keys(self, at: Scope) -> Vectors:
        return (where(self.key(at) == at.top, -self.column(at), self.lowest),)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"result": -maxima[0]}


def _position(x: Operand, /, axis: Axis, keepdims: bool, *, least: bool) -> Problem:
    axes, rows = choosing(x, axis, keepdims)
    formula: Formula = PackedRank(INT64, least)
    if x.dtype.itemsize > 4 or math.prod(x.shape[one] for one in axes) > _LOW_WORD:
        formula = FirstAtTop(INT64, least, earlier_rounds=(TopKey(INT64, least),))
    inputs, results = (replace(x, exact=True),), (checks.row_result("result", rows, INT64),)
    return Problem(formula, x.shape, axes, inputs, results, is_batch_invariant=False)  # no order changes a maximum


ARGMAX = Op("argmax", partial(_position, least=False), sample=Sampler.on_axis, is_discrete=True)
ARGMIN = Op("argmin", partial(_position, least=True), sample=Sampler.on_axis, is_discrete=True)


@ARGMAX.public
def argmax(
    x: Input[Like],
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
) -> Like:
    """The int64 position of the first largest value over `axis`, or of the first NaN if there is one.

    Over several axes, or all of them, positions count in C order.

    >>> ops.argmax([[1, 5, 5], [3, 2, 0]], axis=1)
    array([1, 0])
    """
    return dispatch((ARGMAX, (axis, keepdims), device, backend), (x,), out)


@ARGMIN.public
def argmin(
    x: Input[Like],
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
) -> Like:
    """As `argmax`, for the smallest value. A NaN wins here too.

    >>> ops.argmin([[1, 5, 1], [3, 2, 0]], axis=1)
    array([0, 2])
    """
    return dispatch((ARGMIN, (axis, keepdims), device, backend), (x,), out)
