"""Draws a column in proportion to its weight, with the same result on any device and in any order of work.

From a few listed elements, it inverts the running sum of their weights. Otherwise it runs trials. A trial picks a
chunk in proportion to its maximum's weight, and one of its columns at random. It accepts that column with the ratio of
the two weights. So a draw weighs about as many elements as one chunk has. Trials are numbered, and the first that
accepts counts, however many of them a team runs at once.
"""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from polyops.codegen.formula import Vectors
from polyops.codegen.philox import philox
from polyops.codegen.selection.formula import CHUNK_COUNT_BITS, SMALL_K
from polyops.codegen.selection.highest import Highest
from polyops.codegen.selection.ranked_row import RankedRow
from polyops.codegen.selection.ranking import Rank, RankVariable, float_of, higher, key_of
from polyops.codegen.selection.team import Table, int32
from polyops.codegen.simd import Value, constant, maximum, minimum, when, where
from polyops.codegen.simd.control import Variable, for_range, while_loop
from polyops.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64

# 2 + 2**f on [-1/2, 1/2]. Between 2 and 4, a float32's mantissa is then 2**f in units of 2**-22.
_POLYNOMIAL = (3.0, 0.6931472, 0.24022348, 0.05550357, 0.009666374, 0.0013390867)
_MANTISSA = 2**23 - 1
_ONE_BITS = 22 + 32  # of that mantissa at f = 0, in the high word of an int64
_TOTAL_BITS = 62  # that a row's weights may add up to
_ROUNDER = 2.0**23  # adding it leaves the nearest integer in the lowest bits
_TRIAL_BITS = 28  # of Philox's counter, below the row number
_CANDIDATES = 3  # that one sweep tests against top-p
MASS_WORDS = 1 + _CANDIDATES
_NO_DRAW = int(np.iinfo(INT64).max)


@dataclass(frozen=True)
class Weights:
    """Integers in proportion to 2**(scale * (logit - top)), so that sums of them are exact."""

    top: Value
    scale: Value
    shift: Value  # a float32: the longer the row, the fewer bits a weight may have

    @classmethod
    def of_row(cls, row: RankedRow, scale: Value) -> "Weights":
        shift = row.chunk_bits + (CHUNK_COUNT_BITS + _ONE_BITS - _TOTAL_BITS)
        return cls(float_of(row.top), scale, shift.astype(FLOAT32))

    def __call__(self, logits: Value) -> Value:
        """Every operation here rounds alike on all processors: nothing is fused, and no instruction approximates."""
        exponent = maximum(((logits - self.top) * self.scale).astype(FLOAT32), self.shift - 63)
        rounded = (self.shift + _ROUNDER) - exponent
        fraction = exponent + (rounded - (self.shift + _ROUNDER))
        power = functools.reduce(
            lambda higher, term: higher * fraction + term, _POLYNOMIAL[-2::-1], constant(_POLYNOMIAL[-1], FLOAT32)
        )
        mantissa = (power.view(UINT32) & _MANTISSA).astype(UINT64)
        return ((mantissa << 32) >> (rounded.view(UINT32) & 63)).view(INT64)


def _in_nucleus(before: Value, whole: Value, top_p: Value) -> Value:
    """Rounding the share to float32, as top_p is, makes 3 of 10 equal weights 0.3 and no less."""
    return ((before.astype(FLOAT64) / whole).astype(FLOAT32) < top_p) | (top_p == 1)


def _part_of(total: Value, high: Value, low: Value) -> Value:
    """A uniform integer below `total`, from two random words."""
    uniform = ((high << 21) | (low >> 11)).astype(FLOAT64) * 2.0**-53
    return minimum((uniform * total).astype(INT64), total - 1)


