"""Intrinsics that the CPU kernels share. A row here may be one row, or a row per lane."""

from typing import Any

from numba import extending, njit
from numba.core import datamodel

from polyops.backends.cpu.kernels.emitter import CpuEmitter, reload, spill
from polyops.codegen.emitter import Row, State, add
from polyops.codegen.formula import Vectors
from polyops.codegen.simd import Value, constant
from polyops.codegen.simd.bridge import intrinsic_decorator
from polyops.codegen.stages import wide
from polyops.core.dtypes import BOOL

intrinsic = intrinsic_decorator(extending, datamodel.models)
inlined = njit(inline="always")  # for a loop that kernels share
# For a whole kernel inside another. LLVM inlines it, since numba's time for that grows with the square of the size.
nested = njit(forceinline=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic
def lanes(emitter: CpuEmitter) -> Value:
    return constant(emitter.lanes)


@intrinsic
def has_maxima(emitter: CpuEmitter) -> Value:
    return constant(emitter.formula.max_count > 0, BOOL)


@intrinsic
def has_sums(emitter: CpuEmitter) -> Value:
    return constant(emitter.formula.sum_count > 0, BOOL)


@intrinsic
def has_outputs(emitter: CpuEmitter) -> Value:
    return constant(bool(emitter.outputs or emitter.column_results), BOOL)


@intrinsic
def identity(emitter: CpuEmitter) -> State:
    return emitter.identity(emitter.lanes)


@intrinsic
def plus(emitter: CpuEmitter, first: Vectors, second: Vectors) -> Vectors:
    return add(first, second)


def widened(sums: Vectors) -> Vectors:
    return tuple(value.astype(wide(value.dtype)) for value in sums)


@intrinsic
def finish(emitter: CpuEmitter, row: Row, state: State, writes: Value | None = None) -> Row:
    finished = emitter.finish(row, state)
    emitter.write_row_results(finished, writes)
    return finished


@intrinsic
def keep(emitter: CpuEmitter, address: Value, values: Any) -> None:
    spill(address, values)


@intrinsic
def recall(emitter: CpuEmitter, address: Value, like: Any) -> Any:
    return reload(address, like)


write_outputs = intrinsic(CpuEmitter.write_outputs)
