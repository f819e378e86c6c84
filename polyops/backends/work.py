"""A problem as both numba backends see it: a formula over rows and columns, and how each operand steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyops import shapes
from polyops.dtypes import BOOL, FLOAT64, INT64, widened
from polyops.formulas import formula_for, indices_for
from polyops.formulas.base import Formula
from polyops.problem import Problem, Role
from polyops.shapes import Shape, ceil_div

_CACHED_BYTES = 1 << 20


@dataclass(frozen=True)
class Walk:
    """One operand. It is found at `base + start`, plus each coordinate times its stride."""

    name: str
    dtype: np.dtype | None  # None for an index, whose address is its value
    read_as: np.dtype
    role: Role
    written: bool
    base: str | None  # the argument that changes from call to call
    start: int | None = None
    rows: Shape = ()
    columns: Shape = ()
    repeats: int = 1  # each value serves this many columns

    @property
    def itemsize(self) -> int:
        return 1 if self.dtype is None else self.dtype.itemsize


@dataclass(frozen=True)
class Work:
    formula: Formula
    walks: tuple[Walk, ...]
    rows: Shape
    columns: Shape
    # Neighbours in memory belong to different rows, so a vector's lanes should too.
    across: bool
    # The order of summation may depend on the row's length and dtype alone.
    batch_invariant: bool
    arguments: Mapping[str, np.dtype]  # given at each call: addresses, then scalars
    constants: Mapping[str, tuple[np.dtype, Any]]
    part: int | None = None  # each row here is this many columns of a longer one

    @property
    def row_count(self) -> int:
        return math.prod(self.rows)

    @property
    def length(self) -> int:
        return math.prod(self.columns)

    @property
    def span(self) -> int:
        """The most columns that one row covers."""
        return self.length if self.part is None else self.part

    @property
    def elements(self) -> list[Walk]:
        """The operands that stream through memory."""
        return [w for w in self.walks if w.role is Role.ELEMENT and w.dtype is not None and w.repeats == 1]

    @property
    def out(self) -> Walk:
        return next(walk for walk in self.elements if walk.written)

    @property
    def emits(self) -> bool:
        return any(walk.written for walk in self.elements)

    @property
    def has_repeats(self) -> bool:
        return any(walk.repeats > 1 for walk in self.walks)

    @property
    def part_dimension(self) -> int:
        """Where parts go among the row dimensions, so that neighbouring tasks read neighbouring memory."""
        source = self.elements[0]
        # Rows that share a long operand take each part of it together, while the cache holds it.
        shared_bytes = sum(abs(walk.columns[-1]) * self.length for walk in self.elements if not walk.rows[-1])
        shares = self.rows[-1] > 1 and shared_bytes > _CACHED_BYTES
        return len(self.rows) - (self.across or shares or 0 < abs(source.rows[-1]) < abs(source.columns[-1]))

    def is_gapless_across(self, walk: Walk) -> bool:
        """Whether its rows lie side by side, and each column follows straight on from the one before."""
        return (walk.rows[-1], *walk.columns) == (walk.itemsize, self.rows[-1] * walk.itemsize)

    def with_rows_sorted(self, key: Callable[[int], int]) -> "Work":
        """The same work, with its row dimensions in the order of their keys."""
        order = sorted(range(len(self.rows)), key=key)
        walks = tuple(replace(walk, rows=tuple(walk.rows[d] for d in order)) for walk in self.walks)
        return replace(self, rows=tuple(self.rows[d] for d in order), walks=walks)

    def as_one_row(self) -> "Work":
        """It changes only rows that reduce nothing and follow one another in memory."""
        if not self.formula.spreads or self.across or len(self.rows) + len(self.columns) > 2:
            return self
        if any(walk.rows[0] != walk.columns[0] * self.length for walk in self.elements):
            return self
        walks = tuple(
            replace(walk, role=Role.ELEMENT, rows=(0,), columns=walk.rows, repeats=self.length)
            if walk.role is Role.ROW and any(walk.rows)
            else replace(walk, rows=(0,))
            for walk in self.walks
        )
        return replace(self, walks=walks, rows=(1,), columns=(self.row_count * self.length,))

    def in_parts(self, part: int) -> "Work":
        """Each row cut into rows of `part` columns, along a new row dimension."""
        at = self.part_dimension

        def inserted(values: Shape, value: int) -> Shape:
            return (*values[:at], value, *values[at:])

        walks = [replace(walk, rows=inserted(walk.rows, 0)) for walk in self.walks]
        strides = inserted((0,) * len(self.rows), part)
        walks.append(Walk("part_start", None, INT64, Role.ROW, False, None, 0, strides, (0,) * len(self.columns)))
        return replace(self, walks=tuple(walks), rows=inserted(self.rows, ceil_div(self.length, part)), part=part)


Dimension = tuple[int, Shape]  # a size, and every operand's stride


def _merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    merged: list[Dimension] = []
    for size, strides in dimensions:
        if merged and merged[-1][1] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged


def _walks(problem: Problem, formula: Formula) -> list[tuple[Walk, Shape]]:
    """Every operand and index, with its strides over the problem's own axes."""
    walks = []
    for position, operand in enumerate(problem.operands):
        dtype = operand.info.dtype
        exact = dtype if dtype == BOOL else widened(dtype)
        read_as = exact if operand.exact else problem.compute
        written = position >= len(problem.inputs)
        walk = Walk(operand.name, dtype, read_as, operand.role, written, base="@" + operand.name)
        walks.append((walk, problem.strides_of(operand)))
    for name, (strides, start, scalar) in indices_for(problem, formula).items():
        walks.append((Walk(name, None, INT64, Role.ELEMENT, False, scalar, start), strides))
    return walks


