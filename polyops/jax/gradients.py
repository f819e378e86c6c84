"""Gives JAX a call's gradient, as its op's `Gradient` says."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from polyops.core.errors import ArgumentError
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call
from polyops.dispatch.planning import infos_of
from polyops.jax import sharding


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["saved", "unscaled"], meta_fields=["tracked", "types"]
)
@dataclass
class _Residuals:
    tracked: tuple[int, ...]  # the positions of the arrays that need a gradient
    types: tuple[Any, ...]  # and their abstract values
    saved: Arrays = ()
    unscaled: Any = None  # in place of those, a loss's gradient for an upstream gradient of 1


def _as_tuple(results: Any) -> Arrays:
    return results if type(results) is tuple else (results,)


def _is_zero(cotangent: Any) -> bool:
    return isinstance(cotangent, SymbolicZero) or cotangent.dtype == jax.dtypes.float0


def _zero_like(upstream: Arrays) -> Any:
    return jax.numpy.zeros((), next(one for one in upstream if one is not None).dtype)


def _takes_one_read(call: Call, arrays: Arrays) -> bool:
    """Whether to take a loss and its gradient from one read. XLA then drops the usual product with 1.

    Outside jit that product would be a pass of its own.
    A float16 gradient would have vanished before a loss scale reached it.
    """
    if not isinstance(arrays[0], jax.core.Tracer) or arrays[0].dtype == np.float16:
        return False
    return not call.op.problem(infos_of(arrays), call.options).results[0].shape


def _forward(call: Call, op: Callable[..., Any], *primals: Any) -> tuple[Any, _Residuals]:
    backward, arrays = call.op.backward, tuple(primal and primal.value for primal in primals)
    perturbed = [position for position, primal in enumerate(primals) if primal and primal.perturbed]
    tracked = tuple(position for position in perturbed if jax.dtypes.issubdtype(arrays[position].dtype, np.floating))
    if lost := [call.op.arrays[position] for position in tracked if position not in backward.differentiable]:
        raise ArgumentError(
            f"{call.op.name}: there is no gradient for {lost[0]}: pass it through jax.lax.stop_gradient"
        )
    types = tuple(jax.typeof(arrays[position]) for position in tracked)
    if tracked and (with_loss := backward.gradient.with_loss) and _takes_one_read(call, arrays):
        both = backward.call(call)._replace(op=with_loss)
        operands = backward.arrays(backward.saved(arrays, ()), (None,), _zero_like)
        loss, gradient = dispatch(both, operands, None, (1.0,))
        return loss.astype(call.option("dtype") or loss.dtype), _Residuals(tracked, types, unscaled=gradient)
    results = op(*arrays)
    return results, _Residuals(tracked, types, backward.saved(arrays, _as_tuple(results), backward.wanted(tracked)[0]))


def _backward(call: Call, scalars: Arrays, residuals: _Residuals, cotangents: Any) -> Arrays:
    backward, upstream = call.op.backward, tuple(None if _is_zero(one) else one for one in _as_tuple(cotangents))
    gradients: list[Any] = [None] * len(call.op.arrays)
    if not residuals.tracked or all(one is None for one in upstream):
        return tuple(gradients)
    wanted, sources = backward.wanted(residuals.tracked)
    if residuals.unscaled is None:
        operands = backward.arrays(residuals.saved, upstream, _zero_like)
        results = _as_tuple(dispatch(backward.call(call, wanted), operands, None, scalars))
    else:
        wide_dtype = np.float64 if residuals.unscaled.dtype == np.float64 else np.float32
        results = (residuals.unscaled.astype(wide_dtype) * cotangents.astype(wide_dtype),)
    for position, like, source in zip(residuals.tracked, residuals.types, sources, strict=True):
        gradients[position] = sharding.typed_like(results[source], like)
    return tuple(gradients)


def differentiable(call: Call, scalars: Arrays, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, which takes the call's arrays."""
    op = jax.custom_vjp(lambda *arrays: run(*arrays))
    forward, backward = functools.partial(_forward, call, op), functools.partial(_backward, call, scalars)
    op.defvjp(forward, backward, symbolic_zeros=True)
    return op
