"""A problem as both numba backends see it: a formula over rows and columns, and each operand's strides."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyops.codegen.formula import Formula, Index, IndexKind
from polyops.core import shapes
from polyops.core.dtypes import BOOL, FLOAT64, INT64, widened
from polyops.core.problem import Constant, Operand, Problem, Role, Stage, half_names
from polyops.core.shapes import Shape, ceil_div
from polyops.core.symbolic import value_of

_CACHED_BYTES = 1 << 20


def address_param(operand: str) -> str:
    return f"{operand}.address"


@dataclass(frozen=True)
class View:
    """One operand or index. It is found at `base + start`, plus each coordinate times its stride."""

    name: str
    dtype: np.dtype | None  # None for an index, whose address is its value
    read_as: np.dtype
    role: Role
    written: bool
    base: str | None  # the argument that changes from call to call
    start: int | None = None
    rows: Shape = ()  # strides, in bytes
    columns: Shape = ()
    index_kind: IndexKind = IndexKind.PLAIN

    @property
    def itemsize(self) -> int:
        return 1 if self.dtype is None else self.dtype.itemsize


@dataclass(frozen=True)
class LoopNest:
    """A row is one position on the axes that are not reduced, and its columns are the reduced ones.

    Neighbouring axes are merged where the strides allow, and each group runs from the largest stride to the smallest.
    """

    formula: Formula
    views: tuple[View, ...]
    rows: Shape
    columns: Shape
    # Neighbours in memory belong to different rows, so a vector's lanes should too. Otherwise it is an inner reduction.
    is_outer: bool
    # The order of summation may depend on the row's length and the dtypes alone.
    batch_invariant: bool
    arguments: Mapping[str, np.dtype]  # given at each call: addresses, then scalars
    constants: Mapping[str, tuple[np.dtype, Any]]
    part: int | None = None  # each row here is this many columns of a longer one

    @property
    def row_count(self) -> int:
        return math.prod(self.rows)

    @property
    def inner_size(self) -> int:
        """The rows along the last row dimension. In an outer reduction they lie side by side."""
        return self.rows[-1]

    @property
    def length(self) -> int:
        return math.prod(self.columns)

    @property
    def span(self) -> int:
        """The most columns that one row covers: its part, or else its length."""
        return self.length if self.part is None else self.part

    @property
    def elements(self) -> list[View]:
        """The operands that stream through memory."""
        return [view for view in self.views if view.role is Role.ELEMENT and view.dtype is not None]

    @property
    def outputs(self) -> list[View]:
        return [view for view in self.elements if view.written]

    @property
    def column_results(self) -> list[View]:
        return [view for view in self.views if view.role is Role.COLUMN]

    @property
    def part_dimension(self) -> int:
        """Where parts go among the row dimensions, so that neighbouring tasks read neighbouring memory."""
        source = self.elements[0]
        # Rows that share a long operand take each part of it together, while the cache holds it.
        shared_bytes = sum(abs(view.columns[-1]) * self.length for view in self.elements if not view.rows[-1])
        shares = self.inner_size > 1 and shared_bytes > _CACHED_BYTES
        return len(self.rows) - bool(self.is_outer or shares or 0 < abs(source.rows[-1]) < abs(source.columns[-1]))

    def is_flat(self, view: View) -> bool:
        """Whether its rows lie side by side, and each column follows straight on from the one before."""
        return (view.rows[-1], *view.columns) == (view.itemsize, self.inner_size * view.itemsize)

    def with_rows_sorted(self, key: Callable[[int], int]) -> "LoopNest":
        """The same nest, with its row dimensions in the order of their keys."""
        order = sorted(range(len(self.rows)), key=key)
        views = tuple(replace(view, rows=tuple(view.rows[d] for d in order)) for view in self.views)
        return replace(self, rows=tuple(self.rows[d] for d in order), views=views)

    def in_parts(self, part: int) -> "LoopNest":
        """Each row cut into rows of `part` columns, along a new row dimension."""
        at = self.part_dimension

        def inserted(values: Shape, value: int) -> Shape:
            return (*values[:at], value, *values[at:])

        views = [replace(view, rows=inserted(view.rows, 0)) for view in self.views]
        strides = inserted((0,) * len(self.rows), part), (0,) * len(self.columns)
        views.append(View("part_start", None, INT64, Role.ROW, False, None, 0, *strides, IndexKind.PART_START))
        return replace(self, views=tuple(views), rows=inserted(self.rows, ceil_div(self.length, part)), part=part)


Dimension = tuple[int, Shape]  # a size, and every operand's stride


def _indices(problem: Problem) -> dict[str, Index]:
    """The formula's indices. In a part of a larger array they count as they do in that array."""
    indices = problem.formula.indices(problem.whole)
    if problem.part is None:
        return indices
    stage, whole, origin = problem.part
    batch = (0,) * (len(problem.shape) - len(whole.shape))  # on these axes the whole is repeated, as under vmap
    indices = {name: index._replace(strides=batch + index.strides) for name, index in indices.items()}
    return {
        name: index._replace(start=index.start + sum(a * b for a, b in zip(origin, index.strides, strict=True)))
        for name, index in indices.items()
        # The combining stage's columns are parts, so it has only the indices of rows.
        if stage is not Stage.COMBINE or not any(index.strides[axis] for axis in problem.axes)
    }


