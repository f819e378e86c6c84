"""Lets the gradient of a loss take the logits' memory."""

from typing import Any

import torch
from torch import Tensor

from polyops.core import shapes
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch, dispatching
from polyops.dispatch.op import Arrays, Call, Op
from polyops.ops._loss_totals import RESCALE
from polyops.torch import _internals
from polyops.torch._autograd import check_differentiable, record, records_gradient
from polyops.torch._errors import naming_as_pytorch
from polyops.torch._refusals import no_second_derivatives
from polyops.torch._serving import KERNELS, kernels_serve_backward


def may_overwrite(op: Op, logits: Tensor, overwrite_logits: Any, path: str) -> bool:
    """Whether the user allows it, and any other node that needs the logits would then raise."""
    with naming_as_pytorch(op.name):
        if not checks.flag("overwrite_logits", overwrite_logits) or path is not KERNELS or not records_gradient(logits):
            return False
    # Under saved-tensor hooks, as in a checkpoint, PyTorch does not notice that a saved tensor has changed.
    return not (_internals.has_saved_tensor_hooks() or shapes.may_overlap_itself(logits.shape, logits.stride(), 1))


class PolyopsFusedLoss(torch.autograd.Function):
    """Forward replaces the logits with their gradient for dy = 1. Backward has work only for another dy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, op: Op, fused: Call, arrays: Arrays) -> Tensor:
        # It shares the logits' version counter, so any other node that saved them raises in backward.
        ctx.op, gradient = op, logits.detach()
        loss, _ = dispatch(fused, (*arrays, None, None), gradient, (1.0,))
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.is_grad_enabled():  # the logits are gone
            raise no_second_derivatives(ctx.op.name, "overwrite_logits=True")
        gradient = ctx.saved_tensors[0].detach()
        if not kernels_serve_backward([dy]):
            return gradient * dy, None, None, None
        if dy.is_cpu and dy.item() == 1:
            # Whoever receives it may write to it, so a second backward must raise in this case too.
            torch.autograd.graph.increment_version(gradient)
            return gradient, None, None, None
        return dispatch(Call(RESCALE, ()), (gradient, dy), gradient), None, None, None


def overwriting(call: Call, arrays: Arrays, and_grad: Op, **options: Any) -> Tensor:
    """`and_grad` gives the loss with its gradient. `options` are those in which it differs from a backward call."""
    with naming_as_pytorch(call.op.name):
        check_differentiable(call, arrays)
        # A float16 gradient would underflow before its loss scale is known. A dy per row is seldom all ones,
        # and applying it afterwards costs more than reading the logits again.
        if call.option("reduction") == "none" or arrays[0].dtype == torch.float16:
            return record(call, arrays, dispatching(call), dispatching, overwrites=True)(arrays, None, ())
        fused = call.op.backward.call(call)._replace(op=and_grad).with_options(**options)
        return PolyopsFusedLoss.apply(arrays[0], call.op, fused, arrays)
