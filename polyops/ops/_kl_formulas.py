"""The divergences between q = softmax(logits) and p = softmax(target logits), with their gradients by the logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polyops.codegen.formula import Formula, Named, Scope, Vectors
from polyops.codegen.simd import LOG2E, Value, branch, exp2, fma, log1p, maximum, where
from polyops.codegen.simd.special import log_away_from_one
from polyops.core.problem import Problem
from polyops.ops._logits import Logits, once
from polyops.ops._loss_steps import upstream, upstream_constants


@dataclass(frozen=True)
class _Pair(Formula):
    capped: bool = False
    target_capped: bool = False

    @property
    def branches(self) -> bool:
        return self.capped or self.target_capped

    @property
    def sides(self) -> tuple[Logits, Logits]:
        """Those of q and of p. Whatever comes in pairs has this order."""
        return Logits(self.dtype, capped=self.capped), Logits(self.dtype, capped=self.target_capped, prefix="target_")

    def constants(self, problem: Problem) -> dict[str, Any]:
        q, p = self.sides
        return q.constants(problem) | p.constants(problem) | upstream_constants(problem)

    def if_kept(self, row: Scope, value: Value) -> Value:
        """0 in a row that is masked, and so may hold NaN."""
        return where(row.row_mask, value, 0) if "row_mask" in row else value

    def dy(self, row: Scope) -> Value:
        return upstream(row, self.dtype) * self.sides[0].inverse_temperature(row)


@dataclass(frozen=True)
class _TwoSoftmaxes(_Pair):
    """Each side's maximum and its two sums."""

    max_count = exp_count = 2
    sum_count = 4

    def keys(self, at: Scope) -> Vectors:
        return tuple(side.logit(at) for side in self.sides)

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        """The gradient is by q's logits, so an element's have both gone through q's cap."""
        if "x" not in row:
            return tuple(side.exps(row, keys[i:], maxima[i:])[0] for i, side in enumerate(self.sides))
        return tuple(self.sides[0].through_cap(row, side.exp(row, maxima[i])) for i, side in enumerate(self.sides))

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        q, p = self.sides
        return *q.terms(at, maxima[:1]), *p.terms(at, maxima[1:])

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        q, p = self.sides
        return *q.rescale(row, sums[:2], old[:1], new[:1]), *p.rescale(row, sums[2:4], old[1:], new[1:])

    def excesses(self, row: Scope, maxima: Vectors, sums: Vectors) -> Vectors:
        return tuple(side.excess(side.value(row, maxima[i]), sums[2 * i :]) for i, side in enumerate(self.sides))


@dataclass(frozen=True)
class KullbackLeibler(_TwoSoftmaxes):
    """KL(p, q), or in reverse KL(q, p). The side that comes first there leads.

    The last sum is of the leading side's exponentials, each times the logarithm of its ratio to the other side's.
    """

    is_reverse: bool = False

    sum_count = 5
    reuses_exps = True

    @property
    def prefers_kept_exps(self) -> bool:
        return self.branches and not self.is_reverse

    @property
    def leader(self) -> int:
        return 0 if self.is_reverse else 1

    def log_ratio(self, row: Scope, values: Vectors, bases: Vectors) -> Value:
        """It is in the units of the leading side's values, so that without caps it takes no product."""
        lead, other = self.leader, 1 - self.leader
        own_gap, other_gap = values[lead] - bases[lead], values[other] - bases[other]
        if not (self.capped or self.target_capped):
            return own_gap - other_gap
        return fma(other_gap, -(self.sides[other].scale(row) / self.sides[lead].scale(row)), own_gap)

    def values(self, at: Scope) -> Vectors:
        return tuple(side.value(at, side.logit(at)) for side in self.sides)

    def bases(self, row: Scope, maxima: Vectors) -> Vectors:
        return tuple(side.base(row, row_max) for side, row_max in zip(self.sides, maxima, strict=True))

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        log_ratio = self.log_ratio(at, self.values(at), self.bases(at, maxima))
        leading = self.sides[self.leader].exp(at, maxima[self.leader])
        return *super().terms(at, maxima), _weighted(leading, log_ratio)

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        total = sums[2 * self.leader] + sums[2 * self.leader + 1]
        shifted = fma(total, self.log_ratio(row, self.bases(row, old), self.bases(row, new)), sums[4])
        return *super().rescale(row, sums, old, new), _weighted(self.exps(row, old, new)[self.leader], shifted)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        lead, excesses, dy = self.leader, self.excesses(row, maxima, sums), self.dy(row)
        inverses, scale = [(excess + 1).reciprocal() for excess in excesses], self.sides[lead].scale(row)
        mean_log_ratio = sums[4] * inverses[lead]
        loss = self.if_kept(row, fma(mean_log_ratio, scale, log1p(excesses[1 - lead]) - log1p(excesses[lead])))
        if not self.is_reverse:
            return {"loss": loss, "factor": dy * inverses[0], "target_factor": -(dy * inverses[1])}
        base, target_base = self.bases(row, maxima)
        factor = fma(excesses[1], 0, dy * inverses[0] * scale)  # NaN where the target has no softmax
        return {
            "loss": loss,
            "factor": factor,
            "mean_log_ratio": mean_log_ratio,
            "base": base,
            "target_base": target_base,
        }

    def outputs(self, at: Scope) -> Vectors:
        if not self.is_reverse:
            return (self.if_kept(at, fma(at.exps[0], at.factor, at.exps[1] * at.target_factor)),)
        log_ratio = self.log_ratio(at, self.values(at), (at.base, at.target_base))
        return (self.if_kept(at, _weighted(at.exps[0], log_ratio - at.mean_log_ratio) * at.factor),)


