"""The threads that select from one row together: a block on a GPU, and one thread on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from polyops.codegen.emitter import Emitter, Row
from polyops.codegen.formula import Named, Vectors
from polyops.codegen.layout import LENGTH, Access
from polyops.codegen.selection.formula import Selection
from polyops.codegen.simd import Ramp, Value, constant, minimum, when, where
from polyops.codegen.simd.control import Variable, for_range, while_loop
from polyops.core.dtypes import INT32

Operator = Callable[[Value, Value], Value]


def int32(number: int) -> Value:
    return constant(number, INT32)


@dataclass(frozen=True)
class Table:
    """An array that a team shares. What one thread stores, the others see after a barrier."""

    dtype: np.dtype
    start: Value

    def address(self, index: Value) -> Value:
        return self.start + index.astype(self.start.dtype) * self.dtype.itemsize

    def load(self, index: Value, lanes: int = 1) -> Value:
        raise NotImplementedError

    def store(self, index: Value, value: Value) -> None:
        raise NotImplementedError

    def increment(self, index: Value) -> Value:
        """Adds 1 to an int32, whatever other threads do meanwhile. Returns what it was."""
        raise NotImplementedError

    def add(self, index: Value, value: Value, is_fence: bool = False) -> Value:
        """Adds to an int64, whatever other teams do meanwhile, and returns what it was. No access passes a fence."""
        raise NotImplementedError

    def watch(self, index: Value) -> Value:
        """Loads an int64 that other teams add to. Later loads see what those teams wrote before their fences."""
        raise NotImplementedError

    def search(self, count: Value | int, target: Value) -> Value:
        """The first of `count` rising entries that is over `target`, or else the last."""
        first, size = Variable(int32(0)), Variable(int32(0) + count)
        with while_loop(lambda: size.value > 1):
            half = size.value >> 1
            first.set(where(self.load(first.value + half - 1) <= target, first.value + half, first.value))
            size.set(size.value - half)
        return first.value

    def interval(self, index: Value) -> tuple[Value, Value]:
        """In a table of running sums: the sum before an entry, and the sum with it."""
        return where(index > 0, self.load(where(index > 0, index - 1, 0)), 0), self.load(index)


class Team:
    """Its threads come in warps, each of which reads consecutive vectors. Numbers of threads and columns are int32."""

    warp_threads = 1
    warps = 1
    loads_at_once = 1  # vectors, in each thread
    most_chunks: int

    def __init__(self, emitter: Emitter) -> None:
        assert isinstance(emitter.formula, Selection)
        self.emitter, self.formula, self.lanes = emitter, emitter.formula, emitter.lanes
        self.length = emitter.param(LENGTH).astype(INT32)
        self.ranked_inputs = [operand for operand in emitter.inputs if operand.name in ("x", "where")]
        self.thread = int32(0)

    @property
    def threads(self) -> int:
        return self.warps * self.warp_threads

    # Each device supplies these.

    def table(self, name: str, dtype: np.dtype, count: int) -> Table:
        """The same memory whenever it has the same name."""
        raise NotImplementedError

    def workspace(self, dtype: np.dtype, address: Value) -> Table:
        """Memory that all teams see."""
        raise NotImplementedError

    def vectors(self, row: Row, firsts: Sequence[Value]) -> list[Value]:
        """The formula's elements from each of those columns on. Past the row's end they are the lowest value."""
        raise NotImplementedError

    # A team of several threads supplies these too. All its threads must come to each.

    def barrier(self) -> None:
        pass

    def over_warp(self, value: Value, combine: Operator) -> Value:
        return value

    def over_team(self, values: Vectors, combine: Operator) -> Vectors:
        return values

    def sum_before(self, value: Value) -> Value:
        """Over the threads with lower numbers."""
        return constant(0, value.dtype)

    # What is built from them

    def operand(self, name: str) -> Access:
        return next(operand for operand in self.emitter.layout.operands if operand.name == name)

    def columns(self, first: Value) -> Value:
        return first + constant(range(self.lanes), INT32)

    def decoded(self, row: Row, bits: Named) -> Value:
        elements = {one.name: self.emitter.decode(one, bits[one.name]) for one in self.ranked_inputs}
        return self.formula.element(self.emitter.scope(row, elements))

    def _address(self, operand: Access, row: Row, column: Value | None) -> Value:
        return self.emitter.address(
            operand, row, None if column is None else Ramp(column.astype(self.emitter.index_dtype))
        )

    def read(self, operand: Access, row: Row, column: Value) -> Value:
        return self.emitter.load(operand.bits, self._address(operand, row, column), 1, None)

    def write(self, operand: Access, row: Row, column: Value | None, bits: Value) -> None:
        self.emitter.store(self._address(operand, row, column), bits, None)

    def element(self, row: Row, column: Value) -> Value:
        return self.decoded(row, {one.name: self.read(one, row, column) for one in self.ranked_inputs})

    def each_lane(self, chosen: Value, values: Vectors, visit: Callable[..., object]) -> None:
        """Calls `visit` with the values in each chosen lane."""
        with when(chosen.any()):
            for lane in range(chosen.lanes):
                with when(chosen[lane]):
                    visit(*(vector[lane] for vector in values))

    def count_in(self, counts: Table, bins: Value, counted: Value) -> None:
        self.each_lane(counted, (bins,), counts.increment)

    def each(self, count: Value | int) -> AbstractContextManager[Value]:
        """A loop whose turns the threads take in rotation."""
        return for_range(self.thread, count, self.threads)

    @contextmanager
    def clearing(self, table: Table, count: int) -> Iterator[None]:
        """A block that counts in the table from 0, and after which every thread sees the counts."""
        self.barrier()
        with self.each(count) as index:
            table.store(index, int32(0))
        self.barrier()
        yield
        self.barrier()

    def accumulate(self, table: Table, count: Value | int, entry: Callable[[Value], Value]) -> Value:
        """Fills the table with the running sums of its entries, and returns their total."""
        count = int32(0) + count
        share = (count + (self.threads - 1)) // self.threads
        start, stop = self.thread * share, minimum((self.thread + 1) * share, count)
        total = Variable(constant(0, table.dtype))
        self.barrier()
        with for_range(start, stop) as index:
            total.set(total.value + entry(index))
            table.store(index, total.value)
        before = self.sum_before(total.value)
        with when(self.thread > 0), for_range(start, stop) as index:
            table.store(index, table.load(index) + before)
        self.barrier()
        return table.load(count - 1)
