"""A row per lane, for rows too short to fill vectors of their own.

A vector's worth of rows is transposed into scratch memory, worked on there, and transposed back.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from polyops.backends.cpu import blocks, drawing, machine
from polyops.backends.cpu.drawing import draw
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.schedules.plans import CpuSpec
from polyops.backends.cpu.sizes import SHORT_ROW, VECTOR_BYTES
from polyops.backends.cpu.steps import (
    finish,
    has_output,
    has_sums,
    identity,
    inlined,
    is_peaked,
    output_bits,
    plus,
    raise_peak,
    step,
    weighed_terms,
)
from polyops.backends.job import add
from polyops.backends.spec import Access, Step
from polyops.formulas.base import Sums
from polyops.lanes import Ramp, Value, Values, branch, constant, minimum

RUN = 8  # additions to one accumulator before it is emptied into the next
_AHEAD_BYTES = 4096
_TILE_BYTES = SHORT_ROW * 16 * 8  # room for any operand: up to 16 lanes of up to 8 bytes


@inlined
def summarise(job: Any, rows: Any, length: int, weights: int) -> Any:
    """Measures and finishes a vector of rows."""
    peak, sums = identity(job)
    if is_peaked(job):
        for column in range(length):
            peak = raise_peak(job, rows, column, peak)
    if has_sums(job):
        zeros = sums
        for run in range(0, length, RUN):
            partial = zeros
            for column in range(run, min(run + RUN, length)):
                partial = add_terms(job, rows, column, peak, weights + column * VECTOR_BYTES, partial)
            sums = plus(job, sums, partial)
    return finish(job, rows, peak, sums)


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    length, block = sizes(job)
    for task in range(first_task, last_task):
        rows = open_rows(job, task, scratch)
        column = 0
        while column < length:  # the last block ends with the row, and may overlap the one before
            transpose_in(job, rows, min(column, length - block))
            column += block

        for column in range(length):
            prefetch(job, rows, column)
        draw(job, rows, length)
        summary = summarise(job, rows, length, scratch)

        if has_output(job):
            for column in range(length):
                emit(job, summary, column, scratch + column * VECTOR_BYTES)
            column = 0
            while column < length:
                transpose_out(job, rows, min(column, length - block))
                column += block


class ShortJob(CpuJob):
    """Reads and writes elements in their operand's tile, where a column's lanes lie side by side."""

    def __init__(self, spec: CpuSpec, words: ir.Value) -> None:
        super().__init__(spec, words)
        self.tiled = [operand for operand in (*self.inputs, self.out) if operand and operand.lane_step is not Step.ZERO]

    def in_tile(self, operand: Access, rows: Values, column: Value) -> Value:
        return rows.tiles + (1 + self.tiled.index(operand)) * _TILE_BYTES + column * (self.lanes * operand.itemsize)

    def read_bits(self, operand: Access, row: Values, column: Ramp | None, live: Value | None = None) -> Value:
        if column is None or operand not in self.tiled:
            return super().read_bits(operand, row, column)
        return machine.load(operand.bits, self.in_tile(operand, row, column.first), self.lanes)

    def write_bits(
        self, operand: Access, row: Values, column: Ramp | None, bits: Value, live: Value | None = None
    ) -> None:
        if column is None or operand not in self.tiled:
            super().write_bits(operand, row, column, bits)
        else:
            machine.store(self.in_tile(operand, row, column.first), bits)

    def lane_addresses(self, operand: Access, row: Values, column: Ramp | None) -> Iterator[Value]:
        def addresses(rows: Values) -> tuple[Value, ...]:
            return tuple(CpuJob.lane_addresses(self, operand, rows, None))

        unclamped = Values({name: value for name, value in row.items() if name != "last_lane"})
        starts = branch(row.last_lane == self.lanes - 1, lambda: addresses(unclamped), lambda: addresses(row))
        offset = self.address(operand, row, column) - row["@" + operand.name]
        return (start + offset for start in starts)

    def view(self, row: Values, column: Ramp, loaded: Values) -> Values:
        at = super().view(row, column, loaded)
        return Values(at, drawn=drawing.drawn(self, row, column.first)) if self.has_runs else at

    def moves_blocks(self, operand: Access) -> bool:
        return operand.column_step is Step.UNIT and self.spec.block > 1


JOB = ShortJob


@step
def sizes(job: ShortJob) -> tuple[Value, Value]:
    return job.word("work.length"), constant(job.spec.block)


@step
def open_rows(job: ShortJob, task: Value, scratch: Value) -> Values:
    rank, outer, group = job.layout.row_rank, constant(0), task
    if rank > 1:
        rest, turn = job.divide(task, "short.turns")
        outer, group = job.divide(rest, "short.groups")
        outer = outer * job.word("short.turns") + turn
    first_row = group * job.lanes
    last_lane = minimum(job.word(f"work.row{rank - 1}") - first_row, job.lanes) - 1
    place = [*job.coordinates(outer, "row", rank - 1), first_row]
    patterns = scratch + (1 + len(job.tiled)) * _TILE_BYTES
    return job.open_row(place, last_lane=last_lane, tiles=scratch, patterns=patterns)


@step
def prefetch(job: ShortJob, rows: Values, line: Value) -> None:
    """One of the lines that later rows take, if they follow these in memory."""
    for operand in job.tiled:
        if operand.column_step is Step.UNIT:
            machine.prefetch(
                rows["@" + operand.name] + _AHEAD_BYTES + line * (job.lanes * operand.itemsize), operand.written
            )


@step
def transpose_in(job: ShortJob, rows: Values, first: Value) -> None:
    block = job.spec.block
    for operand in (operand for operand in job.tiled if not operand.written):
        if job.moves_blocks(operand):
            columns = blocks.load(operand.bits, job.lane_addresses(operand, rows, Ramp(first)), block)
        else:
            columns = [CpuJob.read_bits(job, operand, rows, Ramp(first, i)) for i in range(block)]
        for i, column in enumerate(columns):
            machine.store(job.in_tile(operand, rows, first + i), column)


@step
def add_terms(job: CpuJob, rows: Values, column: Value, peak: Value, weight_address: Value, sums: Sums) -> Sums:
    return add(sums, weighed_terms(job, job.at(rows, column), peak, weight_address))


@step
def emit(job: CpuJob, summary: Values, column: Value, weight_address: Value) -> None:
    if job.out is not None:
        job.write_bits(job.out, summary, job.column(column), output_bits(job, summary, column, weight_address))


@step
def transpose_out(job: ShortJob, rows: Values, first: Value) -> None:
    out, block = job.out, job.spec.block
    if out is None or out not in job.tiled:
        return
    columns = [job.read_bits(out, rows, Ramp(first, i)) for i in range(block)]
    if job.moves_blocks(out):
        blocks.store(job.lane_addresses(out, rows, Ramp(first)), columns)
    else:
        for i, column in enumerate(columns):
            CpuJob.write_bits(job, out, rows, Ramp(first, i), column)
