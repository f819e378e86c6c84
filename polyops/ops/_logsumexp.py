"""logsumexp, with or without weights, and its gradient."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyops.codegen.formula import Named, Scope, Vectors
from polyops.codegen.simd import LN2, LOG2E, Value, constant, exp2, fma, log1p, where
from polyops.core import dtypes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DTypeLike
from polyops.core.problem import Operand, Problem
from polyops.core.shapes import Axis
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Gradient, Op
from polyops.fusion.traced import unsupported, without_gradient
from polyops.ops._exponential import Exponential, Logarithmic, finite_base
from polyops.ops._softmax import Softmax
from polyops.ops._traced import as_float, with_dtype


@dataclass(frozen=True)
class LogSumExp(Logarithmic):
    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        is_max = self.keys(at)[0] == maxima[0]  # the exponential of +inf is NaN, which must not spread here
        return where(is_max, 0, at.exps[0]), where(is_max, constant(1, self.dtype), 0)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        rest, ties = sums
        return {"result": maxima[0] + log1p(rest + (ties - 1))}


@dataclass(frozen=True)
class LogSumExpGrad(Softmax):
    """dy * softmax(x), and 0 where the sum of exponentials is 0."""

    sum_count = 1

    def kept_terms(self, at: Scope) -> Vectors:
        return ()

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"inverse": where(sums[0] == 0, 0, row.dy * sums[0].reciprocal())}


_LOWERING_ROOT = 2.0**-10  # its fourth power leaves room for 2**40 terms of the largest size


def _times_fourth_power(value: Value, root: Value | float) -> Value:
    """Each product lies between `value` and the result, so none leaves the range unless the result does."""
    return value * root * root * root * root


def _is_finite(value: Value) -> Value:
    return abs(value) < math.inf


def _binary_exponent(value: Value) -> Value:
    info = np.finfo(value.dtype)
    return (abs(value).view(INT32 if value.dtype == FLOAT32 else INT64) >> info.nmant) - (info.maxexp - 1)


def _power_of_two(exponent: Value, dtype: np.dtype) -> Value:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(dtype)


@dataclass(frozen=True)
class Weighted(Exponential):
    """Adds b * exp(x - maximum), the maxima's terms apart from the rest. A zero in `b` masks its element.

    A term may be in range although its exponential is not, and the sum may be out of range although its logarithm
    is not. So the exponential is taken as a fourth root, which multiplies `b` four times, and each sum is kept twice:
    scaled up, where it may overflow, and scaled down, where small terms are lost.
    """

    weighted: bool = True
    signed: bool = False

    sum_count = 4

    @property
    def raising_root(self) -> float:
        return 2.0 ** (np.finfo(self.dtype).maxexp // 4 - 2)

    def kept(self, at: Scope, value: Value, otherwise: float) -> Value:
        value = super().kept(at, value, otherwise)
        return where(at.b != 0, value, otherwise) if self.weighted else value

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        return (exp2(keys[0] - finite_base(maxima[0]), LOG2E / 4),)

    def in_both_scales(self, b: Value, root: Value) -> Vectors:
        return _times_fourth_power(b, root * self.raising_root), _times_fourth_power(b, root * _LOWERING_ROOT)

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        (key,), (row_max,) = self.keys(at), maxima
        b = super().kept(at, at.b if self.weighted else constant(1, self.dtype), 0)
        # Infinite terms stay infinite, so that two of opposite sign give NaN whatever their weights.
        scaled = self.in_both_scales(b, where(key == math.inf, math.inf, at.exps[0]))
        return *(where(key == row_max, 0, term) for term in scaled), *(
            where(key == row_max, term, 0) for term in scaled
        )

    def usable(self, sums: Vectors) -> tuple[Value, Value, Value]:
        """The sums of the rest and of the maxima in the better scale, and the fourth root that undoes that scale."""
        raised_rest, lowered_rest, raised_ties, lowered_ties = sums
        # Large maxima that cancel overflow on the way, and leave a rest that may be tiny.
        raised_ties = where(~_is_finite(raised_ties) & (lowered_ties == 0), 0, raised_ties)
        fits = _is_finite(raised_rest + raised_ties)
        root = where(fits, 1 / self.raising_root, constant(1 / _LOWERING_ROOT, self.dtype))
        return where(fits, raised_rest, lowered_rest), where(fits, raised_ties, lowered_ties), root

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        rest, ties, root = self.usable(sums)
        (factor,), total = self.exps(row, old, new), rest + ties
        raised = _times_fourth_power(total, factor * (root * self.raising_root))
        lowered = _times_fourth_power(total, factor * (root * _LOWERING_ROOT))
        return tuple(where(old[0] == new[0], *pair) for pair in zip(sums, (raised, lowered, 0, 0), strict=True))


@dataclass(frozen=True)
class WeightedLogSumExp(Weighted):
    def log_of_sum(self, rest: Value, ties: Value, root: Value) -> Value:
        """The logarithm of a sum that is not negative. Beside maxima that weigh 1, the rest keeps its digits."""
        total = rest + ties
        exponent = _binary_exponent(total) >> 2
        fraction = _times_fourth_power(total, _power_of_two(-exponent, self.dtype))
        exponent += _binary_exponent(root)
        rest, ties = (_times_fourth_power(value, root) for value in (rest, ties))
        near_one = (abs(ties - 1) < 0.5) & (abs(rest) < 0.25)
        log = log1p(where(near_one, (ties - 1) + rest, fraction - 1))
        return where(near_one, log, fma(exponent.astype(INT32).astype(self.dtype), 4 * LN2, log))

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        (row_max,) = maxima
        # Under a maximum of -inf every term is b * 0.
        rest, ties, root = self.usable(tuple(where(row_max == -math.inf, value * 0, value) for value in sums))
        total = rest + ties
        negative = total < 0
        result = row_max + self.log_of_sum(where(negative, -rest, rest), where(negative, -ties, ties), root)
        if not self.signed:
            return {"result": where(negative, math.nan, result)}
        return {"result": result, "sign": where(negative, -1, where(total > 0, 1, total + 0.0))}


@dataclass(frozen=True)
class WeightedLogSumExpGrad(Weighted):
    """dy * b * exp(x) / sum(b * exp(x))"""

    reuses_exps = True

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        (row_max,) = maxima
        rest, ties, root = self.usable(sums)
        # The sum's inverse may be out of range, so its power of two joins the exponential's root.
        shrink = _power_of_two(-(_binary_exponent(rest + ties) >> 2), self.dtype)
        inverse = where(row_max == math.inf, math.nan, row.dy / _times_fourth_power(rest + ties, shrink))
        return {"inverse": where((row_max == -math.inf) & (rest + ties == 0), 0, inverse), "shrink": shrink / root}

    def outputs(self, at: Scope) -> Vectors:
        return (self.kept(at, _times_fourth_power(at.b, at.exps[0] * at.shrink) * at.inverse, 0),)


def _logsumexp(
    x: Operand,
    where: Operand | None,
    b: Operand | None,
    /,
    axis: Axis,
    keepdims: bool,
    return_sign: bool,
    dtype: DTypeLike,
) -> Problem:
    axes, rows = checks.reduction(x, axis, keepdims)
    inputs, signed = (x, *checks.mask(where, x.shape)), checks.flag("return_sign", return_sign)
    if b is None and not signed:
        compute, result = checks.float_dtypes(x, dtype)
        return Problem(
            LogSumExp(compute, where is not None), x.shape, axes, inputs, (checks.row_result("result", rows, result),)
        )
    # With weights the result may have any float dtype, and is computed in one that holds them too.
    compute, result = checks.float_dtypes(x, None)
    result = checks.chosen_dtype(dtype, result, dtypes.FLOATS)
    if result == FLOAT64 or (b is not None and b.dtype == FLOAT64):
        compute = FLOAT64
    inputs += (checks.broadcast(b, x.shape),) if b is not None else ()
    results = (checks.row_result("result", rows, result), *[checks.row_result("sign", rows, result, True)] * signed)
    return Problem(
        WeightedLogSumExp(compute, where is not None, False, b is not None, signed), x.shape, axes, inputs, results
    )


def _logsumexp_grad(
    x: Operand,
    dy: Operand,
    where: Operand | None,
    b: Operand | None,
    /,
    axis: Axis,
    keepdims: bool,
    return_sign: bool,
    dtype: DTypeLike,
) -> Problem:
    forward = _logsumexp(x, where, b, axis, keepdims, return_sign, dtype)
    formula = (LogSumExpGrad if b is None else WeightedLogSumExpGrad)(forward.compute, where is not None)
    inputs = (x, checks.per_row(dy, forward.results[0].shape), *forward.inputs[1:])
    return Problem(formula, x.shape, forward.axes, inputs, (checks.output(x.shape, forward.results[0].dtype),))


def _expand(x: Any, mask: Any, b: Any, axis: Axis, keepdims: bool, return_sign: bool, dtype: DTypeLike) -> Any:
    if b is not None or return_sign:
        raise unsupported("b= or return_sign=True")
    z = as_float(x) if mask is None else np.where(mask, as_float(x), -np.inf)
    kept_max, row_max = (without_gradient(z.max(axis, keepdims=keeps)) for keeps in (True, keepdims))
    z = np.where(kept_max == -np.inf, without_gradient(z), z)  # such a row's gradient is 0, and not NaN
    result = row_max + np.log(np.exp(z - kept_max).sum(axis, keepdims=keepdims))
    return with_dtype(np.where(np.isinf(row_max), row_max, result), x, dtype)


LOGSUMEXP_GRAD = Op(
    "logsumexp_grad", _logsumexp_grad, sample=lambda draw: draw.on_axis(draw.normal(draw.rows), where=draw.mask())
)
# The sign is constant almost everywhere, so its upstream gradient goes unused.
LOGSUMEXP = Op(
    "logsumexp",
    _logsumexp,
    Gradient(LOGSUMEXP_GRAD, ("y", "sign")),
    lambda draw: draw.on_axis(where=draw.mask()),
    expand=_expand,
)


@LOGSUMEXP.public
def logsumexp(
    x: Input[Like],
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: Array = None,
    b: Array = None,
    return_sign: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like | Any:
    """log(sum(b * exp(x))) over `axis`, without overflow, of the elements where `where` is True.

    Of nothing, or of only -inf, it is -inf. With a +inf it is +inf, and with a NaN it is NaN.

    The weights `b` broadcast to the shape of `x`, and default to 1. What lies under a zero weight affects
    nothing. A negative sum gives NaN; with `return_sign` the results are log(abs(sum)) and the sum's sign:
    1, 0, -1 or NaN. With weights, `dtype` may be any float dtype, and float64 ones are summed in float64.

    >>> ops.logsumexp([1000.0, 1000.0]).round(6)
    np.float64(1000.693147)
    >>> ops.logsumexp([1000.0, 1000.0, np.nan], b=[1, -2, 0], return_sign=True)
    (np.float64(1000.0), np.float64(-1.0))
    """
    return dispatch((LOGSUMEXP, (axis, keepdims, return_sign, dtype), device, backend), (x, where, b), out)


@LOGSUMEXP_GRAD.public
def logsumexp_grad(
    x: Input[Like],
    dy: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: Array = None,
    b: Array = None,
    return_sign: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """dy * softmax(x), where `dy` has the shape of `logsumexp`'s result or is a scalar.

    It is 0 for masked elements and for a row of only -inf, and NaN for a row holding NaN or +inf.

    With weights it is dy * b * exp(x) / sum(b * exp(x)): 0 under a zero weight, and not finite where the
    terms cancel exactly. `return_sign` is accepted, as the forward op's keywords are, and changes nothing.

    >>> ops.logsumexp_grad([0.0, np.log(3)], 2.0)
    array([0.5, 1.5])
    >>> ops.logsumexp_grad([0.0, 0.0], 1.0, b=[3, -1])
    array([ 1.5, -0.5])
    """
    return dispatch((LOGSUMEXP_GRAD, (axis, keepdims, return_sign, dtype), device, backend), (x, dy, where, b), out)
