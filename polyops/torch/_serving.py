"""Decides whether polyops' kernels or PyTorch's own operations compute a call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from polyops.torch import _internals
from polyops.torch._errors import TorchTypeError
from polyops.torch._internals import PLAIN_TYPES, has_storage, is_watched

KERNELS = "kernels"  # called directly
OPERATORS = "operators"  # the same kernels as `torch.ops.polyops.*`, which the compiler and dispatch modes can see
COMPOSITE = "composite"  # PyTorch's own operations

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_DTYPES = frozenset((*_FLOATS, *_INTEGERS, torch.bool))


def _are_plain(tensors: tuple[Any, ...], is_compiling: bool = False) -> bool:
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in PLAIN_TYPES
            and tensor.dtype in _DTYPES
            and (tensor.is_cpu or tensor.is_cuda)
            # Sparse tensors have no storage, and nor have batched gradients, which the compiler never meets.
            and (tensor.layout == torch.strided if is_compiling else has_storage(tensor))
            and not tensor.is_nested
        ):
            return False
    return True


def kernels_serve(*tensors: Any) -> bool:
    """Whether an eager kernel call on these tensors is right. Any of them may be None.

    Kernels work on addresses, so a subclass, transform or tracer would see nothing of what they do.
    """
    if is_dynamo_compiling() or not _are_plain(tensors):
        return False
    return not (is_watched() and (_internals.is_tracing() or _internals.is_transformed(tensors)))


def path_of(op: str, *arrays: Any) -> str:
    """How a function of `polyops.torch` computes. Its arrays after the first may be None, or of other libraries."""
    if (
        not (is_compiling := is_dynamo_compiling())
        and _are_plain(arrays)
        and not is_watched()
        and arrays[0] is not None
    ):
        return KERNELS
    if not isinstance(arrays[0], Tensor | Proxy):
        kind = type(arrays[0]).__name__
        raise TorchTypeError(f"{op}: the input must be a tensor, not a {kind}: polyops.ops takes other arrays")
    tensors = tuple([array for array in arrays if isinstance(array, Tensor | Proxy)])
    if is_compiling:
        # An exported program must run where polyops is absent. An operator would drop a tangent in silence.
        fits = _are_plain(tensors, True) and not (_internals.is_exporting() or _internals.is_transformed(tensors))
        return OPERATORS if fits else COMPOSITE
    if not kernels_serve(*tensors):
        return COMPOSITE
    return OPERATORS if _internals.mode_count() else KERNELS
