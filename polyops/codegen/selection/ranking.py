"""The order of a row's elements: by value, with NaN highest and the two zeros equal, and then by the lower column."""

from typing import NamedTuple

import numpy as np

from polyops.codegen.simd import Value, where
from polyops.codegen.simd.control import Variable
from polyops.core.dtypes import BOOL, INT32


def key_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"int{8 * dtype.itemsize}")


def _mirrored(bits: Value) -> Value:
    """Turns a sign and a magnitude into two's complement, or back."""
    return where(bits < 0, int(np.iinfo(bits.dtype).min) - bits, bits)


def key_of(value: Value) -> Value:
    """A signed integer that has the value's place in the order."""
    if value.dtype == BOOL:
        return value.astype(INT32)
    bits = value.view(key_dtype(value.dtype))
    limits = np.iinfo(bits.dtype)
    if value.dtype.kind == "f":
        return where(value.is_nan(), int(limits.max), _mirrored(bits))
    return bits ^ int(limits.min) if value.dtype.kind == "u" else bits


def float_of(key: Value) -> Value:
    return _mirrored(key).view(np.dtype(f"float{8 * key.dtype.itemsize}"))


class Rank(NamedTuple):
    """A place in the order. Where there is no NaN, floats may serve as their own keys."""

    key: Value
    column: Value

    def precedes(self, other: "Rank") -> Value:
        return (self.key > other.key) | ((self.key == other.key) & (self.column < other.column))

    def reaches(self, cut: "Rank") -> Value:
        """A cut keeps its own place, and all that precedes it."""
        return self.precedes(Rank(cut.key, cut.column + 1))

    def as_float(self) -> "Rank":
        return Rank(float_of(self.key), self.column)


def choose(condition: Value, chosen: Rank, otherwise: Rank) -> Rank:
    return Rank(where(condition, chosen.key, otherwise.key), where(condition, chosen.column, otherwise.column))


def higher(first: Rank, second: Rank) -> Rank:
    return choose(first.precedes(second), first, second)


class RankVariable:
    def __init__(self, initial: Rank) -> None:
        self._key, self._column = Variable(initial.key), Variable(initial.column)

    @property
    def value(self) -> Rank:
        return Rank(self._key.value, self._column.value)

    def set(self, rank: Rank) -> None:
        self._key.set(rank.key)
        self._column.set(rank.column)
