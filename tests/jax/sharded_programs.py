"""Run by test_jax_sharding.py, in a process that has four CPU devices."""

import functools

import numpy as np
import pytest
from jax_support import assert_near, in_float64, jax, normal
from test_jax_every_op import Called
from test_jax_transformations import dropped, our_loss, rms_norm, their_loss, with_gradients

from polyops import ops
from polyops.core import registry

P, AxisType = jax.P, jax.sharding.AxisType
X, WEIGHT, LABELS = normal(4, 6, 198), 1 + normal(198, seed=1) / 4, np.arange(24, dtype=np.int32).reshape(4, 6)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request):
    return jax.make_mesh((2, 2), ("a", "b"), (request.param,) * 2)


def placed(mesh, *spec):
    shardings = [jax.NamedSharding(mesh, one) for one in (P(*spec), P(), P(*spec[:2]))]
    return jax.device_put((X, WEIGHT, LABELS), tuple(shardings))


@pytest.mark.parametrize("spec", [("a", "b"), *map(slow, [("a",), (("b", "a"),), ("a", None, "b")])], ids=str)
def test_sharded_input(mesh, spec):
    expected, arrays = in_float64(with_gradients(their_loss), X, WEIGHT, LABELS), placed(mesh, *spec)
    assert_near(jax.jit(with_gradients(our_loss))(*arrays), expected)
    with jax.set_mesh(mesh):
        assert_near(jax.jit(with_gradients(our_loss))(*arrays), expected)
    assert_near(ops.rms_norm(*arrays[:2]), in_float64(rms_norm, X, WEIGHT))


@pytest.mark.slow
def test_rows_stay_where_they_are(mesh):
    def block(x, weight):
        y = ops.softmax(ops.rms_norm(x, weight), causal=True)
        return (ops.dropout(y, seed=jax.random.key(5))[0] ** 2).sum()

    x, weight, _ = placed(mesh, "a", "b")
    program = jax.jit(with_gradients(block))
    assert "all-gather" not in program.lower(x, weight).compile().as_text()
    assert_near(found := program(x, weight), program(X, WEIGHT))
    assert found[1][0].sharding.is_equivalent_to(x.sharding, 3)
    np.testing.assert_array_equal(ops.dropout(x, seed=5)[0], dropped(X, 5))


@pytest.mark.slow
@pytest.mark.parametrize("spec", [("a", "b"), (None, "a", "b")], ids=str)
def test_choices_do_not_depend_on_the_sharding(mesh, spec):
    def choose(x):
        return ops.sample(x, seed=1), ops.top_k(x, 3), ops.argmax(x, -1)

    assert_near(jax.jit(choose)(placed(mesh, *spec)[0]), choose(X), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "value"), [("jax_enable_x64", True), ("jax_use_shardy_partitioner", False)])
def test_other_settings(setting, value):
    arrays = placed(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2), "a")
    expected = in_float64(with_gradients(their_loss), X, WEIGHT, LABELS)
    with jax.enable_x64(True):
        assert_near(jax.jit(with_gradients(our_loss))(*arrays), expected)
    jax.config.update(setting, value)
    try:
        assert_near(jax.jit(with_gradients(our_loss))(*arrays), expected)
    finally:
        jax.config.update(setting, not value)


@pytest.mark.slow
@pytest.mark.parametrize("op", registry.OPS)
def test_every_op_with_every_axis_sharded(op):
    mesh, call = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2), Called(op, (4, 6, 70))
    for spec in (("a", "b"), (None, "a", "b")):
        first = jax.device_put(call.arrays[0], jax.NamedSharding(mesh, P(*spec)))
        assert_near(jax.jit(call)(first, *call.arrays[1:]), jax.jit(call)(*call.arrays))


def test_a_program_with_no_arguments(mesh):
    with jax.set_mesh(mesh):
        found = jax.jit(lambda: ops.rms_norm(jax.numpy.asarray(X), WEIGHT))()
    assert_near(found, in_float64(rms_norm, X, WEIGHT))


@pytest.mark.slow
def test_vmap_over_a_sharded_axis(mesh):
    def program(loss):
        return jax.vmap(with_gradients(loss), (0, None, 0))

    assert_near(jax.jit(program(our_loss))(*placed(mesh, "a")), in_float64(program(their_loss), X, WEIGHT, LABELS))


@pytest.mark.parametrize("manual", [{"a", "b"}, slow({"a"})], ids=len)
def test_shard_map_sums_the_gradient_of_a_shared_weight(mesh, manual, request):
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P("a"), P(), P("a")), out_specs=P(), axis_names=manual)
    def loss(x, weight, labels):
        return jax.lax.pmean(our_loss(x, weight, labels), "a")

    expected = in_float64(with_gradients(their_loss), X, WEIGHT, LABELS)
    with jax.set_mesh(mesh):
        assert_near(jax.jit(with_gradients(loss))(*placed(mesh, "a")), expected)
        if len(manual) == 2 and request.config.getoption("--slow"):  # without jit, each operation is compiled
            assert_near(with_gradients(loss)(*placed(mesh, "a")), expected)


def test_a_seed_that_varies_makes_the_result_vary(mesh):
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P(), out_specs=P("a"))
    def drop(x):
        return ops.dropout(x, seed=jax.lax.axis_index("a"))[0]

    x, both = placed(mesh)[0], np.concatenate([dropped(X, 0), dropped(X, 1)])
    np.testing.assert_array_equal(jax.jit(drop)(x), both)
    with jax.set_mesh(mesh):
        assert_near(jax.jit(jax.grad(lambda x: drop(x).sum()))(x), (dropped(X, 0) + dropped(X, 1)) / X)
