"""Ops on Dask arrays, on Dask's own schedulers and on a cluster of worker processes."""

import collections
import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from op_marks import every_op

import polyops
from polyops import ops
from polyops.backends.cpu.runtime import pool
from polyops.core import registry
from polyops.testing import reference
from polyops.testing.cases import make_case, takes_axis
from polyops.testing.parity import assert_close, check_results, placer

FLOAT32 = np.dtype("float32")
RECOMPUTE = {"polyops.held-bytes": 0}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# One op for each way in which a part depends on the whole. Each is three kernels to compile.
QUICK_OPS = (
    "softmax_dropout",
    "logsumexp",
    "mean",
    "mean_grad",
    "max_grad",
    "cross_entropy_and_grad",
    "token_logprobs",
    "kl_divergence_and_grad",
    "sample",
    "top_k",
)
EVERY_OP = every_op(QUICK_OPS)


def normal(*shape):
    return 3 * np.random.default_rng(0).standard_normal(shape, np.float32)


def softmax_of(x, axis=-1, **keywords):
    return reference.softmax(x.astype(np.float64), axis, **keywords)


def check_chunked(case, chunks, device="cpu"):
    """Runs a case with `chunks` for the first argument, and other chunks for the other operands."""
    place = placer(device)
    arrays, keywords = case.arguments(lambda array: da.from_array(place(array), chunks=-1))
    arrays[0] = da.from_array(place(case.arrays[0]), chunks)
    results = getattr(ops, case.op)(*arrays, **keywords)
    results = results if isinstance(results, tuple) else (results,)
    lazy = [result for result in results if not isinstance(result, polyops.DropoutMask | None)]
    assert all(isinstance(result, da.Array) for result in lazy)
    computed = dask.compute(*lazy)
    for promised, found in zip(lazy, computed, strict=True):
        assert (promised.shape, promised.dtype) == (found.shape, found.dtype)
        assert type(found).__module__.startswith("cupy" if device == "cuda" else "numpy")
    check_results(case, computed)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", EVERY_OP)
