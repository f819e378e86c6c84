"""Each op as a PyTorch operator, `torch.ops.polyops.*`, for torch.compile and dispatch modes.

A call through the dispatcher costs microseconds, so ordinary eager calls skip it. Saved programs name an operator's
overload and arguments, so those of `v2` are a stored format: a new argument needs a default.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from polyops.core import dtypes, registry
from polyops.core.errors import naming
from polyops.core.problem import ArrayInfo
from polyops.core.shapes import Axis
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call, Op, Options
from polyops.torch._arrays import LIBRARY
from polyops.torch._autograd import refuse_lost_gradients, shared_out, zero_like
from polyops.torch._composite_gradients import composite_gradients
from polyops.torch._errors import naming_as_pytorch
from polyops.torch._operands import as_tensor, listed, plain, torch_dtype, unlisted
from polyops.torch._refusals import lost_gradient
from polyops.torch._serving import kernels_serve_backward

_AXES = "int[1]?"
# By the annotation of an option of `infer`.
_SCHEMA_TYPES = {
    Axis: _AXES,
    dtypes.DTypeLike: "ScalarType?",
    int: "int",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
}
_OPTION_TYPES = {
    name: [_SCHEMA_TYPES[one.annotation] for one in op.parameters[len(op.arrays) :]]
    for name, op in registry.OPS.items()
}


def run(op: Op, arrays: Arrays, options: Options) -> Any:
    """What `dispatch` would give."""
    refuse_lost_gradients(op.name, op.options, options)
    # An int that the compiler has made a symbol does not stand for a list of one.
    pairs = zip(_OPTION_TYPES[op.name], plain(options), strict=True)
    given = [[option] if kind == _AXES and isinstance(option, int) else option for kind, option in pairs]
    return unlisted(getattr(torch.ops.polyops, op.name).v2(*map(as_tensor, arrays), *given))


def _split(op: Op, arguments: Arrays) -> tuple[Call, Arrays]:
    options = tuple(tuple(one) if isinstance(one, list) else one for one in arguments[len(op.arrays) :])
    return Call(op, options), arguments[: len(op.arrays)]


def empty_results(call: Call, arrays: Arrays) -> list[Tensor]:
    infos: list[ArrayInfo | None] = [None if array is None else LIBRARY.info(array) for array in arrays]
    with naming(call.op.name):
        results = call.op.problem(infos, call.options).results
    return [arrays[0].new_empty(result.shape, dtype=torch_dtype(result.dtype)) for result in results]


def keep_for_backward(ctx: Any, call: Call, arrays: Arrays, results: list[Tensor]) -> None:
    backward = call.op.backward
    tracked = [position for position, array in enumerate(arrays) if array is not None and array.requires_grad]
    for position in tracked:
        if position not in backward.differentiable:
            raise lost_gradient(call.op.name, call.op.arrays[position])
    ctx.call, ctx.tracked = call, tracked
    ctx.save_for_backward(*backward.saved(arrays, tuple(results), backward.wanted(tracked)[0]))


def run_backward(ctx: Any, upstream: list[Tensor], run_call: Callable[[Call, Arrays], Any]) -> list[Tensor | None]:
    """The gradient of each of the forward call's arrays, or None."""
    op = ctx.call.op
    wanted, positions = op.backward.wanted(ctx.tracked)
    arrays = op.backward.arrays(ctx.saved_tensors, tuple(upstream), zero_like)
    if kernels_serve_backward(upstream, as_operator=True):
        found: Sequence[Tensor] = shared_out(run_call(op.backward.call(ctx.call, wanted), arrays), positions)
    else:
        found = composite_gradients(ctx.call, arrays, ctx.tracked, op.default_scalars)
    gradients = dict(zip(ctx.tracked, found, strict=True))
    return [gradients.get(position) for position in range(len(op.arrays))]


def option_parameters(op: Op) -> list[str]:
    return [f"{kind} {name}" for kind, name in zip(_OPTION_TYPES[op.name], op.options, strict=True)]


def define(name: str, parameters: list[str], compute: Callable[..., list[Tensor]]) -> Any:
    schema = f"({', '.join(parameters)}) -> Tensor[]"
    return torch.library.custom_op(f"polyops::{name}.v2", compute, mutates_args=(), schema=schema)


def _define(op: Op) -> None:
    def compute(*arguments: Any) -> list[Tensor]:
        with naming_as_pytorch(op.name):
            return listed(dispatch(*_split(op, arguments), None, op.default_scalars))

    def describe(*arguments: Any) -> list[Tensor]:
        return empty_results(*_split(op, arguments))

    def keep(ctx: Any, inputs: Arrays, output: list[Tensor]) -> None:
        call, arrays = _split(op, inputs)
        keep_for_backward(ctx, call, arrays, output)

    def differentiate(ctx: Any, upstream: list[Tensor]) -> Any:
        gradients = run_backward(ctx, upstream, lambda call, arrays: run(call.op, arrays, call.options))
        return *gradients, *(None for _ in op.options)

    parameters = [f"Tensor{'' if op.requires(i) else '?'} {name}" for i, name in enumerate(op.arrays)]
    operator = define(op.name, parameters + option_parameters(op), compute)
    operator.register_fake(describe)
    if op.gradient:
        operator.register_autograd(differentiate, setup_context=keep)


for _op in registry.OPS.values():
    _define(_op)
