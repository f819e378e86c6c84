"""Gives a kernel's result the dtype and the order in memory that the model's own code gives it.

The order matters, since the model may go on to `view` the result, and attention copies what lies in another order.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyops.torch import _internals


def _order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from the outermost in memory, or None where that is their own order."""
    if tensor.is_contiguous():
        return None
    return tuple(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))


def kind_of(tensor: Tensor) -> Hashable:
    """All of a tensor that decides the layout of a result made from it."""
    device = "cuda" if tensor.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return tensor.dtype, tensor.ndim, tensor.shape[-1:], _order(tensor), device, autocast


class Layout(NamedTuple):
    dtype: torch.dtype | None  # None for the input's
    order: tuple[int, ...] | None
    inverse: tuple[int, ...] | None

    def arranged(self, tensor: Tensor) -> Tensor:
        """A kernel's results are in C order, so it works on this view."""
        return tensor if self.order is None else tensor.permute(self.order)

    def restored(self, result: Tensor) -> Tensor:
        return result if self.inverse is None else result.permute(self.inverse)


def _layout(tensor: Tensor, result: Tensor) -> Layout | None:
    order, is_widened = _order(result), result.dtype == torch.float32 and tensor.itemsize == 2
    if not tensor.is_floating_point() or not (result.dtype == tensor.dtype or is_widened) or result.stride(-1) != 1:
        return None
    inverse = None if order is None else tuple(map(order.index, range(tensor.ndim)))
    return Layout(result.dtype if is_widened else None, order, inverse)


def layouts_of(stock: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Layout] | None:
    """Those of `stock(*tensors)`, whose results each belong to a tensor in turn. None if no kernel can give them."""
    with torch.no_grad(), _internals.without_dispatch_modes():
        miniatures = [
            torch.empty_permuted(
                (*[2] * (one.ndim - 1), one.shape[-1]),
                _order(one) or tuple(range(one.ndim)),
                dtype=one.dtype,
                device=one.device,
            )
            for one in tensors
        ]
        results = stock(*miniatures)
    layouts = list(map(_layout, tensors, results if isinstance(results, tuple) else [results]))
    return [one for one in layouts if one] if all(layouts) else None
