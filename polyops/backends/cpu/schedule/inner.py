"""Schedules the kernels whose vectors run along each row: `inner`, `multirow` and `elementwise`."""

import math
from dataclasses import replace
from typing import NamedTuple

from polyops.backends import column_sums
from polyops.backends.cpu import tuning
from polyops.backends.cpu.schedule import panels
from polyops.backends.cpu.schedule.runs import COMBINE, EPILOGUE, PARTIAL, KernelKey, Run, Schedule, reuses_exps
from polyops.codegen.layout import bind
from polyops.codegen.loop_nest import LoopNest
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import larger, smaller

_EVERY_STAGE = PARTIAL | COMBINE | EPILOGUE
_LONG_ROW = 512  # wider vectors waste little of it where the last one overlaps
_SHORTEST_SEGMENT = 256
_LONGEST_PREFETCHED_ROW = 1 << 14  # this row and the next stay in the second-level cache
_BANDS_WANTED = 64  # enough tasks for many threads
_FEWEST_BAND_ROWS = 32  # that repay clearing a band's partial sums and reading them again


def _lanes(nest: LoopNest) -> int:
    formula, lanes = nest.formula, tuning.lanes_of(nest.formula)
    if formula.draws:  # eight lanes share a block of random bits, and blocks should fill vectors too
        lanes = 2 * lanes if formula.reduces else 64
    elif formula.is_costly and formula.sum_count <= 2 and nest.length >= _LONG_ROW:
        lanes *= 2  # two exponentials under way hide each other's latency, if there are registers for both
    return tuning.power_of_two_within(nest.length, lanes)


def leaves_idle(tasks: int, threads: int) -> bool:
    return 5 * tasks < 4 * ceil_div(tasks, threads) * threads


def _prefetches_rows(nest: LoopNest) -> bool:
    """For a norm and its like: light passes over rows, with several rounds or with a weight that all rows share."""
    formula = nest.formula
    if formula.is_costly or len(nest.columns) > 1 or not (formula.earlier_rounds or (formula.reduces and nest.outputs)):
        return False
    has_weight = any(view.itemsize > 1 and not any(view.rows) for view in nest.elements) and nest.row_count > 1
    return bool((formula.earlier_rounds or has_weight) and 0 < nest.length <= _LONGEST_PREFETCHED_ROW)


