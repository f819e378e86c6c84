"""The losses in PyTorch's own operations, with the parameters of their ops. TorchScript can compile them.

They repeat the checks of the ops, whose own validation is more than TorchScript or torch.compile can follow.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polyops import ops
from polyops.dispatch.op import Arrays, Op, Options
from polyops.ops._cross_entropy import CROSS_ENTROPY
from polyops.ops._kl_divergence import KL_DIVERGENCE
from polyops.ops._token_logprobs import TOKEN_LOGPROBS
from polyops.torch._composites import widened
from polyops.torch._errors import TorchArgumentError, TorchTypeError
from polyops.torch._operands import alike, plain
from polyops.torch._serving import kernels_serve


def _check_shape(op: str, name: str, array: Tensor, shape: list[int]) -> None:
    if not torch.jit.is_tracing() and list(array.shape) != shape:  # that tracer warns of any comparison of sizes
        raise TorchArgumentError(f"{op}: {name} has shape {list(array.shape)}, but must have shape {shape}")


def _check_fraction(op: str, name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise TorchArgumentError(f"{op}: {name} must be between 0 and 1, not {value}")


def _positive(op: str, name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise TorchArgumentError(f"{op}: {name} must be finite and positive, not {value}")
    return value


def _row_shape(logits: Tensor, axis: int) -> list[int]:
    shape = list(logits.shape)
    shape.pop(axis)
    return shape


def _read(op: str, logits: Tensor, axis: int, is_kept: Tensor | None, softcap: float | None) -> Tensor:
    """The logits as a kernel reads them. What a row that is left out holds reaches no result and no gradient."""
    z = widened(logits)
    if is_kept is not None:
        z = z.masked_fill(~is_kept.unsqueeze(axis), 0)
    return z if softcap is None else _positive(op, "softcap", softcap) * torch.tanh(z / softcap)


def _log_softmax(z: Tensor, axis: int) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102, TorchScript skips only a test of this form
        if type(z) is Tensor:
            function = ops.log_softmax if kernels_serve(z) else F.log_softmax
            return function(z, axis, dtype=torch.promote_types(z.dtype, torch.float32))
    # Under `loss_parallel`, the gradient of a DTensor's log_softmax is right only if `nll_loss` alone reads it.
    shifted = z - widened(z.detach()).logsumexp(axis, True)
    return shifted - shifted.logsumexp(axis, True)


def _expectation(p: Tensor, logarithms: Tensor, axis: int) -> Tensor:
    """A class of probability 0 adds 0, where the plain product with -inf is NaN."""
    return (p * logarithms.masked_fill((logarithms == -math.inf) & (p == 0), 0)).sum(axis)


def _relative_entropy(logp: Tensor, logq: Tensor, axis: int) -> Tensor:
    p = logp.exp()
    return (p * (logp - logq).masked_fill(p == 0, 0)).sum(axis)


def _labels(op: str, name: str, logits: Tensor, labels: Tensor, axis: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The labels that `nll_loss` can take, and a factor for each row: 1, or 0 if it is ignored, or NaN."""
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TorchTypeError(f"{op}: {name} has dtype {labels.dtype}, but must hold integers")
    _check_shape(op, name, labels, _row_shape(logits, axis))
    labels = labels.long()
    is_kept = labels != ignore_index
    if not labels.is_cuda:  # a label out of range raises there
        return labels, is_kept.float()
    is_bad = is_kept & ((labels < 0) | (labels >= logits.shape[axis]))
    return labels.masked_fill(is_bad, ignore_index), is_kept.float().masked_fill(is_bad, math.nan)


