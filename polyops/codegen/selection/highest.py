"""Finds a row's k highest elements.

The k-th highest of the chunks' maxima is a cut that keeps at least k elements, and usually few more. Those are listed.
Where there are too many, a radix select moves the cut up first. In a short list, each then counts the others that
precede it. A long one is sorted.
"""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polyops.codegen.selection.formula import BIN_BITS, BIN_WORDS, SHORT_LIST, SMALL_K
from polyops.codegen.selection.ranked_row import RankedRow
from polyops.codegen.selection.ranking import Rank, RankVariable, choose, higher, key_of
from polyops.codegen.selection.team import Table, Team, int32
from polyops.codegen.simd import Value, constant, maximum, minimum, when, where
from polyops.codegen.simd.control import Variable, for_range, while_loop
from polyops.codegen.simd.target import builder
from polyops.core.dtypes import BOOL, INT32, INT64

_BINS = 1 << BIN_BITS
_SLACK = 32  # listing so many too many is quicker than another pass

Visitor = Callable[[Rank, Value], None]  # of some ranks, and which of their lanes count
Counting = Callable[[Table, Visitor], None]  # clears a table of bins, and has the visitor count ranks in it


def _bit_length(number: Value) -> Value:
    return 8 * number.dtype.itemsize - number.like(builder().ctlz(number.llvm, constant(False, BOOL).llvm))


def _radix_select(
    team: Team, counting: Counting, top: Value, floor: Rank, last_column: Value, k: Value, slack: Value
) -> tuple[Rank, Value]:
    """A cut that keeps from k to k + slack of the ranks counted, and whether there are as many as k.

    They all lie between `top` and `floor`. Each pass counts a range of keys in bins, and narrows the range to the bin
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
        shift = maximum(_bit_length(width), BIN_BITS) - BIN_BITS

        def count(ranks: Rank, counted: Value) -> None:
            depth = (high.value - where(is_tied.value, -ranks.column, ranks.key)).view(unsigned)
            counted &= (depth <= width) & (~is_tied.value | (ranks.key == tied_key.value))
            team.count_in(counts, (depth >> shift).astype(INT32), counted)

        counting(counts, count)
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

    def counting(counts: Table, visit: Visitor) -> None:
        with team.clearing(counts, _BINS), team.each(row.chunk_count) as chunk:
            visit(Rank(row.maxima.load(chunk), chunk), constant(True, BOOL))

    with when(k <= row.chunk_count):
        lowest = Rank(row.over_chunks(key_if_kept, minimum, row.top), row.chunk_count - 1)
        (key, chunk), is_found = _radix_select(team, counting, row.top, lowest, lowest.column, k, (k >> 3) + 2)
        cut.set(choose(is_found, Rank(key, minimum((chunk + 1) << row.chunk_bits, row.length) - 1), floor))
    return cut.value


def _each_vector(row: RankedRow, cut: Rank, visit: Visitor) -> None:
    def visit_ranks(values: Value, columns: Value) -> None:
        visit(ranks := Rank(key_of(values), columns), ranks.reaches(cut))

    row.sweep(cut, visit_ranks)


def _raised(row: RankedRow, cut: Rank, k: Value, slack: Value) -> Rank:
    """A cut that keeps from k to k + slack of what `cut` keeps, if that has so many."""

    def counting(counts: Table, visit: Visitor) -> None:
        with row.peers.adding_up(replace(counts, dtype=INT64), BIN_WORDS), row.team.clearing(counts, _BINS):
            _each_vector(row, cut, visit)

    found, is_found = _radix_select(row.team, counting, row.top, cut, row.length - 1, k, slack)
    return choose(is_found, found, cut)


def exact_cut(row: RankedRow, floor: Rank, k: Value) -> Rank:
    """It keeps the k highest of what `floor` keeps, or all of that if it is less. k has no limit."""
    return _raised(row, _cut_from_maxima(row, floor, k), k, int32(0))


class Highest:
    """Lists the k highest of what `floor` keeps, with a few more, in any order. The formula's list must have room."""

    def __init__(self, row: RankedRow, floor: Rank, k: Value) -> None:
        self.row, self.team, self.k, self._size = row, row.team, k, row.formula.list_size
        self._keys = self.team.table("keys", row.top.dtype, self._size)
        self._columns = self.team.table("columns", INT32, self._size)
        wanted = maximum(k, 1)
        cut = RankVariable(_cut_from_maxima(row, floor, wanted))
        most = minimum(wanted + (wanted >> 1) + 2 * _SLACK, self._size)
        # Where the maxima give no cut, or a loose one, listing would only find that there are too many.
        count = Variable(where((wanted <= row.chunk_count) & (wanted <= SMALL_K), 0, row.length))
        is_listed = Variable(constant(False, BOOL))
        with while_loop(lambda: ~is_listed.value):
            with when(count.value > most):
                cut.set(_raised(row, cut.value, wanted, int32(_SLACK)))
            count.set(self._fill(cut.value))
            is_listed.set(count.value <= most)
        self._listed = count.value
        self.count = minimum(k, self._listed)

    def _fill(self, cut: Rank) -> Value:
        """Returns how many elements reach the cut, whether or not they fit."""
        counter = self.team.table("listed", INT32, 1)
        self.row.peers.dismiss_helpers()

        def append(key: Value, column: Value) -> None:
            index = counter.increment(int32(0))
            with when(index < self._size):
                self._store(index, Rank(key, column))

        with self.team.clearing(counter, 1):
            _each_vector(self.row, cut, lambda ranks, reach: self.team.each_lane(reach, ranks, append))
        return counter.load(int32(0))

    def _load(self, index: Value, lanes: int = 1) -> Rank:
        return Rank(self._keys.load(index, lanes), self._columns.load(index, lanes))

    def _store(self, index: Value, rank: Rank) -> None:
        self._keys.store(index, rank.key)
        self._columns.store(index, rank.column)

    def _put_in_order(self, first: Value, second: Value) -> None:
        a, b = self._load(first), self._load(second)
        self._store(first, choose(is_in_order := a.precedes(b), a, b))
        self._store(second, choose(is_in_order, b, a))

    def _sort(self) -> None:
        """A bitonic sort whose comparisons all point one way, so that any length will do."""
        run, count = Variable(int32(1)), self._listed
        with while_loop(lambda: run.value < count):
            distance, flipped = Variable(run.value), Variable(2 * run.value - 1)
            with while_loop(lambda: distance.value > 0):
                with self.team.each((count + distance.value) >> 1) as pair:
                    first = pair + (pair & -distance.value)
                    with when((second := first ^ flipped.value) < count):
                        self._put_in_order(first, second)
                self.team.barrier()
                distance.set(distance.value >> 1)
                flipped.set(distance.value)
            run.set(2 * run.value)

    def each(self, visit: Callable[[Value, Rank], None]) -> None:
        """Calls `visit` with the place of each of the k, from 0 for the highest, and its rank."""
        team = self.team
        if self._size > SHORT_LIST:
            self._sort()
            with team.each(self.count) as place:
                visit(place, self._load(place))
            return
        with team.each(self._listed) as index:
            own, ahead = self._load(index), Variable(constant(0, INT32, team.lanes))
            with for_range(int32(0), self._listed, team.lanes) as first:
                precede = self._load(first, team.lanes).precedes(own) & (team.columns(first) < self._listed)
                ahead.set(ahead.value + precede.astype(INT32))
            with when((place := ahead.value.reduce(operator.add)) < self.k):
                visit(place, own)