def test_every_op_with_rows_that_span_chunks(op, device):
    case = make_case(op, (6, 12), -1, FLOAT32, np.random.default_rng(0), options=True)
    check_chunked(case, ((4, 2), (4, 4, 4)), device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", registry.OPS)
@pytest.mark.parametrize(
    ("shape", "axis", "chunks", "dtype"),
    [
        ((5, 300), -1, ((1, 4), (1, 100, 0, 199)), "float16"),
        ((5, 300), -1, ((2, 3), 300), "float32"),
        ((3, 40, 36), 1, (2, 2, (19, 17)), "float64"),
        ((4, 5, 6), (0, 2), (1, 3, 1), "float32"),
    ],
)
def test_every_op_in_other_chunkings(op, shape, axis, chunks, dtype, device):
    for options in (False, True):
        own_axis = axis if takes_axis(op, shape, axis) else -1
        case = make_case(op, shape, own_axis, np.dtype(dtype), np.random.default_rng(0), options)
        with dask.config.set(RECOMPUTE if options else {}):
            check_chunked(case, chunks, device)


@pytest.mark.parametrize("op", ["softmax", "cross_entropy_and_grad"])
def test_chunks_that_hold_whole_rows(op):
    check_chunked(make_case(op, (6, 12), -1, FLOAT32, np.random.default_rng(0), options=False), (4, 12))


def test_parts_on_several_axes_merge_in_a_tree():
    check_chunked(make_case("softmax", (20, 2, 36), (0, 2), FLOAT32, np.random.default_rng(0), False), 2)


@pytest.mark.parametrize(
    ("device", "shape", "axis"),
    [
        ("cpu", (1, 16384, 16), 1),
        pytest.param("cuda", (1, 65536, 16), 1, marks=pytest.mark.gpu),
        pytest.param("cuda", (2, 1 << 19), -1, marks=pytest.mark.gpu),
    ],
)
def test_chunks_that_the_backend_cuts_again(device, shape, axis):
    case = make_case("cross_entropy_and_grad", shape, axis, FLOAT32, np.random.default_rng(0), options=True)
    check_chunked(case, {axis: shape[axis] // 2}, device)


def test_special_values_in_different_chunks():
    x = normal(6, 12)
    x[0, :4], x[1], x[2, 9], x[3, 0], x[4, 5] = -np.inf, -np.inf, np.nan, np.inf, 1e30
    chunked, wide = da.from_array(x, (6, 4)), x.astype(np.float64)
    with np.errstate(all="ignore"):
        for op in ("softmax", "log_softmax", "logsumexp", "max"):
            assert_close(getattr(ops, op)(chunked, -1).compute(), getattr(reference, op)(wide, -1), op)


def test_weighted_logsumexp_and_its_sign():
    x, b = normal(6, 12).astype(np.float64), np.linspace(-1, 2, 12)
    result, sign = dask.compute(*ops.logsumexp(da.from_array(x, (6, 4)), 1, b=b, return_sign=True))
    np.testing.assert_allclose(sign * np.exp(result), np.exp(x) @ b, rtol=1e-12)


def test_integers_stay_exact():
    x = np.arange(12) + 2**59
    chunked = da.from_array(x, 4)
    found = dask.compute(ops.sum(chunked), ops.min(chunked), ops.mean(chunked))
    assert found == (x.sum(), x.min(), sum(map(int, x)) / 12)


def test_empty_arrays_empty_chunks_and_scalars():
    x = normal(6, 12)
    assert_close(ops.softmax(da.from_array(x, ((6, 0), (4, 0, 4, 4)))).compute(), softmax_of(x))
    assert ops.softmax(da.zeros((0, 12), dtype=FLOAT32, chunks=4)).compute().shape == (0, 12)
    assert ops.logsumexp(da.zeros((2, 0), dtype=FLOAT32, chunks=1), 1).compute().tolist() == [-np.inf] * 2
    assert ops.softmax(da.from_array(np.array(3, FLOAT32))).compute() == 1


@pytest.mark.parametrize("chunks", [(5, 7, 60), (2, 3, 11), (5, 7, 1)])
def test_dropout_keeps_the_pattern_of_the_whole_array(chunks):
    y, mask = ops.dropout(da.ones((5, 7, 60), dtype=FLOAT32, chunks=chunks), 0.3, seed=7, offset=2**40 + 3)
    kept = reference.dropout_pattern(y.shape, 0.3, 7, 2**40 + 3)
    assert np.array_equal(y.compute() != 0, kept)
    assert np.array_equal(mask.to_array(like=y).compute(), kept)


def test_a_fresh_seed_is_drawn_at_the_call():
    x = da.ones((5, 7, 60), dtype=FLOAT32, chunks=(2, 3, 11))
    first, second = ops.dropout(x)[0], ops.dropout(x)[0]
    assert np.array_equal(first.compute(), first.compute())
    assert not np.array_equal(*dask.compute(first, second))


@pytest.mark.parametrize("lazy", ["logits", "labels", "weight"])
def test_lazy_and_plain_operands_mix(lazy):
    given = {"logits": [[0.0, np.log(3)]], "labels": [1], "weight": [1.0, 1.0]}
    given[lazy] = da.from_array(np.array(given[lazy]), 1)
    assert ops.cross_entropy(**given, label_smoothing=0.1).compute() == pytest.approx(0.3426127, rel=1e-6)


def test_a_call_computes_nothing():
    def unreadable(chunk):
        raise AssertionError("computed")

    logits, labels = (
        array.map_blocks(unreadable, meta=array._meta)
        for array in (da.zeros((6, 12), chunks=4), da.zeros(6, dtype=int, chunks=4))
    )
    loss, dlogits = ops.cross_entropy_and_grad(logits, labels)
    assert (loss.shape, dlogits.chunks) == ((), logits.chunks)
    assert polyops.explain("token_logprobs", logits, labels).kernel.backend == "numba"


@pytest.mark.parametrize("chunks", [4, 12])
def test_a_lazy_label_out_of_range_raises_when_computed(chunks):
    loss = ops.cross_entropy(da.from_array(normal(2, 12), chunks), da.from_array(np.array([11, 12])))
    with pytest.raises(polyops.ArgumentError, match=r"cross_entropy: labels holds 12, .* 12 classes"):
        loss.compute()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.softmax(x, out=x), "softmax: out= is not supported with Dask"),
        (lambda x: ops.softmax(np.ones(4), out=x), "softmax: out= is not supported with Dask"),
        (lambda x: ops.dropout(x, backend="cudnn"), "dropout: backend='cudnn' is not supported with Dask"),
        (lambda x: ops.softmax(x, device="nowhere"), "softmax: device='nowhere' is not registered"),
        (lambda x: ops.sum(x[x > 0]), "sum: .* compute_chunk_sizes"),
        (lambda x: ops.sum(da.ma.masked_less(x, 0)), "sum: .* not MaskedArray chunks"),
        (lambda x: ops.sum(x, axis=1), "sum: axis=1 is out of range"),
    ],
)
def test_refusals_come_at_the_call(call, message):
    with pytest.raises(polyops.PolyopsError, match=message):
        call(da.ones(4, chunks=2))


