"""Arrays that lie on several devices: their types, and how XLA is to divide a problem among them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from polyops.core.problem import Operand, Problem, Role
from polyops.jax import problems, wide

_NO_MESH = jax.sharding.AbstractMesh((), ())

Names = tuple[str, ...]  # of a mesh's axes
Run = Callable[[Problem, Sequence[Any]], list[Any]]


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under shard_map: each as varying along every mesh axis that any does. A weight's gradient is then summed."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - axes)) for axes in own]
    return [jax.lax.pcast(one, axes, to="varying") if axes else one for one, axes in zip(arrays, missing, strict=True)]


def _full_dims(problem: Problem, operand: Operand) -> problems.Dims:
    """With None also where the operand has a size of its own, as the highest k of a row have."""
    pairs = zip(problems.dims_of(problem, operand), operand.shape, strict=True)
    return tuple(axis if axis is not None and size == problem.shape[axis] else None for axis, size in pairs)


def _mesh_axes(problem: Problem, specs: Sequence[Any], allowed: Sequence[int], mesh: Any) -> dict[int, Names]:
    """For those of the problem's axes, how the first operand that is sharded along each has it."""
    chosen: dict[int, Names] = {}
    for operand, spec in zip(problem.operands, specs, strict=False):
        for axis, entry in zip(_full_dims(problem, operand), spec, strict=False):
            names = (entry,) if isinstance(entry, str) else tuple(entry or ())
            is_new = names and axis not in chosen and set(names).isdisjoint(itertools.chain(*chosen.values()))
            if is_new and axis is not None and axis in allowed and problem.shape[axis] % _count(mesh, names) == 0:
                chosen[axis] = names
    return chosen


def _count(mesh: Any, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _sharding(problem: Problem, operand: Operand, mesh: Any, chosen: dict[int, Names]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*map(chosen.get, _full_dims(problem, operand))))  # type: ignore[arg-type]


def with_explicit_types(problem: Problem, run: Callable[..., list[Any]], arrays: Sequence[Any]) -> list[Any]:
    """`run(*arrays)`. Where a mesh has explicit axes, results are typed as sharded along the axes that inputs are."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return run(*arrays)
    chosen = _mesh_axes(problem, [sharding.spec for sharding in shardings], range(len(problem.shape)), mesh)
    results = [_sharding(problem, result, mesh, chosen) for result in problem.results]
    return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=results)(*arrays)


def typed_like(array: Any, like: Any) -> Any:
    """With the dtype and the explicit sharding of the abstract value `like`."""
    array = array.astype(like.dtype)
    return array if jax.typeof(array).sharding.spec == like.sharding.spec else jax.reshard(array, like.sharding)


def _rule(problem: Problem) -> str:
    """In Shardy's notation, by which a sharding spreads from each operand to the others."""
    unique = (f"own{number}" for number in itertools.count())

    def factors(operand: Operand) -> str:
        dims = (*_full_dims(problem, operand), None)[: wide.stored_type(operand).ndim]
        return " ".join(next(unique) if axis is None else f"axis{axis}" for axis in dims)

    return f"{', '.join([*map(factors, problem.inputs), 'name'])} -> {', '.join(map(factors, problem.results))}"


def _on_each_device(problem: Problem, run: Run, mesh: Any, chosen: dict[int, Names], *arrays: Any) -> tuple[Any, ...]:
    counts = {axis: _count(mesh, names) for axis, names in chosen.items()}
    # Where a share starts is among a launch's constants, so each start that the formula would notice has a branch.
    indexed = sorted(problems.indexed_axes(problem).intersection(chosen))
    places = [dict(zip(indexed, place, strict=True)) for place in np.ndindex(*(counts[axis] for axis in indexed))]
    branches = [functools.partial(run, problems.share(problem, counts, place)) for place in places]
    with jax.sharding.use_abstract_mesh(_NO_MESH):  # the caller's explicit axes would mark a psum's addition as sharded
        number = jax.lax.axis_index(tuple(name for axis in indexed for name in chosen[axis])) if indexed else 0
        pairs = zip(jax.lax.switch(number, branches, arrays[:-1]), problem.results, strict=True)
        every_name = tuple(itertools.chain(*chosen.values()))
        return tuple(jax.lax.psum(one, every_name) if operand.role is Role.COLUMN else one for one, operand in pairs)


def partitioned(problem: Problem, run: Run, arrays: Sequence[Any], name: int) -> list[Any]:
    """`run(problem, arrays)`, with each device taking the rows that it holds. XLA gathers any other axis.

    `name` tells this problem from others. JAX can leave the partitioner out of the key of its compilation cache.
    """

    def partition(mesh: Any, inputs: Any, results: Any) -> Any:
        if mesh.empty:  # no argument of the program names a mesh, so every device does all the work
            mesh, specs = jax.sharding.Mesh(list(inputs[-1].sharding.device_set), "devices"), []
        else:
            specs = [one.sharding.spec if one.sharding else () for one in (*inputs[:-1], *results)]
        chosen = _mesh_axes(problem, specs, problems.divisible_axes(problem), mesh)
        wanted = [_sharding(problem, operand, mesh, chosen) for operand in problem.operands]
        count, on_device = len(problem.inputs), functools.partial(_on_each_device, problem, run, mesh, chosen)
        return mesh, on_device, tuple(wanted[count:]), (*wanted[:count], NamedSharding(mesh, jax.P()))

    whole = custom_partitioning(lambda *arrays: tuple(run(problem, arrays[:-1])))
    # Shardy follows the rule. The older partitioner asks the function, and aborts if there is none.
    whole.def_partition(partition, lambda *arguments: partition(*arguments)[2], sharding_rule=_rule(problem))
    return list(whole(*arrays, jax.numpy.asarray(np.array([name], np.uint64).view(np.uint32))))
