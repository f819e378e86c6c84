"""sum, mean, sum of squares, max, min and their gradients."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from polyops.dtypes import FLOAT64, INT64
from polyops.formulas.base import Formula, Sums
from polyops.lanes import Value, Values, constant, fma, maximum, where
from polyops.problem import Problem


@dataclass(frozen=True)
class Averaging(Formula):
    """A formula that may divide by the row's length. A plain sum divides by 1, and shares the kernel."""

    squares: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.compute, problem.op.startswith("sum_squares"))

    def constants(self, problem: Problem) -> dict[str, Any]:
        averages = problem.op.startswith("mean") or problem.options.get("average", False)
        return {"count": float(problem.length if averages else 1)}


@dataclass(frozen=True)
class Sum(Averaging):
    @property
    def sum_count(self) -> int:
        return 1

    def terms(self, at: Values, peak: Value) -> Sums:
        return (at.x * at.x if self.squares else at.x,)

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        # Some schedules pad a sum with zeros and others do not. Adding one more gives them all the same sign.
        return {"result": (sums[0] + 0) / row.count if self.dtype.kind == "f" else sums[0]}


@dataclass(frozen=True)
class ExactSum(Averaging):
    """Integers with a float result. Their high and low 32 bits are summed apart, so that nothing wraps."""

    @property
    def sum_count(self) -> int:
        return 2

    @property
    def sum_dtype(self) -> np.dtype:
        return INT64

    def terms(self, at: Values, peak: Value) -> Sums:
        term = at.x * at.x if self.squares else at.x
        low = (term.view(INT64) << 32) >> 32  # signed, so that small negative numbers have no high part
        return (term >> 32).view(INT64) - (low >> 63), low

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        high, low = sums[0] + (sums[1] >> 32), sums[1] & 0xFFFFFFFF
        return {"result": fma(high.astype(FLOAT64), 2.0**32, low) / row.count}


@dataclass(frozen=True)
class SumGrad(Averaging):
    spreads = True

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {"factor": (2 if self.squares else 1) / max(super().constants(problem)["count"], 1)}

    def output(self, at: Values) -> Value:
        factor = at.dy * at.factor
        return factor * at.x if self.squares else factor


@dataclass(frozen=True)
class Extremum(Formula):
    """The maximum, or the minimum as the maximum in reversed order. NaN wins."""

    least: bool = False

    peaked = True

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.compute, problem.op.startswith("min"))

    def ordered(self, value: Value) -> Value:
        if not self.least:
            return value
        return -value if self.dtype.kind == "f" else ~value

    def key(self, at: Values) -> Value:
        return self.ordered(at.x)

    def higher(self, key: Value, peak: Value) -> Value:
        return maximum(key, peak, keep_nan=True)

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return {"result": self.ordered(peak)}


@dataclass(frozen=True)
class ExtremumGrad(Extremum):
    """It compares and counts in `dtype`, which may be an integer's. Only `dy` and its shares must be floats."""

    @classmethod
    def of(cls, problem: Problem) -> Self:
        x = problem.inputs[0]
        return cls(x.info.dtype if x.exact else problem.compute, problem.op.startswith("min"))

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {"splits": int(problem.options["ties"] == "split")}

    @property
    def sum_count(self) -> int:
        return 1

    @property
    def is_exact(self) -> bool:
        return True  # a count is merged in float64 long before it reaches 2^24

    def terms(self, at: Values, peak: Value) -> Sums:
        return (where(self.key(at) == peak, constant(1, self.dtype), 0),)

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        return (where(old == new, sums[0], 0),)

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        share = row.dy / where(row.splits == 1, sums[0], 1)
        return {"share": share, "elsewhere": where(peak.is_nan(), math.nan, constant(0, row.dy.dtype))}

    def output(self, at: Values) -> Value:
        return where(self.key(at) == at.peak, at.share, at.elsewhere)
