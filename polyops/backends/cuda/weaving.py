"""Writes the output of rows that lie side by side, with vectors that run on from one column into the next.

Memory is slow to take a sector that two blocks each write a part of, which most columns' edges would be.
So some columns together, a turn, fill whole cache lines, and a thread takes the same place in each turn.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from polyops.backends.cuda import ptx
from polyops.backends.cuda.compiler import step
from polyops.backends.cuda.job import CudaJob, Piece
from polyops.backends.cuda.kernels import Passes, wait_for_earlier_kernel
from polyops.backends.cuda.spec import LINE_BYTES
from polyops.backends.spec import Access, Step
from polyops.dtypes import INT32, INT64
from polyops.lanes import Ramp, Value, Values, concatenate, constant, minimum


def woven(job: Any) -> None:
    summary, column, stop, turn, chunk = enter(job)
    while column < stop:
        if is_complete(job, summary, column, stop):
            emit_chunk(job, summary, column)
            column += chunk
        else:
            emit_piece(job, summary, column)
            column += turn


class WovenJob(CudaJob):
    """A row has `columns_on`: by how many columns each lane is past the first."""

    def lane_addresses(self, operand: Access, row: Values, column: Ramp | None) -> Iterator[Value]:
        stride, abreast = (self.word(f"{name}.row{self.layout.row_rank - 1}") for name in (operand.name, "work"))
        for lane, columns_on in enumerate(row.columns_on.split()):
            own = None if column is None else replace(column, base=column.base + columns_on)
            yield self.stepped(self.address(operand, row, own), lane - columns_on * abreast, stride)

    def read_bits(self, operand: Access, row: Values, column: Ramp | None, live: Value | None = None) -> Value:
        # A value that serves all lanes is needed even where the first lies before the first column.
        return super().read_bits(operand, row, column, None if operand.lane_step is Step.ZERO else live)

    def pieces(self, row: Values, first: Value, sure: int, use: str) -> Iterator[Piece]:
        for number in range(self.team.pieces):
            column = Ramp(first, slide=self.setting("turn_columns").view(INT32), slides=number)
            each = column.first + row.columns_on
            yield Piece(column, None if number < sure else (each >= 0) & (each < row.stop), None)


def _woven(job: CudaJob, pieces: int) -> WovenJob:
    return WovenJob(replace(job.spec, team=replace(job.team, pieces=pieces)), job.parameter)


def _open_place(job: WovenJob, outer: Value, vector: Value) -> tuple[Values, Value]:
    """The rows of a turn's vector, and its column in the first turn, which starts on a line and so may be negative."""
    assert job.out is not None
    last, out, turn = job.layout.row_rank - 1, "@" + job.out.name, job.word("team.turn_columns")
    others, abreast = job.coordinates(outer, "row", last), f"work.row{last}"
    into_line = (job.locate_row([*others, constant(0)])[out] - job.word(out)) & (LINE_BYTES - 1)
    # A turn later, since only what is not negative can be divided.
    column, first_row = job.divide(
        vector * job.lanes - into_line // job.out.itemsize + turn * job.word(abreast), abreast
    )
    later = (job.divide(first_row + lane, abreast)[0].astype(INT32) for lane in range(1, job.lanes))
    return job.open_row([*others, first_row], columns_on=concatenate([constant(0, INT32), *later])), column - turn


@step
def enter(job: CudaJob) -> tuple[Values, Value, Value, Value, Value]:
    """The rows' summary, the first lane's first column, where to stop, and the columns in a turn and a chunk."""
    wait_for_earlier_kernel(job)
    # From the end, which the cache may still hold from the stage that measured the rows.
    block = (ptx.special("nctaid.x") - 1 - ptx.special("ctaid.x")).astype(job.index_dtype)
    number, count = block * ptx.special("ntid.x") + job.thread, job.word("team.count")
    part, vector = job.divide(minimum(number, count - 1), "team.vectors")
    outer, part = job.divide(part, "team.parts")
    row, column = _open_place(_woven(job, job.team.pieces), outer, vector)
    summary = job.summarise(Values(row, exists=number < count), job.identity(job.lanes))

    turn, part_columns = job.word("team.turn_columns"), job.word("team.part_columns")
    first = part * part_columns + column
    stop = minimum(first + part_columns * summary.exists, row.stop)
    first, stop, turn = (value.astype(INT64) for value in (first, stop, turn))
    return summary, first, stop, turn, turn * job.team.pieces


@step
def is_complete(job: CudaJob, summary: Values, first: Value, stop: Value) -> Value:
    first, stop = first.astype(job.index_dtype), stop.astype(job.index_dtype)
    last = first + job.word("team.turn_columns") * (job.team.pieces - 1)
    return (first >= 0) & (last < stop) & (last + summary.columns_on[job.lanes - 1] < summary.stop)


@step
def emit_chunk(job: CudaJob, summary: Values, first: Value) -> None:
    Passes.loading(_woven(job, job.team.pieces), summary, first, job.team.pieces).store()


@step
def emit_piece(job: CudaJob, summary: Values, first: Value) -> None:
    Passes.loading(_woven(job, 1), summary, first, 0).store()