def counted_source(x, chunks):
    reads = collections.Counter()

    def read(block_id=None):
        reads[block_id] += 1
        return source.blocks[block_id].compute(scheduler="sync")

    source = da.from_array(x, chunks)
    return da.map_blocks(read, chunks=source.chunks, meta=x), reads


@pytest.mark.parametrize(("settings", "times"), [({}, 1), (RECOMPUTE, 2)])
def test_chunks_are_read_again_only_if_a_row_is_too_large_to_hold(settings, times):
    x = normal(6, 12)
    source, reads = counted_source(x, (3, 4))
    with dask.config.set(settings):
        top = ops.softmax(source)[:3]
    assert_close(top.compute(), softmax_of(x[:3]))
    assert reads == {(0, column): times for column in range(3)}


def test_each_op_in_a_chain_adds_one_pass():
    expected = x = normal(6, 12)
    y, reads = counted_source(x, (6, 4))
    with dask.config.set(RECOMPUTE):
        for _ in range(4):
            y, expected = ops.softmax(y), softmax_of(expected).value
    np.testing.assert_allclose(y.compute(), expected, rtol=1e-5)
    assert set(reads.values()) == {5}


SOURCES = {
    "random": lambda: da.random.default_rng(0).normal(size=(6, 12), chunks=(3, 4)),
    "sliced": lambda: da.from_array(normal(8, 12), (2, 6))[1:7].rechunk((3, 4)),
    "centred": lambda: (x := da.from_array(normal(12, 6), (4, 3)).T) - x.mean(axis=0),
    "delayed": lambda: da.hstack([da.from_delayed(dask.delayed(normal)(6, 4), (6, 4), FLOAT32) * i for i in range(3)]),
    "persisted": lambda: da.from_array(normal(6, 12), (3, 4)).persist(),
    "from persisted": lambda: (da.from_array(normal(6, 12), (3, 4)) + 1).persist() * 2,
    "shuffled": lambda: da.from_array(normal(6, 12), (1, 12)).rechunk((6, 4), method="p2p") * 2,
}


@pytest.fixture(scope="module")
def cluster_client():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit="1 GiB"
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster_client):
    with dask.config.set(scheduler=cluster_client), cluster_client.as_current():
        yield cluster_client


@pytest.mark.parametrize("source", SOURCES)
def test_any_source_can_be_read_again(source, client):
    x = SOURCES[source]().astype(FLOAT32)
    with dask.config.set(RECOMPUTE):
        y = ops.softmax(x)
    assert_close(y.compute(), softmax_of(x.compute()))


@pytest.mark.parametrize("source", [source for source in SOURCES if source != "shuffled"])
def test_any_source_can_be_read_again_by_threads(source):
    test_any_source_can_be_read_again(source, None)


def test_a_loss_on_worker_processes(client):
    case = make_case("cross_entropy_and_grad", (6, 12), -1, FLOAT32, np.random.default_rng(0), options=True)
    check_chunked(case, ((4, 2), (4, 4, 4)))


def test_one_row_larger_than_the_workers_memory(client):
    def spilled(dask_worker):
        return sum(value for key, value in dask_worker.data.cumulative_metrics.items() if "disk-write" in key)

    width, count = 1 << 22, 160  # 2.5 GiB
    heights = np.linspace(-3, 3, count, dtype=FLOAT32)
    x = da.map_blocks(lambda block_id=None: np.full(width, heights[block_id]), chunks=((width,) * count,), meta=heights)
    with dask.config.set(RECOMPUTE):
        y = ops.softmax(x)
    assert_close(y[::width].compute() * width, softmax_of(heights))
    assert not any(client.run(spilled).values())


def test_killing_a_worker_leaves_the_result_unchanged(client, tmp_path):
    x, marker = normal(6, 48), tmp_path / "killed"

    def die_once(chunk, block_id=None):
        if block_id == (0, 7) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    with dask.config.set(RECOMPUTE):
        y = ops.softmax(da.from_array(x, (6, 4)))
    undisturbed = y.compute()
    assert np.array_equal(y.map_blocks(die_once, meta=x).compute(), undisturbed)
    assert marker.exists()
    assert_close(undisturbed, softmax_of(x))


def test_tasks_take_no_threads_of_their_own(monkeypatch):
    shared = []
    monkeypatch.setattr(pool, "shared", lambda *plan, real=pool.shared: shared.append(plan) or real(*plan))
    x = normal(66, 4100)
    polyops.set_num_threads(2)
    try:
        for chunks in ((33, 4100), (66, 2050)):
            assert_close(ops.softmax(da.from_array(x, chunks)).compute(scheduler="threads"), softmax_of(x))
        assert not shared
        ops.softmax(x[:33])
        assert shared
    finally:
        polyops.set_num_threads(None)


