"""Recognises the activations that gate a feed-forward block."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polyops import fuse, ops
from polyops.fusion.traced import erf, expit
from polyops.torch._serving import kernels_serve
from polyops.transformers import _probes
from polyops.transformers._parts import Methods, stock_class


@fuse
def _geglu(gate: Any, up: Any) -> Any:
    return 0.5 * gate * (1 + erf(gate * math.sqrt(0.5))) * up


@fuse
def _tanh_geglu(gate: Any, up: Any) -> Any:
    return gate * expit(math.sqrt(8 / math.pi) * gate * (1 + 0.044715 * gate * gate)) * up


@dataclass(frozen=True)
class Activation:
    """As a part, it is a module that spells its function out in several operations, where PyTorch has one."""

    name: str
    function: Callable[[Tensor], Tensor]
    gated: Callable[[Tensor, Tensor], Tensor]
    settings: _probes.Settings = ()  # of the module that computes it

    def __str__(self) -> str:
        return f"{self.name}, in one kernel"

    def methods(self, stock: Any) -> Methods:
        stock_forward, function = stock.forward, self.function

        @functools.wraps(stock_forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs and kernels_serve(*args) and _probes.still_has(module, self.settings):
                return function(*args)
            return stock_forward(module, *args, **kwargs)

        return {"forward": forward}


_ACTIVATIONS = (
    Activation("SiLU", functional.silu, ops.swiglu),
    Activation("GELU", functional.gelu, _geglu),
    Activation("tanh GELU", functools.partial(functional.gelu, approximate="tanh"), _tanh_geglu),
)


def matching(*functions: Callable[[Tensor], Tensor]) -> Activation | None:
    """The activation that all of these compute."""
    for activation in _ACTIVATIONS:
        if all(_probes.agree(function, activation.function, [(2, 3, 50)], torch.float64) for function in functions):
            return activation
    return None


def _forward_of(module: nn.Module, is_training: bool) -> Callable[[Tensor], Tensor]:
    return functools.partial(stock_class(module).forward, _probes.stand_in(module, training=is_training))


@_probes.once_for_like_modules
def _computed_by(module: nn.Module) -> Activation | None:
    activation = matching(_forward_of(module, False), _forward_of(module, True))
    return activation and replace(activation, settings=_probes.settings_of(module))


def computed_by(module: nn.Module) -> Activation | None:
    has_state = any(True for _ in (*module.children(), *module.parameters(), *module.buffers()))
    return None if has_state else _computed_by(module)


def recognise(module: nn.Module) -> Activation | None:
    # Only modules that are named as activations are probed, since most others would be run for nothing.
    if "gelu" not in type(module).__name__.lower() or not (activation := computed_by(module)):
        return None
    with _probes.isolated():
        x = torch.ones(1, requires_grad=True)
        last = _forward_of(module, False)(x).grad_fn
    is_one_kernel = all(getattr(node, "variable", None) is x for node, _ in last.next_functions)
    return None if is_one_kernel else activation
