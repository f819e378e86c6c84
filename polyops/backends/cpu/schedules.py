"""Chooses the CPU kernel for some work, and cuts the work into tasks.

Whatever decides the order of a sum depends on the shape alone, never on the number of threads.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from polyops.backends.spec import Binding, Layout, Step, bind
from polyops.backends.split import split
from polyops.backends.work import Work
from polyops.shapes import ceil_div

# LLVM splits these vectors to fit AVX2 or NEON, so sums run in the same order on each.
VECTOR_BYTES = 64
SHORT_ROW = 64  # shorter rows get a lane each
_NARROWEST_VECTOR = 4  # with fewer rows side by side, gathering along each is quicker
SEGMENT = 4096  # columns that stay in the first-level cache
KEPT_WEIGHTS_BYTES = 1 << 20  # the most weights kept for one task; beyond that they are computed twice
SCRATCH_BYTES = 4 << 20  # each thread's
RECORD_BYTES = 64  # the statistics of a segment
SLOTS_BYTES = 1 << 19  # the state of a tile's rows
TILE_BYTES = 256 << 10  # a tile of rows that stays in the second-level cache between passes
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
    block: int = 1  # short rows: how many columns are transposed at once


class Pass(NamedTuple):
    """One run of a kernel over all its tasks."""

    spec: CpuSpec
    binding: Binding
    tasks: int
    elements: int
    shares_scratch: bool = False  # every thread gets the workspace in place of its own scratch memory


class Plan(NamedTuple):
    passes: list[Pass]
    workspace_bytes: int = 0


def _lanes(work: Work) -> int:
    return VECTOR_BYTES // work.formula.dtype.itemsize


def _along_lanes(work: Work) -> int:
    formula = work.formula
    # Two exponentials under way hide each other's latency, if registers and the row's length allow.
    vectors = 2 if formula.weighs and formula.sum_count <= 2 and work.length >= 512 else 1
    if formula.wants_runs:  # eight lanes share a block of random bits, and blocks should fill vectors too
        vectors = 2 if formula.reduces else 4
    return min(_lanes(work) * vectors, 1 << work.length.bit_length() - 1)


def _across_lanes(work: Work) -> int:
    return min(_lanes(work), 1 << work.rows[-1].bit_length() - 1)


def _size(work: Work) -> int:
    return work.row_count * work.span


def _longest_rows_last(work: Work) -> Work:
    """Lanes run along the last row dimension: if that cannot fill them, take the longest."""
    if work.rows[-1] >= _lanes(work):
        return work
    order = sorted(range(len(work.rows)), key=work.rows.__getitem__)
    walks = tuple(replace(walk, rows=tuple(walk.rows[d] for d in order)) for walk in work.walks)
    return replace(work, rows=tuple(work.rows[d] for d in order), walks=walks)


def _short(work: Work) -> Pass:
    work = replace(_longest_rows_last(work), across=True)
    groups = ceil_div(work.rows[-1], _lanes(work))
    binding = bind(work, _lanes(work), {"short.groups": groups})
    contiguous = any(o.column_step is Step.UNIT for o in binding.layout.operands if o.dtype is not None)
    block = min(4, 1 << work.length.bit_length() >> 1) if contiguous and work.length else 1
    spec = CpuSpec("short", binding.layout, work.formula.reuses_weight and work.formula.reduces, block=block)
    return Pass(spec, binding, math.prod(work.rows[:-1]) * groups, _size(work) + work.row_count)


def _along(work: Work, threads: int) -> Plan:
    work, formula = replace(work, across=False), work.formula
    segments = max(work.length // SEGMENT, 1)
    record_bytes = (segments + 1) * RECORD_BYTES * formula.reduces
    weight_bytes = ceil_div(work.length * formula.dtype.itemsize, VECTOR_BYTES) * VECTOR_BYTES
    keeps = formula.reuses_weight and formula.reduces and work.emits and weight_bytes <= KEPT_WEIGHTS_BYTES
    row_bytes = record_bytes + weight_bytes * keeps

    def one_pass(stages: int, tasks: int, elements: int, shared: bool) -> Pass:
        settings = {
            "stages": stages,
            "segment": SEGMENT,
            "segments": segments,
            "record_bytes": record_bytes,
            "row_bytes": row_bytes * shared,
        }
        binding = bind(work, _along_lanes(work), {f"along.{name}": value for name, value in settings.items()})
        return Pass(CpuSpec("along", binding.layout, keeps), binding, tasks, elements, shared)

    rows = work.row_count
    idle_share = 1 - rows / (ceil_div(rows, threads) * threads)
    share_rows = segments > 1 and idle_share > 0.2 and (not keeps or rows * row_bytes <= 3 * SCRATCH_BYTES)
    if not share_rows and row_bytes <= SCRATCH_BYTES:
        return Plan([one_pass(MEASURE | FINISH | EMIT, rows, _size(work), False)])
    passes = [one_pass(MEASURE, rows * segments, _size(work), True)] * formula.reduces
    passes += [one_pass(FINISH, rows, rows * segments, True)] * formula.reduces
    passes += [one_pass(EMIT, rows * segments, _size(work), True)] * work.emits
    return Plan(passes, rows * row_bytes + RECORD_BYTES)


def _tile(work: Work) -> int:
    """Rows per task: wide for the sake of the prefetcher, narrow where a later pass reads them again."""
    formula, lanes = work.formula, _across_lanes(work)
    passes = formula.peaked + (formula.sum_count > 0) + work.emits
    fitting = TILE_BYTES // (work.span * formula.dtype.itemsize) if passes > 1 else WIDEST_TILE
    tile = min(max(fitting, 8 * lanes), WIDEST_TILE, work.rows[-1])
    return tile // lanes * lanes


def _across_pass(work: Work) -> Pass:
    formula, lanes, tile = work.formula, _across_lanes(work), _tile(work)
    tiles = max((work.rows[-1] - lanes) // tile + 1, 1)
    binding = bind(work, lanes, {"across.tile": tile, "across.tiles": tiles})
    # A slot takes a whole vector for each column, however few its lanes, and the last tile may have one more.
    slots = ceil_div(min(tile + lanes - 1, work.rows[-1]), lanes)
    has_room = SLOTS_BYTES + slots * (work.span | 1) * VECTOR_BYTES <= SCRATCH_BYTES
    fits = has_room and work.span * tile * formula.dtype.itemsize <= 2 * KEPT_WEIGHTS_BYTES
    narrow = tile < work.rows[-1] and tile * formula.dtype.itemsize < 2048
    spec = CpuSpec("across", binding.layout, formula.reuses_weight and formula.reduces and work.emits and fits, narrow)
    return Pass(spec, binding, math.prod(work.rows[:-1]) * tiles, _size(work))


def _across(work: Work) -> Plan:
    whole = _across_pass(work)
    # A row that fits in the cache is better read once by fewer threads than twice by all.
    wanted = 8 if whole.spec.keeps_weights else TASKS_WANTED
    parts = min(ceil_div(wanted, whole.tasks), work.length // 64, _size(work) >> 16)
    if parts < 2:
        return Plan([whole])
    stages = split(work, ceil_div(work.length, parts))
    return Plan([_across_pass(stage) for stage in stages.works], stages.workspace_bytes)


def plan_for(work: Work, threads: int) -> Plan:
    fewest_rows = _lanes(work) if work.length < SHORT_ROW else _NARROWEST_VECTOR
    if work.across and work.rows[-1] >= fewest_rows and work.length > 0:
        return _across(work)
    if work.length < SHORT_ROW:
        return Plan([_short(work)])
    return _along(work, threads)
