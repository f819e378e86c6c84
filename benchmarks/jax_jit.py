"""The ops inside `jax.jit`, beside eager `ops` and JAX's own: `python -m benchmarks.jax_jit --device cuda`."""

import argparse
import functools
import importlib
import json
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import optax
from jax import numpy as jnp

from benchmarks import timing
from polyops import ops

CLASSES = 128_256
CHAIN = 200  # calls in one program, each on the result of the one before


def normal(shape, dtype):
    """A few random rows, repeated."""
    rows = np.random.default_rng(0).standard_normal((min(shape[0], 16), shape[1]), np.float32).astype(dtype)
    return jnp.tile(rows, (shape[0] // len(rows), 1))


def jitted(function, *arrays):
    program = jax.jit(function)
    # JAX would queue the calls of a slow CPU program, and hold the results of all.
    on_cpu = arrays[0].device.platform == "cpu"
    call = (lambda _: jax.block_until_ready(program(*arrays))) if on_cpu else (lambda _: program(*arrays))
    return timing.wall(call, jax.block_until_ready)


def chained(op, x):
    for _ in range(CHAIN):
        x = op(x)
    return x


def beside_eager(device):
    """The same kernels, from XLA and from Python on NumPy or CuPy arrays. A program of one call also allocates."""
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    wait = (lambda _: xp.cuda.runtime.deviceSynchronize()) if device == "cuda" else (lambda _: None)
    for megabytes in (16, 64, 256)[: 3 if device == "cuda" else 2]:
        x = normal((64 * megabytes, 4096), np.float32)
        own = xp.from_dlpack(x).copy()
        for op in (ops.softmax, ops.rms_norm):
            chain = functools.partial(chained, op)
            eager = timing.wall(lambda _: chain(own), wait) / CHAIN  # noqa: B023
            times = {"jit": jitted(chain, x) / CHAIN, "eager ops": eager, "jit, one call": jitted(op, x)}
            yield f"{op.__name__}, {megabytes} MB", times


def beside_jax(device):
    def softmax_and_gradient(softmax, x, dy):
        y, pull_back = jax.vjp(softmax, x)
        return y, *pull_back(dy)

    def their_loss(x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x.astype(jnp.float32), labels).mean()

    rows = 2048 if device == "cuda" else 256
    for dtype in (jnp.float32, jnp.bfloat16):
        x, labels = normal((rows, CLASSES), dtype), jnp.arange(rows)
        softmaxes = {"jit": ops.softmax, "JAX": jax.nn.softmax}
        losses = {"jit": ops.cross_entropy, "JAX": their_loss}
        workloads = {
            "softmax": (softmaxes, [x]),
            "softmax and gradient": (
                {name: functools.partial(softmax_and_gradient, one) for name, one in softmaxes.items()},
                [x, x + 1],
            ),
            "cross-entropy, grad": ({name: jax.grad(one) for name, one in losses.items()}, [x, labels]),
            "cross-entropy, value_and_grad": (
                {name: jax.value_and_grad(one) for name, one in losses.items()},
                [x, labels],
            ),
        }
        for title, (functions, arrays) in workloads.items():
            times = {name: jitted(function, *arrays) for name, function in functions.items()}
            yield f"{title}, {rows} x {CLASSES} {dtype.__name__}", times


def small_calls(device):
    x, softmaxes = normal((8, 128), np.float32), {"jit": ops.softmax, "JAX": jax.nn.softmax}
    chains = {name: functools.partial(chained, softmax) for name, softmax in softmaxes.items()}
    yield "softmax 8 x 128, among others", {name: jitted(chain, x) / CHAIN for name, chain in chains.items()}
    alone = softmaxes | {"a negation": jnp.negative}
    yield "softmax 8 x 128, a whole program", {name: jitted(function, x) for name, function in alone.items()}
    eager = {name: timing.wall(lambda _: one(x), jax.block_until_ready) for name, one in softmaxes.items()}  # noqa: B023
    yield "softmax 8 x 128, outside jit", {"eager ops": eager["jit"], "JAX": eager["JAX"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options, results = parser.parse_args(), {}
    print("microseconds")
    with jax.default_device(jax.devices(options.device)[0]):
        for group in (small_calls, beside_eager, beside_jax):
            for title, times in group(options.device):
                results[title] = times
                print(f"{title:58}" + "".join(f"{f'{name} {time:.1f}':22}" for name, time in times.items()), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
