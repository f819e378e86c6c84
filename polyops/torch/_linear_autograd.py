"""Checks a linear loss's heads, and records it: as a node of autograd's graph, or as an operator for a compiler."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polyops.core import shapes
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call, Op, Options
from polyops.ops._loss_totals import RESCALE
from polyops.torch import _internals, _operators
from polyops.torch._autograd import records_gradient, refuse_lost_gradients
from polyops.torch._composite_gradients import pulled_back
from polyops.torch._composite_losses import composite_loss
from polyops.torch._errors import naming_as_pytorch
from polyops.torch._linear_loop import Head, LinearLoss, Wanted
from polyops.torch._operands import plain, unlisted
from polyops.torch._refusals import sharded_backward_error
from polyops.torch._serving import COMPOSITE, KERNELS, full_path_of, kernels_serve_backward
from polyops.torch._sharded import Shard

_HEAD_NAMES = ("input", "linear_weight", "linear_bias", "target_input", "target_weight", "target_bias")


class Linear(NamedTuple):
    """A loss as a linear one. Its tensors are each head's three, the op's other arrays, and then the tokens to keep."""

    op: Op
    fused: Op | None  # the op that gives the loss with its gradient
    head_count: int = 1

    @property
    def name(self) -> str:
        return f"linear_{self.op.name}"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return *_HEAD_NAMES[: 3 * self.head_count], *self.op.arrays[self.head_count :], "kept"

    def heads(self, tensors: Arrays) -> list[Head]:
        return [Head(*tensors[3 * number : 3 * number + 3]) for number in range(self.head_count)]

    def loop(self, tensors: Arrays, settings: "_Settings", shard: Shard | None = None) -> LinearLoss:
        others, (dtype, max_bytes, options) = tensors[3 * self.head_count : -1], settings
        return LinearLoss(Call(self.op, options), self.heads(tensors), others, tensors[-1], dtype, max_bytes, shard)

    def composite(self, settings: "_Settings", tensors: Arrays) -> Any:
        """In PyTorch's own operations, from the whole logits."""
        heads = [[one if one is None else one.to(settings.dtype) for one in head] for head in self.heads(tensors)]
        arrays = (*[F.linear(*head) for head in heads], *tensors[3 * self.head_count : -1])
        return composite_loss(self.op, arrays, settings.options)

    def composite_gradients(self, settings: "_Settings", tensors: Arrays, wanted: Wanted, upstream: Arrays) -> Arrays:
        tracked = list(itertools.compress(range(3), wanted))
        return pulled_back(functools.partial(self.composite, settings), tensors, tracked, upstream)


class _Settings(NamedTuple):
    dtype: torch.dtype  # of the logits
    max_bytes: int | None
    options: Options


def _logit_dtype(heads: Sequence[Head]) -> torch.dtype:
    """That of `F.linear`, after checking dtypes and devices as it would."""
    first, dtypes = heads[0].input, set()
    named = dict(zip(_HEAD_NAMES[: 3 * len(heads)], itertools.chain(*heads), strict=True))
    is_autocast = first.device.type != "meta" and torch.is_autocast_enabled(first.device.type)
    for name, tensor in named.items():
        if tensor is None and name.endswith("bias"):
            continue
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise ArgumentTypeError(f"{name} must be a tensor of floats, not {getattr(tensor, 'dtype', type(tensor))}")
        if tensor.device != first.device:
            raise ArgumentError(f"{name} is on {tensor.device}, but input is on {first.device}")
        is_cast = is_autocast and tensor.dtype != torch.float64
        dtypes.add(torch.get_autocast_dtype(first.device.type) if is_cast else tensor.dtype)
    if len(dtypes) > 1:
        found = ", ".join(f"{name} {tensor.dtype}" for name, tensor in named.items() if tensor is not None)
        raise ArgumentTypeError(f"the tensors of the matrix products must have one dtype, but have {found}")
    return dtypes.pop()


