"""Prepares the CPU kernels for a problem."""

import ctypes
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from polyops.arrays import host_memory
from polyops.arrays.library import Library
from polyops.backends import column_sums
from polyops.backends.cpu.runtime import loader, pool
from polyops.backends.cpu.schedule import fuses_rounds, hoisting, schedule_for
from polyops.backends.cpu.schedule.runs import Run, Schedule
from polyops.codegen.layout import Pack, packer
from polyops.codegen.loop_nest import LoopNest, nest_for
from polyops.core.dtypes import UINT8
from polyops.core.launches import of_steps
from polyops.core.problem import Problem
from polyops.core.registry import Launch
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import larger, per_shape, smaller

# Elements that repay one more thread, and that a thread claims at once, if each is four bytes to read and no more.
_ELEMENTS_PER_THREAD = 1 << 15
_ELEMENTS_PER_CLAIM = 1 << 15
_ELEMENTS_PER_WAKE = 1 << 19  # waking a sleeping thread costs the caller a system call


def _effort(nest: LoopNest, run: Run) -> int:
    moved = sum(view.itemsize for view in nest.elements) // 4
    computed = nest.formula.dtype.itemsize if nest.formula.is_costly or nest.formula.draws else 1
    return run.elements * (max(moved, computed) + (run.packing is not None))


def _on_threads(
    kernel: Callable[..., None], tasks: int, effort: int, thread_limit: int, library: Library
) -> pool.Runner:
    runners = library.recorder or pool
    count = smaller(smaller(thread_limit, tasks), effort // _ELEMENTS_PER_THREAD)
    if count < 2:
        return per_shape(runners.alone)(kernel, tasks)
    claims = smaller(larger(effort // _ELEMENTS_PER_CLAIM, count), 16 * count)
    grain, most_woken = ceil_div(tasks, claims), ceil_div(effort, _ELEMENTS_PER_WAKE)
    return per_shape(runners.shared)(kernel, tasks, grain, count, most_woken, library.openmp_user)


@per_shape
def _through_pack(run_pack: pool.Runner, wrapped: int, fixed: bytes) -> pool.Runner:
    addresses = struct.Struct("2q").pack
    return lambda params, shared: run_pack(addresses(wrapped, shared) + fixed + params, 0)


def _runner(run: Run, effort: int, thread_limit: int, library: Library) -> pool.Runner:
    kernel = loader.load(f"kernels.{run.key.kernel}", "kernel", run.key)
    if run.packing is None:
        return _on_threads(kernel, run.tasks, effort, thread_limit, library)
    packing_kernel = loader.load("kernels.pack", "kernel", run.packing.key)
    run_pack = _on_threads(packing_kernel, run.tasks, effort, thread_limit, library)
    return _through_pack(run_pack, (library.recorder or loader).address_of(kernel), run.packing.fixed)


@per_shape
def _direct_launch(kernel: Callable[..., None], pack: Pack, fixed: bytes, tasks: int) -> Launch:
    """For one run on one thread, where each further Python call would be a tenth of the time."""
    count, scratch = ctypes.c_int64(tasks), pool.scratch
    return lambda arrays, scalars: kernel(pack(arrays, scalars) + fixed, None, count, scratch.pointer)


@per_shape
def _single_launch(runner: pool.Runner, pack: Pack, fixed: bytes) -> Launch:
    return lambda arrays, scalars: runner(pack(arrays, scalars) + fixed, 0)


@per_shape
def _staged_launch(
    stages: list[tuple[pool.Runner, bytes, bool]], pack: Pack, workspace_bytes: int, heap: Any
) -> Launch:
    def launch(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        memory = heap.empty((workspace_bytes,), UINT8)
        workspace, arguments = heap.address_of(memory), pack(arrays, scalars)
        for runner, fixed, shares_scratch in stages:
            if shares_scratch:
                runner(arguments + fixed, workspace)
            else:
                runner(arguments + struct.pack("q", workspace) + fixed, 0)

    return launch


def _launch(nest: LoopNest, schedule: Schedule, thread_limit: int, library: Library, pack: Pack) -> Launch:
    first = schedule.runs[0]
    if schedule.workspace_bytes:
        stages = [
            (_runner(r, _effort(nest, r), thread_limit, library), r.fixed, r.shares_scratch) for r in schedule.runs
        ]
        return _staged_launch(stages, pack, schedule.workspace_bytes, library.recorder or host_memory)
    if thread_limit > 1 or first.packing or library.recorder:
        return _single_launch(_runner(first, _effort(nest, first), thread_limit, library), pack, first.fixed)
    kernel = loader.load(f"kernels.{first.key.kernel}", "kernel", first.key)
    return _direct_launch(kernel, pack, first.fixed, first.tasks)


def _with_column_sums(problem: Problem, library: Library, device: str) -> Launch:
    nest = column_sums.banded_nest(problem)
    schedule = schedule_for(nest, 1)  # the bands do not depend on the threads
    banded = _launch(nest, schedule, problem.threads, library, packer(nest, library.address))
    return column_sums.with_totals(problem, library, device, prepare, banded, schedule.runs[0].tasks)


def prepare(problem: Problem, library: Library, device: str) -> Launch:
    if steps := hoisting.steps(problem):
        return of_steps(problem, steps, library, device, prepare)
    if column_sums.are_in(problem):
        return _with_column_sums(problem, library, device)
    nest = nest_for(problem)
    if nest.formula.earlier_rounds and not fuses_rounds(nest):
        return of_steps(problem, problem.rounds(), library, device, prepare)
    alone, pack = schedule_for(nest, 1), packer(nest, library.address)
    if _effort(nest, alone.runs[0]) < 2 * _ELEMENTS_PER_THREAD or problem.threads == 1:
        return _launch(nest, alone, 1, library, pack)
    return _launch(nest, schedule_for(nest, operator.index(problem.threads)), problem.threads, library, pack)
