"""polyops.scipy against scipy.special, and the weighted logsumexp behind it."""

import decimal
import inspect
import itertools
import math

import child
import ml_dtypes
import numpy as np
import pytest
from scipy import special

import polyops
from polyops import ops
from polyops import scipy as drop_in
from polyops.testing.parity import assert_close
from polyops.testing.reference import Expected

INF, NAN = math.inf, math.nan
NAMES = ("softmax", "log_softmax", "logsumexp")
TOLERANCES = {2: 4e-3, 4: 1e-5, 8: 1e-12}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy's, on inf and NaN


def normal(shape, dtype="float64", seed=0):
    return (3 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def assert_like_scipy(name, *arguments, **keywords):
    found, expected = (getattr(module, name)(*arguments, **keywords) for module in (drop_in, special))
    assert type(found) is type(expected)
    for ours, theirs in zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]:
        assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
        tolerance = TOLERANCES[ours.dtype.itemsize]
        # SciPy's logs near 0 are right only in absolute terms.
        floor = tolerance if name != "softmax" or ours.dtype == np.float16 else 0
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=floor)


@pytest.mark.parametrize("name", NAMES)
def test_signature_and_defaults_are_scipys(name):
    def parameters(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert parameters(drop_in) == parameters(special)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()], ids=str)
def test_axes(name, axis):
    assert_like_scipy(name, normal((3, 4, 40)), axis)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "x",
    [
        *(2.5, 3, np.float64(1), np.array(-4.0), [7.0], [[1, 2], [3, 4]], (1.0, 2), range(5)),
        *([1000.0, 1.0], [-1e300, -1e300], [-INF, 0.0], [-INF, -INF], [NAN, 1.0], [INF, INF], [INF, NAN]),
        *(normal(5, "float32"), normal(5, "float16"), normal(5, ">f8"), np.broadcast_to(normal(1), 5)),
    ],
    ids=lambda x: " ".join(repr(x).split())[:40],
)
def test_kinds_of_input(name, x):
    assert_like_scipy(name, x)


@pytest.mark.parametrize("b", [None, 2.0])
@pytest.mark.parametrize(
    ("shape", "axis"), [((), None), ((), 0), ((0,), None), ((0, 3), 0), ((0, 3), 1), ((2, 3), 1), ((2, 3), None)]
)
@pytest.mark.parametrize("keepdims", [False, True])
def test_logsumexp_shapes(shape, axis, keepdims, b):
    assert_like_scipy("logsumexp", normal(shape), axis, b, keepdims)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "axis"),
    [((4, 5), (5,), 1), ((4, 5), (4, 1), 1), ((5,), (4, 5), 0), ((4, 1), (5,), None), ((), (5,), -1)],
)
def test_a_and_b_broadcast_against_each_other(a_shape, b_shape, axis):
    assert_like_scipy("logsumexp", normal(a_shape), axis, normal(b_shape, seed=1), return_sign=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.float32([1, 2]), np.float32([3, 4])),
        (np.float32([1, 2]), [1e-60, 3e-60]),
        (np.float32([1, 2]), 2.0),
        (np.float32([1, 2]), np.float64(2)),
        (np.float32([1, 2]), np.int64([3, 4])),
        (np.float32([1, 2]), np.array([True, False])),
        (np.int8([1, 2]), np.float16([3, 4])),
        (np.int8([1, 2]), None),
        (np.array([True, False]), None),
        (1.5, np.float32([3, 4])),
        ([1, 2], [3, 4]),
        (1, 2),
    ],
    ids=repr,
)
def test_result_has_the_common_dtype(a, b):
    assert_like_scipy("logsumexp", a, b=b)


