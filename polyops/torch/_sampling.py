"""`sample` in a form that torch.compile can trace."""

from typing import Any

import torch
from torch import Tensor

from polyops import ops
from polyops.ops._sampling import SAMPLE
from polyops.torch._errors import TorchArgumentError
from polyops.torch._functions import seed_tensor
from polyops.torch._paths import run
from polyops.torch._serving import KERNELS, OPERATORS, path_of

_DEFAULTS = (1.0, 0, 1.0, 0.0)


def _counter(name: str, value: int | Tensor, logits: Tensor) -> Tensor:
    """As a tensor, a seed or an offset can change without compiling anew."""
    if not isinstance(value, int):
        return value
    if not 0 <= value < 2**64:
        raise TorchArgumentError(f"sample: {name} must be at least 0 and below 2**64, not {value}")
    return torch.full((), value if value < 2**63 else value - 2**64, dtype=torch.int64, device=logits.device)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    where: Tensor | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
) -> Tensor:
    """`polyops.ops.sample`, which also stays in the graph under `torch.compile`.

    No operation of PyTorch's draws the same tokens, so a traced or exported program holds polyops' operator.

    >>> import torch, polyops.torch
    >>> polyops.torch.sample(torch.tensor([[0.0, 1.0, 9.0]]), top_k=1)
    tensor([2])
    """
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if path_of("sample", logits, where) is KERNELS:
        return ops.sample(logits, **options, where=where, seed=seed, offset=offset)
    per_row = [one if isinstance(one, Tensor) else None for one in options.values()]
    pairs = zip(options.values(), _DEFAULTS, strict=True)
    numbers = [default if one is None or isinstance(one, Tensor) else one for one, default in pairs]
    seed = seed_tensor(logits) if seed is None else _counter("seed", seed, logits)
    arrays = (logits.detach(), where, *per_row, seed, _counter("offset", offset, logits))
    return run(OPERATORS, SAMPLE, arrays, tuple(numbers))
