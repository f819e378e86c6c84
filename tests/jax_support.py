"""What the tests of the JAX front end share."""

import os

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests use the GPU too
jax = pytest.importorskip("jax")

PLATFORMS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=PLATFORMS)
def device(request):
    """Makes it JAX's default."""
    with jax.default_device(chosen := jax.devices(request.param)[0]):
        yield chosen


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_near(found, expected, bound=2e-5):
    """For trees of arrays. The error is relative to each value plus the array's typical one."""
    for one, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        one, wanted = np.asarray(one, np.float64), np.asarray(wanted, np.float64)
        typical = abs(np.where(np.isfinite(wanted), wanted, 0)).mean() if wanted.size else 0
        np.testing.assert_allclose(one, wanted, rtol=bound, atol=bound * typical, strict=True)


def in_float64(function, *arguments):
    """`function`, which is written in JAX's own operations, as a reference."""

    def widened(array):
        return np.asarray(array, np.float64) if jax.dtypes.issubdtype(array.dtype, np.floating) else array

    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(widened, arguments)))
