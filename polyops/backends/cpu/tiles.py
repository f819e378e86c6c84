"""The passes over a tile of rows with a row per lane, in the order of memory, a band of columns at a time.

Each vector of rows has a slot in scratch memory for its state between bands. A sweep takes `turns`, which start
at the rows' first column and lie `job.column_step` columns apart.
"""

from typing import Any

from polyops.backends.cpu import machine
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.sizes import SLOTS_BYTES, VECTOR_BYTES
from polyops.backends.cpu.steps import (
    add_terms,
    emit,
    finish,
    identity,
    inlined,
    keep,
    plus,
    raise_peak,
    recall,
    size_of,
    step,
    widen,
)
from polyops.lanes import Value, Values, constant


class TileJob(CpuJob):
    band: int  # turns that a slot takes at once

    @property
    def total_size(self) -> int:
        """Sums are kept in up to twice the width that they are taken in."""
        return self.formula.sum_count * 2 * VECTOR_BYTES

    def column_step(self) -> Value:
        return constant(1)

    def later(self, row: Values, column: Value) -> list[Value]:
        """The addresses that a pass over the input should prefetch at a column."""
        raise NotImplementedError

    def later_output(self, row: Values, column: Value) -> list[Value]:
        raise NotImplementedError


@inlined
def raise_peaks(job: Any, tile: Any, row: Any, slots: int, turns: int) -> None:
    band, first = band_size(job), 0
    while first < turns:
        for slot in range(slots):
            row, peak = recall(job, row_at(job, tile, slot), row), recall_peak(job, tile, slot)
            for turn in range(first, min(first + band, turns)):
                prefetch(job, row, column_of(job, tile, turn))
                peak = raise_peak(job, row, column_of(job, tile, turn), peak)
            keep(job, peak_at(job, tile, slot), peak)
        first += band


@inlined
def add_up(job: Any, tile: Any, row: Any, slots: int, turns: int) -> None:
    band, first, zeros = band_size(job), 0, identity(job)[1]
    while first < turns:
        for slot in range(slots):
            row, peak, sums = recall(job, row_at(job, tile, slot), row), recall_peak(job, tile, slot), zeros
            for turn in range(first, min(first + band, turns)):
                prefetch(job, row, column_of(job, tile, turn))
                sums = add_terms(job, row, column_of(job, tile, turn), peak, weight_at(job, tile, slot, turn), sums)
            total = recall(job, total_at(job, tile, slot), widen(job, zeros))
            keep(job, total_at(job, tile, slot), plus(job, total, sums))
        first += band


@inlined
def finish_rows(job: Any, tile: Any, row: Any, slots: int) -> Any:
    """Keeps each slot's summary, and returns the last."""
    slot, zeros = 0, identity(job)[1]
    while True:
        row, peak = recall(job, row_at(job, tile, slot), row), recall_peak(job, tile, slot)
        summary = finish(job, row, peak, recall(job, total_at(job, tile, slot), widen(job, zeros)))
        keep(job, summary_at(job, tile, slot, size_of(job, summary)), summary)
        slot += 1
        if slot == slots:
            return summary


@inlined
def write_band(job: Any, tile: Any, summary: Any, slots: int, first: int, last: int) -> None:
    for slot in range(slots):
        summary = recall(job, summary_at(job, tile, slot, size_of(job, summary)), summary)
        for turn in range(first, last):
            prefetch_output(job, summary, column_of(job, tile, turn))
            emit(job, summary, column_of(job, tile, turn), weight_at(job, tile, slot, turn))


@step
def band_size(job: TileJob) -> Value:
    return constant(job.band)


@step
def lay_out(job: TileJob, scratch: Value, row: Values, slots: Value, turns: Value, row_size: Value) -> Values:
    """Where a tile's state is kept. Weights go slot by slot, so that they are read in order whatever its width."""
    peaks = scratch + slots * row_size
    totals = peaks + slots * VECTOR_BYTES
    areas = Values(rows=scratch, peaks=peaks, totals=totals, summaries=totals + slots * job.total_size)
    weights = Values(weights=scratch + SLOTS_BYTES, slot_weights=(turns | 1) * VECTOR_BYTES)
    return Values(areas, **weights, row_size=row_size, start=row.start)


@step
def column_of(job: TileJob, tile: Values, turn: Value) -> Value:
    return tile.start + turn * job.column_step()


@step
def row_at(job: TileJob, tile: Values, slot: Value) -> Value:
    return tile.rows + slot * tile.row_size


@step
def peak_at(job: TileJob, tile: Values, slot: Value) -> Value:
    return tile.peaks + slot * VECTOR_BYTES


@step
def recall_peak(job: TileJob, tile: Values, slot: Value) -> Value:
    return machine.load(job.formula.dtype, tile.peaks + slot * VECTOR_BYTES, job.lanes)


@step
def total_at(job: TileJob, tile: Values, slot: Value) -> Value:
    return tile.totals + slot * job.total_size


@step
def summary_at(job: TileJob, tile: Values, slot: Value, size: Value) -> Value:
    return tile.summaries + slot * size


@step
def weight_at(job: TileJob, tile: Values, slot: Value, turn: Value) -> Value:
    return tile.weights + slot * tile.slot_weights + turn * VECTOR_BYTES


@step
def prefetch(job: TileJob, row: Values, column: Value) -> None:
    for address in job.later(row, column):
        machine.prefetch(address)


@step
def prefetch_output(job: TileJob, row: Values, column: Value) -> None:
    for address in job.later_output(row, column):
        machine.prefetch(address, for_writing=True)
