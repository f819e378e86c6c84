"""Runs another kernel on panels, which it transposes into scratch memory and back. `panels` cuts them.

The inner kernel gets a copy of its words, in which each operand's address is such that the panel's own
coordinates lead to the scratch memory.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from polyops.backends.cpu import blocks, machine
from polyops.backends.cpu.schedules.panels import WIDTH, WORDS_START, Move, PanelSpec
from polyops.backends.cpu.sizes import LINE_BYTES
from polyops.backends.cpu.steps import inlined, step
from polyops.dtypes import INT64
from polyops.lanes import Value, Values, constant, when, where


@inlined
def transpose(job: Any, panel: Any, move: int) -> None:
    """The last block each way ends with the panel, and may overlap the one before."""
    sheets, rows, block, first, sheet_stride, stride, itemsize = extents(job, panel, move)
    columns = column_count(job, panel)
    # The processor sees for itself a stream that skips no line.
    prefetched = rows * itemsize + LINE_BYTES - 1 if abs(stride) > LINE_BYTES else 0
    for sheet in range(sheets):
        for start in range(0, columns, WIDTH):
            column = min(start, columns - WIDTH)
            address = first + sheet * sheet_stride + column * stride
            for offset in range(0, prefetched, LINE_BYTES):
                prefetch(job, address + WIDTH * stride + offset, stride)
            row = 0
            while row < rows:
                move_block(job, panel, move, address, sheet, min(row, rows - block), column)
                row += block


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    words, inputs, moves, segments = sizes(job)
    for position in range(words):
        copy_word(job, scratch, position)
    for task in range(first_task, last_task):
        panel, sheets, rows = open_panel(job, task, scratch)
        for move in range(inputs):
            transpose(job, panel, move)
        burst = rows if segments == 1 else 1  # rows whose tasks follow each other
        for sheet in range(sheets):
            for row in range(rows - burst + 1):
                run(job, panel, sheet, row, burst)
        for move in range(inputs, moves):
            transpose(job, panel, move)


class PanelJob:
    """A sheet is the rows of a panel that differ only along one dimension."""

    target = machine.CpuTarget()

    def __init__(self, spec: PanelSpec, words: ir.Value) -> None:
        self.spec, self._words_address = spec, Value(words, INT64)

    def word(self, name: str) -> Value:
        return machine.load_unchanging(self._words_address + 8 * self.spec.words.index(name))

    def inner_word(self, position: Value) -> Value:
        return machine.load(INT64, self._words_address + 8 * (len(self.spec.words) + position))


JOB = PanelJob


def _other(move: Move) -> int:
    return -3 - move.dimension


@step
def sizes(job: PanelJob) -> tuple[Value, ...]:
    inputs = sum(not move.written for move in job.spec.moves)
    return job.word("inner_words"), constant(inputs), constant(len(job.spec.moves)), job.word("segments")


@step
def copy_word(job: PanelJob, scratch: Value, position: Value) -> None:
    machine.store(scratch + WORDS_START + 8 * position, job.inner_word(position))


def _place(job: PanelJob, task: Value) -> Values:
    """Where a panel starts, and how far it reaches, along the columns and each row dimension."""
    segments, index = job.word("segments"), task // job.word("segments")
    panel = Values(segment=task - index * segments)
    panel["column"] = panel.segment * job.word("segment")
    panel["columns"] = where(panel.segment + 1 == segments, job.word("length") - panel.column, job.word("segment"))
    for d in range(-1, -job.spec.row_rank - 1, -1):
        count, rows = job.word(f"counts{d}"), job.word(f"rows{d}")
        position, index = index % count, index // count
        each, longer = rows // count, rows % count
        panel[f"row{d}"] = position * each + where(position < longer, position, longer)
        panel[f"rows{d}"] = where(position < longer, each + 1, each)
    return panel


@step
def open_panel(job: PanelJob, task: Value, scratch: Value) -> tuple[Values, Value, Value]:
    panel, dimensions = Values(_place(job, task), scratch=scratch, first_row=constant(0)), range(-job.spec.row_rank, 0)
    for d in dimensions:
        panel["first_row"] = panel.first_row * job.word(f"rows{d}") + panel[f"row{d}"]
    for i, move in enumerate(job.spec.moves):
        offset = sum(panel[f"row{d}"] * job.word(f"{i}.row{d}") for d in dimensions)
        panel[f"@{i}"] = job.inner_word(job.word(f"{i}.word")) + offset + panel.column * job.word(f"{i}.column")
        offset = sum(panel[f"row{d}"] * job.word(f"{i}.kept{d}") for d in (-2, -1)) + panel.column * move.itemsize
        machine.store(scratch + WORDS_START + 8 * job.word(f"{i}.word"), scratch + job.word(f"{i}.area") - offset)
    return panel, panel["rows-2"], panel["rows-1"]


@step
def run(job: PanelJob, panel: Values, sheet: Value, row: Value, tasks: Value) -> None:
    first = (panel.first_row + sheet * job.word("rows-1") + row) * job.word("segments") + panel.segment
    scratch = where(job.word("shared_scratch") == 0, panel.scratch, job.word("shared_scratch"))
    machine.call_kernel(job.word("kernel"), panel.scratch + WORDS_START, first, first + tasks, scratch)


@step
def column_count(job: PanelJob, panel: Values) -> Value:
    return panel.columns


@step
def extents(job: PanelJob, panel: Values, which: Value) -> tuple[Value, ...]:
    """A move's sheets, rows and block; its operand's address, strides of sheets and columns, and item size."""
    found: tuple[Value, ...] = (constant(0),) * 7
    for i, move in enumerate(job.spec.moves):
        counts = panel[f"rows{_other(move)}"], panel[f"rows{move.dimension}"], move.block
        memory = panel[f"@{i}"], job.word(f"{i}.row{_other(move)}"), job.word(f"{i}.column"), move.itemsize
        found = tuple(where(which == i, new, old) for new, old in zip(counts + memory, found, strict=True))
    return found


@step
def prefetch(job: PanelJob, address: Value, stride: Value) -> None:
    for column in range(WIDTH):
        machine.prefetch(address + column * stride)


@step
def move_block(
    job: PanelJob, panel: Values, which: Value, address: Value, sheet: Value, row: Value, column: Value
) -> None:
    for i, move in enumerate(job.spec.moves):
        with when(which == i):
            kept = panel.scratch + job.word(f"{i}.area") + sheet * job.word(f"{i}.kept{_other(move)}")
            row_step, column_step = job.word(f"{i}.kept{move.dimension}"), job.word(f"{i}.column")
            rows = [kept + (row + r) * row_step + column * move.itemsize for r in range(move.block)]
            _move(move, rows, [address + row * move.itemsize + c * column_step for c in range(WIDTH)])


def _move(move: Move, rows: list[Value], columns: list[Value]) -> None:
    bits = np.dtype(f"uint{8 * move.itemsize}")
    if move.written:
        blocks.store(columns, [machine.load(bits, address, WIDTH) for address in rows])
    else:
        for address, vector in zip(rows, blocks.load(bits, columns, move.block), strict=True):
            machine.store(address, vector)
