"""softmax, log_softmax, logsumexp and their gradients."""

import math
from dataclasses import dataclass

from polyops.formulas.base import Sums
from polyops.formulas.exponential import Exponential, Logarithmic, Masked
from polyops.lanes import LOG2E, Value, Values, constant, exp2, fma, log1p, where


@dataclass(frozen=True)
class Softmax(Exponential):
    reuses_weight = True

    @property
    def sum_count(self) -> int:
        return 1 + self.masked

    def terms(self, at: Values, peak: Value) -> Sums:
        return at.weight, *self.kept_terms(at)

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        return sums[0] * self.weight(row, old, new), *sums[1:]

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        inverse = sums[0].reciprocal() if self.peaked else 1 / sums[0]  # with no peak, the sum may be of any size
        return {"inverse": self.unless_empty(row, sums, inverse)}

    def output(self, at: Values) -> Value:
        return self.kept(at, at.weight * at.inverse, 0)


@dataclass(frozen=True)
class FastSoftmax(Softmax):
    """Subtracts no maximum, and so can overflow."""

    peaked = False

    def weight(self, row: Values, key: Value, peak: Value) -> Value:
        return exp2(key, row.scale_log2, may_overflow=True)


@dataclass(frozen=True)
class LogSoftmax(Logarithmic):
    beyond_limit = -math.inf

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return {"shift": -self.log_total(peak, sums)}

    def output(self, at: Values) -> Value:
        return self.kept(at, fma(at.x - at.peak, at.scale, at.shift), -math.inf)


@dataclass(frozen=True)
class LogSumExp(Logarithmic):
    def terms(self, at: Values, peak: Value) -> Sums:
        is_peak = self.key(at) == peak  # +inf weighs NaN, and here must not spread it
        return where(is_peak, 0, at.weight), where(is_peak, constant(1, self.dtype), 0)

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        rest, peaks = sums
        return {"result": peak + log1p(rest + (peaks - 1))}


@dataclass(frozen=True)
class LogSumExpGrad(Softmax):
    """dy * softmax(x), and 0 where the sum of exponentials is 0."""

    @property
    def sum_count(self) -> int:
        return 1

    def kept_terms(self, at: Values) -> Sums:
        return ()

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return {"inverse": where(sums[0] == 0, 0, row.dy * sums[0].reciprocal())}


@dataclass(frozen=True)
class SoftmaxGrad(Masked):
    """scale * y * (dy - sum(dy * y))"""

    @property
    def sum_count(self) -> int:
        return 1

    def terms(self, at: Values, peak: Value) -> Sums:
        return (self.kept(at, at.y * at.dy, 0),)

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return {"total": sums[0] * -row.scale}

    def output(self, at: Values) -> Value:
        return self.kept(at, at.y * fma(at.dy, at.scale, at.total), 0)


@dataclass(frozen=True)
class LogSoftmaxGrad(SoftmaxGrad):
    """scale * (dy - exp(y) * sum(dy))"""

    def terms(self, at: Values, peak: Value) -> Sums:
        return (self.kept(at, at.dy, 0),)

    def output(self, at: Values) -> Value:
        probability = exp2(at.y, LOG2E, may_overflow=True)
        return self.kept(at, fma(probability, at.total, at.dy * at.scale), 0)