def _constants(problem: Problem, formula: Formula) -> dict[str, tuple[np.dtype, Any]]:
    real = problem.compute if problem.compute.kind == "f" else FLOAT64
    constants = formula.constants(problem.whole) | {
        f"{operand.name}.step": operand.info.strides[0] for operand in problem.inputs if operand.role is Role.TABLE
    }
    return {name: (real if isinstance(value, float) else INT64, value) for name, value in constants.items()}


def _in_memory_order(dimensions: Iterable[Dimension], leader: int) -> list[Dimension]:
    """As the operand at position `leader` has them, and merged where every operand allows."""
    return _merged(sorted(dimensions, key=lambda dimension: _distance(dimension, leader), reverse=True))


def _distance(dimension: Dimension, leader: int) -> float:
    return abs(dimension[1][leader]) or math.inf


def _placed(position: int, walk: Walk, rows: Sequence[Dimension], columns: Sequence[Dimension]) -> Walk:
    row_steps, column_steps = (tuple(steps[position] for _, steps in group) for group in (rows, columns))
    role = Role.ROW if walk.dtype is None else walk.role
    return replace(walk, role=Role.ELEMENT if any(column_steps) else role, rows=row_steps, columns=column_steps)


def _sizes(dimensions: Sequence[Dimension]) -> Shape:
    return tuple(size for size, _ in dimensions)


def work_for(problem: Problem) -> Work:
    formula = formula_for(problem)
    walks, strides = zip(*_walks(problem, formula), strict=True)
    elementwise = not problem.axes and not formula.reduces
    leader = 0 if formula.reduces else len(problem.inputs)  # the operand whose memory order is followed

    def dimensions(reduced: bool) -> Iterator[Dimension]:
        for axis, size in enumerate(problem.shape):
            if size != 1 and (axis in problem.axes) == reduced:
                yield size, tuple(steps[axis] for steps in strides)

    rows, columns = (_in_memory_order(dimensions(reduced), leader) for reduced in (False, True))
    if elementwise and rows:
        columns = [rows.pop()]
    batch_invariant = shapes.is_last_axis(problem.axes, problem.shape)
    across = bool(rows) and (
        not columns or (not batch_invariant and _distance(rows[-1], leader) < _distance(columns[-1], leader))
    )
    single: list[Dimension] = [(1, (0,) * len(walks))]
    rows, columns = rows or single, columns or single
    return Work(
        formula,
        tuple(_placed(position, walk, rows, columns) for position, walk in enumerate(walks)),
        _sizes(rows),
        _sizes(columns),
        across,
        batch_invariant,
        {"@" + operand.name: INT64 for operand in problem.operands} | dict(problem.scalars),
        _constants(problem, formula),
    )


def turned(work: Work) -> Work:
    """With nothing to reduce, vectors may as well run along whichever way the memory does."""
    if not (work.across and work.formula.spreads) or work.length == 1:
        return work
    *outer, abreast = zip(work.rows, zip(*(walk.rows for walk in work.walks), strict=True), strict=True)
    reduced = zip(work.columns, zip(*(walk.columns for walk in work.walks), strict=True), strict=True)
    rows = _in_memory_order([*outer, *reduced], work.walks.index(work.out))
    walks = tuple(_placed(position, walk, rows, [abreast]) for position, walk in enumerate(work.walks))
    return replace(work, walks=walks, rows=_sizes(rows), columns=work.rows[-1:], across=False)