def _check_shapes(heads: Sequence[Head]) -> None:
    for number, (inputs, weight, bias) in enumerate(heads):
        input_name, weight_name, bias_name = _HEAD_NAMES[3 * number : 3 * number + 3]
        if weight.ndim != 2 or inputs.shape[-1:] != weight.shape[1:]:
            raise ArgumentError(
                f"{weight_name} must have shape (classes, features), with the features last in {input_name}, "
                f"but they have shapes {tuple(weight.shape)} and {tuple(inputs.shape)}"
            )
        if len(weight) != len(heads[0].weight):
            raise ArgumentError(
                f"{weight_name} has {len(weight)} classes, but linear_weight has {len(heads[0].weight)}: "
                "cut a padded head to the other's size"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ArgumentError(f"{bias_name} has shape {tuple(bias.shape)}, but must have shape ({len(weight)},)")


def _spread(gradients: Sequence[Tensor], wanted: Wanted, count: int) -> list[Tensor | None]:
    """A gradient or None for each of `count` arguments, of which the head's are the first."""
    remaining = iter(gradients)
    return [next(remaining) if position < 3 and wanted[position] else None for position in range(count)]


class PolyopsLinearLoss(torch.autograd.Function):
    """Autograd rounds each gradient to its tensor's dtype, so a float32 sum is rounded only once it has been scaled."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Linear, _Settings, Shard | None, Wanted, bool], *tensors: Any) -> Any:
        linear, settings, shard, wanted, is_early = ctx.call = call
        ctx.save_for_backward(*tensors)
        loop, ctx.early = linear.loop(tensors, settings, shard), None
        if is_early and linear.fused:
            loss, *ctx.early = loop.forward_and_backward(linear.fused, wanted)
            return loss
        results, ctx.found = loop.forward(wanted), loop.found
        return unlisted(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        (linear, settings, shard, wanted, _), tensors = ctx.call, ctx.saved_tensors
        if not kernels_serve_backward(upstream):
            if shard:
                raise sharded_backward_error(linear.name)
            gradients = list(linear.composite_gradients(settings, tensors, wanted, upstream))
        elif early := ctx.early:  # they are given away, so a second backward pass computes its own
            ctx.early, ctx.found = None, []
            gradients = [dispatch(Call(RESCALE, ()), (one, *upstream), one) for one in early]
        else:
            loop = linear.loop(tensors, settings, shard)
            loop.found = list(ctx.found)
            gradients = list(loop.backward(upstream, wanted))
        return None, *_spread(gradients, wanted, len(tensors))


def define_operator(linear: Linear) -> None:
    """With no `upstream`, the operator gives the results, and if `is_early` the gradients too. Else only those."""
    count = len(linear.tensor_names)

    def split(arguments: Arrays) -> tuple[Arrays, _Settings, Arrays, Wanted, bool]:
        upstream, wanted, is_early, dtype, max_bytes, *options = arguments[count:]
        return arguments[:count], _Settings(dtype, max_bytes, tuple(options)), tuple(upstream), wanted, is_early

    def compute(*arguments: Any) -> list[Tensor]:
        tensors, settings, upstream, wanted, is_early = split(arguments)
        with naming_as_pytorch(linear.name):
            loop = linear.loop(tensors, settings)
            if upstream:
                results, gradients = [], list(loop.backward(upstream, wanted))
            elif is_early and linear.fused:
                loss, *gradients = loop.forward_and_backward(linear.fused, wanted)
                results = [loss]
            else:
                return list(loop.forward(wanted))
        return results + [
            one.to(like.dtype) for one, like in zip(gradients, itertools.compress(tensors, wanted), strict=True)
        ]

    def describe(*arguments: Any) -> list[Tensor]:
        tensors, (dtype, _, options), upstream, wanted, is_early = split(arguments)
        arrays = (*(head.stand_in(dtype) for head in linear.heads(tensors)), *tensors[3 * linear.head_count : -1])
        results = [] if upstream else _operators.empty_results(Call(linear.op, options), arrays)
        return results + [t.new_empty(t.shape) for t in itertools.compress(tensors, wanted) if upstream or is_early]

    def keep(ctx: Any, inputs: Arrays, output: list[Tensor]) -> None:
        tensors, ctx.settings, _, ctx.wanted, ctx.is_early = split(inputs)
        ctx.save_for_backward(*tensors, *(output[1:] if ctx.is_early else ()))

    def differentiate(ctx: Any, upstream: list[Tensor]) -> Any:
        (dtype, max_bytes, options), saved = ctx.settings, ctx.saved_tensors
        tensors, early = saved[:count], saved[count:]
        if not kernels_serve_backward(upstream, as_operator=True):
            gradients = list(linear.composite_gradients(ctx.settings, tensors, ctx.wanted, tuple(upstream)))
        elif early:
            gradients = [(one.to(upstream[0].dtype) * upstream[0]).to(one.dtype) for one in early]
        else:
            gradients = operator(*tensors, upstream, ctx.wanted, False, dtype, max_bytes, *options)
        return *_spread(gradients, ctx.wanted, count), [], None, None, None, None, *(None for _ in options)

    parameters = [f"Tensor? {name}" for name in linear.tensor_names]
    parameters += ["Tensor[] upstream", "bool[] wanted", "bool is_early", "ScalarType logit_dtype", "int? max_bytes"]
    operator = _operators.define(linear.name, [*parameters, *_operators.option_parameters(linear.op)], compute)
    operator.register_fake(describe)
    operator.register_autograd(differentiate, setup_context=keep)


def run(
    linear: Linear, tensors: Arrays, options: Options, max_bytes: Any, group: Any = None, offset: Any = None
) -> Any:
    path = full_path_of(linear.name, *tensors)
    with naming_as_pytorch(linear.name):
        heads = linear.heads(tensors)
        dtype, wanted = _logit_dtype(heads), [records_gradient(tensor) for tensor in tensors[:3]]
        if path is not COMPOSITE:  # there `F.linear` checks them, in a way that tracers can follow
            _check_shapes(heads)
        if max_bytes is not None and (max_bytes := shapes.as_integer(given := plain(max_bytes))) is None:
            raise ArgumentTypeError(f"max_bytes must be a whole number or None, not {given!r}")
    refuse_lost_gradients(linear.name, (*linear.tensor_names[3:], *linear.op.options), (*tensors[3:], *options))
    settings = _Settings(dtype, max_bytes, options := plain(options))
    # The gradients can come with the loss if they wait only for one factor. In float16 they would underflow before
    # the loss scale is known.
    is_early = any(wanted) and linear.fused is not None and dtype != torch.float16 and group is None
    is_early = is_early and options[linear.op.options.index("reduction")] != "none"
    # Saved-tensor hooks, as in a checkpoint, ask that little be kept until backward.
    is_early = is_early and (torch.compiler.is_dynamo_compiling() or not _internals.has_saved_tensor_hooks())
    if group is not None or offset is not None or path is KERNELS:
        return _eagerly(linear, tensors, settings, wanted, is_early, group, offset)
    if path is COMPOSITE:
        return linear.composite(settings, tensors)
    results = getattr(torch.ops.polyops, linear.name).v2(*tensors, [], wanted, is_early, dtype, max_bytes, *options)
    return results[0] if is_early else unlisted(results)


@_internals.hide_from_compiler
def _eagerly(
    linear: Linear, tensors: Arrays, settings: _Settings, wanted: Wanted, is_early: bool, group: Any, offset: Any
) -> Any:
    with naming_as_pytorch(linear.name):
        shard, weight = None, dict(zip(linear.tensor_names, tensors, strict=True)).get("weight")
        if group is not None or offset is not None:
            shard = Shard.of(Head(*tensors[:3]).stand_in(settings.dtype), -1, weight, group, offset)
        return PolyopsLinearLoss.apply((linear, settings, shard, wanted, is_early), *tensors)
