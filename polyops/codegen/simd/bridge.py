"""Lets a numba kernel call a Python function of `Value`s as an intrinsic.

Kernels keep the loops. An intrinsic has none, so it needs none of numba's type inference, which is where
compile time goes: its result type is found by running it once on a scratch builder, unless it returns None.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from polyops.codegen.simd.target import emitting
from polyops.codegen.simd.value import Value, llvm_type
from polyops.core.dtypes import BOOL, INT64


@dataclass(frozen=True)
class _Leaf:
    dtype: np.dtype
    lanes: int


@dataclass(frozen=True)
class _Node:
    kind: type  # tuple, dict, NoneType or a dataclass
    names: tuple[str, ...]
    children: tuple["_Leaf | _Node", ...]


def flatten(tree: Any) -> tuple[list[Value], _Leaf | _Node]:
    """The values in nested tuples, dicts and dataclasses, and the structure that `unflatten` needs."""
    if isinstance(tree, Value):
        return [tree], _Leaf(tree.dtype, tree.lanes)
    named = vars(tree) if dataclasses.is_dataclass(tree) else tree if isinstance(tree, dict) else {}
    parts = [flatten(child) for child in (tree if isinstance(tree, tuple) else named.values())]
    leaves = [leaf for child_leaves, _ in parts for leaf in child_leaves]
    return leaves, _Node(type(tree), tuple(named), tuple(structure for _, structure in parts))


def unflatten(structure: _Leaf | _Node, leaves: Iterator[ir.Value]) -> Any:
    if isinstance(structure, _Leaf):
        return Value(next(leaves), structure.dtype, structure.lanes)
    children = tuple(unflatten(child, leaves) for child in structure.children)
    return children if structure.kind is tuple else structure.kind(**dict(zip(structure.names, children, strict=True)))


class Opaque(types.Type):
    """What a kernel hands from one intrinsic to another without looking inside."""

    def __init__(self, meaning: Any, llvm: ir.Type) -> None:
        self.meaning, self.llvm = meaning, llvm
        super().__init__(f"{type(self).__name__}{hash(meaning) & 0xFFFFFFFFFFFF:x}")

    @property
    def key(self) -> Any:
        return self.meaning


class Bundle(Opaque):
    """Any nest of values."""


class EmitterType(Opaque):
    """A kernel's first argument. Its meaning is an emitter's class and a kernel key, from which emitters are made."""


def _type_of(result: Any) -> types.Type:
    if result is None:
        return types.none
    if isinstance(result, tuple) and result:
        return types.BaseTuple.from_types([_type_of(item) for item in result])
    if isinstance(result, Value) and result.lanes == 1 and result.dtype in (INT64, BOOL):
        return types.int64 if result.dtype == INT64 else types.boolean
    leaves, structure = flatten(result)
    return Bundle(structure, ir.LiteralStructType([leaf.llvm.type for leaf in leaves]))


def _llvm_type_of(kind: types.Type) -> ir.Type:
    if isinstance(kind, types.BaseTuple):
        return ir.LiteralStructType([_llvm_type_of(item) for item in kind])
    return kind.llvm if isinstance(kind, Opaque) else llvm_type(BOOL if kind == types.boolean else INT64)


def _to_python(builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Any:
    if isinstance(kind, EmitterType):
        emitter_class, key = kind.meaning
        return emitter_class(key, value)
    if isinstance(kind, Bundle):
        return unflatten(kind.meaning, (builder.extract_value(value, i) for i in range(len(kind.llvm))))
    if isinstance(kind, types.BaseTuple):
        return tuple(_to_python(builder, item, builder.extract_value(value, i)) for i, item in enumerate(kind))
    return Value(value, BOOL if kind == types.boolean else INT64)


def _to_numba(context: Any, builder: ir.IRBuilder, kind: types.Type, result: Any) -> ir.Value:
    if result is None:
        return context.get_dummy_value()
    if isinstance(kind, types.BaseTuple):
        items = [_to_numba(context, builder, *pair) for pair in zip(kind, result, strict=True)]
        return context.make_tuple(builder, kind, items)
    if not isinstance(kind, Bundle):
        return result.llvm
    packed = kind.llvm(ir.Undefined)
    for position, leaf in enumerate(flatten(result)[0]):
        packed = builder.insert_value(packed, leaf.llvm, position)
    return packed


def intrinsic_decorator(extending: Any, models: Any) -> Callable[[Callable[..., Any]], Any]:
    """The `@intrinsic` decorator for one numba target. An intrinsic's first argument is the emitter."""
    for opaque in (Bundle, EmitterType):
        extending.register_model(opaque)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))

    def intrinsic(function: Callable[..., Any]) -> Any:
        def run(builder: ir.IRBuilder, kinds: types.BaseTuple, arguments: ir.Value) -> Any:
            emitter, *rest = _to_python(builder, kinds, arguments)
            with emitting(builder, emitter.target):
                return function(emitter, *rest)

        @functools.lru_cache(maxsize=16)
        def result_type(kinds: types.BaseTuple) -> types.Type:
            if function.__annotations__.get("return", ...) is None:  # often the longest, such as a pass that stores
                return types.none
            scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [_llvm_type_of(kinds)]), "scratch")
            return _type_of(run(ir.IRBuilder(scratch.append_basic_block()), kinds, scratch.args[0]))

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            result = run(builder, signature.args[0], arguments[0])
            return _to_numba(context, builder, signature.return_type, result)

        def typer(typing_context: Any, *arguments: types.Type) -> Any:
            kinds = types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments])
            return result_type(kinds)(kinds), lower

        typer.__name__ = function.__name__
        return extending.intrinsic(typer)

    return intrinsic
