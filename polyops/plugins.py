"""Lets other code add devices, and kernels written as plain functions of arrays."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from polyops import canonical, registry
from polyops import dtypes as dtype_names
from polyops.arrays.library import Library
from polyops.errors import ArgumentTypeError
from polyops.problem import Problem, Role
from polyops.registry import Device, Kernel, Launch

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel need not take an option while it has this value.
_NEUTRAL_OPTIONS = {
    "algorithm": "accurate",
    "scale": 1.0,
    "temperature": 1.0,
    "causal": False,
    "average": False,
    "label_smoothing": 0.0,
}


def register_device(
    name: str,
    *,
    available: bool | Callable[[], bool] = True,
    to_device: Callable[[np.ndarray], Any] = np.asarray,
    to_host: Callable[[Any], np.ndarray] = np.asarray,
) -> None:
    """Add a device. `to_device` makes its kernels' arrays from NumPy's, and `to_host` does the reverse.

    While `available` is false, calls for the device fall back to the CPU. A name that is taken raises.

    >>> polyops.register_device("abacus", available=False)
    >>> "abacus" in polyops.devices()
    False
    """

    def why_absent() -> str | None:
        return (
            None
            if (available() if callable(available) else available)
            else "it reports that it is not available"
        )

    registry.add_device(Device(name, why_absent, to_device=to_device, to_host=to_host))


def register_kernel(
    op: str,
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
    those with a value per row lack the n. The function fills the results. It is passed over for a call with an
    option that it does not take, or if `supports(problem)` returns a reason. The built-in backends have
    priority 100 (numba) and 50 (cuDNN). Registering the same op, device and backend twice raises.

    >>> @polyops.register_kernel("max", device="cpu", backend="plain", dtypes=["float32"])
    ... def plain_max(x, out):
    ...     x.max(axis=1, out=out)
    >>> ops.max(np.float32([[1, 5], [3, 2]]), axis=1, backend="plain")
    array([5., 3.], dtype=float32)
    """
    try:
        names = tuple(dtype_names.name_of(dtype_names.from_any(dtype)) for dtype in dtypes)
    except TypeError as error:
        raise ArgumentTypeError(f"register_kernel: dtypes must be a list of dtypes: {error}") from None

    def decorate(function: Function) -> Function:
        def refusal(problem: Problem) -> str | None:
            return _option_not_taken(function, problem) or (supports(problem) if supports else None)

        prepare = functools.partial(_prepare, function, device, last_axis_only)
        registry.add_kernel(
            Kernel(
                op,
                device,
                backend,
                names,
                priority,
                prepare,
                last_axis_only,
                any_library=False,
                supports=refusal,
            )
        )
        return function

    return decorate


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _option_not_taken(function: Callable[..., Any], problem: Problem) -> str | None:
    needed = [name for name, value in problem.options.items() if _NEUTRAL_OPTIONS.get(name, ()) != value]
    needed += [operand.name for operand in problem.operands if operand.keyword] + list(problem.scalars)
    missing = [name for name in needed if not _takes(function, name)]
    return f"it does not take {', '.join(missing)}" if missing else None


def _prepare(
    function: Callable[..., Any],
    kind: str,
    last_axis_only: bool,
    problem: Problem,
    library: Library,
    place: str,
) -> Launch:
    device = registry.find_device(kind)
    outer, length, inner = canonical.outer_n_inner(problem)
    shapes = {
        Role.ELEMENT: (outer, length) if last_axis_only else (outer, length, inner),
        Role.ROW: (outer,) if last_axis_only else (outer, inner),
    }
    options = {name: value for name, value in problem.options.items() if _takes(function, name)}
    count = len(problem.inputs)

    def launch(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        # The function may write a result before it has read all its input, so it never gets the two as one.
        fresh = [
            library.allocator(result.info.shape, result.info.dtype, place)()
            if any(
                math.prod(a.shape) and library.address(a) == library.address(array) for a in arrays[:count]
            )
            else array
            for result, array in zip(problem.results, arrays[count:], strict=True)
        ]
        given = [
            device.to_device(array.reshape(shapes.get(operand.role, array.shape)))
            for operand, array in zip(problem.operands, (*arrays[:count], *fresh), strict=True)
        ]
        pairs = list(zip(problem.operands, given, strict=True))
        keywords = {operand.name: array for operand, array in pairs if operand.keyword}
        keywords |= dict(zip(problem.scalars, scalars, strict=True))
        function(*(array for operand, array in pairs if not operand.keyword), **options, **keywords)
        for result, computed in zip(arrays[count:], given[count:], strict=True):
            library.assign(result, device.to_host(computed).reshape(result.shape))

    return canonical.on_contiguous(problem, library, place, launch)
