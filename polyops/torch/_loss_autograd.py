"""Records cross-entropy for autograd, with the gradient in new memory or over the logits."""

from typing import Any

import torch

from polyops import shapes
from polyops.arrays.torch_arrays import is_intercepted, records_gradient, refuse_transforms
from polyops.dispatch import dispatch
from polyops.errors import naming
from polyops.inference import losses as infer
from polyops.ops._loss_steps import Loss
from polyops.torch._autograd import refuse_create_graph, refuse_gradient, refuse_out, save, saved

_OP = "cross_entropy"


class PolyopsCrossEntropy(torch.autograd.Function):
    """Forward reads the logits. Backward reads them again, and applies dy before it rounds."""

    @staticmethod
    def forward(ctx: Any, logits: Any, call: tuple[Loss, Any, bool]) -> Any:
        loss, dtype, ctx.overwrites = call
        result = loss.value(None, dtype)
        ctx.request = loss.request("cross_entropy_grad", None)
        save(ctx, (logits, loss.labels, loss.weight, loss.divisor))
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        refuse_create_graph(_OP)
        logits, labels, weight, divisor = saved(ctx)
        out = logits.detach() if ctx.overwrites else None
        return dispatch(ctx.request, (logits, labels, weight, dy, divisor), out), None


class PolyopsFusedCrossEntropy(torch.autograd.Function):
    """Forward replaces the logits with their gradient for dy = 1. Backward has work only for another dy."""

    @staticmethod
    def forward(ctx: Any, logits: Any, loss: Loss) -> Any:
        # It shares the logits' version counter, so any other step that saved them raises in backward.
        gradient = logits.detach()
        arrays = (logits, loss.labels, loss.weight, None, loss.divisor)
        rows, _ = dispatch(loss.request("cross_entropy_and_grad", None), arrays, gradient, (1.0,))
        ctx.save_for_backward(gradient)
        return loss.reduced(rows, None, None)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        refuse_create_graph(_OP)
        gradient = ctx.saved_tensors[0].detach()
        if dy.is_cpu and dy.item() == 1:
            # Whoever receives it may write to it, so a second backward must raise here too.
            torch.autograd.graph.increment_version(gradient)
            return gradient, None
        return dispatch((_OP, infer.rescale, (), None, None), (gradient, dy), gradient), None


def value(loss: Loss, out: Any, dtype: Any, may_overwrite: bool = False) -> Any:
    logits = loss.logits
    if not records_gradient(logits):
        return loss.value(out, dtype)
    refuse_out(_OP, out)
    if records_gradient(loss.weight):
        refuse_gradient(_OP, "weight")
    if records_gradient(loss.label_smoothing):
        refuse_gradient(_OP, "label_smoothing")
    if is_intercepted(logits):
        with naming(_OP):
            refuse_transforms(logits)
    overwrites = may_overwrite and not shapes.may_overlap_itself(logits.shape, logits.stride(), 1)
    # A float16 gradient underflows before its loss scale is known. A dy per row is seldom all ones,
    # and applying it afterwards would cost more than reading the logits again.
    if overwrites and logits.dtype != torch.float16 and loss.reduction != "none":
        return PolyopsFusedCrossEntropy.apply(logits, loss)
    return PolyopsCrossEntropy.apply(logits, (loss, dtype, overwrites))
