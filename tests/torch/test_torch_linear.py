"""The linear losses, against PyTorch's own head and loss in float64."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import polyops
import polyops.torch as PF
from polyops.torch import _linear_loop
from polyops.torch._linear_chunks import Costs, chunks_for, padded

TOKENS, FEATURES, CLASSES = (3, 23), 24, 203
CHUNKED, IN_BLOCKS = "chunks of tokens", "blocks of classes"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(_linear_loop, "_USUAL_TOKENS", {"cpu": 8, "cuda": 8})


def head(device, dtype, seed=0, tokens=TOKENS, features=FEATURES, classes=CLASSES):
    generator = torch.Generator().manual_seed(seed)
    x, weight, bias = (
        torch.randn(s, generator=generator) for s in ((*tokens, features), (classes, features), (classes,))
    )
    return [one.to(device, dtype).requires_grad_() for one in (x, 2 * weight / features**0.5, bias)]


def labels_on(device, tokens=TOKENS, classes=CLASSES):
    rng = np.random.default_rng(1)
    return torch.tensor(np.where(rng.random(tokens) < 0.3, -100, rng.integers(classes, size=tokens)), device=device)


def capped(logits, cap):
    return cap * torch.tanh(logits / cap) if cap else logits


def cross_entropy(reduction, weighted=False, softcap=None, z_loss=0.0, labels_device=None):
    def ours(x, w, b, **keywords):
        weight = torch.linspace(0.5, 2, CLASSES, device=x.device) if weighted else None
        options = {"weight": weight, "reduction": reduction, "label_smoothing": 0.1 * weighted}
        labels = labels_on(labels_device or x.device)
        return PF.linear_cross_entropy(
            x, w, labels, linear_bias=b, softcap=softcap, z_loss=z_loss, **options, **keywords
        )

    def plain(x, w, b):
        logits, labels = capped(F.linear(x, w, b).to(wide(x)), softcap), labels_on(x.device)
        weight = torch.linspace(0.5, 2, CLASSES, device=x.device).to(logits) if weighted else None
        loss = F.cross_entropy(
            logits.movedim(-1, 1), labels, weight, reduction=reduction, label_smoothing=0.1 * weighted
        )
        return loss + z_loss * logits.logsumexp(-1)[labels >= 0].square().mean()

    return ours, plain


def soft_targets():
    def target(x):
        return torch.rand(*TOKENS, CLASSES, generator=torch.Generator().manual_seed(2)).to(x.device).softmax(-1)

    def plain(x, w, b):
        return -(target(x) * F.linear(x, w, b).to(wide(x)).log_softmax(-1)).sum(-1).mean()

    return lambda x, w, b, **keywords: PF.linear_cross_entropy(x, w, target(x), linear_bias=b, **keywords), plain


def logprobs():
    def temperature(x):
        return torch.linspace(0.5, 2, 69, device=x.device).view(TOKENS)

    def ours(x, w, b, **keywords):
        options = {"temperature": temperature(x), "return_entropy": True, "linear_bias": b}
        return torch.stack(PF.linear_token_logprobs(x, w, labels_on(x.device), **options, **keywords))

    def plain(x, w, b):
        logp, ids = (F.linear(x, w, b).to(wide(x)) / temperature(x)[..., None]).log_softmax(-1), labels_on(x.device)
        return torch.stack([logp.gather(-1, ids.clamp(0)[..., None])[..., 0], -(logp.exp() * logp).sum(-1)]) * (
            ids >= 0
        )

    return ours, plain


def divergence(beta):
    def teacher(x):
        return [one.detach().to(x.dtype) for one in head(x.device, torch.bfloat16, 3, features=16)]

    def ours(x, w, b, **keywords):
        tx, tw, tb = teacher(x)
        options = {"beta": beta, "temperature": 2.0, "row_mask": labels_on(x.device) >= 0, "target_softcap": 3.0}
        return PF.linear_kl_divergence(x, w, tx, tw, linear_bias=b, target_bias=tb, **options, **keywords)

    def plain(x, w, b):
        q, p = (
            (z.to(wide(x)) / 2).softmax(-1) for z in (F.linear(x, w, b), capped(F.linear(*teacher(x)).to(wide(x)), 3))
        )
        m = beta * p + (1 - beta) * q
        terms = beta * p * (p / m).log() + (1 - beta) * q * (q / m).log() if beta else p * (p / q).log()
        return terms.sum(-1)[labels_on(x.device) >= 0].mean()

    return ours, plain


def wide(x):
    return torch.promote_types(x.dtype, torch.float32)


LOSSES = {
    "mean": cross_entropy("mean"),
    "rows": cross_entropy("none", weighted=True, labels_device="cpu"),
    "capped": cross_entropy("mean", softcap=3.0, z_loss=0.01),
    "soft": soft_targets(),
    "logprobs": logprobs(),
    "kl": divergence(0.0),
    "jsd": divergence(0.3),
}
QUICK = ("mean", "logprobs", "kl")
EVERY_LOSS = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in LOSSES]


def results_of(function, tensors, scale=1.7, **keywords):
    """The loss, and the gradients of those tensors that require one."""
    loss = function(*tensors, **keywords)
    upstream = scale * torch.linspace(1, 2, loss.numel(), device=loss.device).view(loss.shape)
    return [loss, *torch.autograd.grad(loss, [one for one in tensors if one.requires_grad], upstream.to(loss.dtype))]


def exact(tensors):
    return [one.detach().double().requires_grad_(one.requires_grad) for one in tensors]


def errors(found, expected):
    assert [one.shape for one in found] == [one.shape for one in expected]
    return np.array([float(((a - b).norm() / b.norm()).detach()) for a, b in zip(found, expected, strict=True)])


def least_bytes(function, tensors):
    with pytest.raises(polyops.ArgumentError, match="max_bytes=1 is too small") as raised:
        function(*tensors, max_bytes=1)
    return int(re.search(r"at least (\d+)", str(raised.value))[1])


@pytest.mark.parametrize("name", EVERY_LOSS)
@pytest.mark.parametrize("cut", ["whole", "chunked"])
def test_float32(name, cut, device, request):
    if cut == "chunked":
        request.getfixturevalue("short_chunks")
    (ours, plain), tensors = LOSSES[name], head(device, torch.float32)
    before = [one.clone() for one in tensors]
    assert errors(results_of(ours, tensors), results_of(plain, exact(tensors))).max() < 1e-5
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("name", EVERY_LOSS)
@pytest.mark.parametrize("cut", [CHUNKED, IN_BLOCKS])
def test_bfloat16_is_as_close_as_pytorch_s(name, cut, device, short_chunks, monkeypatch):
    (ours, plain), tensors, made = LOSSES[name], head(device, torch.bfloat16), []
    max_bytes = least_bytes(ours, tensors) + 9000 if cut == IN_BLOCKS else None
    monkeypatch.setattr(_linear_loop, "chunks_for", lambda *sizes: made.append(chunks_for(*sizes)) or made[-1])
    found, expected = results_of(ours, tensors, max_bytes=max_bytes), results_of(plain, exact(tensors))
    assert made[-1].tokens <= 8
    assert (0 < made[-1].block_classes < CLASSES) == (cut == IN_BLOCKS)
    assert [one.dtype for one in found] == [torch.float32, *[torch.bfloat16] * 3]
    assert (errors(found, expected) < 1.3 * errors(results_of(plain, tensors), expected) + 1e-4).all()


def test_the_least_bound_works(device):
    (ours, plain), tensors = LOSSES["mean"], head(device, torch.bfloat16)
    least = least_bytes(ours, tensors)
    with pytest.raises(polyops.ArgumentError, match=f"^linear_cross_entropy: .*at least {least}"):
        ours(*tensors, max_bytes=least - 1)
    assert errors(results_of(ours, tensors, max_bytes=least), results_of(plain, exact(tensors))).max() < 0.02


def test_chunks_keep_within_any_bound():
    rng = np.random.default_rng(0)
    for _ in range(3000):
        tokens, classes, features, spare = (int(2 ** rng.uniform(0, bits)) for bits in (20, 18, 13, 34))
        costs = Costs(1000, 2, 6 * features, 4 * features * int(rng.integers(2)))
        row, wide_sum = padded(classes) * costs.logit + costs.token, classes * costs.wide_class
        for room in (row + costs.wide_class + spare - 1, None):
            chunks = chunks_for(tokens, classes, costs, 2048, room and room + costs.fixed)
            keeps_sum = chunks.tokens < tokens and not chunks.block_classes
            block = chunks.block_classes * (costs.wide_class + chunks.block_tokens * costs.logit)
            used = max(chunks.tokens * row + wide_sum * keeps_sum, block + chunks.block_tokens * costs.token)
            assert 0 < used <= (room or min(tokens * row, 2048 * row + wide_sum))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mean", "none"])
@pytest.mark.parametrize("tokens", [3000, 30_000])
@pytest.mark.parametrize("max_bytes", [24 << 20, 120 << 20])
def test_gpu_memory_keeps_within_the_bound(name, tokens, max_bytes):
    x, weight, _ = head("cuda", torch.bfloat16, tokens=(2, tokens // 2 + 1), features=256, classes=32_001)
    x, labels = x.detach()[:, :-1].requires_grad_(), labels_on("cuda", (2, tokens // 2), 32_001)

    def step():
        loss = PF.linear_cross_entropy(x, weight, labels, reduction=name, max_bytes=max_bytes)
        return torch.autograd.grad(loss.sum(), (x, weight))

    step()  # cuBLAS takes a workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = sum(one.nbytes for one in step())
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - results <= max_bytes


def test_products_are_taken_only_where_needed(short_chunks):
    def products(name, wanted):
        tensors = [one.requires_grad_(flag) for one, flag in zip(head("cpu", torch.float32), wanted, strict=True)]
        with torch.profiler.profile(with_flops=True) as profile:
            results_of(LOSSES[name][0], tensors)
        return sum(event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))

    one = 2 * int((labels_on("cpu") >= 0).sum()) * FEATURES * CLASSES  # the profiler does not count those in place
    assert products("mean", (True, False, False)) == 2 * one
    assert products("logprobs", (True, False, False)) == 3 * one
    assert products("mean", (False, False, True)) == one


def test_a_view_a_single_token_and_no_tokens(device, short_chunks):
    x, weight, bias = head(device, torch.float32)
    labels = labels_on(device).clamp(0)
    for pick in (np.s_[:, :-1], np.s_[1, 2], np.s_[:, :0]):
        found, expected = (
            results_of(loss, tensors)
            for loss, tensors in (
                (
                    lambda x, w, b, at=pick: PF.linear_token_logprobs(x[at], w, labels[at], linear_bias=b),
                    (x, weight, bias),
                ),
                (
                    lambda x, w, b, at=pick: (
                        F.linear(x[at], w, b).log_softmax(-1).gather(-1, labels[at][..., None])[..., 0]
                    ),
                    exact((x, weight, bias)),
                ),
            )
        )
        torch.testing.assert_close([one.double() for one in found], expected, rtol=1e-4, atol=1e-5)


def test_only_ignored_labels_give_zeros(device):
    x, weight, _ = head(device, torch.float32)
    found = results_of(lambda x, w: PF.linear_cross_entropy(x, w, np.full(TOKENS, -100)), (x, weight))
    assert not any(one.any() for one in found)


def test_tied_weights_accumulation_and_a_second_backward(device, short_chunks):
    labels = labels_on(device)

    def gradient(loss_of, weight):
        for scale in (1 / 3, 2 / 3):
            loss = loss_of(F.embedding(labels.clamp(0).flip(1), weight), weight) * scale
            loss.backward(retain_graph=True)
            loss.backward()
        return [weight.grad]

    weight = head(device, torch.float32)[1]
    found = gradient(lambda x, w: PF.linear_cross_entropy(x, w, labels), weight)
    expected = gradient(lambda x, w: F.cross_entropy(F.linear(x, w).movedim(-1, 1), labels), *exact([weight]))
    assert errors(found, expected).max() < 1e-5


def test_a_changed_input_is_noticed():
    x, weight, bias = head("cpu", torch.float32)
    loss = LOSSES["logprobs"][0](x := x * 1, weight, bias).sum()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_loss_scale(dtype, device, short_chunks):
    """Without the scale, the float16 gradient of these logits would be subnormal."""
    x, weight, bias = tensors = head(device, torch.float32)
    weights, labels = torch.full((CLASSES,), 1e-6, device=device), labels_on(device)
    with torch.autocast(device, dtype):
        loss = PF.linear_cross_entropy(x, weight, labels, linear_bias=bias, weight=weights, reduction="sum")
    found = [loss, *torch.autograd.grad(loss * 2**20, tensors)]

    def plain(x, w, b):
        return 1e-6 * F.cross_entropy(F.linear(x, w, b).movedim(-1, 1), labels, reduction="sum")

    assert {one.dtype for one in found} == {torch.float32}
    assert errors(found, results_of(plain, exact(tensors), 2**20)).max() < 3 * torch.finfo(dtype).eps


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    (ours, plain), tensors = LOSSES["mean"], head(device, torch.float32)
    (loss := checkpoint(ours, *tensors, use_reentrant=reentrant)).backward()
    assert errors([loss, *(one.grad for one in tensors)], results_of(plain, exact(tensors), 1)).max() < 1e-5


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_in_one_graph(reduction, backend, device):
    def ours(x, w, labels):
        return PF.linear_cross_entropy(x, w, labels, reduction=reduction, max_bytes=40_000)

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for tokens in (30, 41):
        tensors, labels = head(device, torch.float32, tokens=(tokens,))[:2], labels_on(device, (tokens,))
        expected = results_of(lambda x, w, t=labels: F.cross_entropy(x @ w.T, t, reduction=reduction), exact(tensors))
        assert errors(results_of(compiled, tensors, labels=labels), expected).max() < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("max_bytes", [None, 20_000])
def test_a_cuda_graph(max_bytes, short_chunks):
    tensors, labels = head("cuda", torch.bfloat16)[:2], labels_on("cuda")

    def step():
        return results_of(lambda x, w: PF.linear_cross_entropy(x, w, labels, max_bytes=max_bytes), tensors)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step()
    labels.copy_(labels.flip(1))
    graph.replay()
    expected = results_of(lambda x, w: F.cross_entropy(F.linear(x, w).movedim(-1, 1), labels), exact(tensors))
    assert errors(found, expected).max() < 0.02


def test_bad_arguments_are_named():
    (x, weight, bias), labels = head("cpu", torch.float32), labels_on("cpu")
    for message, call in {
        r"shapes \(24, 203\) and \(3, 23, 24\)": lambda: PF.linear_cross_entropy(x, weight.T, labels),
        r"linear_bias has shape \(202,\)": lambda: PF.linear_cross_entropy(x, weight, labels, linear_bias=bias[1:]),
        "must have one dtype": lambda: PF.linear_cross_entropy(x, weight.double(), labels),
        r"need shape \(3, 23\)": lambda: PF.linear_token_logprobs(x, weight, labels[1:]),
        "holds 203": lambda: PF.linear_cross_entropy(x, weight, torch.full(TOKENS, CLASSES)),
        "max_bytes must be a whole number": lambda: PF.linear_cross_entropy(x, weight, labels, max_bytes="1 GB"),
        "has 200 classes, but": lambda: PF.linear_kl_divergence(x, weight, x.detach(), weight.detach()[:200]),
        "has 203 classes, but": lambda: PF.linear_kl_divergence(x, weight[:200], x.detach(), weight.detach()),
        "target_logits has shape": lambda: PF.linear_kl_divergence(x, weight, x.detach()[1:], weight.detach()),
        "weight has shape": lambda: PF.linear_cross_entropy(x, weight, labels, weight=torch.ones(CLASSES + 1)),
        "target_weight requires grad": lambda: PF.linear_kl_divergence(x, weight, x.detach(), weight),
    }.items():
        with pytest.raises(polyops.PolyopsError, match=f"^linear_.*{message}"):
            call()
