"""The interface between an op's mathematics and the kernels, which own the loops."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from polyops.codegen.simd import Ramp, Value, maximum
from polyops.core.problem import Problem
from polyops.core.shapes import Shape

Vectors = tuple[Value, ...]
Named = Mapping[str, Value]


class IndexKind(enum.Enum):
    """What a kernel may use an index for, besides handing it to the formula."""

    PLAIN = "nothing"
    COLUMN = "the column in the whole row, which `gathered_column` refers to"
    COUNTER = "the counter that `random_mask` is drawn from"
    PART_START = "the first column of a part, where rows are cut into parts"


class Index(NamedTuple):
    """An operand with no memory: its value is `start` plus each coordinate times its stride."""

    strides: Shape
    start: int = 0
    scalar: str | None = None  # one of the call's scalars, which is added too
    kind: IndexKind = IndexKind.PLAIN


def column_index(problem: Problem) -> Index:
    """An element's position along the one reduced axis."""
    return Index(tuple(int(axis in problem.axes) for axis in range(len(problem.shape))), kind=IndexKind.COLUMN)


class Scope:
    """What a formula can read. Its operands, constants and indices, and what `finish` gave, are attributes: `at.x`.

    A scope named `row` has only what is the same along the row. One named `at` also has a vector of elements.
    """

    exps: Vectors = ()  # in `terms` if the formula has any, and in `outputs` if it reuses them
    gathered: Value  # in `finish`, if the formula gathers
    random_mask: Callable[[], Value]  # at an element, if the formula draws
    look_up: Callable[[str, Value], Value]  # an entry of the table operand of that name

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named

    def __getattr__(self, name: str) -> Any:
        if name not in self._named:
            raise AttributeError(
                f"{name!r} is none of the formula's operands, constants or finished values: {[*self._named]}"
            )
        return self._named[name]

    def __contains__(self, name: str) -> bool:
        return name in self._named


@dataclass(frozen=True)
class Formula:
    """An op's mathematics, with no loops. For each row, a kernel:

    1. takes the maximum of each of the `keys`, if `max_count` is not 0;
    2. adds up each of the `terms`, if `sum_count` is not 0;
    3. calls `finish` with those statistics;
    4. stores the `outputs` of each element, if the op has input-shaped results.

    It may do 1 and 2 on parts of a row, and then combines the parts with `rescale`. Steps 1 to 3 are a round. Where
    a statistic depends on another, as a variance does on the mean, the other belongs to one of the `earlier_rounds`.

    Fields are fixed at compile time: each combination is a kernel of its own. So `if` may test a field or a
    name's presence in a scope, but a `Value` needs `where`.
    """

    dtype: np.dtype
    # Formulas with no outputs, to run first and in order. What their `finish` returns is in every later scope.
    earlier_rounds: tuple["Formula", ...] = field(default=(), kw_only=True)

    def __init_subclass__(cls) -> None:
        for step, count in (("keys", "max_count"), ("terms", "sum_count")):
            if step in vars(cls) and getattr(cls, count) is getattr(Formula, count):
                raise TypeError(f"{cls.__name__} has {step}, so it must say how many in {count}")

    # What a formula declares. A subclass may override each with a plain class attribute.

    @property
    def max_count(self) -> int:
        return 0

    @property
    def sum_count(self) -> int:
        return 0

    @property
    def sum_dtype(self) -> np.dtype:
        return self.dtype

    @property
    def operand_dtype(self) -> np.dtype:
        """What operands are converted to, except the exact ones."""
        return self.dtype

    @property
    def exp_count(self) -> int:
        return 0

    @property
    def reuses_exps(self) -> bool:
        """Whether `outputs` reads `at.exps` too. A kernel may keep them from step 2, or compute them again."""
        return False

    @property
    def prefers_kept_exps(self) -> bool:
        """Whether `outputs` reads nothing else of an element, and they cost far more than an exponential each."""
        return False

    @property
    def carried(self) -> tuple[str, ...]:
        """For one of the earlier rounds: the names that its `finish` returns. Each has the formula's dtype."""
        return ()

    @property
    def gathers(self) -> bool:
        """Whether `finish` reads one element of the first input, at `gathered_column`."""
        return False

    @property
    def draws(self) -> bool:
        """Whether it reads `at.random_mask()`. It then has an index of the kind COUNTER."""
        return False

    @property
    def branches(self) -> bool:
        """Whether computing its terms takes a `branch`."""
        return False

    @property
    def fill_past_limit(self) -> float | None:
        """If not None, every output is this from `column_limit` on, so a kernel need not read there."""
        return None

    @property
    def may_skip_rows(self) -> bool:
        """Whether it works in place, and says by `is_unchanged` which rows a kernel may leave alone."""
        return False

    @property
    def is_elementwise(self) -> bool:
        """Whether `outputs` is all that it has, so that kernels may take the elements in any order."""
        return False

    # What kernels derive from that.

    @property
    def reduces(self) -> bool:
        return self.max_count + self.sum_count > 0

    @property
    def is_costly(self) -> bool:
        """Whether an element's arithmetic takes about as long as moving it, as an exponential's does."""
        return self.exp_count > 0

    @property
    def lowest(self) -> float:
        """The maximum of nothing."""
        return -math.inf if self.dtype.kind == "f" else int(np.iinfo(self.dtype).min)

    def hoisted(self, shared: frozenset[str]) -> "Hoisted | None":
        """How to take out of its loops whatever is costly and depends only on those inputs, if anything does."""
        return None

    # What it takes besides its operands.

    def constants(self, problem: Problem) -> dict[str, Any]:
        """Numbers that the kernel takes as arguments: floats in `dtype`, ints as int64, or `Constant`s."""
        return {}

    def indices(self, problem: Problem) -> dict[str, Index]:
        return {}

    # Its mathematics.

    def keys(self, at: Scope) -> Vectors:
        """One for each maximum. They are also what `exps` is a function of."""
        return ()

    def larger(self, first: Value, second: Value) -> Value:
        return maximum(first, second)

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        """The costly functions of an element: exps(at, keys, new) must be exps(at, keys, old) * exps(row, old, new)."""
        return ()

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return ()

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        """Sums taken under the maxima `old`, as they would be under `new`, which are no lower.

        A formula with both maxima and sums must have it. Kernels differ in how often they call it, so it must
        change neither zeros nor sums whose maxima stay.
        """
        raise NotImplementedError(f"{type(self).__name__} has maxima and sums, so it needs rescale")

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        """The results with a value per row, under their operands' names, and whatever `outputs` needs."""
        return {}

    def outputs(self, at: Scope) -> Vectors:
        """One for each input-shaped result, in their order."""
        return ()

    def column_terms(self, at: Scope) -> Named:
        """What an element adds to each result of the role COLUMN, by its name. It sees what `outputs` sees.

        Only a problem that passes `backends.column_sums.suits` may have such results.
        """
        return {}

    def gathered_column(self, row: Scope) -> Value:
        raise NotImplementedError

    def random_mask(self, row: Scope, counter: Ramp | Value) -> Value:
        """Booleans that depend on no element. They are cheapest for a run of consecutive counters."""
        raise NotImplementedError

    def column_limit(self, row: Scope) -> Value:
        raise NotImplementedError

    def is_unchanged(self, row: Scope) -> Value:
        raise NotImplementedError


class Hoisted(NamedTuple):
    first: Formula  # elementwise
    values: tuple[tuple[str, np.dtype], ...]  # the names and dtypes of its outputs
    rest: Formula  # it reads those, and has the bits and the schedule of the original
