"""The losses of a linear head, which never hold more of its logits than they must."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from polyops.core.annotations import Reduction
from polyops.ops._cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_AND_GRAD
from polyops.ops._kl_divergence import KL_DIVERGENCE, KL_DIVERGENCE_AND_GRAD
from polyops.ops._token_logprobs import TOKEN_LOGPROBS, call_of
from polyops.torch._linear_autograd import Linear, define_operator, run
from polyops.torch._operands import as_tensor
from polyops.torch._paths import as_node

_CROSS_ENTROPY = Linear(CROSS_ENTROPY, CROSS_ENTROPY_AND_GRAD)
_TOKEN_LOGPROBS = Linear(TOKEN_LOGPROBS, None)
_KL_DIVERGENCE = Linear(KL_DIVERGENCE, KL_DIVERGENCE_AND_GRAD, head_count=2)
for _linear in (_CROSS_ENTROPY, _TOKEN_LOGPROBS, _KL_DIVERGENCE):
    define_operator(_linear)


def _not_ignored(labels: Any, ignore_index: Any) -> Tensor | None:
    """Only for labels on the host, which can be counted without waiting for a GPU."""
    is_usual = labels is not None and labels.is_cpu and labels.dtype in (torch.int32, torch.int64)
    return labels.long() != ignore_index if is_usual and type(ignore_index) is int else None


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_bytes: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: Any = None,
    class_offset: int | None = None,
) -> Tensor:
    """`cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, with the classes last.

    The logits are made a chunk of tokens at a time, and the weight's gradient is summed in float32. `max_bytes` bounds
    the working memory beyond inputs, results and gradients. With a `group`, `linear_weight` has this rank's classes,
    and the gradient of `input` is this rank's share of it.

    >>> import torch, polyops.torch
    >>> polyops.torch.linear_cross_entropy(torch.ones(2, 5, 8), torch.zeros(4, 8), torch.zeros(2, 5).long())
    tensor(1.3863)
    """
    if isinstance(input, Proxy):
        return as_node(linear_cross_entropy, locals())
    target = as_tensor(target)
    tensors = (input, linear_weight, linear_bias, target, as_tensor(weight), _not_ignored(target, ignore_index))
    options = (-1, ignore_index, label_smoothing, softcap, z_loss, reduction, None)
    return run(_CROSS_ENTROPY, tensors, options, max_bytes, group, class_offset)


def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    ids: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_bytes: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Any = None,
    class_offset: int | None = None,
) -> Any:
    """`token_logprobs` of `F.linear(input, linear_weight, linear_bias)`, computed as in `linear_cross_entropy`.

    >>> import torch, polyops.torch
    >>> polyops.torch.linear_token_logprobs(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([3, -100]))
    tensor([-1.3863,  0.0000])
    """
    if isinstance(input, Proxy):
        return as_node(linear_token_logprobs, locals())
    options, (_, *others) = call_of(None, ids := as_tensor(ids), temperature, softcap, ignore_index, return_entropy)
    tensors = (input, linear_weight, linear_bias, *map(as_tensor, others), _not_ignored(ids, ignore_index))
    return run(_TOKEN_LOGPROBS, tensors, options, max_bytes, group, class_offset)


def linear_kl_divergence(
    input: Tensor,
    linear_weight: Tensor,
    target_input: Tensor,
    target_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    target_bias: Tensor | None = None,
    max_bytes: int | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    row_mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`kl_divergence` between two heads, computed as in `linear_cross_entropy`. Their features may differ in number.

    The target's tensors get no gradient, so one that requires grad is refused.

    >>> import torch, polyops.torch
    >>> student, teacher = (torch.ones(1, 1), torch.tensor([[1.0], [3.0]]).log()), (torch.ones(1, 8), torch.ones(2, 8))
    >>> polyops.torch.linear_kl_divergence(*student, *teacher)
    tensor(0.1438)
    """
    if isinstance(input, Proxy):
        return as_node(linear_kl_divergence, locals())
    row_mask = as_tensor(row_mask)
    tensors = (input, linear_weight, linear_bias, target_input, target_weight, target_bias, row_mask, row_mask)
    return run(_KL_DIVERGENCE, tensors, (-1, beta, temperature, softcap, target_softcap, reduction, None), max_bytes)
