"""Checks and operands that several ops share."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from polyops import dtypes, shapes
from polyops.errors import ArgumentError, ArgumentTypeError
from polyops.problem import ArrayInfo, Operand, Role
from polyops.shapes import Shape


def real_array(name: str, info: ArrayInfo | None) -> ArrayInfo:
    if info is None:
        raise ArgumentTypeError(f"{name} must be an array, not None")
    if info.dtype not in dtypes.SUPPORTED:
        raise ArgumentTypeError(f"{name} has dtype {info.dtype}, but must hold real numbers of at most 64 bits")
    return info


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


def float_dtypes(first: ArrayInfo, dtype: Any) -> tuple[np.dtype, np.dtype]:
    """The dtypes in which an op that needs floats computes, and gives its result."""
    natural = dtypes.as_float(first.dtype)
    return dtypes.widened(natural), chosen_dtype(dtype, natural, [dtypes.FLOAT32])


def number(name: str, value: Any) -> float:
    if shapes.is_number(value):
        value = value.real
    elif getattr(value, "shape", None) != () or dtypes.from_any(value.dtype) not in dtypes.SUPPORTED:
        raise ArgumentTypeError(f"{name} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None


def positive(name: str, value: Any, compute: np.dtype) -> float:
    """A factor that, like its inverse, leaves any exponent of the compute dtype finite."""
    checked, smallest = number(name, value), 1024 * float(np.finfo(compute).tiny)
    if not 0 < checked < math.inf:
        raise ArgumentError(f"{name} must be finite and positive, not {value!r}")
    if not smallest <= checked <= 1 / smallest:
        raise ArgumentError(f"{name}={value!r} is beyond the range of {compute}")
    return checked


def flag(name: str, value: Any) -> bool:
    if not shapes.is_number(value) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def same_shape(name: str, info: ArrayInfo | None, shape: Shape, source: int) -> Operand:
    info = real_array(name, info)
    if info.shape != shape:
        raise ArgumentError(f"{name} has shape {info.shape}, but must have shape {shape}")
    return Operand(name, info, source)


def per_row(name: str, info: ArrayInfo | None, rows: Shape, source: int) -> Operand:
    """An upstream gradient: one value for each row, or a scalar for all."""
    info = real_array(name, info)
    if info.shape not in (rows, ()):
        raise ArgumentError(f"{name} has shape {info.shape}, but must have the result's shape {rows} or be a scalar")
    return Operand(name, info, source, Role.ROW)


def mask(where: ArrayInfo | None, shape: Shape, source: int) -> tuple[Operand, ...]:
    if where is None:
        return ()
    if where.dtype != dtypes.BOOL:
        raise ArgumentTypeError(f"where has dtype {dtypes.name_of(where.dtype)}, but must be boolean (True keeps)")
    shapes.broadcast_strides("where", where.shape, where.strides, shape)
    return (Operand("where", where, source, exact=True, keyword=True),)


def output(shape: Shape, dtype: np.dtype) -> Operand:
    return Operand("out", ArrayInfo.contiguous(shape, dtype))


def row_result(name: str, rows: Shape, dtype: np.dtype, keyword: bool = False) -> Operand:
    return Operand(name, ArrayInfo.contiguous(rows, dtype), role=Role.ROW, keyword=keyword)
