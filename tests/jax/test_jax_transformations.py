"""Transformations on top of each other, against the same program in JAX's own operations, in float64."""

import functools
import pickle

import numpy as np
import pytest
from jax_support import assert_near, device, in_float64, jax, normal  # noqa: F401
from numpy.testing import assert_array_equal

import polyops
from polyops import ops
from polyops.testing import reference

jnp = jax.numpy
pytestmark = pytest.mark.usefixtures("device")

X, WEIGHT = normal(3, 7, 197), 1 + normal(197, seed=1) / 4
LABELS = np.where(normal(3, 7, seed=2) > 1, -100, np.arange(21).reshape(3, 7)).astype(np.int32)


def rms_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def cross_entropy(logits, labels, weight):
    kept = jnp.where(labels >= 0, weight[labels], 0)
    return (
        -(jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.abs(labels)[..., None], -1)[..., 0] * kept).sum()
        / kept.sum()
    )


def our_loss(x, weight, labels):
    return ops.cross_entropy(ops.rms_norm(x, weight), labels)


def their_loss(x, weight, labels):
    return cross_entropy(rms_norm(x, weight), labels, jnp.ones(len(weight)))


def scanned(loss):
    def total(x, weight, labels):
        return jax.lax.scan(lambda so_far, one: (so_far + loss(one[0], weight, one[1]), None), 0.0, (x, labels))[0]

    return total


with_gradients = functools.partial(jax.value_and_grad, argnums=(0, 1))
PROGRAMS = {
    "grad": with_gradients,
    "grad of jit": lambda loss: with_gradients(jax.jit(loss)),
    "grad of checkpoint": lambda loss: with_gradients(jax.checkpoint(loss)),
    "grad of scan": lambda loss: with_gradients(scanned(loss)),
    "vmap of grad": lambda loss: jax.vmap(with_gradients(loss), (0, None, 0)),
    "grad of vmap": lambda loss: with_gradients(lambda *arrays: jax.vmap(loss, (0, None, 0))(*arrays).sum()),
    "an ensemble": lambda loss: lambda x, w, y: jax.vmap(with_gradients(loss), (None, 0, None))(x[0], x[:, 0], y[0]),
    "vmap of vmap": lambda loss: lambda x, w, y: jax.vmap(jax.vmap(loss, (0, None, 0)), (1, None, 1))(x, w, abs(y)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    expected = in_float64(PROGRAMS[name](their_loss), X, WEIGHT, LABELS)
    assert_near(jax.jit(PROGRAMS[name](our_loss))(X, WEIGHT, LABELS), expected)
    assert_near(PROGRAMS[name](our_loss)(*map(jnp.asarray, (X, WEIGHT, LABELS))), expected)


def test_class_weights_under_vmap():
    ours = jax.vmap(jax.value_and_grad(lambda x, weight: ops.cross_entropy(x, LABELS[0], weight=weight)))
    theirs = jax.vmap(jax.value_and_grad(lambda x, weight: cross_entropy(x, LABELS[0], weight)))
    assert_near(jax.jit(ours)(X, abs(X[:, 0])), in_float64(theirs, X, abs(X[:, 0])))


def test_fused_function_keeps_its_own_axes_and_sizes_under_vmap():
    def centred(x, bias, scale=2.0):
        return (x - x.sum(axis=0, keepdims=True) / x.shape[0]) * scale + bias

    def program(function):
        return jax.vmap(with_gradients(lambda x, bias: (function(x, bias) ** 2).sum()), (0, None))

    assert_near(jax.jit(program(polyops.fuse(centred)))(X, WEIGHT), in_float64(program(centred), X, WEIGHT))


def test_jacobian_and_16_bit_gradient():
    assert_near(jax.jacrev(ops.softmax)(jnp.asarray(X[0, 0])), in_float64(jax.jacrev(jax.nn.softmax), X[0, 0]))
    half = jnp.asarray(X, jnp.bfloat16)
    found = jax.jit(jax.grad(lambda x: ops.logsumexp(x, -1, dtype="float32").sum()))(half)
    assert found.dtype == jnp.bfloat16
    assert_near(found, in_float64(jax.nn.softmax, half), 2**-7)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 2e-5), ("bfloat16", 2**-7), ("float16", 2**-10)])
