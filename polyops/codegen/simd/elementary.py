"""Exponentials and logarithms from a GPU's instructions or plain arithmetic.

libm's do not vectorise, and differ by device.
"""

import functools
import math

import numpy as np

from polyops.codegen.simd.target import target
from polyops.codegen.simd.value import Value, agree, branch, constant, fma, maximum, minimum, where
from polyops.core.dtypes import FLOAT32, FLOAT64, INT32, INT64

LN2 = math.log(2)
LOG2E = 1 / LN2
# What rounding to each dtype takes from log2(e).
_LOG2E_REST = {FLOAT32: LOG2E - float(np.float32(LOG2E)), FLOAT64: 2.0355273740931033e-17}

# Degrees that leave the approximation's error at about one rounding.
_EXP2_DEGREE = {FLOAT32: 5, FLOAT64: 11}
_ATANH_TERMS = {FLOAT32: 6, FLOAT64: 12}
_SIGNED_BITS: dict[np.dtype, np.dtype] = {FLOAT32: INT32, FLOAT64: INT64}


@functools.cache
def _exp2_coefficients(degree: int) -> list[float]:
    """A near-minimax polynomial for 2**r on [-1/2, 1/2] whose value at 0 is exactly 1.

    It is the Taylor series of (2**r - 1) / r with its highest Chebyshev terms taken out.
    """
    series = [LN2 ** (k + 1) / math.factorial(k + 1) / 2**k for k in range(degree + 8)]
    chebyshev = np.polynomial.chebyshev
    economised = chebyshev.cheb2poly(chebyshev.poly2cheb(series)[:degree])
    return [1.0, *(float(c) * 2**k for k, c in enumerate(economised))]


def exp2(x: Value, factor: Value | float, may_overflow: bool = False) -> Value:
    """2**(x * factor), for a positive factor: exactly 1 at 0, and 0 at -inf and in place of a subnormal."""
    if (result := target().hardware_exp2(x, factor)) is not None:
        return result
    info = np.finfo(x.dtype)
    bias = info.maxexp - 1
    x = where(x < -bias / factor, -bias / factor, x)  # this way round, NaN gets through
    if may_overflow:
        x = where(x > (bias + 1) / factor, (bias + 1) / factor, x)
    # Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    rounder = 1.5 * 2.0**info.nmant + bias
    rounded = fma(x, factor, rounder)
    scale = (rounded.view(_SIGNED_BITS[x.dtype]) << info.nmant).view(x.dtype)
    remainder = fma(x, factor, rounder - rounded)
    return target().polynomial(remainder, _exp2_coefficients(_EXP2_DEGREE[x.dtype])) * scale


def _exp2_of_sum(high: Value, low: Value) -> Value:
    """2**(high + low), where `low` is what rounding took from `high`. It is 0 in place of the smallest numbers."""
    info = np.finfo(high.dtype)
    low = where(abs(high) < 2 * info.maxexp, low, 0)  # beyond this it may be anything
    if (result := target().hardware_exp2(high, 1.0)) is not None:
        return result * fma(low, LN2, 1)
    # The scale is half the power of two, since that overflows a little before the result does.
    bias = info.maxexp - 2
    high = minimum(bias + 3, where(high < -bias, -bias, high))  # this way round, NaN gets through
    rounder = 1.5 * 2.0**info.nmant + bias
    rounded = high + rounder
    scale = (rounded.view(_SIGNED_BITS[high.dtype]) << info.nmant).view(high.dtype)
    doubled = [2 * coefficient for coefficient in _exp2_coefficients(_EXP2_DEGREE[high.dtype])]
    return target().polynomial(high + (rounder - rounded) + low, doubled) * scale


def exp(x: Value) -> Value:
    """Unlike `exp2`, it is as accurate for a large argument as for a small one."""
    high = x * LOG2E
    return _exp2_of_sum(high, fma(x, _LOG2E_REST[x.dtype], fma(x, LOG2E, -high)))


