"""Builds the Dask graph of a call. Only statistics cross between chunks."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import Task, TaskRef
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from polyops.arrays import with_axes
from polyops.codegen.selection.formula import Selection
from polyops.core import dtypes
from polyops.core.problem import Operand, Problem, Role
from polyops.core.shapes import Shape, ceil_div
from polyops.dask import holding, tasks
from polyops.dask.recompute import recomputed
from polyops.dispatch.op import Array
from polyops.dispatch.parts import InParts, Named
from polyops.dispatch.steps import steps_of

Chunks = tuple[Shape, ...]

_FAN_IN = 16  # parts that one task combines


def _chunked(array: Array, chunks: Any) -> Array:
    if not array.size and array.ndim:  # Dask leaves the chunks of an empty array as they are
        return da.empty_like(meta_from_array(array), shape=array.shape, chunks=chunks)
    return array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks)


def _leading(array: Array) -> Array:
    """The first argument, without empty chunks. The other operands and the results follow its chunks."""
    if not isinstance(array, da.Array):
        return _chunked(array, "auto" if array.size else -1)
    return _chunked(array, tuple(tuple(filter(None, sizes)) or (0,) for sizes in array.chunks))


def _aligned(whole: Problem, operand: Operand, array: Array, chunks: Chunks) -> Any:
    """An operand with the whole's rank, and its chunks along every axis where it is not broadcast."""
    if operand.role is Role.TABLE:
        return _chunked(array, -1).to_delayed(optimize_graph=False)[0]
    rank = len(whole.shape)
    if operand.role is Role.ROW and 0 < array.ndim < rank:
        own_axes: Sequence[int] = [axis for axis in range(rank) if axis not in whole.axes]
    else:
        own_axes = range(rank - len(operand.info.shape), rank)[: array.ndim]
    if array.ndim < rank:
        array = array[tuple(slice(None) if axis in own_axes else None for axis in range(rank))]
    own = zip(array.shape, whole.shape, chunks, strict=True)
    return _chunked(array, tuple(sizes if size == full else (size,) for size, full, sizes in own))


