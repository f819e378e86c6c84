"""Cross-entropy and token log-probabilities, each with its gradient."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from polyops.dtypes import INT64, UINT64
from polyops.formulas.base import Formula, Index, Sums, column_index
from polyops.formulas.exponential import Logarithmic, finite_base
from polyops.lanes import LOG2E, Ramp, Value, Values, branch, constant, fma, log1p, maximum, where
from polyops.problem import Problem


@dataclass(frozen=True)
class Labelled(Formula):
    """A formula that reads labels, which may be ignored or out of range."""

    def constants(self, problem: Problem) -> dict[str, Any]:
        classes = problem.options.get("classes", problem.length)
        return {**super().constants(problem), "ignore_index": problem.options["ignore_index"], "classes": classes}

    def is_ignored(self, at: Values) -> Value:
        ignored = at.labels.astype(INT64) == at.ignore_index
        # A uint64 label never equals a negative index, although its bits may.
        return ignored & (at.ignore_index >= 0) if at.labels.dtype == UINT64 else ignored

    def in_range(self, at: Values) -> Value:
        return at.labels.astype(INT64).view(UINT64) < at.classes.astype(UINT64)

    def label_weight(self, at: Values) -> Value:
        if "weight_of" not in at:
            return constant(1, self.dtype)
        return at.weight_of(where(self.in_range(at), at.labels.astype(INT64), 0))


@dataclass(frozen=True)
class LabelWeightSum(Labelled):
    """The divisor of a mean loss. Here the labels are the elements."""

    @property
    def sum_count(self) -> int:
        return 2

    def terms(self, at: Values, peak: Value) -> Sums:
        return tuple(where(self.is_ignored(at), 0, term) for term in (self.label_weight(at), constant(1, self.dtype)))

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        # 0 stands for no labels at all. Labels that all weigh nothing have no mean, as in PyTorch.
        weight, labels = sums
        return {"result": where((weight == 0) & (labels > 0), math.nan, weight)}


@dataclass(frozen=True)
class LossTotal(Formula):
    """The sum of the rows' losses, over that divisor if there is one. A mean over only ignored labels is 0."""

    @property
    def sum_count(self) -> int:
        return 1

    def terms(self, at: Values, peak: Value) -> Sums:
        return (at.x,)

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return {"result": _mean(sums[0], row.divisor) if "divisor" in row else sums[0]}


@dataclass(frozen=True)
class LossMean(LabelWeightSum):
    """`LossTotal` over a divisor that it finds itself, from labels beside the rows' losses."""

    @property
    def sum_count(self) -> int:
        return 3

    def terms(self, at: Values, peak: Value) -> Sums:
        return *super().terms(at, peak), at.x

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return {"result": _mean(sums[2], super().finish(row, peak, sums[:2])["result"])}


def _mean(total: Value, divisor: Value) -> Value:
    return where((divisor == 0) & (total == 0), 0, total / divisor)


@dataclass(frozen=True)
class LabelledRows(Labelled, Logarithmic):
    picks = True
    reuses_weight = True

    def indices(self, problem: Problem) -> dict[str, Index]:
        return {"column": column_index(problem)}

    def begin(self, row: Values) -> dict[str, Value]:
        return {"pick": row.labels.astype(INT64)}

    def for_label(self, row: Values, value: Value) -> Value:
        """`value`, but 0 in an ignored row and NaN where the label is out of range."""
        return where(self.is_ignored(row), 0, where(self.in_range(row), value, math.nan))

    def with_label(self, at: Values, gradient: Value) -> Value:
        """`gradient`, plus `at.on_label` at the label; or 0 in an ignored row, which may hold NaN."""

        def checked() -> Value:
            return where(self.is_ignored(at), 0, where(at.column == at.pick, gradient + at.on_label, gradient))

        if not isinstance(at.column, Ramp) or at.column.lanes == 1 or at.pick.lanes > 1:
            return checked()
        return branch(~(at.column.holds(at.pick) | self.is_ignored(at)), lambda: gradient, checked)


