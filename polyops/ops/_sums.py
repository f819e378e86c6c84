"""sum, mean, sum_squares and their gradients. A gradient's `dy` has the forward result's shape, or is a scalar."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from polyops.codegen.formula import Formula, Named, Scope, Vectors
from polyops.codegen.simd import Value, fma
from polyops.core import dtypes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64, DTypeLike
from polyops.core.problem import Operand, Problem
from polyops.core.shapes import Axis
from polyops.core.symbolic import larger
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Gradient, Op
from polyops.ops._samples import Sampler


@dataclass(frozen=True)
class Averaging(Formula):
    """A formula that may divide by the row's length. A plain sum divides by 1, and shares the kernel."""

    squares: bool = False
    averages: bool = field(default=False, compare=False, repr=False)

    def count(self, problem: Problem) -> int:
        return problem.length if self.averages else 1

    def term(self, at: Scope) -> Value:
        return at.x * at.x if self.squares else at.x


@dataclass(frozen=True)
class Sum(Averaging):
    @property
    def sum_count(self) -> int:
        return 1

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {"count": 1.0 * self.count(problem)}

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return (self.term(at),)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        # Some kernels pad a sum with zeros and others do not. Adding one more gives them all the same sign.
        return {"result": (sums[0] + 0) / row.count if self.dtype.kind == "f" else sums[0]}


@dataclass(frozen=True)
class ExactSum(Sum):
    """Integers with a float result. Their high and low 32 bits are summed apart, so that nothing wraps."""

    sum_count = 2
    sum_dtype = INT64

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        term = self.term(at)
        low = (term.view(INT64) << 32) >> 32  # signed, so that small negative numbers have no high part
        return (term >> 32).view(INT64) - (low >> 63), low

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        high, low = sums[0] + (sums[1] >> 32), sums[1] & 0xFFFFFFFF
        return {"result": fma(high.astype(FLOAT64), 2.0**32, low) / row.count}


@dataclass(frozen=True)
class SumGrad(Averaging):
    is_elementwise = True

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {"factor": (2 if self.squares else 1) / larger(self.count(problem), 1)}

    def outputs(self, at: Scope) -> Vectors:
        factor = at.dy * at.factor
        return (factor * at.x if self.squares else factor,)


def _total(
    x: Operand, /, axis: Axis, keepdims: bool, average: bool, dtype: DTypeLike, *, squares: bool = False
) -> Problem:
    (axes, rows), average = checks.reduction(x, axis, keepdims), checks.flag("average", average)
    if x.dtype in dtypes.FLOATS:
        compute, result = checks.float_dtypes(x, dtype)
    else:  # as NumPy has it
        compute = UINT64 if x.dtype.kind == "u" else INT64
        default, others = (FLOAT64, (FLOAT32,)) if average else (compute, (*dtypes.INTEGERS, FLOAT32, FLOAT64))
        result = checks.chosen_dtype(dtype, default, others)
        if squares and x.dtype.itemsize == 8 and result.kind == "f":  # a float result must not wrap, and these would
            compute = FLOAT64
    formula = (ExactSum if compute.kind != "f" and result.kind == "f" else Sum)(compute, squares, average)
    options = {"average": average} if squares else {}  # a plug-in's kernel gets only the public keywords
    return Problem(formula, x.shape, axes, (x,), (checks.row_result("result", rows, result),), options)


def _total_grad(
    x: Operand, dy: Operand, /, axis: Axis, keepdims: bool, average: bool, dtype: DTypeLike, *, squares: bool = False
) -> Problem:
    (axes, rows), (compute, result) = checks.reduction(x, axis, keepdims), checks.float_dtypes(x, dtype)
    formula = SumGrad(compute, squares, checks.flag("average", average))
    inputs, options = (*[x] * squares, checks.per_row(dy, rows)), {"average": formula.averages} if squares else {}
    return Problem(formula, x.shape, axes, inputs, (checks.output(x.shape, result),), options)


SUM_GRAD = Op("sum_grad", _total_grad, sample=lambda draw: draw.on_axis(draw.normal(draw.rows)))
SUM = Op("sum", _total, Gradient(SUM_GRAD, reads_input=False), Sampler.on_axis)
MEAN_GRAD = Op("mean_grad", _total_grad, sample=SUM_GRAD.sample)
MEAN = Op("mean", _total, Gradient(MEAN_GRAD, reads_input=False), Sampler.on_axis)
SUM_SQUARES_GRAD = Op(
    "sum_squares_grad",
    partial(_total_grad, squares=True),
    sample=lambda draw: draw.on_axis(draw.normal(draw.rows), average=True),
)
SUM_SQUARES = Op(
    "sum_squares", partial(_total, squares=True), Gradient(SUM_SQUARES_GRAD), lambda draw: draw.on_axis(average=True)
)


@SUM.public
def sum(
    x: Input[Like],
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """The sum over `axis`, in an order that does not depend on the number of threads. Of nothing it is 0.

    Integers and booleans give int64 (uint64 if unsigned), or any integer `dtype`, exact modulo its range.

    >>> ops.sum([[1, 2], [3, 4]], axis=0)
    array([4, 6])
    """
    return dispatch((SUM, (axis, keepdims, False, dtype), device, backend), (x,), out)


@SUM_GRAD.public
def sum_grad(
    x: Input[Like],
    dy: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """`dy` spread over the shape of `x`, whose values are not read.

    >>> ops.sum_grad(np.zeros(3), 2.0)
    array([2., 2., 2.])
    """
    return dispatch((SUM_GRAD, (axis, keepdims, False, dtype), device, backend), (x, dy), out)


@MEAN.public
def mean(
    x: Input[Like],
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """sum(x) / n over `axis`. Of nothing it is NaN.

    Integers and booleans are summed exactly, without wrapping, and give float64.

    >>> ops.mean([[1, 2], [3, 4]], axis=1)
    array([1.5, 3.5])
    """
    return dispatch((MEAN, (axis, keepdims, True, dtype), device, backend), (x,), out)


@MEAN_GRAD.public
def mean_grad(
    x: Input[Like],
    dy: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """dy / n spread over the shape of `x`, whose values are not read.

    >>> ops.mean_grad(np.zeros(4), 2.0)
    array([0.5, 0.5, 0.5, 0.5])
    """
    return dispatch((MEAN_GRAD, (axis, keepdims, True, dtype), device, backend), (x, dy), out)


@SUM_SQUARES.public
def sum_squares(
    x: Input[Like],
    axis: Axis = None,
    *,
    average: bool = False,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """sum(x * x) over `axis`, divided by n if `average`. Of nothing it is 0, or NaN as an average.

    Integers follow `sum`, or `mean` as an average. For a float result, 64-bit integers are squared as floats.

    >>> ops.sum_squares([3.0, 4.0])
    np.float64(25.0)
    """
    return dispatch((SUM_SQUARES, (axis, keepdims, average, dtype), device, backend), (x,), out)


@SUM_SQUARES_GRAD.public
def sum_squares_grad(
    x: Input[Like],
    dy: Array,
    axis: Axis = None,
    *,
    average: bool = False,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """2 * x * dy, divided by n if `average`.

    >>> ops.sum_squares_grad([3.0, 4.0], 1.0)
    array([6., 8.])
    """
    return dispatch((SUM_SQUARES_GRAD, (axis, keepdims, average, dtype), device, backend), (x, dy), out)
