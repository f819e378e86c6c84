"""softmax, log_softmax, logsumexp and their gradients."""

from dataclasses import replace
from typing import Any

import numpy as np

from polyops import dtypes, shapes
from polyops.inference import checks
from polyops.problem import ArrayInfo, Operand, Problem
from polyops.shapes import Shape

ALGORITHMS = ("accurate", "fast", "log")


def masking_options(shape: Shape, axes: Shape, compute: np.dtype, scale: Any, causal: Any) -> dict[str, Any]:
    if causal := checks.flag("causal", causal):
        shapes.require_last_axis("causal=True", axes, shape)
    return {"scale": checks.positive("scale", scale, compute), "causal": causal}


def _normalisation(
    op: str,
    inputs: tuple[Operand, ...],
    where: ArrayInfo | None,
    axis: Any,
    algorithm: Any,
    scale: Any,
    causal: Any,
    dtype: Any,
) -> Problem:
    first = inputs[0].info
    axes = shapes.canonical_axes(axis, first.shape)
    compute, result = checks.float_dtypes(first, dtype)
    options = masking_options(first.shape, axes, compute, scale, causal)
    if not op.startswith("log"):
        options["algorithm"] = checks.choice("algorithm", algorithm, ALGORITHMS)
    inputs += checks.mask(where, first.shape, len(inputs))
    return Problem(op, first.shape, axes, first.dtype, compute, inputs, (checks.output(first.shape, result),), options)


def softmax(op: str, x: ArrayInfo, where: ArrayInfo | None, *options: Any) -> Problem:
    return _normalisation(op, (Operand("x", checks.real_array("x", x), 0),), where, *options)


def softmax_grad(op: str, y: ArrayInfo, dy: ArrayInfo, where: ArrayInfo | None, *options: Any) -> Problem:
    inputs = Operand("y", checks.real_array("y", y), 0), checks.same_shape("dy", dy, y.shape, 1)
    return _normalisation(op, inputs, where, *options)


def logsumexp(op: str, x: ArrayInfo, where: ArrayInfo | None, axis: Any, keepdims: Any, dtype: Any) -> Problem:
    axes = shapes.canonical_axes(axis, checks.real_array("x", x).shape)
    compute, result = checks.float_dtypes(x, dtype)
    rows = shapes.reduced_shape(x.shape, axes, checks.flag("keepdims", keepdims))
    inputs = Operand("x", x, 0), *checks.mask(where, x.shape, 1)
    return Problem(op, x.shape, axes, x.dtype, compute, inputs, (checks.row_result("result", rows, result),))


def logsumexp_grad(op: str, x: ArrayInfo, dy: ArrayInfo, where: ArrayInfo | None, *options: Any) -> Problem:
    forward = logsumexp(op, x, None, *options)
    result = forward.results[0].info
    inputs = Operand("x", x, 0), checks.per_row("dy", dy, result.shape, 1), *checks.mask(where, x.shape, 2)
    return Problem(op, x.shape, forward.axes, x.dtype, forward.compute, inputs, (checks.output(x.shape, result.dtype),))


def _with_weights(plain: Problem, b: ArrayInfo | None, source: int, dtype: Any) -> Problem:
    """`plain`, computed in a dtype that holds the weights too. Its result may have any float dtype."""
    (result,) = plain.results
    chosen = checks.chosen_dtype(dtype, result.info.dtype, dtypes.FLOATS)
    inputs, compute = plain.inputs, plain.compute
    if b is not None:
        shapes.broadcast_strides("b", checks.real_array("b", b).shape, b.strides, plain.shape)
        inputs += (Operand("b", b, source, keyword=True),)
    if chosen == dtypes.FLOAT64 or (b is not None and b.dtype == dtypes.FLOAT64):
        compute = dtypes.FLOAT64
    result = replace(result, info=ArrayInfo.contiguous(result.info.shape, chosen))
    return replace(plain, compute=compute, inputs=inputs, results=(result,))


def weighted_logsumexp(
    op: str,
    x: ArrayInfo,
    where: ArrayInfo | None,
    b: ArrayInfo | None,
    axis: Any,
    keepdims: Any,
    return_sign: Any,
    dtype: Any,
) -> Problem:
    problem = _with_weights(logsumexp(op, x, where, axis, keepdims, None), b, 2, dtype)
    (result,) = problem.results
    signs = (replace(result, name="sign", keyword=True),) * checks.flag("return_sign", return_sign)
    return replace(problem, results=(result, *signs))


def weighted_logsumexp_grad(
    op: str,
    x: ArrayInfo,
    dy: ArrayInfo,
    where: ArrayInfo | None,
    b: ArrayInfo | None,
    axis: Any,
    keepdims: Any,
    return_sign: Any,
    dtype: Any,
) -> Problem:
    checks.flag("return_sign", return_sign)
    return _with_weights(logsumexp_grad(op, x, dy, where, axis, keepdims, None), b, 3, dtype)
