"""Keeps a test of every op quick, since each op compiles kernels of its own."""

import pytest

from polyops.core import registry

# Between them they have each kind of operand and result.
UNLIKE_OPS = (
    *("softmax", "softmax_grad", "logsumexp", "sum", "sum_grad", "sum_squares_grad", "max_grad"),
    *("dropout", "softmax_dropout_grad", "cross_entropy_and_grad", "token_logprobs"),
    *("layer_norm_grad", "rope", "kl_divergence_and_grad", "sample", "top_k_grad"),
)


def every_op(quick=UNLIKE_OPS):
    """The other ops run with --slow."""
    return [pytest.param(op, marks=[pytest.mark.slow] * (op not in quick)) for op in registry.OPS]
