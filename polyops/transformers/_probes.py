"""Runs a model's own code on made-up tensors, to learn what it computes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from polyops.torch import _internals
from polyops.transformers._parts import stock_class

Found = TypeVar("Found")

# The small ones show an epsilon, and the large ones a cap or a clamp.
_MAGNITUDES = (1.0, 1e-4, 1e-2, 10.0, 1e2, 1e4)
_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-8}
_PLAIN_VALUES = (type(None), bool, int, float, str, tuple)
_MODULE_STATE = {*vars(nn.Module()), "forward", "_is_hf_initialized"}  # has no bearing on what a module computes


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """A probe may run in the middle of a step, whose modes, checkpoints and random numbers must not notice it."""
    with (
        _internals.without_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _values_and_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    inputs = [one.detach().requires_grad_() for one in inputs]
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    upstream = [torch.arange(one.numel(), dtype=one.dtype).cos().view(one.shape) for one in results]
    return [*results, *torch.autograd.grad(results, inputs, upstream)]


def agree(
    stock: Callable[..., Any], formula: Callable[..., Any], shapes: Sequence[Sequence[int]], dtype: Any = torch.float32
) -> bool:
    """Whether two functions give the same results and gradients, for tensors of those shapes at every magnitude."""
    with isolated():
        for magnitude in _MAGNITUDES:
            inputs = [magnitude * (torch.randn(shape, dtype=dtype) + 0.5) for shape in shapes]
            try:
                pairs = list(zip(*(_values_and_gradients(one, inputs) for one in (stock, formula)), strict=True))
            except Exception:  # any code may be probed, and what cannot take these tensors is something else
                return False
            for found, expected in pairs:
                bound = _TOLERANCES[dtype] * expected.abs().max()
                if found.shape != expected.shape or not (found - expected).abs().max() <= bound:
                    return False
    return True


def stand_in(module: nn.Module, **attributes: Any) -> nn.Module:
    """A module of the stock class with other attributes or parameters. The real ones may be sharded, or absent."""
    clone = object.__new__(stock_class(module))
    vars(clone).update({name: copy.copy(one) if type(one) is list else one for name, one in vars(module).items()})
    vars(clone).update(attributes)
    return clone


Settings = tuple[tuple[str, Any], ...]


def settings_of(module: nn.Module, followed: Any = None) -> Settings:
    """The plain attributes under which a module was probed, except one whose changes are followed."""
    own = [(name, one) for name, one in vars(module).items() if name not in _MODULE_STATE and name != followed]
    return tuple((name, one) for name, one in own if isinstance(one, _PLAIN_VALUES))


def still_has(module: nn.Module, settings: Settings) -> bool:
    return dict(settings).items() <= vars(module).items()


def once_for_like_modules(recognise: Callable[[nn.Module], Found]) -> Callable[[nn.Module], Found]:
    """A model has many modules that differ only in their parameters' values, and one probe serves them all."""
    found: dict[Any, Found] = {}

    @functools.wraps(recognise)
    def cached(module: nn.Module) -> Found:
        own = {name: one for name, one in vars(module).items() if name not in _MODULE_STATE}
        if not all(isinstance(one, _PLAIN_VALUES) or callable(one) for one in own.values()):
            return recognise(module)
        shapes = [(name, one.shape) for name, one in module.named_parameters()]
        if (key := (stock_class(module), stock_class(module).forward, *own.items(), *shapes)) not in found:
            found[key] = recognise(module)
        return found[key]

    return cached
