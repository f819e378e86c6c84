"""`sample`: what it keeps, how often it draws each class, and what a token may depend on."""

import hashlib
import itertools
import platform

import child
import ml_dtypes
import numpy as np
import pytest
from memory_support import peak_extra_bytes
from numpy.testing import assert_array_equal
from sampling_support import KINDS, every_kind, logits_of, mixed_options
from scipy import stats

import polyops
from polyops import ops
from polyops.backends.cpu.schedule import selection
from polyops.core import registry
from polyops.dispatch import cache
from polyops.testing import reference
from polyops.testing.parity import assert_close

INF, NAN = np.inf, np.nan
FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 7},
    {"top_k": 300, "temperature": 4.0},
    {"top_p": 0.83},
    {"top_p": 0.07, "temperature": 3.0},
    {"min_p": 0.02},
    {"top_k": 50, "top_p": 0.91, "min_p": 0.004, "temperature": 1.3},
]
# On both sides of a vector, a chunk, each kernel of a GPU, the longest row of short chunks, and at 4 million.
LENGTHS = [1, 2, 15, 16, 17, 127, 128, 129, 1024, 1025, 16_384, 16_385, 262_144, 262_145]
LENGTHS += [pytest.param(4_000_000, marks=pytest.mark.slow)]


def repeated(backend, logits, count):
    return backend.module.broadcast_to(backend.place(logits), (count, *logits.shape))


def assert_follows(ids, probabilities):
    """No class outside the kept set, every class that is due, and Pearson's test with the rare classes pooled."""
    assert ids.min() >= 0
    counts, expected = np.bincount(ids, minlength=len(probabilities)), probabilities * len(ids)
    assert not counts[probabilities == 0].any()
    assert counts[expected > 20].all()
    order = np.argsort(-expected, kind="stable")[: np.count_nonzero(expected)]
    pools = np.unique((np.cumsum(expected[order]) - expected[order]) // 20, return_inverse=True)[1]
    pools = np.minimum(pools, max(pools[-1] - (expected[order][pools == pools[-1]].sum() < 10), 0))
    if pools[-1]:
        assert stats.chisquare(np.bincount(pools, counts[order]), np.bincount(pools, expected[order])).pvalue > 1e-5


def check_draws(backend, logits, count, **options):
    ids = backend(ops.sample, repeated(backend, logits, count), **options, seed=len(logits))
    assert_follows(ids, reference.sampling_probabilities(logits.astype(np.float64), **options))
    return ids


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wide"])
def test_draws_follow_the_reference(kind, options, numba_backend):
    check_draws(numba_backend, logits_of(kind, 1101, np.random.default_rng(1)), 6000, **options)


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("kind", ["normal", "rounded"])
def test_draws_from_a_vocabulary(kind, options, numba_backend):
    check_draws(numba_backend, logits_of(kind, 50_257, np.random.default_rng(2)), 1500, **options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32], ids=lambda one: one.__name__)
def test_draws_from_other_dtypes(dtype, numba_backend):
    logits = logits_of("normal", 20_000, np.random.default_rng(3)).astype(dtype)
    check_draws(numba_backend, logits, 2000, top_k=100, top_p=0.95, temperature=2.0)


@pytest.mark.parametrize("k", [2, 40, 256, 257, 600])
@pytest.mark.parametrize("kind", ["normal", "rounded", "equal", "clustered", "rising"])
def test_top_k_keeps_exactly_k_and_ties_go_to_the_lower_index(kind, k, numba_backend):
    logits = logits_of(kind, 6000, np.random.default_rng(4))
    ids = check_draws(numba_backend, logits, 21 * k, top_k=k, temperature=1e4)
    assert_array_equal(np.unique(ids), np.sort(np.argsort(-logits, kind="stable")[:k]))


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"top_p": p / 10}, max(p, 1)) for p in range(11)] + [({"top_p": 0.31}, 4), ({"top_k": 4, "top_p": 0.5}, 2)],
    ids=str,
)
def test_top_p_keeps_a_class_if_less_than_that_precedes_it(options, kept, numba_backend):
    assert set(check_draws(numba_backend, np.zeros(10, np.float32), 500, **options)) == set(range(kept))


