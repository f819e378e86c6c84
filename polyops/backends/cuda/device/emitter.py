"""The emitter that CUDA intrinsics are given: a thread's place in its row group, and its share of a row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from llvmlite import ir

from polyops.backends.cuda.device import ptx, unaligned16
from polyops.backends.cuda.key import ACCESS_BYTES, PASSES, WARP, KernelKey
from polyops.codegen.emitter import Emitter, Row
from polyops.codegen.layout import Access, StrideKind, size_param
from polyops.codegen.simd import Ramp, Value, constant, minimum, where
from polyops.codegen.simd.target import builder
from polyops.core.dtypes import INT32, INT64, UINT32


@dataclass(frozen=True, kw_only=True)
class ThreadRow(Row):
    """A row as one of its threads sees it."""

    number: Value  # among the grid's rows, or in an outer reduction its strips of rows
    exists: Value  # a thread past the last row works on a copy of it, and writes nothing
    first: Value  # the thread's first column
    partner: "ThreadRow | None" = None  # whose transposed operands this thread moves


class Span(NamedTuple):
    """Where one vector of a tile lies. A condition of None always holds."""

    column: Ramp
    inside: Value | None  # the row: for the whole vector, or lane by lane
    needed: Value | None  # it starts before the formula's limit


def both(first: Value | None, second: Value | None) -> Value | None:
    return first if second is None else second if first is None else first & second


class CudaEmitter(Emitter):
    """Its params are the fields of the kernel's one argument. See `RowGroup` for how threads are laid out."""

    target: ptx.CudaTarget

    def __init__(self, key: KernelKey, argument: ir.Value) -> None:
        super().__init__(key.layout)
        self.key, self.group, self.argument = key, key.group, argument
        self.target = ptx.CudaTarget(key.capability)
        self.round = len(self.formula.earlier_rounds)
        self.vector_columns = 1 if self.layout.is_outer else self.lanes
        self.warp_columns = self.group.threads_per_row * self.vector_columns  # with one vector for each thread
        self.run = self.group.interleave or self.vector_columns

    def for_earlier_round(self, number: int) -> Self:
        earlier = super().for_earlier_round(number)
        earlier.round = number
        return earlier

    def param_bits(self, position: int) -> Value:
        return Value(builder().extract_value(self.argument, position), INT64)

    def load(self, bits: np.dtype, address: Value, lanes: int, live: Value | None) -> Value:
        # What is read once, whole cache lines at a time, need not displace anything in L1.
        whole_lines = bits.itemsize * lanes == ACCESS_BYTES and self.group.threads_per_row * self.group.width >= 8
        space = "global.L1::no_allocate" if whole_lines and not self.outputs else "global"
        return ptx.load(space, bits, address, lanes, live)

    def store(self, address: Value, bits: Value, live: Value | None) -> None:
        ptx.store("global", address, bits, live)

    def wait_for_earlier_kernels(self) -> None:
        """A kernel may start while the one before it ends, and must touch no memory until then."""
        if self.key.overlaps_launch:
            ptx.order("griddepcontrol.wait; griddepcontrol.launch_dependents;")

    def setting(self, name: str) -> Value:
        return self.param(f"grid.{name}").astype(UINT32)

    def divide(self, index: Value, param: str) -> tuple[Value, Value]:
        index = index.astype(self.index_dtype)
        quotient = ptx.multiply_high(index << 1, self.param(f"{param}.inverse")) >> self.param(f"{param}.shift")
        return quotient, index - quotient * self.param(param)

    def advanced(self, address: Value, count: Value | int, stride: Value | int) -> Value:
        is_constant = isinstance(count, int) and (count == 0 or isinstance(stride, int))
        if self.index_dtype == INT64 or is_constant:
            return super().advanced(address, count, stride)
        return ptx.add_product(address, *((constant(0) + factor).astype(INT32) for factor in (count, stride)))

    def gather(self, operand: Access, row: Row, column: Ramp | None, live: Value | None = None) -> Value:
        is_run = operand.lane_stride is StrideKind.UNALIGNED and not self.group.interleave
        if is_run and operand.itemsize == 2 and self.lanes > 2 and (live is None or live.lanes == 1):
            return unaligned16.load_run(self.address(operand, row, column), self.lanes // 2, live)
        return super().gather(operand, row, column, live)

    # The thread's place

    @property
    def thread(self) -> Value:
        """Its number among the threads that its group has in this block."""
        return ptx.special("tid.x")

    @property
    def group_in_block(self) -> Value:
        return ptx.special("tid.y")

    @property
    def place_in_width(self) -> Value:
        """Which of the group's vectors of rows this thread works on."""
        return self.thread & (self.group.width - 1)

    @property
    def place_in_row(self) -> Value:
        """Its number among the threads of its warp that share those rows."""
        return (self.thread // self.group.width) & (self.group.threads_per_row - 1)

    @property
    def warp(self) -> Value:
        return self.thread // WARP if self.group.max_warps > 1 else constant(0, UINT32)

    @property
    def block_rank(self) -> Value:
        """Its block's place in the cluster."""
        return ptx.special("cluster_ctarank") if self.group.max_blocks > 1 else constant(0, UINT32)

    # Its rows

    def _row_coordinates(self, number: Value) -> tuple[list[Value], Value | None]:
        """The coordinates of a group's row, and whether this thread has one."""
        leading: list[Value] = []
        last = self.layout.row_rank - 1
        if self.key.transposed and last:  # a block's groups are neighbours along the first dimension
            number, *leading = self.divide(number, size_param("row", 0))
        if not self.layout.is_outer:
            return leading + self.coordinates(number, "row", last + 1, len(leading)), None
        vector, vectors = number * self.group.width + self.place_in_width, self.param("grid.row_vectors")
        exists, vector = vector < vectors, minimum(vector, vectors - 1)
        outer, vector = self.divide(vector, "grid.inner_vectors") if last > len(leading) else (constant(0), vector)
        first_row, rows = vector * self.lanes, self.inner_size
        others = self.coordinates(outer, "row", last, len(leading))
        return [*leading, *others, minimum(first_row, rows - self.lanes)], exists & (first_row < rows)

    def locate(self, which: int, clusters_ahead: Value | int = 0) -> ThreadRow:
        """One of the group's rows, or the row that the same group of a later cluster has."""
        cluster = ptx.special("clusterid.x" if self.group.max_blocks > 1 else "ctaid.x").astype(self.index_dtype)
        first_row = ((cluster + clusters_ahead) * self.group.rows_per_group + which) * ptx.special("ntid.y")
        number, count = first_row + self.group_in_block, self.param("grid.count")
        clamped = minimum(number, count - 1)
        if self.key.kernel == "looped":
            clamped = where(self.param("grid.backwards") == 0, clamped, count - 1 - clamped)
        coordinates, has_row = self._row_coordinates(clamped)
        warp_in_group = self.block_rank * self.setting("warps") + self.warp
        offset = warp_in_group * self.warp_columns + self.place_in_row * self.run
        row = self.locate_row(ThreadRow, coordinates, number=number, exists=both(number < count, has_row), first=offset)
        return replace(row, first=row.start + offset)

    def open_row(self, which: int, clusters_ahead: Value | int = 0) -> ThreadRow:
        row = self.begin_row(self.locate(which, clusters_ahead))
        if self.formula.may_skip_rows:
            return replace(row, exists=row.exists & ~self.formula.is_unchanged(self.scope(row)))
        return row

    # Its share of a row

    @property
    def group_columns(self) -> Value | int:
        """The columns that the whole group covers with one vector for each thread."""
        if not self.group.is_multiwarp:
            return self.warp_columns
        return (self.setting("warps") * self.setting("blocks") * self.warp_columns).view(INT32)

    def disguised(self, value: Value, pass_name: str) -> Value:
        """The same bits, in a form that the assembler cannot tell from those of another pass.

        It would otherwise decode a tile once for all passes, and spill what no longer fits in registers.
        """
        if self.key.kernel == "looped" or pass_name not in PASSES or value.dtype.itemsize * value.lanes < 4:
            return value
        return (value.view(UINT32) ^ self.setting(f"zero_for_{pass_name}{self.round}")).view(value.dtype)

    def spans(self, row: Row, first: Value, full: int, pass_name: str) -> Iterator[Span]:
        """For each vector of the tile at column `first`. The first `full` are known to lie inside the row."""
        remaining, distance = self.disguised(Ramp(first).distance_to(row.stop), pass_name), self.group_columns
        limit = row.limit if row.limit is not None and row.limit.lanes == 1 else None
        for number in range(self.group.vectors):
            offset, slide = (number * distance, 0) if isinstance(distance, int) else (0, distance)
            run_stride = self.run * self.group.threads_per_row
            column = Ramp(first, offset, self.vector_columns, self.run, run_stride, slide, number)
            checked = column if self.key.ragged else column.lane(0)
            inside = None if number < full else checked.offsets() < remaining - number * slide
            # Threads that pass values to each other must skip a vector together.
            start = replace(column, base=first - self.place_in_row * self.run) if self.group.interleave else column
            yield Span(column, inside, None if limit is None else start.lane(0) < limit)
