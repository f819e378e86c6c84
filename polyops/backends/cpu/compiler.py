"""Compiles CPU kernels to object code with numba. Imported only when the disk cache lacks one."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir

from polyops.lanes.bridge import JobType


def object_code(function: Callable[..., Any], job_class: type, spec: Any) -> bytes:
    """The entry point's name, a newline, and the code of a C function of four int64 arguments."""
    signature = numba.void(JobType((job_class, spec), ir.IntType(64)), numba.int64, numba.int64, numba.int64)
    # Inlined into its C wrapper, it is seen never to raise, and so the code needs nothing of numba's to run.
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True, _nrt=False)(function)
    _, _, (code, _) = compiled._library.serialize_using_object_code()
    return compiled.native_name.encode() + b"\n" + code
