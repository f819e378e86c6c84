"""Losses with the class axis sharded over real process groups, on loopback.

A test's body is a function of this module, which each rank of a group runs in a process of its own.
"""

import contextlib
import copy
import datetime
import itertools
import math
import multiprocessing
import os
import socket
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import polyops
import polyops.torch
from polyops.testing import reference
from polyops.testing.parity import assert_close

# Seconds after which a rank counts as stuck. It may wait that long for another that compiles on a busy machine.
PATIENCE = 600


def serve(rank, size, backend, device, rendezvous, connection):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    polyops.set_num_threads(1)
    warnings.simplefilter("error", polyops.FallbackWarning)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, rendezvous, timeout, world_size=size, rank=rank)
    for name, arguments in iter(connection.recv, None):
        try:
            globals()[name](device, *arguments)
            connection.send("")
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, backend, device, folder):
        self.size, self.backend, self.device, self.folder = size, backend, device, folder
        self.start()

    def start(self):
        size, backend, device, folder = self.size, self.backend, self.device, Path(tempfile.mkdtemp(dir=self.folder))
        context = multiprocessing.get_context("spawn")
        self.connections, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
        settings = (size, backend, device, (folder / "rendezvous").as_uri())
        self.processes = [
            context.Process(target=serve, args=(rank, *settings, end), daemon=True) for rank, end in enumerate(ends)
        ]
        for process, end in zip(self.processes, ends, strict=True):
            process.start()
            end.close()

    def check(self, body, *arguments):
        for connection in self.connections:
            connection.send((body.__name__, arguments))
        failures = [one.recv() if one.poll(2 * PATIENCE) else "no answer" for one in self.connections]
        if any(failures):  # the ranks are now out of step, which would fail every later test
            self.close()
            self.start()
        assert not any(failures), "\n".join(failures)

    def close(self):
        for connection in self.connections:
            connection.send(None)
        for process in self.processes:
            process.join(10)
            process.kill()


@pytest.fixture(
    scope="module",
    params=[
        (2, "gloo", "cpu"),
        (3, "gloo", "cpu"),
        pytest.param((1, "nccl", "cuda:0"), marks=pytest.mark.gpu),
        pytest.param((2, "gloo", "cuda:0"), marks=pytest.mark.gpu),
    ],
    ids=lambda settings: "-".join(map(str, settings)),
)
def ranks(request, tmp_path_factory):
    ranks = Ranks(*request.param, tmp_path_factory.mktemp("group"))
    yield ranks
    ranks.close()


