"""Dropout, alone and after softmax. No mask is stored: a gradient draws the pattern again."""

from dataclasses import dataclass
from typing import Any

from polyops import shapes
from polyops.formulas import philox
from polyops.formulas.base import Formula, Index, Sums
from polyops.formulas.softmax import Softmax
from polyops.lanes import Value, Values, fma, where
from polyops.problem import Problem


@dataclass(frozen=True)
class Dropping(Formula):
    wants_runs = True

    def constants(self, problem: Problem) -> dict[str, Any]:
        ratio = problem.options["ratio"]
        return {**super().constants(problem), "threshold": int(ratio * 2**32), "boost": 1 / (1 - ratio)}

    def indices(self, problem: Problem) -> dict[str, Index]:
        position = Index(shapes.contiguous_strides(problem.shape, 1), scalar="offset")
        return {**super().indices(problem), "position": position}

    def drawn(self, at: Values) -> Value:
        return philox.keeps(at.position, at.seed, at.threshold)

    def dropped(self, at: Values, value: Value) -> Value:
        return where(at.drawn if "drawn" in at else self.drawn(at), value, 0)


@dataclass(frozen=True)
class Dropout(Dropping):
    """The forward op, and also its gradient."""

    def output(self, at: Values) -> Value:
        return self.dropped(at, at.x * at.boost)


@dataclass(frozen=True)
class Copy(Formula):
    def output(self, at: Values) -> Value:
        return at.x


@dataclass(frozen=True)
class SoftmaxDropout(Dropping, Softmax):
    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return {"inverse": super().finish(row, peak, sums)["inverse"] * row.boost}

    def output(self, at: Values) -> Value:
        return self.dropped(at, super().output(at))


@dataclass(frozen=True)
class SoftmaxDropoutGrad(Dropping, Softmax):
    """scale * p * (g - sum(g * p)), for p = softmax(x) and g = dropout(dy)"""

    @property
    def sum_count(self) -> int:
        return 2 + self.masked

    def upstream(self, at: Values) -> Value:
        return self.kept(at, self.dropped(at, at.dy), 0)

    def terms(self, at: Values, peak: Value) -> Sums:
        return at.weight, at.weight * self.upstream(at), *self.kept_terms(at)

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        factor = self.weight(row, old, new)
        return sums[0] * factor, sums[1] * factor, *sums[2:]

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        inverse = super().finish(row, peak, sums)["inverse"]
        factor = inverse * row.boost * row.scale
        return {"factor": factor, "shift": -(sums[1] * inverse * factor)}

    def output(self, at: Values) -> Value:
        return self.kept(at, at.weight * fma(self.upstream(at), at.factor, at.shift), 0)
