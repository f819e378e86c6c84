"""Random calls against the reference: any shape, axes, dtype, strides, offset, special values and aliasing.

Each op gets `--layouts` kinds of call on each backend, and each of those `--draws` sets of values.
"""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from polyops import dtypes, ops, registry
from polyops.testing.cases import make_case, takes_axis
from polyops.testing.parity import check_results, to_numpy

LENGTHS = [1, 2, 3, 7, 8, 16, 17, 47, 48, 49, 64, 197, 256, 513, 1024, 2049, 8191, 8200, 20_001, 40_000]
SENTINEL = 55


def draw_shape(rng):
    rank = rng.choice([0, 1, 2, 3, 4], p=[0.02, 0.13, 0.45, 0.3, 0.1])
    shape = [int(rng.choice(LENGTHS)) if rng.random() < 0.6 else int(rng.integers(1, 300)) for _ in range(rank)]
    while math.prod(shape) > 50_000:
        shape[rng.integers(rank)] = int(rng.integers(1, 20))
    if not rank or rng.random() < 0.1:
        return tuple(shape), None
    if rng.random() < 0.15:
        return tuple(shape), tuple(map(int, rng.permutation(rank)[: rng.integers(1, rank + 1)]))
    return tuple(shape), -1 if rng.random() < 0.5 else int(rng.integers(rank))


class Views:
    """Puts arrays in larger buffers, at any offset, step and order of axes."""

    def __init__(self, rng, backend):
        self.rng, self.backend = rng, backend

    def __call__(self, array):
        rng, plain = self.rng, self.rng.random() < 0.5
        order = np.arange(array.ndim) if plain or rng.random() < 0.6 else rng.permutation(array.ndim)
        steps = [1 if plain else int(rng.choice([1, 1, 1, 2, -1])) for _ in order]
        sizes = [
            array.shape[d] * abs(step) + (not plain and rng.random() < 0.3)
            for d, step in zip(order, steps, strict=True)
        ]
        offset = 0 if plain else int(rng.integers(9))

        def view(buffer):
            whole = buffer[offset : offset + math.prod(sizes)].reshape(sizes)
            stepped = whole[(*(slice(None, None, step) for step in steps), ...)]
            return stepped[(*(slice(array.shape[d]) for d in order), ...)].transpose(np.argsort(order).tolist())

        self.host = np.full(offset + math.prod(sizes) + 9, SENTINEL).astype(array.dtype)
        view(self.host)[...] = array
        self.buffer, self.view = self.backend.place(self.host.copy()), view
        return view(self.buffer)


def add_special_values(case, rng):
    x = case.arrays[0]
    if case.op in ("softmax_grad", "log_softmax_grad") or x.dtype.kind in "iub":
        return
    kind = rng.choice(["none", "offset", "ties", "-inf", "nan", "inf"], p=[0.45, 0.1, 0.1, 0.15, 0.1, 0.1])
    if kind == "offset" and not case.op.startswith(("sum", "mean")):
        x[...] = x.astype(float) - 5000
    elif kind == "ties":
        x[...] = np.round(x.astype(float) / 4)
    elif kind in ("-inf", "nan", "inf") and not (kind == "-inf" and case.keywords.get("label_smoothing")):
        x[rng.random(x.shape) < (rng.random() if kind == "-inf" else 2 / x.size)] = float(kind)


def check_random_call(op, backend, seed, draw):
    """`seed` decides the shape, dtype and layouts, and so the kernel; `draw` decides the values."""
    rng, values = np.random.default_rng(seed), np.random.default_rng([*seed, draw + 1])
    shape, axis = draw_shape(rng)
    while not takes_axis(op, shape, axis):
        shape, axis = draw_shape(rng)
    takes_integers = op in ("softmax", "logsumexp", "mean", "dropout", "cross_entropy")
    kinds = [*dtypes.FLOATS, dtypes.FLOAT32] + [dtypes.INT32] * takes_integers
    case = make_case(op, shape, axis, dtypes.to_numpy(kinds[rng.integers(len(kinds))]), values, bool(rng.integers(2)))
    add_special_values(case, values)
    views = Views(rng, backend)
    arrays, keywords = case.arguments(views, **backend.keywords)
    results = getattr(ops, op)(*arrays, **keywords)
    check_results(case, results)

    position = int(op == "cross_entropy_and_grad")
    result = to_numpy(results[position] if isinstance(results, tuple) else results)
    aliases = [a for a in arrays[:2] if (getattr(a, "dtype", None), a.shape) == (result.dtype, result.shape)]
    in_place = bool(aliases) and rng.random() < 0.5
    out = aliases[rng.integers(len(aliases))] if in_place else views(np.zeros_like(result))
    check_results(case, getattr(ops, op)(*arrays, **keywords, out=out))
    if not in_place:
        views.view(views.host)[...] = to_numpy(out)
        assert to_numpy(views.buffer).tobytes() == views.host.tobytes(), f"{case}: wrote outside out"


@pytest.mark.parametrize("op", registry.OPS)
def test_random_calls(op, numba_backend, request):
    layouts, draws = request.config.getoption("--layouts"), request.config.getoption("--draws")

    @settings(max_examples=layouts, suppress_health_check=list(HealthCheck), phases=["generate"])
    @given(st.integers(0, 2**64))
    def check(seed):
        for draw in range(draws):
            check_random_call(op, numba_backend, [seed, registry.OPS.index(op)], draw)

    check()