def own_classes(classes, split):
    """This rank's slice of the classes, and the keywords that describe it."""
    rank, size = dist.get_rank(), dist.get_world_size()
    cuts = [classes * i // size for i in range(size)] if split == "even" else [0, 7, 7 + classes // 2][:size]
    start, stop = list(itertools.pairwise([*cuts, classes]))[size - 1 - rank if split == "reversed" else rank]
    return slice(start, stop), {"group": dist.group.WORLD, "class_offset": None if split == "even" else start}


def example(shape, axis, dtype=torch.float32):
    rng = np.random.default_rng(0)
    logits = torch.tensor(3 * rng.standard_normal(shape)).to(dtype)
    labels = rng.integers(shape[axis], size=np.delete(shape, axis))
    labels.flat[:3] = -100, 0, shape[axis] - 1
    return logits, labels, rng


def share_of(expected, index):
    return reference.Expected(*(np.broadcast_to(array, expected.value.shape)[index] for array in expected))


def compare_cross_entropy(device, split, shape, dtype, weighted, smoothing, reduction, overwrite):
    logits, labels, rng = example(shape, 1, getattr(torch, dtype))
    own, sharding = own_classes(shape[1], split)
    weight = rng.uniform(0.5, 2, shape[1]).astype(np.float32) if weighted else None
    options = {"label_smoothing": smoothing, "reduction": reduction}
    shard = logits[:, own].to(device, copy=True).requires_grad_()
    loss = polyops.torch.cross_entropy(
        shard,
        torch.tensor(labels, device=device),
        torch.tensor(weight, device=device) if weighted else None,
        overwrite_logits=overwrite,
        **options,
        **sharding,
    )
    dy = torch.tensor(64 * rng.standard_normal(tuple(loss.shape))).to(loss)
    (gradient,) = torch.autograd.grad(loss, shard, dy)

    whole, options["weight"] = logits.double().numpy(), weight.astype(np.float64) if weighted else None
    assert_close(loss, reference.cross_entropy(whole, labels, axis=1, **options))
    expected = reference.cross_entropy_grad(whole, labels, dy.double().cpu().numpy(), axis=1, **options)
    assert_close(gradient, share_of(expected, np.s_[:, own]))
    assert (gradient.data_ptr() == shard.data_ptr()) == overwrite


@pytest.mark.parametrize(
    "case",
    [
        ("even", (9, 300), "float32", False, 0.0, "mean", False),
        ("uneven", (9, 301), "float32", False, 0.1, "sum", True),
        ("reversed", (3, 31, 20), "float64", True, 0.1, "none", False),
        ("even", (9, 300), "bfloat16", True, 0.0, "mean", True),
        pytest.param(("uneven", (4, 400_001), "float16", True, 0.1, "mean", False), marks=pytest.mark.slow),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def test_cross_entropy_matches_the_unsharded_result(ranks, case):
    ranks.check(compare_cross_entropy, *case)


def compare_token_logprobs(device, split):
    logits, ids, rng = example((2, 5, 300), 2)
    logits[1, 0, : 200 + 1], ids[1, 0] = -math.inf, 250  # all of one rank's share
    own, sharding = own_classes(300, split)
    shard, whole = logits[..., own].to(device).requires_grad_(), logits.double().numpy()
    keywords = {"temperature": 0.7, "return_entropy": True}
    results = polyops.torch.token_logprobs(shard, torch.tensor(ids, device=device), **keywords, **sharding)
    with np.errstate(all="ignore"):
        for found, expected in zip(results, reference.token_logprobs(whole, ids, **keywords), strict=True):
            assert_close(found, expected)
        for used in ([0, 1], [0], [1]):
            upstream = rng.standard_normal((2, *ids.shape), np.float32) * np.isin([0, 1], used)[:, None, None]
            outputs, dy = [results[i] for i in used], [torch.tensor(upstream[i], device=device) for i in used]
            (gradient,) = torch.autograd.grad(outputs, shard, dy, retain_graph=True)
            expected = reference.token_logprobs_grad(whole, ids, *upstream.astype(np.float64), temperature=0.7)
            assert_close(gradient, share_of(expected, np.s_[..., own]))


@pytest.mark.parametrize("split", ["even", "uneven"])
def test_token_logprobs_and_entropy_match_the_unsharded_result(ranks, split):
    ranks.check(compare_token_logprobs, split)


def split_two_classes_every_way(device):
    logits, label = torch.tensor([[0, math.log(3)]], device=device), torch.tensor([1], device=device)
    for cuts in itertools.combinations_with_replacement(range(3), dist.get_world_size() - 1):
        start, stop = (0, *cuts, 2)[dist.get_rank() :][:2]
        shard = logits[:, start:stop].clone().requires_grad_()
        loss = polyops.torch.cross_entropy(
            shard, label, label_smoothing=0.1, group=dist.group.WORLD, class_offset=start
        )
        loss.backward()
        assert loss.item() == pytest.approx(0.95 * math.log(4 / 3) + 0.05 * math.log(4), rel=1e-6)
        assert shard.grad[0].tolist() == pytest.approx([0.2, -0.2][start:stop], rel=1e-5)


def test_two_classes_give_0_3426_however_they_are_split(ranks):
    ranks.check(split_two_classes_every_way)


def take_no_rows(device):
    shard = torch.zeros(0, 5, device=device, requires_grad=True)
    loss = polyops.torch.cross_entropy(shard, torch.zeros(0, device=device).long(), group=dist.group.WORLD)
    loss.backward()
    assert (loss.item(), shard.grad.shape) == (0, (0, 5))


def test_an_empty_batch(ranks):
    ranks.check(take_no_rows)


def call_from_compiled_code(device):
    @torch.compile(backend="aot_eager")
    def loss_of(shard, labels):
        return polyops.torch.cross_entropy(2 * shard, labels, group=dist.group.WORLD)

    shard, classes = torch.zeros(9, 100, device=device, requires_grad=True), 100 * dist.get_world_size()
    loss = loss_of(shard, torch.zeros(9, dtype=torch.int64, device=device))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(classes), rel=1e-5)
    assert shard.grad[0, 1].item() == pytest.approx(2 / 9 / classes, rel=1e-5)


@pytest.mark.slow
def test_under_torch_compile(ranks):
    ranks.check(call_from_compiled_code)


class Traffic(TorchDispatchMode):
    """Notes the bytes that each collective is given to send."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace.lstrip("_").startswith("c10d"):
            self.sent.append(sum(tensor.nbytes for tensor in arguments[1]))
        return operator(*arguments, **keywords or {})


def count_traffic(device):
    for function, classes in itertools.product(("cross_entropy", "token_logprobs"), (100, 5000)):
        shard = torch.zeros(9, classes, device=device, requires_grad=True)
        labels = torch.zeros(9, dtype=torch.int64, device=device)
        with Traffic() as forward:
            loss = getattr(polyops.torch, function)(shard, labels, group=dist.group.WORLD)
        with Traffic() as backward:
            loss.sum().backward()
        assert (forward.sent, backward.sent) == ([16 + 9 * 4 * 4], [])


def test_one_collective_whose_size_does_not_depend_on_the_classes(ranks):
    ranks.check(count_traffic)


def make_mistakes(device):
    group, size = dist.group.WORLD, dist.get_world_size()
    shard, labels = torch.zeros(9, 100, device=device), torch.zeros(9, dtype=torch.int64, device=device)
    offset = 100 * dist.get_rank()

    def refused_or_nan(message, logits, target, **keywords):
        if logits.is_cuda:
            assert polyops.torch.cross_entropy(logits, target, group=group, **keywords).isnan()
            return
        with pytest.raises(polyops.ArgumentError, match=f"cross_entropy: .*{message}"):
            polyops.torch.cross_entropy(logits, target, group=group, **keywords)

    refused_or_nan(f"holds {100 * size}, .* {100 * size} classes", shard, labels + 100 * size, class_offset=offset)
    refused_or_nan("hold 1 to 101", shard, labels, class_offset=offset + 1)
    refused_or_nan("weight", shard, labels, weight=shard.new_ones(100 * size + 1), class_offset=offset)
    if size > 1:
        refused_or_nan("0 to 100, 0 to 100", shard, labels, class_offset=0)
        refused_or_nan("pass class_offset=", shard[:, dist.get_rank() :], labels)

    for keywords, message in [
        ({"class_offset": -1}, "class_offset must be at least 0"),
        ({"weight": shard[0, :7]}, "weight has shape"),
        ({"weight": shard[0, :7], "class_offset": offset}, "weight must cover the classes of all ranks"),
        ({"weight": shard.new_ones(100 * size).requires_grad_()}, "weight requires grad"),
        ({"reduction": "median"}, "reduction must be one of"),
        ({"group": "world"}, "group must be a process group"),
    ]:
        with pytest.raises(polyops.PolyopsError, match=f"cross_entropy: {message}"):
            polyops.torch.cross_entropy(shard, labels, **{"group": group, **keywords})
    with pytest.raises(polyops.ArgumentError, match="token_logprobs: ids holds -1"):
        polyops.torch.token_logprobs(shard, labels.cpu() - 1, group=group)
    for function in (polyops.torch.cross_entropy, polyops.torch.token_logprobs):
        loss = function(shard.requires_grad_(), labels, group=group).sum()
        with pytest.raises(polyops.StateError, match="second derivatives"):
            torch.autograd.grad(loss, shard, create_graph=True)
        with pytest.raises(polyops.StateError, match="cannot be batched"):
            torch.autograd.grad(loss, shard, loss.new_ones(2), is_grads_batched=True)
        with pytest.raises(polyops.ArgumentTypeError, match="group= needs plain"):
            torch.vmap(function, (0, None))(shard[None], labels, group=group)


def test_mistakes_show_on_every_rank(ranks):
    ranks.check(make_mistakes)


def compare_dtensors(device, axis):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel

    mesh = init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
    logits, labels, rng = example((12, 18), 1, torch.float64)
    logits, labels, weight = (torch.as_tensor(one, device=device) for one in (logits, labels, rng.random(18)))
    PF = polyops.torch
    calls = [
        lambda x, y: PF.cross_entropy(x, y),
        lambda x, y: PF.cross_entropy(x, y, weight, label_smoothing=0.1, softcap=5.0, z_loss=0.01),
        lambda x, y: PF.cross_entropy(x, y, reduction="none"),
        lambda x, y: PF.cross_entropy(x, y * 0 - 100),
        lambda x, y: PF.token_logprobs(x, y, return_entropy=True)[1],
        lambda x, y: PF.kl_divergence(x, x.detach().cos()),
        lambda x, y: PF.logsumexp(PF.dropout(x, 1e-12), 1),
    ]
    if axis == 0:
        calls += [
            lambda x, y: PF.softmax(x, 1),
            lambda x, y: PF.layer_norm(x, (18,)),
            lambda x, y: PF.rms_norm(x, (18,)),
        ]
    for call in calls:
        whole, sharded = logits.clone().requires_grad_(), distribute_tensor(logits, mesh, [Shard(axis)])
        (expected := call(whole, labels)).exp().sum().backward()
        with loss_parallel() if axis else contextlib.nullcontext():
            found = call(sharded.requires_grad_(), labels if axis else distribute_tensor(labels, mesh, [Shard(0)]))
            found.exp().sum().backward()
        torch.testing.assert_close((found.full_tensor(), sharded.grad.full_tensor()), (expected, whole.grad))
    module = PF.CrossEntropyLoss(group=dist.group.WORLD)
    assert copy.deepcopy(module).group is module.group


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "classes"])
def test_dtensors(ranks, axis):
    if ranks.backend == "gloo" and ranks.device != "cpu":
        pytest.skip("gloo lacks collectives that DTensor needs on a GPU")
    ranks.check(compare_dtensors, axis)


def step_without_waiting(device):
    shard = torch.zeros(9, 100, device=device, requires_grad=True)
    labels = torch.zeros(9, dtype=torch.int64, device=device)
    try:
        for mode in ("default", "error"):  # the first step sets up the communicator
            torch.cuda.set_sync_debug_mode(mode)
            losses = [
                polyops.torch.cross_entropy(shard, labels, group=dist.group.WORLD, class_offset=offset)
                for offset in (None, 0)
            ]
            sum(losses).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [loss.item() for loss in losses] == pytest.approx([math.log(100)] * 2, rel=1e-5)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(tmp_path):
    ranks = Ranks(1, "nccl", "cuda:0", tmp_path)
    try:
        ranks.check(step_without_waiting)
    finally:
        ranks.close()


def keep_what_backward_needs(device):
    logits, labels, _ = example((9, 300), 1, torch.float64)
    own, sharding = own_classes(300, "even")
    x, given = logits[:, own].to(device, copy=True).requires_grad_(), labels.copy()

    def loss_of(x):
        return polyops.torch.cross_entropy(x.tanh(), given, overwrite_logits=True, **sharding)

    squashed = logits.tanh().numpy()
    value, size = reference.cross_entropy_grad(squashed, labels, 1.0)
    expected = share_of(reference.Expected(value * (1 - squashed**2), size), np.s_[:, own])
    assert_close(torch.autograd.grad(checkpoint(loss_of, x, use_reentrant=False), x)[0], expected)

    loss = polyops.torch.cross_entropy(x.tanh(), given, **sharding)
    given[...] = 0
    assert_close(torch.autograd.grad(loss, x)[0], expected)


def test_a_checkpoints_logits_and_numpy_labels_are_kept_for_backward(ranks):
    ranks.check(keep_what_backward_needs)


def compare_linear(device, split, dtype, max_bytes):
    generator, (own, sharding) = torch.Generator().manual_seed(0), own_classes(300, split)
    x, weight = (torch.randn(shape, generator=generator).to(getattr(torch, dtype)) for shape in [(2, 9, 32), (300, 32)])
    labels, weight = torch.tensor(example((2, 9, 300), 2)[1]), weight / 4
    ours = [one.to(device, copy=True).requires_grad_() for one in (x, weight[own])]
    keywords = {"max_bytes": max_bytes, **sharding}
    loss = polyops.torch.linear_cross_entropy(*ours, labels.to(device), label_smoothing=0.1, **keywords)
    loss = loss + polyops.torch.linear_token_logprobs(*ours, labels, return_entropy=True, **keywords)[1].mean()
    dx, dweight = (one.double() for one in torch.autograd.grad(loss, ours))
    dist.all_reduce(dx)

    x, weight = (one.double().requires_grad_() for one in (x, weight))
    logp = (x @ weight.T).log_softmax(-1)
    whole = torch.nn.functional.cross_entropy(logp.movedim(-1, 1), labels, label_smoothing=0.1)
    whole = whole - ((logp.exp() * logp).sum(-1) * (labels >= 0)).mean()
    whole.backward()
    for found, expected in ((loss, whole), (dx, x.grad), (dweight, weight.grad[own])):
        assert (found.cpu() - expected).norm() < (1e-5 if dtype == "float32" else 0.03) * expected.norm()


@pytest.mark.parametrize("case", [("even", "float32", None), ("uneven", "bfloat16", 16_000)], ids=str)
def test_a_linear_loss(ranks, case):
    ranks.check(compare_linear, *case)
