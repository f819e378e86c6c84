"""What the intrinsics of every kernel share: finding operands in memory, and feeding them to the formula."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from polyops.codegen.formula import IndexKind, Named, Scope, Vectors
from polyops.codegen.layout import LENGTH, SPAN, Access, Direction, Layout, StrideKind, size_param, stride_param
from polyops.codegen.simd import Ramp, Value, concatenate, constant, maximum, minimum, when, where
from polyops.codegen.simd.target import Target
from polyops.core.dtypes import BOOL, FLOAT32, FLOATS, INT64, UINT32
from polyops.core.problem import Role

State = tuple[Vectors, Vectors]  # some maxima, and the sums taken under them


def add(first: Vectors, second: Vectors) -> Vectors:
    return tuple(a + b for a, b in zip(first, second, strict=True))


@dataclass(frozen=True, kw_only=True)
class Row:
    """A row inside a kernel. In an outer reduction it stands for a row per lane. A kernel may subclass it."""

    addresses: Named  # of each operand's first column. An index's address is its value
    values: Named  # what the formula reads: the per-row operands and indices, and then what `finish` gave
    start: Value  # the columns to work on
    stop: Value
    last_lane: Value | None = None  # where the rows may run out before the lanes do
    limit: Value | None = None  # the formula's `column_limit`
    gathered: Value | None = None
    maxima: Vectors = ()  # once it is finished


R = TypeVar("R", bound=Row)


class Emitter:
    """Emits LLVM instructions for a layout, while one of a kernel's intrinsics is being compiled."""

    target: Target

    def __init__(self, layout: Layout) -> None:
        self.layout, self.formula, self.lanes = layout, layout.formula, layout.lanes
        self.row_lanes = self.lanes if layout.is_outer else 1
        elements = [operand for operand in layout.operands if operand.role is Role.ELEMENT]
        self.inputs = [operand for operand in elements if not operand.written and operand.dtype is not None]
        self.indices = [operand for operand in elements if operand.dtype is None]
        self.outputs = [operand for operand in elements if operand.written]
        self.row_results = [operand for operand in layout.operands if operand.role is Role.ROW and operand.written]
        self.column_results = [operand for operand in layout.operands if operand.role is Role.COLUMN]
        self._params = {name: (position, dtype) for position, (name, dtype) in enumerate(layout.params)}
        _, self.index_dtype = self._params[LENGTH]  # of sizes, strides and coordinates

    def for_earlier_round(self, number: int) -> Self:
        """This emitter with one of the formula's earlier rounds as its formula, and nothing to write."""
        earlier = copy.copy(self)
        earlier.formula = self.formula.earlier_rounds[number]
        earlier.outputs, earlier.row_results, earlier.column_results = [], [], []
        return earlier

    def index_of_kind(self, kind: IndexKind) -> Access | None:
        return next((operand for operand in self.layout.operands if operand.index_kind is kind), None)

    @property
    def consecutive_counter(self) -> Access | None:
        """The index that random bits are drawn from, if it rises by one along each row and the lanes share a seed."""
        if any(one.name == "seed" and one.lane_stride is not StrideKind.ZERO for one in self.layout.operands):
            return None
        counter = self.index_of_kind(IndexKind.COUNTER)
        return counter if self.formula.draws and counter and counter.column_stride is StrideKind.UNIT else None

    # Each device supplies these three.

    def param_bits(self, position: int) -> Value:
        raise NotImplementedError

    def load(self, bits: np.dtype, address: Value, lanes: int, live: Value | None) -> Value:
        raise NotImplementedError

    def store(self, address: Value, bits: Value, live: Value | None) -> None:
        raise NotImplementedError

    # Params and addresses

    def param(self, name: str) -> Value:
        position, dtype = self._params[name]
        bits = self.param_bits(position)
        return (bits if dtype.itemsize == 8 else bits.astype(UINT32)).view(dtype)

    @property
    def inner_size(self) -> Value:
        return self.param(size_param("row", self.layout.row_rank - 1))

    def inner_stride(self, operand: Access) -> Value:
        """From a row to the next along the last row dimension."""
        return self.param(stride_param(operand.name, "row", self.layout.row_rank - 1))

    def column_stride(self, operand: Access) -> Value:
        """For rows of one dimension."""
        return self.param(stride_param(operand.name, "column", 0))

    def divide(self, index: Value, param: str) -> tuple[Value, Value]:
        """The quotient and remainder."""
        size = maximum(self.param(param), 1)
        return index // size, index % size

    def coordinates(self, index: Value, direction: Direction, stop: int, start: int = 0) -> list[Value]:
        """A flat index as coordinates on the row or column dimensions from `start` to `stop`."""
        found = []
        for dimension in range(stop - 1, start, -1):
            index, coordinate = self.divide(index, size_param(direction, dimension))
            found.append(coordinate)
        return [index, *reversed(found)][: stop - start]

    def advanced(self, address: Value, count: Value | int, stride: Value | int) -> Value:
        """`address + count * stride`, where only the factors need fit in `index_dtype`."""
        return address + (constant(0) + count) * stride

    def _moved(self, address: Value, operand: Access, direction: Direction, coordinates: Sequence[Value]) -> Value:
        for dimension, coordinate in enumerate(coordinates):
            address = self.advanced(address, coordinate, self.param(stride_param(operand.name, direction, dimension)))
        return address

    def origin(self, operand: Access) -> Value:
        return sum((self.param(name).view(INT64) for name in operand.origin_params), constant(0))

    def address(self, operand: Access, row: Row, column: Ramp | None) -> Value:
        """Where the first lane's value lies."""
        address = row.addresses[operand.name]
        if column is None or operand.column_stride is StrideKind.ZERO:
            return address
        if self.layout.column_rank > 1:
            coordinates = self.coordinates(column.first, "column", self.layout.column_rank)
            return self._moved(address, operand, "column", coordinates)
        stride = operand.itemsize if operand.column_stride is StrideKind.UNIT else self.column_stride(operand)
        for count in (column.base, column.slides and column.slides * column.slide, column.offset):
            address = self.advanced(address, count, stride)
        return address

    def lane_addresses(self, operand: Access, row: Row, column: Ramp | None) -> Iterator[Value]:
        if not self.layout.is_outer:
            assert column is not None
            return (self.address(operand, row, column.lane(lane)) for lane in range(self.lanes))
        first = self.address(operand, row, column)
        is_dense = operand.lane_stride in (StrideKind.UNIT, StrideKind.UNALIGNED)
        stride = operand.itemsize if is_dense else self.inner_stride(operand)
        # Lanes past the last row repeat it.
        lanes = (lane if row.last_lane is None else minimum(lane, row.last_lane) for lane in range(self.lanes))
        return (self.advanced(first, lane, stride) for lane in lanes)

    # An operand's loads and stores. `live` has one lane for the whole vector, or one for each value.

    def read_bits(self, operand: Access, row: Row, column: Ramp | None, live: Value | None = None) -> Value:
        if operand.lane_stride is StrideKind.ZERO or self.lanes == 1:
            return self.load(operand.bits, self.address(operand, row, column), 1, None if live is None else live[0])
        if operand.lane_stride is StrideKind.UNIT and (live is None or live.lanes == 1):
            return self.load(operand.bits, self.address(operand, row, column), self.lanes, live)
        return self.gather(operand, row, column, live)

    def gather(self, operand: Access, row: Row, column: Ramp | None, live: Value | None = None) -> Value:
        addresses = enumerate(self.lane_addresses(operand, row, column))
        return concatenate([self.load(operand.bits, at, 1, None if live is None else live[i]) for i, at in addresses])

    def write_bits(
        self, operand: Access, row: Row, column: Ramp | None, bits: Value, live: Value | None = None
    ) -> None:
        if bits.lanes == 1 or (operand.lane_stride is StrideKind.UNIT and (live is None or live.lanes == 1)):
            self.store(self.address(operand, row, column), bits, live)
        else:
            self.scatter(operand, row, column, bits, live)

    def scatter(self, operand: Access, row: Row, column: Ramp | None, bits: Value, live: Value | None = None) -> None:
        for lane, address in enumerate(self.lane_addresses(operand, row, column)):
            self.store(address, bits[lane], None if live is None else live[lane])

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

    def index_at(self, operand: Access, row: Row, column: Ramp | None) -> Ramp | Value:
        if operand.lane_stride is StrideKind.ZERO:
            return self.address(operand, row, column)
        if operand.column_stride is StrideKind.UNIT and column is not None and not self.layout.is_outer:
            return replace(column, base=row.addresses[operand.name] + column.base)
        if operand.lane_stride is StrideKind.UNIT and column is not None and row.last_lane is None:
            return Ramp(self.address(operand, row, column), 0, self.lanes)
        return concatenate(list(self.lane_addresses(operand, row, column)))

    def _values_at(self, operand: Access, addresses: Value) -> Value:
        return self.decode(operand, concatenate([self.load(operand.bits, at, 1, None) for at in addresses.split()]))

    def _look_up(self, name: str, index: Value) -> Value:
        table = next(operand for operand in self.layout.operands if operand.name == name)
        return self._values_at(table, self.origin(table) + index * self.param(f"{name}.stride"))

    # A row

    def locate_row(self, kind: type[R], coordinates: Sequence[Value], **fields: Any) -> R:
        """Where a row's operands and columns lie. It reads no memory. `fields` are any others that `kind` needs."""
        addresses = {one.name: self._moved(self.origin(one), one, "row", coordinates) for one in self.layout.operands}
        part = self.index_of_kind(IndexKind.PART_START)
        start = (addresses[part.name] if part else constant(0)).astype(self.index_dtype)
        stop = minimum(start + self.param(SPAN), self.param(LENGTH))
        return kind(addresses=addresses, values={}, start=start, stop=stop, **fields)

    def begin_row(self, row: R) -> R:
        """Reads what the formula needs before the row's elements."""
        values: dict[str, Any] = {
            one.name: self.decode(one, self.read_bits(one, row, None))
            if one.dtype is not None
            else self.index_at(one, row, None)
            for one in self.layout.operands
            if one.role is Role.ROW and not one.written
        }
        row = replace(row, values=values)
        if self.formula.fill_past_limit is not None:
            row = replace(row, limit=self.formula.column_limit(self.scope(row)))
        return replace(row, gathered=self.gathered(row)) if self.formula.gathers else row

    def gathered(self, row: Row) -> Value:
        """The element at the formula's `gathered_column`, or 0 if that is not among this row's columns."""
        source, index = self.inputs[0], self.index_of_kind(IndexKind.COLUMN)
        assert index is not None
        column = self.formula.gathered_column(self.scope(row)) - row.addresses[index.name]
        inside = (column >= row.start) & (column < row.stop)
        starts = row.addresses[source.name]
        if self.layout.is_outer:
            starts = concatenate(list(self.lane_addresses(source, row, None)))
        addresses = self.advanced(starts, where(inside, column, row.start), self.column_stride(source))
        return where(inside, self._values_at(source, addresses), 0)

    def scope(self, row: Row, elements: Mapping[str, Any] | None = None) -> Scope:
        constants = {name: self.param(name) for name in self._params if name.isidentifier()}
        scope = Scope({**constants, **row.values, **(elements or {})})
        scope.look_up = self._look_up
        if row.gathered is not None:
            scope.gathered = row.gathered
        return scope

    def scope_at(self, row: Row, column: Ramp, loaded: Named) -> Scope:
        """What the formula sees at a column, given each input's bits there."""
        indices = {operand.name: self.index_at(operand, row, column) for operand in self.indices}
        at = self.scope(row, {one.name: self.decode(one, loaded[one.name]) for one in self.inputs} | indices)
        if counter := self.index_of_kind(IndexKind.COUNTER):
            at.random_mask = functools.partial(self.formula.random_mask, at, getattr(at, counter.name))
        return at

    # The formula's steps

    def identity(self, lanes: int) -> State:
        """The statistics of no elements."""
        formula = self.formula
        maxima = tuple(constant(formula.lowest, formula.dtype, lanes) for _ in range(formula.max_count))
        return maxima, tuple(constant(0, formula.sum_dtype, lanes) for _ in range(formula.sum_count))

    def keys(self, at: Scope) -> Vectors:
        return tuple(key.spread(self.lanes) for key in self.formula.keys(at))

    def larger(self, first: Vectors, second: Vectors) -> Vectors:
        return tuple(self.formula.larger(*pair) for pair in zip(first, second, strict=True))

    def exps(self, at: Scope, maxima: Vectors) -> Vectors:
        exps = self.formula.exps(at, self.keys(at), maxima) if self.formula.exp_count else ()
        return tuple(value.spread(self.lanes) for value in exps)

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        """It leaves the exponentials in `at.exps`, for a kernel that keeps them."""
        at.exps = self.exps(at, maxima)
        return tuple(term.spread(self.lanes) for term in self.formula.terms(at, maxima))

    def rescaled(self, row: Row, state: State, maxima: Vectors) -> Vectors:
        old, sums = state
        return self.formula.rescale(self.scope(row), sums, old, maxima) if old and sums else sums

    def finish(self, row: R, state: State) -> R:
        """The row with its results, and all that a later round or `outputs` needs."""
        maxima, sums = state
        sums = tuple(value.astype(self.formula.sum_dtype) for value in sums)
        return replace(row, values={**row.values, **self.formula.finish(self.scope(row), maxima, sums)}, maxima=maxima)

    def write_row_results(self, finished: Row, live: Value | None = None) -> None:
        with when(constant(True, BOOL) if live is None else live):
            for operand in self.row_results:
                assert operand.name in finished.values, f"the formula's finish must return {operand.name!r}"
                bits = self.encode(operand, finished.values[operand.name].spread(self.row_lanes))
                self.write_bits(operand, finished, None, bits)

    def bits_past_limit(self) -> Vectors:
        fill = constant(self.formula.fill_past_limit or 0, self.formula.dtype, self.lanes)
        return tuple(self.encode(operand, fill) for operand in self.outputs)

    def _with_exps(self, at: Scope, finished: Row) -> Scope:
        if self.formula.reuses_exps and not at.exps:
            at.exps = self.exps(at, finished.maxima)
        return at

    def column_terms(self, at: Scope, finished: Row) -> Vectors:
        """What to add to each column result's partial sums."""
        terms = self.formula.column_terms(self._with_exps(at, finished)) if self.column_results else {}
        return tuple(terms[one.name].astype(one.read_as).spread(self.lanes) for one in self.column_results)

    def partial_sums(self, operand: Access, band: Value) -> Value:
        """The address of a band's partial sums for a column result."""
        return self.advanced(self.origin(operand), band, self.param(LENGTH) * operand.itemsize)

    def output_bits(self, at: Scope, finished: Row) -> Vectors:
        """What to store in each output. A kernel that has kept the exponentials puts them in `at.exps` first."""
        if not self.outputs:
            return ()
        pairs = zip(self.outputs, self.formula.outputs(self._with_exps(at, finished)), strict=True)
        return tuple(self.encode(operand, value.spread(self.lanes)) for operand, value in pairs)
