"""Records a call of `ops` for autograd. The backward pass is the op's `_grad` kernel, with the same options."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from polyops import planning
from polyops.arrays import library_of
from polyops.arrays.torch_arrays import records_gradient
from polyops.dispatch import dispatch
from polyops.errors import ArgumentError, StateError
from polyops.inference import dropout, losses, reductions, softmax
from polyops.request import Plan, Request

Arrays = tuple[Any, ...]
_TENSOR_OR_NONE = (torch.Tensor, type(None))


def save(ctx: Any, arrays: Arrays) -> None:
    """Keeps arrays for backward. PyTorch watches its own for changes; those of other libraries are copied."""
    ctx.foreign = {i: copy.deepcopy(a) for i, a in enumerate(arrays) if not isinstance(a, _TENSOR_OR_NONE)}
    ctx.save_for_backward(*(_replaced(arrays, dict.fromkeys(ctx.foreign)) if ctx.foreign else arrays))


def saved(ctx: Any) -> Arrays:
    return _replaced(ctx.saved_tensors, ctx.foreign) if ctx.foreign else ctx.saved_tensors


def _replaced(arrays: Arrays, by_position: dict[int, Any]) -> Arrays:
    return tuple(by_position.get(i, array) for i, array in enumerate(arrays))


def refuse_create_graph(op: str) -> None:
    if torch.is_grad_enabled():
        raise StateError(f"{op}: second derivatives are not supported, but backward got create_graph=True")


def refuse_out(op: str, out: Any) -> None:
    if out is not None:
        raise ArgumentError(f"{op}: out= cannot be used when a tensor requires grad: leave it out, or detach")


def refuse_gradient(op: str, name: str) -> None:
    raise ArgumentError(f"{op}: {name} requires grad, but this call has no gradient for it: detach it")


class Rule:
    """The gradient of one kind of call with respect to its first array.

    By default the `_grad` kernel takes that array, dy, and the call's other arrays.
    """

    is_twice_differentiable = False

    def __init__(self, request: Request, infer: Callable[..., Any], x: Any) -> None:
        self.forward = tuple(request)
        op = request.op.removesuffix("_grad") + "_grad"
        self.backward = (op, infer, self.options(request), request.device, request.backend)

    def options(self, request: Request) -> tuple[Any, ...]:
        # The last is always the result's dtype.
        return (*copy.deepcopy(request.options[:-1]), None)

    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return arrays

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        return (kept[0], *upstream, *kept[1:])


class _Softmax(Rule):
    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return (result, *arrays[1:])


class _Extremum(Rule):
    def options(self, request: Request) -> tuple[Any, ...]:
        return (*super().options(request)[:2], "split", None)


class _Total(Rule):
    """A sum's gradient needs only the shape of x, so x may be freed or changed."""

    def __init__(self, request: Request, infer: Callable[..., Any], x: Any) -> None:
        super().__init__(request, infer, x)
        self.shape, self.dtype = x.shape, x.dtype

    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return ()

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        (dy,) = upstream
        return dy.new_empty_strided(self.shape, (0,) * len(self.shape), dtype=self.dtype), dy


class _Dropout(Rule):
    """Dropout is its own gradient, to any order."""

    is_twice_differentiable = True

    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return arrays[1:]

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        return (*upstream, *kept)


class _SoftmaxDropout(Rule):
    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        return (kept[0], *upstream, *kept[2:])


class _TokenLogprobs(Rule):
    def options(self, request: Request) -> tuple[Any, ...]:
        return (*super().options(request)[:2], None)

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        dlogprob, dentropy = (*upstream, None)[:2]
        return (*kept, dentropy.new_zeros(()) if dlogprob is None else dlogprob, dentropy)


# By op and inference: the rule, and the inference of the gradient.
_RULES: dict[tuple[str, Any], tuple[type[Rule], Callable[..., Any]]] = {
    ("softmax", softmax.softmax): (_Softmax, softmax.softmax_grad),
    ("log_softmax", softmax.softmax): (_Softmax, softmax.softmax_grad),
    ("logsumexp", softmax.logsumexp): (Rule, softmax.logsumexp_grad),
    ("sum", reductions.reduction): (_Total, reductions.reduction_grad),
    ("mean", reductions.reduction): (_Total, reductions.reduction_grad),
    ("sum_squares", reductions.reduction): (Rule, reductions.reduction_grad),
    ("max", reductions.reduction): (_Extremum, reductions.reduction_grad),
    ("min", reductions.reduction): (_Extremum, reductions.reduction_grad),
    ("dropout", dropout.dropout): (_Dropout, dropout.dropout),
    ("dropout", dropout.copy): (_Dropout, dropout.copy),
    ("dropout_grad", dropout.dropout): (_Dropout, dropout.dropout),
    ("dropout_grad", dropout.copy): (_Dropout, dropout.copy),
    ("softmax_dropout", dropout.softmax_dropout): (_SoftmaxDropout, dropout.softmax_dropout),
    ("token_logprobs", losses.token_logprobs): (_TokenLogprobs, losses.token_logprobs_grad),
}


class Polyops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, call: tuple[Rule, Arrays, Arrays]) -> Any:
        ctx.rule, arrays, ctx.scalars = call
        ctx.set_materialize_grads(False)
        # Grad mode is off here, so this finds the plain plan.
        result = dispatch(ctx.rule.forward, arrays, None, ctx.scalars)
        save(ctx, ctx.rule.needs(arrays, result))
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        rule = ctx.rule
        if upstream[0] is None and upstream[-1] is None:
            return None, None
        if not rule.is_twice_differentiable:
            refuse_create_graph(rule.forward[0])
        return dispatch(rule.backward, rule.operands(saved(ctx), upstream), None, ctx.scalars), None


def plan_for(request: Request, arrays: Arrays, out: Any) -> Plan:
    """The plan for a call in which some tensor requires grad. It raises unless every such one gets its gradient."""
    op = request.op
    refuse_out(op, out)
    if any(map(records_gradient, request.options)):
        refuse_gradient(op, "an option that takes a number")
    if op.endswith("_grad") and (op, request.infer) not in _RULES:
        raise ArgumentError("a tensor requires grad, but a gradient op is not differentiable: detach it")
    for position, array in enumerate(arrays[1:], 1):
        if records_gradient(array):
            inputs = planning.infer(request, tuple(map(_direct, arrays))).inputs
            refuse_gradient(op, next(operand.name for operand in inputs if operand.source == position))
    if (op, request.infer) not in _RULES:
        raise ArgumentError("a tensor requires grad, but b= and return_sign= have no gradient under autograd")
    kind, infer = _RULES[op, request.infer]
    rule, apply = kind(request, infer, arrays[0]), Polyops.apply
    return lambda arrays, out, scalars: apply(arrays[0], (rule, arrays, scalars))


def _direct(array: Any) -> Any:
    return None if array is None else library_of(array).direct(array)
