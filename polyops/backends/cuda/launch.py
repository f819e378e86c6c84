"""Prepares the CUDA kernels for a problem."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from polyops.arrays.library import Library
from polyops.backends import disk_cache
from polyops.backends.cuda import driver
from polyops.backends.cuda.schedules import MOST_BLOCKS, Chip, CudaSpec, Grid, plan_for
from polyops.backends.work import work_for
from polyops.dtypes import UINT8
from polyops.problem import Problem
from polyops.registry import Launch

_ALIGNMENT = 16


def machine_code(spec: CudaSpec) -> bytes:
    def compile_kernel() -> bytes:
        from polyops.backends.cuda import compiler, kernels

        return compiler.cubin(getattr(kernels, spec.kernel), spec)

    return disk_cache.cached(repr(spec), ("numba", "numba-cuda", "cuda-bindings"), compile_kernel)


@functools.cache
def _function(spec: CudaSpec, ordinal: int) -> int:
    name, code = machine_code(spec).split(b"\n", 1)
    return driver.load_kernel(ordinal, code, name, spec.team.many_blocks)


def chip_of(ordinal: int) -> Chip:
    capability = driver.gpu(ordinal).capability
    return Chip(capability, MOST_BLOCKS if capability >= (9, 0) else 1)


def _kernel_launch(grid: Grid, ordinal: int) -> driver.KernelLaunch:
    return driver.KernelLaunch(
        _function(grid.spec, ordinal), grid.blocks, grid.block, grid.cluster, grid.spec.overlaps_launch
    )


def prepare(problem: Problem, library: Library, device: str) -> Launch:
    work, ordinal = work_for(problem), int(device.partition(":")[2])
    address, current_stream = library.address, library.stream_getter(device)

    @functools.cache
    def runner(misaligned: tuple[bool, ...]) -> Callable[..., None]:
        names = frozenset(name for name, is_off in zip(work.arguments, misaligned, strict=False) if is_off)
        chip = chip_of(ordinal)
        while True:
            plan = plan_for(work, chip, names)
            launches = [(_kernel_launch(grid, ordinal), grid.binding.fixed) for grid in plan.grids]
            cluster = plan.grids[0].cluster
            if cluster == 1 or driver.in_context(ordinal, launches[0][0].fits)():
                break
            chip = chip._replace(most_blocks=cluster // 2)
        pack = struct.Struct(plan.grids[0].binding.call_format).pack
        allocate = library.allocator((plan.workspace_bytes,), UINT8, device) if plan.workspace_bytes else None

        def run(*arguments: Any) -> None:
            # The library's pool hands the workspace out again only to later work on this stream.
            workspace = allocate() if allocate else None
            words, stream = (
                pack(*arguments, address(workspace)) if allocate else pack(*arguments),
                current_stream(),
            )
            for kernel, fixed in launches:
                kernel(words + fixed, stream)

        return driver.in_context(ordinal, run)

    def launch(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        addresses = list(map(address, arrays))
        aligned = not functools.reduce(operator.or_, addresses) % _ALIGNMENT
        runner(() if aligned else tuple(bool(one % _ALIGNMENT) for one in addresses))(*addresses, *scalars)

    return launch
