"""Each op of the registry under jit, vmap and grad."""

from dataclasses import replace

import numpy as np
import pytest
from jax_support import assert_near, device, jax  # noqa: F401
from op_marks import every_op

from polyops.core import registry
from polyops.masks import DropoutMask
from polyops.testing.cases import make_case, takes_axis
from polyops.testing.parity import SHAPES, check_results

pytestmark = pytest.mark.usefixtures("device")


class Called:
    """A sample as a function of its arrays, positional or not, that returns only arrays."""

    def __init__(self, op, shape=(3, 7, 197), axis=-1, dtype="float32", seed=0, options=True):
        self.case = make_case(op, shape, axis, np.dtype(dtype), np.random.default_rng(seed), options)
        self.arrays = []
        self.case.arguments(self.arrays.append)

    def case_of(self, arrays):
        """The sample, with these in place of its arrays."""
        remaining, case = iter(arrays), self.case
        positional = [next(remaining) for _ in case.arrays]
        keywords = {
            name: next(remaining) if isinstance(one, np.ndarray) else one for name, one in case.keywords.items()
        }
        return replace(case, arrays=positional, keywords=keywords)

    def __call__(self, *arrays):
        remaining = iter(arrays)
        positional, keywords = self.case.arguments(lambda array: next(remaining))
        results = registry.function_of(self.case.op)(*positional, **keywords)
        results = results if isinstance(results, tuple) else (results,)
        return tuple(one for one in results if one is not None and not isinstance(one, DropoutMask))


def shapes_for(op, request):
    shapes = SHAPES if request.config.getoption("--slow") else SHAPES[1:2]
    return [(shape, axis) for shape, axis in shapes if takes_axis(op, shape, axis)]


@pytest.mark.parametrize("op", every_op())
def test_jit_agrees_with_the_reference_and_has_the_eager_bits(op, request):
    for shape, axis in shapes_for(op, request):
        call = Called(op, shape, axis)
        with jax.enable_x64(True):
            results, eager = jax.jit(call)(*call.arrays), call(*map(jax.numpy.asarray, call.arrays))
        check_results(call.case, results)
        for found, expected in zip(results, eager, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("op", every_op(("rope",)))
def test_vmap_over_any_arrays_is_a_loop(op, request):
    is_thorough = request.config.getoption("--slow")
    for shape, axis in [*shapes_for(op, request), *[((70,), -1)] * is_thorough]:
        examples = [Called(op, shape, axis, seed=seed) for seed in range(3)]
        call, count = examples[0], len(examples[0].arrays)
        subsets = [range(count), *([position] for position in range(count) if count > 1 and is_thorough)]
        for mapped in subsets:
            each = [[(one if i in mapped else call).arrays[i] for i in range(count)] for one in examples]
            stacked = [np.stack([one[i] for one in each], -1) if i in mapped else call.arrays[i] for i in range(count)]
            with jax.enable_x64(True):
                found = jax.jit(jax.vmap(call, [-1 if i in mapped else None for i in range(count)]))(*stacked)
            for number, arrays in enumerate(each):
                check_results(call.case_of(arrays), tuple(np.asarray(result)[number] for result in found))


DIFFERENTIABLE = [one for one in every_op(("softmax", "sum")) if registry.OPS[one.values[0]].gradient]


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_grad_agrees_with_finite_differences(op):
    call, rng = Called(op, (37, 5), dtype="float64"), np.random.default_rng(1)
    x, *others = call.arrays
    upstream, step = [rng.standard_normal(np.shape(one)) for one in call(*call.arrays)], rng.standard_normal(x.shape)

    def loss(x):
        results = zip(call(x, *others), upstream, strict=True)
        return sum((jax.numpy.where(jax.numpy.isfinite(one), one, 0) * weight).sum() for one, weight in results)

    with jax.enable_x64(True):
        expected = (loss(x + 1e-6 * step) - loss(x - 1e-6 * step)) / 2e-6
        for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
            np.testing.assert_allclose((gradient(x) * step).sum(), expected, rtol=1e-6)
