"""Dropout, alone and after softmax, and the gradients."""

from typing import Any

from polyops import masks
from polyops.dispatch import Array, dispatch
from polyops.inference import dropout as infer
from polyops.masks import DropoutMask


def _apply(
    op: str, x: Array, mask: DropoutMask, shape: Any, device: Any, backend: Any, out: Array, dtype: Any
) -> Array:
    if not mask.training:
        return dispatch((op, infer.copy, (shape, dtype), device, backend), (x,), out)
    seed_array, scalars = mask.kernel_arguments()
    return dispatch((op, infer.dropout, (mask.ratio, shape, dtype), device, backend), (x, seed_array), out, scalars)


def dropout(
    x: Array,
    ratio: float = 0.5,
    *,
    seed: Any = None,
    offset: int = 0,
    training: bool = True,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Array, DropoutMask]:
    """Sets each element to exactly 0 with probability `ratio`, and scales the rest by 1 / (1 - ratio).

    Returns the result and the mask that `dropout_grad` needs. An element's fate depends only on `seed`,
    `ratio`, and `offset` plus its C-order index: not on the device, dtype, layout or thread count.
    `seed` is an int below 2**64, a 0-d int64 array that is read when the kernel runs, or None for a fresh
    one. `training=False` copies. `backend="cudnn"` has a pattern of its own, and takes no `offset`.

    >>> y, mask = ops.dropout(np.ones(6), 0.5, seed=0)
    >>> y
    array([2., 0., 2., 2., 2., 2.])
    """
    mask = masks.draw("dropout", x, ratio, seed, offset, training, backend)
    y = _apply("dropout", x, mask, None, device, backend, out, dtype)
    mask.shape = tuple(y.shape)
    return y, mask


def dropout_grad(
    dy: Array,
    mask: DropoutMask,
    *,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """dy / (1 - ratio) where `dropout` kept the element, and exactly 0 where it did not.

    The mask records the ratio, the pattern and whether cuDNN drew it.

    >>> y, mask = ops.dropout(np.ones(6), 0.5, seed=0)
    >>> ops.dropout_grad(np.full(6, 3.0), mask)
    array([6., 0., 6., 6., 6., 6.])
    """
    backend = masks.gradient_backend("dropout_grad", mask, backend)
    return _apply("dropout_grad", dy, mask, mask.shape, device, backend, out, dtype)


def _apply_fused(
    op: str,
    arrays: tuple[Array, ...],
    mask: DropoutMask,
    options: tuple[Any, ...],
    device: Any,
    backend: Any,
    out: Array,
) -> Array:
    seed_array, scalars = mask.kernel_arguments()
    request = (op, infer.softmax_dropout, (mask.ratio if mask.training else 0.0, *options), device, backend)
    return dispatch(request, (*arrays, seed_array), out, scalars)


def softmax_dropout(
    x: Array,
    ratio: float,
    *,
    seed: Any = None,
    offset: int = 0,
    training: bool = True,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Array, DropoutMask]:
    """`dropout(softmax(x))` along the last axis in one pass, with the pattern that `dropout` gives this seed.

    Returns the result and the mask. The keywords and the edge cases are those of the two ops.

    >>> ops.softmax_dropout(np.zeros(4), 0.5, seed=0)[0]
    array([0.5, 0. , 0.5, 0.5])
    """
    mask = masks.draw("softmax_dropout", x, ratio, seed, offset, training, None)
    if mask.training:
        y = _apply_fused("softmax_dropout", (x, None, where), mask, (None, scale, causal, dtype), device, backend, out)
    else:
        options = (-1, "accurate", scale, causal, dtype)
        y = dispatch(("softmax_dropout", infer.softmax_alone, options, device, backend), (x, where), out)
    mask.shape = tuple(y.shape)
    return y, mask


def softmax_dropout_grad(
    x: Array,
    dy: Array,
    mask: DropoutMask,
    *,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """`softmax_grad(softmax(x), dropout_grad(dy, mask))` in one pass. `x` is the forward op's input.

    It is 0 for masked elements, and for a row with nothing kept.

    >>> y, mask = ops.softmax_dropout(np.zeros(4), 0.5, seed=0)
    >>> ops.softmax_dropout_grad(np.zeros(4), np.ones(4), mask)
    array([ 0.125, -0.375,  0.125,  0.125])
    """
    backend = masks.gradient_backend("softmax_dropout_grad", mask, backend)
    options = (mask.shape, scale, causal, dtype)
    return _apply_fused("softmax_dropout_grad", (x, dy, where), mask, options, device, backend, out)
