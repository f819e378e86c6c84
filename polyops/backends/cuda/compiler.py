"""All that touches numba.cuda's compiler. It needs no GPU, and is imported only when the disk cache lacks a kernel."""

import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from llvmlite import ir

from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.spec import CudaSpec

# numba-cuda 0.30 reads this name on import, and NumPy 2.5 removed it.
with mock.patch.object(np, "row_stack", np.vstack, create=True):
    import numba.cuda.np.arrayobj
    from numba.cuda import extending, models

from polyops.lanes.bridge import JobType, step_decorator

step = step_decorator(extending, models)


def cubin(kernel: Callable[..., Any], spec: CudaSpec) -> bytes:
    """The entry point's name, a newline, and machine code. PTX from a new compiler fails on an old driver."""
    job = JobType((CudaJob, spec), ir.LiteralStructType([ir.IntType(64)] * len(spec.layout.words)))
    bounds = (spec.most_threads, max(spec.team.resident_threads // spec.most_threads, 1))
    code, _ = numba.cuda.compile(
        kernel, numba.void(job), device=False, abi="numba", cc=spec.capability, launch_bounds=bounds
    )
    (name,) = re.findall(r"\.entry (\w+)", code)
    options = LinkerOptions(arch="sm_{}{}".format(*spec.capability))
    return name.encode() + b"\n" + bytes(Linker(ObjectCode.from_ptx(code.encode()), options=options).link("cubin").code)