def test_a_scaled_loss_keeps_its_small_gradients(dtype, bound):
    x = jnp.asarray(2 * X, dtype)
    found = jax.jit(jax.grad(lambda x: 30000 * ops.cross_entropy(x, LABELS)))(x)
    expected = in_float64(jax.grad(lambda x: 30000 * cross_entropy(x, LABELS, jnp.ones(197))), x)
    np.testing.assert_allclose(np.float64(found), expected, rtol=bound, atol=2**-24)


def test_a_loss_and_its_gradient_read_the_logits_once():
    program = jax.jit(jax.value_and_grad(lambda x: ops.kl_divergence(x, X[::-1])))
    assert sum("x197x" in line for line in program.lower(X).as_text().splitlines() if "@polyops" in line) == 1
    assert_near(program(X), ops.kl_divergence_and_grad(X, X[::-1]))


def test_results_take_32_bit_dtypes_without_x64():
    integers = np.int32([[1, 2], [3, 6]])
    for name in ("sum", "mean"):
        found = jax.jit(getattr(ops, name), static_argnums=1)(integers, 1)
        assert_array_equal(found, getattr(jnp, name)(integers, 1), strict=True)


def test_empty_arrays():
    assert jax.jit(ops.softmax)(jnp.ones((0, 5))).shape == (0, 5)
    assert jax.jit(jax.vmap(ops.softmax))(jnp.ones((0, 5))).shape == (0, 5)
    assert_array_equal(jax.jit(lambda x: ops.sum(x, 1))(jnp.ones((2, 0))), [0, 0])


def test_long_rows_get_their_workspace_and_threads():
    x = normal(1, 3_000_000)
    assert_array_equal(jax.jit(ops.softmax)(x), ops.softmax(jnp.asarray(x)))


def test_subnormals_are_kept_as_in_an_eager_call():
    assert_array_equal(np.asarray(jax.jit(lambda x: ops.sum(x, -1))(np.full((3, 7, 197), 1e-44, np.float32))) > 0, True)


SEEDS = {
    "key": (lambda: jax.random.key(7), 7),
    "raw key": (lambda: jax.random.PRNGKey(7), 7),
    "rbg key": (lambda: jax.random.key(7, impl="rbg"), 7),
    "both words": (lambda: jnp.uint32([2**32 - 1, 5]), 2**64 - 2**32 + 5),
    "int32": (lambda: jnp.int32(7), 7),
    "negative": (lambda: jnp.int32(-2), 2**64 - 2),
}


def dropped(x, seed, ratio=0.5):
    return np.where(reference.dropout_pattern(x.shape, ratio, seed, 0), x / (1 - ratio), 0)


@pytest.mark.parametrize("name", SEEDS)
def test_seed(name):
    seed, number = SEEDS[name][0](), SEEDS[name][1]

    def drop(x, seed):
        return ops.dropout(x, seed=seed)

    for run in (drop, jax.jit(drop)):
        y, mask = run(jnp.asarray(X), seed)
        assert_array_equal(y, dropped(X, number))
        assert_array_equal(jax.jit(ops.dropout_grad)(X, mask), y)
        assert_array_equal(pickle.loads(pickle.dumps(mask)).to_array(), y != 0)
        assert_array_equal(jax.jit(lambda mask, like: mask.to_array(like))(mask, y), y != 0)


@pytest.mark.parametrize("seed", [2**63 + 5, np.array(2**40 + 5)], ids=["int", "NumPy"])
def test_a_seed_on_the_host_keeps_all_its_bits(seed):
    y, mask = jax.jit(lambda x: ops.dropout(x, seed=seed))(X)
    assert_array_equal(y, dropped(X, int(seed)))
    assert_array_equal(ops.dropout_grad(jnp.asarray(X), mask), y)
    assert_array_equal(jax.jit(ops.dropout_grad)(X, ops.dropout(jnp.asarray(X), seed=seed)[1]), y)


@pytest.mark.parametrize(
    "shape", [(5,), (3, 197), *(pytest.param(one, marks=pytest.mark.slow) for one in [(), (4, 3), (70,)])], ids=str
)
def test_vmap_draws_each_example_as_a_call_of_its_own(shape):
    x, keys = normal(37, *shape), jax.vmap(jax.random.key)(jnp.arange(37))
    drop = jax.jit(jax.vmap(lambda x, key: ops.dropout(x, seed=key)[0]))
    assert_array_equal(drop(x, keys), [dropped(one, number) for number, one in enumerate(x)])
    if shape:
        probabilities = in_float64(jax.nn.softmax, x[0])
        fused = jax.jit(jax.vmap(lambda key: ops.softmax_dropout(x[0], 0.5, seed=key)[0]))
        assert_near(fused(keys), np.stack([dropped(probabilities, number) for number in range(37)]))


