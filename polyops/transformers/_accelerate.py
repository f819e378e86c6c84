"""Gives each recognised module a subclass of its class, with the same name, whose methods call the kernels.

A method set on the module itself would keep the model alive in a cycle, and would stay bound to the original in a
copy. Pickles name `_unpickled` with its arguments, so those are a stored format.
"""

import functools
from typing import Any, TypeVar

import transformers
from torch import nn

from polyops.core import versions
from polyops.core.errors import ArgumentTypeError
from polyops.transformers import _activations, _gates, _head, _norms, _rotary, _sampler
from polyops.transformers._parts import LeftAlone, Methods, Part, Recogniser, parts_of, stock_class

versions.require("transformers", transformers.__version__)

Model = TypeVar("Model", bound=nn.Module)


def findings(module: nn.Module, fused_head: bool) -> list[Part | LeftAlone]:
    loss = functools.partial(_head.recognise, fuses_head=fused_head)
    # Each of a group's parts would replace `forward`, so only the first that is found counts.
    groups: list[list[Recogniser]] = [
        [loss, _norms.recognise, _activations.recognise, _rotary.recognise, _gates.recognise],
        [_sampler.recognise],
    ]
    found: list[Part | LeftAlone] = []
    for group in groups:
        try:
            for recognise in group:
                if part := recognise(module):
                    found.append(part)
                    break
        except LeftAlone as reason:
            found.append(reason)
    return found


def _subclass(stock: type, methods: Methods) -> type:
    # transformers and PEFT look modules up by their class's name.
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(stock)(stock.__name__, (stock,), {**names, "_polyops_stock": stock, **methods})


@functools.cache
def _accelerated_class(stock: type, parts: tuple[Part, ...]) -> type:
    def __reduce_ex__(module: nn.Module, protocol: int) -> Any:
        return _unpickled, (stock, _head.Loss(False) not in parts), module.__getstate__()

    methods = {name: method for part in parts for name, method in part.methods(stock).items()}
    return _subclass(stock, {**methods, "_polyops_parts": parts, "__reduce_ex__": __reduce_ex__})


def _replace(module: nn.Module, fused_head: bool) -> None:
    parts = tuple(part for part in findings(module, fused_head) if not isinstance(part, LeftAlone))
    if parts != parts_of(module):
        module.__class__ = _accelerated_class(stock_class(module), parts) if parts else stock_class(module)


@functools.cache
def _unpickling_class(stock: type, fused_head: bool) -> type:
    def __setstate__(module: nn.Module, state: Any) -> None:
        module.__class__ = stock
        module.__setstate__(state)
        _replace(module, fused_head)

    return _subclass(stock, {"__setstate__": __setstate__})


def _unpickled(stock: type, fused_head: bool) -> Any:
    """A blank module that is recognised anew once it has its state, since transformers may have changed."""
    return object.__new__(_unpickling_class(stock, fused_head))


def check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"{function}: model must be a torch.nn.Module, not a {type(model).__name__}")


def accelerate(model: Model, *, fused_head: bool = True) -> Model:
    """Replaces the model's norms, gated activations, rotary embedding, loss and sampler, in place, and returns it.

    The model computes what it did, within rounding. Its parameters, `state_dict` and hooks, and all other models, are
    untouched. In training mode with labels, the output's logits are None, unless `fused_head=False`.

    >>> import transformers, polyops.transformers
    >>> sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    >>> polyops.transformers.accelerate(model) is model
    True
    """
    check_model("accelerate", model)
    if not isinstance(fused_head, bool):
        raise ArgumentTypeError(f"accelerate: fused_head must be True or False, not {fused_head!r}")
    for module in model.modules():
        _replace(module, fused_head)
    return model
