"""The functions as modules. Where PyTorch has the module, ours is a subclass of it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from polyops.core.annotations import Reduction
from polyops.torch._functions import dropout, log_softmax, logsumexp, softmax
from polyops.torch._losses import cross_entropy, kl_divergence, token_logprobs


class _HoldingGroup(nn.Module):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A process group cannot be copied, so the copy shares it."""
        memo[id(self.group)] = self.group
        memo[id(self)] = copied = copy.copy(self)
        copied.__dict__.update(copy.deepcopy(vars(copied), memo))
        return copied


class Softmax(nn.Softmax):
    """`softmax` as a module, in place of `torch.nn.Softmax`.

    >>> import torch, polyops.torch
    >>> polyops.torch.Softmax(dim=1)(torch.zeros(1, 2))
    tensor([[0.5000, 0.5000]])
    """

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, _stacklevel=6)  # past this frame and the two of Module.__call__


class LogSoftmax(nn.LogSoftmax):
    """`log_softmax` as a module, in place of `torch.nn.LogSoftmax`.

    >>> import torch, polyops.torch
    >>> polyops.torch.LogSoftmax(dim=1)(torch.zeros(1, 2))
    tensor([[-0.6931, -0.6931]])
    """

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, _stacklevel=6)


class LogSumExp(nn.Module):
    """`logsumexp` as a module.

    >>> import torch, polyops.torch
    >>> polyops.torch.LogSumExp(dim=1)(torch.zeros(1, 2))
    tensor([0.6931])
    """

    def __init__(self, dim: int | Sequence[int], keepdim: bool = False) -> None:
        super().__init__()
        self.dim, self.keepdim = dim, keepdim

    def forward(self, input: Tensor) -> Tensor:
        return logsumexp(input, self.dim, self.keepdim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}"


class Dropout(nn.Dropout):
    """`dropout` as a module, in place of `torch.nn.Dropout`. After `eval()` it returns its input.

    >>> import torch, polyops.torch
    >>> polyops.torch.Dropout(p=0.75)(torch.ones(1000)).unique()
    tensor([0., 4.])
    """

    __jit_unused_properties__ = ("for_fx",)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, TorchScript skips only a test of this form
            if isinstance(input, Proxy):
                return self._traced(input)
        return dropout(input, self.p, self.training, self.inplace)

    @property
    def for_fx(self) -> nn.Dropout:
        """The module that a graph of torch.fx gets. A call of a function would not follow a later `eval()`."""
        return nn.Dropout(self.p, self.inplace).train(self.training)

    def _traced(self, input: Any) -> Any:
        target = f"{input.tracer.path_of_module(self)}.for_fx".lstrip(".")
        if not self.training:
            return input.tracer.create_proxy("call_module", target, (input,), {})
        factors = input.tracer.create_proxy("call_module", target, (torch.ones_like(input),), {})
        result = torch.where(factors == 0, 0, input * factors)
        return input.copy_(result) if self.inplace else result


class CrossEntropyLoss(_HoldingGroup, nn.CrossEntropyLoss):
    """`cross_entropy` as a module, in place of `torch.nn.CrossEntropyLoss`.

    >>> import torch, polyops.torch
    >>> polyops.torch.CrossEntropyLoss()(torch.zeros(1, 4), torch.tensor([2]))
    tensor(1.3863)
    """

    # For a module that was pickled before these existed.
    softcap: float | None = None
    z_loss = 0.0

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        z_loss: float = 0.0,
        overwrite_logits: bool = False,
        group: Any = None,
        class_offset: int | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.softcap, self.z_loss = softcap, z_loss
        self.overwrite_logits, self.group, self.class_offset = overwrite_logits, group, class_offset

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            z_loss=self.z_loss,
            overwrite_logits=self.overwrite_logits,
            group=self.group,
            class_offset=self.class_offset,
        )


class TokenLogprobs(_HoldingGroup):
    """`token_logprobs` as a module.

    >>> import torch, polyops.torch
    >>> polyops.torch.TokenLogprobs(temperature=0.7)(torch.zeros(1, 4), torch.tensor([2]))
    tensor([-1.3863])
    """

    softcap: float | None = None  # for a module that was pickled before this existed

    def __init__(
        self,
        *,
        temperature: float | Tensor = 1.0,
        softcap: float | None = None,
        ignore_index: int = -100,
        return_entropy: bool = False,
        group: Any = None,
        class_offset: int | None = None,
    ) -> None:
        super().__init__()
        self.temperature, self.ignore_index, self.return_entropy = temperature, ignore_index, return_entropy
        self.softcap, self.group, self.class_offset = softcap, group, class_offset

    def forward(self, logits: Tensor, ids: Tensor) -> Any:
        return token_logprobs(
            logits,
            ids,
            temperature=self.temperature,
            softcap=self.softcap,
            ignore_index=self.ignore_index,
            return_entropy=self.return_entropy,
            group=self.group,
            class_offset=self.class_offset,
        )

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, ignore_index={self.ignore_index}"


class KLDivergence(nn.Module):
    """`kl_divergence` as a module. Unlike `torch.nn.KLDivLoss`, it takes logits on both sides.

    >>> import torch, polyops.torch
    >>> polyops.torch.KLDivergence(beta=1.0)(torch.zeros(1, 2), torch.tensor([[1.0, 3.0]]).log())
    tensor(0.1438)
    """

    def __init__(
        self,
        dim: int = -1,
        *,
        beta: float = 0.0,
        temperature: float = 1.0,
        softcap: float | None = None,
        target_softcap: float | None = None,
        reduction: Reduction = "mean",
        overwrite_logits: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.beta, self.temperature = dim, beta, temperature
        self.softcap, self.target_softcap = softcap, target_softcap
        self.reduction, self.overwrite_logits = reduction, overwrite_logits

    def forward(self, logits: Tensor, target_logits: Tensor, row_mask: Tensor | None = None) -> Tensor:
        return kl_divergence(
            logits,
            target_logits,
            self.dim,
            beta=self.beta,
            temperature=self.temperature,
            softcap=self.softcap,
            target_softcap=self.target_softcap,
            row_mask=row_mask,
            reduction=self.reduction,
            overwrite_logits=self.overwrite_logits,
        )

    def extra_repr(self) -> str:
        return f"dim={self.dim}, beta={self.beta}, temperature={self.temperature}"
