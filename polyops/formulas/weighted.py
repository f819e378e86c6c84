"""logsumexp with weights of any sign, and its gradient."""

import math
from dataclasses import dataclass
from typing import Self

from polyops.formulas.base import Sums
from polyops.formulas.exponential import Logarithmic
from polyops.lanes import LN2, Value, Values, constant, log1p, where
from polyops.problem import Problem

_LIFT = 60  # binary places by which a tiny sum is raised, so that its inverse is finite


def _log_of_sum(main: Value, rest: Value) -> Value:
    """log(main + rest), of a sum that is not negative. Beside a `main` of 1, `rest` keeps its digits."""
    total = main + rest
    excess = where(abs(main - 1) < 0.5, (main - 1) + rest, total - 1)
    # Subtracting 1 from a small sum would lose it, so that takes -log(1 / total).
    small, tiny = total < 0.5, total < 2.0**-_LIFT
    lifted = where(tiny, total * 2.0**_LIFT, total)
    log = log1p(where(small, 1 / (lifted + 0.0) - 1, excess))  # adding 0 turns -0 into 0
    return where(small, -where(tiny, log + _LIFT * LN2, log), log)


@dataclass(frozen=True)
class Weighted(Logarithmic):
    """Sums b * exp(x - maximum), the maxima's terms apart from the rest. A zero in `b` masks its element."""

    weighted: bool = True
    signed: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.compute, problem.has("where"), False, problem.has("b"), problem.has("sign"))

    def kept(self, at: Values, value: Value, otherwise: float) -> Value:
        value = super().kept(at, value, otherwise)
        return where(at.b != 0, value, otherwise) if self.weighted else value

    def terms(self, at: Values, peak: Value) -> Sums:
        key = self.key(at)
        b = super().kept(at, at.b if self.weighted else constant(1, self.dtype), 0)
        # Infinite terms stay infinite, so that two of opposite sign give NaN whatever their weights.
        at_peak = where(key == math.inf, b * math.inf, b)
        return where(key == peak, 0, b * at.weight), where(key == peak, at_peak, 0)


@dataclass(frozen=True)
class WeightedLogSumExp(Weighted):
    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        # Under a peak of -inf every term is b * 0.
        rest, peaks = (where(peak == -math.inf, value * 0, value) for value in sums)
        total = rest + peaks
        negative = total < 0
        result = peak + _log_of_sum(where(negative, -peaks, peaks), where(negative, -rest, rest))
        if not self.signed:
            return {"result": where(negative, math.nan, result)}
        return {"result": result, "sign": where(negative, -1, where(total > 0, 1, total + 0.0))}


@dataclass(frozen=True)
class WeightedLogSumExpGrad(Weighted):
    """dy * b * exp(x) / sum(b * exp(x))"""

    reuses_weight = True

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        inverse = where(peak == math.inf, math.nan, row.dy / (sums[0] + sums[1]))
        return {"inverse": where((peak == -math.inf) & (sums[0] == 0), 0, inverse)}

    def output(self, at: Values) -> Value:
        return self.kept(at, at.b * at.weight * at.inverse, 0)


FORMULAS: dict[str, type[Weighted]] = {"logsumexp": WeightedLogSumExp, "logsumexp_grad": WeightedLogSumExpGrad}
