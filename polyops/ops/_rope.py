"""The rotary position embedding and its gradient."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyops.core import shapes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import DTypeLike
from polyops.core.errors import ArgumentError
from polyops.core.problem import Operand, Problem
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Axes, Gradient, Op
from polyops.ops import _traced
from polyops.ops._samples import Sample, Sampler
from polyops.ops._traced import as_float, optional, with_dtype


def _rotated(x: Any, cos: Any, sin: Any, dtype: DTypeLike = None) -> Any:
    first, second = np.split(as_float(x), 2, axis=-1)
    return with_dtype(as_float(x) * cos + np.concatenate([-second, first], axis=-1) * sin, x, dtype)


def _check(x: Operand, cos: Operand, sin: Operand) -> None:
    if not x.shape or x.shape[-1] % 2:
        raise ArgumentError(f"{x.name} has shape {x.shape}, but its last axis must have an even length")
    for table in (cos, sin):
        shapes.broadcast_strides(table.name, *table.info[:2], x.shape)


def _rope(x: Operand, cos: Operand, sin: Operand, /, dtype: DTypeLike) -> Problem:
    _check(x, cos, sin)
    return _traced.forward(_rotated, x=x, cos=cos, sin=sin, dtype=dtype)


def _rope_grad(dy: Operand, cos: Operand, sin: Operand, x: Operand | None, /, wanted: str, dtype: DTypeLike) -> Problem:
    _check(dy, cos, sin)
    # The gradient of x does not read x, so dy can stand in for it.
    x = optional(checks.same_shape(x, dy.shape)) if x else dy
    return _traced.gradient(_rotated, [dy], wanted, dtype, x=x, cos=cos, sin=sin)


def _without_unread_input(offered: Mapping[str, Array], wanted: str) -> Mapping[str, Array]:
    return {"x": None} if wanted == "x" else {}


def _sample(draw: Sampler, x: np.ndarray) -> Sample:
    x = np.atleast_1d(x)
    x = np.concatenate([x, x[..., : x.shape[-1] % 2]], axis=-1)
    return Sample([x, *(draw.normal(x.shape[-2:] if draw.options else x.shape) for _ in range(2))])


ROPE_GRAD = Op(
    "rope_grad", _rope_grad, sample=lambda draw: _sample(draw, draw.x.astype(draw.float_dtype)), axes=Axes.LAST
)
ROPE = Op(
    "rope",
    _rope,
    Gradient(ROPE_GRAD, arrays={"x": "x", "cos": "cos", "sin": "sin"}, substitutes=_without_unread_input),
    lambda draw: _sample(draw, draw.x),
    Axes.LAST,
    expand=_rotated,
)


@ROPE.public
def rope(
    x: Input[Like],
    cos: Array,
    sin: Array,
    *,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """x * cos + concatenate(-second half, first half) * sin, on the last axis. `cos` and `sin` broadcast to `x`.

    >>> ops.rope([1.0, 2.0], cos=[0.0, 0.0], sin=[1.0, 1.0])
    array([-2.,  1.])
    """
    return dispatch((ROPE, (dtype,), device, backend), (x, cos, sin), out)


@ROPE_GRAD.public
def rope_grad(
    dy: Input[Like],
    cos: Array,
    sin: Array,
    *,
    x: Array = None,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like | Any:
    """dx for `rope`. Given `x` too, it returns (dx, dcos, dsin).

    >>> ops.rope_grad([-2.0, 1.0], cos=[0.0, 0.0], sin=[1.0, 1.0])
    array([1., 2.])
    """
    return dispatch((ROPE_GRAD, ("x" if x is None else "x,cos,sin", dtype), device, backend), (dy, cos, sin, x), out)
