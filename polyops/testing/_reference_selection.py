"""References for the ops that choose among a row's elements. They sort."""

from typing import Any

import numpy as np

from polyops.testing._reference_basics import Expected, Floats, _axes, _plain


class Drawn(Expected):
    """For a random result. Its value has one more axis, with each outcome's probability."""


def _descending(x: Floats, axis: int = -1) -> np.ndarray:
    """The indices, with NaN first and equal values in their own order."""
    backwards = np.argsort(np.flip(x, axis), axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(backwards, axis)


def top_k(x: Floats, k: int, axis: int = -1) -> tuple[Expected, Expected]:
    indices = np.take(_descending(x, axis), np.arange(k), axis)
    return _plain(np.take_along_axis(x, indices, axis)), _plain(indices)


def top_k_grad(x: Floats, dy: Floats, k: int, axis: int = -1) -> Expected:
    gradient = np.zeros(x.shape)
    np.put_along_axis(gradient, top_k(x, k, axis)[1].value, dy, axis)
    return _plain(gradient)


def _position(choose: Any, x: Floats, axis: Any, keepdims: bool) -> Expected:
    axes = sorted(_axes(x, axis))
    rows = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    found = choose(rows.reshape(*rows.shape[: x.ndim - len(axes)], -1), -1)
    return _plain(np.expand_dims(found, tuple(axes)) if keepdims else found)


def argmax(x: Floats, axis: Any = None, keepdims: bool = False) -> Expected:
    return _position(np.argmax, x, axis, keepdims)


def argmin(x: Floats, axis: Any = None, keepdims: bool = False) -> Expected:
    return _position(np.argmin, x, axis, keepdims)


def sampling_probabilities(
    logits: Floats, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1.0, min_p: float = 0.0
) -> Floats:
    """Each class's chance of being drawn from one row. They are all 0 where nothing can be drawn."""
    order, probabilities = _descending(logits), np.zeros(len(logits))
    if not len(logits) or not logits[order[0]] > -np.inf:
        return probabilities
    if temperature == 0 or logits[order[0]] == np.inf:
        probabilities[order[0]] = 1
        return probabilities
    order = order[: top_k or None]
    weights = np.exp((logits[order] - logits[order[0]]) / temperature)
    before = np.cumsum(weights) - weights
    kept = ((np.float32(before / weights.sum()) < np.float32(top_p)) | (top_p == 1)) & (weights >= min_p)
    kept[0] = True
    probabilities[order[kept]] = weights[kept] / weights[kept].sum()
    return probabilities


def sample(logits: Floats, where: Any = None, seed: Any = 0, offset: Any = 0, **options: Any) -> Expected:
    """The last outcome is -1."""
    logits, rows = np.where(True if where is None else where, logits, -np.inf), logits.shape[:-1]
    probabilities = np.zeros((*rows, logits.shape[-1] + 1))
    for row in np.ndindex(rows):
        own = {name: np.broadcast_to(value, rows)[row].item() for name, value in options.items()}
        probabilities[row][:-1] = sampling_probabilities(logits[row], **own)
    probabilities[..., -1] = ~probabilities.any(-1)
    return Drawn(probabilities, probabilities)
