"""Runs ops on a backend and compares them with the reference, by relative error."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from polyops.arrays import library_of
from polyops.core import dtypes, registry
from polyops.core.errors import ArgumentError, AxisError
from polyops.core.shapes import Shape
from polyops.dispatch.explain import explain
from polyops.masks import DropoutMask
from polyops.testing import reference
from polyops.testing.cases import Case, make_case, takes_axis
from polyops.testing.reference import Expected

# By the result's dtype: the relative bound, and the absolute error that underflow may add.
BOUNDS = {"float16": (2**-10, 2**-24), "bfloat16": (2**-7, 1e-35), "float32": (1e-5, 1e-35), "float64": (1e-12, 1e-300)}
SHAPES: tuple[tuple[Shape, Any], ...] = (
    ((37, 5), -1),
    ((3, 7, 197), -1),
    ((2, 4096), -1),
    ((3, 21, 40), 1),
    ((3, 4, 5, 6), (1, 3)),
)
_GUARD = 64  # elements either side of `out`
_SENTINEL = 77


def to_numpy(array: Any) -> np.ndarray:
    direct = library_of(array).direct(array)
    return library_of(direct).to_host(direct)


def assert_close(found: Any, expected: Expected, what: Any = "", bound: float | None = None) -> None:
    """`bound` replaces the relative bound of `found`'s dtype, where it is wider or the dtype is float32."""
    found = to_numpy(found)
    if isinstance(expected, reference.Drawn):  # one draw is right if it is possible
        chances = np.take_along_axis(expected.value, found[..., None], -1)[..., 0]
        expected = Expected(np.where(chances > 0, found, expected.value.argmax(-1)), np.zeros(()))
    value, magnitude = np.asarray(expected.value), np.asarray(expected.magnitude)
    if found.shape != value.shape:
        raise AssertionError(f"{what}: shape {found.shape}, expected {value.shape}")
    relative, absolute = BOUNDS.get(found.dtype.name, (0, 0))
    if bound is not None:
        relative = bound if found.dtype == np.float32 else max(bound, relative)
    with np.errstate(all="ignore"):
        wide = found.astype(np.float64)
        right = (wide == value) | (np.isnan(wide) & np.isnan(value))
        right |= np.isfinite(value) & (abs(wide - value) <= relative * magnitude + absolute)
        if not right.all():  # rounding to float16 is slow, and matters only where a result overflows
            right |= wide == value.astype(found.dtype).astype(np.float64)
    if not right.all():
        at = tuple(map(int, np.argwhere(~right)[0]))
        raise AssertionError(
            f"{what}: {np.sum(~right)} of {right.size} wrong; at {at} found {wide[at]}, expected {value[at]}"
        )


def check_results(case: Case, results: Any, mask: Any = None, bound: float | None = None) -> None:
    results = [one for one in results if one is not None] if isinstance(results, tuple) else [results]
    mask = results.pop() if isinstance(results[-1], DropoutMask) else mask
    kept = mask.to_array() if isinstance(mask, DropoutMask) and mask.reserve else None
    if bound is None and to_numpy(results[0]).dtype == np.float32:
        bound = reference.FLOAT32_BOUNDS.get(case.op)
    for found, expected in zip(results, case.expected(kept), strict=True):
        assert_close(found, expected, case, bound)


def check_case(case: Case, place: Callable[[np.ndarray], Any], bound: float | None = None, **common: Any) -> None:
    """Checks a call's results, that `out=` gets the same and nothing around it, and that inputs are unchanged."""
    function = registry.function_of(case.op)
    arrays, keywords = case.arguments(lambda array: place(array.copy()), **common)
    results = function(*arrays, **keywords)
    check_results(case, results, arrays[-1], bound)

    result = to_numpy(results[case.out_position] if isinstance(results, tuple) else results)
    guarded = np.full(result.size + 2 * _GUARD, _SENTINEL, result.dtype)
    buffer = place(guarded.copy())
    function(*arrays, **keywords, out=buffer[_GUARD:-_GUARD].reshape(result.shape))
    guarded[_GUARD:-_GUARD] = result.ravel()
    if to_numpy(buffer).tobytes() != guarded.tobytes():
        raise AssertionError(f"{case}: out= holds another result, or its surroundings were written")
    if any(to_numpy(used).tobytes() != given.tobytes() for used, given in zip(arrays, case.arrays, strict=False)):
        raise AssertionError(f"{case}: an input was modified")


def placer(device: str) -> Callable[[np.ndarray], Any]:
    """Puts an array where the device reads it without a copy, if there is such a place."""
    return importlib.import_module("cupy").asarray if device.startswith("cuda") else np.asarray


def check_op(
    op: Any,
    device: str,
    backend: str,
    dtype: Any = "float32",
    shapes: Iterable[tuple[Shape, Any]] = SHAPES,
    *,
    options: Iterable[bool] = (False, True),
    bound: float | None = None,
) -> int:
    """Checks one kernel on each (shape, axis), with and without options. Returns how many calls it checked.

    Calls that the kernel declines are skipped. A wrong result raises `AssertionError`. `bound` replaces
    the relative error that polyops promises for its own kernels. `op` is a name or a fused function, which gets
    a random array for each parameter that has no default, and is compared with itself in float64.

    >>> polyops.testing.check_op("softmax", "cpu", "numba", shapes=[((4, 9), -1)])
    2
    """
    op = registry.op_name("check_op", op)
    rng, checked, place = np.random.default_rng(0), 0, placer(device)
    for shape, axis in shapes:
        for with_options in options if takes_axis(op, shape, axis) else ():
            case = make_case(op, shape, axis, dtypes.to_numpy(dtypes.from_any(dtype)), rng, with_options)
            try:
                arrays, keywords = case.arguments(place, device=device, backend=backend)
                explain(op, *arrays, **keywords)
            except (ArgumentError, AxisError) as error:
                if "backend" not in str(error):
                    raise
                continue
            check_case(case, place, bound, device=device, backend=backend)
            checked += 1
    return checked


def check_backend(device: str, backend: str | None = None, *, bound: float | None = None) -> int:
    """Runs `check_op` on every built-in op and float dtype that is registered for a device, or for one backend on it.

    Returns how many calls it checked, and raises `AssertionError` at a wrong result or if there were none.

    >>> polyops.testing.check_backend("xpu")  # doctest: +SKIP
    """
    checked = sum(
        check_op(kernel.op, device, kernel.backend, dtype, bound=bound)
        for kernel in registry.kernels()
        if kernel.device == device.partition(":")[0] and backend in (None, kernel.backend)
        if kernel.op in registry.OPS
        for dtype in kernel.dtypes
        if dtype in BOUNDS
    )
    if not checked:
        raise AssertionError(f"no kernel of device {device!r} and backend {backend!r} took any call")
    return checked
