"""A call that JAX must see as part of its program: validated at once, and recorded with its gradient."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

from polyops.arrays import library_of
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.dispatch import launching
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call, Plan
from polyops.dispatch.parts import in_steps
from polyops.dispatch.planning import infos_of
from polyops.jax import gradients, primitive, sharding, wide

with jax.core.eval_context():
    _EAGER = find_top_trace(())


def is_transforming() -> bool:
    """Whether this thread is under jit, grad, vmap or the like."""
    return find_top_trace(()) is not _EAGER


def is_needed(arrays: Arrays) -> bool:
    """Whether only XLA can run a call on these arrays."""
    return is_transforming() or any(isinstance(one, jax.Array) and one.sharding.num_devices > 1 for one in arrays)


def _on_host(array: Any) -> Any:
    """As it is if it is JAX's, and else as NumPy's."""
    if array is None or isinstance(array, jax.Array):
        return array
    library = library_of(array)
    if library.name != "NumPy":
        raise ArgumentTypeError(f"a {library.name} array cannot join a JAX program: convert it with jax.numpy.asarray")
    return np.asarray(library.direct(array))


def _hashable(option: Any) -> Hashable:
    if isinstance(option, list | tuple):
        return tuple(map(_hashable, option))
    return _hashable(option.tolist()) if hasattr(option, "tolist") and not isinstance(option, type) else repr(option)


def _kernel(call: Call) -> Plan:
    def plan(arrays: Arrays, out: None, scalars: Arrays) -> Any:
        problem = call.op.problem(infos := infos_of(arrays), call.options)
        site = primitive.Site(call.op.name, (call.op, _hashable(call.options), tuple(infos)), scalars, problem)
        results = primitive.bind(site, [arrays[operand.source or 0] for operand in problem.inputs])
        return results[0] if len(results) == 1 else tuple(results)

    return plan


def _without_gradient(call: Call, scalars: Arrays, *arrays: Any) -> Any:
    if not is_needed(arrays):  # grad without jit evaluates an op on plain arrays
        return dispatch(call, arrays, None, scalars)
    return in_steps(call, infos_of(arrays), _kernel)(arrays, None, scalars)


def _as_operand(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return wide.from_host(array)
    return jax.random.clone(array) if wide.is_key(array) else array  # a gradient reuses its key on purpose


def _stage(call: Call, arrays: Arrays, out: None, scalars: Arrays) -> Any:
    given = {position: _as_operand(array) for position, array in enumerate(arrays) if array is not None}
    present = dict(zip(given, sharding.varying_alike([*given.values()]), strict=True))
    run: Callable[..., Any] = functools.partial(_without_gradient, call, scalars)
    run = gradients.differentiable(call, scalars, run) if call.op.gradient else run
    if jax.sharding.get_abstract_mesh().manual_axes:  # without jit, shard_map refuses a custom_vjp with symbolic zeros
        run = jax.jit(run)
    return run(*map(present.get, range(len(arrays))))


def staged(call: Call, arrays: Arrays, scalars: Arrays) -> Any:
    if call.device is not None or call.backend not in (None, "numba"):
        raise ArgumentError("in a JAX program, JAX chooses the device, and the backend is 'numba'")
    arrays = tuple(map(_on_host, arrays))
    problem = call.op.problem(infos_of(arrays), call.options)
    return launching.checking_values(problem, arrays, functools.partial(_stage, call))(arrays, None, scalars)
