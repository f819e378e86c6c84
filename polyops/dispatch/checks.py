"""The checks and operands that ops build their problems from."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from polyops.core import dtypes, shapes
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.core.problem import ArrayInfo, Operand, Role
from polyops.core.shapes import Shape
from polyops.core.symbolic import Symbol


def chosen_dtype(dtype: Any, default: np.dtype, others: Collection[np.dtype]) -> np.dtype:
    if dtype is None:
        return default
    try:
        chosen = dtypes.from_any(dtype)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"dtype={dtype!r} is not a dtype") from None
    if chosen != default and chosen not in others:
        allowed = " or ".join(dict.fromkeys(map(dtypes.name_of, (default, *others))))
        raise ArgumentTypeError(f"dtype={dtypes.name_of(chosen)} is not possible for this input, only {allowed}")
    return chosen


def float_dtypes(first: Operand, dtype: Any) -> tuple[np.dtype, np.dtype]:
    """The dtypes in which an op that needs floats computes, and gives its result."""
    natural = dtypes.as_float(first.dtype)
    return dtypes.widened(natural), chosen_dtype(dtype, natural, [dtypes.FLOAT32])


def number(name: str, value: Any) -> Any:
    """A float, or the symbol for one."""
    if isinstance(value, Symbol):
        return value
    if shapes.is_number(value):
        value = value.real
    elif getattr(value, "shape", None) != () or dtypes.from_any(value.dtype) not in dtypes.SUPPORTED:
        raise ArgumentTypeError(f"{name} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None
    except TypeError:
        raise ArgumentTypeError(f"{name} is traced, but its value must be known: make it a static argument") from None


def factor_range(compute: np.dtype) -> tuple[float, float]:
    """The factors that, like their inverses, leave any exponent of the compute dtype finite."""
    smallest = 1024 * float(np.finfo(compute).tiny)
    return smallest, 1 / smallest


def positive(name: str, value: Any, compute: np.dtype) -> float:
    """A number in the `factor_range`."""
    checked, (smallest, largest) = number(name, value), factor_range(compute)
    if not 0 < checked < math.inf:
        raise ArgumentError(f"{name} must be finite and positive, not {value!r}")
    if not smallest <= checked <= largest:
        raise ArgumentError(f"{name}={value!r} is beyond the range of {compute}")
    return checked


def ratio(value: Any) -> float:
    if not 0 <= (checked := number("ratio", value)) < 1:
        raise ArgumentError(f"ratio must be at least 0 and below 1, not {value!r}")
    return checked


def flag(name: str, value: Any) -> bool:
    if not shapes.is_number(value) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def reduction(x: Operand, axis: Any, keepdims: Any) -> tuple[Shape, Shape]:
    """The reduced axes, and the shape of a result with a value per row."""
    axes = shapes.canonical_axes(axis, x.shape)
    return axes, shapes.reduced_shape(x.shape, axes, flag("keepdims", keepdims))


def same_shape(operand: Operand, shape: Shape) -> Operand:
    if operand.shape != shape:
        raise ArgumentError(f"{operand.name} has shape {operand.shape}, but must have shape {shape}")
    return operand


def per_row(operand: Operand, rows: Shape) -> Operand:
    """An upstream gradient: one value for each row, or a scalar for all."""
    if operand.shape not in (rows, ()):
        raise ArgumentError(
            f"{operand.name} has shape {operand.shape}, but must have the result's shape {rows} or be a scalar"
        )
    return replace(operand, role=Role.ROW)


def broadcast(operand: Operand, shape: Shape) -> Operand:
    """An array that is given by keyword, and broadcasts to `shape`."""
    shapes.broadcast_strides(operand.name, *operand.info[:2], shape)
    return replace(operand, keyword=True)


def mask(where: Operand | None, shape: Shape) -> tuple[Operand, ...]:
    if where is None:
        return ()
    if where.dtype != dtypes.BOOL:
        raise ArgumentTypeError(f"where has dtype {dtypes.name_of(where.dtype)}, but must be boolean (True keeps)")
    return (replace(broadcast(where, shape), exact=True),)


def output(shape: Shape, dtype: np.dtype) -> Operand:
    return Operand("out", ArrayInfo.contiguous(shape, dtype))


def row_result(name: str, rows: Shape, dtype: np.dtype, keyword: bool = False) -> Operand:
    return Operand(name, ArrayInfo.contiguous(rows, dtype), role=Role.ROW, keyword=keyword)