def _small_log1p(x: Value) -> Value:
    ratio = x * (x + 2).reciprocal()
    return ratio * target().polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(_ATANH_TERMS[x.dtype])])


def _exponent_and_fraction(x: Value) -> tuple[Value, Value]:
    """e and f in x = 2**e * (1 + f), with 1 + f between the roots of 1/2 and 2. x must be positive and normal."""
    bits, mantissa_bits = x.view(_SIGNED_BITS[x.dtype]), np.finfo(x.dtype).nmant
    root_half = int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))
    exponent = (bits - root_half) >> mantissa_bits
    return exponent.astype(INT32).astype(x.dtype), (bits - (exponent << mantissa_bits)).view(x.dtype) - 1


def _log_or_special(x: Value, logarithm: Value) -> Value:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, special)


def _made_normal(x: Value) -> tuple[Value, Value]:
    """n and e in x = 2**e * n, where n is not subnormal."""
    info = np.finfo(x.dtype)
    is_small = x < float(info.tiny)
    return where(is_small, x * 2.0**info.nmant, x), where(is_small, constant(-info.nmant, x.dtype), 0)


def log1p(x: Value) -> Value:
    """log(1 + x), with full relative precision near 0."""
    whole = x + 1
    if (log2 := target().hardware_log2(whole)) is not None:
        return where((x > -0.4) & (x < 0.75), _small_log1p(x), log2 * LN2)
    exponent, fraction = _exponent_and_fraction(whole)
    fraction = where(exponent == 0, x, fraction)  # x still has the digits that adding 1 lost
    return _log_or_special(whole, fma(exponent, LN2, _small_log1p(fraction)))


def log_of_normal(x: Value, shift: Value | None = None) -> Value:
    """log(x * 2**shift) without a GPU's instruction, for a positive, normal x."""
    exponent, fraction = _exponent_and_fraction(x)
    return fma(exponent if shift is None else exponent + shift, LN2, _small_log1p(fraction))


def log(x: Value) -> Value:
    normal, shift = _made_normal(x)
    if (log2 := target().hardware_log2(normal)) is not None:
        return where(abs(x - 1.175) < 0.575, _small_log1p(x - 1), (log2 + shift) * LN2)

    def anywhere() -> Value:
        return _log_or_special(x, log_of_normal(normal, shift))

    if not target().has_cheap_branches:
        return anywhere()
    is_normal = (x >= float(np.finfo(x.dtype).tiny)) & (x < math.inf)
    return branch(~(~is_normal).any(), lambda: log_of_normal(x), anywhere)  # the special cases are a third of the work


def _is_integer(x: Value) -> Value:
    """For x that is not negative."""
    spacing_one = 2.0 ** np.finfo(x.dtype).nmant
    return (x >= spacing_one) | (x + spacing_one - spacing_one == x)


def power(base: Value, exponent: Value) -> Value:
    """With C's special cases. The error grows with the exponent, but not with the base."""
    is_integer, is_even = _is_integer(abs(exponent)), _is_integer(abs(exponent) * 0.5)
    (base, exponent), largest = agree(base, exponent), float(np.finfo(base.dtype).max)
    normal, shift = _made_normal(size := abs(base))
    whole, fraction = _exponent_and_fraction(normal)
    whole, rest = _log_or_special(size, whole + shift), _small_log1p(fraction) * LOG2E
    exponent = minimum(largest, maximum(exponent, -largest, keep_nan=True))  # so that its product with 0 is 0
    high = exponent * (whole + rest)
    result = _exp2_of_sum(high, fma(exponent, rest, fma(exponent, whole, -high)))
    result = where((base.view(_SIGNED_BITS[base.dtype]) < 0) & is_integer & ~is_even, -result, result)
    result = where((base < 0) & (base > -math.inf) & ~is_integer, math.nan, result)
    return where((exponent == 0) | (base == 1), 1, result)
