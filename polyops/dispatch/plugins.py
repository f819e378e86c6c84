"""Lets other code add devices, and kernels written as plain functions of arrays."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from polyops.arrays import with_axes
from polyops.arrays.library import Library
from polyops.backends import contiguous
from polyops.core import dtypes as dtype_names
from polyops.core import registry
from polyops.core.errors import ArgumentTypeError, BackendError
from polyops.core.problem import Operand, Problem, Role
from polyops.core.registry import Device, Kernel, Launch

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel need not take an option while it has this value.
_NEUTRAL_OPTIONS = {
    "algorithm": "accurate",
    "scale": 1.0,
    "temperature": 1.0,
    "causal": False,
    "average": False,
    "ties": "split",
    "label_smoothing": 0.0,
}


def _require(who: str, name: str, value: Any, is_valid: bool, wanted: str) -> None:
    if not is_valid:
        raise ArgumentTypeError(f"{who}: {name} must be {wanted}, not {value!r}")


def register_device(
    name: str,
    *,
    available: bool | Callable[[], bool] = True,
    to_device: Callable[[np.ndarray], Any] = np.asarray,
    to_host: Callable[[Any], np.ndarray] = np.asarray,
) -> None:
    """Add a device. `to_device` makes its kernels' arrays from NumPy's, and `to_host` does the reverse.

    While `available` is false, calls for the device fall back to the CPU. A function is asked by
    `polyops.devices()` and before each new kind of call, but not before a repeated one. A name that is
    taken raises.

    >>> polyops.register_device("abacus", available=False)
    >>> "abacus" in polyops.devices()
    False
    """
    for argument, function in (("to_device", to_device), ("to_host", to_host)):
        _require("register_device", argument, function, callable(function), "a function")
    was_present = None

    def why_absent() -> str | None:
        nonlocal was_present
        present = bool(available() if callable(available) else available)
        if was_present not in (None, present):
            registry.forget_plans()
        was_present = present
        return None if present else "it reports that it is not available"

    registry.add_device(Device(name, why_absent, to_device=to_device, to_host=to_host))


def register_kernel(
    op: Any,
    *,
    device: str,
    backend: str,
    dtypes: Iterable[Any] = ("float16", "bfloat16", "float32", "float64"),
    last_axis_only: bool = False,
    priority: int = 0,
    supports: Callable[[Problem], str | None] | None = None,
) -> Callable[[Function], Function]:
    """A decorator that registers `function(*inputs, *results, **options)` as a kernel for `op`.

    Arrays arrive validated and contiguous, as (outer, n, inner), or (rows, n) with `last_axis_only`;
    those with a value per row lack the n. The function fills the results. A keyword-only parameter with no
    default is None when the call lacks that option.

    The kernel is passed over for a call with an option that it does not take, for input-shaped floats of
    different dtypes, or if `supports(problem)` returns a reason. The built-in backends have priority 100
    (numba) and 50 (cuDNN). Registering the same op, device and backend twice raises.

    >>> @polyops.register_kernel("max", device="cpu", backend="plain", dtypes=["float32"])
    ... def plain_max(x, out):
    ...     x.max(axis=1, out=out)
    >>> ops.max(np.float32([[1, 5], [3, 2]]), axis=1, backend="plain")
    array([5., 3.], dtype=float32)
    """
    require = functools.partial(_require, "register_kernel")
    require("device", device, isinstance(device, str) and device.isidentifier(), "a name with no number")
    require("backend", backend, isinstance(backend, str) and bool(backend), "a name")
    require("priority", priority, isinstance(priority, numbers.Real), "a number")
    require("supports", supports, supports is None or callable(supports), "a function")
    op, names = getattr(op, "name", op), _dtype_names(dtypes)
    require("dtypes", dtypes, bool(names), "a list of real dtypes of at most 64 bits")

    def decorate(function: Function) -> Function:
        require("the kernel", function, callable(function), "a function")

        def refusal(problem: Problem) -> str | None:
            return (
                _option_not_taken(function, problem)
                or _mixed_dtypes(problem)
                or _mixed_halves(problem)
                or (supports(problem) if supports else None)
            )

        prepare = functools.partial(
            _on_whole_rows, functools.partial(_prepare, function, device, backend, last_axis_only)
        )
        registry.add_kernel(
            Kernel(op, device, backend, names, priority, prepare, last_axis_only, any_library=False, supports=refusal)
        )
        return function

    return decorate


def _dtype_names(dtypes: Any) -> tuple[str, ...]:
    """Empty unless `dtypes` lists supported dtypes."""
    try:
        listed = [] if isinstance(dtypes, str) else [dtype_names.from_any(dtype) for dtype in dtypes]
    except (TypeError, ValueError):
        return ()
    return tuple(map(dtype_names.name_of, listed)) if set(listed) <= set(dtype_names.SUPPORTED) else ()


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _option_not_taken(function: Callable[..., Any], problem: Problem) -> str | None:
    needed = [name for name, value in problem.options.items() if _NEUTRAL_OPTIONS.get(name, ()) != value]
    needed += [operand.name for operand in problem.operands if operand.keyword] + list(problem.scalars)
    missing = [name for name in needed if not _takes(function, name)]
    return f"it does not take {', '.join(missing)}" if missing else None


def _mixed_dtypes(problem: Problem) -> str | None:
    """A kernel that is registered for a dtype may read and write by address, and trust that dtype."""
    if problem.dtype not in dtype_names.FLOATS:
        return None
    for operand in problem.operands:
        is_mask_or_labels = operand.exact and operand.dtype not in dtype_names.FLOATS
        if (
            operand.role is Role.ELEMENT
            and not (operand.keyword or is_mask_or_labels)
            and operand.info.dtype != problem.dtype
        ):
            found, wanted = dtype_names.name_of(operand.info.dtype), dtype_names.name_of(problem.dtype)
            return f"it needs one dtype throughout, but {operand.name} is {found} and not {wanted}"
    return None


def _mixed_halves(problem: Problem) -> str | None:
    halved = {operand.halved for operand in problem.operands} - {None}
    if any(operand.halved is None and halved.intersection(operand.dims or ()) for operand in problem.operands):
        return "its arrays have rows of two lengths"
    return None


def _on_whole_rows(prepare: Callable[..., Launch], problem: Problem, library: Library, place: str) -> Launch:
    """For a traced problem, whose operands may have their axes in any order, and be seen as halves."""
    if all(operand.dims is None for operand in problem.operands):
        return prepare(problem, library, place)
    spread, halved = problem.with_all_axes(), {operand.halved for operand in problem.operands}
    inputs, results = (tuple(replace(one, halved=None) for one in group) for group in (spread.inputs, spread.results))
    shape = tuple(size * (1 + (axis in halved)) for axis, size in enumerate(problem.shape))
    launch = prepare(replace(spread, shape=shape, inputs=inputs, results=results), library, place)

    def spread_out(operand: Operand, array: Any) -> Any:
        is_as_it_is = operand.dims is None or operand.role is Role.COLUMN
        return array if is_as_it_is else with_axes(array, operand.dims or (), range(len(shape)))

    return lambda arrays, scalars: launch(list(map(spread_out, problem.operands, arrays)), scalars)


def _fixed_keywords(function: Callable[..., Any], problem: Problem) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    required = dict.fromkeys(p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty)
    return required | {name: value for name, value in problem.options.items() if _takes(function, name)}


def _prepare(
    function: Callable[..., Any],
    kind: str,
    backend: str,
    last_axis_only: bool,
    problem: Problem,
    library: Library,
    place: str,
) -> Launch:
    device = registry.find_device(kind)
    outer, length, inner = contiguous.outer_n_inner(problem)
    shapes = {
        Role.ELEMENT: (outer, length) if last_axis_only else (outer, length, inner),
        Role.RANKED: (outer, -1) if last_axis_only else (outer, -1, inner),
        Role.ROW: (outer,) if last_axis_only else (outer, inner),
    }
    options = _fixed_keywords(function, problem)
    count = len(problem.inputs)

    def launch(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        # The function may write a result before it has read all its input, so it never gets the two as one.
        fresh = [
            library.allocator(result.info.shape, result.info.dtype, place)()
            if any(math.prod(a.shape) and library.address(a) == library.address(array) for a in arrays[:count])
            else array
            for result, array in zip(problem.results, arrays[count:], strict=True)
        ]
        given = [
            device.to_device(array.reshape(shapes.get(operand.role, array.shape)))
            for operand, array in zip(problem.operands, (*arrays[:count], *fresh), strict=True)
        ]
        pairs = list(zip(problem.operands, given, strict=True))
        keywords = options | dict(zip(problem.scalars, scalars, strict=True))
        keywords |= {operand.name: array for operand, array in pairs if operand.keyword}
        returned = function(*(array for operand, array in pairs if not operand.keyword), **keywords)
        if getattr(returned, "shape", ()) and not any(returned is array for array in given[count:]):
            raise BackendError(f"backend {backend!r} on {kind} returned an array, but must fill its results")
        for result, computed in zip(arrays[count:], given[count:], strict=True):
            library.assign(result, device.to_host(computed).reshape(result.shape))

    return contiguous.on_contiguous(problem, library, place, launch)