@pytest.mark.parametrize("gap", [0.01, 0.35, 1.0, 2.43, 4.0])
def test_weights_are_accurate_to_a_millionth(gap, numba_backend):
    logits, ratio = np.float32([0, -gap]), np.exp(-np.float64(np.float32(gap)))
    for factor in (1 - 1e-6, 1 + 1e-6):
        assert check_draws(numba_backend, logits, 2000, min_p=ratio * factor).max() == (factor < 1)
        assert check_draws(numba_backend, logits, 2000, top_p=factor / (1 + ratio)).max() == (factor > 1)


def test_min_p_keeps_its_own_bound(numba_backend):
    assert set(check_draws(numba_backend, np.float32([1, 3, 2.99, 3]), 200, min_p=1.0)) == {1, 3}


@pytest.mark.parametrize("classes", LENGTHS)
def test_every_length_draws_from_the_kept_set(classes, numba_backend):
    logits, rng = every_kind(classes), np.random.default_rng(classes)
    for _ in range(4 if classes < 100_000 else 1):
        options = mixed_options(len(logits), rng)
        expected = reference.sample(logits.astype(np.float64), **options)
        for step in range(10):
            ids = numba_backend(ops.sample, logits, **options | {"offset": options["offset"] + step})
            assert_close(ids, expected, options)


@pytest.mark.parametrize("top_p", [1.0, 0.75])
def test_four_million_small_weights_keep_their_mass(top_p, numba_backend):
    logits = np.full(4_000_000, -np.log(4e6), np.float32)
    logits[1_234_567] = 0
    ids = numba_backend(ops.sample, repeated(numba_backend, logits, 200), top_p=top_p, seed=0)
    tail, reach = ids[ids != 1_234_567], (2 * top_p - 1) * 4e6
    assert stats.binomtest(len(tail), len(ids), 1 - 0.5 / top_p).pvalue > 1e-4
    assert tail.max() <= reach + 10
    assert stats.kstest(tail / reach, "uniform").pvalue > 1e-4


SPECIAL_ROWS = [
    ([0, NAN, 9, 1], -1),
    ([NAN, INF, 0, 0], -1),
    ([-INF] * 4, -1),
    ([0, INF, 99, INF], 1),
    ([-INF, -INF, -3e38, -INF], 2),
    ([3e38, -3e38, 0, 0], 0),
]


@pytest.mark.parametrize("options", [*FILTERS, {"temperature": 0.0}, {"top_p": 0.0}, {"temperature": 1e30}], ids=str)
@pytest.mark.parametrize("spacing", [1, 5000])
def test_rows_with_nan_and_infinities(options, spacing, numba_backend):
    logits = np.full((len(SPECIAL_ROWS), 4 * spacing), -INF, np.float32)
    logits[:, ::spacing] = [row for row, _ in SPECIAL_ROWS]
    ids = numba_backend(ops.sample, logits, **options, seed=5)
    assert ids.tolist() == [max(token * spacing, -1) for _, token in SPECIAL_ROWS]


def test_temperature_zero_is_argmax(numba_backend):
    logits = every_kind(20_000)
    logits[0] = np.where(np.arange(20_000) < 9000, -0.0, 0.0)
    assert_array_equal(numba_backend(ops.sample, logits, temperature=0), logits.argmax(-1))


@pytest.mark.parametrize("options", [{}, FILTERS[-1]], ids=str)
def test_a_mask_is_minus_infinity_whatever_lies_under_it(options, numba_backend):
    logits, rng = every_kind(20_000), np.random.default_rng(0)
    where = rng.random(logits.shape) < 0.3
    where[0], where[1] = False, np.arange(20_000) == 19_999
    ids = numba_backend(ops.sample, np.where(where, logits, NAN), where=where, **options, seed=1)
    assert ids[:2].tolist() == [-1, 19_999]
    assert_array_equal(ids, numba_backend(ops.sample, np.where(where, logits, -INF), **options, seed=1))


def test_shapes(numba_backend):
    assert numba_backend(ops.sample, np.float32([0, 50])).shape == ()
    assert numba_backend(ops.sample, np.zeros((0, 5), np.float32)).shape == (0,)
    assert numba_backend(ops.sample, np.zeros((2, 0), np.float32)).tolist() == [-1, -1]


@pytest.mark.parametrize("classes", [300, 20_000, 300_000])
def test_a_row_with_its_own_seed_has_the_same_token_in_any_batch(classes, numba_backend):
    rng = np.random.default_rng(0)
    logits, options = every_kind(classes), mixed_options(len(KINDS), rng)
    together = numba_backend(ops.sample, logits, **options)
    for row, token in enumerate(together):
        assert numba_backend(ops.sample, logits[row], **{k: v[row].item() for k, v in options.items()}) == token
    for count in (2, 40, 300):
        rows = rng.integers(len(KINDS), size=count if classes < 100_000 else min(count, 40))
        found = numba_backend(ops.sample, logits[rows], **{name: values[rows] for name, values in options.items()})
        assert_array_equal(found, together[rows])


