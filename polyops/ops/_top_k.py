"""The k highest values along an axis, with their indices, and the gradient of those values."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyops.codegen.selection.formula import BIN_WORDS, LONG_LIST, LONGEST_ROW, SHORT_LIST, SMALL_K, Selection
from polyops.codegen.selection.highest import Highest
from polyops.codegen.selection.ranked_row import RankedRow
from polyops.codegen.selection.ranking import Rank
from polyops.codegen.simd import Value, constant
from polyops.core import dtypes, shapes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import FLOAT32, INT32, INT64, DTypeLike
from polyops.core.errors import ArgumentError, ArgumentTypeError, AxisError
from polyops.core.problem import ArrayInfo, Operand, Problem, Role
from polyops.core.shapes import Axis, Shape
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Axes, Gradient, Op
from polyops.ops._samples import Sample, Sampler

LARGEST_K = 2048


@dataclass(frozen=True)
class TopK(Selection):
    @property
    def shared_words(self) -> int:
        return BIN_WORDS if self.list_size > SHORT_LIST else 0

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {**super().constants(problem), "k": problem.options["k"]}

    def select(self, row: RankedRow) -> None:
        team, emitter = row.team, row.team.emitter
        x, values, indices = map(team.operand, ("x", "values", "indices"))

        def write(place: Value, rank: Rank) -> None:
            bits = team.read(x, row.row, rank.column)  # a key has lost the sign of a zero
            bits = bits if values.dtype == x.dtype else emitter.encode(values, emitter.decode(x, bits))
            team.write(values, row.row, place, bits)
            team.write(indices, row.row, place, emitter.encode(indices, rank.column))

        Highest(row, row.last, row.scope.k.astype(INT32)).each(write)


@dataclass(frozen=True)
class TopKGrad(TopK):
    """It selects again, and so needs no indices that it would have to check."""

    def select(self, row: RankedRow) -> None:
        team, emitter = row.team, row.team.emitter
        dy, out = map(team.operand, ("dy", "out"))
        highest = Highest(row, row.last, row.scope.k.astype(INT32))
        with team.each(row.length) as column:  # x is read no more, so `out` may be x
            team.write(out, row.row, column, constant(0, out.bits))
        team.barrier()

        def scatter(place: Value, rank: Rank) -> None:
            upstream = emitter.decode(dy, team.read(dy, row.row, place))
            team.write(out, row.row, rank.column, emitter.encode(out, upstream))

        highest.each(scatter)


def selected_axis(x: Operand, axis: Axis) -> int:
    if len(axes := shapes.canonical_axes(axis, x.shape)) != 1:
        raise AxisError(f"needs one axis to choose along, but got axis={axis!r} of shape {x.shape}")
    if x.shape[axes[0]] > LONGEST_ROW:
        raise ArgumentError(f"{x.name} has shape {x.shape}, but a row may have at most 2**30 elements")
    return axes[0]


def _ranked(operand: Operand) -> Operand:
    return replace(operand, role=Role.RANKED, dims=tuple(range(len(operand.shape))))


def _problem(formula: type[TopK], x: Operand, axis: Axis, k: Any) -> tuple[Problem, Shape]:
    """A problem with no results yet, and the shape of the values."""
    along = selected_axis(x, axis)
    if (count := shapes.as_integer(k)) is None:
        raise ArgumentTypeError(f"k must be an int, not {k!r}")
    if not 0 <= count <= LARGEST_K:
        raise ArgumentError(f"k must be from 0 to {LARGEST_K}, not {k!r}")
    if count > x.shape[along]:
        raise ArgumentError(f"k={k!r} is more than axis={axis!r} of shape {x.shape} holds")
    selection = formula(dtypes.widened(x.dtype), list_size=SHORT_LIST if count <= SMALL_K else LONG_LIST)
    shape = (*x.shape[:along], count, *x.shape[along + 1 :])
    return Problem(selection, x.shape, (along,), (x,), (), {"k": count}), shape


def _top_k(x: Operand, /, axis: Axis, k: int, dtype: DTypeLike) -> Problem:
    problem, shape = _problem(TopK, x, axis, k)
    result = checks.chosen_dtype(dtype, x.dtype, [FLOAT32] * (x.dtype in dtypes.FLOATS))
    results = (
        Operand(name, ArrayInfo.contiguous(shape, own)) for name, own in (("values", result), ("indices", INT64))
    )
    return replace(problem, results=tuple(map(_ranked, results)))


def _top_k_grad(x: Operand, dy: Operand, /, axis: Axis, k: int, dtype: DTypeLike) -> Problem:
    problem, shape = _problem(TopKGrad, x, axis, k)
    upstream = _ranked(replace(checks.same_shape(dy, shape), exact=True))
    result = replace(checks.output(x.shape, checks.float_dtypes(x, dtype)[1]), exact=True)
    return replace(problem, inputs=(x, upstream), results=(result,))


def _sample(draw: Sampler) -> Sample:
    k = min(draw.shape[draw.axis], 300 if draw.options else 3)
    return Sample([draw.x], {"k": k, "axis": draw.axis})


def _sample_grad(draw: Sampler) -> Sample:
    sample, shape = _sample(draw), np.array(draw.shape)
    shape[draw.axis] = sample.keywords["k"]
    return replace(sample, arrays=[draw.x, draw.normal(tuple(shape))])


TOP_K_GRAD = Op("top_k_grad", _top_k_grad, sample=_sample_grad, axes=Axes.ONE)
TOP_K = Op("top_k", _top_k, Gradient(TOP_K_GRAD, ("y", "indices")), _sample, Axes.ONE)


@TOP_K.public
def top_k(
    x: Input[Like],
    k: int,
    axis: int = -1,
    *,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, Like]:
    """The `k` highest values along `axis`, highest first, and their int64 indices. `k` may be up to 2048.

    NaN is highest, and among equal values the lower index comes first. `out` is for the values.

    >>> ops.top_k([1.0, 5.0, 3.0, 5.0], 3)
    (array([5., 5., 3.]), array([1, 3, 2]))
    """
    return dispatch((TOP_K, (axis, k, dtype), device, backend), (x,), out)


@TOP_K_GRAD.public
def top_k_grad(
    x: Input[Like],
    dy: Array,
    k: int,
    axis: int = -1,
    *,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """Each of `dy`, which has the shape of `top_k`'s values, where that value came from; and 0 elsewhere.

    >>> ops.top_k_grad([1.0, 5.0, 3.0, 5.0], [10.0, 20.0, 30.0], 3)
    array([ 0., 10., 30., 20.])
    """
    return dispatch((TOP_K_GRAD, (axis, k, dtype), device, backend), (x, dy), out)
