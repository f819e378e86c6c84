"""sum, mean, sum_squares, max, min and their gradients."""

import math
from typing import Any

import numpy as np

from polyops import dtypes, shapes
from polyops.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from polyops.errors import ArgumentError
from polyops.inference import checks
from polyops.problem import ArrayInfo, Operand, Problem
from polyops.shapes import Shape

_EXTREMA = ("max", "min")


def _integer_dtypes(op: str, x: ArrayInfo, average: bool, dtype: Any) -> tuple[np.dtype, np.dtype]:
    """The compute and result dtypes for integers and booleans, which follow NumPy."""
    total = UINT64 if x.dtype.kind == "u" else INT64
    if op in _EXTREMA:
        return dtypes.widened(x.dtype), checks.chosen_dtype(dtype, x.dtype, ())
    if op == "mean" or average:
        result = checks.chosen_dtype(dtype, FLOAT64, [FLOAT32])
    else:
        result = checks.chosen_dtype(dtype, total, (*dtypes.INTEGERS, FLOAT32, FLOAT64))
    # A float result must not wrap, and the square of a 64-bit integer would.
    return FLOAT64 if op == "sum_squares" and x.dtype.itemsize == 8 and result.kind == "f" else total, result


def _axes_and_rows(op: str, x: ArrayInfo, axis: Any, keepdims: Any) -> tuple[Shape, Shape]:
    axes = shapes.canonical_axes(axis, checks.real_array("x", x).shape)
    if op.startswith(_EXTREMA) and not math.prod(x.shape[axis] for axis in axes):
        raise ArgumentError(f"x has shape {x.shape}, so axis={axis!r} holds nothing to choose from")
    return axes, shapes.reduced_shape(x.shape, axes, checks.flag("keepdims", keepdims))


def _options(op: str, extra: Any) -> dict[str, Any]:
    if op.startswith("sum_squares"):
        return {"average": checks.flag("average", extra)}
    return {"ties": checks.choice("ties", extra, ("split", "all"))} if op in ("max_grad", "min_grad") else {}


def reduction(op: str, x: ArrayInfo, axis: Any, keepdims: Any, extra: Any, dtype: Any) -> Problem:
    """`extra` is the op's own option: `average`, `ties` or None."""
    axes, rows = _axes_and_rows(op, x, axis, keepdims)
    options = _options(op, extra)
    if x.dtype in dtypes.FLOATS:
        compute, result = checks.float_dtypes(x, dtype)
    else:
        compute, result = _integer_dtypes(op, x, options.get("average", False), dtype)
    results = (checks.row_result("result", rows, result),)
    return Problem(op, x.shape, axes, x.dtype, compute, (Operand("x", x, 0),), results, options)


def reduction_grad(op: str, x: ArrayInfo, dy: ArrayInfo, axis: Any, keepdims: Any, extra: Any, dtype: Any) -> Problem:
    axes, rows = _axes_and_rows(op, x, axis, keepdims)
    compute, result = checks.float_dtypes(x, dtype)
    reads_x = op not in ("sum_grad", "mean_grad")
    # Integers above 2**53 that differ could tie as floats.
    exact = op.startswith(_EXTREMA) and x.dtype in (INT64, UINT64)
    inputs = (Operand("x", x, 0, exact=exact),) * reads_x + (checks.per_row("dy", dy, rows, 1),)
    return Problem(op, x.shape, axes, x.dtype, compute, inputs, (checks.output(x.shape, result),), _options(op, extra))
