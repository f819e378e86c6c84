"""A validated call, described by metadata alone: what the registry matches and a backend prepares."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polyops.core import shapes
from polyops.core.shapes import Shape

if TYPE_CHECKING:
    from polyops.codegen.formula import Formula


class ArrayInfo(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype
    is_aligned: bool = True  # whether it starts on 16 bytes, which matters only on a GPU

    @classmethod
    def contiguous(cls, shape: Shape, dtype: np.dtype) -> "ArrayInfo":
        return cls(shape, shapes.contiguous_strides(shape, dtype.itemsize), dtype)


class Role(enum.Enum):
    """How an operand lines up with the problem. A row is one position on the axes not reduced."""

    ELEMENT = "a value per element"
    ROW = "a value per row"
    COLUMN = "a result with a value per column, summed over all rows"
    RANKED = "k values per row, along the reduced axis. It has `dims`"
    TABLE = "a vector that the formula indexes itself"


@dataclass(frozen=True)
class Operand:
    name: str
    info: ArrayInfo
    source: int | None = None  # which of the call's arrays this is; None for a result
    role: Role = Role.ELEMENT
    exact: bool = False  # read as it is (labels, masks) and not converted to the compute dtype
    keyword: bool = False  # an option of the op, and not one of its positional arrays
    # The problem's axis for each of its own, or None for one of size 1. Without this they line up as in NumPy.
    dims: tuple[int | None, ...] | None = None
    # The axis along which it has twice the problem's size. The formula sees its halves under `half_names`.
    halved: int | None = None

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype:
        return self.info.dtype


def half_names(operand: Operand) -> tuple[str, ...]:
    """The names under which a formula reads or writes it."""
    return (operand.name,) if operand.halved is None else (f"{operand.name}_first", f"{operand.name}_second")


class Constant(NamedTuple):
    """A number that a kernel takes as an argument."""

    dtype: np.dtype
    value: Any


class Stage(enum.Enum):
    """What is done to one part of a larger array."""

    ALL = "the op itself, on a part that holds whole rows"
    PARTIAL = "elements to statistics"
    COMBINE = "several parts' statistics to the rows' results and statistics"
    EPILOGUE = "elements and the rows' statistics to the outputs"


class Part(NamedTuple):
    stage: Stage
    whole: "Problem"
    origin: Shape  # where the part's first element lies in the whole


class ValueCheck(NamedTuple):
    """Raises for a bad value in one input. It runs at each call, if that input is on the host."""

    operand: str
    function: Callable[..., None]  # of the input as a NumPy array, and `arguments`
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Problem:
    formula: "Formula"
    shape: Shape
    axes: Shape  # the reduced ones
    inputs: tuple[Operand, ...]
    results: tuple[Operand, ...]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Values that change at every call, such as a seed. They reach the launch and not the plan's key.
    scalars: Mapping[str, np.dtype] = field(default_factory=dict, hash=False)
    check: ValueCheck | None = None
    option_checks: tuple[ValueCheck, ...] = ()  # of options with a value per row. Each part of a call repeats them
    is_batch_invariant: bool = True  # whether the last axis has the promise of the same bits in any batch
    constants: Mapping[str, Constant] = field(default_factory=dict, hash=False)  # those of a traced formula
    # Where no one formula gives all the results: the problems that do, in order, which share arrays by name.
    # Its argument says whether the first of them may have results of the role COLUMN.
    steps: Callable[[bool], tuple["Problem", ...]] | None = field(default=None, compare=False, repr=False)
    # Planning fills in the rest.
    op: str = ""  # whose kernels may run it
    dtype: np.dtype = field(default=np.dtype(None))  # the first argument's, by which kernels are registered
    misaligned: frozenset[str] = frozenset()  # the operands that do not start on 16 bytes
    threads: int = 1  # the most that a CPU kernel may use
    part: Part | None = None

    @property
    def compute(self) -> np.dtype:
        """The dtype in which the formula reads its operands, except the exact ones."""
        return self.formula.operand_dtype

    @property
    def whole(self) -> "Problem":
        """The problem that decides the formula's constants and indices."""
        return self if self.part is None else self.part.whole

    @property
    def length(self) -> int:
        """The number of elements in a row."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.results

    @property
    def out_position(self) -> int:
        """Which result `out=` stands for: the input-shaped one, or else the first."""
        return next((i for i, result in enumerate(self.results) if result.role is Role.ELEMENT), 0)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        """The input-shaped results."""
        return tuple(result for result in self.results if result.role is Role.ELEMENT)

    def rounds(self) -> list["Problem"]:
        """A problem for each of the formula's rounds. Each takes the results of those before it as further inputs."""
        rows = ArrayInfo.contiguous(shapes.reduced_shape(self.shape, self.axes, keepdims=True), self.compute)
        problems, inputs = [], self.inputs
        for formula in self.formula.earlier_rounds:
            results = tuple(Operand(name, rows, role=Role.ROW) for name in formula.carried)
            problems.append(replace(self, formula=formula, inputs=inputs, results=results))
            inputs += results
        return [*problems, replace(self, formula=replace(self.formula, earlier_rounds=()), inputs=inputs)]

    def half_offset(self, operand: Operand) -> int:
        """The bytes from its first half to its second, or 0 if it has none."""
        return 0 if operand.halved is None else self.strides_of(operand)[operand.halved] * self.shape[operand.halved]

    def is_aligned(self, operand: Operand) -> bool:
        return operand.info.is_aligned and self.half_offset(operand) % 16 == 0

    def with_all_axes(self) -> "Problem":
        """The same problem, with each operand's axes in its order, and of size 1 where the operand lacks them."""

        def spread(operand: Operand) -> Operand:
            if operand.dims is None or operand.role is Role.COLUMN:
                return operand
            sizes, axes = dict(zip(operand.dims, operand.shape, strict=True)), tuple(range(len(self.shape)))
            info = operand.info._replace(shape=tuple(sizes.get(d, 1) for d in axes), strides=self.strides_of(operand))
            return replace(operand, info=info, dims=None if operand.halved is None else axes)

        return replace(self, inputs=tuple(map(spread, self.inputs)), results=tuple(map(spread, self.results)))

    def has(self, name: str) -> bool:
        return any(operand.name == name for operand in self.operands)

    def strides_of(self, operand: Operand) -> Shape:
        """The operand's strides over `self.shape`: 0 wherever it is broadcast."""
        shape, strides = operand.info[:2]
        if operand.role is Role.TABLE:
            return (0,) * len(self.shape)
        if operand.dims is not None:
            own = {axis: step for axis, size, step in zip(operand.dims, shape, strides, strict=True) if size != 1}
            return tuple(own.get(axis, 0) for axis in range(len(self.shape)))
        if operand.role in (Role.ELEMENT, Role.COLUMN):
            return shapes.broadcast_strides(operand.name, shape, strides, self.shape)
        keepdims = len(shape) == len(self.shape)
        rows = shapes.reduced_shape(self.shape, self.axes, keepdims)
        steps = iter(shapes.broadcast_strides(operand.name, shape, strides, rows))
        return tuple(next(steps) if keepdims or d not in self.axes else 0 for d in range(len(self.shape)))
