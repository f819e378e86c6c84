"""max, min and their gradients. A gradient's `dy` has the forward result's shape, or is a scalar."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import numpy as np

from polyops.codegen.formula import Formula, Named, Scope, Vectors
from polyops.codegen.simd import Value, constant, maximum, where
from polyops.core import dtypes, shapes
from polyops.core.annotations import Input, Like, Ties
from polyops.core.dtypes import FLOAT32, INT64, UINT64, DTypeLike
from polyops.core.errors import ArgumentError
from polyops.core.problem import Operand, Problem
from polyops.core.shapes import Axis
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Gradient, Op
from polyops.ops._samples import Sample, Sampler


@dataclass(frozen=True)
class Extremum(Formula):
    """The maximum, or the minimum as the maximum in reversed order. NaN wins."""

    least: bool = False

    max_count = 1

    def ordered(self, value: Value) -> Value:
        if not self.least:
            return value
        return -value if self.dtype.kind == "f" else ~value

    def keys(self, at: Scope) -> Vectors:
        return (self.ordered(at.x),)

    def larger(self, first: Value, second: Value) -> Value:
        return maximum(first, second, keep_nan=True)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"result": self.ordered(maxima[0])}


@dataclass(frozen=True)
class ExtremumGrad(Extremum):
    """It compares and counts in `dtype`, which may be an integer's. Only `dy` and its shares must be floats."""

    sum_count = 1

    @property
    def operand_dtype(self) -> np.dtype:
        return dtypes.as_float(self.dtype)

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {"splits": int(problem.options["ties"] == "split")}

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return (where(self.keys(at)[0] == maxima[0], constant(1, self.dtype), 0),)

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        return (where(old[0] == new[0], sums[0], 0),)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        share = row.dy / where(row.splits == 1, sums[0], 1)
        elsewhere = where(maxima[0].is_nan(), math.nan, constant(0, row.dy.dtype))
        return {"row_max": maxima[0], "share": share, "elsewhere": elsewhere}

    def outputs(self, at: Scope) -> Vectors:
        return (where(self.keys(at)[0] == at.row_max, at.share, at.elsewhere),)


def choosing(x: Operand, axis: Axis, keepdims: bool) -> tuple[shapes.Shape, shapes.Shape]:
    axes, rows = checks.reduction(x, axis, keepdims)
    if not all(x.shape[one] for one in axes):
        raise ArgumentError(f"x has shape {x.shape}, so axis={axis!r} holds nothing to choose from")
    return axes, rows


def _extremum(x: Operand, /, axis: Axis, keepdims: bool, dtype: DTypeLike, *, least: bool) -> Problem:
    axes, rows = choosing(x, axis, keepdims)
    result = checks.chosen_dtype(dtype, x.dtype, [FLOAT32] * (x.dtype in dtypes.FLOATS))
    return Problem(
        Extremum(dtypes.widened(x.dtype), least), x.shape, axes, (x,), (checks.row_result("result", rows, result),)
    )


def _extremum_grad(
    x: Operand, dy: Operand, /, axis: Axis, keepdims: bool, ties: str, dtype: DTypeLike, *, least: bool
) -> Problem:
    (axes, rows), (compute, result) = choosing(x, axis, keepdims), checks.float_dtypes(x, dtype)
    exact = x.dtype in (INT64, UINT64)  # integers above 2**53 that differ could tie as floats
    inputs, results = (replace(x, exact=exact), checks.per_row(dy, rows)), (checks.output(x.shape, result),)
    options = {"ties": checks.choice("ties", ties, get_args(Ties))}
    return Problem(ExtremumGrad(x.dtype if exact else compute, least), x.shape, axes, inputs, results, options)


def _sample_grad(draw: Sampler) -> Sample:
    return draw.on_axis(draw.normal(draw.rows), ties="all")


MAX_GRAD = Op("max_grad", partial(_extremum_grad, least=False), sample=_sample_grad)
MAX = Op("max", partial(_extremum, least=False), Gradient(MAX_GRAD, options={"ties": "split"}), Sampler.on_axis)
MIN_GRAD = Op("min_grad", partial(_extremum_grad, least=True), sample=_sample_grad)
MIN = Op("min", partial(_extremum, least=True), Gradient(MIN_GRAD, options={"ties": "split"}), Sampler.on_axis)


@MAX.public
def max(
    x: Input[Like],
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """The largest value over `axis`, or NaN if there is one. The maximum of nothing is an error.

    >>> ops.max([[1, 5], [3, 2]], axis=1)
    array([5, 3])
    """
    return dispatch((MAX, (axis, keepdims, dtype), device, backend), (x,), out)


@MAX_GRAD.public
def max_grad(
    x: Input[Like],
    dy: Array,
    axis: Axis = None,
    *,
    ties: Ties = "split",
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """`dy` at each maximum and 0 elsewhere; NaN for a row that holds one.

    `ties="split"` shares `dy` among equal maxima, and `ties="all"` gives each the whole.

    >>> ops.max_grad([1.0, 2.0, 2.0], 1.0)
    array([0. , 0.5, 0.5])
    """
    return dispatch((MAX_GRAD, (axis, keepdims, ties, dtype), device, backend), (x, dy), out)


@MIN.public
def min(
    x: Input[Like],
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """The smallest value over `axis`, or NaN if there is one. The minimum of nothing is an error.

    >>> ops.min([[1, 5], [3, 2]], axis=1)
    array([1, 2])
    """
    return dispatch((MIN, (axis, keepdims, dtype), device, backend), (x,), out)


@MIN_GRAD.public
def min_grad(
    x: Input[Like],
    dy: Array,
    axis: Axis = None,
    *,
    ties: Ties = "split",
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """`dy` at each minimum and 0 elsewhere; NaN for a row that holds one. `ties` is as in `max_grad`.

    >>> ops.min_grad([1.0, 1.0, 2.0], 1.0, ties="all")
    array([1., 1., 0.])
    """
    return dispatch((MIN_GRAD, (axis, keepdims, ties, dtype), device, backend), (x, dy), out)
