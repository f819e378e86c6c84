"""Finds a row's k highest elements.

The k-th highest of the chunks' maxima is a cut that keeps at least k elements, and usually few more. Those are listed,
and each counts the others that precede it. Where there are too many, a radix select moves the cut up first.
"""

import operator
from collections.abc import Callable

import numpy as np

from polyops.codegen.selection.formula import SHORT_LIST
from polyops.codegen.selection.ranked_row import RankedRow
from polyops.codegen.selection.ranking import Rank, RankVariable, choose, higher
from polyops.codegen.selection.team import Team, int32
from polyops.codegen.simd import Value, constant, maximum, minimum, when, where
from polyops.codegen.simd.control import Variable, for_range, while_loop
from polyops.codegen.simd.target import builder
from polyops.core.dtypes import BOOL, INT32

_BIN_BITS = 9
_BINS = 1 << _BIN_BITS
_MOST_COUNTED = SHORT_LIST // 2  # where only the k-th place matters, since counting takes k * k comparisons

Visitor = Callable[[Value, Value], None]  # of a key and a column


def _bit_length(number: Value) -> Value:
    return 8 * number.dtype.itemsize - number.like(builder().ctlz(number.llvm, constant(False, BOOL).llvm))


def _radix_select(
    team: Team, each: Callable[[Visitor], None], top: Value, floor: Rank, last_column: Value, k: Value, slack: Value
) -> tuple[Rank, Value]:
    """A cut that keeps from k to k + slack of what `each` visits, and whether that has as many as k.

    All of it lies between `top` and `floor`. Each pass counts a range of keys in bins, and narrows the range to the bin
    that holds the k-th place. Once it is down to one key, the same is done with that key's negated columns.
    """
    counts, unsigned = team.table("bins", INT32, _BINS), np.dtype(f"u{top.dtype.itemsize}")
    low, high, tied_key, wanted = Variable(floor.key), Variable(top), Variable(top), Variable(k)
    is_tied, is_done, is_found = (Variable(constant(False, BOOL)) for _ in range(3))
    with while_loop(lambda: ~is_done.value):
        with when((low.value == high.value) & ~is_tied.value):
            tied_key.set(low.value)
            is_tied.set(True)
            low.set(-last_column)
            high.set(0)
        width = (high.value - low.value).view(unsigned)
        shift = maximum(_bit_length(width), _BIN_BITS) - _BIN_BITS

        def count(key: Value, column: Value) -> None:
            depth = (high.value - where(is_tied.value, -column, key)).view(unsigned)
            with when((depth <= width) & (~is_tied.value | (key == tied_key.value))):
                counts.increment((depth >> shift).astype(INT32))

        with team.clearing(counts, _BINS):
            each(count)
        is_found.set(team.accumulate(counts, _BINS, counts.load) >= wanted.value)
        chosen = counts.search(_BINS, wanted.value - 1)
        before, through = counts.interval(chosen)
        skipped = chosen.astype(unsigned) << shift
        high.set(high.value - skipped.view(top.dtype))
        low.set(high.value - minimum((constant(1, unsigned) << shift) - 1, width - skipped).view(top.dtype))
        is_done.set(through <= wanted.value + slack)
        wanted.set(wanted.value - before)
    cut = choose(is_tied.value, Rank(tied_key.value, -low.value.astype(INT32)), Rank(low.value, last_column))
    return higher(cut, floor), is_found.value


def _cut_from_maxima(row: RankedRow, floor: Rank, k: Value) -> Rank:
    """A cut that keeps at least k elements, or else `floor`, which must keep its key in every column."""
    team, cut = row.team, RankVariable(floor)

    def key_if_kept(chunk: Value) -> Value:
        key = row.maxima.load(chunk)
        return where(key >= floor.key, key, row.top)

    def each(visit: Visitor) -> None:
        with team.each(row.chunk_count) as chunk:
            visit(row.maxima.load(chunk), chunk)

    with when(k <= row.chunk_count):
        lowest = Rank(row.over_chunks(key_if_kept, minimum, row.top), row.chunk_count - 1)
        (key, chunk), is_found = _radix_select(team, each, row.top, lowest, lowest.column, k, (k >> 3) + 2)
        cut.set(choose(is_found, Rank(key, minimum((chunk + 1) << row.chunk_bits, row.length) - 1), floor))
    return cut.value


