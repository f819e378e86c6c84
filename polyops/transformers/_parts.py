"""What each kind of replaceable part has in common."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from torch import nn

Methods = dict[str, Any]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


class LeftAlone(Exception):
    """Why a candidate is not replaced, as `explain` shows it."""


class Part(Hashable, Protocol):
    """What a module was found to compute. Its `str` says that in words."""

    def methods(self, stock: Any) -> Methods:
        """Those that a subclass of the module's class overrides."""


# Gives None for a module that is no candidate, and raises `LeftAlone` for one that cannot be shown to be equal.
Recogniser = Callable[[nn.Module], Part | None]


def stock_class(module: nn.Module) -> Any:
    """The module's class before it was accelerated."""
    return getattr(type(module), "_polyops_stock", type(module))


def parts_of(module: nn.Module) -> tuple[Part, ...]:
    return getattr(type(module), "_polyops_parts", ())


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's `forward`, so that the call may not be skipped."""
    own = vars(module)
    return "forward" in own or any(map(own.get, _HOOKS)) or any(_GLOBAL_HOOKS)
