"""expm1, tanh, expit and erf. Near 0, where an exponential's digits would cancel, a polynomial stands in for it."""

import functools
import math
from collections.abc import Callable

import numpy as np

from polyops.codegen.simd.elementary import LN2, LOG2E, exp, exp2, log_of_normal
from polyops.codegen.simd.target import target
from polyops.codegen.simd.value import Value, branch, fma, minimum, where
from polyops.core.dtypes import FLOAT32, FLOAT64

# The polynomials' numbers of terms, which leave an error of about one rounding.
_EXPM1_TERMS = {FLOAT32: 6, FLOAT64: 12}
_TANH_TERMS = {FLOAT32: 4, FLOAT64: 10}
_WIDE_TANH_TERMS = {FLOAT32: 6, FLOAT64: 14}  # from -1 to 1
_ERF_TERMS = {FLOAT32: 6, FLOAT64: 12}
_ERFC_TERMS = {FLOAT32: 8, FLOAT64: 18}
_ERF_IS_ONE_FROM = {FLOAT32: 4.0, FLOAT64: 6.0}
_EXPM1_NEAR, _TANH_NEAR, _ERF_NEAR = 0.5, 0.55, 0.9

Real = Callable[[float], float]


@functools.cache
def _fitted(function: Real, weight: Real, low: float, high: float, terms: int) -> list[float]:
    """The polynomial nearest to a function on an interval, where an error counts as much as `weight` says."""
    points = low + (high - low) * (np.polynomial.chebyshev.chebpts1(400) + 1) / 2
    values, weights = ([apply(point) for point in points] for apply in (function, weight))
    series = np.polynomial.Chebyshev.fit(points, values, terms - 1, rcond=1e-20, w=weights)
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def _expm1_rest(x: float) -> float:
    return (math.expm1(x) / x - 1) / x


def expm1(x: Value) -> Value:
    rest = target().polynomial(x, _fitted(_expm1_rest, abs, -_EXPM1_NEAR, _EXPM1_NEAR, _EXPM1_TERMS[x.dtype]))
    return where(abs(x) < _EXPM1_NEAR, x * fma(x, rest, 1), exp(x) - 1)


def _tanh_rest(square: float) -> float:
    return (math.tanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def tanh(x: Value) -> Value:
    square = x * x
    rest = target().polynomial(square, _fitted(_tanh_rest, abs, 0, _TANH_NEAR**2, _TANH_TERMS[x.dtype]))
    far = fma((exp2(x, 2 * LOG2E, may_overflow=True) + 1).reciprocal(), -2, 1)
    return where(square < _TANH_NEAR**2, x * fma(square, rest, 1), far)


def tanh_and_slope(x: Value, may_branch: bool) -> tuple[Value, Value]:
    """tanh(x) and 1 - tanh(x)**2, each with full relative precision, for an x that is mostly between -1 and 1.

    With `may_branch`, a vector that lies wholly there takes no exponential and no reciprocal. The bits are the same.
    """
    square = x * x
    near = x * fma(square, target().polynomial(square, _fitted(_tanh_rest, abs, 0, 1, _WIDE_TANH_TERMS[x.dtype])), 1)
    near_slope, is_far = fma(-near, near, 1), square > 1

    def anywhere() -> tuple[Value, Value]:
        decay = exp2(-abs(x), 2 * LOG2E)
        shortfall = decay * fma(decay, 0.5, 0.5).reciprocal()  # 1 - abs(tanh(x))
        far = where(x < 0, shortfall - 1, 1 - shortfall)
        return where(is_far, far, near), where(is_far, shortfall * (2 - shortfall), near_slope)

    return branch(~is_far.any(), lambda: (near, near_slope), anywhere) if may_branch else anywhere()


def log_away_from_one(x: Value) -> Value:
    """For a positive, normal x. Near 1 a GPU's error is small only in absolute terms, which spares it a polynomial."""
    log2 = target().hardware_log2(x)
    return log_of_normal(x) if log2 is None else log2 * LN2


def expit(x: Value) -> Value:
    """A GPU's error grows to 4e-6 in the far negative tail, which spares a gated activation half its instructions."""
    quick = target().hardware_exp2(x, -LOG2E)
    return ((exp(-x) if quick is None else quick) + 1).reciprocal()


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erfc_beyond(distance: float) -> float:
    return math.erfc(_ERF_NEAR + distance)


def _log_erfc_beyond(distance: float) -> float:
    return math.log(_erfc_beyond(distance))


def _erfc_weight(distance: float) -> float:
    """erf hardly depends on a tiny erfc, but the fit must not run wild there."""
    return _erfc_beyond(distance) + 1e-9


def erf(x: Value) -> Value:
    near = x * target().polynomial(x * x, _fitted(_erf_over_x, _erf_over_x, 0, _ERF_NEAR**2, _ERF_TERMS[x.dtype]))
    reach = _ERF_IS_ONE_FROM[x.dtype] - _ERF_NEAR
    distance = minimum(abs(x) - _ERF_NEAR, reach)
    log_erfc = target().polynomial(distance, _fitted(_log_erfc_beyond, _erfc_weight, 0, reach, _ERFC_TERMS[x.dtype]))
    far = 1 - exp2(log_erfc, LOG2E)
    return where(abs(x) >= _ERF_NEAR, where(x < 0, -far, far), near)