@pytest.mark.parametrize("name", SEEDS)
def test_sample_draws_the_eager_tokens(name):
    seed, number = SEEDS[name][0](), SEEDS[name][1]

    def draw(x, seed, offset, temperature):
        return ops.sample(x, temperature=temperature, top_k=20, seed=seed, offset=offset)

    for run in (draw, jax.jit(draw)):
        assert_array_equal(run(jnp.asarray(X), seed, 3, 0.5), draw(X, number, 3, 0.5).astype(np.int32), strict=True)


def test_sample_with_a_seed_for_each_row_or_example():
    def draw(x, seed):
        return ops.sample(x, temperature=1.0, top_k=20, seed=seed, offset=np.array(0))

    seeds = np.arange(21).reshape(3, 7) + 2**40
    assert_array_equal(jax.jit(lambda x: draw(x, seeds))(X), draw(X, seeds))
    keys = jax.vmap(jax.random.key)(jnp.arange(7))
    assert_array_equal(jax.jit(draw)(X[0], keys), draw(X[0], np.arange(7)))
    assert_array_equal(jax.jit(jax.vmap(draw, (None, 0)))(X[0], keys), [draw(X[0], seed) for seed in range(7)])
    with pytest.raises(ValueError, match="may be a raw key or a seed for each row"):
        draw(jnp.ones((2, 5)), jax.random.PRNGKey(0))


def test_choices_are_constants_under_grad():
    def ours(x):
        ids, logprob = ops.sample(x, top_k=1, seed=0, return_logprob=True)
        return (logprob * ids).sum() + (ops.top_k(x, 3)[0] ** 2).sum() * ops.argmax(x)

    def theirs(x):
        logprob = jax.nn.log_softmax(x).max(-1)
        return (logprob * x.argmax(-1)).sum() + (jax.lax.top_k(x, 3)[0] ** 2).sum() * x.argmax()

    assert_near(jax.jit(jax.vmap(jax.value_and_grad(ours)))(X), in_float64(jax.vmap(jax.value_and_grad(theirs)), X))


def test_dropout_has_second_derivatives():
    def cubes(x):
        return (ops.dropout(x, seed=3)[0] ** 3).sum()

    assert_near(jax.jit(jax.grad(lambda x: jax.grad(cubes)(x).sum()))(X), 24 * dropped(X, 3))


def test_a_label_out_of_range_gives_nan_in_its_row():
    losses = jax.jit(lambda x, y: ops.cross_entropy(x, y, reduction="none"))(X, np.where(LABELS == 3, 10**9, LABELS))
    assert_array_equal(np.isnan(losses), LABELS == 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.dropout(x), polyops.StateError, "dropout: seed=None would freeze"),
        (lambda x: ops.sample(x), polyops.StateError, "seed=None would freeze"),
        (lambda x: ops.dropout(jnp.asarray(X)), polyops.StateError, "seed=None would freeze"),
        (lambda x: polyops.layers.Dropout(seed=1).forward(x), polyops.StateError, "one pattern for ever"),
        (lambda x: ops.dropout(x, x.mean(), seed=1), TypeError, "dropout: ratio is traced"),
        (lambda x: ops.softmax(x, scale=x.mean()), TypeError, "softmax: scale is traced"),
        (lambda x: ops.softmax(x, 3), polyops.AxisError, "softmax: axis=3"),
        (lambda x: ops.softmax(x, out=x), ValueError, "immutable"),
        (lambda x: ops.softmax(x, backend="cudnn"), ValueError, "the backend is 'numba'"),
        (lambda x: ops.cross_entropy(x, LABELS + 500), ValueError, "cross_entropy: labels holds"),
        (jax.grad(lambda x: ops.cross_entropy(x, jax.nn.softmax(x))), ValueError, "no gradient for labels"),
        (jax.grad(lambda x: jax.grad(ops.logsumexp)(x).sum()), ValueError, "logsumexp_grad: .* second derivative"),
        (lambda x: jax.jvp(ops.softmax, [x], [x]), TypeError, "forward-mode"),
        (lambda x: jax.hessian(ops.logsumexp)(x[0, 0]), (TypeError, ValueError), "forward-mode|second derivative"),
    ],
)
def test_refusals_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        jax.jit(call)(X)
