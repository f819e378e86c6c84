"""What a fused function computes: dtypes, axes, rounds, gradients and special values."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from registry_support import isolated_registry  # noqa: F401
from schedule_probe import problem_of_call

import polyops
from polyops import fuse, ops
from polyops.backends.cpu.schedule import hoisting
from polyops.codegen import disk_cache
from polyops.testing import check_op

RNG = np.random.default_rng(0)
X, DY = RNG.standard_normal((2, 6, 40)).astype(np.float32)
W = RNG.standard_normal(40).astype(np.float32)


def capped_softmax(scores, bias, cap=30.0):
    z = cap * np.tanh(scores / cap) + bias
    e = np.exp(z - z.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def check(backend, function, *arguments, exact=False):
    """Against NumPy: its dtypes, and its values in float64."""
    found = backend(fuse(function), *arguments)
    wide = [one.astype(float) if getattr(one, "dtype", None) == np.float32 else one for one in arguments]
    with np.errstate(all="ignore"):
        groups = found, function(*arguments), function(*(arguments if exact else wide))
    for ours, plain, value in zip(*(one if isinstance(one, tuple) else [one] for one in groups), strict=True):
        assert (ours.dtype, ours.shape) == (plain.dtype, plain.shape)
        if exact:
            assert_array_equal(ours, value)
        else:
            assert_allclose(ours, value, rtol=1e-5, atol=2e-6)


def rounds_of(op, *arguments, **keywords):
    return len(problem_of_call(op, *arguments, **keywords).rounds())


def test_rounds_are_as_few_as_dependencies_allow():
    softmax = fuse(capped_softmax)
    assert rounds_of(softmax.name, X, W) == rounds_of(f"{softmax.name}_grad", X, W, dy=DY) == 1
    assert rounds_of(fuse(lambda x, v: (ops.softmax(x) * v).sum(-1)).name, X, DY) == 1
    assert rounds_of(f"{fuse(lambda x: x.max(-1)).name}_grad", X, dy=1.0) == 1
    assert rounds_of("rms_norm_grad", X, DY, W) == 1
    assert rounds_of("layer_norm", X, W, W) == rounds_of("layer_norm_grad", X, DY, W, W) == 2


def test_a_float64_row_value_leaves_the_loops_in_float32(numba_backend):
    def log_density(x):
        return -0.5 * ((x * x).sum(-1) + x.shape[-1] * np.log(2 * np.pi))

    assert problem_of_call(fuse(log_density).name, X).compute == np.float32
    check(numba_backend, log_density, X)


def test_floats_and_sizes_change_without_a_compile(numba_backend):
    def scaled(x, factor=2.0):
        return x * (factor / 2) * x.shape[-1] ** -0.5 + x.shape[0]

    fused = fuse(scaled)
    numba_backend(fused, np.ones((50, 400), np.float32))
    compiled = disk_cache.compiled_count
    for rows, length, factor in ((51, 400, 1.0), (52, 404, 0.0), (53, 408, 400.0), (50, 400, 1e300)):
        x = np.ones((rows, length), np.float32)
        with np.errstate(over="ignore"):
            assert_allclose(numba_backend(fused, x, factor), scaled(x, factor), rtol=1e-6)
    assert disk_cache.compiled_count == compiled


def test_fixed_arguments_may_decide_a_branch():
    fused = fuse(lambda x, mode="a", factors=(1,): (x * factors[0],) if mode == "a" else x - 1)
    x = np.arange(3)
    assert_array_equal(fused(x, mode="b"), x - 1)
    assert [fused(x, factors=factors)[0].dtype for factors in ((1,), (1.0,))] == [np.int64, np.float64]


def test_integers_and_booleans_stay_exact(numba_backend):
    def summary(big, small):
        return big.sum(-1), big.max(-1), big.min(-1), small.sum(-1), (small > 3).sum(-1)

    big, small = RNG.integers(-(2**62), 2**62, (5, 70)), RNG.integers(0, 256, (5, 70)).astype(np.uint8)
    big[0] = 2**60 + np.arange(70)
    check(numba_backend, summary, big, small, exact=True)
    check(numba_backend, lambda a, b: (a + 1, b * b, (b != -100) & (a > 0), b / 4), big, small, exact=True)


def test_truncation_sees_an_exact_quotient(numba_backend):
    x = np.arange(1, 2001, dtype=np.float32).reshape(-1, 2)
    check(numba_backend, lambda x: (x / x.max(-1, keepdims=True) * 127).astype(np.int8), x, exact=True)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_only_astype_rounds_to_16_bits(half, numba_backend):
    fused, x = fuse(lambda x: ((x + 4096) - 4096, (x + 4096).astype(x.dtype) - 4096)), np.full(3, 0.5, half)
    kept, rounded = numba_backend(fused, x)
    assert (kept.dtype, kept.tolist(), rounded.tolist()) == (half, [0.5] * 3, [0] * 3)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda q, x: (q * x).sum(-1) / np.sqrt((q * q).sum(-1) * (x * x).sum(-1)), [(40,), (6, 40)]),
        (lambda a, b: np.square(a[:, None] - b[None]).sum(-1), [(5, 20), (7, 20)]),
        (lambda a, b: a.sum(0) * b.sum(1), [(8, 8), (8, 8)]),
        (lambda x, s: (x - x.mean(-1)[..., None]) * np.expand_dims(s, 1), [(8, 8), (8,)]),
        (lambda x, s: ((x - x.mean(0)) / x.std(0, ddof=1) * s,), [(30, 5), (5,)]),
        (lambda x, c: x[:, : x.shape[1] // 2] * c + x[:, x.shape[1] // 2 :], [(6, 42), (21,)]),
        (lambda x, s: (x * s, s * 2), [(6, 40), (6, 1)]),
        (lambda x, y: x[..., :1] * y + x[..., 1:], [(6, 2), (6, 1)]),
    ],
)
def test_axes_line_up_as_in_numpy(function, shapes, numba_backend):
    check(numba_backend, function, *(RNG.standard_normal(shape).astype(np.float32) for shape in shapes))


@pytest.mark.parametrize("length", [40, pytest.param(300_000, marks=pytest.mark.slow)])
def test_special_rows_of_an_online_sum(length, numba_backend):
    def parts(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e, e.sum(-1), ops.logsumexp(x, -1)

    x = RNG.standard_normal((4, length)).astype(np.float32)
    x[0], x[1, : length - 3], x[2, 5] = -np.inf, -np.inf, np.nan
    e, total, logsumexp = numba_backend(fuse(parts), x)
    with np.errstate(all="ignore"):
        expected = np.exp(np.float64(x) - x.max(-1, keepdims=True))
        assert_allclose(logsumexp, np.logaddexp.reduce(np.float64(x), -1), rtol=1e-5)
    assert_allclose(e, expected, rtol=1e-5)
    assert_allclose(total, expected.sum(-1), rtol=1e-5)


def test_ties_share_a_maximum_across_halves(numba_backend):
    fused = fuse(lambda x: np.concatenate(np.split(x, 2, -1)[::-1], -1).max(-1))
    found = numba_backend(fused.grad, np.float32([[5, 5, 5, 0]]), dy=np.float32([3]))
    assert_allclose(found, [[1, 1, 1, 0]], rtol=1e-6)


def test_gradients_of_broadcast_and_unread_arrays(numba_backend):
    fused = fuse(lambda x, channel, scalar, unread: x * channel + scalar)
    x, channel = RNG.standard_normal((2, 3, 4, 5)), RNG.standard_normal((3, 1, 1))
    found = numba_backend(fused.grad, x, channel, np.array(2.0), np.ones(7), dy=x)
    expected = x * channel, (x * x).sum((0, 2, 3))[:, None, None], x.sum(), np.zeros(7)
    for gradient, value in zip(found, expected, strict=True):
        assert_allclose(gradient, value, rtol=1e-12, strict=True)


def test_a_gradient_may_overwrite_what_a_later_step_reads(numba_backend):
    fused, x = fuse(lambda x, s: np.tanh(x * s)), numba_backend.place(X.copy())
    expected = numba_backend(fused.grad, X, np.array(0.5, np.float32), dy=DY)
    found = numba_backend(fused.grad, x, np.array(0.5, np.float32), dy=DY, out=x)
    for gradient, value in zip(found, expected, strict=True):
        assert_array_equal(gradient, value)


def centred_density(x, mean, scale, nats=0.9):
    z = (x - mean) / scale
    terms = -0.5 * z * z - np.log(scale) * nats + np.where(np.exp(mean) > 1, x, 0)
    return terms - terms.mean(-1, keepdims=True) * np.sqrt(scale), (terms - terms.max(-1, keepdims=True)).sum(-1)


@pytest.mark.parametrize("length", [24, 1000])
def test_what_depends_only_on_the_column_is_computed_once_with_the_same_bits(length):
    x = RNG.standard_normal((48_000 // length, length)).astype(np.float32)
    mean, scale = x[0], RNG.uniform(0.5, 2, 2 * length).astype(np.float32)[::2]
    fused = fuse(centred_density)
    first, _ = hoisting.steps(problem_of_call(fused.name, x, mean, scale))
    assert (first.shape, len(first.results)) == ((1, length), 3)
    assert hoisting.steps(problem_of_call(fused.name, x[:2], mean, scale)) is None
    expected = centred_density(*(array.astype(float) for array in (x, mean, scale)))
    for many, few, value in zip(fused(x, mean, scale), fused(x[:2], mean, scale), expected, strict=True):
        assert_array_equal(many[:2], few)
        assert_allclose(many, value, rtol=1e-5, atol=1e-5)


def test_empty_arrays(numba_backend):
    dx, dweight = numba_backend(ops.rms_norm_grad, X[:0], DY[:0], W)
    assert (dx.shape, dweight.tolist()) == ((0, 40), [0] * 40)
    assert numba_backend(fuse(lambda x: x.sum(-1) + 1), X[:, :0]).tolist() == [1] * 6


def test_in_place_operators_and_nested_functions():
    inner = fuse(lambda x, factor: x * factor)

    def outer(x):
        y = alias = inner(x, 2.0)
        y += 1
        return alias

    assert_array_equal(fuse(outer)(X), X * 2 + 1)


SETTINGS = {"scale": 2.0}


class Options:
    shift = 1.0


def test_a_captured_value_that_changes_is_traced_again(monkeypatch):
    power, options, calls = 1, Options(), []

    def helper(x):
        return x * SETTINGS["scale"]

    def function(x):
        calls.append(None)
        return helper(x) ** power + options.shift

    fused, x = fuse(function), np.full(2, 3.0)
    first, traces = fused(x)[0], len(calls)
    assert (first, fused(x)[0], len(calls)) == (7, 7, traces)
    monkeypatch.setitem(SETTINGS, "scale", 3.0)
    assert fused(x)[0] == 10
    power = 2
    assert fused(x)[0] == 82
    options.shift = 0.0
    assert fused(x)[0] == 81


def test_it_is_a_row_of_the_registry():
    fused, other = fuse(capped_softmax), fuse(capped_softmax)
    assert fused.name != other.name
    assert polyops.explain(fused, X, W).kernel in polyops.kernels(fused)
    assert check_op(fused, "cpu", "numba", shapes=[((6, 40), -1)])

    @polyops.register_kernel(fused, device="cpu", backend="plain", last_axis_only=True)
    def plain(scores, bias, out, *, cap):
        out[...] = capped_softmax(scores, bias, cap)

    assert_array_equal(fused(X[None], W, cap=2.0, backend="plain"), capped_softmax(X[None], W, 2.0))
    polyops.register_device("absent", available=False)
    with pytest.warns(polyops.FallbackWarning):
        assert_array_equal(fused(X, W, device="absent"), pickle.loads(pickle.dumps(other))(X, W))


def test_a_constant_row_gets_no_gradient_from_its_deviation(numba_backend):
    x = np.array([[2.0, 2.0, 2.0, 2.0], [1.0, 3.0, 1.0, 3.0]])
    gradient = numba_backend(polyops.fuse(lambda x: x.std(axis=-1)).grad, x, dy=np.ones(2))
    np.testing.assert_allclose(gradient, [[0, 0, 0, 0], [-0.25, 0.25, -0.25, 0.25]], rtol=1e-12)