def _negative_logprobs(z: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    if z.dim() <= 2:
        return F.cross_entropy(z, labels, ignore_index=ignore_index, reduction="none")
    return F.cross_entropy(z.flatten(0, -2), labels.flatten(), ignore_index=ignore_index, reduction="none").view_as(
        labels
    )


def _reduced(op: str, losses: Tensor, shares: Tensor, reduction: str) -> Tensor:
    """A mean divides by the sum of the rows' `shares`, and is 0 if that is."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction != "mean":
        raise TorchArgumentError(f"{op}: reduction must be one of 'mean', 'sum', 'none', not '{reduction}'")
    divisor = shares.sum()
    return (losses.sum() / divisor.masked_fill(divisor == 0, 1)).masked_fill(divisor == 0, 0)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    reduction: str,
) -> Tensor:
    op, classes = "cross_entropy", logits.size(axis)
    _check_fraction(op, "label_smoothing", label_smoothing)
    if not 0 <= z_loss < math.inf:
        raise TorchArgumentError(f"{op}: z_loss must be finite and not negative, not {z_loss}")
    if weight is not None:
        _check_shape(op, "weight", weight, [classes])
    if labels.is_floating_point():
        _check_shape(op, "target, which holds probabilities,", labels, list(logits.shape))
        if ignore_index >= 0:
            raise TorchArgumentError(f"{op}: ignore_index={ignore_index} has no meaning with probabilities")
        z = logits if softcap is None and z_loss == 0 else _read(op, logits, axis, None, softcap)
        z, target = z.movedim(axis, -1), widened(labels).movedim(axis, -1)
        if label_smoothing > 0:
            target = target * (1 - label_smoothing) + torch.full_like(target, label_smoothing) / classes
        losses = -_expectation(target if weight is None else target * weight, _log_softmax(z, -1), -1)
        factors = shares = torch.ones_like(losses)
    else:
        labels, factors = _labels(op, "target", logits, labels, axis, ignore_index)
        z = _read(op, logits, axis, factors != 0, softcap).movedim(axis, -1)
        losses, shares = _negative_logprobs(z, labels, ignore_index), (factors != 0).to(z.dtype)
        if weight is not None:
            weight = weight.to(z.dtype)
            shares = shares * F.embedding(labels.masked_fill(labels == ignore_index, 0), weight[:, None])[..., 0]
            losses = losses * shares
        if label_smoothing > 0:
            logp = _log_softmax(z, -1)
            spread = (logp if weight is None else logp * weight).mean(-1)
            losses = (1 - label_smoothing) * losses - label_smoothing * spread
    if z_loss > 0:
        losses = losses + z_loss * z.logsumexp(-1).square()
    return _reduced(op, losses * factors, shares, reduction)


def token_logprobs(
    logits: Tensor,
    ids: Tensor,
    temperatures: Tensor | None,
    temperature: float,
    softcap: float | None,
    ignore_index: int,
    return_entropy: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    op = "token_logprobs"
    ids, factors = _labels(op, "ids", logits, ids, -1, ignore_index)
    z = _read(op, logits, -1, factors != 0, softcap) / _positive(op, "temperature", temperature)
    if temperatures is not None:
        _check_shape(op, "temperature", temperatures, list(ids.shape))
        is_bad = ~((temperatures > 0) & temperatures.isfinite())
        z = z / temperatures.to(z.dtype).masked_fill(is_bad, math.nan).masked_fill(factors == 0, 1).unsqueeze(-1)
    logprob = -_negative_logprobs(z, ids, ignore_index) * factors
    if not return_entropy:
        return logprob
    logp = _log_softmax(z, -1)
    return logprob, -_expectation(logp.exp(), logp, -1) * factors


def kl_divergence(
    logits: Tensor,
    target_logits: Tensor,
    row_mask: Tensor | None,
    axis: int,
    beta: float,
    temperature: float,
    softcap: float | None,
    target_softcap: float | None,
    reduction: str,
) -> Tensor:
    op = "kl_divergence"
    _check_fraction(op, "beta", beta)
    _check_shape(op, "target_logits", target_logits, list(logits.shape))
    if row_mask is not None:
        if row_mask.dtype != torch.bool:
            raise TorchTypeError(f"{op}: row_mask has dtype {row_mask.dtype}, but must be boolean (True keeps)")
        _check_shape(op, "row_mask", row_mask, _row_shape(logits, axis))
    logq = _log_softmax(_read(op, logits, axis, row_mask, softcap) / _positive(op, "temperature", temperature), axis)
    logp = _log_softmax(_read(op, target_logits, axis, row_mask, target_softcap).to(logq.dtype) / temperature, axis)
    if beta == 0:
        losses = _relative_entropy(logp, logq, axis)
    elif beta == 1:
        losses = _relative_entropy(logq, logp, axis)
    else:
        # Every term is finite, and so are its derivatives if no logarithm is -inf.
        logp, logq = logp.clamp(min=-1e4), logq.clamp(min=-1e4)
        logm = torch.stack([logp + math.log(beta), logq + math.log1p(-beta)]).logsumexp(0)
        losses = (beta * logp.exp() * (logp - logm) + (1 - beta) * logq.exp() * (logq - logm)).sum(axis)
    return _reduced(op, losses, torch.ones_like(losses) if row_mask is None else row_mask, reduction)


LOSSES: dict[Op, Callable[..., Any]] = {
    CROSS_ENTROPY: cross_entropy,
    TOKEN_LOGPROBS: token_logprobs,
    KL_DIVERGENCE: kl_divergence,
}


def composite_loss(op: Op, arrays: Arrays, options: Options) -> Any:
    """What `dispatch` would give, if the last option, `dtype`, were None."""
    return LOSSES[op](*alike(arrays), *plain(options[:-1]))
