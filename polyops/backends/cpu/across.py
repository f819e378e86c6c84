"""A row per lane, for reductions along any axis but the last. A task is a tile of neighbouring rows."""

from typing import Any

from polyops.backends.cpu.steps import (
    emit_overlapping,
    has_output,
    has_sums,
    identity,
    is_peaked,
    keep,
    lanes,
    recall,
    size_of,
    step,
    widen,
)
from polyops.backends.cpu.tiles import (
    TileJob,
    add_up,
    column_of,
    finish_rows,
    lay_out,
    peak_at,
    raise_peaks,
    row_at,
    summary_at,
    total_at,
    weight_at,
    write_band,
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
        columns = column_count(job, row)
        tile = lay_out(job, scratch, row, slots, columns, size_of(job, row))
        for slot in range(slots):  # the last ends with the tile, and may overlap the one before
            keep(job, row_at(job, tile, slot), open_rows(job, outer, first_row + min(slot * width, rows - width)))
            keep(job, peak_at(job, tile, slot), nothing)
            keep(job, total_at(job, tile, slot), widen(job, zeros))

        if is_peaked(job):
            raise_peaks(job, tile, row, slots, columns)
        if has_sums(job):
            add_up(job, tile, row, slots, columns)
        summary = finish_rows(job, tile, row, slots)

        if has_output(job):
            shared_lanes = slots * width - rows
            for first in range(0, columns, BAND):
                last = min(first + BAND, columns)
                if shared_lanes:
                    summary = recall(job, summary_at(job, tile, slots - 1, size_of(job, summary)), summary)
                    for turn in range(first, last):
                        kept = weight_at(job, tile, slots - 1, turn)
                        emit_overlapping(job, summary, column_of(job, tile, turn), kept, shared_lanes)
                write_band(job, tile, summary, rows // width, first, last)


class AcrossJob(TileJob):
    band = BAND

    def later(self, row: Values, column: Value) -> list[Value]:
        """The input two bands on, which after this tile's last is the next tile's first."""
        ahead = column + 2 * BAND
        wraps = ahead >= row.stop
        ahead, rows = where(wraps, ahead - row.stop + row.start, ahead), where(wraps, self.word("across.tile"), 0)
        inputs = [operand for operand in self.streams() if self.spec.prefetches and not operand.written]
        return [self.address(operand, row, self.column(ahead)) + rows * operand.itemsize for operand in inputs]

    def later_output(self, row: Values, column: Value) -> list[Value]:
        outputs = [operand for operand in self.streams() if self.spec.prefetches and operand.written]
        return [self.address(operand, row, self.column(column + 2 * BAND)) for operand in outputs]


JOB = AcrossJob


@step
def open_tile(job: AcrossJob, task: Value) -> tuple[Value, Value, Value]:
    """A task's outer index, first row and row count. The last tile takes in the remainder."""
    tiles, tile = job.word("across.tiles"), job.word("across.tile")
    outer = task // tiles
    position = task - outer * tiles
    all_rows = job.word(f"work.row{job.layout.row_rank - 1}")
    return outer, position * tile, where(position + 1 == tiles, all_rows - position * tile, tile)


@step
def open_rows(job: AcrossJob, outer: Value, first_row: Value) -> Values:
    return job.open_row([*job.coordinates(outer, "row", job.layout.row_rank - 1), first_row])


@step
def column_count(job: AcrossJob, row: Values) -> Value:
    return row.stop - row.start
