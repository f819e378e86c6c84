"""A row per lane, for reductions along any axis but the last.

A task is a tile of neighbouring rows, which is swept in the order of memory, a band of columns at a time.
Each vector of rows has a slot in scratch memory for its state between bands.
"""

from typing import Any

from polyops.backends.cpu import machine, steps
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.sizes import SLOTS_BYTES, VECTOR_BYTES
from polyops.backends.cpu.steps import (
    add_terms,
    emit,
    finish,
    has_output,
    has_sums,
    identity,
    is_peaked,
    keep,
    lanes,
    plus,
    raise_peak,
    recall,
    size_of,
    step,
    widen,
)
from polyops.lanes import Value, Values, where

# Columns swept together: few enough streams for the prefetcher, and for one set of the cache.
BAND = 8


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    width = lanes(job)
    nothing, zeros = identity(job)
    for task in range(first_task, last_task):
        outer, first_row, rows = open_tile(job, task)
        slots = (rows + width - 1) // width
        row = open_rows(job, outer, first_row)
        start, stop = column_range(job, row)
        peaks = scratch + slots * size_of(job, row)
        totals = peaks + slots * VECTOR_BYTES
        summaries = totals + slots * size_of(job, widen(job, zeros))
        row_size, total_size = size_of(job, row), size_of(job, widen(job, zeros))
        # Slot by slot, so that a slot's weights are read in order whatever the tile's width.
        weights, slot_weights = (scratch + SLOTS_BYTES - start * VECTOR_BYTES, (stop - start | 1) * VECTOR_BYTES)

        for slot in range(slots):  # the last ends with the tile, and may overlap the one before
            keep(job, scratch + slot * row_size, open_rows(job, outer, first_row + min(slot * width, rows - width)))
            keep(job, peaks + slot * VECTOR_BYTES, nothing)
            keep(job, totals + slot * total_size, widen(job, zeros))

        if is_peaked(job):
            for band in range(start, stop, BAND):
                for slot in range(slots):
                    row = recall(job, scratch + slot * row_size, row)
                    peak = recall(job, peaks + slot * VECTOR_BYTES, nothing)
                    for column in range(band, min(band + BAND, stop)):
                        prefetch(job, row, column)
                        peak = raise_peak(job, row, column, peak)
                    keep(job, peaks + slot * VECTOR_BYTES, peak)

        if has_sums(job):
            for band in range(start, stop, BAND):
                for slot in range(slots):
                    row = recall(job, scratch + slot * row_size, row)
                    peak, sums = recall(job, peaks + slot * VECTOR_BYTES, nothing), zeros
                    for column in range(band, min(band + BAND, stop)):
                        prefetch(job, row, column)
                        sums = add_terms(
                            job, row, column, peak, weights + slot * slot_weights + column * VECTOR_BYTES, sums
                        )
                    total = recall(job, totals + slot * total_size, widen(job, zeros))
                    keep(job, totals + slot * total_size, plus(job, total, sums))

        slot = 0
        while True:
            row = recall(job, scratch + slot * row_size, row)
            peak = recall(job, peaks + slot * VECTOR_BYTES, nothing)
            summary = finish(job, row, peak, recall(job, totals + slot * total_size, widen(job, zeros)))
            keep(job, summaries + slot * size_of(job, summary), summary)
            slot += 1
            if slot == slots:
                break

        if has_output(job):
            shared_lanes = slots * width - rows
            for band in range(start, stop, BAND):
                if shared_lanes:
                    summary = recall(job, summaries + (slots - 1) * size_of(job, summary), summary)
                    for column in range(band, min(band + BAND, stop)):
                        kept = weights + (slots - 1) * slot_weights + column * VECTOR_BYTES
                        emit_overlapping(job, summary, column, kept, shared_lanes)
                for slot in range(rows // width):
                    summary = recall(job, summaries + slot * size_of(job, summary), summary)
                    for column in range(band, min(band + BAND, stop)):
                        prefetch_output(job, summary, column + 2 * BAND)
                        emit(job, summary, column, weights + slot * slot_weights + column * VECTOR_BYTES)


@step
def open_tile(job: CpuJob, task: Value) -> tuple[Value, Value, Value]:
    """A task's outer index, first row and row count. The last tile takes in the remainder."""
    tiles, tile = job.word("across.tiles"), job.word("across.tile")
    outer = task // tiles
    position = task - outer * tiles
    all_rows = job.word(f"work.row{job.layout.row_rank - 1}")
    return outer, position * tile, where(position + 1 == tiles, all_rows - position * tile, tile)


@step
def open_rows(job: CpuJob, outer: Value, first_row: Value) -> Values:
    return job.open_row([*job.coordinates(outer, "row", job.layout.row_rank - 1), first_row])


@step
def column_range(job: CpuJob, row: Values) -> tuple[Value, Value]:
    return row.start, row.stop


@step
def prefetch(job: CpuJob, row: Values, column: Value) -> None:
    """The input two bands on, which after this tile's last is the next tile's first."""
    ahead, lane_step = column + 2 * BAND, job.word("across.tile")
    wraps = ahead >= row.stop
    for operand in job.streams():
        if job.spec.prefetches and not operand.written:
            address = job.address(operand, row, job.column(where(wraps, ahead - row.stop + row.start, ahead)))
            machine.prefetch(address + where(wraps, lane_step * operand.itemsize, 0))


@step
def prefetch_output(job: CpuJob, row: Values, column: Value) -> None:
    if job.spec.prefetches and job.out is not None and job.out in job.streams():
        machine.prefetch(job.address(job.out, row, job.column(column)), for_writing=True)


@step
def emit_overlapping(job: CpuJob, summary: Values, column: Value, weight_address: Value, first_lane: Value) -> None:
    if job.out is not None:
        steps.write_from_lane(job, summary, column, steps.output_bits(job, summary, column, weight_address), first_lane)