def noisy_source(shape, chunks, change=lambda rng, chunk: chunk + rng.standard_normal(chunk.shape, np.float32)):
    return da.from_array(normal(*shape), chunks).map_blocks(lambda c: change(np.random.default_rng(), c), dtype=FLOAT32)


@pytest.mark.parametrize("on_workers", [False, True])
def test_a_source_that_changes_is_read_once_by_default(on_workers, request):
    if on_workers:
        request.getfixturevalue("client")
    ones = da.ones((8, 9 << 20), dtype=FLOAT32, chunks=(8, 1 << 20))
    x = ones.map_blocks(lambda chunk: chunk * np.random.default_rng().uniform(-1, 1), dtype=FLOAT32)
    np.testing.assert_allclose(ops.softmax(x).sum(1, np.float64).compute(), 1, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(
    "change",
    [lambda c: -c, lambda c: c[:, ::-1], lambda c: c[::-1], lambda c: np.where(c == c.min(), c * 1.002, c)],
    ids=["signs", "columns", "rows", "one value"],
)
def test_a_chunk_that_differs_when_read_again_raises(change, dtype, device):
    reads, x = collections.Counter(), normal(6, 4).astype(dtype)

    def read(block_id=None):
        reads[block_id] += 1
        return placer(device)(change(x) if reads[block_id] == 2 and block_id == (0, 1) else x)

    with dask.config.set(RECOMPUTE):
        y = ops.softmax(da.map_blocks(read, chunks=((6,), (4, 4, 4)), meta=placer(device)(x)))
    with pytest.raises(polyops.StateError, match=r"softmax: chunk \(0, 1\) .* persist"):
        y.compute()


@polyops.fuse
def kurtosis(x):
    squares = (x - x.mean(-1, keepdims=True)) ** 2
    return (squares * squares).mean(-1) / squares.mean(-1) ** 2


GAINS = np.linspace(1, 2, 12, dtype=FLOAT32)
# Each with the number of times that it reads its source.
SEVERAL_PASSES = {
    "rounds without outputs": (kurtosis, 2),
    "rounds with outputs": (ops.layer_norm, 3),
    "a weight's gradient": (lambda x: ops.rms_norm_grad(x, normal(6, 12), GAINS)[1], 2),
}


@pytest.mark.parametrize("name", SEVERAL_PASSES)
def test_every_pass_follows_the_limit_on_held_bytes(name):
    (function, passes), x = SEVERAL_PASSES[name], normal(6, 12)
    for settings, times in (({}, 1), (RECOMPUTE, passes)):
        source, reads = counted_source(x, (3, 4))
        with dask.config.set(settings):
            lazy = function(source)
        np.testing.assert_allclose(lazy.compute(), function(x.astype(np.float64)), rtol=1e-4, atol=1e-5)
        assert set(reads.values()) == {times}


@pytest.mark.parametrize("name", SEVERAL_PASSES)
def test_a_chunk_that_differs_in_any_one_pass_raises(name):
    (function, passes), x, reads = SEVERAL_PASSES[name], normal(6, 4), collections.Counter()

    def read(odd_one, block_id=None):
        reads[odd_one, block_id] += 1
        return -x if reads[odd_one, block_id] == odd_one + 1 and block_id == (0, 1) else x

    for odd_one in range(passes):
        with dask.config.set(RECOMPUTE):
            lazy = function(da.map_blocks(read, odd_one, chunks=((6,), (4, 4, 4)), meta=x))
        with pytest.raises(polyops.StateError, match="computed a second time"):
            lazy.compute()


def test_a_held_chunk_that_is_lost_and_comes_back_changed_raises():
    y = ops.softmax(x := noisy_source((6, 12), (6, 4)))
    graph = dict(y.dask)
    first_pass = [key for key in graph if key[0].startswith("combine")]
    survivors = dict(zip(first_pass, dask.get(graph, first_pass), strict=True))
    graph |= {key: dask._task_spec.DataNode(key, value) for key, value in survivors.items()}
    with pytest.raises(polyops.StateError, match="computed a second time"):
        dask.get(graph, y.__dask_keys__())
    assert x.name in y.dask.layers


def test_a_row_that_cannot_fit_is_read_again_by_default():
    x = da.zeros(1 << 50, dtype=FLOAT32, chunks=1 << 48)
    assert len(ops.softmax(x).dask) > len(ops.softmax(da.zeros(16, dtype=FLOAT32, chunks=4)).dask)
