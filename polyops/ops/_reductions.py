"""Reductions and their gradients. A gradient's `dy` has the shape of the forward result, or is a scalar."""

from typing import Any

from polyops.dispatch import Array, dispatch
from polyops.inference import reductions as infer
from polyops.shapes import Axis


def sum(
    x: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """The sum over `axis`, in an order that does not depend on the number of threads. Of nothing it is 0.

    Integers and booleans give int64 (uint64 if unsigned), or any integer `dtype`, exact modulo its range.

    >>> ops.sum([[1, 2], [3, 4]], axis=0)
    array([4, 6])
    """
    request = ("sum", infer.reduction, (axis, keepdims, None, dtype), device, backend)
    return dispatch(request, (x,), out)


def sum_grad(
    x: Array,
    dy: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """`dy` spread over the shape of `x`, whose values are not read.

    >>> ops.sum_grad(np.zeros(3), 2.0)
    array([2., 2., 2.])
    """
    request = ("sum_grad", infer.reduction_grad, (axis, keepdims, None, dtype), device, backend)
    return dispatch(request, (x, dy), out)


def mean(
    x: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """sum(x) / n over `axis`. Of nothing it is NaN.

    Integers and booleans are summed exactly, without wrapping, and give float64.

    >>> ops.mean([[1, 2], [3, 4]], axis=1)
    array([1.5, 3.5])
    """
    request = ("mean", infer.reduction, (axis, keepdims, None, dtype), device, backend)
    return dispatch(request, (x,), out)


def mean_grad(
    x: Array,
    dy: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """dy / n spread over the shape of `x`, whose values are not read.

    >>> ops.mean_grad(np.zeros(4), 2.0)
    array([0.5, 0.5, 0.5, 0.5])
    """
    request = ("mean_grad", infer.reduction_grad, (axis, keepdims, None, dtype), device, backend)
    return dispatch(request, (x, dy), out)


def sum_squares(
    x: Array,
    axis: Axis = None,
    *,
    average: bool = False,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """sum(x * x) over `axis`, divided by n if `average`. Of nothing it is 0, or NaN as an average.

    Integers follow `sum`, or `mean` as an average. For a float result, 64-bit integers are squared as floats.

    >>> ops.sum_squares([3.0, 4.0])
    np.float64(25.0)
    """
    request = ("sum_squares", infer.reduction, (axis, keepdims, average, dtype), device, backend)
    return dispatch(request, (x,), out)


def sum_squares_grad(
    x: Array,
    dy: Array,
    axis: Axis = None,
    *,
    average: bool = False,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """2 * x * dy, divided by n if `average`.

    >>> ops.sum_squares_grad([3.0, 4.0], 1.0)
    array([6., 8.])
    """
    request = ("sum_squares_grad", infer.reduction_grad, (axis, keepdims, average, dtype), device, backend)
    return dispatch(request, (x, dy), out)


def max(
    x: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """The largest value over `axis`, or NaN if there is one. The maximum of nothing is an error.

    >>> ops.max([[1, 5], [3, 2]], axis=1)
    array([5, 3])
    """
    request = ("max", infer.reduction, (axis, keepdims, None, dtype), device, backend)
    return dispatch(request, (x,), out)


def max_grad(
    x: Array,
    dy: Array,
    axis: Axis = None,
    *,
    ties: str = "split",
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """`dy` at each maximum and 0 elsewhere; NaN for a row that holds one.

    `ties="split"` shares `dy` among equal maxima, and `ties="all"` gives each the whole.

    >>> ops.max_grad([1.0, 2.0, 2.0], 1.0)
    array([0. , 0.5, 0.5])
    """
    request = ("max_grad", infer.reduction_grad, (axis, keepdims, ties, dtype), device, backend)
    return dispatch(request, (x, dy), out)


def min(
    x: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """The smallest value over `axis`, or NaN if there is one. The minimum of nothing is an error.

    >>> ops.min([[1, 5], [3, 2]], axis=1)
    array([1, 2])
    """
    request = ("min", infer.reduction, (axis, keepdims, None, dtype), device, backend)
    return dispatch(request, (x,), out)


def min_grad(
    x: Array,
    dy: Array,
    axis: Axis = None,
    *,
    ties: str = "split",
    keepdims: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """`dy` at each minimum and 0 elsewhere; NaN for a row that holds one. `ties` is as in `max_grad`.

    >>> ops.min_grad([1.0, 1.0, 2.0], 1.0, ties="all")
    array([1., 1., 0.])
    """
    request = ("min_grad", infer.reduction_grad, (axis, keepdims, ties, dtype), device, backend)
    return dispatch(request, (x, dy), out)