@pytest.fixture
def planned_anew():
    """For a test that changes the threads or the tuning."""
    registry.forget_plans()
    yield
    polyops.set_num_threads(None)
    registry.forget_plans()


@pytest.mark.usefixtures("planned_anew")
@pytest.mark.parametrize("top_p", [0.9, 0.05])
def test_layout_dtype_and_threads_change_no_token(top_p):
    logits = every_kind(300_001)[:3].astype(np.float16)
    options = {"top_p": top_p, "seed": 2**64 - 1, "offset": 2**63}
    expected = ops.sample(np.asfortranarray(logits), **options)
    for count in (1, 2, 7):
        polyops.set_num_threads(count)
        assert_array_equal(ops.sample(logits.astype(np.float32), **options), expected)


MANY_SWEEPS = {"top_k": 70_000, "top_p": 0.02, "seed": 9}


@pytest.mark.usefixtures("planned_anew")
@pytest.mark.parametrize("sweeps", [3, 10])
def test_threads_that_share_many_sweeps_or_fall_behind_change_no_token(sweeps, monkeypatch):
    """This is how a GPU's blocks share a row. With more threads than cores, some waits are in vain."""
    monkeypatch.setattr(selection, "_SHARED_SWEEPS", sweeps)
    for logits in every_kind(300_001):
        tokens = set()
        for count in (1, 2, 2, 5):
            polyops.set_num_threads(count)
            tokens.add(ops.sample(logits, **MANY_SWEEPS))
        assert len(tokens) == 1


@pytest.mark.gpu
@pytest.mark.usefixtures("planned_anew")
def test_more_blocks_on_a_row_than_can_run_at_once_change_no_token(monkeypatch):
    from polyops.backends.cuda.runtime import launch

    logits, arch = every_kind(4_000_000)[:4], launch.arch_of(0)
    monkeypatch.setattr(launch, "arch_of", lambda ordinal: arch._replace(multiprocessors=10_000))
    assert_array_equal(ops.sample(logits, **MANY_SWEEPS, device="cuda"), ops.sample(logits, **MANY_SWEEPS))
    assert_array_equal(ops.top_k(logits, 2000, device="cuda")[1], ops.top_k(logits, 2000)[1])


def test_seed_offset_and_row_are_independent_inputs(numba_backend):
    logits = repeated(numba_backend, np.zeros(1000, np.float32), 50)
    counters = [(seed, offset) for seed in (0, 1, 2**32) for offset in (0, 1, 2, 2**32)]
    ids = np.stack([numba_backend(ops.sample, logits, seed=seed, offset=offset) for seed, offset in counters])
    assert len({(a, b) for row in ids for a, b in itertools.pairwise(row)}) > 0.99 * ids[:, 1:].size
    assert_array_equal(numba_backend(ops.sample, logits, seed=np.array(1), offset=np.array(2)), ids[6])
    assert set(numba_backend(ops.sample, logits, seed=[2**32] * 50)) == {ids[8, 0]}
    assert (numba_backend(ops.sample, logits) != numba_backend(ops.sample, logits)).any()


def test_a_new_seed_or_offset_needs_no_new_plan(monkeypatch):
    logits = np.zeros((2, 99), np.float32)
    for _ in range(9):  # a new shape's plan is kept after a few calls
        ops.sample(logits, seed=0)
    monkeypatch.setattr(cache, "_new_plan", None)
    assert len({tuple(ops.sample(logits, seed=number, offset=number)) for number in range(20)}) > 10


def mixed_calls(classes, calls, rows, dtype):
    rng, kinds = np.random.default_rng(classes), every_kind(classes).astype(dtype)
    logits = kinds[np.arange(rows) % len(kinds)]
    return logits, [mixed_options(rows, rng) for _ in range(calls)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("classes", "calls", "rows", "dtype"),
    [
        (37, 5, 5000, np.float32),
        (1000, 5, 5000, ml_dtypes.bfloat16),
        (9001, 10, 2000, np.float32),
        (9001, 20, 100, np.float64),
        (50_257, 20, 900, ml_dtypes.bfloat16),
        *((151_936, calls, rows, np.float32) for calls, rows in ((300, 9), (100, 27), (40, 100), (15, 200))),
        (1_000_003, 20, 9, np.float32),
    ],
)
def test_the_gpu_draws_the_same_tokens_as_the_cpu(classes, calls, rows, dtype):
    import cupy

    logits, all_options = mixed_calls(classes, calls, rows, dtype)
    on_gpu = cupy.asarray(logits)
    for options in all_options:
        assert_array_equal(ops.sample(on_gpu, **options).get(), ops.sample(logits, **options))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86's optional instructions")
