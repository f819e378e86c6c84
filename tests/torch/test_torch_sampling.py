"""`sample`, `top_k` and `argmax` on tensors: autograd, PyTorch's generator, operators and CUDA graphs."""

import numpy as np
import pytest

import polyops
from polyops import ops

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def logits(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def test_indices_come_from_tensors_that_require_grad(device):
    x = logits(3, 50, device=device).requires_grad_()
    for ids in (ops.sample(x, temperature=0.0), ops.argmax(x, -1), ops.argmin(-x, -1), ops.top_k(x, 1)[1][:, 0]):
        assert torch.equal(ids, x.argmax(-1))
        assert not ids.requires_grad


@pytest.mark.parametrize("axis", [0, 1])
def test_top_k_has_the_gradient_of_torch_topk(axis, device):
    x = logits(30, 200, device=device).requires_grad_()
    values, expected = ops.top_k(x, 5, axis)[0], x.topk(5, axis).values
    dy = logits(*values.shape, device=device)
    assert torch.equal(torch.autograd.grad(values, x, dy)[0], torch.autograd.grad(expected, x, dy)[0])


def test_logprob_has_the_gradient_of_log_softmax(device):
    x, where = logits(4, 300, device=device), torch.arange(300, device=device) % 3 > 0
    x[0, 1] = 17  # so that 1 - p would cancel
    temperature, dy = torch.tensor([1, 0.5, 2, 0], device=device), logits(4, device=device)
    ids, logprob = ops.sample(x.requires_grad_(), temperature=temperature, where=where, top_k=9, return_logprob=True)
    scaled = (x[:3].double() / temperature[:3, None]).masked_fill(~where, -np.inf)
    (expected,) = torch.autograd.grad(scaled.log_softmax(-1).gather(1, ids[:3, None]), x, dy[:3, None].double())
    torch.testing.assert_close(torch.autograd.grad(logprob, x, dy)[0], expected, rtol=1e-5, atol=0)


def test_a_temperature_that_requires_grad_is_refused_where_it_has_a_gradient():
    temperature = torch.ones(3, requires_grad=True)
    assert ops.sample(logits(3, 5), temperature=temperature).shape == (3,)
    with pytest.raises(polyops.PolyopsError, match="temperature"):
        ops.sample(logits(3, 5), temperature=temperature, return_logprob=True)


def test_manual_seed_repeats_the_draws(device):
    x, draws = logits(20, 50, device=device), []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        draws.append(ops.sample(x).tolist())
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize("name", ["sample", "top_k", "argmax"])
def test_opcheck(name, device):
    import polyops.torch  # noqa: F401

    x, seeds = logits(3, 50, device=device).requires_grad_(), torch.arange(3, device=device)
    arguments = {
        "sample": (x.detach(), *[None] * 5, seeds, None, 1.0, 5, 0.9, 0.0),
        "top_k": (x, [1], 4, None),
        "argmax": (x.detach(), [1], False),
    }
    results = torch.library.opcheck(getattr(torch.ops.polyops, name).v2, arguments[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_cuda_graph_reads_its_options_at_each_replay_and_nothing_waits():
    x, offset = logits(8, 50_000, device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
    top_p = torch.full((8,), 0.9, device="cuda")

    def step():
        return ops.sample(x, top_p=top_p, seed=3, offset=offset, return_logprob=True)[0], ops.sample(x)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        seeded, fresh = step()
        with pytest.raises(polyops.StateError, match="offset is on the host"):
            ops.sample(x, seed=3, offset=np.array(1))
    seen = set()
    for number in range(3):
        graph.replay()
        assert torch.equal(seeded.cpu(), ops.sample(x.cpu(), top_p=0.9, seed=3, offset=number))
        seen.add(tuple(fresh.tolist()))
        offset += 1
    assert len(seen) == 3
