"""The plan for operands that a kernel can read as they are: it allocates or checks the results, and launches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from polyops.arrays import library_of
from polyops.arrays.library import Library
from polyops.core import dtypes, shapes
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.core.launches import picker
from polyops.core.problem import ArrayInfo, Problem, Role
from polyops.core.registry import Kernel, Launch
from polyops.core.symbolic import per_shape
from polyops.dispatch import steps
from polyops.dispatch.op import Arrays, Plan

Allocate = Callable[[], Any]
# An input, the distances from `out` between which the two overlap, and whether they may be the same array.
Hazard = tuple[int, int, int, bool]


def check_writable(library: Library, out: Any) -> None:
    if reason := library.why_unwritable(out):
        raise ArgumentError(f"out cannot be written: {reason}")


def check_place(out: Any, library: Library, home: str) -> None:
    own = library_of(out)
    if own is not library or own.device(out) != home:
        raise ArgumentTypeError(
            f"out must be a {library.name} array on {home}, as the result is, "
            f"not a {own.name} array on {own.device(out)}"
        )


def writing_to(problem: Problem, info: ArrayInfo) -> Problem:
    """The problem with `out`, which `info` describes, as one of its results."""
    results = list(problem.results)
    wanted = results[problem.out_position]
    if info.shape != wanted.shape:
        raise ArgumentError(f"out has shape {info.shape}, but the result has shape {wanted.shape}")
    if info.dtype != wanted.dtype:
        found, needed = dtypes.name_of(info.dtype), dtypes.name_of(wanted.dtype)
        raise ArgumentTypeError(f"out has dtype {found}, but the result has dtype {needed} (see dtype=)")
    if shapes.may_overlap_itself(info.shape, info.strides, info.dtype.itemsize):
        raise ArgumentError(f"out overlaps itself: it has shape {info.shape} and strides {info.strides}")
    results[problem.out_position] = replace(wanted, info=info)
    misaligned = [] if problem.is_aligned(results[problem.out_position]) else [wanted.name]
    return replace(problem, results=tuple(results), misaligned=problem.misaligned.union(misaligned))


def delivered(results: Any, position: int, out: Any) -> Any:
    """The results, with the one at `position` copied to `out` if there is one."""
    if out is None:
        return results
    library = library_of(out)
    check_writable(library, out)
    if not isinstance(results, tuple):
        library.assign(out, results)
        return out
    library.assign(out, results[position])
    return (*results[:position], out, *results[position + 1 :])


def checking_values(problem: Problem, arrays: Arrays, plan: Plan) -> Plan:
    """`plan`, after the problem's checks of inputs' values. That never waits for a GPU, or computes a lazy array."""
    for name, function, arguments in filter(None, (*problem.option_checks, problem.check)):
        source = next(operand.source or 0 for operand in problem.inputs if operand.name == name)
        library = library_of(arrays[source])
        if not library.is_lazy and library.device(arrays[source]) == "cpu":
            plan = _checked(plan, function, library.to_host, source, arguments)
    return plan


@per_shape
def _checked(
    plan: Plan, function: Callable[..., None], to_host: Callable[[Any], Any], source: int, arguments: Arrays
) -> Plan:
    def checked(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        function(to_host(arrays[source]), *arguments)
        return plan(arrays, out, scalars)

    return checked


def direct(problem: Problem, kernel: Kernel, library: Library, device: str, has_out: bool) -> Plan:
    launch = steps.prepare(problem, kernel, library, device)
    allocators = [library.allocator(result.shape, result.dtype, device) for result in problem.results]
    sources = [operand.source or 0 for operand in problem.inputs]
    operands = picker([*sources, *range(-len(allocators), 0)])  # of the arrays, followed by the results
    if len(allocators) == 1 and not has_out:
        return _one_result(launch, allocators[0], operands)
    return _any_results(launch, allocators, operands, problem.out_position if has_out else None)


@per_shape
def _one_result(launch: Launch, allocate: Allocate, operands: Callable[[Arrays], Arrays]) -> Plan:
    def plan(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        result = allocate()
        launch(operands(arrays + (result,)), scalars)  # noqa: RUF005, unpacking is slower
        return result

    return plan


@per_shape
def _any_results(
    launch: Launch, allocators: list[Allocate], operands: Callable[[Arrays], Arrays], out_at: int | None
) -> Plan:
    def plan(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        results = [out if i == out_at else allocate() for i, allocate in enumerate(allocators)]
        launch(operands((*arrays, *results)), scalars)
        return results[0] if len(results) == 1 else tuple(results)

    return plan


def guarding_out(problem: Problem, library: Library, plan: Plan, without_out: Plan) -> Plan:
    """Kernels may write over an input that `out` matches exactly. Any other overlap goes through a copy."""
    result = problem.results[problem.out_position]
    low, high = shapes.byte_span(*result.info[:2], result.dtype.itemsize)
    hazards = []
    for operand in problem.inputs:
        start, stop = shapes.byte_span(*operand.info[:2], operand.dtype.itemsize)
        alike = (
            (operand.role, operand.shape, operand.dtype.itemsize) == (result.role, result.shape, result.dtype.itemsize)
            and result.role is Role.ELEMENT
            and problem.steps is None  # a later step may read the input again
            and problem.strides_of(operand) == problem.strides_of(result)
        )
        if operand.source is not None and start < stop:
            hazards.append((operand.source, low - stop, high - start, alike))
    return _guarded(plan, without_out, library, hazards, problem.out_position)


@per_shape
def _guarded(plan: Plan, without_out: Plan, library: Library, hazards: list[Hazard], out_position: int) -> Plan:
    def guarded(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        check_writable(library, out)
        origin = library.address(out)
        for source, nearest, farthest, alike in hazards:
            distance = library.address(arrays[source]) - origin
            if nearest < distance < farthest and not (alike and distance == 0):
                return delivered(without_out(arrays, None, scalars), out_position, out)
        results = plan(arrays, out, scalars)
        library.mark_written(out)
        return results

    return guarded