def _widest_first(problem: Problem) -> list[Operand]:
    """The inputs. The loops follow the first, so that must not be one that is broadcast."""
    elements = [operand for operand in problem.inputs if operand.role is Role.ELEMENT]
    widest = max(elements, key=lambda operand: sum(size != 1 for size in operand.shape), default=None)
    return sorted(problem.inputs, key=lambda operand: operand is not widest)


def _views(problem: Problem) -> list[tuple[View, Shape]]:
    """Every operand and index, with its strides over the problem's own axes."""
    views = []
    for position, operand in enumerate((*_widest_first(problem), *problem.results)):
        dtype = operand.info.dtype
        exact = dtype if dtype == BOOL else widened(dtype)
        read_as = exact if operand.exact else problem.compute
        written = position >= len(problem.inputs)
        starts = (None,) if operand.halved is None else (0, problem.half_offset(operand))
        for name, start in zip(half_names(operand), starts, strict=True):
            view = View(name, dtype, read_as, operand.role, written, address_param(operand.name), start)
            views.append((view, problem.strides_of(operand)))
    for name, (strides, start, scalar, kind) in _indices(problem).items():
        views.append((View(name, None, INT64, Role.ELEMENT, False, scalar, start, index_kind=kind), strides))
    return views


def _constants(problem: Problem) -> dict[str, tuple[np.dtype, Any]]:
    real = problem.compute if problem.compute.kind == "f" else FLOAT64
    constants = problem.formula.constants(problem.whole) | {
        f"{operand.name}.stride": operand.info.strides[0] for operand in problem.inputs if operand.role is Role.TABLE
    }
    return {
        name: one if isinstance(one, Constant) else (real if isinstance(value_of(one), float) else INT64, one)
        for name, one in constants.items()
    }


def _distance(dimension: Dimension, leader: int) -> float:
    return abs(dimension[1][leader]) or math.inf


def _in_memory_order(dimensions: Iterable[Dimension], leader: int) -> list[Dimension]:
    """As the operand at position `leader` has them, and merged where every operand allows."""
    merged: list[Dimension] = []
    for size, strides in sorted(dimensions, key=lambda dimension: _distance(dimension, leader), reverse=True):
        if merged and merged[-1][1] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged


def _placed(view: View, position: int, rows: Sequence[Dimension], columns: Sequence[Dimension], free: bool) -> View:
    """`free` says that the formula takes an input either way: with a value per element, or per row."""
    row_strides, column_strides = (tuple(strides[position] for _, strides in group) for group in (rows, columns))
    role = Role.ROW if view.dtype is None or (free and not view.written) else view.role
    role = Role.ELEMENT if any(column_strides) and role is not Role.COLUMN else role
    return replace(view, role=role, rows=row_strides, columns=column_strides)


def nest_for(problem: Problem) -> LoopNest:
    formula = problem.formula
    views, strides = zip(*_views(problem), strict=True)
    sums_columns = any(view.role is Role.COLUMN for view in views)
    axes = () if formula.is_elementwise and not sums_columns else problem.axes
    # The operand whose order in memory the loops follow.
    leader = 0 if formula.reduces or formula.earlier_rounds else [view.written for view in views].index(True)

    def dimensions(reduced: bool) -> Iterator[Dimension]:
        for axis, size in enumerate(problem.shape):
            if size != 1 and (axis in axes) == reduced:
                yield size, tuple(own[axis] for own in strides)

    rows, columns = (_in_memory_order(dimensions(reduced), leader) for reduced in (False, True))
    if not axes and not formula.reduces and rows:
        columns = [rows.pop()]
    is_outer = bool(rows) and (not columns or _distance(rows[-1], leader) < _distance(columns[-1], leader))
    single: list[Dimension] = [(1, (0,) * len(views))]
    rows, columns = rows or single, columns or single
    return LoopNest(
        formula,
        tuple(_placed(view, position, rows, columns, formula.is_elementwise) for position, view in enumerate(views)),
        tuple(size for size, _ in rows),
        tuple(size for size, _ in columns),
        is_outer,
        shapes.is_last_axis(axes, problem.shape) and not is_outer and problem.is_batch_invariant,
        {address_param(operand.name): INT64 for operand in problem.operands} | dict(problem.scalars),
        _constants(problem),
    )
