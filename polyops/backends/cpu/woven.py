"""A row per lane, for rows too few abreast to fill the lanes, with no gap between one column and the next.

Vectors run straight on through the columns. After a few, called a turn, the same rows are in the same lanes again.
So each row is gathered in several lanes, which are folded after each pass. A task is all the rows abreast.
"""

from collections.abc import Iterator
from typing import Any

from polyops.backends.cpu import machine, steps
from polyops.backends.cpu.sizes import MOST_WOVEN, VECTOR_BYTES
from polyops.backends.cpu.steps import (
    emit_overlapping,
    has_output,
    has_sums,
    identity,
    inlined,
    is_peaked,
    keep,
    lanes,
    raise_peak,
    recall,
    size_of,
    step,
    widen,
)
from polyops.backends.cpu.tiles import (
    TileJob,
    add_up,
    finish_rows,
    lay_out,
    peak_at,
    raise_peaks,
    recall_peak,
    row_at,
    summary_at,
    total_at,
    weight_at,
    write_band,
)
from polyops.backends.job import add
from polyops.backends.spec import Access
from polyops.formulas.base import Sums
from polyops.lanes import Ramp, Value, Values, constant, where
from polyops.lanes.bridge import flatten

BAND = 16
_RING_BYTES = 2 * MOST_WOVEN * 2 * VECTOR_BYTES  # one statistic of every slot, twice over


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    width, zeros = lanes(job), identity(job)[1]
    slots, abreast = sizes(job)
    for task in range(first_task, last_task):
        row = open_slot(job, task, 0)
        turns, tail, repeated = open_turns(job, row)  # one more ends with the rows, and may overlap the one before
        tile = lay_out(job, scratch, row, slots, turns + 1, size_of(job, row))
        for slot in range(slots):
            row = open_slot(job, task, slot)
            keep(job, row_at(job, tile, slot), row)
            keep(job, peak_at(job, tile, slot), raise_peak(job, row, tail, identity(job)[0]))

        if is_peaked(job):
            raise_peaks(job, tile, row, slots, turns)
            fold(job, tile, peak_at(job, tile, 0), identity(job)[0], slots, abreast)
        if has_sums(job):
            for slot in range(slots):
                row, kept = recall(job, row_at(job, tile, slot), row), weight_at(job, tile, slot, turns)
                sums = tail_terms(job, row, tail, recall_peak(job, tile, slot), kept, max(repeated - slot * width, 0))
                keep(job, total_at(job, tile, slot), widen(job, sums))
            add_up(job, tile, row, slots, turns)
            fold(job, tile, total_at(job, tile, 0), widen(job, zeros), slots, abreast)
        summary = finish_rows(job, tile, row, slots if has_output(job) else (abreast + width - 1) // width)

        if has_output(job):
            for slot in range(slots):
                summary = recall(job, summary_at(job, tile, slot, size_of(job, summary)), summary)
                emit_overlapping(job, summary, tail, weight_at(job, tile, slot, turns), max(repeated - slot * width, 0))
            for first in range(0, turns, BAND):
                write_band(job, tile, summary, slots, first, min(first + BAND, turns))


@inlined
def fold(job: Any, tile: Any, first: int, state: Any, slots: int, abreast: int) -> None:
    """Gives each lane its whole row's state, by joining it with the lane half a turn on, then a quarter, and so on."""
    distance, size = slots * lanes(job) // 2, state_size(job, state)
    while distance >= abreast:
        for slot in range(slots):
            put_in_ring(job, tile, slot, recall(job, first + slot * size, state))
        for slot in range(slots):
            keep(job, first + slot * size, joined(job, tile, slot, distance, recall(job, first + slot * size, state)))
        distance //= 2


class WovenJob(TileJob):
    """A slot's addresses are those of its first lane, as if the rows abreast went on past their number."""

    band = BAND

    def column_step(self) -> Value:
        return self.word("woven.columns")

    def lane_addresses(self, operand: Access, row: Values, column: Ramp | None) -> Iterator[Value]:
        first, stride = self.address(operand, row, column), self.word(f"{operand.name}.row{self.layout.row_rank - 1}")
        return (first + stride * distance for distance in row.rows_on.split())

    def _index(self, operand: Access, row: Values, column: Ramp | None) -> Value:
        index = self.address(operand, row, column)
        return index if column is None else index + row.columns_on * self.word(f"{operand.name}.column0")

    def _a_band_on(self, row: Values, column: Value, written: bool) -> list[Value]:
        ahead = self.column(column + BAND * self.column_step())
        return [self.address(operand, row, ahead) for operand in self.streams() if operand.written == written]

    def later(self, row: Values, column: Value) -> list[Value]:
        return self._a_band_on(row, column, False)

    def later_output(self, row: Values, column: Value) -> list[Value]:
        return self._a_band_on(row, column, True)


JOB = WovenJob


def _abreast(job: WovenJob) -> Value:
    return job.word(f"work.row{job.layout.row_rank - 1}")


@step
def sizes(job: WovenJob) -> tuple[Value, Value]:
    return job.word("woven.slots"), _abreast(job)


@step
def open_slot(job: WovenJob, task: Value, slot: Value) -> Values:
    lane = constant(range(job.lanes))
    columns_on = (slot * job.lanes + lane) * job.word("woven.inverse") >> 20  # x86 cannot divide vectors of integers
    place = [*job.coordinates(task, "row", job.layout.row_rank - 1), slot * job.lanes]
    return job.open_row(place, columns_on=columns_on, rows_on=lane - columns_on * _abreast(job))


@step
def open_turns(job: WovenJob, row: Values) -> tuple[Value, Value, Value]:
    """The turns before the last, the last one's first column, and how many of its elements they cover."""
    turns, tail = (row.stop - row.start - 1) // job.column_step(), row.stop - job.column_step()
    return turns, tail, (row.start + turns * job.column_step() - tail) * _abreast(job)


@step
def tail_terms(job: WovenJob, row: Values, tail: Value, peak: Value, weight_address: Value, first_lane: Value) -> Sums:
    terms = steps.weighed_terms(job, job.at(row, tail), peak, weight_address)
    return tuple(where(steps.from_lane(job, first_lane), term, 0) for term in terms)


@step
def state_size(job: WovenJob, state: Value | Sums) -> Value:
    return constant(VECTOR_BYTES if isinstance(state, Value) else job.total_size)


def _in_ring(tile: Values, position: int, lane: Value, like: Value) -> Value:
    """The rings lie where the summaries will."""
    return tile.summaries + position * _RING_BYTES + lane * like.dtype.itemsize


@step
def put_in_ring(job: WovenJob, tile: Values, slot: Value, state: Value | Sums) -> None:
    for position, value in enumerate(flatten(state)[0]):
        for place in (slot, slot + job.word("woven.slots")):
            machine.store(_in_ring(tile, position, place * job.lanes, value), value)


@step
def joined(job: WovenJob, tile: Values, slot: Value, distance: Value, state: Value | Sums) -> Value | Sums:
    others = tuple(
        machine.load(value.dtype, _in_ring(tile, position, slot * job.lanes + distance, value), job.lanes)
        for position, value in enumerate(flatten(state)[0])
    )
    if isinstance(state, Value):
        return job.formula.higher(state, others[0]) if job.formula.peaked else state
    return add(state, others)
