"""`softmax`, `log_softmax` and `logsumexp` with the signatures and defaults of `scipy.special`.

They take every array type that `ops` takes.
Only for numbers that no kernel takes, such as complex ones, do they need SciPy.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from polyops import ops
from polyops.arrays import library_of, numpy_arrays
from polyops.core import dtypes
from polyops.core.annotations import Input, Like
from polyops.core.errors import ArgumentError, BackendError, PolyopsError, naming
from polyops.core.loading import imported
from polyops.core.shapes import Axis, Shape
from polyops.dispatch.op import Array

__all__ = ["log_softmax", "logsumexp", "softmax"]

_PYTHON_NUMBERS = (bool, int, float)
_SPECIAL = {
    "CuPy": "cupyx.scipy.special",
    "JAX": "jax.scipy.special",
}  # SciPy itself cannot read these libraries' arrays


def softmax(x: Input[Like], axis: Axis = None) -> Like:
    """exp(x) / sum(exp(x)) over `axis`, which by default is the whole array.

    -inf gives 0. A row holding NaN or +inf, or only -inf, is NaN. Integers and booleans give float64.

    >>> from polyops.scipy import softmax
    >>> softmax([[1, 1], [1, 1]])
    array([[0.25, 0.25],
           [0.25, 0.25]])
    """
    try:
        return ops.softmax(x, axis)
    except PolyopsError as refusal:
        return _otherwise(softmax, refusal, x=x, axis=axis)


def log_softmax(x: Input[Like], axis: Axis = None) -> Like:
    """x - log(sum(exp(x))) over `axis`, which by default is the whole array.

    -inf gives -inf. A row holding NaN or +inf, or only -inf, is NaN. Integers and booleans give float64.

    >>> from polyops.scipy import log_softmax
    >>> log_softmax([1000.0, 1.0])
    array([   0., -999.])
    """
    try:
        return ops.log_softmax(x, axis)
    except PolyopsError as refusal:
        return _otherwise(log_softmax, refusal, x=x, axis=axis)


def logsumexp(
    a: Input[Like], axis: Axis = None, b: Array = None, keepdims: bool = False, return_sign: bool = False
) -> Like | Any:
    """log(sum(b * exp(a))) over `axis`, which by default is the whole array.

    `a` and `b` broadcast against each other, and the result has their common float dtype. An element under
    a zero weight affects nothing, even if it is NaN. A sum of 0, or of nothing, gives -inf. A negative sum
    gives NaN; with `return_sign` the results are log(abs(sum)) and the sum's sign.

    >>> from polyops.scipy import logsumexp
    >>> logsumexp([2, 2], b=[1, -2], return_sign=True)
    (np.float64(2.0), np.float64(-1.0))
    """
    try:
        return _logsumexp(a, axis, b, keepdims, return_sign)
    except PolyopsError as refusal:
        return _otherwise(logsumexp, refusal, a=a, axis=axis, b=b, keepdims=keepdims, return_sign=return_sign)


def _otherwise(function: Callable[..., Any], refusal: PolyopsError, **arguments: Any) -> Any:
    """For a call that the op refused. Looking only now costs the usual call nothing."""
    arrays = {name: value for name, value in arguments.items() if name in ("x", "a", "b") and value is not None}
    if plain := {name: made for name, value in arrays.items() if (made := _made_plain(value)) is not value}:
        return function(**arguments | plain)
    if not (dtype := next(filter(None, map(_dtype_without_kernel, arrays.values())), None)):
        raise refusal from refusal.__cause__
    modules = (_SPECIAL.get(library_of(value).name) for value in arrays.values())
    try:
        special = imported(next(filter(None, modules), "scipy.special"))
    except ImportError:
        raise BackendError(f"{function.__name__}: {dtype} input is computed by SciPy: install scipy") from None
    first = arguments.pop(next(iter(arguments)))  # JAX takes it only by position
    return getattr(special, function.__name__)(first, **arguments)


def _made_plain(array: Any) -> Any:
    """The same numbers in a form that `ops` takes, if only the form was in the way."""
    if isinstance(array, np.ma.MaskedArray) and not np.ma.is_masked(array):
        return np.ma.getdata(array)
    if library_of(array).name == "Dask" and any(map(math.isnan, array.shape)):
        return array.copy().compute_chunk_sizes()
    return array


def _dtype_without_kernel(array: Any) -> str | None:
    """The name of its dtype, if that holds numbers which only SciPy computes with."""
    try:
        dtype = dtypes.from_any(_as_array(array).dtype)
    except (PolyopsError, TypeError):
        return None
    return dtype.name if dtype.kind in "cf" and dtype not in dtypes.SUPPORTED else None


def _logsumexp(a: Array, axis: Axis, b: Array, keepdims: bool, return_sign: bool) -> Any:
    dtype = None
    if b is not None:
        a, b, dtype = _promoted(a, b)
    if keepdims and (a := _as_array(a)).ndim == 0:
        a = a[None]  # SciPy takes a scalar as a vector
    return ops.logsumexp(a, axis, keepdims=keepdims, b=b, return_sign=return_sign, dtype=dtype)


def _as_array(value: Any) -> Array:
    if library_of(value) is not numpy_arrays.ARRAY_LIKES:
        return value
    with naming("logsumexp"):
        return numpy_arrays.ARRAY_LIKES.direct(value)


def _promoted(a: Any, b: Any) -> tuple[Array, Array, np.dtype | None]:
    """`a` in the common shape, `b`, and the result's dtype. A Python number takes the other's dtype."""
    is_number = type(a) in _PYTHON_NUMBERS, type(b) in _PYTHON_NUMBERS
    a, b = _as_array(a), _as_array(b)
    dtype = _common_dtype(None if is_number[0] else a.dtype, None if is_number[1] else b.dtype)
    if is_number[0]:
        a = a.astype(dtype)
    if is_number[1]:
        b = b.astype(dtype)
    if a.shape != b.shape and (shape := _common_shape(a.shape, b.shape)) != a.shape:
        library = library_of(a)
        a = library.rearranged(a, shape, tuple(range(len(shape))))
    return a, b, dtype


@functools.cache
def _common_dtype(*given: Any) -> np.dtype | None:
    """None for a dtype that is not supported: the op then names it in its error."""
    try:
        known = [dtypes.from_any(dtype) for dtype in given if dtype is not None]
    except TypeError:
        return None
    if any(dtype not in dtypes.SUPPORTED for dtype in known):
        return None
    if set(known) == {dtypes.BFLOAT16}:
        return dtypes.to_numpy(dtypes.BFLOAT16)
    return np.result_type(*(dtypes.FLOAT32 if dtype == dtypes.BFLOAT16 else dtype for dtype in known), 1.0)


@functools.lru_cache(maxsize=1024)
def _common_shape(a: Shape, b: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a, b)
    except (ValueError, TypeError):  # an unknown size is NaN
        raise ArgumentError(
            f"logsumexp: a has shape {tuple(a)} and b has shape {tuple(b)}, which do not broadcast"
        ) from None
