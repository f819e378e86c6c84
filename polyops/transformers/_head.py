"""Runs a model's head with its loss, so that the whole logits never exist."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from polyops.torch import _internals
from polyops.torch._serving import kernels_serve
from polyops.transformers._deferred import DeferredLogits, Head
from polyops.transformers._parts import Methods, is_watched, stock_class

_CROSS_ENTROPIES = (ForCausalLMLoss, ForMaskedLMLoss)
# What each model was seen to need its logits for. Deferring them again would only compute them twice.
_needs: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def why_not_fused(model: PreTrainedModel) -> str:
    """Asked at each step, since a head may gain an adapter or a hook at any time."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, and not a plain linear layer"
    if is_watched(head):
        return "its head has a hook, which must see the logits"
    if getattr(model, "_loss_function", ForCausalLMLoss) not in _CROSS_ENTROPIES:
        return "it has a loss function of its own, which must see the logits"
    if not torch.compiler.is_compiling() and (need := _needs.get(model)):
        return f"its code needs the logits for {need}"
    return ""


def _with_kernel(loss_function: Callable[..., Any], logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Logits that exist are deferred too, which spares their copy in float32."""
    is_deferred = kernels_serve(logits) and logits.is_floating_point()
    return loss_function(Head(logits).deferred() if is_deferred else logits, *args, **kwargs)


def _mapped(output: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A model's output, with each field changed by a function of its name and value."""
    if isinstance(output, Mapping):
        return type(output)(**{name: change(name, value) for name, value in output.items()})
    return tuple(change(None, value) for value in output) if type(output) is tuple else change(None, output)


def _settled(name: Any, value: Any) -> Any:
    if not isinstance(value, DeferredLogits):
        return value
    return None if value.head.has_loss and not value.head.values else value.computed("its output")


def _deferring(model: PreTrainedModel, forward: Callable[[], Any]) -> Any:
    linear, heads = model.get_output_embeddings(), []
    had_hooks = _internals.has_saved_tensor_hooks()

    def deferred_linear(input: Tensor) -> Tensor:
        tensors = input, linear.weight, linear.bias
        # A checkpoint around the head runs it again in backward, where it must save what it saved before.
        if not kernels_serve(*tensors) or _internals.has_saved_tensor_hooks() != had_hooks:
            return nn.functional.linear(*tensors)
        heads.append(Head(*tensors))
        return heads[-1].deferred()

    linear.forward = deferred_linear
    try:
        output = _mapped(forward(), _settled)
    finally:
        vars(linear).pop("forward", None)
    _needs[model] = next((head.needed_by for head in heads if head.needed_by), "")
    return output


@dataclass(frozen=True)
class Loss:
    fuses_head: bool

    def __str__(self) -> str:
        return "cross-entropy with its head" if self.fuses_head else "cross-entropy"

    def methods(self, stock: Any) -> Methods:
        stock_forward, stock_loss_function = stock.forward, stock.loss_function.fget
        position = list(inspect.signature(stock_forward).parameters).index("labels") - 1

        @functools.wraps(stock_forward)
        def forward(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
            labels = args[position] if len(args) > position else kwargs.get("labels")
            if labels is None or not model.training or why_not_fused(model):
                return stock_forward(model, *args, **kwargs)
            if torch.compiler.is_compiling():  # it fuses the loss itself, and frees logits that are not returned
                output = stock_forward(model, *args, **kwargs)
                return _mapped(output, lambda name, value: None if name == "logits" else value)
            return _deferring(model, functools.partial(stock_forward, model, *args, **kwargs))

        def loss_function(model: PreTrainedModel) -> Callable[..., Any]:
            own = stock_loss_function(model)
            return functools.partial(_with_kernel, own) if own in _CROSS_ENTROPIES else own

        methods = {"loss_function": stock.loss_function.getter(loss_function)}
        return methods | {"forward": forward} if self.fuses_head else methods


def recognise(module: nn.Module, fuses_head: bool) -> Loss | None:
    if not isinstance(module, PreTrainedModel) or not isinstance(stock_class(module).loss_function, property):
        return None
    takes_labels = "labels" in inspect.signature(stock_class(module).forward).parameters
    return Loss(fuses_head) if takes_labels and module.get_output_embeddings() is not None else None