@pytest.mark.parametrize("return_sign", [False, True])
def test_every_pair_of_special_terms(return_sign):
    terms = list(itertools.product([-INF, -3.0, 0.0, 2.0, INF, NAN], [-INF, -2.0, -1.0, 0.0, 1.0, INF, NAN]))
    a, b = np.moveaxis(np.array(list(itertools.product(terms, terms))), -1, 0)
    usual = ~(np.isinf(b) & (a < INF) & (a[:, ::-1] == INF)).any(1)  # the rest are a documented difference
    a, b = a[usual], b[usual]
    # Where its result is not finite, SciPy forgets that a zero weight hides an inf or NaN.
    expected = special.logsumexp(np.where(b == 0, 0, a), 1, b, return_sign=return_sign)
    np.testing.assert_allclose(drop_in.logsumexp(a, 1, b, return_sign=return_sign), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("a", "b", "result", "sign"),
    [
        ([0, -40], None, 4.248354255291589e-18, 1),
        ([0, -40], [1, -1], -4.248354255291589e-18, 1),
        ([0, -40], [-1, -1], 4.248354255291589e-18, -1),
        ([0, 0, -50], [1, -1, -1], -50, -1),
        ([0, 1], [1e-300, 0], math.log(1e-300), 1),
        ([0, 1], [-1e-310, 0], math.log(1e-310), -1),
        ([0, 1], [1e300, 0], math.log(1e300), 1),
        ([1, 1], [1, -1], -INF, 0),
        # SciPy gives NaN for the next two, and a sign of -1 for the last.
        ([1000, 1000], [1, -1], -INF, 0),
        ([INF, NAN], [0, 0], -INF, 0),
        ([], None, -INF, 0),
    ],
)
def test_cancellation_and_extreme_weights(numba_backend, a, b, result, sign):
    a, b = np.float64(a), None if b is None else np.float64(b)
    found = numba_backend(ops.logsumexp, a, b=b, return_sign=True)
    assert found == (pytest.approx(result, rel=1e-12, abs=0), sign)


def test_documented_differences():
    assert np.isnan(drop_in.logsumexp([0, INF], b=[INF, 1]))
    assert np.isnan(drop_in.log_softmax([INF, 1.0])).all()
    assert drop_in.softmax([]).shape == (0,)
    for small in (np.uint8([1, 0]), np.array([True, False])):
        np.testing.assert_allclose(drop_in.softmax(small), special.softmax([1.0, 0.0]), rtol=1e-12)


def weighted_reference(x, b, axis, kept):
    """The result, its sign and its gradient. Errors grow by sum(abs(terms)) / abs(sum(terms))."""
    x, b = np.where(kept & (b != 0), x.astype(np.float64), -INF), np.where(kept, b.astype(np.float64), 0)
    peak = x.max(axis, keepdims=True)
    terms = b * np.exp(x - peak)
    total = terms.sum(axis, keepdims=True)
    growth = abs(terms).sum(axis, keepdims=True) / abs(total)
    value = peak + np.log(abs(total))
    return Expected(value, abs(value) + abs(peak) + growth), np.sign(total), terms / total, growth


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "b_dtype"),
    [
        ((37, 9), -1, "float32", "float32"),
        ((3, 197), -1, "float32", "float32"),
        ((1, 300_001), -1, "float32", "float32"),
        ((3, 21, 40), 1, "float32", "float32"),
        ((70_000, 3), 0, "float64", "float64"),
        ((3, 197), -1, ml_dtypes.bfloat16, "float64"),
    ],
)
def test_weights_and_mask_on_each_schedule(numba_backend, shape, axis, dtype, b_dtype):
    rng = np.random.default_rng(2)
    x, b, kept = normal(shape, dtype), normal(shape, b_dtype, seed=1), rng.random(shape) < 0.9
    b[rng.random(shape) < 0.1] = 0
    if shape[axis] > 1000:
        np.moveaxis(b, axis, 0)[: shape[axis] // 2] = 0  # whole pieces of a row with nothing in them
    x[b == 0], b[~kept] = NAN, NAN
    result, sign, slope, growth = weighted_reference(x, b, axis, kept)
    keywords = {"keepdims": True, "where": kept, "b": b, "return_sign": True}

    found, found_sign = numba_backend(ops.logsumexp, x, axis, **keywords)
    assert found.dtype == found_sign.dtype == x.dtype
    assert_close(found, result)
    np.testing.assert_array_equal(found_sign.astype(np.float64), sign)
    dy = normal(sign.shape, "float32", seed=3)
    gradient = numba_backend(ops.logsumexp_grad, x, dy, axis, **keywords)
    assert_close(gradient, Expected(dy * slope, abs(dy * slope) * growth))


def test_gradient_agrees_with_finite_differences_of_scipy(numba_backend):
    x, b, direction = (normal((4, 5), seed=seed) for seed in range(3))
    up, down = (special.logsumexp(x + h * direction, 1, b, return_sign=True)[0] for h in (1e-6, -1e-6))
    gradient = numba_backend(ops.logsumexp_grad, x, np.ones(4), 1, b=b)
    np.testing.assert_allclose((gradient * direction).sum(1), (up - down) / 2e-6, rtol=1e-6)


def test_gradient_of_special_rows(numba_backend):
    x = np.array([[NAN, INF], [-INF, -INF], [0, NAN], [0, INF], [-INF, NAN], [0, 0]])
    b = np.array([[0.0, 0], [1, 2], [2, 0], [1, 1], [1, 1], [1, -1]])
    expected = [[0, 0], [0, 0], [1, 0], [NAN, NAN], [NAN, NAN], [INF, -INF]]
    np.testing.assert_array_equal(numba_backend(ops.logsumexp_grad, x, np.ones(6), 1, b=b), expected)


def test_out_takes_the_result_and_not_the_sign():
    x, b, out = normal((4, 5)), normal((4, 5), seed=1), np.empty(4)
    result, sign = ops.logsumexp(x, 1, b=b, return_sign=True, out=out)
    assert result is out
    np.testing.assert_allclose((out, sign), special.logsumexp(x, 1, b, return_sign=True), rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: drop_in.logsumexp([1, 2], b=[1, 2, 3]), ValueError, r"logsumexp: a has shape \(2,\) and b .*\(3,\)"),
        (lambda: ops.logsumexp([1, 2], b=[[1], [2]]), ValueError, r"logsumexp: b has shape \(2, 1\)"),
        (lambda: drop_in.logsumexp(1.0, b=["a"]), TypeError, "logsumexp: b has dtype"),
        (lambda: drop_in.logsumexp([1], b=np.ma.array([1], mask=True)), TypeError, "logsumexp: a masked array"),
        (lambda: drop_in.logsumexp([1], return_sign="yes"), TypeError, "logsumexp: return_sign .*'yes'"),
        (lambda: drop_in.softmax([1, 2], axis=1), np.exceptions.AxisError, "softmax: axis=1"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, polyops.PolyopsError)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["complex64", "complex128", "longdouble", "clongdouble"])
