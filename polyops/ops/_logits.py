"""Logits as the losses read them: soft-capped or not, and then divided by a temperature."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from polyops.codegen.formula import Scope, Vectors
from polyops.codegen.simd import LOG2E, Value, constant, exp2, where
from polyops.codegen.simd.special import tanh_and_slope
from polyops.core.errors import ArgumentError
from polyops.core.problem import Problem
from polyops.dispatch import checks
from polyops.ops._exponential import Logarithmic, finite_base

T = TypeVar("T")


def once(at: Scope, name: str, compute: Callable[[], T]) -> T:
    """Shares a value among the steps that see the same elements. LLVM cannot, if computing it takes a branch."""
    if name not in vars(at):
        setattr(at, name, compute())
    return getattr(at, name)


@dataclass(frozen=True)
class Logits(Logarithmic):
    """The statistics of softmax(scale * value). A logit's value is tanh(logit / cap) if capped, and else itself.

    The scale is the cap over the temperature. Maxima are those of the raw logits, since tanh keeps their order.
    """

    capped: bool = False
    has_temperatures: bool = False  # one for each row
    prefix: str = ""  # of the names of its operand, its cap and its constants, where a formula has two sets of logits

    @property
    def branches(self) -> bool:
        return self.capped

    def constants(self, problem: Problem) -> dict[str, Any]:
        cap = problem.options.get(f"{self.prefix}softcap", 1.0)
        inverse_temperature = 1 / problem.options.get("temperature", 1.0)
        named = {"scale": cap * inverse_temperature, "scale_log2": cap * inverse_temperature * LOG2E}
        if self.capped:
            named |= {"inverse_cap": 1 / cap, "inverse_temperature": inverse_temperature}
        return {self.prefix + name: value for name, value in named.items()}

    def _tempered(self, row: Scope, name: str) -> Value:
        factor = getattr(row, self.prefix + name)
        if not self.has_temperatures:
            return factor
        smallest, largest = checks.factor_range(self.dtype)
        return factor / where(
            (row.temperatures >= smallest) & (row.temperatures <= largest), row.temperatures, math.nan
        )

    def scale(self, row: Scope) -> Value:
        return self._tempered(row, "scale")

    def scale_log2(self, row: Scope) -> Value:
        return self._tempered(row, "scale_log2")

    def inverse_temperature(self, row: Scope) -> Value:
        return self._tempered(row, "inverse_temperature" if self.capped else "scale")

    def logit(self, at: Scope) -> Value:
        return getattr(at, f"{self.prefix}x")

    def _tanh(self, row: Scope, logit: Value, may_branch: bool) -> tuple[Value, Value]:
        return tanh_and_slope(logit * getattr(row, f"{self.prefix}inverse_cap"), may_branch)

    def _element_tanh(self, at: Scope) -> tuple[Value, Value]:
        return once(at, f"{self.prefix}tanh", lambda: self._tanh(at, self.logit(at), may_branch=True))

    def value(self, scope: Scope, logit: Value) -> Value:
        if not self.capped:
            return logit
        if f"{self.prefix}x" in scope and logit is self.logit(scope):
            return self._element_tanh(scope)[0]
        # Without a branch, the compiler moves a maximum's tanh out of the loop over the elements.
        return self._tanh(scope, logit, may_branch=False)[0]

    def base(self, row: Scope, row_max: Value) -> Value:
        """What to subtract from the values."""
        return self.value(row, row_max) if self.capped else finite_base(row_max)

    def gap(self, scope: Scope, logit: Value, row_max: Value) -> Value:
        return self.value(scope, logit) - self.base(scope, row_max)

    def through_cap(self, at: Scope, gradient: Value) -> Value:
        """The gradient of a raw logit, from that of the capped one."""
        return gradient * self._element_tanh(at)[1] if self.capped else gradient

    def slope(self, row: Scope, logit: Value) -> Value:
        return self._tanh(row, logit, may_branch=False)[1] if self.capped else constant(1, self.dtype)

    def keys(self, at: Scope) -> Vectors:
        return (self.logit(at),)

    def exp(self, at: Scope, row_max: Value) -> Value:
        """An element's term of the softmax's sum."""
        return once(at, f"{self.prefix}exp", lambda: exp2(self.gap(at, self.logit(at), row_max), self.scale_log2(at)))

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        """An element's has gone `through_cap`, so that a kernel which keeps it need not take the tanh again."""
        if f"{self.prefix}x" in row:
            return (self.through_cap(row, self.exp(row, maxima[0])),)
        return (exp2(self.gap(row, keys[0], maxima[0]), self.scale_log2(row)),)

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return self.rest_and_ties(at, self.exp(at, maxima[0]), maxima[0])


def cap_option(name: str, cap: Any, compute: np.dtype, temperature: float = 1.0) -> dict[str, float]:
    """Empty without a cap, so that a plug-in's kernel need not know of the option."""
    if cap is None:
        return {}
    checked, (smallest, largest) = checks.positive(name, cap, compute), checks.factor_range(compute)
    if not smallest <= checked / temperature <= largest:
        raise ArgumentError(f"{name}={cap!r} over the temperature is beyond the range of {compute}")
    return {name: checked}
