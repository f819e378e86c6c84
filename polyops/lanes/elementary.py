"""exp2 and log1p in plain arithmetic: libm's versions do not vectorise, and differ between devices."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from polyops.dtypes import FLOAT32, FLOAT64, INT32, INT64
from polyops.lanes.target import target
from polyops.lanes.value import Value, constant, fma, where

LN2 = math.log(2)
LOG2E = 1 / LN2

# Degrees that leave the approximation's error at about one rounding.
_EXP2_DEGREE = {FLOAT32: 5, FLOAT64: 11}
_ATANH_TERMS = {FLOAT32: 4, FLOAT64: 10}
_SIGNED_BITS = {FLOAT32: INT32, FLOAT64: INT64}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


@functools.cache
def _exp2_coefficients(degree: int) -> list[float]:
    """A near-minimax polynomial for 2**r on [-1/2, 1/2] whose value at 0 is exactly 1.

    It is the Taylor series of (2**r - 1) / r with its highest Chebyshev terms taken out.
    """
    series = [LN2 ** (k + 1) / math.factorial(k + 1) / 2**k for k in range(degree + 8)]
    chebyshev = np.polynomial.chebyshev
    economised = chebyshev.cheb2poly(chebyshev.poly2cheb(series)[:degree])
    return [1.0, *(float(c) * 2**k for k, c in enumerate(economised))]


def exp2(power: Value, may_overflow: bool = False) -> Value:
    """2**power: exactly 1 at 0, and exactly 0 at -inf and wherever the result would be subnormal."""
    if (result := target().hardware_exp2(power)) is not None:
        return result
    info = np.finfo(power.dtype)
    bias = info.maxexp - 1
    power = where(power < -bias, -bias, power)  # this way round, NaN gets through
    if may_overflow:
        power = where(power > bias + 1, bias + 1, power)
    # Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    rounder = 1.5 * 2.0**info.nmant + bias
    rounded = power + rounder
    scale = (rounded.view(_SIGNED_BITS[power.dtype]) << info.nmant).view(power.dtype)
    return _polynomial(power - (rounded - rounder), _exp2_coefficients(_EXP2_DEGREE[power.dtype])) * scale


def log1p(x: Value) -> Value:
    """log(1 + x), with full relative precision near 0. 1 + x must not be subnormal."""
    dtype, mantissa_bits = x.dtype, np.finfo(x.dtype).nmant
    whole = x + 1
    bits = whole.view(_SIGNED_BITS[dtype])
    root_half = int(np.array(math.sqrt(0.5), dtype).view(bits.dtype))
    exponent = (bits - root_half) >> mantissa_bits
    fraction = (bits - (exponent << mantissa_bits)).view(dtype) - 1
    fraction = where(exponent == 0, x, fraction)  # x still has the digits that adding 1 lost
    ratio = fraction * (fraction + 2).reciprocal()
    series = _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(_ATANH_TERMS[dtype] + 1)])
    result = fma(exponent.astype(INT32).astype(dtype), LN2, series * ratio)
    special = where(whole == 0, -math.inf, where(whole < 0, math.nan, whole))
    return where((whole > 0) & (whole < math.inf), result, special)
