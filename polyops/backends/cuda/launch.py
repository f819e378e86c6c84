"""Prepares the CUDA kernels for a problem."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from polyops.arrays.library import Library
from polyops.backends import disk_cache
from polyops.backends.cuda import driver
from polyops.backends.cuda.grids import Grid
from polyops.backends.cuda.schedules import Plan, plan_for
from polyops.backends.cuda.spec import ACCESS_BYTES, CudaSpec
from polyops.backends.cuda.teams import CLUSTER, Chip
from polyops.backends.spec import packer
from polyops.backends.work import Work, work_for
from polyops.dtypes import UINT8
from polyops.problem import Problem
from polyops.registry import Launch


def machine_code(spec: CudaSpec) -> bytes:
    def compile_kernel() -> bytes:
        from polyops.backends.cuda import compiler, kernels, stranding, weaving

        module = {"woven": weaving, "stranded": stranding}.get(spec.kernel, kernels)
        return compiler.cubin(getattr(module, spec.kernel), spec)

    return disk_cache.cached(repr(spec), ("numba", "numba-cuda", "cuda-bindings"), compile_kernel)


@functools.cache
def _function(spec: CudaSpec, ordinal: int) -> int:
    name, code = machine_code(spec).split(b"\n", 1)
    return driver.load_kernel(ordinal, code, name, spec.team.many_blocks)


def chip_of(ordinal: int) -> Chip:
    capability = driver.capability(ordinal)
    return Chip(capability, CLUSTER if capability >= (9, 0) else 1)


def _kernel_launch(grid: Grid, ordinal: int) -> driver.KernelLaunch:
    function = _function(grid.spec, ordinal)
    return driver.KernelLaunch(ordinal, function, grid.blocks, grid.block, grid.cluster, grid.overlaps)


def _plan_that_fits(work: Work, ordinal: int, misaligned: frozenset[str]) -> Plan:
    chip = chip_of(ordinal)
    while (last := (plan := plan_for(work, chip, misaligned)).grids[-1]).cluster > 1:
        if _kernel_launch(last, ordinal).fits():
            break
        chip = chip._replace(most_blocks=last.cluster // 2)
    return plan


def _runner(plan: Plan, library: Library, device: str, ordinal: int) -> Callable[[bytes, int], None]:
    """A function of the call's packed arguments and its stream."""
    kernels = [_kernel_launch(grid, ordinal).bound(grid.binding.fixed) for grid in plan.grids]
    if len(kernels) == 1:
        return kernels[0]

    def run_each(arguments: bytes, stream: int) -> None:
        for kernel in kernels:
            kernel(arguments, stream)

    if not plan.workspace_bytes:
        return run_each
    allocate = library.allocator((plan.workspace_bytes,), UINT8, device)

    def run(arguments: bytes, stream: int) -> None:
        workspace = allocate()  # its pool hands it out again only to later work on this stream
        run_each(arguments + struct.pack("q", library.address(workspace)), stream)

    return run


def prepare(problem: Problem, library: Library, device: str) -> Launch:
    work, ordinal = work_for(problem), int(device.partition(":")[2])
    address, current_stream, pack = library.address, library.stream_getter(device), packer(work)

    @functools.cache
    def runner(misaligned: frozenset[str]) -> Callable[[bytes, int], None]:
        return _runner(_plan_that_fits(work, ordinal, misaligned), library, device, ordinal)

    aligned = runner(frozenset())

    def launch(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        addresses, run = [*map(address, arrays)], aligned
        if math.gcd(ACCESS_BYTES, *addresses) != ACCESS_BYTES:
            pairs = zip(work.arguments, addresses, strict=False)
            run = runner(frozenset(name for name, at in pairs if at % ACCESS_BYTES))
        run(pack(*addresses, *scalars), current_stream())

    return launch
