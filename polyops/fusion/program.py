"""Part of a graph as plain data, which can be compared, pickled, and turned into a kernel's instructions."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from polyops.codegen import simd
from polyops.codegen.formula import Vectors
from polyops.codegen.simd import Value, elementary, special
from polyops.codegen.simd.target import target
from polyops.codegen.simd.value import agree
from polyops.core import dtypes
from polyops.fusion.graph import Node, in_order, parse


def _minimum(a: Value, b: Value) -> Value:
    return -simd.maximum(-a, -b, keep_nan=True) if a.dtype.kind == "f" else simd.minimum(a, b)


INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: target().quotient(*agree(a, b)),
    "exact_divide": operator.truediv,
    "fma": simd.fma,
    "negative": operator.neg,
    "absolute": abs,
    "maximum": lambda a, b: simd.maximum(a, b, keep_nan=True),
    "minimum": _minimum,
    "where": simd.where,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "sqrt": lambda x: target().sqrt(x),
    "exp": elementary.exp,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "power": elementary.power,
    "expm1": special.expm1,
    "tanh": special.tanh,
    "expit": special.expit,
    "erf": special.erf,
}

# In instructions, roughly.
_COSTS = dict.fromkeys(("exp", "expm1", "expit", "tanh", "erf", "log", "log1p", "power"), 12)
_COSTS |= dict.fromkeys(("divide", "exact_divide", "sqrt"), 6) | {"read": 0, "literal": 0, "negative": 0}


class Instruction(NamedTuple):
    op: str  # one of `INSTRUCTIONS`, or "read", "literal", "cast" or "round"
    args: tuple[int, ...]  # the positions of earlier instructions
    dtype: str
    label: str


class Program(NamedTuple):
    instructions: tuple[Instruction, ...] = ()
    results: tuple[int, ...] = ()

    @classmethod
    def of(cls, roots: Sequence[Node], name_of: Callable[[Node], str | None]) -> "Program":
        """`name_of` names each node that is read and not computed, as operands and constants are."""
        nodes = in_order(roots, lambda node: name_of(node) is not None)
        positions = {node: position for position, node in enumerate(nodes)}

        def instruction(node: Node) -> Instruction:
            dtype = dtypes.name_of(node.dtype)
            if (name := name_of(node)) or node.op in ("element", "row", "constant"):
                return Instruction("read", (), dtype, name or node.label)
            return Instruction(node.op, tuple(positions[arg] for arg in node.args), dtype, node.label)

        return cls(tuple(map(instruction, nodes)), tuple(positions[root] for root in roots))

    @property
    def reads(self) -> set[str]:
        return {instruction.label for instruction in self.instructions if instruction.op == "read"}

    @property
    def cost(self) -> float:
        """In exponentials."""
        return sum(_COSTS.get(instruction.op, 1) for instruction in self.instructions) / _COSTS["exp"]

    def nodes(self) -> list[Node]:
        """Its results as a graph again, with "read" for the op of each leaf that is not a literal."""
        nodes: list[Node] = []
        for op, positions, dtype, label in self.instructions:
            nodes.append(Node(op, [nodes[position] for position in positions], np.dtype(dtype), label))
        return [nodes[position] for position in self.results]

    def emit(self, read: Callable[[str], Value]) -> Vectors:
        values: list[Value] = []
        for op, positions, dtype_name, label in self.instructions:
            args, dtype = [values[position] for position in positions], np.dtype(dtype_name)
            if op == "literal":
                values.append(simd.constant(parse(label, dtype), dtype))
            elif op in ("read", "cast"):
                values.append(_converted(args[0] if args else read(label), dtype))
            elif op == "round":
                half = dtypes.from_any(label)
                values.append(target().widen_half(target().round_to_half(args[0], half), half))
            else:
                values.append(INSTRUCTIONS[op](*args))
        return tuple(values[position] for position in self.results)


def _converted(value: Value, dtype: np.dtype) -> Value:
    """A float is converted as a signed integer, which must be wide enough for an unsigned one's range."""
    if value.dtype.kind == "f" and dtype == dtypes.UINT64:
        is_high = value >= 2.0**63
        return simd.where(is_high, value - 2.0**64, value).astype(dtypes.INT64).astype(dtype)
    if value.dtype.kind == "f" and dtype.kind in "iu" and dtype != dtypes.INT32:
        value = value.astype(dtypes.INT32 if dtype.itemsize < 4 else dtypes.INT64)
    return value.astype(dtype)
