"""Separates what a kernel is compiled for (its spec) from the numbers that it takes as arguments (words)."""

import enum
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyops.backends.work import Walk, Work
from polyops.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64
from polyops.formulas.base import Formula
from polyops.problem import Role

_WORD_FORMATS = {INT32: "i4x", INT64: "q", UINT64: "Q", FLOAT32: "f4x", FLOAT64: "d"}


class Step(enum.Enum):
    """How far apart neighbouring values lie."""

    ZERO = "one value serves all"
    UNIT = "side by side"
    UNALIGNED = "side by side, but not to be moved in one access"
    RUNS = "side by side, except where a reduced axis ends"
    REPEATED = "one value serves at least a vector's worth"
    ANY = "at a stride known only at the call"


@dataclass(frozen=True)
class Access:
    """The compile-time facts about a `Walk`."""

    name: str
    dtype: np.dtype | None
    read_as: np.dtype
    role: Role
    written: bool
    address_words: tuple[str, ...]
    lane_step: Step
    column_step: Step

    @property
    def itemsize(self) -> int:
        return 1 if self.dtype is None else self.dtype.itemsize

    @property
    def bits(self) -> np.dtype:
        """The dtype in which its values move through memory."""
        return np.dtype(f"uint{8 * self.itemsize}")


@dataclass(frozen=True)
class Layout:
    formula: Formula
    operands: tuple[Access, ...]
    words: tuple[tuple[str, np.dtype], ...]
    row_rank: int
    column_rank: int
    across: bool
    lanes: int


class Binding(NamedTuple):
    """A kernel's words are the call's packed arguments, then any workspace's address, then `fixed`."""

    layout: Layout
    fixed: bytes


def packer(work: Work, address: Callable[[Any], int]) -> Callable[[Sequence[Any], Sequence[Any]], bytes]:
    """The function that packs a call's arrays and scalars. For the usual counts, `map` would double its time."""
    pack = struct.Struct("".join(_WORD_FORMATS[dtype] for dtype in work.arguments.values())).pack
    are_arrays = [name.startswith("@") for name in work.arguments]
    if are_arrays == [True] * 2:
        return lambda arrays, scalars: pack(address(arrays[0]), address(arrays[1]))
    if are_arrays == [True] * 3:
        return lambda arrays, scalars: pack(address(arrays[0]), address(arrays[1]), address(arrays[2]))
    return lambda arrays, scalars: pack(*map(address, arrays), *scalars)


def _step(walk: Walk, strides: tuple[int, ...]) -> Step:
    if not any(strides):
        return Step.ZERO
    if walk.repeats > 1:
        return Step.REPEATED
    return Step.UNIT if strides == (walk.itemsize,) else Step.ANY


def _access(walk: Walk, work: Work, lanes: int, loads_whole: Callable[[Walk], bool]) -> Access:
    column_step = _step(walk, walk.columns)
    lane_step = _step(walk, walk.rows[-1:]) if work.across else column_step
    if not work.across and len(walk.columns) > 1 and walk.columns[-1] == walk.itemsize:
        lane_step = Step.RUNS if work.columns[-1] % lanes else Step.UNIT
    if lane_step is Step.REPEATED and walk.repeats % lanes == 0:
        lane_step = Step.ZERO
    if lane_step is Step.UNIT and walk.dtype is not None and not loads_whole(walk):
        lane_step = Step.UNALIGNED
    if work.across and walk.role is Role.ELEMENT and lane_step is Step.UNIT:
        column_step = Step.ANY  # nothing to gain from a kernel of its own
    words = (walk.base, None if walk.start is None else f"{walk.name}.start")
    address_words = tuple(word for word in words if word)
    return Access(walk.name, walk.dtype, walk.read_as, walk.role, walk.written, address_words, lane_step, column_step)


def dimensions(work: Work) -> dict[str, int]:
    """The words that are the work's sizes and its operands' strides."""
    numbers = {"work.length": work.length, "work.span": work.span}
    extents = {"work": (work.rows, work.columns)} | {walk.name: (walk.rows, walk.columns) for walk in work.walks}
    for name, (rows, columns) in extents.items():
        numbers |= {f"{name}.row{d}": value for d, value in enumerate(rows)}
        numbers |= {f"{name}.column{d}": value for d, value in enumerate(columns)}
    return numbers | {f"{walk.name}.repeats": walk.repeats for walk in work.walks if walk.repeats > 1}


def bind(
    work: Work,
    lanes: int,
    settings: Mapping[str, int],
    loads_whole: Callable[[Walk], bool] = lambda walk: True,
    index_dtype: np.dtype = INT64,
) -> Binding:
    """`settings` are the schedule's own words. `loads_whole` says if a vector load suits an operand."""
    fixed: dict[str, tuple[np.dtype, Any]] = dict(work.constants)
    fixed |= {name: (index_dtype, number) for name, number in {**dimensions(work), **settings}.items()}
    fixed |= {f"{walk.name}.start": (INT64, walk.start) for walk in work.walks if walk.start is not None}
    layout = Layout(
        work.formula,
        tuple(_access(walk, work, lanes, loads_whole) for walk in work.walks),
        (*work.arguments.items(), *((name, dtype) for name, (dtype, _) in fixed.items())),
        len(work.rows),
        len(work.columns),
        work.across,
        lanes,
    )
    fixed_format = "".join(_WORD_FORMATS[dtype] for dtype, _ in fixed.values())
    return Binding(layout, struct.pack(fixed_format, *(value for _, value in fixed.values())))
