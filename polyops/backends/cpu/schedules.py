"""Chooses the CPU kernel for some work, and cuts the work into tasks.

Whatever decides the order of a sum depends on the shape alone, never on the number of threads.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from polyops.backends.cpu import panels
from polyops.backends.cpu.panels import Cut, Panels
from polyops.backends.cpu.sizes import (
    BATCH_ELEMENTS,
    KEPT_WEIGHTS_BYTES,
    MOST_WOVEN,
    PANEL_BYTES,
    RECORD_BYTES,
    SCRATCH_BYTES,
    SEGMENT,
    SHORT_ROW,
    SLOTS_BYTES,
    TILE_BYTES,
    VECTOR_BYTES,
    block_for,
)
from polyops.backends.spec import Binding, Layout, Step, bind
from polyops.backends.split import split
from polyops.backends.work import Work
from polyops.problem import Role
from polyops.shapes import ceil_div

_NARROWEST_VECTOR = 4  # with fewer rows side by side, transposing them is quicker
_NARROWEST_ROW = 8
_FEWEST_TURNS = 8  # that repay folding the lanes of woven rows
WIDEST_TILE = 1024
TASKS_WANTED = 32  # long rows are cut into parts until there are this many tasks

MEASURE, FINISH, EMIT = 1, 2, 4


@dataclass(frozen=True)
class CpuSpec:
    """All that one CPU kernel is compiled for."""

    schedule: str  # the module that holds the kernel
    layout: Layout
    keeps_weights: bool = False  # there is room to keep each exponential between the passes
    prefetches: bool = False  # across rows: a tile is too narrow for the processor to see its streams
    repeats: bool = False  # elementwise: neighbouring rows have the same output
    block: int = 1  # short rows: how many columns are transposed at once


class Pass(NamedTuple):
    """One run of a kernel over all its tasks."""

    spec: CpuSpec
    binding: Binding
    tasks: int
    elements: int
    shares_scratch: bool = False  # every thread gets the workspace in place of its own scratch memory
    panels: Panels | None = None  # the kernel runs on these, transposed


class Plan(NamedTuple):
    passes: list[Pass]
    workspace_bytes: int = 0
    spare_scratch: range = range(0)  # bytes that no pass uses, where the workspace goes if it fits


def _lanes(work: Work) -> int:
    return VECTOR_BYTES // work.formula.dtype.itemsize


def _along_lanes(work: Work) -> int:
    formula = work.formula
    # Two exponentials under way hide each other's latency, if registers and the row's length allow.
    vectors = 2 if formula.weighs and formula.sum_count <= 2 and work.length >= 512 else 1
    if formula.wants_runs:  # eight lanes share a block of random bits, and blocks should fill vectors too
        vectors = (32 if formula.reduces and work.length < 512 else 64) // _lanes(work)
    return min(_lanes(work) * vectors, 1 << work.length.bit_length() - 1)


def _across_lanes(work: Work) -> int:
    return min(_lanes(work), 1 << work.rows[-1].bit_length() - 1)


def _size(work: Work) -> int:
    return work.row_count * work.span


def _longest_rows_last(work: Work) -> Work:
    """Lanes run along the last row dimension: if that cannot fill them, take the longest."""
    if work.rows[-1] >= _lanes(work):
        return work
    return work.with_rows_in(sorted(range(len(work.rows)), key=work.rows.__getitem__))


def _short(work: Work) -> Pass:
    work = replace(_longest_rows_last(work), across=True)
    # Where an operand lies side by side along an outer dimension, its lines serve neighbouring tasks in turn.
    outer = range(len(work.rows) - 1)
    shared = [d for d in outer if any(abs(walk.rows[d]) == walk.itemsize for walk in work.elements)][:1]
    work = work.with_rows_in([*(d for d in outer if d not in shared), *shared, -1])
    groups = ceil_div(work.rows[-1], _lanes(work))
    binding = bind(work, _lanes(work), {"short.groups": groups, "short.turns": work.rows[-2] if shared else 1})
    contiguous = any(o.column_step is Step.UNIT for o in binding.layout.operands if o.dtype is not None)
    block = block_for(work.elements[0].itemsize, work.length) if contiguous else 1
    spec = CpuSpec("short", binding.layout, work.formula.reuses_weight and work.formula.reduces, block=block)
    return Pass(spec, binding, math.prod(work.rows[:-1]) * groups, _size(work) + work.row_count)


def _leaves_idle(tasks: int, threads: int) -> bool:
    return tasks < 0.8 * ceil_div(tasks, threads) * threads


def _repeats(work: Work) -> bool:
    """Whether neighbouring rows have the same output, which is quicker to copy than to round again."""
    out = work.elements[-1]
    same = [walk for walk in work.walks if walk.rows[-1] or walk.written] == [out] and work.rows[-1] > 1
    return same and out.itemsize == 2 and out.columns == (2,) and work.length >= SHORT_ROW


class _Segments(NamedTuple):
    """Rows in segments, for the `along` kernel."""

    work: Work
    segment: int
    may_keep: bool = True

    @property
    def count(self) -> int:
        return max(self.work.length // self.segment, 1)

    @property
    def record_bytes(self) -> int:
        return (self.count + 1) * RECORD_BYTES * self.work.formula.reduces

    @property
    def weight_bytes(self) -> int:
        work, formula = self.work, self.work.formula
        size = ceil_div(work.length * formula.dtype.itemsize, VECTOR_BYTES) * VECTOR_BYTES
        keeps = self.may_keep and formula.reuses_weight and formula.reduces and work.emits
        return size if keeps and size <= KEPT_WEIGHTS_BYTES else 0

    @property
    def row_bytes(self) -> int:
        return self.record_bytes + self.weight_bytes

    def _pass(self, kernel: str, tasks: int, settings: dict[str, int]) -> Pass:
        settings = {"along.segment": self.segment, "along.segments": self.count, **settings}
        binding = bind(self.work, _along_lanes(self.work), settings)
        return Pass(CpuSpec(kernel, binding.layout, self.weight_bytes > 0), binding, tasks, _size(self.work))

    def one_pass(self, stages: int) -> Pass:
        work, shared = self.work, stages != MEASURE | FINISH | EMIT
        tasks = work.row_count * (1 if stages & FINISH else self.count)
        if not work.formula.reduces:
            found = self._pass("elementwise", work.row_count * self.count, {})
            return found._replace(spec=replace(found.spec, repeats=_repeats(work)))
        if not shared and 2 * work.length <= BATCH_ELEMENTS:
            settings = {"batched.rows": BATCH_ELEMENTS // work.length, "batched.row_bytes": self.row_bytes}
            return self._pass("batched", tasks, settings)
        settings = {"along.record_bytes": self.record_bytes, "along.row_bytes": self.row_bytes * shared}
        found = self._pass("along", tasks, {"along.stages": stages, **settings})._replace(shares_scratch=shared)
        return found._replace(elements=work.row_count * self.count) if stages == FINISH else found

    def stages(self) -> list[int]:
        return [MEASURE, FINISH] * self.work.formula.reduces + [EMIT] * self.work.emits

    @property
    def workspace_bytes(self) -> int:
        return self.work.row_count * self.row_bytes


def _along(work: Work, threads: int) -> Plan:
    rows = _Segments(replace(work, across=False), SEGMENT)
    has_room = not rows.weight_bytes or work.row_count * rows.row_bytes <= 3 * SCRATCH_BYTES
    share_rows = rows.count > 1 and _leaves_idle(work.row_count, threads) and has_room
    if not share_rows and rows.row_bytes <= SCRATCH_BYTES:
        return Plan([rows.one_pass(MEASURE | FINISH | EMIT)])
    return Plan([rows.one_pass(stages) for stages in rows.stages()], rows.workspace_bytes, range(SCRATCH_BYTES))


def _panel_segment(work: Work) -> int:
    """Where the bits allow, short enough that a panel of many rows stays in the cache."""
    if work.batch_invariant and work.formula.reduces:
        return SEGMENT
    # Each segment's record must stay small beside its elements.
    shortest = 64 * RECORD_BYTES // work.elements[0].itemsize if work.formula.reduces else 256
    rows = math.prod(work.rows[d] for d in set(panels.moved(work).values()))
    return max(shortest, 2 * SEGMENT >> (rows - 1).bit_length())


def _on_panels(rows: _Segments, stages: int, cut: Cut) -> Pass:
    inner = rows._replace(work=cut.inner_work()).one_pass(stages)
    inner = inner._replace(spec=replace(inner.spec, repeats=False))  # it would number its tasks another way
    if stages == FINISH:  # it reads no element but a picked one, which it finds by the strides in its words
        return inner._replace(binding=rows.one_pass(stages).binding)
    found = cut.panels(bool(stages & EMIT), inner.binding.fixed)
    return inner._replace(tasks=found.count, panels=found) if found.spec.moves else inner


def _transposed(work: Work, threads: int) -> Plan:
    work = panels.with_own_dimensions_last(replace(work, across=False))
    rows, cut = _Segments(work, _panel_segment(work)), panels.cut(work, work.length, threads)
    # Whole rows are transposed once. In stages they are transposed twice, which costs nothing without an output.
    repeats = work.formula.reduces and work.emits
    suits = not cut.wastes_lines and not _leaves_idle(cut.count, threads) and (repeats or cut.size <= TILE_BYTES)
    if cut.fits and rows.row_bytes <= panels.WORDS_START and ((suits and work.formula.reduces) or rows.count == 1):
        return Plan([_on_panels(rows, MEASURE | FINISH | EMIT, cut)])
    rows, cut = rows._replace(may_keep=False), panels.cut(work, rows.segment, threads)
    if not cut.fits:
        return _along(work, threads)
    passes = [_on_panels(rows, stages, cut) for stages in rows.stages()]
    return Plan(passes, rows.workspace_bytes, range(SCRATCH_BYTES - PANEL_BYTES))


def _tile(work: Work) -> int:
    """Rows per task: wide for the sake of the prefetcher, narrow where a later pass reads them again."""
    formula, lanes = work.formula, _across_lanes(work)
    passes = formula.peaked + (formula.sum_count > 0) + work.emits
    fitting = TILE_BYTES // (work.span * formula.dtype.itemsize) if passes > 1 else WIDEST_TILE
    tile = min(max(fitting, 8 * lanes), WIDEST_TILE, work.rows[-1])
    return tile // lanes * lanes


def _turn(work: Work) -> int:
    """The fewest columns whose rows abreast fill whole vectors."""
    return _lanes(work) // math.gcd(_lanes(work), work.rows[-1])


def _weaves(work: Work) -> bool:
    abreast = work.rows[-1]
    if not (work.across and work.formula.reduces and abreast < min(MOST_WOVEN, 4 * _lanes(work)) and _turn(work) > 1):
        return False
    gapless = all((walk.rows[-1], *walk.columns) == (walk.itemsize, abreast * walk.itemsize) for walk in work.elements)
    indexes_rows = any(walk.rows[-1] for walk in work.walks if walk.dtype is None)
    return gapless and not indexes_rows and work.span >= _FEWEST_TURNS * max(_turn(work), 2 * abreast * _turn(work) // _lanes(work))


def _keeps_weights(work: Work, rows: int, vectors: int) -> bool:
    """Whether a task of so many rows keeps its weights, which take so many vectors of scratch memory."""
    formula, has_room = work.formula, SLOTS_BYTES + vectors * VECTOR_BYTES <= SCRATCH_BYTES
    fits = has_room and work.span * rows * formula.dtype.itemsize <= 2 * KEPT_WEIGHTS_BYTES
    return formula.reuses_weight and formula.reduces and work.emits and fits


def _woven_pass(work: Work) -> Pass:
    abreast, turn = work.rows[-1], _turn(work)
    slots = abreast * turn // _lanes(work)
    settings = {"woven.columns": turn, "woven.slots": slots, "woven.inverse": ceil_div(1 << 20, abreast)}
    binding = bind(work, _lanes(work), settings, loads_whole=lambda walk: walk.role is Role.ELEMENT)
    spec = CpuSpec("woven", binding.layout, _keeps_weights(work, abreast, slots * (ceil_div(work.span, turn) | 1)))
    return Pass(spec, binding, math.prod(work.rows[:-1]), _size(work))


def _across_pass(work: Work) -> Pass:
    if _weaves(work):
        return _woven_pass(work)
    formula, lanes, tile = work.formula, _across_lanes(work), _tile(work)
    tiles = max((work.rows[-1] - lanes) // tile + 1, 1)
    binding = bind(work, lanes, {"across.tile": tile, "across.tiles": tiles})
    # A slot takes a whole vector for each column, however few its lanes, and the last tile may have one more.
    slots = ceil_div(min(tile + lanes - 1, work.rows[-1]), lanes)
    narrow = tile < work.rows[-1] and tile * formula.dtype.itemsize < 2048
    spec = CpuSpec("across", binding.layout, _keeps_weights(work, tile, slots * (work.span | 1)), prefetches=narrow)
    return Pass(spec, binding, math.prod(work.rows[:-1]) * tiles, _size(work))


def _across(work: Work) -> Plan:
    whole = _across_pass(work)
    # A row that fits in the cache is better read once by fewer threads than twice by all.
    wanted = 8 if whole.spec.keeps_weights else TASKS_WANTED
    parts = min(ceil_div(wanted, whole.tasks), work.length // 64, _size(work) >> 16)
    if parts < 2:
        return Plan([whole])
    # The last part must hold a woven turn.
    part = next(part for part in itertools.count(ceil_div(work.length, parts)) if not 0 < work.length % part < _lanes(work))
    stages = split(work, part)
    passes = [_across_pass(stage) for stage in stages.works]  # no stage keeps weights
    return Plan(passes, stages.workspace_bytes, range(SLOTS_BYTES, SCRATCH_BYTES))


def _lies_across(work: Work) -> bool:
    """Whether no operand would rather have the lanes run another way. A mask is too small to have a say."""
    others = (walk for walk in work.elements if walk.rows[-1] not in (0, walk.itemsize) and walk.itemsize > 1)
    return work.across and not any(walk.itemsize in (*walk.rows, *walk.columns) for walk in others)


def _shortest_along(work: Work, transposable: bool) -> int:
    """Shorter rows get a lane each. The less a row needs folding, the sooner it repays vectors of its own."""
    formula = work.formula
    if work.across or formula.peaked or (formula.reduces and not work.emits) or (formula.weighs and formula.reduces):
        return SHORT_ROW
    if formula.reduces:
        return max(2 * _lanes(work), panels.WIDTH)
    return panels.WIDTH if transposable else _NARROWEST_ROW


def plan_for(work: Work, threads: int) -> Plan:
    if _weaves(work):
        return _across(work)
    transposable = any(panels.own_dimension(work, walk) for walk in work.elements)
    if work.length < _shortest_along(work, transposable):
        fills_lanes = _lies_across(work) and work.rows[-1] >= _lanes(work) and work.length > 0
        return _across(work) if fills_lanes else Plan([_short(work)])
    if work.across and work.rows[-1] >= _NARROWEST_VECTOR and (_lies_across(work) or not transposable):
        return _across(work)
    return _transposed(work, threads) if transposable else _along(work, threads)