@dataclass(frozen=True)
class _Builder:
    """Builds one round of one step of a call."""

    parts: InParts
    first: Array
    earlier: Array | None = None  # the summaries of the pass before, if this one needs its statistics
    is_followed: bool = False  # by a pass that needs its statistics

    def blocks(self, function: Callable[..., Any], arrays: Sequence[Any], chunks: Chunks, dtype: np.dtype) -> Array:
        meta = meta_from_array(self.first, dtype=dtypes.to_numpy(dtype))
        return da.map_blocks(function, *arrays, chunks=chunks, meta=meta, dtype=meta.dtype)

    def stage(
        self, task: Callable[..., Any], earlier: Array | None, operands: Named, chunks: Chunks, dtype: np.dtype
    ) -> Array:
        starts = tuple((0, *itertools.accumulate(map(int, sizes))) for sizes in self.first.chunks)
        is_read_again = task is tasks.partial_chunk and (self.is_followed or bool(self.parts.whole.outputs))
        function = functools.partial(task, tasks.Layer(self.parts, tuple(operands), starts, is_read_again))
        operands = operands if earlier is None else self.read_again(operands, earlier)
        return self.blocks(function, (earlier, *operands.values()), chunks, dtype)

    def row_chunks(self, grid: Shape) -> Chunks:
        """For a number per row in each block of a grid."""
        axes = self.parts.whole.axes
        return tuple((1,) * grid[axis] if axis in axes else sizes for axis, sizes in enumerate(self.first.chunks))

    def result(self, tuples: Array, position: int, operand: Operand) -> Array:
        """One result, from blocks that each hold a tuple of them."""
        whole, per_row = self.parts.whole, operand.role is Role.ROW
        chunks = self.row_chunks(tuples.numblocks) if per_row else self.first.chunks
        chunks = tuple((2 * own[0],) if axis == operand.halved else own for axis, own in enumerate(chunks))
        if operand.role is Role.RANKED:
            chunks = tuple((operand.shape[axis],) if axis in whole.axes else own for axis, own in enumerate(chunks))
        array = self.blocks(operator.getitem, (tuples, position), chunks, operand.info.dtype)
        return array if array.ndim == len(operand.info.shape) else array.squeeze(whole.axes)

    def in_one_pass(self, operands: Named) -> list[Array]:
        results = self.parts.whole.results
        tuples = self.stage(tasks.run_chunk, self.earlier, operands, self.first.chunks, results[-1].info.dtype)
        return [self.result(tuples, position, result) for position, result in enumerate(results)]

    def in_stages(self, operands: Named) -> tuple[list[Array], Array]:
        """The results, and the rows' summaries."""
        whole, chunks = self.parts.whole, self.row_chunks(self.first.numblocks)
        summaries = self.stage(tasks.partial_chunk, self.earlier, operands, chunks, whole.compute)
        while _part_count(summaries, whole.axes) > 1:
            summaries = self.combined(summaries)

        tuples = self.blocks(tasks.row_results, (summaries,), summaries.chunks, whole.compute)
        rows = [result for result in whole.results if result.role is Role.ROW]
        results = [self.result(tuples, position, result) for position, result in enumerate(rows)]
        if whole.outputs:
            elements = {name: array for name, array in operands.items() if name in tasks.element_names(whole)}
            tuples = self.stage(tasks.epilogue_chunk, summaries, elements, self.first.chunks, whole.outputs[0].dtype)
            results += [self.result(tuples, position, output) for position, output in enumerate(whole.outputs)]
        named = dict(zip((*rows, *whole.outputs), results, strict=True))
        return [named[result] for result in whole.results], summaries

    def combined(self, summaries: Array) -> Array:
        """One level of the tree: each block combines some neighbours along the reduced axes."""
        counts, steps, room = summaries.numblocks, [1] * summaries.ndim, _FAN_IN
        for axis in self.parts.whole.axes:
            steps[axis] = min(room, counts[axis])
            room //= steps[axis]
        grid, name = tuple(map(ceil_div, counts, steps)), f"{tasks.combine_summaries.__name__}-{tokenize(summaries)}"
        layer = {}
        for block in np.ndindex(grid):
            ranges = (range(count)[i * step :][:step] for i, step, count in zip(block, steps, counts, strict=True))
            sources = (TaskRef((summaries.name, *part)) for part in itertools.product(*ranges))
            layer[name, *block] = Task((name, *block), tasks.combine_summaries, self.parts, *sources)
        graph = HighLevelGraph.from_collections(name, layer, [summaries])
        return da.Array(graph, name, self.row_chunks(grid), meta=summaries)

    def read_again(self, operands: Named, summaries: Array) -> Named:
        """For a pass that waits for the summaries. Dask holds a row's chunks until then, if it can."""
        whole = self.parts.whole
        elements = tasks.element_names(whole)
        full = {name: array for name, array in operands.items() if name in elements and array.shape == whole.shape}
        sizes = zip(self.first.chunksize, whole.shape, summaries.shape, strict=True)
        count = math.prod(chunk if rows == size else size for chunk, size, rows in sizes)
        held_bytes = count * sum(array.itemsize for array in full.values())
        if not full or holding.may_hold(held_bytes, meta_from_array(self.first)):
            return operands
        return {**operands, **dict(zip(full, recomputed(list(full.values()), summaries), strict=True))}


def _part_count(array: Array, axes: Shape) -> int:
    return math.prod(array.numblocks[axis] for axis in axes)


def _of_problem(builder: _Builder, first_name: str, arrays: Named) -> tuple[list[Array], Array | None]:
    """The results, and any summaries. `builder.first` gives each task its shape and library, even if it is unread."""
    whole, first = builder.parts.whole, builder.first
    operands = {first_name: first}
    for operand in whole.inputs:
        if operand.name != first_name:
            operands[operand.name] = _aligned(whole, operand, arrays[operand.name], first.chunks)
    if _part_count(first, whole.axes) == 1 or not (whole.formula.reduces or whole.formula.earlier_rounds):
        return builder.in_one_pass(operands), None
    summaries, rounds = builder.earlier, whole.rounds()
    for problem in rounds:
        is_followed = builder.is_followed or problem is not rounds[-1]
        own = _Builder(replace(builder.parts, whole=problem), first, summaries, is_followed)
        results, summaries = own.in_stages(operands)
        operands = operands | {result.name: array for result, array in zip(problem.results, results, strict=True)}
    return results, summaries


