"""Cross-entropy against labels and against probabilities. Each gives the loss of each row, its gradient, or both."""

from dataclasses import dataclass
from typing import Any

from polyops.codegen.formula import Named, Scope, Vectors
from polyops.codegen.simd import Value, constant, fma, log1p, where
from polyops.core.problem import Problem
from polyops.ops._labels import LabelledRows
from polyops.ops._logits import Logits
from polyops.ops._loss_steps import upstream, upstream_constants


@dataclass(frozen=True)
class _CrossEntropy(Logits):
    """A target t that is spread over the classes adds two sums: of t * (maximum - x), and of t."""

    weighted: bool = False
    smoothed: bool = False
    has_z_loss: bool = False

    reuses_exps = True

    @property
    def is_spread(self) -> bool:
        return self.smoothed

    @property
    def sum_count(self) -> int:
        return 4 if self.is_spread else 2

    def constants(self, problem: Problem) -> dict[str, Any]:
        smoothing = problem.options["label_smoothing"]
        named = {**super().constants(problem), "smoothing": smoothing, "confidence": 1 - smoothing}
        return named | upstream_constants(problem) | ({"z_loss": problem.options["z_loss"]} if self.has_z_loss else {})

    def class_weight(self, at: Scope) -> Value:
        return at.class_weight if self.weighted else constant(1, self.dtype)

    def spread_terms(self, at: Scope, gap: Value) -> Vectors:
        raise NotImplementedError

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        terms = super().terms(at, maxima)
        if not self.is_spread:
            return terms
        return *terms, *self.spread_terms(at, self.base(at, maxima[0]) - self.value(at, at.x))

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        sums = super().rescale(row, sums, old, new)
        if not self.is_spread:
            return sums
        rest, ties, gaps, weights = sums
        return rest, ties, fma(weights, self.base(row, new[0]) - self.base(row, old[0]), gaps), weights

    def as_logit(self, row: Scope, value: Value) -> Value:
        """There is no temperature, so only a cap scales the values."""
        return value * self.scale(row) if self.capped else value

    def spread_loss(self, row: Scope, sums: Vectors, log_total: Value) -> Value:
        gaps, weights = sums[2:]
        return fma(weights, log_total, self.as_logit(row, gaps))

    def z_loss_and_slope(self, row: Scope, top: Value, log_total: Value) -> tuple[Value, Value]:
        """The slope is by the logsumexp, whose own gradient is the softmax."""
        logsumexp = self.as_logit(row, top) + log_total
        return row.z_loss * logsumexp * logsumexp, 2 * row.z_loss * logsumexp


@dataclass(frozen=True)
class CrossEntropy(_CrossEntropy, LabelledRows):
    @property
    def prefers_kept_exps(self) -> bool:
        return self.capped and not self.smoothed

    def spread_terms(self, at: Scope, gap: Value) -> Vectors:
        return gap * self.class_weight(at), self.class_weight(at)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        top = self.value(row, maxima[0])
        excess = self.excess(top, sums)
        log_total, inverse = log1p(excess), (excess + 1).reciprocal()
        on_label = self.label_weight(row, self.weighted) * row.confidence
        loss = on_label * (self.as_logit(row, top - self.value(row, row.gathered)) + log_total)
        on_each = row.smoothing * row.classes.astype(self.dtype).reciprocal()
        # What multiplies the softmax in the gradient, besides the label's own weight.
        others = constant(-0.0, self.dtype)
        if self.smoothed:
            loss, others = fma(on_each, self.spread_loss(row, sums, log_total), loss), on_each * sums[3]
        if self.has_z_loss:
            z_loss, slope = self.z_loss_and_slope(row, top, log_total)
            loss, others = loss + z_loss, others + slope
        dy = self.for_label(row, upstream(row, self.dtype))
        return {
            "loss": self.for_label(row, loss),
            "factor": dy * (on_label + others) * inverse,
            "on_label": -(dy * on_label),
            "on_each": -(dy * on_each),
            "at_top": dy * fma(-on_label, excess, others) * inverse,
            "label_slope": self.slope(row, row.gathered),
        }

    def outputs(self, at: Scope) -> Vectors:
        if not self.smoothed:
            return (self.with_label(at, fma(at.exps[0], at.factor, 0)),)
        target = self.through_cap(at, self.class_weight(at) * at.on_each)
        return (self.with_label(at, fma(at.exps[0], at.factor, target), target),)


@dataclass(frozen=True)
class SoftCrossEntropy(_CrossEntropy):
    is_spread = True

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {**super().constants(problem), "uniform": problem.options["label_smoothing"] / problem.length}

    def target(self, at: Scope) -> Value:
        target = fma(at.probabilities, at.confidence, at.uniform) if self.smoothed else at.probabilities
        return target * at.class_weight if self.weighted else target

    def spread_terms(self, at: Scope, gap: Value) -> Vectors:
        target = self.target(at)
        # A class that is impossible and not wanted adds 0, where the plain product is NaN.
        return where(target == 0, 0, gap * target), target

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        top = self.value(row, maxima[0])
        excess = self.excess(top, sums)
        log_total = log1p(excess)
        loss, on_softmax = self.spread_loss(row, sums, log_total), sums[3]
        if self.has_z_loss:
            z_loss, slope = self.z_loss_and_slope(row, top, log_total)
            loss, on_softmax = loss + z_loss, on_softmax + slope
        dy = upstream(row, self.dtype)
        return {"loss": loss, "factor": dy * on_softmax * (excess + 1).reciprocal(), "on_target": -dy}

    def outputs(self, at: Scope) -> Vectors:
        return (fma(at.exps[0], at.factor, self.through_cap(at, self.target(at) * at.on_target)),)
