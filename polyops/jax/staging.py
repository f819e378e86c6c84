"""A call that JAX must see as part of its program: validated at once, and recorded with its gradient."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import find_top_trace

from polyops.arrays import library_of
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.dispatch import launching
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call, Plan
from polyops.dispatch.parts import in_steps
from polyops.dispatch.planning import infos_of
from polyops.jax import primitive, sharding, wide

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


def _as_tuple(results: Any) -> Arrays:
    return results if type(results) is tuple else (results,)


def _kernel(call: Call) -> Plan:
    def plan(arrays: Arrays, out: None, scalars: Arrays) -> Any:
        problem = call.op.problem(infos := infos_of(arrays), call.options)
        site = primitive.Site(call.op.name, (call.op, _hashable(call.options), tuple(infos)), scalars, problem)
        results = primitive.bind(site, [arrays[operand.source or 0] for operand in problem.inputs])
        return results[0] if len(results) == 1 else tuple(results)

    return plan


def _without_gradient(call: Call, arrays: Arrays, scalars: Arrays) -> Any:
    return in_steps(call, infos_of(arrays), _kernel)(arrays, None, scalars)


@jax.tree_util.register_static
class _Tracked(dict[int, Any]):
    """The type of each array that needs a gradient, by its position."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def _with_gradient(call: Call, arrays: Arrays, scalars: Arrays) -> Any:
    backward = call.op.backward

    @jax.custom_vjp
    def op(*arrays: Any) -> Any:
        return _without_gradient(call, arrays, scalars) if is_needed(arrays) else dispatch(call, arrays, None, scalars)

    def forward(*primals: Any) -> tuple[Any, Any]:
        arrays = tuple(one and one.value for one in primals)
        tracked = _Tracked({i: jax.typeof(one.value) for i, one in enumerate(primals) if one and one.perturbed})
        for position in [
            position for position, aval in tracked.items() if not jax.dtypes.issubdtype(aval.dtype, np.floating)
        ]:
            del tracked[position]
        for position in tracked.keys() - backward.differentiable:
            name = call.op.arrays[position]
            raise ArgumentError(
                f"{call.op.name}: there is no gradient for {name}: pass it through jax.lax.stop_gradient"
            )
        results = op(*arrays)
        return results, (tracked, backward.saved(arrays, _as_tuple(results), backward.wanted([*tracked])[0]))

    def pull_back(residuals: Any, cotangents: Any) -> Arrays:
        tracked, saved = residuals
        upstream = tuple(None if _is_zero(one) else one for one in _as_tuple(cotangents))
        if not tracked or all(one is None for one in upstream):
            return (None,) * len(call.op.arrays)
        wanted, positions = backward.wanted([*tracked])
        operands = backward.arrays(saved, upstream, _zero_like)
        results = _as_tuple(dispatch(backward.call(call, wanted), operands, None, scalars))
        gradients = {
            position: sharding.typed_like(results[source].astype(aval.dtype), aval)
            for (position, aval), source in zip(tracked.items(), positions, strict=True)
        }
        return tuple(map(gradients.get, range(len(call.op.arrays))))

    op.defvjp(forward, pull_back, symbolic_zeros=True)
    return op(*arrays)


def _is_zero(cotangent: Any) -> bool:
    return isinstance(cotangent, SymbolicZero) or cotangent.dtype == jax.dtypes.float0


def _zero_like(upstream: Arrays) -> Any:
    return jax.numpy.zeros((), next(one for one in upstream if one is not None).dtype)


def _stage(call: Call, arrays: Arrays, out: None, scalars: Arrays) -> Any:
    given = {
        i: wide.from_host(one) if type(one) is np.ndarray else one for i, one in enumerate(arrays) if one is not None
    }
    present = dict(zip(given, sharding.varying_alike([*given.values()]), strict=True))
    run = functools.partial(_with_gradient if call.op.gradient else _without_gradient, call, scalars=scalars)
    if jax.sharding.get_abstract_mesh().manual_axes:  # without jit, shard_map refuses a custom_vjp with symbolic zeros
        run = jax.jit(run)
    return run(tuple(map(present.get, range(len(arrays)))))


def staged(call: Call, arrays: Arrays, scalars: Arrays) -> Any:
    if call.device is not None or call.backend not in (None, "numba"):
        raise ArgumentError("in a JAX program, JAX chooses the device, and the backend is 'numba'")
    arrays = tuple(map(_on_host, arrays))
    problem = call.op.problem(infos_of(arrays), call.options)
    return launching.checking_values(problem, arrays, functools.partial(_stage, call))(arrays, None, scalars)
