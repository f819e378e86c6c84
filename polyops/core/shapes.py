"""Axes, shapes and strides, as pure functions that every op and backend shares."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from polyops.core.errors import ArgumentError, ArgumentTypeError, AxisError
from polyops.core.symbolic import larger, smaller

Shape = tuple[int, ...]
Axis = int | Sequence[int] | None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def is_number(value: Any) -> bool:
    """Whether it is a real number of any type. Plans are found by ==, so 1, 1.0 and 1+0j must fare alike."""
    if isinstance(value, (int, float)):  # PyTorch 2.8 cannot compile a union here
        return True
    is_numeric_scalar = isinstance(value, np.generic) and not isinstance(value, np.flexible | np.datetime64)
    return (isinstance(value, numbers.Number) or is_numeric_scalar) and value.imag == 0


def as_integer(value: Any) -> int | None:
    """The int that it stands for or equals, if there is one."""
    try:
        return int(value.real) if is_number(value) and value == int(value.real) else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        return None


def canonical_axes(axis: Any, shape: Shape) -> Shape:
    """`axis` as sorted, non-negative axes. As in NumPy, a 0-d array accepts 0 and -1."""
    if axis is None:
        return tuple(range(len(shape)))
    given = axis if isinstance(axis, tuple | list) else (axis,)
    listed = [one for one in map(as_integer, given) if one is not None]
    # A lone True or 1.0 is more likely another argument in the wrong place.
    is_misplaced = given is not axis and (isinstance(axis, bool | np.bool_) or not hasattr(axis, "__index__"))
    if is_misplaced or len(listed) < len(given):
        raise ArgumentTypeError(f"axis must be an int, a tuple of ints or None, not {axis!r}")
    rank = max(len(shape), 1)
    if not all(-rank <= one < rank for one in listed):
        raise AxisError(f"axis={axis!r} is out of range for shape {shape}")
    axes = sorted({one % rank for one in listed})
    if len(axes) < len(listed):
        raise AxisError(f"axis={axis!r} names an axis twice")
    return tuple(axes) if shape else ()


def is_last_axis(axes: Shape, shape: Shape) -> bool:
    return axes == tuple(range(len(shape)))[-1:]


def require_last_axis(who: str, axes: Shape, shape: Shape) -> None:
    if not is_last_axis(axes, shape):
        axis = axes[0] if len(axes) == 1 else axes
        raise AxisError(f"{who} needs the last axis, but got axis={axis} of shape {shape}")


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool = False) -> Shape:
    return tuple(1 if d in axes else size for d, size in enumerate(shape) if keepdims or d not in axes)


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= larger(size, 1)
    return tuple(reversed(strides))


def broadcast_strides(name: str, shape: Shape, strides: Shape, target: Shape) -> Shape:
    """The strides that read an array of `shape` as one of shape `target`."""
    missing = len(target) - len(shape)
    if missing < 0 or any(size not in (wanted, 1) for size, wanted in zip(shape, target[missing:], strict=True)):
        raise ArgumentError(f"{name} has shape {shape}, which does not broadcast to {target}")
    return (0,) * missing + tuple(0 if size == 1 else step for size, step in zip(shape, strides, strict=True))


def byte_span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The half-open range of bytes that an array touches, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return sum(smaller(reach, 0) for reach in reaches), sum(larger(reach, 0) for reach in reaches) + itemsize


def may_overlap_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    if 0 in shape:
        return False
    covered = itemsize
    for step, size in sorted((abs(step), size) for size, step in zip(shape, strides, strict=True) if size > 1):
        if step < covered:
            return True
        covered += (size - 1) * step
    return False
