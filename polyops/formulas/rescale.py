"""Multiplies a stored gradient, in place, by an upstream scalar that only the device knows."""

from dataclasses import dataclass

from polyops.formulas.base import Formula
from polyops.lanes import Value, Values, where


@dataclass(frozen=True)
class Rescale(Formula):
    may_idle = True

    def begin(self, row: Values) -> dict[str, Value]:
        return {"idle": row.dy == 1}

    def output(self, at: Values) -> Value:
        # An ignored row's zeros stay zeros, even under a loss scale that has overflowed.
        return where(at.x == 0, 0, at.x * at.dy)