def _raised(row: RankedRow, cut: Rank, k: Value, slack: Value) -> Rank:
    """A cut that keeps from k to k + slack of what `cut` keeps, if that has so many."""
    found, is_found = _radix_select(
        row.team, lambda visit: row.each_reaching(cut, visit), row.top, cut, row.length - 1, k, slack
    )
    return choose(is_found, found, cut)


class _List:
    """The elements that reach a cut, in any order."""

    def __init__(self, row: RankedRow) -> None:
        self.row, self.size = row, row.formula.list_size
        self.keys, self.columns = (
            row.team.table("keys", row.top.dtype, self.size),
            row.team.table("columns", INT32, self.size),
        )
        self.count = Variable(int32(0))

    def fill(self, cut: Rank) -> None:
        """`count` includes those that do not fit."""
        counter = self.row.team.table("listed", INT32, 1)

        def append(key: Value, column: Value) -> None:
            index = counter.increment(int32(0))
            with when(index < self.size):
                self.keys.store(index, key)
                self.columns.store(index, column)

        with self.row.team.clearing(counter, 1):
            self.row.each_reaching(cut, append)
        self.count.set(counter.load(int32(0)))

    def load(self, index: Value, lanes: int = 1) -> Rank:
        return Rank(self.keys.load(index, lanes), self.columns.load(index, lanes))

    def each_placed(self, visit: Callable[[Value, Rank], None]) -> None:
        """Calls `visit` with each element's place, from 0 for the highest, and its rank."""
        team, count = self.row.team, self.count.value
        with team.each(count) as index:
            own, ahead = self.load(index), Variable(constant(0, INT32, team.lanes))
            with for_range(int32(0), count, team.lanes) as first:
                precede = self.load(first, team.lanes).precedes(own) & (team.columns(first) < count)
                ahead.set(ahead.value + precede.astype(INT32))
            visit(ahead.value.reduce(operator.add), own)


def kth_highest(row: RankedRow, floor: Rank, k: Value) -> Rank:
    """A cut that keeps exactly the k highest of what `floor` keeps, or all of that if it is less."""
    team, cut, listed = row.team, RankVariable(_cut_from_maxima(row, floor, k)), _List(row)
    listed.count.set(listed.size + 1)
    with when(k <= _MOST_COUNTED):
        listed.fill(cut.value)
    fits = listed.count.value <= listed.size
    with when(~fits):
        cut.set(_raised(row, cut.value, k, int32(0)))
    with when(fits & (listed.count.value > k)):
        kth = team.table("kth", row.top.dtype, 2)

        def keep_kth(place: Value, rank: Rank) -> None:
            with when(place == k - 1):
                kth.store(int32(0), rank.key)
                kth.store(int32(1), rank.column.astype(kth.dtype))

        listed.each_placed(keep_kth)
        team.barrier()
        cut.set(Rank(kth.load(int32(0)), kth.load(int32(1))))
    return cut.value


def highest(row: RankedRow, k: Value) -> Callable[[Visitor], None]:
    """A function that calls a visitor with the place and the column of each of the k highest elements."""
    wanted, listed = maximum(k, 1), _List(row)
    cut, most = RankVariable(_cut_from_maxima(row, row.last, wanted)), minimum(wanted + (wanted >> 1) + 64, listed.size)
    # Without a cut from the maxima, the count is known to be the row's length.
    listed.count.set(where(wanted <= row.chunk_count, 0, row.length))
    is_listed = Variable(constant(False, BOOL))
    with while_loop(lambda: ~is_listed.value):
        with when(listed.count.value > most):
            cut.set(_raised(row, cut.value, wanted, minimum(most - wanted, 32)))
        listed.fill(cut.value)
        is_listed.set(listed.count.value <= most)

    def each(visit: Visitor) -> None:
        def visit_if_wanted(place: Value, rank: Rank) -> None:
            with when(place < k):
                visit(place, rank.column)

        listed.each_placed(visit_if_wanted)

    return each
