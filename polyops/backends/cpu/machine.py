"""Loads, stores and arithmetic as LLVM vector instructions, which LLVM fits to the processor at hand."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from polyops.codegen.simd import Value, constant, fma, halves, where
from polyops.codegen.simd.target import builder
from polyops.codegen.simd.value import llvm_type
from polyops.core.dtypes import BFLOAT16, BOOL, FLOAT32, INT32, INT64, UINT16

IS_X86 = llvm.get_process_triple().startswith("x86_64")


@functools.cache
def processor() -> tuple[str, str]:
    """The name and features of the processor that numba compiles for."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features) + os.environ.get("NUMBA_ENABLE_AVX", "")


def _has_half_instructions() -> bool:
    return not IS_X86 or ("+f16c" in processor()[1] and not processor()[1].endswith("0"))


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def call_kernel(address: Value, *arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
    builder().call(pointer(address, signature), [argument.llvm for argument in arguments])


def pointer(address: Value, pointee: ir.Type) -> ir.Value:
    return builder().inttoptr(address.llvm, pointee.as_pointer())


def load(dtype: np.dtype, address: Value, lanes: int = 1) -> Value:
    return Value(builder().load(pointer(address, llvm_type(dtype, lanes)), align=1), dtype, lanes)


def load_unchanging(address: Value) -> Value:
    """An int64 that nothing writes while the kernel runs, so that its load can leave any loop."""
    value = load(INT64, address)
    value.llvm.set_metadata("invariant.load", builder().module.add_metadata([]))
    return value


def opaque(index: Value) -> Value:
    """The same index, but LLVM no longer knows how it was found, and so cannot find it again inside a loop."""
    signature = ir.FunctionType(index.llvm.type, [index.llvm.type])
    return index.like(builder().asm(signature, "", "=r,0", [index.llvm], side_effect=False))


def store(address: Value, value: Value) -> None:
    builder().store(value.llvm, pointer(address, value.llvm.type), align=1)


def as_bits(conditions: Value) -> Value:
    """An unsigned integer with a bit for each lane."""
    return Value(builder().bitcast(conditions.llvm, ir.IntType(conditions.lanes)), np.dtype(f"uint{conditions.lanes}"))


def prefetch(address: Value, for_writing: bool = False) -> None:
    """Never faults, wherever it points."""
    settings = (constant(setting, INT32).llvm for setting in (for_writing, 3, 1))
    call("llvm.prefetch.p0", ir.VoidType(), pointer(address, ir.IntType(8)), *settings)


def _suffix(value: Value) -> str:
    """How the name of an LLVM intrinsic ends, for floats of this type."""
    return f"v{value.lanes}" * (value.lanes > 1) + f"f{8 * value.dtype.itemsize}"


class CpuTarget:
    has_cheap_branches = True

    def multiply(self, a: Value, b: Value) -> Value:
        return a.like(builder().fmul(a.llvm, b.llvm))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        # fmuladd, not fma: a processor without the instruction must not call a library.
        return a.like(call(f"llvm.fmuladd.{_suffix(a)}", a.llvm.type, a.llvm, b.llvm, c.llvm))

    def maximum(self, a: Value, b: Value, keep_nan: bool) -> Value:
        larger = where(a > b, a, b)  # one instruction, which gives b if either is NaN
        if not keep_nan:
            return larger
        bits = INT32 if a.dtype == FLOAT32 else INT64
        # Asked of `a` alone, LLVM would pack and unpack the answer where `a` was a 16-bit float.
        either_nan = Value(builder().fcmp_unordered("uno", a.llvm, b.llvm), BOOL, a.lanes)
        return (larger.view(bits) | -either_nan.astype(bits)).view(a.dtype)

    def reciprocal(self, value: Value) -> Value:
        return 1 / value

    def quotient(self, a: Value, b: Value) -> Value:
        return a / b

    def sqrt(self, value: Value) -> Value:
        return value.like(call(f"llvm.sqrt.{_suffix(value)}", value.llvm.type, value.llvm))

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        # By pairs of terms, which halves the chain of dependent instructions.
        pairs = [fma(x, odd, even) for even, odd in zip(coefficients[::2], coefficients[1::2], strict=True)]
        square = x * x
        return functools.reduce(lambda higher, pair: fma(higher, square, pair), reversed(pairs))

    def hardware_exp2(self, x: Value, factor: Value | float) -> None:
        return None

    def hardware_log2(self, x: Value) -> None:
        return None

    def widen_half(self, bits: Value, dtype: np.dtype) -> Value:
        if dtype == BFLOAT16:
            return halves.widen_bfloat16(bits)
        if not _has_half_instructions():
            return halves.widen_float16(bits)
        half = builder().bitcast(bits.llvm, _half_type(bits.lanes))
        return Value(builder().fpext(half, llvm_type(FLOAT32, bits.lanes)), FLOAT32, bits.lanes)

    def round_to_half(self, value: Value, dtype: np.dtype) -> Value:
        if dtype == BFLOAT16:
            return halves.round_to_bfloat16(value)
        if not _has_half_instructions():
            return halves.round_to_float16(value)
        half = builder().fptrunc(value.llvm, _half_type(value.lanes))
        return Value(builder().bitcast(half, llvm_type(UINT16, value.lanes)), UINT16, value.lanes)


def _half_type(lanes: int) -> Any:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)
