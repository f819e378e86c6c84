"""`ops` as PyTorch operators, `torch.ops.polyops.*`, for compilers, tracers and dispatch modes.

A call through the dispatcher costs microseconds, so ordinary eager calls go to `ops` directly.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from polyops import ops, shapes
from polyops.arrays.torch_arrays import is_intercepted, refuse_transforms
from polyops.errors import ArgumentTypeError, naming
from polyops.torch._refusals import lost_gradient, refuse_create_graph


def are_needed(op: str, tensor: Any, *others: Any) -> bool:
    """Whether PyTorch must see this call as an operator."""
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(
            f"{op}: the input must be a tensor, not a {type(tensor).__name__}: polyops.ops takes other arrays"
        )
    if not (torch.compiler.is_compiling() or is_intercepted(tensor) or tensor.is_meta):
        return False
    with naming(op):
        # A custom operator would drop a tangent in silence.
        for one in (tensor, *others):
            if isinstance(one, Tensor):
                refuse_transforms(one)
    return True


def _float_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float64


def _loss_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(_float_dtype(logits), torch.float32)


def _rows(x: Tensor, axis: Any, keepdims: bool = False) -> shapes.Shape:
    return shapes.reduced_shape(tuple(x.shape), shapes.canonical_axes(axis, tuple(x.shape)), keepdims)


def _like_first(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=_float_dtype(x))


@custom_op("polyops::softmax", mutates_args=())
def softmax(x: Tensor, axis: int, algorithm: str, dtype: torch.dtype | None) -> Tensor:
    return ops.softmax(x, axis, algorithm=algorithm, dtype=dtype)


@custom_op("polyops::softmax_grad", mutates_args=())
def softmax_grad(y: Tensor, dy: Tensor, axis: int, algorithm: str) -> Tensor:
    return ops.softmax_grad(y, dy, axis, algorithm=algorithm)


@softmax.register_fake
def _fake_softmax(x: Tensor, axis: int, algorithm: str, dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype or _float_dtype(x))


def _keep_softmax(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.options = inputs[1:3]
    ctx.save_for_backward(output)


def _softmax_backward(ctx: Any, dy: Tensor) -> Any:
    refuse_create_graph("softmax")
    return softmax_grad(*ctx.saved_tensors, dy, *ctx.options), None, None, None


@custom_op("polyops::logsumexp", mutates_args=())
def logsumexp(x: Tensor, axis: list[int], keepdims: bool, dtype: torch.dtype | None) -> Tensor:
    return ops.logsumexp(x, tuple(axis), keepdims=keepdims, dtype=dtype)


@custom_op("polyops::logsumexp_grad", mutates_args=())
def logsumexp_grad(x: Tensor, dy: Tensor, axis: list[int], keepdims: bool) -> Tensor:
    return ops.logsumexp_grad(x, dy, tuple(axis), keepdims=keepdims)


@logsumexp.register_fake
def _fake_logsumexp(x: Tensor, axis: list[int], keepdims: bool, dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(_rows(x, axis, keepdims), dtype=dtype or _float_dtype(x))


def _keep_logsumexp(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.options = inputs[1:3]
    ctx.save_for_backward(inputs[0])


def _logsumexp_backward(ctx: Any, dy: Tensor) -> Any:
    refuse_create_graph("logsumexp")
    return logsumexp_grad(*ctx.saved_tensors, dy, *ctx.options), None, None, None


@custom_op("polyops::dropout", mutates_args=())
def dropout(x: Tensor, seed: Tensor, ratio: float) -> Tensor:
    """With its seed as an operand it is a pure function, which a compiler may move or repeat."""
    return ops.dropout(x, ratio, seed=seed)[0]


def _keep_dropout(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, seed, ctx.ratio = inputs
    ctx.save_for_backward(seed)


def _dropout_backward(ctx: Any, dy: Tensor) -> Any:
    return dropout(dy, *ctx.saved_tensors, ctx.ratio), None, None


def _loss_keywords(weight: Any, ignore_index: int, label_smoothing: float, reduction: str) -> dict[str, Any]:
    return {"weight": weight, "ignore_index": ignore_index, "label_smoothing": label_smoothing, "reduction": reduction}


@custom_op("polyops::cross_entropy", mutates_args=())
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    keywords = _loss_keywords(weight, ignore_index, label_smoothing, reduction)
    return ops.cross_entropy(logits, labels, axis, **keywords)


@custom_op("polyops::cross_entropy_grad", mutates_args=())
def cross_entropy_grad(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    dy: Tensor,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    keywords = _loss_keywords(weight, ignore_index, label_smoothing, reduction)
    return ops.cross_entropy_grad(logits, labels, dy, axis, **keywords)


@cross_entropy.register_fake
def _fake_cross_entropy(logits: Tensor, labels: Tensor, weight: Any, axis: int, *options: Any) -> Tensor:
    return logits.new_empty(_rows(logits, axis) if options[-1] == "none" else (), dtype=_loss_dtype(logits))


def _keep_cross_entropy(ctx: Any, inputs: Any, output: Tensor) -> None:
    if inputs[2] is not None and ctx.needs_input_grad[2]:
        raise lost_gradient("cross_entropy", "weight")
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3])


def _cross_entropy_backward(ctx: Any, dy: Tensor) -> Any:
    refuse_create_graph("cross_entropy")
    return cross_entropy_grad(*ctx.saved_tensors, dy, *ctx.options), *(None,) * 6


@custom_op("polyops::token_logprobs", mutates_args=())
def token_logprobs(
    logits: Tensor, ids: Tensor, temperature: float, ignore_index: int, return_entropy: bool
) -> list[Tensor]:
    results = ops.token_logprobs(
        logits, ids, temperature=temperature, ignore_index=ignore_index, return_entropy=return_entropy
    )
    return list(results) if return_entropy else [results]


@custom_op("polyops::token_logprobs_grad", mutates_args=())
def token_logprobs_grad(
    logits: Tensor, ids: Tensor, dlogprob: Tensor, dentropy: Tensor | None, temperature: float, ignore_index: int
) -> Tensor:
    return ops.token_logprobs_grad(logits, ids, dlogprob, dentropy, temperature=temperature, ignore_index=ignore_index)


@token_logprobs.register_fake
def _fake_token_logprobs(
    logits: Tensor, ids: Tensor, temperature: float, ignore_index: int, return_entropy: bool
) -> list[Tensor]:
    return [logits.new_empty(_rows(logits, -1), dtype=_loss_dtype(logits)) for _ in range(1 + return_entropy)]


def _keep_token_logprobs(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.options = inputs[2:4]
    ctx.save_for_backward(*inputs[:2])


def _token_logprobs_backward(ctx: Any, upstream: list[Tensor]) -> Any:
    refuse_create_graph("token_logprobs")
    dlogprob, dentropy = (*upstream, None)[:2]
    return token_logprobs_grad(*ctx.saved_tensors, dlogprob, dentropy, *ctx.options), *(None,) * 4


for _operator in (softmax_grad, logsumexp_grad, dropout, cross_entropy_grad, token_logprobs_grad):
    _operator.register_fake(_like_first)
softmax.register_autograd(_softmax_backward, setup_context=_keep_softmax)
logsumexp.register_autograd(_logsumexp_backward, setup_context=_keep_logsumexp)
dropout.register_autograd(_dropout_backward, setup_context=_keep_dropout)
cross_entropy.register_autograd(_cross_entropy_backward, setup_context=_keep_cross_entropy)
token_logprobs.register_autograd(_token_logprobs_backward, setup_context=_keep_token_logprobs)
