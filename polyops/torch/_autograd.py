"""Records an eager call for autograd, as its op's `Gradient` says."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyops.arrays import library_of
from polyops.core.errors import ArgumentError, PolyopsError
from polyops.core.launches import Pick, picker
from polyops.core.symbolic import per_shape
from polyops.dispatch.cache import dispatching
from polyops.dispatch.op import Arrays, Call, Op, Plan
from polyops.dispatch.planning import infos_of
from polyops.torch._composite_gradients import composite_gradients
from polyops.torch._internals import quick_apply
from polyops.torch._refusals import lost_gradient, out_error, sharded_backward_error
from polyops.torch._serving import kernels_serve_backward


def records_gradient(array: Any) -> bool:
    if not (isinstance(array, Tensor) and array.requires_grad and torch.is_grad_enabled()):
        return False
    # Inference mode records nothing, even within `enable_grad`. The compiler cannot ask for it.
    return torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled()


def refuse_lost_gradients(op: str, names: Sequence[str], values: Sequence[Any]) -> None:
    """For arguments that get no gradient."""
    for name, value in zip(names, values, strict=True):
        if records_gradient(value):
            raise lost_gradient(op, name)


def check_differentiable(call: Call, arrays: Arrays) -> None:
    if call.op.gradient is None:
        raise ArgumentError("a tensor requires grad, but this op is not differentiable: detach it")
    # The results belong to the first array's library, so only a tensor's can be recorded.
    differentiable = call.op.backward.differentiable if isinstance(arrays[0], Tensor) else []
    for position, (name, value) in enumerate(zip(call.op.arrays + call.op.options, arrays + call.options, strict=True)):
        if records_gradient(value) and position not in differentiable:
            raise lost_gradient(call.op.name, name)


def save(ctx: Any, arrays: Sequence[Any]) -> None:
    """PyTorch watches its own tensors for changes. Arrays of other libraries are copied instead."""
    ctx.copies = [None if isinstance(array, Tensor) else copy.deepcopy(array) for array in arrays]
    ctx.save_for_backward(*(array if isinstance(array, Tensor) else None for array in arrays))


def saved(ctx: Any) -> Arrays:
    pairs = zip(ctx.saved_tensors, ctx.copies, strict=True)
    return tuple(copied if tensor is None else tensor for tensor, copied in pairs)


def zero_like(upstream: Arrays) -> Tensor:
    return next(one for one in upstream if one is not None).new_zeros(())


def shared_out(results: Any, gradients: Sequence[int]) -> Sequence[Tensor]:
    """Each array's gradient, from a backward call's result or tuple of them."""
    return [results[position] for position in gradients] if type(results) is tuple else (results,) * len(gradients)


@functools.lru_cache(maxsize=1024)
def _saving(op: Op, wanted: str) -> tuple[bool, Pick, Pick]:
    """Whether backward reads the input, and `Backward.saved` worked out for a call with one result and with all.

    Those two pick from the arrays, the results and None, in one tuple.
    """
    count, gradient = len(op.arrays), op.backward.gradient

    def pick(results: int) -> Pick:
        chosen = op.backward.saved(tuple(range(count)), tuple(range(count, count + results)), wanted)
        return picker([-1 if position is None else position for position in chosen])

    return gradient.reads_input, pick(1), pick(len(gradient.results))


class Recording(NamedTuple):
    """How one kind of call runs, and how its gradient does."""

    call: Call
    forward: Plan
    backward: Plan
    only_tensors: bool
    overwrites: bool  # the gradient takes the first array's memory
    is_sharded: bool
    saving: tuple[bool, Pick, Pick]
    tracked: list[int]  # the arrays that require grad
    gradients: tuple[int, ...]  # for each of those, which of the backward call's results is its own


def record(
    call: Call,
    arrays: Arrays,
    forward: Plan,
    backward: Callable[[Call], Plan],
    overwrites: bool = False,
    is_sharded: bool = False,
) -> Plan:
    """`forward` as a node of the graph. `backward` plans the call of its gradient."""
    tracked = [position for position in call.op.backward.differentiable if records_gradient(arrays[position])] or [0]
    wanted, gradients = call.op.backward.wanted(tracked)
    call = call._replace(options=copy.deepcopy(call.options))  # an axis may be a list
    only_tensors = all(array is None or isinstance(array, Tensor) for array in arrays)
    plans, saving = (forward, backward(call.op.backward.call(call, wanted))), _saving(call.op, wanted)
    return _as_node(Recording(call, *plans, only_tensors, overwrites, is_sharded, saving, tracked, gradients))


@per_shape
def _as_node(recording: Recording) -> Plan:
    pick = picker(recording.tracked)
    return lambda arrays, out, scalars: _apply((recording, arrays, scalars), *pick(arrays))


class Polyops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Recording, Arrays, Arrays], x: Tensor, *others: Tensor) -> Any:
        recording, arrays, scalars = call
        ctx.call, results = (recording, scalars), recording.forward(arrays, None, scalars)
        reads_input, pick_with_one, pick_with_all = recording.saving
        if not reads_input:
            arrays = (x.new_empty_strided(x.shape, (0,) * x.ndim), *arrays[1:])
        if type(results) is tuple:
            ctx.set_materialize_grads(False)  # the gradient of an unused result would cost a slower kernel
            kept = pick_with_all(arrays + results + (None,))
        else:
            kept = pick_with_one(arrays + (results, None))  # noqa: RUF005, unpacking is slower
        if recording.only_tensors:
            ctx.save_for_backward(*kept)
        else:
            save(ctx, kept)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        recording, scalars = ctx.call
        if upstream[0] is None and all(one is None for one in upstream):
            return None, *(None for _ in recording.gradients)
        if recording.is_sharded and not kernels_serve_backward(upstream):
            raise sharded_backward_error(recording.call.op.name)
        kept = ctx.saved_tensors if recording.only_tensors else saved(ctx)
        arrays = recording.call.op.backward.arrays(kept, upstream, zero_like)
        if not torch.is_grad_enabled():
            try:  # dispatch refuses what kernels cannot serve, so asking first would only cost time
                results = recording.backward(arrays, arrays[0].detach() if recording.overwrites else None, scalars)
                return None, *shared_out(results, recording.gradients)
            except PolyopsError:
                if kernels_serve_backward(upstream):
                    raise
        return None, *composite_gradients(recording.call, arrays, recording.tracked, scalars)


_apply = quick_apply(Polyops)


def plan_for(call: Call, arrays: Arrays, out: Any, plain: Callable[[], Plan]) -> Plan:
    """For a call in which a tensor requires grad."""
    if out is not None:
        raise out_error(call.op.name)
    has_one_gradient = not (call.op.gradient and call.op.gradient.arrays)
    if has_one_gradient and any(map(records_gradient, arrays[1:])):  # if it may not hold floats at all, this says so
        direct = tuple(None if array is None else library_of(array).direct(array) for array in arrays)
        call.op.problem(infos_of(direct), call.options)
    check_differentiable(call, arrays)
    return record(call, arrays, plain(), dispatching)  # the layout of dy is known only in backward
