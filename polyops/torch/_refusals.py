"""The errors that stand where a gradient would otherwise be lost, or PyTorch would miss a call."""

from typing import Any

import torch

from polyops.core.errors import ArgumentError, ArgumentTypeError, StateError
from polyops.torch import _internals
from polyops.torch._errors import TorchArgumentError


def no_second_derivatives(op: str, keyword: str) -> StateError:
    return StateError(f"{op}: second derivatives are not supported with {keyword}, but backward got create_graph=True")


def sharded_backward_error(op: str) -> StateError:
    if torch.is_grad_enabled():
        return no_second_derivatives(op, "group=")
    return StateError(f"{op}: with group=, the upstream gradient must be a plain tensor, and cannot be batched")


def out_error(op: str) -> ArgumentError:
    return TorchArgumentError(f"{op}: out= cannot be used when a tensor requires grad: leave it out, or detach")


def lost_gradient(op: str, name: str) -> ArgumentError:
    return TorchArgumentError(f"{op}: {name} requires grad, but this call has no gradient for it: detach it")


def refuse_interception(tensor: Any) -> None:
    """Kernels work on addresses, so PyTorch sees nothing of what they do."""
    if _internals.is_transformed([tensor]):
        raise ArgumentTypeError("torch.func transforms and forward-mode tangents are not supported: use polyops.torch")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(f"a {type(tensor).__name__} has no memory that a kernel can read: pass a plain tensor")
    if _internals.is_tracing():
        raise StateError("PyTorch is tracing, and would miss this call: use polyops.torch")
