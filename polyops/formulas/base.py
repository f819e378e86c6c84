"""What a formula is: an op's mathematics, with no loops, for every schedule of both numba backends."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from polyops.lanes import Value, Values, maximum
from polyops.problem import Problem
from polyops.shapes import Shape

Sums = tuple[Value, ...]


class Index(NamedTuple):
    """An operand with no memory: its value is `start` plus each coordinate times its stride."""

    strides: Shape
    start: int = 0
    scalar: str | None = None  # one of the call's scalars, which is added too


def column_index(problem: Problem) -> Index:
    """An element's position along the one reduced axis."""
    return Index(tuple(int(axis in problem.axes) for axis in range(len(problem.shape))))


@dataclass(frozen=True)
class Formula:
    """For each row, a schedule calls, in this order:

    1. `begin`, once;
    2. `key` on each element, if the formula is `peaked`; the highest key is the peak;
    3. `terms` on each element, and adds them up;
    4. `finish`, once;
    5. `output` on each element, if the op has an input-shaped result.

    It may do 2 and 3 on pieces of a row, and then merges the pieces with `rebase`. `row` and `at` hold
    the operands, constants and indices by name; `at` holds all that `row` does, and the elements.
    Fields are fixed at compile time: each combination is a kernel of its own.
    """

    dtype: np.dtype

    peaked: ClassVar[bool] = False
    # `terms` uses `at.weight`.
    weighs: ClassVar[bool] = False
    # So does `output`; a schedule may keep the weight from step 3 or compute it again.
    reuses_weight: ClassVar[bool] = False
    # `begin` names a column as `pick`, and `finish` reads the first operand there as `row.picked`.
    picks: ClassVar[bool] = False
    # The output at and after the column that `begin` names as `limit`, where nothing is read.
    beyond_limit: ClassVar[float] = 0.0
    # `begin` names as `idle` a row whose output is its input, in place: a schedule may leave it alone.
    may_idle: ClassVar[bool] = False
    # `output` alone reads the per-row operands, and would do as well with one for each element.
    spreads: ClassVar[bool] = False
    # Uses `drawn`, which is cheapest on runs of consecutive elements, even where they cannot be loaded as one.
    wants_runs: ClassVar[bool] = False

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.compute)

    def constants(self, problem: Problem) -> dict[str, Any]:
        """Numbers that the kernel takes as arguments: floats in `dtype`, ints as int64."""
        return {}

    def indices(self, problem: Problem) -> dict[str, Index]:
        return {}

    @property
    def sum_count(self) -> int:
        return 0

    @property
    def sum_dtype(self) -> np.dtype:
        return self.dtype

    @property
    def reduces(self) -> bool:
        return self.peaked or self.sum_count > 0

    @property
    def is_exact(self) -> bool:
        """Whether a row's statistics have the same bits in any order."""
        return not self.sum_count or self.sum_dtype.kind != "f"

    @property
    def lowest(self) -> float:
        """The peak of nothing."""
        return -math.inf if self.dtype.kind == "f" else int(np.iinfo(self.dtype).min)

    def begin(self, row: Values) -> dict[str, Value]:
        return {}

    def drawn(self, at: Values) -> Value:
        """Costly booleans that depend on no element. A schedule may work them out once, as `at.drawn`."""
        raise NotImplementedError

    def key(self, at: Values) -> Value:
        raise NotImplementedError

    def higher(self, key: Value, peak: Value) -> Value:
        return maximum(key, peak)

    def weight(self, row: Values, key: Value, peak: Value) -> Value:
        """The costly function of a key and the peak, which `terms` and `output` get as `at.weight`.

        It must satisfy weight(key, peak) = weight(key, between) * weight(between, peak).
        """
        raise NotImplementedError

    def terms(self, at: Values, peak: Value) -> Sums:
        return ()

    def rebase(self, row: Values, sums: Sums, old: Value, new: Value) -> Sums:
        """Sums taken under the peak `old`, as they would be under `new`, which is no lower.

        Schedules differ in how often they call it, so it must change neither zeros nor sums whose peak stays.
        """
        return sums

    def finish(self, row: Values, peak: Value, sums: Sums) -> dict[str, Value]:
        """The row's results, by name, and whatever else `output` needs."""
        return {}

    def output(self, at: Values) -> Value:
        raise NotImplementedError
