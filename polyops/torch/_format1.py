"""The operators that programs saved by `torch.export` in format 1 call. Each decomposes into today's."""

from typing import Any

import torch
from torch import Tensor

from polyops.ops._cross_entropy import CROSS_ENTROPY
from polyops.ops._dropout import DROPOUT
from polyops.ops._logsumexp import LOGSUMEXP
from polyops.ops._softmax import SOFTMAX
from polyops.ops._token_logprobs import TOKEN_LOGPROBS
from polyops.torch._operands import listed
from polyops.torch._operators import run

_library = torch.library.Library("polyops", "FRAGMENT")


def _stored(function: Any) -> None:
    _library.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(function.__name__, function, "CompositeImplicitAutograd")


@_stored
def softmax(x: Tensor, axis: int, algorithm: str, dtype: torch.dtype | None) -> Tensor:
    return run(SOFTMAX, (x, None), ([axis], algorithm, 1.0, False, dtype))


@_stored
def logsumexp(x: Tensor, axis: list[int], keepdims: bool, dtype: torch.dtype | None) -> Tensor:
    return run(LOGSUMEXP, (x, None, None), (axis, keepdims, False, dtype))


@_stored
def dropout(x: Tensor, seed: Tensor, ratio: float) -> Tensor:
    return run(DROPOUT, (x, seed), (ratio, None))


@_stored
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    options = (axis, ignore_index, label_smoothing, None, 0.0, reduction, None)
    return run(CROSS_ENTROPY, (logits, labels, weight), options)


@_stored
def token_logprobs(
    logits: Tensor, ids: Tensor, temperature: float, ignore_index: int, return_entropy: bool
) -> list[Tensor]:
    return listed(run(TOKEN_LOGPROBS, (logits, ids, None), (temperature, None, ignore_index, return_entropy, None)))
