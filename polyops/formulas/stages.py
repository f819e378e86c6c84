"""Any formula in three stages, for a row that is cut into parts.

`Measure` reduces each part to its statistics, `Merge` joins those, and `Emit` writes each part's output.
The parts may be blocks of one GPU, chunks of a Dask array or shards on several ranks. A stage is a formula
too, and can be cut again: a chunk into blocks, say.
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


def operand_name(formula: Formula, kind: str, statistic: str) -> str:
    """For a statistic of a "part" or of the "whole" row. A stage of a stage has names of its own."""
    depth = 0
    while isinstance(formula, Stage):
        formula, depth = formula.whole, depth + 1
    return f"{kind}{depth}_{statistic}"


def _sum_names(formula: Formula) -> list[str]:
    # Only one part holds the picked element, so it merges as a sum does.
    return [f"sum{i}" for i in range(formula.sum_count)] + ["picked"] * formula.picks


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype for adding up many partial sums without drift."""
    return FLOAT64 if dtype.kind == "f" else dtype


def _named(formula: Formula, kind: str, peak: Value, sums: Sums) -> dict[str, Value]:
    names = ("peak", *_sum_names(formula))
    return {operand_name(formula, kind, name): value for name, value in zip(names, (peak, *sums), strict=True)}


def _read(formula: Formula, kind: str, values: Values) -> tuple[Value, Sums]:
    peak = values.get(operand_name(formula, kind, "peak"), constant(0, formula.dtype))
    return peak, tuple(values[operand_name(formula, kind, name)] for name in _sum_names(formula))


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
    """Elements in; the part's statistics out."""

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        return _named(self.whole, "part", peak, (*sums, row.picked) if self.picks else sums)


@dataclass(frozen=True)
class Merge(Stage):
    """The parts' statistics as elements in; the row's results and statistics out."""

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
        return at[operand_name(self.whole, "part", "peak")]

    def terms(self, at: Values, peak: Value) -> Sums:
        own_peak, sums = _read(self.whole, "part", at)
        sums = tuple(value.astype(self.sum_dtype) for value in sums)
        return self.rebase(at, sums, own_peak, peak) if self.peaked else sums

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        count = self.whole.sum_count
        return *self.whole.rebase(row, sums[:count], old, new), *sums[count:]

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        sums = tuple(value.astype(self.whole.sum_dtype) for value in sums)
        results = _finish(self.whole, Values(row, limit=row.get("element_limit")), peak, sums)
        return results | _named(self.whole, "whole", peak, sums)


@dataclass(frozen=True)
class Emit(Stage):
    """Elements and the row's statistics in; the output out."""

    peaked = False
    picks = False
    reduces = False
    sum_count = 0

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        peak, sums = _read(self.whole, "whole", row)
        return {"peak": peak, **_finish(self.whole, row, peak, sums)}
