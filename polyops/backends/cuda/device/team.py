"""A block as a team that selects from a row."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polyops.backends.cuda.device import block_reduce, ptx
from polyops.backends.cuda.device.emitter import CudaEmitter
from polyops.backends.cuda.key import WARP
from polyops.backends.cuda.tuning.selection import FUSED_CHUNKS
from polyops.codegen.emitter import Row
from polyops.codegen.formula import Vectors
from polyops.codegen.selection.formula import MOST_CHUNKS
from polyops.codegen.selection.ranked_row import RankedRow, Share
from polyops.codegen.selection.team import Operator, Table, Team, int32
from polyops.codegen.simd import Ramp, Value, constant, when, where
from polyops.codegen.split import WORKSPACE
from polyops.core.dtypes import INT32


@dataclass(frozen=True)
class DeviceTable(Table):
    space: str = "shared"

    def load(self, index: Value, lanes: int = 1, live: Value | None = None) -> Value:
        return ptx.load(self.space, self.dtype, self.address(index), lanes, live)

    def store(self, index: Value, value: Value) -> None:
        ptx.store(self.space, self.address(index), value)

    def increment(self, index: Value) -> Value:
        return ptx.atomic_add(self.space, self.address(index), int32(1))

    def add(self, index: Value, value: Value, is_fence: bool = False) -> Value:
        return ptx.atomic_add(f"acq_rel.gpu.{self.space}" if is_fence else self.space, self.address(index), value)

    def watch(self, index: Value) -> Value:
        return ptx.load(f"acquire.gpu.{self.space}", self.dtype, self.address(index), 1)


class Block(Team):
    emitter: CudaEmitter
    warp_threads = WARP

    def __init__(self, emitter: CudaEmitter) -> None:
        super().__init__(emitter)
        self.warps, self.loads_at_once = emitter.group.max_warps, emitter.group.vectors
        self.thread = emitter.thread.view(INT32)
        self.has_workspace = WORKSPACE in dict(emitter.layout.params)
        self.most_chunks = MOST_CHUNKS if self.has_workspace else FUSED_CHUNKS

    def open_row(self, reads_options: bool) -> RankedRow:
        emitter = self.emitter
        emitter.wait_for_earlier_kernels()
        number, part = emitter.divide(ptx.special("ctaid.x"), "grid.blocks")
        row = emitter.locate_row(Row, emitter.coordinates(number, "row", emitter.layout.row_rank))
        row = emitter.begin_row(row) if reads_options else row
        if not self.has_workspace:
            return RankedRow(self, row, None)
        workspace = emitter.advanced(emitter.param(WORKSPACE), number, emitter.param("grid.row_bytes"))
        tallies, blocks = (emitter.setting(name).view(INT32) for name in ("tallies", "blocks"))
        return RankedRow(self, row, Share(workspace, tallies, part.astype(INT32), blocks))

    def workspace(self, dtype: np.dtype, address: Value) -> Table:
        return DeviceTable(dtype, address, "global")

    def table(self, name: str, dtype: np.dtype, count: int) -> DeviceTable:
        return DeviceTable(dtype, ptx.shared_memory(f"{name}_{dtype.name}", count * dtype.itemsize))

    def vectors(self, row: Row, firsts: Sequence[Value]) -> list[Value]:
        """Starts every load before it waits for any."""
        emitter, loaded = self.emitter, []
        for first in firsts:
            column = Ramp(first.astype(emitter.index_dtype), 0, self.lanes)
            inside = (self.columns(first) if emitter.key.ragged else first) < self.length
            loaded.append(
                (inside, {one.name: emitter.read_bits(one, row, column, inside) for one in self.ranked_inputs})
            )
        return [
            where(inside, self.decoded(row, bits).spread(self.lanes), self.formula.lowest) for inside, bits in loaded
        ]

    def barrier(self) -> None:
        ptx.wait_for_block()

    def over_warp(self, value: Value, combine: Operator) -> Value:
        return block_reduce.over_warp(self.emitter, value, combine, WARP)

    def over_team(self, values: Vectors, combine: Operator) -> Vectors:
        self.barrier()  # the last reduction may still be reading the same memory
        return block_reduce.over_block(self.emitter, f"{values[0].dtype.name}_", values, combine)

    def sum_before(self, value: Value) -> Value:
        """The caller has a barrier between one use and the next."""
        before, warp, place = constant(0, value.dtype), self.thread // WARP, self.thread % WARP
        for bit in range(WARP.bit_length() - 1):
            other = ptx.butterfly(value, 1 << bit)
            before, value = before + where((place & (1 << bit)) != 0, other, 0), value + other
        if self.warps == 1:
            return before
        totals = self.table("warp_totals", value.dtype, self.warps)
        with when(place == 0):
            totals.store(warp, value)
        self.barrier()
        return before + self.over_warp(totals.load(place, live=place < warp), operator.add)
