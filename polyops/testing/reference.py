"""Every op in plain float64 NumPy, sharing no code with the kernels.

Each function gives an `Expected`, or a tuple of them. A dropout mask is given as booleans.
"""

import math
from typing import Any

import numpy as np

from polyops.testing._reference_basics import (
    Expected,
    Floats,
    _axes,
    _kept,
    _peak,
    _peak_and_log_total,
    _plain,
    _total,
    log_softmax,
)
from polyops.testing._reference_losses import *  # noqa: F403
from polyops.testing._reference_selection import *  # noqa: F403

# The relative errors that are promised in float32, where they are smaller than the usual one.
FLOAT32_BOUNDS = {"sum": 1e-6, "mean": 1e-6, "sum_squares": 1e-6}


def softmax(x: Floats, axis: Any = -1, algorithm: str = "accurate", **masking: Any) -> Expected:
    logarithm = log_softmax(x, axis, **masking)
    return logarithm if algorithm == "log" else _plain(np.exp(logarithm.value))


def _gradient(first: Floats, weights: Floats, summed: Floats, axis: Any, kept: np.ndarray, scale: float) -> Expected:
    """scale * (first - weights * sum(summed)), over what is kept."""
    summed = np.where(kept, summed, 0)
    value, size = (first - weights * _total(summed, axis), abs(first) + abs(weights) * _total(abs(summed), axis))
    return Expected(np.where(kept, scale * value, 0), np.where(kept, scale * size, 0))


def log_softmax_grad(
    y: Floats, dy: Floats, axis: Any = -1, scale: float = 1.0, where: Any = None, causal: bool = False
) -> Expected:
    return _gradient(dy, np.exp(y), dy, axis, _kept(y.shape, where, causal), scale)


def softmax_grad(
    y: Floats,
    dy: Floats,
    axis: Any = -1,
    algorithm: str = "accurate",
    scale: float = 1.0,
    where: Any = None,
    causal: bool = False,
) -> Expected:
    if algorithm == "log":
        return log_softmax_grad(y, dy, axis, scale, where, causal)
    return _gradient(y * dy, y, y * dy, axis, _kept(y.shape, where, causal), scale)


def _dropping_axes(values: Floats, axis: Any, keepdims: bool) -> Floats:
    return values if keepdims else np.squeeze(values, _axes(values, axis))


def _with_axes(dy: Any, x: Floats, axis: Any) -> Floats:
    axes = _axes(x, axis)
    return np.reshape(dy, [1 if d in axes else size for d, size in enumerate(x.shape)] if np.ndim(dy) else ())


def logsumexp(x: Floats, axis: Any = None, keepdims: bool = False, where: Any = None) -> Expected:
    peak, log_total = _peak_and_log_total(x, axis, 1.0, _kept(x.shape, where, False))
    value = np.where(np.isinf(peak), peak, peak + log_total)
    return Expected(*(_dropping_axes(v, axis, keepdims) for v in (value, np.maximum(abs(value), abs(peak)))))


def logsumexp_grad(x: Floats, dy: Any, axis: Any = None, keepdims: bool = False, where: Any = None) -> Expected:
    nothing = logsumexp(x, axis, True, where).value == -np.inf
    value = _with_axes(dy, x, axis) * softmax(x, axis, where=where).value
    return _plain(np.where(nothing | ~_kept(x.shape, where, False), 0, value))


def _count(x: Floats, axis: Any) -> np.float64:
    return np.prod([x.shape[one] for one in _axes(x, axis)], dtype=np.float64)


def sum(x: Floats, axis: Any = None, keepdims: bool = False) -> Expected:
    return Expected(*(_dropping_axes(_total(v, axis), axis, keepdims) for v in (x, abs(x))))


def mean(x: Floats, axis: Any = None, keepdims: bool = False) -> Expected:
    return Expected(*(part / _count(x, axis) for part in sum(x, axis, keepdims)))


