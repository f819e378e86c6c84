"""`top_k`, `argmax` and `argmin` against sorting, with ties, NaN and every kind of dtype."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from registry_support import isolated_registry  # noqa: F401
from sampling_support import every_kind

import polyops
from polyops import ops
from polyops.testing import check_op, reference

DTYPES = [ml_dtypes.bfloat16, np.float32, np.float64, np.uint64, np.bool_]
DTYPES += [pytest.param(dtype, marks=pytest.mark.slow) for dtype in (np.float16, np.int8, np.uint32, np.int64)]


def comparable(x):
    return x.astype(np.float32) if x.dtype.itemsize == 2 else x


def check_top_k(backend, x, k):
    values, indices = backend(ops.top_k, x, k)
    assert_array_equal(indices, reference.top_k(comparable(x), k)[1].value)
    assert values.tobytes() == np.take_along_axis(x, indices, -1).tobytes()


@pytest.mark.parametrize(
    "length",
    [
        1,
        15,
        16,
        17,
        128,
        129,
        1024,
        1025,
        16_384,
        16_385,
        262_144,
        262_145,
        pytest.param(4_000_000, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_row(length, numba_backend):
    x = every_kind(length)
    order = reference.top_k(x, min(length, 2048))[1].value
    for k in {min(k, length) for k in (0, 1, 20, 256, 257, 2048)}:
        values, indices = numba_backend(ops.top_k, x, k)
        assert_array_equal(indices, order[:, :k])
        assert_array_equal(values, np.take_along_axis(x, indices, -1))
    assert_array_equal(numba_backend(ops.argmax, x, -1), x.argmax(-1))
    assert_array_equal(numba_backend(ops.argmin, x, -1), x.argmin(-1))


@pytest.mark.parametrize("length", [3000, 20_000])
def test_many_rows(length, numba_backend):
    check_top_k(numba_backend, np.tile(every_kind(length), (33, 1)), 9)


def extremes(dtype, length):
    """Rows of random bits, so with NaNs of either sign; of the highest and the lowest values; and of the lowest."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random((3, length)) < [[0.5], [0.001], [0]]
    x = rng.integers(256, size=(3, length * dtype.itemsize), dtype=np.uint8).view(dtype)
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        x[1], x[2] = rng.choice(np.array([least, least + 1, most - 1, most], dtype), length), least
    else:
        x[1], x[2] = rng.choice([0.0, -0.0, -np.inf], length), -np.inf
    return x


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda one: one.__name__)
def test_every_dtype_is_compared_exactly(dtype, numba_backend):
    x = extremes(dtype, 17_001)
    check_top_k(numba_backend, x, 100)
    assert_array_equal(numba_backend(ops.argmax, x, -1), comparable(x).argmax(-1))
    assert_array_equal(numba_backend(ops.argmin, x, -1), comparable(x).argmin(-1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_argmax_counts_in_c_order_whatever_the_layout(dtype, numba_backend):
    x = np.round(np.random.default_rng(0).standard_normal((300, 7, 50))).astype(dtype)
    view = numba_backend.place(x).transpose(2, 0, 1)[::-1]
    for axis in (None, 1):
        expected = x.transpose(2, 0, 1)[::-1].argmax(axis, keepdims=True)
        assert_array_equal(numba_backend(ops.argmax, view, axis, keepdims=True), expected)


def test_out_may_be_an_input(numba_backend):
    x, dy = np.random.default_rng(0).standard_normal((2, 3, 200), np.float32)
    own, upstream = numba_backend.place(x.copy()), numba_backend.place(dy.copy())
    assert_array_equal(
        numba_backend(ops.top_k_grad, own, upstream, 200, out=upstream), reference.top_k_grad(x, dy, 200).value
    )
    assert_array_equal(numba_backend(ops.top_k, own, 200, out=own)[0], np.sort(x)[:, ::-1])


def test_the_gradient_of_no_values_is_0(numba_backend):
    assert not numba_backend(ops.top_k_grad, np.ones((2, 200), np.float32), np.ones((2, 0), np.float32), 0).any()


@pytest.mark.usefixtures("isolated_registry")
def test_a_plug_in_gets_k_values_for_each_row():
    @polyops.register_kernel("top_k", device="cpu", backend="sorting", dtypes=["float32"])
    def by_sorting(x, values, indices, *, k):
        indices[...] = np.argsort(-x, axis=1, kind="stable")[:, :k]
        values[...] = np.take_along_axis(x, indices, axis=1)

    assert check_op("top_k", "cpu", "sorting") == 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.top_k(np.zeros(5), 6), "k=6 is more than"),
        (lambda: ops.top_k(np.zeros(5000), 2049), "k must be from 0 to 2048"),
        (lambda: ops.top_k(np.zeros(5), -1), "k must be from 0"),
        (lambda: ops.top_k(np.zeros(5), 1.5), "k must be an int"),
        (lambda: ops.top_k(np.zeros((5, 5)), 1, None), "needs one axis"),
        (lambda: ops.top_k(np.broadcast_to(0, 2**30 + 1), 1), r"at most 2\*\*30"),
        (lambda: ops.top_k_grad(np.zeros(5), np.zeros(5), 2), "dy has shape"),
        (lambda: ops.sample(1.0), "needs one axis"),
        (lambda: ops.argmax(np.zeros((3, 0)), 1), "nothing to choose from"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(polyops.PolyopsError, match=message):
        call()
