"""Decides whether polyops' kernels or PyTorch's own operations compute a call."""

from collections.abc import Sequence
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
_PLAIN_OR_NONE = frozenset((*PLAIN_TYPES, type(None)))
_DTYPES = frozenset((*_FLOATS, *_INTEGERS, torch.bool))


def _is_plain(tensor: Any, is_compiling: bool = False) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in _DTYPES
        and (tensor.is_cpu or tensor.is_cuda)
        # A sparse tensor has no storage. Nor has a batched gradient, which the compiler never meets.
        and (tensor.layout == torch.strided if is_compiling else has_storage(tensor))
        and not tensor.is_nested
    )


def kernels_serve(*tensors: Any) -> bool:
    """Whether an eager kernel call on these tensors is right. Any of them may be None.

    Kernels work on addresses, so a subclass, transform or tracer would see nothing of what they do.
    """
    if is_dynamo_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and not _is_plain(tensor):
            return False
    return not (is_watched() and (_internals.is_tracing() or _internals.is_transformed(tensors)))


def path_of(op: str, input: Any, second: Any = None, third: Any = None) -> str:
    """`full_path_of`, in less time. Beside a plain input, PyTorch too refuses a sparse or complex weight or target."""
    if is_dynamo_compiling() or type(second) not in _PLAIN_OR_NONE or type(third) not in _PLAIN_OR_NONE or is_watched():
        return full_path_of(op, input, second, third)
    return KERNELS if _is_plain(input) else full_path_of(op, input, second, third)


def full_path_of(op: str, input: Any, *others: Any) -> str:
    """How a function of `polyops.torch` computes. The others may be None, or arrays of other libraries."""
    if not isinstance(input, (Tensor, Proxy)):
        kind = type(input).__name__
        raise TorchTypeError(f"{op}: the input must be a tensor, not a {kind}: polyops.ops takes other arrays")
    tensors = [array for array in (input, *others) if isinstance(array, (Tensor, Proxy))]
    if is_dynamo_compiling():
        # An exported program must run where polyops is absent. An operator would drop a tangent in silence.
        if _internals.is_exporting() or _internals.is_transformed(tensors):
            return COMPOSITE
        return OPERATORS if all(_is_plain(tensor, is_compiling=True) for tensor in tensors) else COMPOSITE
    if kernels_serve(*tensors):
        return OPERATORS if _internals.mode_count() else KERNELS
    # A checkpoint must save the same tensors, and draw the same patterns, as it did before vmap began.
    return OPERATORS if all(map(_is_plain, tensors)) and _internals.is_recomputing_under_vmap(tensors) else COMPOSITE


def kernels_serve_backward(upstream: Sequence[Any], as_operator: bool = False) -> bool:
    """In a backward pass, grad mode is on only under `create_graph=True`. An operator can take a tracer's tensors."""
    if torch.is_grad_enabled() or any(one is not None and _internals.is_batched_gradient(one) for one in upstream):
        return False
    return not _internals.is_transformed(upstream) if as_operator else kernels_serve(*upstream)
