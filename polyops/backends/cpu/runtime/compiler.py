"""Compiles CPU kernels to object code with numba. Imported only when the disk cache lacks one."""

import importlib
from typing import Any

import numba
from llvmlite import ir

from polyops.backends.cpu.kernels.bands import in_bands
from polyops.backends.cpu.kernels.emitter import CpuEmitter
from polyops.backends.cpu.kernels.rounds import with_earlier_rounds
from polyops.backends.cpu.schedule.runs import KernelKey
from polyops.codegen.simd.bridge import EmitterType
from polyops.core.problem import Role


def object_code(module_name: str, function_name: str, key: Any) -> bytes:
    """The entry point's name, a newline, and the code of a C function of four int64 arguments."""
    package = "" if module_name.startswith("polyops.") else "polyops.backends.cpu."
    module = importlib.import_module(package + module_name)
    function = getattr(module, function_name)
    if isinstance(key, KernelKey) and key.layout.formula.earlier_rounds:
        function = with_earlier_rounds(function, len(key.layout.formula.earlier_rounds))
    if isinstance(key, KernelKey) and any(operand.role is Role.COLUMN for operand in key.layout.operands):
        function = in_bands(function)
    emitter = EmitterType((getattr(module, "EMITTER", CpuEmitter), key), ir.IntType(64))
    returned = numba.int64 if function.__annotations__.get("return") is int else numba.void
    signature = returned(emitter, numba.int64, numba.int64, numba.int64)
    # Inlined into its C wrapper, it is seen never to raise, and so the code needs nothing of numba's to run.
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True, _nrt=False)(function)
    _, _, (code, _) = compiled._library.serialize_using_object_code()
    return compiled.native_name.encode() + b"\n" + code
