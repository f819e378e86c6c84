"""One round of any formula in three stages, for a row that is cut into parts.

`Partial` reduces each part to its statistics, `Combine` joins those, and `Epilogue` writes each part's outputs.
The parts may be blocks of one GPU, chunks of a Dask array or shards on several ranks. A stage is a formula
too, and can be cut again: a chunk into blocks, say.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from polyops.codegen.formula import Formula, Named, Scope, Vectors
from polyops.core.dtypes import FLOAT64
from polyops.core.problem import Role, Stage


def statistics(formula: Formula) -> list[np.dtype]:
    """The dtypes of what a part is reduced to: its maxima, and then its sums."""
    # Only one part holds the gathered element, so that combines as a sum does.
    return [formula.dtype] * formula.max_count + [formula.sum_dtype] * (formula.sum_count + formula.gathers)


def statistic_names(formula: Formula, stage: Stage) -> list[str]:
    """The operands in which that stage leaves the statistics. A stage of a stage has names of its own."""
    count, depth = len(statistics(formula)), 0
    while isinstance(formula, _Stage):
        formula, depth = formula.whole, depth + 1
    return [f"{stage.name.lower()}{depth}_{position}" for position in range(count)]


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype for adding up many partial sums without drift."""
    return FLOAT64 if dtype.kind == "f" else dtype


@dataclass(frozen=True)
class _Stage:
    """Behaves as `whole` does, except where a subclass says otherwise."""

    whole: Formula

    earlier_rounds = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "whole"), name)

    def _named(self, stage: Stage, maxima: Vectors, sums: Vectors) -> Named:
        return dict(zip(statistic_names(self.whole, stage), (*maxima, *sums), strict=True))

    def _read(self, stage: Stage, scope: Scope) -> tuple[Vectors, Vectors]:
        values = tuple(getattr(scope, name) for name in statistic_names(self.whole, stage))
        return values[: self.whole.max_count], values[self.whole.max_count :]

    def _finish_whole(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        if self.whole.gathers:
            row.gathered, sums = sums[-1], sums[:-1]
        return self.whole.finish(row, maxima, sums)


@dataclass(frozen=True)
class Partial(_Stage):
    """Elements in; the part's statistics out."""

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return self._named(Stage.PARTIAL, maxima, (*sums, row.gathered) if self.gathers else sums)


@dataclass(frozen=True)
class Combine(_Stage):
    """The parts' statistics as elements in; the row's results and statistics out."""

    exp_count = 0
    gathers = reuses_exps = prefers_kept_exps = draws = is_costly = False
    fill_past_limit = None

    @property
    def sum_count(self) -> int:
        return self.whole.sum_count + self.whole.gathers

    @property
    def sum_dtype(self) -> np.dtype:
        return wide(self.whole.sum_dtype)

    def keys(self, at: Scope) -> Vectors:
        return self._read(Stage.PARTIAL, at)[0]

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        own_maxima, sums = self._read(Stage.PARTIAL, at)
        sums = tuple(value.astype(self.sum_dtype) for value in sums)
        return self.rescale(at, sums, own_maxima, maxima) if maxima and sums else sums

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        count = self.whole.sum_count
        return *self.whole.rescale(row, sums[:count], old, new), *sums[count:]

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        sums = tuple(value.astype(self.whole.sum_dtype) for value in sums)
        return {**self._finish_whole(row, maxima, sums), **self._named(Stage.COMBINE, maxima, sums)}


@dataclass(frozen=True)
class Epilogue(_Stage):
    """Elements and the row's statistics in; the outputs out."""

    max_count = sum_count = 0
    gathers = reduces = False

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        return self.whole.exps(row, keys, self._read(Stage.COMBINE, row)[0])

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return self._finish_whole(row, *self._read(Stage.COMBINE, row))


def formula_of(stage: Stage, whole: Formula) -> Formula:
    kinds = {Stage.PARTIAL: Partial, Stage.COMBINE: Combine, Stage.EPILOGUE: Epilogue}
    return cast(Formula, kinds[stage](whole)) if stage in kinds else whole


class _HasRole(Protocol):
    @property
    def role(self) -> Role: ...


T = TypeVar("T", bound=_HasRole)


def operands_of(
    stage: Stage, inputs: Sequence[T], results: Sequence[T], statistics_from: Callable[[Stage], Sequence[T]]
) -> tuple[list[T], list[T]]:
    """What a stage reads and what it writes, given the whole op's operands and those that hold the statistics."""
    if stage is Stage.PARTIAL:
        return [*inputs], [*statistics_from(Stage.PARTIAL)]
    if stage is Stage.COMBINE:
        read, written = ([one for one in group if one.role is not Role.ELEMENT] for group in (inputs, results))
        return [*statistics_from(Stage.PARTIAL), *read], [*written, *statistics_from(Stage.COMBINE)]
    if stage is Stage.EPILOGUE:
        return [*inputs, *statistics_from(Stage.COMBINE)], [one for one in results if one.role is Role.ELEMENT]
    return [*inputs], [*results]
