"""rms_norm, layer_norm and their gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polyops.core import shapes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import DTypeLike
from polyops.core.errors import ArgumentError
from polyops.core.problem import Operand, Problem
from polyops.core.shapes import Axis
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Gradient, Op
from polyops.fusion.traced import without_gradient
from polyops.fusion.tracing import Float
from polyops.ops import _traced
from polyops.ops._samples import Sample, Sampler
from polyops.ops._traced import as_float, optional, with_dtype


def _rms_normalised(x: Any, axis: Axis, eps: Any) -> Any:
    return x * (1 / np.sqrt((x * x).mean(axis, keepdims=True) + eps))


def _standardised(x: Any, axis: Axis, eps: Any) -> Any:
    # The first mean is rounded at the size of x. What it misses is found with the variance, at the size of the spread.
    centred = x - without_gradient(x.mean(axis, keepdims=True))
    missed = centred.mean(axis, keepdims=True)
    variance = (centred * centred).mean(axis, keepdims=True) - missed * missed
    scale = 1 / np.sqrt(np.where(variance < 0, 0, variance) + eps)
    return centred * scale - missed * scale


def _norm(
    x: Any,
    weight: Any,
    bias: Any,
    residual: Any,
    *,
    normalise: Callable[..., Any],
    axis: Axis,
    eps: Any,
    weight_offset: Any = None,
    dtype: DTypeLike = None,
    returns_input: bool = False,
) -> Any:
    others = [one for one in range(x.ndim) if one not in shapes.canonical_axes(axis, (1,) * x.ndim)]
    total = as_float(x) if residual is None else as_float(x) + residual
    y = normalise(total, axis, eps)
    if weight is not None:
        weight = np.expand_dims(weight, others)
        y = y * (weight if weight_offset is None else as_float(weight) + weight_offset)
    if bias is not None:
        y = y + np.expand_dims(bias, others)
    return (with_dtype(y, x, dtype), total) if returns_input or residual is not None else with_dtype(y, x, dtype)


def _arguments(
    x: Operand, weight: Operand | None, bias: Operand | None, residual: Operand | None, axis: Axis, eps: float
) -> dict[str, Any]:
    """Those of `_norm`, checked."""
    axes = shapes.canonical_axes(axis, x.shape)
    for operand in filter(None, (weight, bias)):
        checks.same_shape(operand, tuple(x.shape[one] for one in axes))
    residual = optional(residual, "residual")
    if residual:
        checks.same_shape(residual, x.shape)
    if not (eps := checks.number("eps", eps)) >= 0:
        raise ArgumentError(f"eps must not be negative, but is {eps!r}")
    arrays = {"x": x, "weight": optional(weight), "bias": optional(bias), "residual": residual}
    return arrays | {"axis": axes, "eps": Float(eps)}


def _rms_options(weight_offset: float) -> dict[str, Any]:
    offset = checks.number("weight_offset", weight_offset)
    return {"normalise": _rms_normalised, "weight_offset": None if offset == 0 else Float(offset)}


def _rms_norm(
    x: Operand,
    weight: Operand | None,
    residual: Operand | None,
    /,
    axis: Axis,
    eps: float,
    weight_offset: float,
    dtype: DTypeLike,
) -> Problem:
    arguments = _arguments(x, weight, None, residual, axis, eps) | _rms_options(weight_offset)
    return _traced.forward(_norm, **arguments, dtype=dtype)


def _layer_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    residual: Operand | None,
    /,
    axis: Axis,
    eps: float,
    dtype: DTypeLike,
) -> Problem:
    arguments = _arguments(x, weight, bias, residual, axis, eps)
    return _traced.forward(_norm, **arguments, normalise=_standardised, dtype=dtype)


def _gradient(dy: Operand, dtotal: Operand | None, wanted: str, dtype: DTypeLike, **arguments: Any) -> Problem:
    upstream = dy, optional(dtotal, "dresidual")
    return _traced.gradient(_norm, upstream, wanted, dtype, **arguments, returns_input=True)


# Autograd saves the sum in place of x and the residual. So the residual has another name here, and is not filled in.
def _rms_norm_grad(
    x: Operand,
    dy: Operand,
    weight: Operand | None,
    addend: Operand | None,
    dtotal: Operand | None,
    /,
    axis: Axis,
    eps: float,
    weight_offset: float,
    wanted: str,
    dtype: DTypeLike,
) -> Problem:
    arguments = _arguments(x, weight, None, addend, axis, eps) | _rms_options(weight_offset)
    return _gradient(dy, dtotal, wanted, dtype, **arguments)


def _layer_norm_grad(
    x: Operand,
    dy: Operand,
    weight: Operand | None,
    bias: Operand | None,
    addend: Operand | None,
    dtotal: Operand | None,
    /,
    axis: Axis,
    eps: float,
    wanted: str,
    dtype: DTypeLike,
) -> Problem:
    arguments = _arguments(x, weight, bias, addend, axis, eps)
    return _gradient(dy, dtotal, wanted, dtype, **arguments, normalise=_standardised)


def _gradient_record(op: Op, *parameters: str) -> Gradient:
    def substitutes(offered: Mapping[str, Array], wanted: str) -> Mapping[str, Array]:
        return {"x": offered.get("total", offered["x"])}

    arrays = {"x": "x", **{name: name for name in parameters}, "residual": "x"}
    return Gradient(op, ("y", "total"), arrays=arrays, substitutes=substitutes)


def _sample(draw: Sampler, *parameters: str, is_gradient: bool = False, **options: Any) -> Sample:
    row = tuple(draw.shape[axis] for axis in shapes.canonical_axes(draw.axis, draw.shape))
    options |= {name: draw.normal(row) for name in parameters}
    options |= {"dresidual" if is_gradient else "residual": draw.normal(draw.shape), "eps": 0.01}
    sample = draw.on_axis(*[draw.normal(draw.shape)] * is_gradient, **options)
    sample.arrays[0] = draw.x.astype(draw.float_dtype) if is_gradient else draw.x
    return sample


def _expand_rms_norm(x: Any, weight: Any, residual: Any, axis: Axis, eps: Any, offset: Any, dtype: DTypeLike) -> Any:
    return _norm(
        x, weight, None, residual, normalise=_rms_normalised, axis=axis, eps=eps, weight_offset=offset, dtype=dtype
    )


def _expand_layer_norm(x: Any, weight: Any, bias: Any, residual: Any, axis: Axis, eps: Any, dtype: DTypeLike) -> Any:
    return _norm(x, weight, bias, residual, normalise=_standardised, axis=axis, eps=eps, dtype=dtype)


RMS_NORM_GRAD = Op(
    "rms_norm_grad", _rms_norm_grad, sample=lambda draw: _sample(draw, "weight", is_gradient=True, weight_offset=1.0)
)
RMS_NORM = Op(
    "rms_norm",
    _rms_norm,
    _gradient_record(RMS_NORM_GRAD, "weight"),
    lambda draw: _sample(draw, "weight", weight_offset=1.0),
    expand=_expand_rms_norm,
)
LAYER_NORM_GRAD = Op(
    "layer_norm_grad", _layer_norm_grad, sample=lambda draw: _sample(draw, "weight", "bias", is_gradient=True)
)
LAYER_NORM = Op(
    "layer_norm",
    _layer_norm,
    _gradient_record(LAYER_NORM_GRAD, "weight", "bias"),
    lambda draw: _sample(draw, "weight", "bias"),
    expand=_expand_layer_norm,
)


@RMS_NORM.public
def rms_norm(
    x: Input[Like],
    weight: Array = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Array = None,
    axis: Axis = -1,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like | Any:
    """x / sqrt(mean(x**2) + eps) * (weight + weight_offset), over `axis`. `weight` has the shape of those axes.

    With `residual` it works on `x + residual`, and returns that sum as a second result. A row holding NaN is NaN.

    >>> ops.rms_norm([1.0, -7.0], [1.0, 2.0], eps=0.0)
    array([ 0.2, -2.8])
    """
    return dispatch((RMS_NORM, (axis, eps, weight_offset, dtype), device, backend), (x, weight, residual), out)


@RMS_NORM_GRAD.public
def rms_norm_grad(
    x: Input[Like],
    dy: Array,
    weight: Array = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Array = None,
    dresidual: Array = None,
    axis: Axis = -1,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, Like | Any]:
    """(dx, dweight) for `rms_norm`. `dweight` has the weight's dtype, and is None without one.

    After a call with a residual, pass the sum that it returned as `x`, or else pass both again. `dresidual` is that
    sum's upstream gradient, and `dx` is the gradient of both its terms.

    >>> ops.rms_norm_grad([1.0, -7.0], [1.0, 1.0], [1.0, 2.0], eps=0.0)[1]
    array([ 0.2, -1.4])
    """
    options = axis, eps, weight_offset, "x" if weight is None else "x,weight", dtype
    results = dispatch((RMS_NORM_GRAD, options, device, backend), (x, dy, weight, residual, dresidual), out)
    return (results, None) if weight is None else results


@LAYER_NORM.public
def layer_norm(
    x: Input[Like],
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    residual: Array = None,
    axis: Axis = -1,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like | Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over `axis`. The parameters have the shape of those axes.

    A large mean costs no accuracy. With `residual` it works on `x + residual`, and returns that sum as a second
    result. A row holding NaN or an infinity is NaN.

    >>> ops.layer_norm([1000.0, 1004.0], eps=0.0)
    array([-1.,  1.])
    """
    return dispatch((LAYER_NORM, (axis, eps, dtype), device, backend), (x, weight, bias, residual), out)


@LAYER_NORM_GRAD.public
def layer_norm_grad(
    x: Input[Like],
    dy: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    residual: Array = None,
    dresidual: Array = None,
    axis: Axis = -1,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, Like | Any, Like | Any]:
    """(dx, dweight, dbias) for `layer_norm`, with None for those that are absent. The rest is as in `rms_norm_grad`.

    >>> ops.layer_norm_grad([0.0, 4.0], [1.0, 3.0], [1.0, 1.0], eps=0.0)
    (array([0., 0.]), array([-1.,  3.]), None)
    """
    wanted = "x" + ",weight" * (weight is not None) + ",bias" * (bias is not None)
    arrays = x, dy, weight, bias, residual, dresidual
    results = dispatch((LAYER_NORM_GRAD, (axis, eps, wanted, dtype), device, backend), arrays, out)
    if wanted == "x":
        return results, None, None
    return results[0], None if weight is None else results[1], None if bias is None else results[-1]
