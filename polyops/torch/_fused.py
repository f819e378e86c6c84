"""Fused functions under torch.compile. Two operators serve them all, and a text says which function and call it is."""

import ast
import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polyops.core import registry
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call
from polyops.torch._operands import listed
from polyops.torch._operators import empty_results, keep_for_backward, run_backward

_TENSOR, _FLOAT = b"tensor", b"float"  # in the text, in place of the arguments that the operators take
_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)
_tuple_results: dict[str, bool] = {}  # by text


def _fixed(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_fixed(name, item) for item in value])
    if value is None or isinstance(value, (bool, str, float)):
        return value
    if isinstance(value, int):
        return operator.index(value)  # the compiler may have made it a symbol
    raise ArgumentTypeError(f"{name}: under torch.compile, an argument cannot be a {type(value).__name__}")


@torch.compiler.assume_constant_result
def _text(name: str, arguments: tuple[Any, ...], keywords: tuple[str, ...], device: Any, backend: Any) -> str:
    return repr((name, arguments, keywords, None if device is None else str(device), backend))


@torch.compiler.assume_constant_result
def _returns_tuple(text: str) -> bool:
    """The operator has just been traced, so this is known."""
    return _tuple_results[text]


def as_operator(
    name: str, values: tuple[Any, ...], keywords: tuple[str, ...], device: Any, backend: Any, out: Any, dtype: Any
) -> Any:
    if out is not None:
        raise ArgumentError(f"{name}: out= cannot be used under torch.compile")
    tensors = [value for value in values if isinstance(value, Tensor)]
    floats = [value for value in values if isinstance(value, float)]
    arguments = [
        _TENSOR if isinstance(value, Tensor) else _FLOAT if isinstance(value, float) else _fixed(name, value)
        for value in values
    ]
    text = _text(name, tuple(arguments), keywords, device, backend)
    results = torch.ops.polyops.fused.default(text, tensors, floats, dtype)
    return tuple(results) if len(results) > 1 or _returns_tuple(text) else results[0]


def _bound(text: str, tensors: list[Tensor], floats: list[float], dtype: Any) -> tuple[Any, Call, Arrays]:
    """The function's variant, its forward call, and that call's arrays."""
    name, arguments, keywords, device, backend = _parsed(text)
    sources = {_TENSOR: iter(tensors), _FLOAT: map(float, floats)}
    values = tuple(next(sources[one]) if isinstance(one, bytes) else one for one in arguments)
    variant, arrays, options = registry.FUSED[name].bind(values, keywords)
    return variant, Call(variant.op, (*options, dtype), device, backend), arrays


@torch.library.custom_op(
    "polyops::fused",
    mutates_args=(),
    schema="(str text, Tensor[] tensors, float[] floats, ScalarType? dtype) -> Tensor[]",
)
def _forward(text: str, tensors: list[Tensor], floats: list[float], dtype: Any) -> list[Tensor]:
    return listed(dispatch(*_bound(text, tensors, floats, dtype)[1:]))


@_forward.register_fake
def _describe_forward(text: str, tensors: list[Tensor], floats: list[float], dtype: Any) -> list[Tensor]:
    variant, call, arrays = _bound(text, tensors, floats, dtype)
    results = empty_results(call, arrays)
    _tuple_results[text] = variant.returns_tuple
    return results


def _gradient_call(
    text: str, tensors: list[Tensor], floats: list[float], upstream: list[Tensor | None], wanted: str
) -> tuple[Call, Arrays]:
    _, call, arrays = _bound(text, tensors, floats, None)
    return call.op.backward.call(call, wanted), (*arrays, *upstream)


@torch.library.custom_op(
    "polyops::fused_grad",
    mutates_args=(),
    schema="(str text, Tensor[] tensors, float[] floats, Tensor?[] upstream, str wanted) -> Tensor[]",
)
def _backward(*arguments: Any) -> list[Tensor]:
    return listed(dispatch(*_gradient_call(*arguments)))


_backward.register_fake(lambda *arguments: empty_results(*_gradient_call(*arguments)))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.text, tensors, ctx.floats, _ = inputs
    _, call, arrays = _bound(*inputs)
    # Keywords may have put the tensors in another order than the parameters'.
    ctx.order = _bound(ctx.text, [np.array(i) for i in range(len(tensors))], ctx.floats, None)[2]
    keep_for_backward(ctx, call, arrays, output)


def _differentiate(ctx: Any, upstream: list[Tensor]) -> Any:
    positions = np.argsort(ctx.order).tolist()

    def run(call: Call, arrays: Arrays) -> Arrays:
        tensors, padded = [arrays[position] for position in positions], list(arrays[len(positions) :])
        return tuple(torch.ops.polyops.fused_grad.default(ctx.text, tensors, ctx.floats, padded, call.option("wanted")))

    gradients = run_backward(ctx, upstream, run)
    # PyTorch takes an empty list for a list of tensors, whose gradients must be a list too.
    return None, [gradients[position] for position in positions], None if ctx.floats else [], None


_forward.register_autograd(_differentiate, setup_context=_keep)
