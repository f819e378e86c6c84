"""Prepares the CUDA kernels for a problem."""

import functools
import importlib
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from polyops.arrays.library import Library
from polyops.backends import column_sums
from polyops.backends.cuda import probe
from polyops.backends.cuda.key import KernelKey
from polyops.backends.cuda.runtime import driver
from polyops.backends.cuda.runtime.driver import Runner
from polyops.backends.cuda.schedule import Grid, Schedule, schedule_for
from polyops.backends.cuda.tuning.config import MAX_CLUSTER, Arch
from polyops.codegen import disk_cache
from polyops.codegen.layout import Pack, packer
from polyops.codegen.loop_nest import LoopNest, address_param, nest_for
from polyops.core.dtypes import UINT8
from polyops.core.launches import of_steps
from polyops.core.loading import protected
from polyops.core.problem import Problem
from polyops.core.registry import Launch
from polyops.core.symbolic import per_shape


def machine_code(key: KernelKey) -> bytes:
    def compile_kernel() -> bytes:
        from polyops.backends.cuda.runtime import compiler

        module = importlib.import_module(f"polyops.backends.cuda.kernels.{key.kernel}")
        return compiler.cubin(getattr(module, key.kernel), key)

    description = f"{key!r} {probe.toolkit_versions()}"
    return protected(disk_cache.cached, description, ("numba", "numba-cuda", "cuda-bindings"), compile_kernel, bytes)


@functools.cache
def loaded_kernel(key: KernelKey, ordinal: int) -> int:
    name, code = machine_code(key).split(b"\n", 1)
    return driver.load_kernel(ordinal, code, name, key.group.max_blocks > 1)


def arch_of(ordinal: int) -> Arch:
    capability = driver.capability(ordinal)
    sizes = (driver.attribute(ordinal, name) for name in ("MULTIPROCESSOR_COUNT", "L2_CACHE_SIZE"))
    return Arch(capability, MAX_CLUSTER if capability >= (9, 0) else 1, *sizes)


def _fits(grid: Grid, ordinal: int) -> bool:
    fits = functools.partial(driver.cluster_fits, ordinal, loaded_kernel(grid.key, ordinal))
    # The kernel's largest cluster usually fits, and then no size needs a trace of its own.
    if fits(grid.key.max_threads, grid.key.group.max_blocks):
        return True
    return fits(operator.index(math.prod(grid.block)), operator.index(grid.cluster))


def _schedule_that_fits(nest: LoopNest, ordinal: int, misaligned: frozenset[str]) -> Schedule | None:
    arch = arch_of(ordinal)
    while found := schedule_for(nest, arch, misaligned):
        unfit = [grid.cluster for grid in found.grids if grid.cluster > 1 and not _fits(grid, ordinal)]
        if not unfit:
            break
        arch = arch._replace(max_blocks=min(unfit) // 2)
    return found


def _runner(grid: Grid, ordinal: int, library: Library) -> Runner:
    if library.recorder:
        return library.recorder.on_grid(grid)
    on_grid = per_shape(driver.launcher(ordinal, loaded_kernel(grid.key, ordinal)))
    return on_grid(grid.fixed, grid.blocks, grid.block, grid.cluster, grid.overlaps)


@per_shape
def _in_stages(kernels: Sequence[Runner], allocate: Callable[[], Any], address: Callable[[Any], int]) -> Runner:
    def run(arguments: bytes, stream: int) -> None:
        workspace = allocate()  # its pool hands it out again only to later work on this stream
        arguments += struct.pack("q", address(workspace))
        for kernel in kernels:
            kernel(arguments, stream)

    return run


@per_shape
def _launch(run: Runner, pack: Pack, current_stream: Callable[[], int]) -> Launch:
    return lambda arrays, scalars: run(pack(arrays, scalars), current_stream())


def prepare(problem: Problem, library: Library, device: str) -> Launch:
    nest = column_sums.banded_nest(problem) if column_sums.are_in(problem) else nest_for(problem)
    ordinal = int(device.partition(":")[2])
    if not (found := _schedule_that_fits(nest, ordinal, frozenset(map(address_param, problem.misaligned)))):
        return of_steps(problem, problem.rounds(), library, device, prepare)
    run, *later = kernels = [_runner(grid, ordinal, library) for grid in found.grids]
    if later:
        run = _in_stages(kernels, library.allocator((found.workspace_bytes,), UINT8, device), library.address)
    launch = _launch(run, packer(nest, library.address), library.stream_getter(device))
    if nest.column_results:
        return column_sums.with_totals(problem, library, device, prepare, launch, found.grids[0].blocks)
    return launch