def test_a_processor_without_fma_draws_the_same_tokens(tmp_path):
    logits, (options,) = mixed_calls(2000, 1, 3000, np.float32)
    np.savez(path := tmp_path / "call.npz", logits=logits, **options)
    code = f"import hashlib; print(hashlib.sha256(ops.sample(**np.load({str(path)!r}))).hexdigest())"
    assert child.run(code, NUMBA_CPU_NAME="generic") == hashlib.sha256(ops.sample(logits, **options)).hexdigest()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logprob_is_taken_after_the_temperature_and_before_the_filters(dtype, numba_backend):
    logits, temperature = every_kind(5000)[:-1].astype(dtype), np.linspace(0.6, 2, len(KINDS) - 1).astype(dtype)
    where = np.arange(5000) != 7
    keywords = {"temperature": temperature, "where": where, "top_k": 3, "seed": 0}
    ids, logprob = numba_backend(ops.sample, logits, **keywords, return_logprob=True)
    assert_array_equal(ids, numba_backend(ops.sample, logits, **keywords))
    whole = reference.log_softmax(logits.astype(np.float64), scale=1 / np.float64(temperature)[:, None], where=where)
    assert_close(logprob, reference.Expected(*(part[np.arange(len(ids)), ids] for part in whole)))


def test_logprob_of_a_certain_token_is_0_and_of_none_is_nan(numba_backend):
    logits = np.float32([[1, 2, 2], [INF, 0, INF], [NAN, 0, 0], [-INF] * 3])
    ids, logprob = numba_backend(ops.sample, logits, temperature=np.float32([0, 1, 0, 1]), return_logprob=True)
    assert ids.tolist() == [1, 0, -1, -1]
    assert_array_equal(logprob, [0, 0, NAN, NAN])


def test_no_memory_of_the_logits_size(numba_backend):
    logits = numba_backend.place(np.zeros((4, 1_000_000), np.float32))
    for call in (lambda: ops.sample(logits, top_k=9000, top_p=0.9, return_logprob=True), lambda: ops.top_k(logits, 50)):
        assert peak_extra_bytes(call, numba_backend) < logits.nbytes / 100


BAD_VALUES = {"temperature": [-1, NAN, INF, 1e-37], "top_k": [-1], "top_p": [-0.1, 1.5, NAN], "min_p": [-0.1, 2, NAN]}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD_VALUES for value in BAD_VALUES[name]])
def test_a_bad_option_on_the_host_raises(name, value):
    for given in (value, [0, value], np.array(value)):
        with pytest.raises(polyops.ArgumentError, match=f"^sample: {name}"):
            ops.sample(np.zeros((2, 3), np.float32), **{name: given})


@pytest.mark.gpu
@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_option_on_a_gpu_gives_minus_one(name):
    import cupy

    values = cupy.asarray([1, *BAD_VALUES[name]])
    logits = cupy.tile(cupy.asarray([0, 99], cupy.float32), (len(values), 1))
    assert ops.sample(logits, **{name: values}).tolist() == [1] + [-1] * len(BAD_VALUES[name])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"top_k": 2.5}, "top_k must be an int"),
        ({"top_k": [1.0, 2.0]}, "top_k has dtype float64"),
        ({"top_p": [0.5] * 3}, r"top_p has shape \(3,\)"),
        ({"temperature": "hot"}, "temperature must be a real number"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"seed": [1, 2**64]}, "seed must be at least 0"),
        ({"seed": 1.0}, "seed must be an int"),
        ({"offset": np.zeros(2)}, "offset has dtype float64"),
        ({"where": np.ones(3)}, "must be boolean"),
        ({"return_logprob": "yes"}, "return_logprob must be True or False"),
    ],
    ids=str,
)
def test_errors_name_their_cause(keywords, message):
    with pytest.raises(polyops.PolyopsError, match=f"^sample: .*{message}"):
        ops.sample(np.zeros((2, 3)), **keywords)
