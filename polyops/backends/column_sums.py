"""Sums over all rows, such as a weight's gradient, taken in the pass that writes a formula's outputs.

The rows are dealt into bands. One task or block takes each band, and leaves its partial sums in a row of a temporary
array. An ordinary outer reduction then adds those rows and rounds once, so the order is fixed and needs no atomics.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from polyops.arrays.library import Library
from polyops.codegen.formula import Formula, Named, Scope, Vectors
from polyops.codegen.loop_nest import LoopNest, nest_for
from polyops.core.launches import in_order, picker
from polyops.core.problem import ArrayInfo, Operand, Problem, Role, half_names
from polyops.core.registry import Launch, Prepare
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import smaller

MAX_CHAIN = 256  # additions to one partial sum: a float32 would drift with more
_SHORTEST_ROW = 16  # shorter rows leave most of a vector's lanes idle
_MAX_ROW_BYTES = 168 << 10  # of a row's inputs and partial sums, which one CUDA block keeps in registers


def _is_plain(formula: Formula) -> bool:
    return not (formula.draws or formula.may_skip_rows) and formula.fill_past_limit is None


def suits(problem: Problem) -> bool:
    """Whether both backends can compute the problem's COLUMN results. Otherwise a second reduction must."""
    if len(problem.axes) != 1 or problem.part is not None or not _is_plain(problem.formula):
        return False
    (axis,), sums = problem.axes, [result for result in problem.results if result.role is Role.COLUMN]
    streams = [one for one in problem.operands if one.role is Role.ELEMENT and problem.strides_of(one)[axis] != 0]
    if not streams or any(problem.strides_of(one)[axis] != one.dtype.itemsize for one in streams):
        return False
    if any(result.halved is not None for result in sums) or any(size == 0 for size in problem.shape):
        return False
    read = sum(one.dtype.itemsize * len(half_names(one)) for one in problem.inputs if one.role is Role.ELEMENT)
    row_bytes = problem.length * (read + len(sums) * problem.compute.itemsize)
    return problem.length >= _SHORTEST_ROW and row_bytes <= _MAX_ROW_BYTES


def are_in(problem: Problem) -> bool:
    return any(result.role is Role.COLUMN for result in problem.results)


def band_count(steps: int, wanted: int) -> int:
    """The least multiple of `wanted` that keeps chains short, where each step adds one row to a partial sum."""
    return smaller(ceil_div(steps, wanted * MAX_CHAIN) * wanted, steps)


def banded_nest(problem: Problem) -> LoopNest:
    """Each COLUMN result stands for the first band's partial sums. Those of the other bands follow without gaps."""
    (axis,) = problem.axes
    shape = tuple(size if d == axis else 1 for d, size in enumerate(problem.shape))
    results = tuple(
        Operand(one.name, ArrayInfo.contiguous(shape, problem.compute), role=one.role)
        if one.role is Role.COLUMN
        else one
        for one in problem.results
    )
    return replace(nest_for(replace(problem, results=results)), is_outer=False)


@dataclass(frozen=True)
class _Totals(Formula):
    count: int

    @property
    def sum_count(self) -> int:
        return self.count

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return tuple(getattr(at, f"partials{number}") for number in range(self.count))

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {f"total{number}": total for number, total in enumerate(sums)}


def _totals(problem: Problem, results: Sequence[Operand], bands: int) -> Problem:
    (axis,), partials = problem.axes, ArrayInfo.contiguous((bands, problem.length), problem.compute)
    inputs = tuple(Operand(f"partials{number}", partials) for number in range(len(results)))
    infos = (ArrayInfo((problem.length,), (problem.strides_of(one)[axis],), one.dtype) for one in results)
    totals = tuple(Operand(f"total{number}", info, role=Role.ROW) for number, info in enumerate(infos))
    misaligned = frozenset(new.name for new, old in zip(totals, results, strict=True) if old.name in problem.misaligned)
    formula = _Totals(problem.compute, len(results))
    planned: dict[str, Any] = {"scalars": problem.scalars, "misaligned": misaligned, "threads": problem.threads}
    return Problem(formula, partials.shape, (0,), inputs, totals, **planned)


def with_totals(
    problem: Problem, library: Library, device: str, prepare: Prepare, banded: Launch, bands: int
) -> Launch:
    """`banded`, which runs the problem's `banded_nest`, and then the reduction over its bands."""
    positions = [position for position, operand in enumerate(problem.operands) if operand.role is Role.COLUMN]
    totals = _totals(problem, [problem.operands[position] for position in positions], bands)
    count, allocate = len(problem.operands), library.allocator(totals.shape, problem.compute, device)
    partials = {position: count + number for number, position in enumerate(positions)}
    picks = [picker([partials.get(i, i) for i in range(count)]), picker([*partials.values(), *positions])]
    return in_order([banded, prepare(totals, library, device)], picks, [allocate] * len(positions))
