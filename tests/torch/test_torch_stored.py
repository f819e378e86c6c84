"""What `torch.export` saved in format 1, and with the overloads `v2`, still runs.

Its files suit one version of PyTorch, so none is kept here.
"""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import polyops.torch  # noqa: F401
from polyops import ops

X = torch.randn(5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(5)


class Format1(torch.nn.Module):
    """The calls as a saved graph holds them: default overloads, and arguments by name."""

    def forward(self, x, labels, seed):
        stored = torch.ops.polyops
        loss = {"weight": None, "axis": 1, "ignore_index": -100, "label_smoothing": 0.1, "reduction": "mean"}
        return (
            stored.softmax.default(x=x, axis=0, algorithm="log", dtype=None),
            stored.logsumexp.default(x=x, axis=[1], keepdims=True, dtype=None),
            stored.dropout.default(x=x, seed=seed, ratio=0.5),
            stored.cross_entropy.default(logits=x, labels=labels, **loss),
            *stored.token_logprobs.default(
                logits=x, ids=labels, temperature=2.0, ignore_index=-1, return_entropy=False
            ),
        )


def assert_runs_once_saved(module, x, expected):
    seed, file = torch.tensor(3), io.BytesIO()
    torch.export.save(torch.export.export(module, (X, LABELS, seed)), file)
    file.seek(0)
    found = torch.export.load(file).module()(x, LABELS, seed)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(one.square().sum() for one in results), x) for results in (found, expected))
    )


def test_a_program_saved_in_format_1_runs_with_its_gradient():
    x = X.clone().requires_grad_()
    kept = torch.from_numpy(ops.dropout(np.ones((5, 7)), 0.5, seed=3)[0])
    expected = (
        x.log_softmax(0),
        x.logsumexp(1, keepdim=True),
        x * kept,
        F.cross_entropy(x, LABELS, label_smoothing=0.1),
        -F.cross_entropy(x / 2, LABELS, reduction="none"),
    )
    assert_runs_once_saved(Format1(), x, expected)


class Version2(torch.nn.Module):
    def forward(self, x, labels, seed):
        stored, caps = torch.ops.polyops, {"softcap": None, "dtype": None}
        scaling, loss = {"scale": 1.0, "causal": False, "dtype": None}, {"ignore_index": -100, "reduction": "mean"}
        loss |= {"weight": None, "label_smoothing": 0.1, "z_loss": 0.0, "axis": 1, **caps}
        logprobs = {"temperatures": None, "temperature": 2.0, "ignore_index": -1, "return_entropy": False, **caps}
        divergence = {"row_mask": None, "axis": 1, "beta": 0.0, "temperature": 1.0, "target_softcap": None, **caps}
        norm = {"weight": x[0], "residual": None, "axis": [-1], "eps": 0.5, "dtype": None}
        head = {"linear_bias": None, "kept": None, "upstream": [], "wanted": [True, True, False], "is_early": False}
        head |= {"logit_dtype": x.dtype, "max_bytes": None}
        return (
            *stored.softmax.v2(x=x, where=None, axis=[0], algorithm="accurate", **scaling),
            *stored.log_softmax.v2(x=x, where=None, axis=[1], **scaling),
            *stored.logsumexp.v2(x=x, where=None, b=None, axis=[1], keepdims=True, return_sign=False, dtype=None),
            *stored.dropout.v2(x=x, seed=seed, ratio=0.5, dtype=None),
            *stored.rms_norm.v2(x=x, weight_offset=0.0, **norm),
            *stored.layer_norm.v2(x=x, bias=None, **norm),
            *stored.cross_entropy.v2(logits=x, labels=labels, **loss),
            *stored.token_logprobs.v2(logits=x, ids=labels, **logprobs),
            *stored.kl_divergence.v2(logits=x, target_logits=x.detach().cos(), reduction="sum", **divergence),
            *stored.linear_cross_entropy.v2(input=x, linear_weight=x, labels=labels, **head, **loss),
        )


@pytest.mark.slow
def test_a_program_saved_with_the_overloads_v2_runs_with_its_gradient():
    x = X.clone().requires_grad_()
    expected = (
        x.softmax(0),
        x.log_softmax(1),
        x.logsumexp(1, keepdim=True),
        x * torch.from_numpy(ops.dropout(np.ones((5, 7)), 0.5, seed=3)[0]),
        F.rms_norm(x, (7,), x[0], 0.5),
        F.layer_norm(x, (7,), x[0], eps=0.5),
        F.cross_entropy(x, LABELS, label_smoothing=0.1),
        -F.cross_entropy(x / 2, LABELS, reduction="none"),
        F.kl_div(x.log_softmax(1), X.cos().softmax(1), reduction="sum"),
        F.cross_entropy(x @ x.T, LABELS, label_smoothing=0.1),
    )
    assert_runs_once_saved(Version2(), x, expected)
