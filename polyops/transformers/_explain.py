"""Says what `accelerate` did to a model."""

import collections
import inspect
from collections.abc import Iterator

from torch import nn

from polyops.transformers import _head
from polyops.transformers._accelerate import check_model, findings
from polyops.transformers._parts import LeftAlone, parts_of
from polyops.transformers._sampler import Sampler

_REPLACED, _LEFT_ALONE = "Replaced", "Left alone"


def _is_shadowed(module: nn.Module) -> bool:
    """Whether a `forward` that was set on the module itself keeps its class's from running."""

    def is_the_class_forward(function: object) -> bool:
        return getattr(function, "__func__", function) is type(module).forward

    return not is_the_class_forward(inspect.unwrap(module.forward, stop=is_the_class_forward))


def _outcomes(module: nn.Module) -> Iterator[tuple[str, str]]:
    for found in findings(module, _head.Loss(False) not in parts_of(module)):
        if isinstance(found, LeftAlone):
            yield _LEFT_ALONE, str(found)
        elif str(found) not in map(str, parts_of(module)):  # a wrapper may have added to its settings since
            yield _LEFT_ALONE, f"accelerate has not been called for its {found}"
        elif found == _head.Loss(False):
            yield _REPLACED, str(found)
            yield _LEFT_ALONE, "its head, since fused_head=False"
        elif found == _head.Loss(True) and (reason := _head.why_not_fused(module)):
            yield _LEFT_ALONE, reason
        elif found != Sampler() and _is_shadowed(module):
            yield _LEFT_ALONE, f"its {found}, since another library has set its forward"
        else:
            yield _REPLACED, str(found)


def explain(model: nn.Module) -> str:
    """What `accelerate` replaced, and why each other candidate was left alone, with a line for each class of module.

    >>> import torch, polyops.transformers
    >>> model = torch.nn.Sequential(torch.nn.RMSNorm(8, eps=1e-6), torch.nn.GroupNorm(2, 8))
    >>> print(polyops.transformers.explain(polyops.transformers.accelerate(model)))
    Replaced:
      RMSNorm (0): RMS norm
    Left alone:
      GroupNorm (1): it does not compute a plain RMS or layer norm of its one argument's last dimension
    """
    check_model("explain", model)
    names: dict[tuple[str, str, str], list[str]] = collections.defaultdict(list)
    for name, module in model.named_modules():
        for heading, text in _outcomes(module):
            names[heading, type(module).__name__, text].append(name or "the model")
    lines: dict[str, list[str]] = {_REPLACED: [], _LEFT_ALONE: []}
    for (heading, kind, text), (first, *others) in names.items():
        lines[heading].append(f"  {kind} ({first}{f' and {len(others)} more' * bool(others)}): {text}")
    return "\n".join(f"{heading}:\n" + "\n".join(found or ["  nothing"]) for heading, found in lines.items())
