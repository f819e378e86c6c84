"""Soft-capping, z-loss, probabilities as labels, a temperature for each row, and the divergences."""

import numpy as np
import pytest

import polyops
from polyops import ops
from polyops.testing.cases import Case
from polyops.testing.parity import check_results

CLASSES = 70  # most tests use one length, so that they share kernels
BETAS = [0.0, 0.3, 1.0]
INF, NAN = np.inf, np.nan


def logits_of(seed, shape=(6, CLASSES), deviation=3.0, dtype=np.float32):
    return (deviation * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def checked(backend, op, *arrays, **keywords):
    results = backend(getattr(ops, op), *arrays, **keywords)
    check_results(Case(op, list(arrays), keywords), results)
    return results


def confident(margins):
    """Rows in which class 3 leads all others by those margins."""
    x = np.zeros((len(margins), CLASSES), np.float32)
    x[:, 3] = margins
    return x


def test_the_gradient_at_a_confident_label_keeps_its_digits(numba_backend):
    x, labels = np.float32([[15, 0]]), np.array([0])
    _, gradient = checked(numba_backend, "cross_entropy_and_grad", x, labels)
    assert gradient[0, 0] == pytest.approx(-3.0590222e-7, rel=1e-5)
    x, labels = confident([0, 5, 15, 25, 40, -15]), np.full(6, 3)
    checked(numba_backend, "cross_entropy_and_grad", x, labels)
    checked(numba_backend, "token_logprobs_grad", x, labels, np.ones(6, np.float32))
    checked(numba_backend, "token_logprobs_grad", x, labels, np.ones(6, np.float32), np.full(6, 0.1, np.float32))


@pytest.mark.parametrize(("softcap", "deviation"), [(30.0, 1e-3), (30.0, 10), (30.0, 60), (0.5, 3), (1e6, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cap_is_accurate_near_zero_and_where_it_saturates(numba_backend, softcap, deviation, dtype):
    x, labels = logits_of(0, deviation=deviation, dtype=dtype), np.array([0, 5, -100, 69, 7, 1])
    checked(numba_backend, "cross_entropy_and_grad", x, labels, softcap=softcap, z_loss=1e-2)


@pytest.mark.parametrize("shape", [(1, 70_001), pytest.param((40, 128_256), marks=pytest.mark.slow)])
def test_a_capped_gradient_may_overwrite_long_rows(numba_backend, shape):
    """Several threads or blocks share a row, and each needs the cap's slope at a label that another overwrites."""
    x, labels = logits_of(0, shape, deviation=8), np.arange(shape[0]) * 3001 + 60
    x[::2, 60] = 45
    expected = checked(numba_backend, "cross_entropy_grad", x, labels, 1.0, softcap=20.0)
    own = numba_backend.place(x.copy())
    np.testing.assert_array_equal(
        numba_backend(ops.cross_entropy_grad, own, labels, 1.0, softcap=20.0, out=own), expected
    )


def test_a_cap_makes_infinite_logits_finite(numba_backend):
    x = logits_of(0)
    x[0, 2], x[1, :40], x[2], x[3, 9], x[4, 9] = INF, -INF, -INF, NAN, NAN
    labels, options = np.array([2, 5, 0, 1, -100, 1]), {"softcap": 5.0, "z_loss": 1e-2, "reduction": "none"}
    loss, _ = checked(numba_backend, "cross_entropy_and_grad", x, labels, **options)
    assert np.isnan(loss).tolist() == [False, False, False, True, False, False]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_probabilities_as_labels(numba_backend, reduction):
    x, target = logits_of(0), ops.softmax(logits_of(1))
    x[0, :9], target[0, :9], target[1] = -INF, 0, 0
    loss, _ = checked(numba_backend, "cross_entropy_and_grad", x, target, reduction=reduction, dy=3.0)
    assert np.isfinite(loss).all()


def test_probabilities_with_logits_that_are_not_finite(numba_backend):
    x, target = logits_of(0), ops.softmax(logits_of(1))
    x[0, 1], x[1, 1], x[2, 1], x[3] = -INF, INF, NAN, -INF
    loss, _ = checked(numba_backend, "cross_entropy_and_grad", x, target, reduction="none")
    np.testing.assert_equal(loss[:4], [INF, NAN, NAN, NAN])


def test_targets_that_are_spread_over_a_long_row(numba_backend):
    x = logits_of(0, (6, 20_001)) + np.linspace(0, 9, 20_001, dtype=np.float32)
    checked(numba_backend, "cross_entropy_and_grad", x, np.arange(6), label_smoothing=0.1, reduction="none")
    x[0, :10_000] = x[1, 10_000:] = -INF
    target = np.where(x == -INF, 0, ops.softmax(logits_of(1, x.shape)))
    checked(numba_backend, "cross_entropy_and_grad", x, target, reduction="none")


def test_a_temperature_for_each_row(numba_backend):
    x, ids, temperature = logits_of(0), np.array([0, 5, -100, 69, 7, 1]), np.linspace(0.5, 2, 6)
    checked(numba_backend, "token_logprobs", x, ids, temperature=temperature, softcap=9.0, return_entropy=True)
    checked(numba_backend, "token_logprobs_grad", x, ids, np.ones(6), np.ones(6), temperature=temperature, softcap=9.0)


@pytest.mark.parametrize("bad", [0.0, -1.0, INF, NAN, 1e-40])
def test_a_bad_temperature_raises_on_the_host_and_gives_nan_on_a_gpu(numba_backend, bad):
    x, ids, temperature = logits_of(0), np.zeros(6, int), np.ones(6)
    keywords = {"temperature": temperature, "softcap": 9.0, "return_entropy": True}
    numba_backend(ops.token_logprobs, x, ids, **keywords)  # a repeated call must check too
    temperature[2] = bad
    if numba_backend.device == "cpu":
        with pytest.raises(polyops.ArgumentError, match="token_logprobs: temperature"):
            numba_backend(ops.token_logprobs, x, ids, **keywords)
    else:
        for result in numba_backend(ops.token_logprobs, x, ids, **keywords):
            assert np.isnan(result).tolist() == [row == 2 for row in range(6)]


@pytest.mark.parametrize("beta", BETAS)
class TestDivergence:
    def run(self, backend, x, target, beta, row_mask=(True,) * 6, reduction="none"):
        keywords = {"beta": beta, "row_mask": np.array(row_mask), "reduction": reduction}
        return checked(backend, "kl_divergence_and_grad", x, target, **keywords)

    def test_rows_that_are_almost_certain_keep_their_digits(self, numba_backend, beta):
        self.run(numba_backend, confident([15, 25, 40, 20, -20, 0]), confident([18, 20, 30, 20, 20, 20]), beta)

    def test_a_class_of_probability_zero_adds_zero(self, numba_backend, beta):
        x, target = logits_of(0), logits_of(1)
        x[0, :40] = target[0, :40] = -INF
        x[1, :40] = target[1, :40] = np.finfo(np.float32).min
        x[2, 5] = target[3, 5] = -INF
        loss, _ = self.run(numba_backend, x, target, beta)
        assert np.isinf(loss).tolist() == [False, False, beta == 0, beta == 1, False, False]

    def test_a_row_with_no_softmax_is_nan(self, numba_backend, beta):
        x, target = logits_of(0), logits_of(1)
        x[0, 1], x[1, 1], x[2], target[3, 1], target[4, 1], target[5] = NAN, INF, -INF, NAN, INF, -INF
        assert all(np.isnan(result).all() for result in self.run(numba_backend, x, target, beta))

    def test_masked_rows_may_hold_anything(self, numba_backend, beta):
        x, target = logits_of(0), logits_of(1)
        x[1], target[4] = NAN, -INF
        loss, gradient = self.run(numba_backend, x, target, beta, [True, False, True, True, False, True], "mean")
        assert np.isfinite(loss) and not gradient[[1, 4]].any()
        loss, gradient = self.run(numba_backend, x, target, beta, [False] * 6, "mean")
        assert loss == 0 and not gradient.any()

    @pytest.mark.parametrize("length", [20_001, pytest.param(1_100_001, marks=pytest.mark.slow)])
    def test_parts_of_a_long_row_may_be_impossible(self, numba_backend, beta, length):
        x, target = logits_of(0, (6, length)), logits_of(1, (6, length))
        half = length // 2
        x[0, :half] = target[0, :half] = x[1, half:] = target[1, half:] = -INF
        x[2, :half], target[2, :half] = -INF, -1e9
        x[3, half:], target[3, half:] = -1e9, -INF
        x[4], target[4] = x[4] + np.linspace(0, 20, length), target[4] - np.linspace(0, 20, length)
        self.run(numba_backend, x, target, beta)

    @pytest.mark.slow
    @pytest.mark.parametrize("length", [3, 64, 513, 8192, 65_536, 65_537, 128_256, 1_100_001])
    @pytest.mark.parametrize("caps", [{}, {"softcap": 30.0}, {"softcap": 5.0, "target_softcap": 30.0}], ids=len)
    def test_every_schedule_with_caps(self, numba_backend, beta, length, caps):
        x, target = (logits_of(seed, (3, length), deviation=8) for seed in (0, 1))
        checked(numba_backend, "kl_divergence_and_grad", x, target, beta=beta, temperature=1.5, **caps)


@pytest.mark.parametrize("op", ["kl_divergence_and_grad", "cross_entropy_and_grad"])
def test_a_mean_over_no_rows_is_zero(numba_backend, op):
    empty = np.zeros((0, CLASSES), np.float32)
    loss, gradient = numba_backend(getattr(ops, op), empty, empty)
    assert loss == 0 and gradient.shape == empty.shape


def test_a_mean_follows_the_number_of_rows(numba_backend):
    for rows in (6, 7, 1, 9):
        checked(numba_backend, "kl_divergence_and_grad", logits_of(0, (rows, CLASSES)), logits_of(1, (rows, CLASSES)))


X, LABELS = np.zeros((2, 3)), np.zeros(2, int)


@pytest.mark.parametrize(
    ("op", "second", "keywords", "message"),
    [
        ("cross_entropy", LABELS, {"softcap": 0.0}, "softcap must be finite and positive"),
        ("cross_entropy", LABELS, {"softcap": "30"}, "softcap must be a real number"),
        ("cross_entropy", LABELS, {"z_loss": -1.0}, "z_loss must be finite and not negative"),
        ("cross_entropy", LABELS, {"z_loss": NAN}, "z_loss must be finite and not negative"),
        ("cross_entropy", X[:, 0], {}, "holds probabilities and must have the logits' shape"),
        ("cross_entropy", X, {"ignore_index": 1}, "ignore_index=1 has no meaning"),
        ("cross_entropy", X, {"weight": np.ones(2)}, "weight has shape"),
        ("token_logprobs", LABELS, {"temperature": [1.0]}, r"temperature has shape \(1,\)"),
        ("token_logprobs", LABELS, {"softcap": 1e200, "temperature": 1e-200}, "beyond the range"),
        ("kl_divergence", X[:1], {}, "target_logits has shape"),
        ("kl_divergence", X, {"beta": 1.5}, "beta must be between 0 and 1"),
        ("kl_divergence", X, {"temperature": 0.0}, "temperature must be finite and positive"),
        ("kl_divergence", X, {"target_softcap": INF}, "target_softcap must be finite and positive"),
        ("kl_divergence", X, {"row_mask": LABELS}, "row_mask has dtype int64"),
        ("kl_divergence", X, {"row_mask": X > 0}, "row_mask has shape"),
        ("kl_divergence", X, {"reduction": "batchmean"}, "reduction must be one of"),
    ],
)
def test_bad_arguments(op, second, keywords, message):
    with pytest.raises(polyops.PolyopsError, match=f"{op}: .*{message}"):
        getattr(ops, op)(X, second, **keywords)
