"""logsumexp, dropout and the norms in PyTorch's own operations. TorchScript and torch.fx can follow each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from polyops.torch._internals import BroadcastingList1


def logsumexp(input: Tensor, dim: BroadcastingList1[int], keepdim: bool = False) -> Tensor:
    # A row of only -inf would have NaN for its derivatives.
    kept = input != -math.inf
    result = torch.logsumexp(input.masked_fill(kept.sum(dim, True) == 0, 0), dim, keepdim)
    return result.masked_fill(kept.sum(dim, keepdim) == 0, -math.inf)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or p == 0:
        return F.dropout(input, p, training, inplace)
    # PyTorch multiplies by its mask, which would leave a dropped NaN as it is.
    is_dropped = F.dropout(torch.ones_like(input), p) == 0
    result = torch.where(is_dropped, 0, input * (1 / (1 - p)) if p < 1 else input)
    return input.copy_(result) if inplace else result


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _differs(parameter: Tensor | None, input: Tensor) -> bool:
    """The kernels take parameters of any dtype, where PyTorch wants the input's."""
    return isinstance(parameter, Tensor) and isinstance(input, Tensor) and parameter.dtype != input.dtype


def _cast(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.to(x.dtype)


def rms_norm(
    input: Tensor, normalized_shape: BroadcastingList1[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if not _differs(weight, input):
        return F.rms_norm(input, normalized_shape, weight, eps)
    x = widened(input)
    return F.rms_norm(x, normalized_shape, _cast(weight, x), eps).to(input.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: BroadcastingList1[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if not (_differs(weight, input) or _differs(bias, input)):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    x = widened(input)
    y = F.layer_norm(x, normalized_shape, _cast(weight, x), _cast(bias, x), eps)
    return y if input.is_cuda and torch.is_autocast_enabled() else y.to(input.dtype)