def _in_bands(rows: int, tasks: int, settings: dict[str, int]) -> tuple[int, dict[str, int]]:
    """The tasks and settings of a kernel once `kernels.bands` has wrapped it."""
    wanted = smaller(ceil_div(rows, _FEWEST_BAND_ROWS), _BANDS_WANTED)
    band_rows = ceil_div(rows, column_sums.band_count(rows, wanted))
    own = {"bands.rows": band_rows, "bands.tasks": band_rows * (tasks // rows), "bands.all_tasks": tasks}
    return ceil_div(rows, band_rows), settings | own


class _Segmented(NamedTuple):
    """A nest whose rows are cut into segments. A row's memory holds a record for itself and each, then its exps."""

    nest: LoopNest
    lanes: int
    segment: int = tuning.SEGMENT
    may_keep_exps: bool = True

    @property
    def segments(self) -> int:
        return larger(self.nest.length // self.segment, 1)

    @property
    def exps_bytes(self) -> int:
        formula = self.nest.formula
        if not (self.may_keep_exps and reuses_exps(self.nest)):
            return 0
        size = ceil_div(self.nest.length * formula.exp_count, tuning.lanes_of(formula)) * tuning.VECTOR_BYTES
        return size if size <= tuning.KEPT_EXPS_BYTES else 0

    @property
    def row_bytes(self) -> int:
        return (self.segments + 1) * tuning.record_bytes(self.nest.formula) + self.exps_bytes

    @property
    def workspace_bytes(self) -> int:
        return self.nest.row_count * self.row_bytes

    @property
    def stages(self) -> list[int]:
        return [PARTIAL, COMBINE] * self.nest.formula.reduces + [EPILOGUE] * bool(self.nest.outputs)

    def _run(self, kernel: str, tasks: int, settings: dict[str, int]) -> Run:
        settings = {"inner.segment": self.segment, "inner.segments": self.segments, **settings}
        if self.nest.column_results:
            tasks, settings = _in_bands(self.nest.row_count, tasks, settings)
        if prefetches := _prefetches_rows(self.nest):
            settings["inner.rows_ahead"] = larger(tuning.BATCH_ELEMENTS // self.nest.length, 1)
        layout, fixed = bind(self.nest, self.lanes, settings)
        key = KernelKey(kernel, layout, bool(self.exps_bytes > 0), prefetches)
        return Run(key, fixed, tasks, self.nest.row_count * self.nest.span)

    def run(self, stages: int) -> Run:
        nest, shared = self.nest, stages != _EVERY_STAGE
        rows, segments = nest.row_count, nest.row_count * self.segments
        if not (nest.formula.reduces or nest.formula.earlier_rounds):
            return self._run("elementwise", segments, {})
        if not shared and self.lanes > 1 and 2 * nest.length <= tuning.BATCH_ELEMENTS:
            batch = tuning.BATCH_ELEMENTS // nest.length
            settings = {"multirow.rows": batch, "inner.row_bytes": self.row_bytes, "rounds.tasks": batch}
            return self._run("multirow", rows, settings)
        settings = {"inner.stages": stages, "inner.row_bytes": self.row_bytes if shared else 0, "rounds.tasks": 1}
        run = self._run("inner", rows if stages & COMBINE else segments, settings)
        return run._replace(shares_scratch=shared, elements=segments if stages == COMBINE else run.elements)

    def packed_run(self, stages: int, cut: panels.Cut) -> Run:
        run = self._replace(nest=cut.packed_nest()).run(stages)
        if stages == COMBINE:  # it reads no element but a gathered one, which it finds by the strides in its params
            return run._replace(fixed=self.run(stages).fixed)
        packing = cut.packing(bool(stages & EPILOGUE), run.key.layout)
        return run._replace(tasks=cut.count, packing=packing) if packing.key.moves else run


def schedule(nest: LoopNest, threads: int) -> Schedule:
    rows = _Segmented(nest, _lanes(nest))
    has_room = not rows.exps_bytes or rows.workspace_bytes <= 3 * tuning.SCRATCH_BYTES
    shares_rows = rows.segments > 1 and leaves_idle(nest.row_count, threads) and has_room
    if nest.formula.earlier_rounds or (not shares_rows and rows.row_bytes <= tuning.SCRATCH_BYTES):
        return Schedule([rows.run(_EVERY_STAGE)])
    return Schedule([rows.run(stage) for stage in rows.stages], rows.workspace_bytes)


def whole_rows(nest: LoopNest) -> Run:
    """One thread takes each row through every stage."""
    return _Segmented(nest, _lanes(nest)).run(_EVERY_STAGE)


def scalar_schedule(nest: LoopNest) -> Schedule:
    """With one lane, the same kernel serves every length."""
    return Schedule([_Segmented(replace(nest, is_outer=False), lanes=1).run(_EVERY_STAGE)])


def _panel_segment(nest: LoopNest) -> int:
    """Short enough that a panel of many rows stays in the cache, but long beside its record."""
    shortest = max(64 * tuning.record_bytes(nest.formula) // nest.elements[0].itemsize, _SHORTEST_SEGMENT)
    rows = math.prod(nest.rows[d] for d in {d for _, d in panels.moved(nest)})
    return max(shortest, 2 * tuning.SEGMENT // tuning.power_of_two_within(2 * rows - 1, tuning.SEGMENT))


def packed_schedule(nest: LoopNest, threads: int) -> Schedule:
    """For a nest with transposed operands."""
    nest = panels.with_unit_dimensions_last(nest)
    rows, cut = _Segmented(nest, _lanes(nest), _panel_segment(nest)), panels.cut(nest, nest.length, threads)
    # In stages a row is transposed twice, if it has an output. Otherwise smaller panels cost nothing.
    repays = nest.formula.reduces and (nest.outputs or cut.size <= tuning.TILE_BYTES)
    suits = repays and not cut.wastes_lines and not leaves_idle(cut.count, threads)
    if cut.fits and rows.row_bytes <= panels.PARAMS_START and (suits or rows.segments == 1):
        return Schedule([rows.packed_run(_EVERY_STAGE, cut)])
    rows, cut = rows._replace(may_keep_exps=False), panels.cut(nest, rows.segment, threads)
    if not cut.fits:
        return schedule(nest, threads)
    return Schedule([rows.packed_run(stage, cut) for stage in rows.stages], rows.workspace_bytes)
