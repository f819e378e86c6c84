"""The autograd nodes of eager calls. Each runs plans that were made once, when its kind of call was new."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from polyops.dispatch import dispatch
from polyops.inference import losses
from polyops.request import Plan
from polyops.torch._refusals import refuse_create_graph
from polyops.torch._rules import Arrays, Rule

_TENSOR_OR_NONE = (torch.Tensor, type(None))
_RESCALE = ("cross_entropy", losses.rescale, (), None, None)


def are_tensors(arrays: Arrays) -> bool:
    return all(isinstance(array, _TENSOR_OR_NONE) for array in arrays)


def _save_mixed(ctx: Any, arrays: Arrays) -> None:
    """PyTorch watches its own tensors for changes. Arrays of other libraries are copied instead."""
    ctx.copies = [None if isinstance(array, torch.Tensor) else copy.deepcopy(array) for array in arrays]
    ctx.save_for_backward(*(array if isinstance(array, torch.Tensor) else None for array in arrays))


def _saved_mixed(ctx: Any) -> Arrays:
    return tuple(
        copied if tensor is None else tensor for tensor, copied in zip(ctx.saved_tensors, ctx.copies, strict=True)
    )


@dataclass(frozen=True)
class OpSteps:
    forward: Plan
    rule: Rule
    only_tensors: bool


class Polyops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, call: tuple[OpSteps, Arrays, Arrays]) -> Any:
        steps, arrays, scalars = call
        ctx.call = steps, scalars
        result = steps.forward(arrays, None, scalars)
        if type(result) is tuple:
            ctx.set_materialize_grads(False)  # the gradient of an unused result would cost a slower kernel
        if steps.only_tensors:
            ctx.save_for_backward(*steps.rule.needs(arrays, result))
        else:
            _save_mixed(ctx, steps.rule.needs(arrays, result))
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        steps, scalars = ctx.call
        rule = steps.rule
        if upstream[0] is None and upstream[-1] is None:
            return None, None
        if not rule.is_twice_differentiable:
            refuse_create_graph(rule.op)
        kept = ctx.saved_tensors if steps.only_tensors else _saved_mixed(ctx)
        return dispatch(rule.backward, rule.operands(kept, upstream), None, scalars), None


@dataclass(frozen=True)
class LossSteps:
    divisor: Plan | None
    rows: Plan
    total: Plan | None
    gradient: tuple[Any, ...]  # a request, as the layout of dy is not known before backward
    overwrites: bool
    only_tensors: bool


class PolyopsCrossEntropy(torch.autograd.Function):
    """Forward reads the logits. Backward reads them again, and applies dy before it rounds."""

    @staticmethod
    def forward(ctx: Any, logits: Any, call: tuple[LossSteps, Arrays]) -> Any:
        steps, (_, labels, weight) = call
        ctx.steps = steps
        rows = steps.rows((logits, labels, weight, None, None), None, ())
        divisor = steps.divisor((labels, weight), None, ()) if steps.divisor else None
        if steps.only_tensors:
            ctx.save_for_backward(logits, labels, weight, divisor)
        else:
            _save_mixed(ctx, (logits, labels, weight, divisor))
        return steps.total((rows, divisor), None, ()) if steps.total else rows

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        refuse_create_graph("cross_entropy")
        steps = ctx.steps
        logits, labels, weight, divisor = ctx.saved_tensors if steps.only_tensors else _saved_mixed(ctx)
        out = logits.detach() if steps.overwrites else None
        return dispatch(steps.gradient, (logits, labels, weight, dy, divisor), out), None


class PolyopsFusedCrossEntropy(torch.autograd.Function):
    """Forward replaces the logits with their gradient for dy = 1. Backward has work only for another dy."""

    @staticmethod
    def forward(ctx: Any, logits: Any, call: tuple[LossSteps, Arrays]) -> Any:
        steps, (_, labels, weight) = call
        assert steps.total is not None
        divisor = steps.divisor((labels, weight), None, ()) if steps.divisor else None
        # It shares the logits' version counter, so any other node that saved them raises in backward.
        gradient = logits.detach()
        rows, _ = steps.rows((logits, labels, weight, None, divisor), gradient, (1.0,))
        ctx.save_for_backward(gradient)
        return steps.total((rows, divisor), None, ())

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        refuse_create_graph("cross_entropy")
        gradient = ctx.saved_tensors[0].detach()
        if dy.is_cpu and dy.item() == 1:
            # Whoever receives it may write to it, so a second backward must raise in this case too.
            torch.autograd.graph.increment_version(gradient)
            return gradient, None
        return dispatch(_RESCALE, (gradient, dy), gradient), None