def _weighted(weight: Value, value: Value) -> Value:
    """A class of probability 0 adds 0, although its logarithm is infinite."""
    return where(weight == 0, 0, weight * value)


@dataclass(frozen=True)
class Normalisers(_TwoSoftmaxes):
    """The round before `JensenShannon`, which finds what makes each side's values into log-probabilities.

    `others` is the probability of all classes but the likeliest.
    """

    carried = ("base", "target_base", "log_total", "target_log_total", "others", "target_others")

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        bases = (side.base(row, row_max) for side, row_max in zip(self.sides, maxima, strict=True))
        excesses = self.excesses(row, maxima, sums)
        others = (excess * (excess + 1).reciprocal() for excess in excesses)
        return dict(zip(self.carried, (*bases, *map(log1p, excesses), *others), strict=True))


@dataclass(frozen=True)
class JensenShannon(_Pair):
    """beta * KL(p, m) + (1 - beta) * KL(q, m). Its two sums are KL(q, m) and KL(p, m).

    It has no maxima, so a kernel keeps its exps as they are. They are q and q * log(q / m), through q's cap.
    """

    sum_count = exp_count = 2
    reuses_exps = prefers_kept_exps = branches = True

    def constants(self, problem: Problem) -> dict[str, Any]:
        beta = problem.options["beta"]
        return {**super().constants(problem), "p_share": beta, "q_share": 1 - beta}

    def _log_probability(self, at: Scope, side: Logits) -> Value:
        gap = side.value(at, side.logit(at)) - getattr(at, f"{side.prefix}base")
        return fma(gap, side.scale(at), -getattr(at, f"{side.prefix}log_total"))

    def _element(self, at: Scope) -> Vectors:
        """q, and each side's term of its divergence from m."""
        info = np.finfo(self.dtype)
        log_q, log_p = (self._log_probability(at, side) for side in self.sides)
        q, p = exp2(log_q, LOG2E), exp2(log_p, LOG2E)
        m = maximum(fma(p, at.p_share, q * at.q_share), float(info.tiny))
        usual = log_away_from_one(m)

        def near_one() -> Value:
            not_q, not_p = where(q > 0.75, at.others, 1 - q), where(p > 0.75, at.target_others, 1 - p)
            return where(m > 0.5, log1p(-fma(not_p, at.p_share, not_q * at.q_share)), usual)

        # At most one class of a row is so likely that m has lost the digits of its logarithm.
        log_m = branch(~(m > 0.5).any(), lambda: usual, near_one)
        # The logarithms are kept finite, so that a probability of 0 adds 0.
        return q, q * (maximum(log_q, info.minexp) - log_m), p * (maximum(log_p, info.minexp) - log_m)

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        element = once(row, "element", lambda: self._element(row))
        return tuple(self.sides[0].through_cap(row, value) for value in element[:2])

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return once(at, "element", lambda: self._element(at))[1:]

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        from_q, from_p = sums
        loss = self.if_kept(row, fma(from_p, row.p_share, from_q * row.q_share))
        factor = fma(from_p, 0, self.dy(row) * row.q_share)  # NaN where the target has no softmax
        return {"loss": loss, "factor": factor, "on_q": -(factor * from_q)}

    def outputs(self, at: Scope) -> Vectors:
        return (self.if_kept(at, fma(at.exps[1], at.factor, at.exps[0] * at.on_q)),)