def test_scipy_computes_what_no_kernel_takes(name, dtype):
    x = (normal((3, 5)) + 1j * normal((3, 5), seed=1) if np.dtype(dtype).kind == "c" else normal((3, 5))).astype(dtype)
    for given in (x, x.tolist()):
        np.testing.assert_array_equal(getattr(drop_in, name)(given, 1), getattr(special, name)(given, 1), strict=True)
    for a, b in ((x, 2.0), (x.real.astype(float), x), (1.0, x)):
        keywords = {"b": b, "keepdims": True, "return_sign": True}
        np.testing.assert_array_equal(drop_in.logsumexp(a, **keywords), special.logsumexp(a, **keywords), strict=True)


def test_without_scipy_the_error_says_to_install_it():
    code = """
    import sys, pytest
    sys.modules["scipy"] = None
    from polyops.scipy import softmax
    with pytest.raises(polyops.BackendError, match="softmax: complex128 .* install scipy"):
        softmax([1j])
    """
    assert child.run(code) == ""


@pytest.mark.parametrize("module", ["jax.numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_complex_arrays_stay_in_their_library(module):
    z = np.complex64([[1j, 2], [0.5, 1 - 1j]])
    for name in NAMES:
        found = getattr(drop_in, name)(given := pytest.importorskip(module).asarray(z), 1)
        assert type(found) is type(given)
        np.testing.assert_allclose(np.array(found.tolist()), getattr(special, name)(z, 1), rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_mask_is_refused_only_if_it_hides_something(name):
    x = normal((3, 5))
    for mask in (np.ma.nomask, np.zeros(x.shape, bool)):
        assert_like_scipy(name, np.ma.array(x, mask=mask), 1)
    assert_like_scipy("logsumexp", np.ma.array(x), b=np.ma.array(abs(x)))
    with pytest.raises(TypeError, match="masked array"):
        getattr(drop_in, name)(np.ma.masked_less(x, 0))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [1, None])
def test_dask_array_with_unknown_rows(name, axis):
    x = normal((12, 5))
    lazy = pytest.importorskip("dask.array").from_array(x, (4, 5))
    lazy, x = lazy[lazy[:, 0] > 0], x[x[:, 0] > 0]
    np.testing.assert_allclose(
        getattr(drop_in, name)(lazy, axis).compute(), getattr(special, name)(x, axis), rtol=1e-12
    )
    weighted = drop_in.logsumexp(lazy, axis, b=np.arange(5.0)).compute()
    np.testing.assert_allclose(weighted, special.logsumexp(x, axis, b=np.arange(5.0)), rtol=1e-12)
    assert math.isnan(lazy.shape[0])


@pytest.mark.parametrize("module", ["torch", "jax.numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_other_libraries_get_their_own_arrays_back(module):
    library = pytest.importorskip(module)
    a, b = normal(5, "float32"), abs(normal((4, 5), "float32", seed=1))
    placed = library.asarray(a)
    calls = [(name, {}, {}) for name in NAMES] + [
        ("logsumexp", {"b": 2.0}, {"b": 2.0}),
        ("logsumexp", {"axis": 1, "b": library.asarray(b)}, {"axis": 1, "b": b}),
    ]
    for name, ours, theirs in calls:
        found, expected = getattr(drop_in, name)(placed, **ours), getattr(special, name)(a, **theirs)
        assert (type(found), found.dtype) == (type(placed), placed.dtype)
        assert_close(found, Expected(expected, abs(expected) + (name != "softmax")))


def exact_logsumexp(x, b):
    """The log of the sum's magnitude, the sum's sign, and each term's share, in decimal arithmetic."""
    with decimal.localcontext(prec=60):
        terms = [decimal.Decimal(float(w)) * decimal.Decimal(float(v)).exp() for v, w in zip(x, b, strict=True)]
        total = sum(sorted(terms, key=abs, reverse=True))
        return float(abs(total).ln()), math.copysign(1, total), [float(term / total) for term in terms]


@pytest.mark.parametrize(
    ("x", "b", "dtype"),
    [
        ([0, -90], [1e-30, 1e30], "float32"),
        ([0, -180], [1e-38, 3e38], "float32"),
        ([-10, -10, -11], [3e38, 3e38, 3e38], "float32"),
        ([0, 0, -90], [1, -1, 1], "float32"),
        ([80, 80, -30], [1, -1, -1], "float32"),
        ([0, 0, -50], [1e30, -1e30, 1], "float32"),
        ([0, -1], [1e-44, 1e-42], "float32"),
        ([0, -1400], [1e-300, -1e308], "float64"),
        ([-10, -10, -11], [1e308, 1e308, 1e308], "float64"),
        ([0, 0, -720], [1, -1, 1], "float64"),
        ([0, 0, -500], [1e300, -1e300, 1], "float64"),
    ],
)
@pytest.mark.parametrize("length", [3, 20_000])
def test_weights_of_any_size(numba_backend, x, b, dtype, length):
    x, b, bound = np.array(x, dtype), np.array(b, dtype), 1e-5 if dtype == "float32" else 1e-12
    value, sign, shares = exact_logsumexp(x, b)
    places = [0, 1, length - 1][-len(x) :]  # the last is in another part of a long row
    row, weights = np.zeros((2, length), dtype)
    row[places], weights[places] = x, b
    found = numba_backend(ops.logsumexp, row, b=weights, return_sign=True)
    assert found == pytest.approx((value, sign), rel=bound)
    if max(map(abs, shares)) < 1e30:
        gradient = numba_backend(ops.logsumexp_grad, row, 1.0, b=weights)
        assert gradient[places] == pytest.approx(shares, rel=2 * bound, abs=1e-35)


@pytest.mark.parametrize(("dtype", "digits", "bound"), [("float32", 37, 1e-5), ("float64", 300, 1e-12)])
@pytest.mark.parametrize("length", [3, 20_000])
def test_random_weights_over_the_whole_range(numba_backend, dtype, digits, bound, length):
    rng = np.random.default_rng(0)
    for _ in range(100):
        row, weights = np.zeros((2, length), dtype)
        places, powers = rng.choice(length, 3, replace=False), rng.uniform(-digits, digits, 3)
        weights[places], row[places] = 10**powers, rng.normal(-powers * np.log(10), 5)
        value, _, shares = exact_logsumexp(row[places], weights[places])
        found = numba_backend(ops.logsumexp, row, b=weights)
        assert found == pytest.approx(value, abs=bound * max(float(abs(row).max()), abs(value)))
        gradient = numba_backend(ops.logsumexp_grad, row, 1.0, b=weights)
        assert gradient[places] == pytest.approx(shares, rel=3 * bound)
