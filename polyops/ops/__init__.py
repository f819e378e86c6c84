"""The operators. All take these keywords, and return the input's array type, where the input lives.

- `device`: where to compute, such as "cpu", "cuda" or "cuda:1". The default is where the input lives.
  A device that cannot run the call falls back to the CPU with a `FallbackWarning`.
- `backend`: "numba", "cudnn" or a plug-in's. A named backend runs or raises.
- `out`: where to write the result. It may be the input itself.
- `dtype`: the result's dtype: the input's, or float32.

A `_grad` op takes its forward op's keywords, with the same values.
"""

from polyops.ops._dropout import dropout, dropout_grad, softmax_dropout, softmax_dropout_grad
from polyops.ops._losses import (
    cross_entropy,
    cross_entropy_and_grad,
    cross_entropy_grad,
    token_logprobs,
    token_logprobs_grad,
)
from polyops.ops._reductions import (
    max,
    max_grad,
    mean,
    mean_grad,
    min,
    min_grad,
    sum,
    sum_grad,
    sum_squares,
    sum_squares_grad,
)
from polyops.ops._softmax import log_softmax, log_softmax_grad, logsumexp, logsumexp_grad, softmax, softmax_grad

__all__ = [
    "cross_entropy",
    "cross_entropy_and_grad",
    "cross_entropy_grad",
    "dropout",
    "dropout_grad",
    "log_softmax",
    "log_softmax_grad",
    "logsumexp",
    "logsumexp_grad",
    "max",
    "max_grad",
    "mean",
    "mean_grad",
    "min",
    "min_grad",
    "softmax",
    "softmax_dropout",
    "softmax_dropout_grad",
    "softmax_grad",
    "sum",
    "sum_grad",
    "sum_squares",
    "sum_squares_grad",
    "token_logprobs",
    "token_logprobs_grad",
]
