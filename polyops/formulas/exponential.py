"""The statistics that the softmax family and the losses share: a row's maximum, and sums of exponentials."""

import math
from dataclasses import dataclass
from typing import Any, Self

from polyops.formulas.base import Formula, Index, Sums, column_index
from polyops.lanes import LOG2E, Value, Values, constant, exp2, fma, log1p, where
from polyops.problem import Problem


def finite_base(peak: Value) -> Value:
    """What to subtract from the keys. A piece of only -inf then weighs 0, and not NaN."""
    return where(peak == -math.inf, 0, peak)


@dataclass(frozen=True)
class Masked(Formula):
    """A formula that takes `scale`, `where` and `causal`."""

    masked: bool = False
    causal: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.compute, problem.has("where"), problem.options.get("causal", False))

    def constants(self, problem: Problem) -> dict[str, Any]:
        scale = problem.options.get("scale", 1.0) / problem.options.get("temperature", 1.0)
        return {"scale": scale, "scale_log2": scale * LOG2E}

    def indices(self, problem: Problem) -> dict[str, Index]:
        if not self.causal:
            return {}
        rank = len(problem.shape)
        rows, columns = (1, 1, *problem.shape)[-2:]
        visible = Index(tuple(int(axis == rank - 2) for axis in range(rank)), columns - rows + 1)
        return {"column": column_index(problem), "visible": visible}

    def begin(self, row: Values) -> dict[str, Value]:
        return {"limit": row.visible} if self.causal else {}

    def kept(self, at: Values, value: Value, otherwise: float) -> Value:
        if self.masked:
            value = where(at.where, value, otherwise)
        return where(at.column < at.limit, value, otherwise) if self.causal else value


@dataclass(frozen=True)
class Exponential(Masked):
    """Weighs each element by exp(scale * (x - maximum))."""

    peaked = True
    weighs = True

    def key(self, at: Values) -> Value:
        return self.kept(at, at.x, -math.inf)

    def weight(self, row: Values, key: Value, peak: Value) -> Value:
        return exp2(key - finite_base(peak), row.scale_log2)

    def kept_terms(self, at: Values) -> Sums:
        """Under a mask, a count that tells a row with nothing kept (zeros) from one of only -inf (NaN)."""
        return (self.kept(at, constant(1, self.dtype), 0),) if self.masked else ()

    def unless_empty(self, row: Values, sums: Sums, value: Value) -> Value:
        """`value`, or 0 for a row with nothing kept. The count from `kept_terms` is the last sum."""
        if self.masked:
            return where(sums[-1] == 0, 0, value)
        return where(row.limit <= 0, 0, value) if self.causal else value


@dataclass(frozen=True)
class Logarithmic(Exponential):
    """Counts the maxima apart from the other weights, so that log1p keeps a tiny remainder's digits."""

    @property
    def sum_count(self) -> int:
        return 2

    def terms(self, at: Values, peak: Value) -> Sums:
        peaks = where(self.key(at) == finite_base(peak), constant(1, self.dtype), 0)
        return at.weight - peaks, peaks  # a maximum weighs exactly 1

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        rest, peaks, *others = sums
        same = old == new
        lowered = (rest + peaks) * self.weight(row, old, new)
        return where(same, rest, lowered), where(same, peaks, 0), *others

    def excess(self, peak: Value, sums: Sums) -> Value:
        """The sum of the weights, less 1. NaN where probabilities are undefined."""
        return fma(peak, 0, sums[0] + (sums[1] - 1))  # an infinite peak times 0 is NaN

    def log_total(self, peak: Value, sums: Sums) -> Value:
        return log1p(self.excess(peak, sums))