def sum_squares(x: Floats, axis: Any = None, average: bool = False, keepdims: bool = False) -> Expected:
    return (mean if average else sum)(x * x, axis, keepdims)


def max(x: Floats, axis: Any = None, keepdims: bool = False) -> Expected:
    value = _dropping_axes(_peak(x, axis), axis, keepdims)
    return Expected(value, np.zeros_like(value))


def min(x: Floats, axis: Any = None, keepdims: bool = False) -> Expected:
    value, magnitude = max(-x, axis, keepdims)
    return Expected(-value, magnitude)


def sum_grad(x: Floats, dy: Any, axis: Any = None, keepdims: bool = False) -> Expected:
    return _plain(np.broadcast_to(_with_axes(dy, x, axis), x.shape))


def mean_grad(x: Floats, dy: Any, axis: Any = None, keepdims: bool = False) -> Expected:
    return _plain(sum_grad(x, dy, axis).value / _count(x, axis))


def sum_squares_grad(x: Floats, dy: Any, axis: Any = None, average: bool = False, keepdims: bool = False) -> Expected:
    return _plain(2 * x * (mean_grad if average else sum_grad)(x, dy, axis).value)


def max_grad(x: Floats, dy: Any, axis: Any = None, ties: str = "split", keepdims: bool = False) -> Expected:
    peak = _peak(x, axis)
    share = _with_axes(dy, x, axis) / (_total(x == peak, axis) if ties == "split" else 1)
    return _plain(np.where(np.isnan(peak), np.nan, np.where(x == peak, share, 0)))


def min_grad(x: Floats, dy: Any, axis: Any = None, **options: Any) -> Expected:
    return max_grad(-x, dy, axis, **options)


def philox(counter: list[Any], key: list[int]) -> list[np.ndarray]:
    """Philox4x32-10 of four counter words (or arrays of them) and two key words."""
    words: list[np.ndarray] = [np.asarray(word, np.uint64) for word in counter]
    a, b, c, d = words
    low = np.uint64(0xFFFFFFFF)
    for _ in range(10):
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (
            (right >> 32) ^ b ^ np.uint64(key[0]),
            right & low,
            (left >> 32) ^ d ^ np.uint64(key[1]),
            left & low,
        )
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return [a, b, c, d]


