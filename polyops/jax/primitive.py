"""One JAX primitive, which runs any problem. Its types, batching and lowering all follow from the problem."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from polyops.core import dtypes, threads
from polyops.core.errors import ArgumentError, naming
from polyops.core.problem import Problem
from polyops.dispatch.steps import steps_of
from polyops.jax import problems, sharding, wide
from polyops.jax.runtime import process, recording


@dataclass(frozen=True, repr=False)
class Site:
    """A call in a program. Its arrays are the problem's inputs. `identity` stands for the problem in caches."""

    name: str
    identity: Hashable
    scalars: tuple[Any, ...]
    problem: Problem = field(compare=False)

    def __repr__(self) -> str:
        return self.name


polyops_p = Primitive("polyops")
polyops_p.multiple_results = True


def bind(site: Site, arrays: Sequence[Any]) -> list[Any]:
    run = functools.partial(polyops_p.bind, site=site)
    return sharding.with_explicit_types(site.problem, run, sharding.varying_alike(arrays))


def _result_types(*inputs: Any, site: Site) -> list[Any]:
    like = inputs[0] if inputs else jax.typeof(0)
    return [
        like.update(
            shape=result.shape,
            dtype=jax.dtypes.canonicalize_dtype(dtypes.to_numpy(result.dtype)),
            weak_type=False,
            sharding=like.sharding.update(spec=jax.P(*[None] * len(result.shape))),
        )
        for result in site.problem.results
    ]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, site: Site) -> tuple[list[Any], list[int]]:
    arrays = [one if axis is None else jax.numpy.moveaxis(one, axis, 0) for one, axis in zip(arrays, axes, strict=True)]
    mapped = {position: arrays[position] for position, axis in enumerate(axes) if axis is not None}
    shared = frozenset(operand.name for position, operand in enumerate(site.problem.inputs) if position not in mapped)
    if problems.can_batch(site.problem, shared):
        size = len(next(iter(mapped.values())))
        problem = problems.batched(site.problem, size, shared)
        results = bind(replace(site, identity=(site.identity, size, tuple(mapped)), problem=problem), arrays)
    else:
        results = jax.lax.map(lambda own: bind(site, [own.get(i, one) for i, one in enumerate(arrays)]), mapped)
    return results, [0] * len(results)


def _differentiate(arrays: Sequence[Any], tangents: Sequence[Any], *, site: Site) -> tuple[list[Any], list[Any]]:
    """An op that has a gradient never gets here. Integers, such as drawn tokens, need none."""
    if any(result.dtype in dtypes.FLOATS for result in site.problem.results):
        raise ArgumentError(
            f"{site.name}: JAX asked for a derivative of this op, which has none. Gradients are differentiable only "
            "where the op is linear: for a second derivative use JAX's own function, or else jax.lax.stop_gradient"
        )
    results = polyops_p.bind(*arrays, site=site)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _custom_calls(site: Site, platform: str, is_partitioned: bool, *arrays: Any) -> list[Any]:
    whole = replace(site.problem, threads=threads.get_num_threads())
    values = {operand.name: wide.stored(array) for operand, array in zip(whole.inputs, arrays, strict=True)}

    def run(step: Problem, inputs: Sequence[Any]) -> list[Any]:
        return recording.custom_call(step, site.scalars, platform, inputs, [*map(wide.stored_type, step.results)])

    for step in steps_of(whole):
        inputs = [values[operand.name].reshape(wide.stored_type(operand).shape) for operand in step.inputs]
        if is_partitioned:
            results = sharding.partitioned(step, run, inputs, process.key_of((step, site.scalars)))
        else:
            results = run(step, inputs)
        values |= {operand.name: result for operand, result in zip(step.results, results, strict=True)}
    return [wide.loaded(values[result.name], result) for result in whole.results]


def _lower(platform: str, context: Any, *values: Any, site: Site) -> Any:
    # Under shard_map, the shapes are one device's already.
    is_partitioned = getattr(context.module_context.axis_context, "num_devices", 1) > 1
    # XLA calls the partitioner on a thread of its own, where a `with jax.enable_x64()` would not hold.
    is_partitioned &= jax.enable_x64.value == jax.enable_x64.get_global()
    run = functools.partial(_custom_calls, site, platform, is_partitioned)
    with naming(site.name):
        return mlir.lower_fun(run, multiple_results=True)(context, *values)


polyops_p.def_impl(functools.partial(xla.apply_primitive, polyops_p))
polyops_p.def_abstract_eval(_result_types)
batching.primitive_batchers[polyops_p] = _batch
ad.primitive_jvps[polyops_p] = _differentiate
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(polyops_p, functools.partial(_lower, _platform), _platform)
prim_requires_devices_during_lowering.add(polyops_p)  # as custom_partitioning does, which the lowering uses
