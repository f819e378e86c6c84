"""Decides whether polyops' kernels or PyTorch's own operations compute a call."""

from typing import Any

import torch

from polyops.torch import _internals

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_DTYPES = frozenset((*_FLOATS, *_INTEGERS, torch.bool))


def kernels_serve(*tensors: Any) -> bool:
    """Whether an eager kernel call on these tensors is right. Any of them may be None.

    Kernels work on addresses, so a subclass, transform or tracer would see nothing of what they do.
    """
    if torch.compiler.is_compiling() or _internals.is_transforming() or _internals.is_tracing():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in _internals.PLAIN_TYPES
            and tensor.dtype in _DTYPES
            and (tensor.is_cuda or tensor.is_cpu)
            and _internals.has_storage(tensor)  # a sparse or batched tensor has none
            and not (tensor.is_nested or _internals.has_tangent(tensor))
        ):
            return False
    return True
