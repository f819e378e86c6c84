"""Plans that bring operands into a form and to a place where a kernel can read them, and the results back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from polyops.arrays import library_of, moved, named, numpy_arrays
from polyops.arrays.library import Library
from polyops.core.errors import ArgumentError
from polyops.core.symbolic import per_shape
from polyops.dispatch.launching import delivered
from polyops.dispatch.op import Arrays, Plan
from polyops.dispatch.selection import Selection


def workplace(selection: Selection, library: Library, home: str) -> tuple[Library, str]:
    """The library and device of the arrays that the kernel is given."""
    if selection.kernel.any_library and selection.device == home:
        return library, home
    return (named("cupy"), selection.device) if selection.kernel.device == "cuda" else (numpy_arrays.LIBRARY, "cpu")


def _each(results: Any, convert: Callable[[Any], Any]) -> Any:
    return tuple(map(convert, results)) if isinstance(results, tuple) else convert(results)


@per_shape
def giving_scalars(on_arrays: Plan) -> Plan:
    """As in NumPy, a 0-d result is a scalar, unless it is `out`."""

    def plan(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        results = on_arrays(arrays, out, scalars)
        if type(results) is tuple:
            return tuple([result if result.ndim or result is out else result[()] for result in results])
        return results[()] if out is None else out

    return plan


@per_shape
def wrapping_scalars(on_arrays: Plan, positions: list[int]) -> Plan:
    """For numbers whose type decides their dtype, so that they need no second look-up as 0-d arrays."""

    def plan(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        wrapped = list(arrays)
        for position in positions:
            wrapped[position] = np.asarray(wrapped[position])
        return on_arrays(tuple(wrapped), out, scalars)

    return plan


@per_shape
def converting(run: Plan) -> Plan:
    """For lists, JAX arrays, swapped bytes and the like."""

    def plan(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        library, direct = library_of(arrays[0]), [None if a is None else library_of(a).direct(a) for a in arrays]
        if out is not None and not library_of(out).is_direct(out):
            # Checked as any `out` is, by standing in a direct copy.
            stand_in = library_of(out).direct(out)
            results = run(tuple(direct), stand_in, scalars)
            listed = results if isinstance(results, tuple) else (results,)
            return delivered(results, [result is stand_in for result in listed].index(True), out)
        if out is not None and (reason := library.why_no_out()):
            raise ArgumentError(f"out cannot be used: {reason}")
        return _each(run(tuple(direct), out, scalars), lambda result: library.restore(result, arrays[0]))

    return plan


@per_shape
def moving(run: Plan, working: Library, place: str, out_position: int) -> Plan:
    """For a call with an operand in another library or on another device than the kernel's."""

    def plan(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        library = library_of(arrays[0])
        home = library.device(arrays[0])
        first = moved(arrays[0], working, place)
        rest = (None if array is None else moved(array, working, working.device(first)) for array in arrays[1:])
        if first is arrays[0]:
            return run((first, *rest), out, scalars)
        results = run((first, *rest), None, scalars)
        results = _each(results, lambda result: _as_result(moved(_as_array(result), library, home)))
        return delivered(results, out_position, out)

    return plan


def _as_array(result: Any) -> Any:
    return result if library_of(result).is_direct(result) else library_of(result).direct(result)


def _as_result(array: Any) -> Any:
    return array[()] if library_of(array) is numpy_arrays.LIBRARY and not array.ndim else array
