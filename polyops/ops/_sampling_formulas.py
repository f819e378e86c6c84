"""The mathematics of `sample`: which class is drawn, and its log-probability."""

import math
from dataclasses import dataclass
from typing import Any

from polyops.codegen.formula import Index, Named, Scope, Vectors, column_index
from polyops.codegen.selection.draws import MASS_WORDS, Draws, Weights
from polyops.codegen.selection.formula import BIN_WORDS, SMALL_K, Selection
from polyops.codegen.selection.highest import Highest, exact_cut
from polyops.codegen.selection.ranked_row import RankedRow
from polyops.codegen.selection.ranking import Rank, RankVariable, float_of
from polyops.codegen.selection.team import int32
from polyops.codegen.simd import LOG2E, Value, branch, exp2, fma, log1p, when, where
from polyops.codegen.simd.control import Variable
from polyops.core import shapes
from polyops.core.dtypes import FLOAT32, INT32
from polyops.core.problem import Problem
from polyops.dispatch import checks
from polyops.ops._exponential import Logarithmic, finite_base


def _are_valid(row: Scope) -> Value:
    """Whether a row's options are. Those on a GPU have not been checked."""
    smallest, largest = checks.factor_range(row.temperature.dtype)
    is_valid = (row.temperature == 0) | ((row.temperature >= smallest) & (row.temperature <= largest))
    for probability in (row.top_p, row.min_p):
        is_valid &= (probability >= 0) & (probability <= 1)
    return is_valid & (row.top_k >= 0)


@dataclass(frozen=True)
class Sampling(Selection):
    """An option with a value per row is an operand, which hides the constant or the scalar of its name.

    Code that no row can need is left out, which changes no token. Only a small top-k needs the list.
    """

    has_trials: bool = True  # some row may have no small top-k
    has_large_k: bool = False
    has_nucleus: bool = False  # some such row may have a top-p

    @property
    def shared_words(self) -> int:
        return BIN_WORDS if self.has_large_k else MASS_WORDS * self.has_nucleus

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {**super().constants(problem), **problem.options}

    def indices(self, problem: Problem) -> dict[str, Index]:
        strides = shapes.contiguous_strides(problem.shape[:-1], 1)
        has_own_seeds = any(operand.name == "seed" and operand.shape for operand in problem.inputs)
        return {"row_number": Index((*(0 if has_own_seeds else stride for stride in strides), 0))}

    def _drawn(self, row: RankedRow) -> Value:
        options, finite = row.scope, Rank(row.last.key + 1, row.last.column)
        weights, stream = Weights.of_row(row, LOG2E / options.temperature), (options.seed, options.offset)
        draws = Draws(row, weights, options.min_p.astype(FLOAT32), (*stream, options.row_number))
        k, top_p = options.top_k.astype(INT32), options.top_p.astype(FLOAT32)
        has_k = (options.top_k > 0) & (options.top_k < row.length)

        def from_list() -> Value:
            return draws.from_list(Highest(row, finite, k), top_p)

        def by_trials() -> Value:
            cut = RankVariable(finite)
            if self.has_large_k:
                with when(has_k):
                    cut.set(exact_cut(row, finite, k))
            if self.has_nucleus:
                return draws.from_nucleus(cut.value, top_p, is_cut=self.has_large_k)
            return draws.by_trials(cut.value, 1)[0]

        if self.list_size and self.has_trials:
            return branch(has_k & (k <= SMALL_K), from_list, by_trials)
        return by_trials() if self.has_trials else from_list()

    def select(self, row: RankedRow) -> None:
        team, options, top, token = row.team, row.scope, float_of(row.top), Variable(int32(-1))
        is_greedy = (options.temperature == 0) | (options.top_p.astype(FLOAT32) == 0) | (options.top_k == 1)
        is_greedy |= top == math.inf
        with when(_are_valid(options) & (top > -math.inf)):
            token.set(branch(~is_greedy, lambda: self._drawn(row), row.first_column))
        row.peers.dismiss_helpers()
        with when(team.thread == 0):
            ids = team.operand("ids")
            team.write(ids, row.row, None, team.emitter.encode(ids, token.value))


@dataclass(frozen=True)
class SampledLogprob(Logarithmic):
    """log_softmax(x / temperature) at `ids`, and with `dlogprob` its gradient. A certain choice has 0 for both."""

    gathers = reuses_exps = True

    def constants(self, problem: Problem) -> dict[str, Any]:
        return dict(problem.options)

    def indices(self, problem: Problem) -> dict[str, Index]:
        return {"column": column_index(problem)}

    def gathered_column(self, row: Scope) -> Value:
        return row.ids

    def scale(self, row: Scope) -> Value:
        return 1 / where(row.temperature == 0, 1, row.temperature)

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        return (exp2(keys[0] - finite_base(maxima[0]), self.scale(row) * LOG2E),)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        (top,), scale, excess = maxima, self.scale(row), self.excess(maxima[0], sums)
        is_certain = (row.ids >= 0) & ((row.temperature == 0) | (top == math.inf))

        def settled(value: Value) -> Value:
            return where(is_certain, 0, where(row.ids < 0, math.nan, value))

        if "dlogprob" not in row:
            return {"logprob": settled(fma(row.gathered - top, scale, -log1p(excess)))}
        slope = row.dlogprob * scale / (excess + 1)
        # This is 1 - p, times the total. It does not cancel where the token is almost certain.
        others = excess + (1 - self.exps(row, (row.gathered,), maxima)[0])
        return {"factor": settled(-slope), "at_token": settled(slope * others), "is_certain": is_certain}

    def outputs(self, at: Scope) -> Vectors:
        gradient = where(at.column == at.ids, at.at_token, where(at.is_certain, 0, at.exps[0] * at.factor))
        return (self.kept(at, gradient, 0),)
