"""The handler among threads and processes, and eager calls among XLA's own work."""

import concurrent.futures
import contextlib
import logging
import sys
import time

import child
import numpy as np
import pytest
from jax_support import assert_near, device, in_float64, jax, normal  # noqa: F401
from numpy.testing import assert_array_equal

from polyops import ops

jnp = jax.numpy


def test_several_threads_call_at_once(device):  # noqa: F811
    # The default device holds only in this thread, so the inputs are committed to it.
    softmax, inputs = jax.jit(ops.softmax), [jax.device_put(normal(64, 4096, seed=seed), device) for seed in range(4)]

    def repeat(x):
        return [np.asarray(softmax(x)) for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for x, results in zip(inputs, threads.map(repeat, inputs), strict=True):
            assert_array_equal(results, [ops.softmax(x)] * 20)


def test_a_program_runs_while_python_holds_the_gil():
    x = jax.device_put(normal(64, 4096), jax.devices("cpu")[0])
    chain = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: ops.softmax(y), x))
    chain(x).block_until_ready()
    interval, deadline, y = sys.getswitchinterval(), time.monotonic() + 60, chain(x)
    sys.setswitchinterval(1000)  # this thread now never gives the GIL up
    try:
        while not y.is_ready():
            assert time.monotonic() < deadline
    finally:
        sys.setswitchinterval(interval)
    assert_near(y, np.full(x.shape, 1 / 4096))


def test_every_run_of_a_loop_reads_its_own_seed(device):  # noqa: F811
    def step(x, key):
        for number in range(6):  # enough launches for XLA to record a CUDA graph
            x = x + ops.dropout(jnp.ones_like(x), seed=jax.random.fold_in(key, number))[0]
        return x

    x, jitted = jnp.zeros((8, 1000)), jax.jit(step)
    for key in jax.random.split(jax.random.key(0), 4):
        assert_array_equal(jitted(x, key), step(x, key))


@contextlib.contextmanager
def compiled_programs(caplog):
    with jax.log_compiles(True), caplog.at_level(logging.WARNING):
        yield (programs := [])
    programs += [record.message for record in caplog.records if record.message.startswith("Compiling")]


def test_eager_calls_compile_nothing_for_a_new_shape(device, caplog):  # noqa: F811
    def calls(rows):
        x, labels = jax.device_put((normal(rows, 100), np.zeros(rows, np.int32)), device)
        return ops.softmax(x), ops.cross_entropy(x, labels), ops.dropout(x, seed=key), ops.mean(labels)

    key = jax.random.key(0)
    calls(50)
    with compiled_programs(caplog) as programs:
        calls(51)
        jax.jit(lambda x: x + 1)(np.ones(3))
    assert len(programs) == 1


def test_an_eager_calls_input_and_result_can_be_donated(device):  # noqa: F811
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    for dtype in (jnp.float32, jnp.bfloat16):
        x = jnp.ones((1024, 4096), dtype) + 0
        address, y = x.unsafe_buffer_pointer(), ops.softmax(x)
        doubled = double(x)
        assert x.is_deleted() and doubled.unsafe_buffer_pointer() == address
        assert_array_equal(double(y), 2 / 4096)
        assert_array_equal(doubled, 2)


@pytest.mark.gpu
def test_a_dropped_input_is_freed_at_once():
    gpu = jax.devices("gpu")[0]
    x = jnp.ones(1 << 26, device=gpu).block_until_ready()
    total, held = ops.sum(x), gpu.memory_stats()["bytes_in_use"]
    del x
    assert gpu.memory_stats()["bytes_in_use"] <= held - (4 << 26)
    assert total == 1 << 26


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["jax.numpy", "cupy", "torch"])
def test_eager_calls_stay_in_order_with_xla(library):
    """Inputs and results are dropped while they may be unread, and other arrays at once take their memory."""
    big, module = jnp.ones((4096, 4096), device=jax.devices("gpu")[0]), pytest.importorskip(library)
    ones = module.ones((4096, 4096), dtype=module.float32, **{"device": "cuda"} if library == "torch" else {})
    totals = []
    for turn in range(1, 9):
        first = ops.sum_grad(big, ops.sum((big @ big) * (turn / 4096), 1), 1) @ big
        second = ops.rope(ones, (big @ big) * (turn / 4096), 0 * big)
        clobbers = jnp.full_like(big, -1), ops.softmax(big)
        totals.append((first[-1, -1], second[-1, -1], ops.rope(turn * big, ones, 0 * ones)[-1, -1]))
        del first, second, clobbers
    assert [tuple(map(float, three)) for three in totals] == [(4096.0**2 * turn, turn, turn) for turn in range(1, 9)]


PROGRAM = """
    import jax, pathlib, pytest
    jax.config.update("jax_default_device", jax.devices({platform!r})[0])
    x, path = np.ones((64, 4096), np.float32), pathlib.Path({path!r})
    softmax = jax.jit(ops.softmax)
"""


def test_an_executable_from_the_compilation_cache_runs(device, tmp_path):  # noqa: F811
    code = (
        PROGRAM.format(platform=device.platform, path=str(tmp_path))
        + """
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    np.testing.assert_allclose(softmax(x), 1 / 4096, rtol=1e-6)
    print(any(event.endswith("cache_hits") for event in events))
    """
    )
    settings = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    assert [child.run(code, **settings) for _ in range(2)] == ["False", "True"]


def test_an_exported_program_runs_once_its_kernels_are_loaded(device, tmp_path):  # noqa: F811
    allowed = [jax.export.DisabledSafetyCheck.custom_call("polyops")]
    platforms = ["cuda" if device.platform == "gpu" else "cpu"]
    exported = jax.export.export(jax.jit(ops.softmax), platforms=platforms, disabled_checks=allowed)(normal(64, 4096))
    pytest.importorskip("flatbuffers")
    (tmp_path / "program").write_bytes(exported.serialize())
    code = (
        PROGRAM.format(platform=device.platform, path=str(tmp_path / "program"))
        + """
    loaded = jax.export.deserialize(path.read_bytes())
    with pytest.raises(jax.errors.JaxRuntimeError, match="polyops"):
        loaded.call(x).block_until_ready()
    jax.jit(ops.log_softmax)(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="lower the same function here first"):
        loaded.call(x).block_until_ready()
    softmax.lower(x)
    print(np.allclose(loaded.call(x), 1 / 4096))
    """
    )
    assert child.run(code, POLYOPS_NUM_THREADS=1) == "True"  # it has none of the workers that the program asks for