@dataclass(frozen=True)
class CrossEntropy(LabelledRows):
    """The loss of each row, its gradient, or both. Smoothing adds the sums of w * (peak - x) and of w."""

    smoothed: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.compute, smoothed=problem.options["label_smoothing"] > 0)

    def constants(self, problem: Problem) -> dict[str, Any]:
        smoothing = problem.options["label_smoothing"]
        return {**super().constants(problem), "smoothing": smoothing, "confidence": 1 - smoothing}

    @property
    def sum_count(self) -> int:
        return 4 if self.smoothed else 2

    def class_weight(self, at: Values) -> Value:
        return at.get("class_weight", constant(1, self.dtype))

    def terms(self, at: Values, peak: Value) -> Sums:
        terms = super().terms(at, peak)
        if not self.smoothed:
            return terms
        return *terms, (finite_base(peak) - at.x) * self.class_weight(at), self.class_weight(at)

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        sums = super().rebase(row, sums, old, new)
        if not self.smoothed:
            return sums
        rest, peaks, gaps, weights = sums
        return rest, peaks, fma(weights, finite_base(new) - finite_base(old), gaps), weights

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        excess = self.excess(peak, sums)
        log_total = log1p(excess)
        on_label = target_total = self.label_weight(row) * row.confidence
        loss = on_label * ((peak - row.picked) + log_total)
        on_each = row.smoothing * row.classes.astype(self.dtype).reciprocal()
        if self.smoothed:
            gaps, weights = sums[2:]
            loss = fma(on_each, fma(weights, log_total, gaps), loss)
            target_total = fma(on_each, weights, on_label)
        dy = row.get("dy", constant(1, self.dtype))
        if "divisor" in row:
            dy = where(row.divisor == 0, 0, dy * (1 / row.divisor))
        dy = self.for_label(row, dy)
        return {
            "loss": self.for_label(row, loss),
            "factor": dy * target_total * (excess + 1).reciprocal(),
            "on_label": -(dy * on_label),
            "on_each": -(dy * on_each),
        }

    def output(self, at: Values) -> Value:
        target = self.class_weight(at) * at.on_each if self.smoothed else 0
        return self.with_label(at, fma(at.weight, at.factor, target))


@dataclass(frozen=True)
class TokenLogprobs(LabelledRows):
    """Log-probability of a token, its row's entropy, or their gradient.

    Entropy adds the sum of weight * d, where d = scale * (x - peak) in units of log 2.
    """

    entropy: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.compute, entropy=problem.has("entropy") or problem.has("dentropy"))

    @property
    def sum_count(self) -> int:
        return 2 + self.entropy

    def depth(self, row: Values, key: Value, peak: Value) -> Value:
        """log2 of the weight, kept finite so that a probability of 0 adds 0 to the entropy."""
        return maximum((key - finite_base(peak)) * row.scale_log2, 2 * np.finfo(self.dtype).minexp)

    def terms(self, at: Values, peak: Value) -> Sums:
        terms = super().terms(at, peak)
        return (*terms, at.weight * self.depth(at, at.x, peak)) if self.entropy else terms

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        rebased = super().rebase(row, sums, old, new)
        if not self.entropy:
            return rebased
        rest, peaks, depths = sums
        return *rebased[:2], fma(rest + peaks, self.depth(row, old, new), depths) * self.weight(row, old, new)

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        excess = self.excess(peak, sums)
        log_total, inverse = log1p(excess), (excess + 1).reciprocal()
        results = {"logprob": self.for_label(row, fma(row.picked - peak, row.scale, -log_total))}
        if "dlogprob" in row:
            results["on_label"] = self.for_label(row, row.dlogprob * row.scale)
            results["factor"] = -(results["on_label"] * inverse)
        if self.entropy:
            mean_depth = sums[2] * inverse
            results["entropy"] = self.for_label(row, fma(mean_depth, -1 / LOG2E, log_total))
            if "dentropy" in row:
                results["slope"] = row.dentropy * row.scale * inverse * (-1 / LOG2E)
                results["factor"] = fma(-results["slope"], mean_depth, results["factor"])
        return results

    def output(self, at: Values) -> Value:
        factor = fma(self.depth(at, at.x, at.peak), at.slope, at.factor) if self.entropy else at.factor
        return self.with_label(at, at.weight * factor)