def _grid(whole: Problem, arrays: Named) -> Chunks:
    """Chunks that all operands can follow. Halves stay in one chunk."""
    axes, halved = range(len(whole.shape)), {operand.halved for operand in whole.operands}
    spread = (with_axes(arrays[one.name], one.dims or (), axes) for one in whole.inputs)
    lazy = [_leading(array) for array in spread if isinstance(array, da.Array)]
    return tuple(
        next((one.chunks[axis] for one in lazy if one.shape[axis] == size and axis not in halved), (size,))
        for axis, size in enumerate(whole.shape)
    )


def _frame(problem: Problem, arrays: Named, grid: Chunks, like: Array) -> tuple[str, Array]:
    """An array of the problem's shape, and its name. It has the grid's chunks along each axis of the same size."""
    by_axis = {(axis, sum(sizes)): sizes for axis, sizes in enumerate(grid)}
    chunks = tuple(by_axis.get((axis, size), (size,)) for axis, size in enumerate(problem.shape))
    for operand in problem.inputs:
        if operand.role is Role.ELEMENT and operand.shape == problem.shape:
            return operand.name, _chunked(arrays[operand.name], chunks)
    point = da.zeros_like(da.from_array(meta_from_array(like, ndim=1)), dtype=bool, shape=(), chunks=())
    return tasks.UNREAD, da.broadcast_to(point, problem.shape, chunks)


def _of_traced(parts: InParts, arrays: dict[str, Array], like: Array) -> list[Array]:
    """A traced problem's operands may have their axes in any order, and none need have them all."""
    steps, grid, summaries = steps_of(parts.whole, sums_columns=False), _grid(parts.whole, arrays), None
    saved = {result.name for result in steps[0].results}
    for step in steps:
        axes, spread = range(len(step.shape)), step.with_all_axes()
        inputs = {one.name: with_axes(arrays[one.name], one.dims or (), axes) for one in step.inputs}
        name, first = _frame(spread, inputs, grid, like)
        # Later steps read the elements again beside the row values that the first one saved.
        earlier = summaries if first.chunks == grid and not saved.isdisjoint(inputs) else None
        builder = _Builder(replace(parts, whole=spread), first, earlier, is_followed=step is steps[0] is not steps[-1])
        results, own = _of_problem(builder, name, inputs)
        summaries = own if step is steps[0] else summaries
        arrays |= {
            one.name: with_axes(array, axes, one.dims or ()) for one, array in zip(step.results, results, strict=True)
        }
    return [arrays[result.name] for result in parts.whole.results]


def _of_selection(parts: InParts, arrays: Named) -> list[Array]:
    """It needs each row in one chunk."""
    whole, first = parts.whole, _leading(arrays["x"])
    if _part_count(first, whole.axes) > 1:
        first = _chunked(first, tuple(-1 if axis in whole.axes else "auto" for axis in range(first.ndim)))
    return _of_problem(_Builder(parts, first), "x", arrays)[0]


def lazy_results(parts: InParts, arrays: Sequence[Array]) -> list[Array]:
    whole = parts.whole
    named = {operand.name: arrays[operand.source or 0] for operand in whole.inputs}
    if isinstance(whole.formula, Selection):
        return _of_selection(parts, named)
    if any(operand.dims is not None for operand in whole.operands):
        return _of_traced(parts, named, arrays[0])
    first_name = next((operand.name for operand in whole.inputs if operand.source == 0), tasks.UNREAD)
    return _of_problem(_Builder(parts, _leading(arrays[0])), first_name, named)[0]
