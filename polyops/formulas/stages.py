"""Any formula in three stages, for a row that is cut into parts.

`Measure` reduces each part to its statistics, `Merge` joins those, and `Emit` writes each part's output.
The parts may be blocks of one GPU, chunks of a Dask array or shards on several ranks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polyops.dtypes import FLOAT64
from polyops.formulas.base import Formula, Sums
from polyops.lanes import Value, Values, constant


def statistics(formula: Formula) -> dict[str, np.dtype]:
    """The names and dtypes of what a part is reduced to."""
    sums = dict.fromkeys(_sum_names(formula), formula.sum_dtype)
    return {"peak": formula.dtype} | sums if formula.peaked else sums


def _sum_names(formula: Formula) -> list[str]:
    # Only one part holds the picked element, so it merges as a sum does.
    return [f"sum{i}" for i in range(formula.sum_count)] + ["picked"] * formula.picks


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype for adding up many partial sums without drift."""
    return FLOAT64 if dtype.kind == "f" else dtype


def _named(formula: Formula, prefix: str, peak: Value, sums: Sums) -> dict[str, Value]:
    names = ("peak", *_sum_names(formula))
    return {prefix + name: value for name, value in zip(names, (peak, *sums), strict=True)}


def _read(formula: Formula, prefix: str, values: Values) -> tuple[Value, Sums]:
    peak = values.get(prefix + "peak", constant(0, formula.dtype))
    return peak, tuple(values[prefix + name] for name in _sum_names(formula))


def _finish(formula: Formula, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
    if formula.picks:
        row, sums = Values(row, picked=sums[-1]), sums[:-1]
    return formula.finish(row, peak, sums)


@dataclass(frozen=True)
class Stage:
    """Behaves as `whole` does, except where a subclass says otherwise."""

    whole: Formula

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "whole"), name)


@dataclass(frozen=True)
class Measure(Stage):
    """Elements in; one `part_*` result per statistic out."""

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return _named(self.whole, "part_", peak, (*sums, row.picked) if self.picks else sums)


@dataclass(frozen=True)
class Merge(Stage):
    """The `part_*` statistics as elements in; the row's results and `whole_*` statistics out."""

    picks = False
    weighs = False
    reuses_weight = False
    wants_runs = False

    @property
    def sum_count(self) -> int:
        return len(_sum_names(self.whole))

    @property
    def sum_dtype(self) -> np.dtype:
        return wide(self.whole.sum_dtype)

    def begin(self, row: Values) -> dict[str, Value]:
        # A limit counts elements, not parts.
        begun = self.whole.begin(row)
        return {("element_limit" if name == "limit" else name): value for name, value in begun.items()}

    def key(self, at: Values) -> Value:
        return at.part_peak

    def terms(self, at: Values, peak: Value) -> Sums:
        own_peak, sums = _read(self.whole, "part_", at)
        sums = tuple(value.astype(self.sum_dtype) for value in sums)
        return self.rebase(at, sums, own_peak, peak) if self.peaked else sums

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        count = self.whole.sum_count
        return *self.whole.rebase(row, sums[:count], old, new), *sums[count:]

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        sums = tuple(value.astype(self.whole.sum_dtype) for value in sums)
        results = _finish(self.whole, Values(row, limit=row.get("element_limit")), peak, sums)
        return results | _named(self.whole, "whole_", peak, sums)


@dataclass(frozen=True)
class Emit(Stage):
    """Elements and the row's `whole_*` statistics in; the output out."""

    peaked = False
    picks = False
    reduces = False
    sum_count = 0

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        peak, sums = _read(self.whole, "whole_", row)
        return {"peak": peak, **_finish(self.whole, row, peak, sums)}
