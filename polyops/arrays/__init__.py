"""Finds an array's library. A library's module is imported when one of its arrays is first seen."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from polyops.arrays import numpy_arrays
from polyops.arrays.library import Library
from polyops.core.errors import StateError
from polyops.core.loading import imported

# A front end's adapter lies in its own package, since it builds on the ops.
_ADAPTERS = {
    "cupy": "arrays.cupy_arrays",
    "jax": "jax.arrays",
    "torch": "torch._arrays",
    "dask": "dask.arrays",
    "polyops": "fusion.library",
}
# By the package and name of any base class.
_CLASSES = {
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("jax", "Array"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("jax", "Tracer"): "jax",
    ("jax", "PRNGKeyArray"): "jax",
    ("dask", "Array"): "dask",
    ("polyops", "Traced"): "polyops",
}


def named(package: str) -> Library:
    return imported(f"polyops.{_ADAPTERS[package]}").LIBRARY


@functools.cache
def library_for(kind: type) -> Library:
    if issubclass(kind, np.ndarray) and not issubclass(kind, numpy_arrays.masked_types()):
        return numpy_arrays.LIBRARY
    for base in kind.__mro__:
        if package := _CLASSES.get((base.__module__.partition(".")[0], base.__name__)):
            return named(package)
    return numpy_arrays.ARRAY_LIKES


def library_of(array: Any) -> Library:
    return library_for(type(array))  # type: ignore[arg-type]


def with_axes(array: Any, own: Sequence[int | None], wanted: Sequence[int | None]) -> Any:
    """A view with the axes `wanted`, of an array that has the axes `own`. Any that only one has is of size 1."""
    shared = [axis for axis in wanted if axis is not None and axis in own]
    if len(shared) < len(own):
        array = array[(*(slice(None) if axis in shared else 0 for axis in own), ...)]
    order = tuple(map([axis for axis in own if axis in shared].index, shared))
    if order != tuple(sorted(order)):
        array = library_of(array).rearranged(array, array.shape, order)
    if len(shared) < len(wanted):
        array = array[tuple(slice(None) if axis in shared else None for axis in wanted)]
    return array


def moved(array: Any, library: Library, device: str) -> Any:
    """A direct array as one of `library` on `device`, sharing its memory if that is where it lies."""
    own = library_of(array)
    if own.device(array) == device and own is library:
        return array
    if own.device(array) == device and device != "cpu":
        return _shared(array, own, library, device)
    host = own.to_host(array)
    if host.ndim and device != "cpu" and library.is_capturing(device):
        raise StateError("an operand is on the host, where a CUDA graph cannot keep it: move it to the GPU first")
    return library.from_host(host, device)


def _shared(array: Any, own: Library, library: Library, device: str) -> Any:
    """DLPack makes the taker's stream wait for the giver's, but the giver may reuse the memory straight after."""
    borrowed = library.from_dlpack(array)
    if own.stream_getter(device)() == library.stream_getter(device)():
        return borrowed
    copy = library.copy(borrowed)
    own.from_dlpack(copy)  # now the giver's stream waits for the copy
    return copy
