"""The gradient ops in PyTorch's own operations, for second derivatives and batched gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from polyops.core import registry, shapes
from polyops.core.errors import StateError
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call, Op
from polyops.ops import _dropout, _extrema, _logsumexp, _sampling, _softmax, _sums, _top_k
from polyops.torch import _internals
from polyops.torch._composite_losses import LOSSES, composite_loss
from polyops.torch._composites import widened
from polyops.torch._operands import alike, listed, plain
from polyops.torch._replay import replayed

Given = SimpleNamespace  # a gradient op's arrays and options by name, and `axes`, `call` and `scalars`


def pulled_back(
    function: Callable[[Arrays], Any], arrays: Arrays, tracked: Sequence[int], upstream: Arrays
) -> tuple[Tensor, ...]:
    """The gradients of the arrays at those positions. They are recorded if grad mode is on."""
    inputs = list(arrays)
    with torch.enable_grad(), torch.autocast(arrays[0].device.type, enabled=False):
        with _internals.without_transforms():
            # One array may have been computed from another. The gradient of a view stops there.
            for position in tracked:
                inputs[position] = arrays[position].view_as(arrays[position]).requires_grad_()
        results = zip(listed(function(tuple(inputs))), upstream, strict=False)
        pairs = [(y, dy.expand_as(y)) for y, dy in results if dy is not None and y.requires_grad]
    wanted = [inputs[position] for position in tracked]
    if not pairs:
        return tuple(map(torch.zeros_like, wanted))
    ys, dys = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, wanted, dys, create_graph=torch.is_grad_enabled(), materialize_grads=True)


def _total(given: Given, values: Tensor) -> Tensor:
    return values.sum(given.axes, keepdim=True) if given.axes else values


def _peak(given: Given, values: Tensor) -> Tensor:
    return values.detach().amax(given.axes, keepdim=True) if given.axes and values.numel() else values.detach()


def _row_dy(given: Given) -> Tensor:
    dy = widened(given.dy)
    return dy.reshape(shapes.reduced_shape(given.x.shape, given.axes, keepdims=True)) if dy.ndim else dy


def _masked(given: Given, values: Tensor, otherwise: float) -> Tensor:
    if getattr(given, "causal", False):
        rows, columns = (1, 1, *values.shape)[-2:]
        is_kept = torch.ones(rows, columns, dtype=torch.bool, device=values.device).tril(columns - rows)
        values = torch.where(is_kept.view(values.shape[-2:]), values, otherwise)
    return values if given.where is None else torch.where(given.where, values, otherwise)


def _probabilities(given: Given, z: Tensor, weights: Tensor | None = None) -> Tensor:
    """softmax(z), but zeros for a row of only -inf."""
    peak = _peak(given, z)
    is_empty = peak == -math.inf
    terms = (z - peak.masked_fill(is_empty, 0)).exp()
    terms = terms if weights is None else terms * weights
    return terms / _total(given, terms).masked_fill(is_empty, 1)


def _through_softmax(given: Given, y: Tensor, dy: Tensor) -> Tensor:
    y, dy = _masked(given, widened(y), 0), _masked(given, widened(dy), 0)
    return _masked(given, given.scale * y * (dy - _total(given, dy * y)), 0)


def _log_softmax_grad(given: Given) -> Tensor:
    y, dy = _masked(given, widened(given.y), -math.inf), _masked(given, widened(given.dy), 0)
    return _masked(given, given.scale * (dy - y.exp() * _total(given, dy)), 0)


def _softmax_grad(given: Given) -> Tensor:
    return _log_softmax_grad(given) if given.algorithm == "log" else _through_softmax(given, given.y, given.dy)


def _logsumexp_grad(given: Given) -> Tensor:
    z = _masked(given, widened(given.x), -math.inf)
    z = z if given.b is None else torch.where(given.b != 0, z, -math.inf)
    return _masked(given, _row_dy(given) * _probabilities(given, z, given.b), 0)


def _sum_grad(given: Given, squares: bool = False) -> Tensor:
    count = max(math.prod(given.x.shape[axis] for axis in given.axes), 1) if given.average else 1
    return 2 / count * _row_dy(given) * given.x if squares else (_row_dy(given) / count).expand(given.x.shape)


def _extremum_grad(given: Given, sign: int) -> Tensor:
    peak = _peak(given, sign * given.x)
    ties = sign * given.x == peak
    return torch.where(peak.isnan(), math.nan, torch.where(ties, _row_dy(given) / _total(given, ties).clamp(min=1), 0))


def _dropout_grad(given: Given) -> Tensor:
    """A kernel draws the pattern of the forward pass again, which is the same for a whole batch of gradients."""
    dy, call = given.dy, given.call._replace(op=_dropout.DROPOUT_GRAD, options=(given.ratio, None))
    with _internals.without_transforms():
        ones = torch.ones((), dtype=dy.dtype, device=dy.device).expand(dy.shape)
        is_kept = dispatch(call, (ones, given.seed), None, given.scalars) != 0
    return torch.where(is_kept, widened(dy) / (1 - given.ratio), 0)


def _softmax_dropout_grad(given: Given) -> Tensor:
    y = _probabilities(given, _masked(given, given.scale * widened(given.x), -math.inf))
    return _through_softmax(given, y, _dropout_grad(given))


def _top_k_grad(given: Given) -> Tensor:
    (axis,) = given.axes
    indices = given.x.argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, given.k)
    return given.dy.new_zeros(given.x.shape).scatter(axis, indices, given.dy)


def _sampled_logprob_grad(given: Given) -> Tensor:
    z, ids = _masked(given, widened(given.logits), -math.inf), given.ids.unsqueeze(-1)
    temperature = given.temperature if given.temperatures is None else given.temperatures
    temperature = torch.as_tensor(temperature, dtype=z.dtype, device=z.device).unsqueeze(-1)
    is_certain = (temperature == 0) | (_peak(given, z) == math.inf)
    scale, is_chosen = 1 / torch.where(is_certain, 1, temperature), torch.arange(z.shape[-1], device=z.device) == ids
    slopes = scale * (is_chosen.to(z.dtype) - (torch.where(is_certain, 0, z) * scale).softmax(-1))
    gradient = torch.where(is_certain, 0, given.dlogprob.unsqueeze(-1) * slopes)
    return _masked(given, torch.where(ids < 0, math.nan, gradient), 0)


_WRITTEN_OUT: dict[Op, Callable[[Given], Tensor]] = {
    _softmax.SOFTMAX_GRAD: _softmax_grad,
    _softmax.LOG_SOFTMAX_GRAD: _log_softmax_grad,
    _logsumexp.LOGSUMEXP_GRAD: _logsumexp_grad,
    _sums.SUM_GRAD: _sum_grad,
    _sums.MEAN_GRAD: _sum_grad,
    _sums.SUM_SQUARES_GRAD: partial(_sum_grad, squares=True),
    _extrema.MAX_GRAD: partial(_extremum_grad, sign=1),
    _extrema.MIN_GRAD: partial(_extremum_grad, sign=-1),
    _top_k.TOP_K_GRAD: _top_k_grad,
    _sampling._LOGPROB_GRAD: _sampled_logprob_grad,
    _dropout.DROPOUT_GRAD: _dropout_grad,
    _dropout.COPY_GRAD: lambda given: given.dy,
    _dropout.SOFTMAX_DROPOUT_GRAD: _softmax_dropout_grad,
}


def _forward_arrays(op: Op, named: dict[str, Any], like: Tensor) -> Arrays:
    """Zeros stand for an array that was not saved, since the gradient does not depend on it."""

    def array(position: int, name: str) -> Any:
        if name in named and not (named[name] is None and op.requires(position)):
            return named[name]
        return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)

    return tuple(array(position, name) for position, name in enumerate(op.arrays))


def composite_gradients(forward: Call, arrays: Arrays, tracked: Sequence[int], scalars: Arrays) -> Sequence[Tensor]:
    """The gradients of the forward call's arrays at those positions, from the `arrays` of its gradient op.

    They may be wider than their arrays. Autograd rounds them.
    """
    op, like = forward.op, arrays[0]
    call, forward = op.backward.call(forward), forward._replace(options=plain(forward.options))
    named = dict(zip(call.op.arrays, alike(arrays), strict=True))
    if written_out := _WRITTEN_OUT.get(call.op):
        given = Given(**named, **dict(zip(call.op.options, plain(call.options), strict=True)))
        given.call, given.scalars = call, scalars
        given.axes = shapes.canonical_axes(getattr(given, "axis", -1), like.shape)
        return [written_out(given)]
    if op in LOSSES:
        function = partial(composite_loss, op, options=forward.options)
    elif op.expand or op.name in registry.FUSED:
        function = partial(replayed, forward)
    else:
        raise StateError(f"{op.name}: this op has no second derivatives and no batched gradients")
    upstream = tuple(named.get(f"d{name}") for name in op.backward.gradient.results)
    return pulled_back(function, _forward_arrays(op, named, like), tracked, upstream)
