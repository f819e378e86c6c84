"""What the steps of every schedule share: finding operands in memory and feeding them to the formula."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyops.backends.spec import Access, Layout, Step
from polyops.dtypes import BOOL, FLOAT32, FLOATS, INT64, UINT32
from polyops.formulas.base import Sums
from polyops.lanes import Ramp, Value, Values, concatenate, constant, maximum, minimum, when, where
from polyops.lanes.target import Target
from polyops.problem import Role

State = tuple[Value, Sums]  # a peak, and the sums taken under it


def add(first: Sums, second: Sums) -> Sums:
    return tuple(a + b for a, b in zip(first, second, strict=True))


class Job:
    """A kernel's arguments while one of its steps is being compiled.

    A row is `Values`: each operand's address as "@name", the per-row operands, the range of columns
    `start` to `stop`, and what the formula's `begin` adds. In an `across` layout it is a row per lane.
    """

    target: Target

    def __init__(self, layout: Layout) -> None:
        self.layout, self.formula, self.lanes = layout, layout.formula, layout.lanes
        self.row_lanes = self.lanes if layout.across else 1
        elements = [operand for operand in layout.operands if operand.role is Role.ELEMENT]
        self.inputs = [operand for operand in elements if not operand.written and operand.dtype is not None]
        self.indices = [operand for operand in elements if operand.dtype is None]
        self.out = next((operand for operand in elements if operand.written), None)
        self.results = [operand for operand in layout.operands if operand.role is Role.ROW and operand.written]
        self._words = {name: (position, dtype) for position, (name, dtype) in enumerate(layout.words)}
        _, self.index_dtype = self._words["work.length"]  # of sizes, strides and coordinates

    @property
    def has_runs(self) -> bool:
        """Whether it draws random bits, for positions that follow one another along each row."""
        return any(index.name == "position" and index.column_step is Step.UNIT for index in self.indices)

    # Each device supplies these three.

    def word_bits(self, position: int) -> Value:
        raise NotImplementedError

    def fetch(self, bits: np.dtype, address: Value, lanes: int, live: Value | None) -> Value:
        raise NotImplementedError

    def put(self, address: Value, bits: Value, live: Value | None) -> None:
        raise NotImplementedError

    # Addresses

    def word(self, name: str) -> Value:
        position, dtype = self._words[name]
        bits = self.word_bits(position)
        return (bits if dtype.itemsize == 8 else bits.astype(UINT32)).view(dtype)

    def divide(self, index: Value, word: str) -> tuple[Value, Value]:
        """The quotient and remainder."""
        size = maximum(self.word(word), 1)
        return index // size, index % size

    def coordinates(self, index: Value, kind: str, stop: int, start: int = 0) -> list[Value]:
        """A flat index as coordinates on the row or column dimensions from `start` to `stop`."""
        found = []
        for dimension in range(stop - 1, start, -1):
            index, coordinate = self.divide(index, f"work.{kind}{dimension}")
            found.append(coordinate)
        return [index, *reversed(found)][: stop - start]

    def stepped(self, address: Value, count: Value | int, stride: Value | int) -> Value:
        """`address + count * stride`, where only the factors need fit in `index_dtype`."""
        return address + (constant(0) + count) * stride

    def _moved(self, address: Value, operand: Access, kind: str, coordinates: Sequence[Value]) -> Value:
        for dimension, coordinate in enumerate(coordinates):
            address = self.stepped(address, coordinate, self.word(f"{operand.name}.{kind}{dimension}"))
        return address

    def address(self, operand: Access, row: Values, column: Ramp | None) -> Value:
        """Where the first lane's value lies."""
        address = row["@" + operand.name]
        if column is None or operand.column_step is Step.ZERO:
            return address
        if self.layout.column_rank > 1:
            coordinates = self.coordinates(column.first, "column", self.layout.column_rank)
            return self._moved(address, operand, "column", coordinates)
        unit = operand.column_step is Step.UNIT
        stride = operand.itemsize if unit else self.word(f"{operand.name}.column0")
        for count in (column.base, column.slides and column.slides * column.slide, column.offset):
            address = self.stepped(address, count, stride)
        return address

    def lane_addresses(self, operand: Access, row: Values, column: Ramp | None) -> Iterator[Value]:
        if not self.layout.across:
            assert column is not None
            return (self.address(operand, row, column.lane(lane)) for lane in range(self.lanes))
        first = self.address(operand, row, column)
        is_dense = operand.lane_step in (Step.UNIT, Step.UNALIGNED)
        stride = operand.itemsize if is_dense else self.word(f"{operand.name}.row{self.layout.row_rank - 1}")
        # Lanes past the last row repeat it.
        lanes = (minimum(lane, row.last_lane) if "last_lane" in row else lane for lane in range(self.lanes))
        return (self.stepped(first, lane, stride) for lane in lanes)

    # Loads and stores. `live` has one lane for the whole vector, or one for each value.

    def read_bits(self, operand: Access, row: Values, column: Ramp | None, live: Value | None = None) -> Value:
        bits, whole = operand.bits, live is None or live.lanes == 1
        if operand.lane_step is Step.ZERO or self.lanes == 1:
            return self.fetch(bits, self.address(operand, row, column), 1, None if live is None else live[0])
        if operand.lane_step is Step.UNIT and whole:
            return self.fetch(bits, self.address(operand, row, column), self.lanes, live)
        return self.gather(operand, row, column, live)

    def gather(self, operand: Access, row: Values, column: Ramp | None, live: Value | None = None) -> Value:
        addresses = enumerate(self.lane_addresses(operand, row, column))
        return concatenate([self.fetch(operand.bits, at, 1, None if live is None else live[i]) for i, at in addresses])

    def write_bits(
        self, operand: Access, row: Values, column: Ramp | None, bits: Value, live: Value | None = None
    ) -> None:
        if bits.lanes == 1 or (operand.lane_step is Step.UNIT and (live is None or live.lanes == 1)):
            self.put(self.address(operand, row, column), bits, live)
        else:
            self.scatter(operand, row, column, bits, live)

    def scatter(
        self, operand: Access, row: Values, column: Ramp | None, bits: Value, live: Value | None = None
    ) -> None:
        for lane, address in enumerate(self.lane_addresses(operand, row, column)):
            self.put(address, bits[lane], None if live is None else live[lane])

    def decode(self, operand: Access, bits: Value) -> Value:
        dtype = operand.dtype
        assert dtype is not None
        if dtype == BOOL:
            return (bits != 0).astype(operand.read_as)
        value = self.target.widen_half(bits, dtype) if dtype in FLOATS and dtype.itemsize == 2 else bits.view(dtype)
        return value.astype(operand.read_as)

    def encode(self, operand: Access, value: Value) -> Value:
        dtype = operand.dtype
        assert dtype is not None
        if dtype == BOOL:
            return (value != 0).astype(operand.bits)
        if dtype in FLOATS and dtype.itemsize == 2:
            return self.target.round_to_half(value.astype(FLOAT32), dtype)
        return value.astype(dtype).view(operand.bits)

    def _index(self, operand: Access, row: Values, column: Ramp | None) -> Ramp | Value:
        if operand.lane_step is Step.ZERO:
            return self.address(operand, row, column)
        if operand.column_step is Step.UNIT and column is not None and not self.layout.across:
            return replace(column, base=row["@" + operand.name] + column.base)
        if operand.lane_step is Step.UNIT and column is not None and "last_lane" not in row:
            return Ramp(self.address(operand, row, column), 0, self.lanes)
        return concatenate(list(self.lane_addresses(operand, row, column)))

    def _look_up(self, operand: Access, addresses: Value) -> Value:
        return self.decode(operand, concatenate([self.fetch(operand.bits, at, 1, None) for at in addresses.split()]))

    # The formula's steps

    def scope(self, row: Values, **more: Any) -> Values:
        """What the formula sees: the row, the constants and scalars, and a function for each table."""
        scope = Values({name: self.word(name) for name in self._words if name.isidentifier()})
        for table in self.layout.operands:
            if table.role is Role.TABLE:
                scope[f"{table.name}_of"] = functools.partial(self._entry, table)
        return Values(scope, **{**row, **more})

    def _entry(self, table: Access, index: Value) -> Value:
        return self._look_up(table, self.word("@" + table.name) + index * self.word(f"{table.name}.step"))

    def locate_row(self, coordinates: Sequence[Value], **extras: Value) -> Values:
        """Where a row's operands and columns lie. It reads no memory."""
        row = Values(extras)
        for operand in self.layout.operands:
            origin = sum((self.word(name).view(INT64) for name in operand.address_words), constant(0))
            row["@" + operand.name] = self._moved(origin, operand, "row", coordinates)
            if operand.role is Role.ROW and operand.dtype is None:
                row[operand.name] = self._index(operand, row, None)
        row["start"] = row.get("part_start", constant(0)).astype(self.index_dtype)
        row["stop"] = minimum(row.start + self.word("work.span"), self.word("work.length"))
        return row

    def open_row(self, coordinates: Sequence[Value], **extras: Value) -> Values:
        return self.begin_row(self.locate_row(coordinates, **extras))

    def begin_row(self, row: Values) -> Values:
        for operand in self.layout.operands:
            if operand.role is Role.ROW and operand.dtype is not None and not operand.written:
                row[operand.name] = self.decode(operand, self.read_bits(operand, row, None))
        row.update(self.formula.begin(self.scope(row)))
        if self.formula.picks:
            row["picked"] = self._picked(row)
        return row

    def _picked(self, row: Values) -> Value:
        """The element at the formula's `pick`, or 0 if that is not among this row's columns."""
        source, column = self.inputs[0], row.pick - row["@column"]
        inside = (column >= row.start) & (column < row.stop)
        starts = concatenate(list(self.lane_addresses(source, row, None))) if self.layout.across else row["@x"]
        addresses = self.stepped(starts, where(inside, column, row.start), self.word(f"{source.name}.column0"))
        return where(inside, self._look_up(source, addresses), 0)

    def load(self, row: Values, column: Ramp, live: Value | None = None) -> Values:
        """The bits of each input at `column`."""
        return Values({operand.name: self.read_bits(operand, row, column, live) for operand in self.inputs})

    def view(self, row: Values, column: Ramp, loaded: Values) -> Values:
        elements = {operand.name: self.decode(operand, loaded[operand.name]) for operand in self.inputs if loaded}
        indices = {operand.name: self._index(operand, row, column) for operand in self.indices}
        return self.scope(row, **elements, **indices)

    def identity(self, lanes: int) -> State:
        formula = self.formula
        peak = constant(formula.lowest if formula.peaked else 0, formula.dtype, lanes)
        return peak, tuple(constant(0, formula.sum_dtype, lanes) for _ in range(formula.sum_count))

    def key(self, at: Values) -> Value:
        return self.formula.key(at).spread(self.lanes)

    def weigh(self, at: Values, peak: Value) -> Value | None:
        """Gives `at` its weight, if the formula has one."""
        if self.formula.weighs:
            at["weight"] = self.formula.weight(at, self.key(at), peak)
        return at.get("weight")

    def terms(self, at: Values, peak: Value) -> Sums:
        self.weigh(at, peak)
        return tuple(term.spread(self.lanes) for term in self.formula.terms(at, peak))

    def rebased(self, row: Values, state: State, peak: Value) -> Sums:
        if not self.formula.peaked or not state[1]:
            return state[1]
        return self.formula.rebase(self.scope(row), state[1], state[0], peak)

    def summarise(self, row: Values, state: State) -> Values:
        """The row with its results, and all that `output` needs."""
        peak, sums = state
        sums = tuple(value.astype(self.formula.sum_dtype) for value in sums)
        return Values(row, **{"peak": peak, **self.formula.finish(self.scope(row), peak, sums)})

    def write_results(self, summary: Values, live: Value | None = None) -> None:
        with when(constant(True, BOOL) if live is None else live):
            for operand in self.results:
                bits = self.encode(operand, summary[operand.name].spread(self.row_lanes))
                self.write_bits(operand, summary, None, bits)

    def filler(self) -> Value:
        """The bits to store past the formula's limit."""
        assert self.out is not None
        return self.encode(self.out, constant(self.formula.beyond_limit, self.formula.dtype, self.lanes))

    def output(self, at: Values) -> Value:
        """The bits to store, for a view of a summary."""
        assert self.out is not None
        if self.formula.reuses_weight and "weight" not in at:
            self.weigh(at, at.peak)
        return self.encode(self.out, self.formula.output(at).spread(self.lanes))
