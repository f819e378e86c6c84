"""A row per lane, for reductions along any axis but the last. A task is a tile of neighbouring rows."""

from typing import Any

from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.steps import has_output, has_sums, is_peaked, lanes, step
from polyops.backends.cpu.tiles import TileJob, add_up, emit, finish_slots, raise_peaks, summary_of
from polyops.lanes import Value, Values, minimum, where

# Columns swept together: few enough streams for the prefetcher, and for one set of the cache.
BAND = 8


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    width = lanes(job)
    for task in range(first_task, last_task):
        tile, row, rows, slots, columns = open_tile(job, task, scratch)
        for slot in range(slots):
            open_slot(job, tile, slot)
        if is_peaked(job):
            raise_peaks(job, tile, row, slots, columns, BAND)
        if has_sums(job):
            add_up(job, tile, row, slots, columns, BAND)
        summary = finish_slots(job, tile, row, slots)

        if has_output(job):
            shared_lanes = slots * width - rows
            for first in range(0, columns, BAND):
                last = min(first + BAND, columns)
                if shared_lanes:
                    summary = summary_of(job, tile, slots - 1, summary)
                    for turn in range(first, last):
                        emit_overlapping(job, tile, slots - 1, summary, turn, shared_lanes)
                for slot in range(rows // width):
                    summary = summary_of(job, tile, slot, summary)
                    for turn in range(first, last):
                        emit(job, tile, slot, summary, first, turn)


class AcrossJob(TileJob):
    def open_rows(self, tile: Values, slot: Value) -> Values:
        """The last slot ends with the tile, and may overlap the one before."""
        *outer, first_row = tile.place
        return self.open_row([*outer, first_row + minimum(slot * self.lanes, tile.count - self.lanes)])

    def later(self, tile: Values, row: Values, first: Value, turn: Value, written: bool) -> list[Value]:
        """Two bands on. After this tile's last comes the first of the tile abreast, if there are several."""
        ahead = self.column_at(tile, turn) + 2 * BAND
        wraps = (ahead >= row.stop) & (self.word("across.tiles") > 1)
        ahead, rows = where(wraps, ahead - row.stop + row.start, ahead), where(wraps, self.word("across.tile"), 0)
        operands = [operand for operand in self.streams() if self.spec.prefetches and operand.written == written]
        return [self.address(operand, row, self.column(ahead)) + rows * operand.itemsize for operand in operands]


JOB = AcrossJob


def find_tile(job: CpuJob, task: Value) -> tuple[Value, Value, Value, Value]:
    """A task's outer index and first row, and its counts of rows and slots. The last tile takes in the remainder."""
    outer, position = job.divide(task, "across.tiles")
    first_row, last = position * job.word("across.tile"), position + 1 == job.word("across.tiles")
    rows = where(last, job.word(f"work.row{job.layout.row_rank - 1}") - first_row, job.word("across.tile"))
    return outer, first_row, rows, (rows + job.lanes - 1) // job.lanes


@step
def open_tile(job: AcrossJob, task: Value, scratch: Value) -> tuple[Any, ...]:
    """A task's tile and first rows, and its counts of rows, slots and columns."""
    outer, first_row, rows, slots = find_tile(job, task)
    place = (*job.coordinates(outer, "row", job.layout.row_rank - 1), first_row)
    row = job.open_row(place)
    tile = job.lay_out(scratch, row, slots, row.stop - row.start)
    return Values(tile, place=place, count=rows), row, rows, slots, row.stop - row.start


@step
def open_slot(job: AcrossJob, tile: Values, slot: Value) -> None:
    job.open_slot(tile, slot, job.open_rows(tile, slot))


@step
def emit_overlapping(job: AcrossJob, tile: Values, slot: Value, summary: Values, turn: Value, shared: Value) -> None:
    job.write_from_lane(summary, job.column_at(tile, turn), job.weight_at(tile, slot, turn), shared)