class Draws:
    """A row's independent draws, from the elements that weigh at least `min_p` times the highest."""

    def __init__(self, row: RankedRow, weights: Weights, min_p: Value, stream: tuple[Value, Value, Value]) -> None:
        """`stream` is the seed, the offset and the row number."""
        self.row, self.team, self.weights = row, row.team, weights
        self._seed, self._offset, self._number = (one.astype(INT64).view(UINT64) for one in stream)
        self._lightest = (min_p.astype(FLOAT64) * weights(weights.top)).astype(INT64)
        self._next_trial = Variable(int32(0))

    def _random_words(self, trial: Value) -> list[Value]:
        position = (self._number << _TRIAL_BITS) + trial.astype(UINT64)
        words = philox((self._offset, self._offset >> 32, position, position >> 32), (self._seed, self._seed >> 32))
        return [word.astype(UINT32).astype(INT64) for word in words]

    def from_list(self, highest: Highest, top_p: Value) -> Value:
        """A draw from what top-p keeps of those elements."""
        team, kept = self.team, Variable(constant(0))
        sums, columns = team.table("listed_sums", INT64, SMALL_K), team.table("in_order", INT32, SMALL_K)

        def put_in_place(place: Value, rank: Rank) -> None:
            sums.store(place, self.weights(float_of(rank.key)))
            columns.store(place, rank.column)

        highest.each(put_in_place)
        whole = team.accumulate(sums, highest.count, sums.load)
        with team.each(highest.count) as place:
            before, through = sums.interval(place)
            is_kept = _in_nucleus(before, whole, top_p) & (through - before >= self._lightest)
            kept.set(where(is_kept, through, kept.value))
        (total,) = team.over_team((kept.value,), maximum)
        return columns.load(sums.search(highest.count, _part_of(total, *self._random_words(int32(0))[:2])))

    def _weight(self, rank: Rank, cut: Rank) -> Value:
        weight = self.weights(rank.key)
        return where(rank.reaches(cut) & (weight >= self._lightest), weight, 0)

    def _trial(self, trial: Value, cut: Rank, sums: Table, total: Value) -> Value:
        """The trial's number and its column in one int64, if it accepts. `sums` are those of the chunks' weights."""
        row, (*for_chunk, for_column, for_ratio) = self.row, self._random_words(trial)
        chunk = sums.search(row.chunk_count, _part_of(total, *for_chunk))
        column = (chunk << row.chunk_bits) + ((for_column * row.chunk_columns) >> 32).astype(INT32)
        weight = self._weight(Rank(self.team.element(row.row, minimum(column, row.length - 1)), column), cut)
        before, through = sums.interval(chunk)
        bar = (for_ratio.astype(FLOAT64) + 0.5) * 2.0**-32 * (through - before)
        return where((column < row.length) & (bar < weight), (trial.astype(INT64) << 32) | column, _NO_DRAW)

    def by_trials(self, cut: Rank, count: int) -> list[Value]:
        """The next draws from the elements that reach the cut."""
        row, team, cut = self.row, self.team, cut.as_float()
        sums = team.table("sums", INT64, team.most_chunks)
        total = team.accumulate(sums, row.chunk_count, lambda chunk: self._weight(row.best_in(chunk).as_float(), cut))
        untried = Variable(self._next_trial.value)
        own, first = Variable(constant(_NO_DRAW)), Variable(constant(_NO_DRAW))
        drawn = [Variable(int32(0)) for _ in range(count)]
        with for_range(int32(0), count):
            with while_loop(lambda: first.value == _NO_DRAW):
                own.set(self._trial(untried.value + team.thread, cut, sums, total))
                untried.set(untried.value + team.threads)
                first.set(team.over_team((own.value,), minimum)[0])
            for variable, later in zip(drawn, [*drawn[1:], first], strict=True):
                variable.set(later.value)
            self._next_trial.set((first.value >> 32) + 1)
            if count > 1:  # another thread's trial may have accepted too
                own.set(where(own.value == first.value, _NO_DRAW, own.value))
                first.set(team.over_team((own.value,), minimum)[0])
        return [variable.value for variable in drawn]

    def _masses(self, cut: Rank, candidates: list[Rank], is_cut: bool) -> Vectors:
        """The weight of what reaches the cut, and then of what precedes each candidate."""
        team, float_cut = self.team, cut.as_float()
        lanes = team.lanes if team.threads == 1 else 1  # a GPU's thread has no vector registers
        masses, words = team.table("masses", INT64, MASS_WORDS), list(map(int32, range(MASS_WORDS)))

        def add(sums: list[Variable], values: Value, columns: Value) -> None:
            ranks, weights = Rank(values, columns), self.weights(values)
            terms = [where(ranks.reaches(float_cut), weights, 0) if is_cut else weights]
            terms += [where(ranks.precedes(candidate), weights, 0) for candidate in candidates]
            for total, term in zip(sums, terms, strict=True):
                total.set(total.value + (term if lanes > 1 else term.reduce(operator.add)))

        with self.row.peers.adding_up(masses, MASS_WORDS):
            sums = [Variable(constant(0, INT64, lanes)) for _ in words]
            self.row.sweep(cut, functools.partial(add, sums))
            totals = team.over_team(tuple(one.value.reduce(operator.add) for one in sums), operator.add)
            with when(team.thread == 0):
                for word, total in zip(words, totals, strict=True):
                    masses.store(word, total)
            team.barrier()
        return tuple(map(masses.load, words))

    def from_nucleus(self, cut: Rank, top_p: Value, is_cut: bool) -> Value:
        """A draw from what top-p keeps of the elements that reach the cut. `is_cut` says if that may drop any weight.

        It draws without top-p, and weighs what precedes the candidates. If none is in the nucleus, neither is anything
        after them, so it draws again from what precedes them all.
        """
        token, whole, narrowed = Variable(int32(-1)), Variable(constant(0)), RankVariable(cut)
        with while_loop(lambda: token.value < 0):
            columns = self.by_trials(narrowed.value, _CANDIDATES)
            token.set(columns[0])
            with when(top_p < 1):
                candidates = [Rank(self.team.element(self.row.row, column), column) for column in columns]
                total, *ahead = self._masses(narrowed.value, candidates, is_cut)
                whole.set(maximum(whole.value, total))  # later sweeps see only a part of it
                token.set(-1)
                for column, before in zip(columns[::-1], ahead[::-1], strict=True):
                    token.set(where(_in_nucleus(before, whole.value, top_p), column, token.value))
                best = functools.reduce(higher, candidates)
                narrowed.set(Rank(key_of(best.key), best.column - 1))
        return token.value