def dropout_pattern(shape: tuple[int, ...], ratio: float, seed: int, offset: int = 0) -> np.ndarray:
    """The documented mapping from seed and index to kept or dropped."""
    first, size = offset % 8, math.prod(shape)
    # Eight positions share a block, and positions wrap at 2**64.
    block = (np.arange((first + size) // 8 + 1, dtype=np.uint64) + np.uint64(offset // 8)) % 2**61
    high, low = (
        np.stack(philox([block & 0xFFFFFFFF, block >> 32, draw, 0], [seed % 2**32, seed >> 32]), 1)
        .astype("<u4")
        .view("<u2")
        .ravel()[first : first + size]
        for draw in (0, 1)
    )
    return (high.astype(np.uint32) << 16 | low >= int(ratio * 2**32)).reshape(shape)


def dropout(x: Floats, kept: np.ndarray, ratio: float) -> Expected:
    return _plain(np.where(kept, x / (1 - ratio), 0))


dropout_grad = dropout


def softmax_dropout(x: Floats, kept: np.ndarray, ratio: float, **masking: Any) -> Expected:
    return dropout(softmax(x, **masking).value, kept, ratio)


def softmax_dropout_grad(x: Floats, dy: Floats, kept: np.ndarray, ratio: float, **masking: Any) -> Expected:
    return softmax_grad(softmax(x, **masking).value, dropout(dy, kept, ratio).value, **masking)


def _normalised(x: Floats, axis: Any, eps: float, centres: bool) -> tuple[Floats, Floats, Floats]:
    """The normalised values, the sizes of their terms, and each row's scale."""
    centre = _row_mean(x, axis) if centres else 0
    scale = 1 / np.sqrt(_row_mean((x - centre) ** 2, axis) + eps)
    return (x - centre) * scale, (abs(x) + centres * _row_mean(abs(x), axis)) * scale, scale


def _row_mean(values: Floats, axis: Any) -> Floats:
    return _total(values, axis) / math.prod(values.shape[one] for one in _axes(values, axis))


def _other_axes(x: Floats, axis: Any) -> tuple[int, ...]:
    return tuple(one for one in range(x.ndim) if one not in _axes(x, axis))


def _along(parameter: Any, default: float, x: Floats, axis: Any) -> Any:
    return default if parameter is None else np.expand_dims(parameter, _other_axes(x, axis))


def layer_norm(
    x: Floats,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    residual: Any = None,
    axis: Any = -1,
    centres: bool = True,
) -> tuple[Expected, ...]:
    x = x if residual is None else np.asarray(x + residual)
    (y, size, _), weight, bias = (
        _normalised(x, axis, eps, centres),
        _along(weight, 1, x, axis),
        _along(bias, 0, x, axis),
    )
    return Expected(y * weight + bias, size * abs(weight) + abs(bias)), *[_plain(x)] * (residual is not None)


def layer_norm_grad(
    x: Floats,
    dy: Floats,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    residual: Any = None,
    dresidual: Any = 0,
    axis: Any = -1,
    centres: bool = True,
) -> tuple[Expected, ...]:
    """It leaves out the gradients of absent parameters."""
    x = x if residual is None else np.asarray(x + residual)
    (y, size, scale), g = _normalised(x, axis, eps, centres), np.asarray(dy * _along(weight, 1, x, axis))
    dx = scale * (g - centres * _row_mean(g, axis) - y * _row_mean(g * y, axis)) + dresidual
    crossed = size * _row_mean(abs(g * y), axis) + abs(y) * _row_mean(abs(g) * size, axis)
    terms = scale * (abs(g) + centres * _row_mean(abs(g), axis) + crossed) + abs(dresidual)
    others = _other_axes(x, axis)

    def down_columns(values: Floats, sizes: Floats) -> Expected:
        return Expected(*(_total(one, others).squeeze(others) for one in (values, sizes)))

    parameters = (weight, down_columns(dy * y, abs(dy) * size)), (bias, down_columns(dy, abs(dy)))
    return Expected(dx, terms), *(gradient for given, gradient in parameters if given is not None)


def rms_norm(
    x: Floats, weight: Any = None, eps: float = 1e-6, weight_offset: float = 0.0, **options: Any
) -> tuple[Expected, ...]:
    return layer_norm(x, None if weight is None else weight + weight_offset, eps=eps, centres=False, **options)


def rms_norm_grad(
    x: Floats, dy: Floats, weight: Any = None, eps: float = 1e-6, weight_offset: float = 0.0, **options: Any
) -> tuple[Expected, ...]:
    return layer_norm_grad(x, dy, None if weight is None else weight + weight_offset, eps=eps, centres=False, **options)


def swiglu(gate: Floats, up: Floats) -> Expected:
    return _plain(gate / (1 + np.exp(-gate)) * up)


def swiglu_grad(gate: Floats, up: Floats, dy: Floats) -> tuple[Expected, Expected]:
    s = 1 / (1 + np.exp(-gate))
    return Expected(dy * up * s * (1 + gate * (1 - s)), abs(dy * up) * s * (1 + abs(gate))), _plain(dy * gate * s)


def _turned(x: Floats) -> Floats:
    return np.roll(x, x.shape[-1] // 2, axis=-1) * np.repeat([-1, 1], x.shape[-1] // 2)


def rope(x: Floats, cos: Floats, sin: Floats) -> Expected:
    return Expected(x * cos + _turned(x) * sin, abs(x * cos) + abs(_turned(x) * sin))


def rope_grad(dy: Floats, cos: Floats, sin: Floats) -> Expected:
    return Expected(dy * cos - _turned(dy * sin), abs(dy * cos) + abs(_turned(dy * sin)))
