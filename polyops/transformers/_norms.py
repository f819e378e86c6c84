"""Recognises RMS and layer norms."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from polyops import ops
from polyops.torch._serving import kernels_serve
from polyops.transformers import _probes
from polyops.transformers._layouts import Layout, kind_of, layouts_of
from polyops.transformers._parts import LeftAlone, Methods, stock_class

_RANKS = (3, 2, 4, 5)
_USUAL_EPSILONS = (1e-5, 1e-6)  # for a module that has its own in no attribute
_PROBED_EPSILON = 0.01
# PyTorch's own norms are one kernel, called from C++. Below these sizes, a call from Python costs more than it saves.
_ONE_KERNEL = (nn.LayerNorm.forward, nn.RMSNorm.forward)
_FEWEST_ELEMENTS_ON_CPU, _FEWEST_ELEMENTS_ON_GPU = 1 << 17, 1 << 23


@dataclass(frozen=True)
class Norm:
    is_centred: bool
    weight_offset: float
    eps: str | float  # the attribute that holds it, so that a later change is followed
    parameters: tuple[str, ...]  # the attributes that hold the weight and the bias, as far as there are any
    ranks: tuple[int, ...] = ()  # of the inputs for which this was shown
    settings: _probes.Settings = ()

    def __str__(self) -> str:
        return "layer norm" if self.is_centred else "RMS norm"

    def formula(self, x: Tensor, weight: Any = 1.0, bias: Any = 0.0) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if self.is_centred else x
        eps = _PROBED_EPSILON if isinstance(self.eps, str) else self.eps
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight + self.weight_offset) + bias

    def describes(self, module: nn.Module, rank: int) -> bool:
        def stock(is_training: bool, x: Tensor, *parameters: Tensor) -> Tensor:
            changes: dict[str, Any] = dict(zip(self.parameters, parameters, strict=True))
            changes |= {self.eps: _PROBED_EPSILON} if isinstance(self.eps, str) else {}
            return stock_class(module).forward(_probes.stand_in(module, training=is_training, **changes), x)

        return all(
            _probes.agree(
                functools.partial(stock, is_training),
                self.formula,
                [(2, 3, 2, 2)[: rank - 1] + (width,), *[(width,)] * len(self.parameters)],  # noqa: RUF005
            )
            for width in _widths(module)
            for is_training in (False, True)
        )

    def methods(self, stock: Any) -> Methods:
        stock_forward, names, eps, offset = stock.forward, self.parameters, self.eps, self.weight_offset
        kernel = ops.layer_norm if self.is_centred else functools.partial(ops.rms_norm, weight_offset=offset)
        is_one_kernel = stock_forward in _ONE_KERNEL
        layouts: dict[Hashable, list[Layout] | None] = {}

        @functools.wraps(stock_forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != 1 or (is_one_kernel and _is_small(args[0])):
                return stock_forward(module, *args, **kwargs)
            x, parameters = args[0], [getattr(module, name) for name in names]
            if (
                not kernels_serve(x, *parameters)
                or x.ndim not in self.ranks
                or not _probes.still_has(module, self.settings)
            ):
                return stock_forward(module, x)
            if (kind := (kind_of(x), *[one.dtype for one in parameters])) not in layouts:
                layouts[kind] = layouts_of(functools.partial(stock_forward, module), [x])
            if not (found := layouts[kind]):
                return stock_forward(module, x)
            layout, epsilon = found[0], getattr(module, eps) if isinstance(eps, str) else eps
            return layout.restored(kernel(layout.arranged(x), *parameters, eps=epsilon, dtype=layout.dtype))

        return {"forward": forward}


def _is_small(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(x) is not Tensor:  # a tracer must not see a test of its sizes
        return True
    return x.numel() < (_FEWEST_ELEMENTS_ON_GPU if x.is_cuda else _FEWEST_ELEMENTS_ON_CPU)


def _widths(module: nn.Module) -> tuple[int, ...]:
    """The lengths of the rows to probe with. A module that fixes none gets two, so that norms of groups show."""
    shapes = [*(one.shape for one in module.parameters()), getattr(module, "normalized_shape", None)]
    return next((tuple(shape)[-1:] for shape in shapes if isinstance(shape, tuple | list)), (24, 1000))


@_probes.once_for_like_modules
def _matching_norm(module: nn.Module) -> Norm | None:
    names = [name for name, _ in module.named_parameters()]
    epsilons = [*(name for name, one in vars(module).items() if type(one) is float), *_USUAL_EPSILONS]
    forms = [(True, 0.0), *[(False, 0.0)] * (len(names) < 2), *[(False, 1.0)] * (len(names) == 1)]
    for eps, (is_centred, offset), parameters in itertools.product(epsilons, forms, itertools.permutations(names)):
        norm = Norm(is_centred, offset, eps, parameters)
        if norm.describes(module, _RANKS[0]):
            ranks = tuple(rank for rank in _RANKS if norm.describes(module, rank))
            return replace(norm, ranks=ranks, settings=_probes.settings_of(module, eps))
    return None


def recognise(module: nn.Module) -> Norm | None:
    parameters = list(module.parameters(recurse=False))
    is_named = type(module).__name__.lower().endswith(("norm", "normgated"))
    has_vectors = 0 < len(parameters) <= 2 and all(one.ndim == 1 and len(one) > 1 for one in parameters)
    if not (is_named or has_vectors or any("eps" in name for name in vars(module))) or any(module.children()):
        return None
    is_probed = (has_vectors or not parameters) and not any(True for _ in module.buffers())
    if is_probed and (norm := _matching_norm(module)):
        return norm
    if is_named:
        raise LeftAlone("it does not compute a plain RMS or layer norm of its one argument's last dimension")
    return None
