"""PyTorch's own functions and modules, with their signatures and defaults, on polyops' kernels.

The kernels run under autograd, `torch.compile`, autocast, activation checkpointing and CUDA graphs. Where they cannot
serve, as under `torch.func` or a tracer, PyTorch's own operations do.
"""

from polyops.torch import _format1  # noqa: F401, it registers operators
from polyops.torch._functions import dropout, log_softmax, logsumexp, softmax
from polyops.torch._linear import linear_cross_entropy, linear_kl_divergence, linear_token_logprobs
from polyops.torch._losses import cross_entropy, kl_divergence, token_logprobs
from polyops.torch._modules import (
    CrossEntropyLoss,
    Dropout,
    KLDivergence,
    LogSoftmax,
    LogSumExp,
    Softmax,
    TokenLogprobs,
)
from polyops.torch._norms import LayerNorm, RMSNorm, layer_norm, rms_norm
from polyops.torch._sampling import sample

__all__ = [
    "CrossEntropyLoss",
    "Dropout",
    "KLDivergence",
    "LayerNorm",
    "LogSoftmax",
    "LogSumExp",
    "RMSNorm",
    "Softmax",
    "TokenLogprobs",
    "cross_entropy",
    "dropout",
    "kl_divergence",
    "layer_norm",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "rms_norm",
    "sample",
    "softmax",
    "token_logprobs",
]
