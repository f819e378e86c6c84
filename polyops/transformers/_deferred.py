"""Logits that are computed only if something other than their cross-entropy needs them.

The model's own code runs on a `DeferredLogits`. Scaling, capping, widening and reshaping are only noted, and
`cross_entropy` then runs the head with its loss. Anything else computes the logits first, so the result is right
whatever the model does.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree

import polyops.torch
from polyops.torch._serving import kernels_serve

_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "is_cpu", "is_floating_point"}


class Head:
    """One call of a head, and the steps that were noted since. Without a weight, `hidden` is the logits."""

    def __init__(self, hidden: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        self.inputs, device = (hidden, weight, bias), hidden.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self.has_gradients = torch.is_grad_enabled()
        self.steps: list[tuple[int, Callable[[Tensor], Tensor]]] = []  # each with the position of its input
        self.values: list[Tensor] = []  # the logits and each step's result, once they are computed
        self.needed_by = ""
        self.has_loss = False

    def autocast(self) -> Any:
        return torch.autocast(*self._autocast)

    def replayed(self, hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
        with self.autocast(), torch.set_grad_enabled(self.has_gradients):
            values = [hidden if weight is None else functional.linear(hidden, weight, bias)]
            for source, step in self.steps:
                values.append(step(values[source]))
        return values

    def deferred(self) -> "DeferredLogits":
        hidden, weight, _ = self.inputs
        _, autocast_dtype, is_autocast = self._autocast
        is_cast = is_autocast and weight is not None and hidden.dtype != torch.float64
        shape = hidden.shape if weight is None else (*hidden.shape[:-1], len(weight))
        return DeferredLogits.of(self, _Form(hidden, tuple(shape), autocast_dtype if is_cast else hidden.dtype))


class _Form(NamedTuple):
    """The logits `scale * linear(rows)`, or with a cap `cap * tanh(scale * linear(rows))`."""

    rows: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: Any) -> "_Form | None":
        if type(factor) not in (int, float) or not 0 < factor < math.inf:
            return None
        return self._replace(cap=self.cap * factor) if self.cap else self._replace(scale=self.scale * factor)

    def over(self, divisor: Any) -> "_Form | None":
        return self.times(1 / divisor) if type(divisor) in (int, float) and divisor else None

    def after(self, name: str, step: Callable[[Tensor], Tensor], others: tuple[Any, ...]) -> "_Form | None":
        """The form after the function of that name, which `step` calls with its other arguments."""
        rows, classes = self.rows, self.shape[-1]
        if name in ("mul", "__mul__", "__rmul__", "div", "__truediv__") and len(others) == 1:
            return self.times(*others) if "mul" in name else self.over(*others)
        if name == "tanh" and not others and not self.cap:
            return self._replace(cap=1.0)
        if name in ("float", "to", "contiguous") and not any(isinstance(one, Tensor) for one in others):
            result = step(rows.new_empty((0,) * rows.ndim, dtype=self.dtype))
            is_kept = result.device == rows.device and result.dtype in (self.dtype, torch.float32)
            return self._replace(dtype=result.dtype) if is_kept else None
        if name in ("view", "reshape", "flatten"):
            result = step(torch.empty(self.shape, dtype=self.dtype, device="meta"))
            if result.shape[-1:] == (classes,) and result.dtype == self.dtype:
                return self._replace(rows=rows.reshape(*result.shape[:-1], rows.shape[-1]), shape=tuple(result.shape))
        if name == "__getitem__" and _slices_only_rows(others[0], rows.ndim):
            return self._replace(rows=(rows := step(rows)), shape=(*rows.shape[:-1], classes))
        return None


def _slices_only_rows(index: Any, rank: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(item, slice) or item is Ellipsis for item in items):
        return False
    return items[-1] in (slice(None), Ellipsis) or (len(items) < rank and Ellipsis not in items)


class _Placeholder(torch.autograd.Function):
    """Takes no memory, and is NaN to any code that gets past `__torch_function__`.

    Its gradient is needed only where the model hands its logits to an autograd function of its own.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, form: _Form, *inputs: Tensor | None) -> Tensor:
        ctx.head, ctx.position = head, len(head.steps)
        return form.rows.new_full((), math.nan, dtype=form.dtype).expand(form.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        wanted = ctx.needs_input_grad[2:]
        inputs = [
            one.detach().requires_grad_() if needs else one for one, needs in zip(ctx.head.inputs, wanted, strict=True)
        ]
        value = ctx.head.replayed(*inputs)[ctx.position]
        gradients = iter(
            torch.autograd.grad(value, [one for one, needs in zip(inputs, wanted, strict=True) if needs], upstream)
        )
        return None, None, *(next(gradients) if needs else None for needs in wanted)


class DeferredLogits(Tensor):
    head: Head
    form: _Form
    position: int  # among the head's values

    @staticmethod
    def of(head: Head, form: _Form) -> "DeferredLogits":
        logits = _Placeholder.apply(head, form, *head.inputs).as_subclass(DeferredLogits)
        logits.head, logits.form, logits.position = head, form, len(head.steps)
        return logits

    def computed(self, needed_by: str) -> Tensor:
        """All the head's steps are computed together, so that a later change in place is seen as it would have been."""
        head = self.head
        if not head.values:
            head.values, head.needed_by = head.replayed(*head.inputs), needed_by
        return head.values[self.position]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", repr(function))
        name = function.__self__.__name__ if name == "__get__" else name  # an attribute
        first, others = args[0] if args else None, (*args[1:], *kwargs.values())
        if isinstance(first, cls) and not first.head.values and not any(isinstance(one, cls) for one in others):
            if name in _METADATA:
                return super().__torch_function__(function, (cls,), args, kwargs)
            if first.head.has_gradients == torch.is_grad_enabled():
                if function is functional.cross_entropy:
                    result = first._cross_entropy(*args[1:], **kwargs)
                else:
                    result = first._noted(name, function, args[1:], kwargs)
                if result is not None:
                    return result
        args, kwargs = _pytree.tree_map_only(cls, lambda one: one.computed(name), (args, kwargs))
        return function(*args, **kwargs)

    def _noted(self, name: str, function: Any, args: Any, kwargs: Any) -> "DeferredLogits | None":
        def step(tensor: Tensor) -> Tensor:
            return function(tensor, *args, **kwargs)

        if (form := self.form.after(name, step, (*args, *kwargs.values()))) is None:
            return None
        self.head.steps.append((self.position, step))
        return DeferredLogits.of(self.head, form)

    def _cross_entropy(self, target: Tensor, *, size_average: Any, reduce: Any, **options: Any) -> Tensor | None:
        head, (rows, shape, dtype, scale, cap), (_, weight, bias) = self.head, self.form, self.head.inputs
        is_usual = size_average is None and reduce is None and kernels_serve(target, options["weight"])
        if not is_usual or len(shape) != 2 or target.dtype != torch.int64 or target.shape != shape[:1]:
            return None
        # The kernels' cap is c * tanh(x / c), and the head is linear, so what is left of the scale moves before it.
        if not math.isclose(scale := scale * (cap or 1), 1):
            rows, bias = rows * scale, None if bias is None else bias * scale
        with head.autocast():
            if weight is None:
                loss = polyops.torch.cross_entropy(rows, target, softcap=cap, **options)
            else:
                loss = polyops.torch.linear_cross_entropy(
                    rows, weight, target, linear_bias=bias, softcap=cap, **options
                )
        head.has_loss = True
        return loss if torch.is_autocast_enabled(rows.device.type) else loss.to(dtype)
