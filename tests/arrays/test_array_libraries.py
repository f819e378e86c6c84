"""A result has its input's type and lives where that does; GPU work keeps to the library's stream."""

import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyops
from polyops import ops
from polyops.arrays import library_of, moved, named
from polyops.core import dtypes
from polyops.testing import reference
from polyops.testing.parity import assert_close, to_numpy

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
X = np.random.default_rng(0).standard_normal((6, 70), np.float32)
gpu = pytest.mark.gpu


def place(x, library, device):
    if library == "jax":
        jax = pytest.importorskip("jax")
        return jax.device_put(x, jax.devices("cpu" if device == "cpu" else "gpu")[0])
    pytest.importorskip(library)
    return x if library == "numpy" else moved(x, named(library), device)


HOMES = [
    *((library, "cpu") for library in ("numpy", "torch", "jax")),
    *(pytest.param(library, "cuda:0", marks=gpu) for library in ("cupy", "torch", "jax")),
]


@pytest.mark.parametrize(("library", "home"), HOMES)
@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_result_is_like_the_input(library, home, device, dtype):
    values = X.astype(dtypes.to_numpy(dtypes.from_any(dtype)))
    x, where, labels = place(values, library, home), X[0] > -1, [0, 1, 2, 3, 4, -100]
    y, (loss, gradient) = (
        ops.softmax(x, where=where, device=device),
        ops.cross_entropy_and_grad(x, labels, device=device),
    )
    for result in (y, gradient, loss):
        assert type(result) is (np.float32 if library == "numpy" and result is loss else type(x))
        assert library_of(result).device(result) == home
    assert (y.dtype, loss.shape) == (x.dtype, ())
    assert_close(y, reference.softmax(np.float64(values), where=where))
    for found, expected in zip(
        (loss, gradient), reference.cross_entropy_and_grad(np.float64(values), np.array(labels)), strict=True
    ):
        assert_close(found, expected)


@pytest.mark.parametrize(("library", "home"), HOMES)
@pytest.mark.parametrize(("other", "other_home"), HOMES)
def test_operands_of_two_libraries(library, home, other, other_home):
    dx = ops.softmax_grad(place(X, library, home), place(X[::-1].copy(), other, other_home))
    assert_close(dx, reference.softmax_grad(np.float64(X), np.float64(X[::-1])))


@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda:0", marks=gpu)])
def test_a_tensor_as_out_has_its_version_bumped(home):
    x = place(X.copy(), "torch", home)
    for backend, device in [(None, None), (None, "cpu"), *[("cudnn", None)] * (home != "cpu")]:
        version = x._version
        assert ops.softmax(x.T, out=x.T, backend=backend, device=device).shape == (70, 6)
        assert x._version > version
    with pytest.raises(TypeError, match="out must be a PyTorch array"):
        ops.softmax(x, out=np.empty_like(X))


@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda:0", marks=gpu)])
def test_jax_rules(home):
    jax = pytest.importorskip("jax")
    x, integers = place(X, "jax", home), place(np.int32([[1, 2], [3, 5]]), "jax", home)
    for name in ("sum", "mean", "max"):
        assert_array_equal(getattr(ops, name)(integers, 1), getattr(jax.numpy, name)(integers, 1), strict=True)
    with pytest.raises(polyops.ArgumentError, match="immutable"):
        ops.softmax(x, out=x)
    y, mask = ops.dropout(x, seed=1)
    assert_array_equal(mask.to_array(like=x), y != 0)


@gpu
def test_jax_work_before_and_after_stays_in_order():
    import jax

    big = jax.numpy.ones((4096, 4096))
    for turn in range(1, 9):
        total = ops.sum((big @ big) * (turn / 4096), 1)  # the input is dropped while it may be unread
        clobber = jax.numpy.full_like(big, -1)
        assert_array_equal(total + clobber[0], 4096 * turn - 1)


@gpu
@pytest.mark.parametrize("backend", ["numba", "cudnn"])
def test_side_streams_in_several_threads(backend):
    import cupy
    import torch

    def with_torch(turn):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1024, device="cuda")
            torch.cuda._sleep(20_000_000)
            return float(ops.sum(x.fill_(turn)) * ops.softmax(x, backend=backend)[0])

    def with_cupy(turn):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros(1 << 24, "f")
            for _ in range(50):
                x += turn / 50
            total, share = ops.max(x), ops.softmax(x[:1024], backend=backend)
            del x  # freed while the kernels may still wait
            cupy.full(1 << 24, -1, "f")
            return float(total * share.sum())

    with ThreadPoolExecutor(8) as pool:
        for run in (with_torch, with_cupy):
            assert list(pool.map(run, range(1, 17))) == pytest.approx(range(1, 17), rel=1e-5)


@gpu
@pytest.mark.parametrize("backend", ["numba", "cudnn"])
@pytest.mark.parametrize("context", ["none", "another"])
def test_a_thread_without_the_gpus_context(backend, context):
    from cuda.bindings import driver

    x, out = place(X, "torch", "cuda:0"), place(X * 0, "torch", "cuda:0")
    ops.softmax(x, out=out, backend=backend).zero_().cpu()

    def run():
        if context == "another":  # as when another GPU is current
            other = ctypes.c_void_p()
            assert not ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(other), 0, 0)
        ops.softmax(x, out=out, backend=backend)
        if context == "another":
            assert driver.cuCtxDestroy(driver.CUcontext(other.value)) == (driver.CUresult.CUDA_SUCCESS,)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert_close(out, reference.softmax(np.float64(X)))


@gpu
def test_cupy_graph_capture_never_freezes_a_pattern():
    import cupy

    x, seed, stream = cupy.ones(999, "f"), cupy.array(1), cupy.cuda.Stream(non_blocking=True)
    y, _ = ops.dropout(x, seed=seed)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        with pytest.raises(polyops.StateError, match="freeze"):
            ops.dropout(x)
        ops.dropout(x, seed=seed, out=y)
        graph = stream.end_capture()
        seed += 1
        graph.launch()
        assert_array_equal(to_numpy(y) != 0, reference.dropout_pattern((999,), 0.5, 2))


@gpu
def test_losses_never_wait_for_the_gpu():
    import torch

    x, labels = place(X, "torch", "cuda:0"), torch.arange(6, device="cuda")
    gc.collect()  # an earlier test's graph would break this capture, if it were destroyed during it
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # capture fails at any synchronisation
        loss, _ = ops.cross_entropy_and_grad(x, labels, weight=x[0].abs(), label_smoothing=0.1)
        ops.token_logprobs(x, labels, return_entropy=True)
        ops.token_logprobs_grad(x, labels, 1.0)
    graph.replay()
    assert_close(
        loss, reference.cross_entropy(np.float64(X), np.arange(6), weight=abs(np.float64(X[0])), label_smoothing=0.1)
    )


@gpu
def test_a_gpu_that_does_not_exist():
    with pytest.raises(polyops.ArgumentError, match=r"cuda:77.*does not exist"):
        ops.softmax(X, device="cuda:77")
