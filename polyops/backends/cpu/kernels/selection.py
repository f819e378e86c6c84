"""Runs a `Selection`. A task is a row, or in one of the two stages a share of a long row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polyops.backends.cpu import machine
from polyops.backends.cpu.kernels.emitter import CpuEmitter, CpuRow
from polyops.backends.cpu.kernels.intrinsics import intrinsic
from polyops.backends.cpu.schedule.runs import COMBINE, PARTIAL
from polyops.backends.cpu.tuning import LINE_BYTES
from polyops.codegen.emitter import Row
from polyops.codegen.formula import Vectors
from polyops.codegen.selection.formula import MOST_CHUNKS
from polyops.codegen.selection.ranked_row import RankedRow, Share
from polyops.codegen.selection.team import Table, Team
from polyops.codegen.simd import Value, branch, constant, when, where
from polyops.codegen.simd.control import Variable, for_range, while_loop
from polyops.codegen.simd.target import builder
from polyops.codegen.simd.value import llvm_type
from polyops.codegen.split import WORKSPACE
from polyops.core.dtypes import BOOL, INT32, INT64
from polyops.core.shapes import ceil_div


def kernel(emitter: Any, first_task: int, last_task: int, scratch: int) -> None:
    for task in range(first_task, last_task):
        run_task(emitter, task, scratch)


class HostTable(Table):
    def load(self, index: Value, lanes: int = 1) -> Value:
        return machine.load(self.dtype, self.address(index), lanes)

    def store(self, index: Value, value: Value) -> None:
        machine.store(self.address(index), value)

    def increment(self, index: Value) -> Value:
        self.store(index, (count := self.load(index)) + 1)
        return count

    def add(self, index: Value, value: Value, is_fence: bool = False) -> Value:
        pointer = machine.pointer(self.address(index), value.llvm.type)
        return value.like(builder().atomic_rmw("add", pointer, value.llvm, "seq_cst"))

    def watch(self, index: Value) -> Value:
        kind = llvm_type(self.dtype)
        return Value(builder().load_atomic(machine.pointer(self.address(index), kind), "acquire", 8), self.dtype)


class OneThread(Team):
    """Its tables lie in its scratch memory."""

    emitter: CpuEmitter
    most_chunks = MOST_CHUNKS

    def __init__(self, emitter: CpuEmitter, scratch: Value) -> None:
        super().__init__(emitter)
        self._scratch, self._used, self._offsets = scratch, 0, dict[str, int]()

    def table(self, name: str, dtype: np.dtype, count: int) -> Table:
        if name not in self._offsets:
            self._offsets[name] = self._used
            self._used += ceil_div(count * dtype.itemsize, LINE_BYTES) * LINE_BYTES
        return HostTable(dtype, self._scratch + self._offsets[name])

    def workspace(self, dtype: np.dtype, address: Value) -> Table:
        return HostTable(dtype, address)

    def _whole_vector(self, row: Row, first: Value) -> Value:
        column = self.emitter.column(first.astype(INT64))
        bits = {one.name: self.emitter.read_bits(one, row, column) for one in self.ranked_inputs}
        return self.decoded(row, bits).spread(self.lanes)

    def _last_vector(self, row: Row, first: Value) -> Value:
        values, start = self.table("last_vector", self.formula.dtype, self.lanes), constant(0)
        values.store(start, constant(self.formula.lowest, values.dtype, self.lanes))
        with for_range(first, self.length) as column:
            values.store(column - first, self.element(row, column))
        return values.load(start, self.lanes)

    def vectors(self, row: Row, firsts: Sequence[Value]) -> list[Value]:
        (first,) = firsts
        is_whole = first + self.lanes <= self.length
        return [branch(is_whole, lambda: self._whole_vector(row, first), lambda: self._last_vector(row, first))]

    def each_lane(self, chosen: Value, values: Vectors, visit: Callable[..., object]) -> None:
        if chosen.lanes == 1:
            super().each_lane(chosen, values, visit)
            return
        left = Variable(machine.as_bits(chosen))
        with when(left.value != 0):
            tables = [self.table(f"lanes{number}", INT64, self.lanes) for number in range(len(values))]
            tables = [HostTable(vector.dtype, table.start) for table, vector in zip(tables, values, strict=True)]
            for table, vector in zip(tables, values, strict=True):
                table.store(constant(0), vector)
            with while_loop(lambda: left.value != 0):
                lane = left.value.like(builder().cttz(left.value.llvm, constant(True, BOOL).llvm))
                left.set(left.value & (left.value - 1))
                visit(*(table.load(lane) for table in tables))

    def count_in(self, counts: Table, bins: Value, counted: Value) -> None:
        """Close values share a bin, where each lane would otherwise wait for the count of the one before."""
        if bins.lanes == 1:
            super().count_in(counts, bins, counted)
            return
        with when(machine.as_bits(counted) != 0):
            is_mixed = machine.as_bits(counted & (bins == bins[0])) != 2**self.lanes - 1
            with when(is_mixed):
                super().count_in(counts, bins, counted)
            with when(~is_mixed):
                counts.store(bins[0], counts.load(bins[0]) + self.lanes)


@intrinsic
def run_task(emitter: CpuEmitter, task: Value, scratch: Value) -> None:
    team, stages = OneThread(emitter, scratch), emitter.param("selection.stages")
    number, part = emitter.divide(task, "selection.parts")
    row = emitter.open_row(CpuRow, emitter.coordinates(number, "row", emitter.layout.row_rank))
    shared = emitter.param(WORKSPACE) + number * emitter.param("selection.row_bytes")
    workspace = where(stages == PARTIAL | COMBINE, team.table("maxima", INT64, MOST_CHUNKS).start, shared)
    tallies, parts = (emitter.param(f"selection.{name}").astype(INT32) for name in ("tallies", "parts"))
    ranked = RankedRow(team, row, Share(workspace, tallies, part.astype(INT32), parts))
    with when((stages & PARTIAL) != 0):
        ranked.find_maxima()
    with when((stages & COMBINE) != 0):
        ranked.select()
