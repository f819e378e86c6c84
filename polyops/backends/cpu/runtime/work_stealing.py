"""How threads share a posted kernel's tasks. Compiled, so that nobody holds the GIL meanwhile."""

import sys
import time
from typing import Any

from llvmlite import ir

from polyops.backends.cpu import machine
from polyops.backends.cpu.kernels.intrinsics import inlined, intrinsic
from polyops.backends.cpu.runtime import task_queue
from polyops.backends.cpu.runtime.task_queue import CALLERS, CLAIMS, GENERATION, INSIDE, KERNEL, LINE, TASKS, THREADS
from polyops.codegen.simd import Value
from polyops.codegen.simd.target import builder
from polyops.core.dtypes import FLOAT64, INT32, INT64

_I32, _I64 = ir.IntType(32), ir.IntType(64)
# Nanoseconds for which a worker waits before it sleeps: enough to bridge the Python between two calls.
PATIENCE = 300_000
# After this many, a waiting thread offers its core to any other that wants it, such as a BLAS's in the next product.
YIELDS_AFTER = 5_000


class TaskQueue:
    """Stands in for the emitter: these functions take the queue's address where a kernel takes its params."""

    target = machine.CpuTarget()

    def __init__(self, key: None, address: ir.Value) -> None:
        self.address = Value(address, INT64)

    def field(self, position: Value) -> ir.Value:
        return machine.pointer(self.address + 8 * position, _I64)


EMITTER = TaskQueue


@intrinsic
def read(queue: TaskQueue, position: Value) -> Value:
    return Value(builder().load_atomic(queue.field(position), "seq_cst", 8), INT64)


@intrinsic
def write(queue: TaskQueue, position: Value, value: Value) -> None:
    builder().store_atomic(value.llvm, queue.field(position), "release", 8)


@intrinsic
def fetch_add(queue: TaskQueue, position: Value, amount: Value) -> Value:
    return Value(builder().atomic_rmw("add", queue.field(position), amount.llvm, "seq_cst"), INT64)


@intrinsic
def entry(queue: TaskQueue, address: Value, position: Value) -> Value:
    return machine.load(INT64, address + 8 * position)


@intrinsic
def run(queue: TaskQueue, kernel: Value, *arguments: Value) -> None:
    machine.call_kernel(kernel, *arguments)


@intrinsic
def pause(queue: TaskQueue) -> None:
    if machine.IS_X86:
        machine.call("llvm.x86.sse2.pause", ir.VoidType())
    else:
        # Arm's `yield` does nothing on most cores. An instruction barrier takes about as long as x86's pause.
        machine.call("llvm.aarch64.isb", ir.VoidType(), _I32(15))


@intrinsic
def yield_core(queue: TaskQueue) -> None:
    machine.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", _I32)


@intrinsic
def member_number(queue: TaskQueue, omp_get_thread_num: Value) -> Value:
    function = machine.pointer(omp_get_thread_num, ir.FunctionType(_I32, []))
    return Value(builder().call(function, []), INT32).astype(INT64)


@intrinsic
def address_of(queue: TaskQueue) -> Value:
    return queue.address


def on_stack(kind: ir.Type, count: int = 1) -> ir.Value:
    with builder().goto_entry_block():
        return builder().alloca(kind, count)


@intrinsic
def nanoseconds(queue: TaskQueue) -> Value:
    if sys.platform == "win32":
        machine.call("QueryPerformanceCounter", _I32, ticks := on_stack(_I64))
        machine.call("QueryPerformanceFrequency", _I32, frequency := on_stack(_I64))
        count, per_second = (Value(builder().load(one), INT64).astype(FLOAT64) for one in (ticks, frequency))
        return (count / per_second * 1e9).astype(INT64)
    timespec = on_stack(_I64, 2)
    machine.call("clock_gettime", _I32, _I32(time.CLOCK_MONOTONIC), timespec)
    seconds, rest = (Value(builder().load(builder().gep(timespec, [_I32(field)])), INT64) for field in range(2))
    return seconds * 1_000_000_000 + rest


@intrinsic
def float_mode(queue: TaskQueue) -> Value:
    if not machine.IS_X86:
        return Value(machine.call("llvm.aarch64.get.fpcr", _I64), INT64)
    machine.call("llvm.x86.sse.stmxcsr", ir.VoidType(), word := on_stack(_I32))
    return Value(builder().load(word), INT32).astype(INT64)


@intrinsic
def set_float_mode(queue: TaskQueue, mode: Value) -> None:
    if machine.IS_X86:
        builder().store(mode.astype(INT32).llvm, word := on_stack(_I32))
        machine.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), word)
    else:
        machine.call("llvm.aarch64.set.fpcr", ir.VoidType(), mode.llvm)


@inlined
def spin(queue: Any, since: int) -> None:
    if nanoseconds(queue) - since < YIELDS_AFTER:
        pause(queue)
    else:
        yield_core(queue)


@inlined
def take_tasks(queue: Any, thread: int, scratch: int) -> None:
    """Its own share first, which its cache may still hold; then whatever slower threads have left."""
    kernel, params, threads = read(queue, KERNEL), read(queue, task_queue.PARAMS), read(queue, THREADS)
    tasks, grain = read(queue, TASKS), read(queue, task_queue.GRAIN)
    scratch = read(queue, task_queue.SHARED_SCRATCH) or scratch
    for offset in range(threads if thread < threads else 0):
        owner = (thread + offset) % threads
        start, stop = tasks * owner // threads, tasks * (owner + 1) // threads
        while start + read(queue, CLAIMS + owner * LINE) < stop:
            first = start + fetch_add(queue, CLAIMS + owner * LINE, grain)
            if first < stop:
                run(queue, kernel, params, first, min(first + grain, stop), scratch)


@inlined
def assist(queue: Any, thread: int, scratch: int) -> None:
    """Takes tasks in the caller's floating-point mode. The thread may be another library's, so it gets its own back."""
    own_mode = float_mode(queue)
    set_float_mode(queue, read(queue, task_queue.FLOAT_MODE))
    take_tasks(queue, thread, scratch)
    set_float_mode(queue, own_mode)


def lead(queue: Any, posting: int, params: int, scratch: int) -> None:
    """Posts a kernel and works on it. In our own pool it waits only for tasks under way, never for a sleeper."""
    if fetch_add(queue, CALLERS, 1):  # another Python thread has the workers, and they have the cores
        fetch_add(queue, CALLERS, -1)
        memory = entry(queue, posting, task_queue.SHARED_SCRATCH) or scratch
        run(queue, entry(queue, posting, KERNEL), params, 0, entry(queue, posting, TASKS), memory)
        return
    write(queue, task_queue.FLOAT_MODE, float_mode(queue))
    for field in range(KERNEL, task_queue.SHARED_SCRATCH + 1):
        write(queue, field, entry(queue, posting, field))
    write(queue, task_queue.PARAMS, params)
    for thread in range(read(queue, THREADS)):
        write(queue, CLAIMS + thread * LINE, 0)
    gomp_parallel = read(queue, task_queue.GOMP_PARALLEL)
    if gomp_parallel:
        # A count of 0 asks for the whole team. Asked for fewer, GNU OpenMP would end the rest and start them again.
        run(queue, gomp_parallel, read(queue, task_queue.MEMBER), address_of(queue), 0, 0)
    else:
        fetch_add(queue, GENERATION, 1)
        take_tasks(queue, 0, scratch)
        fetch_add(queue, GENERATION, 1)
        worked_at = nanoseconds(queue)
        while read(queue, INSIDE):
            spin(queue, worked_at)
    fetch_add(queue, CALLERS, -1)


def member(queue: Any, unset_1: int, unset_2: int, unset_3: int) -> None:
    """What each thread of an OpenMP team runs, the caller among them. OpenMP passes only the first argument."""
    thread = member_number(queue, read(queue, task_queue.OMP_GET_THREAD_NUM))
    if thread < read(queue, THREADS):
        assist(queue, thread, read(queue, task_queue.MEMBER_SCRATCH + thread * LINE))


def follow(queue: Any, thread: int, scratch: int, unused: int) -> None:
    """Helps with each kernel posted, and returns when none has come for a while."""
    done, idle_since = -1, nanoseconds(queue)
    worked_at = now = idle_since
    while now - idle_since < PATIENCE:
        generation = read(queue, GENERATION)
        if generation & 1 and generation != done and thread < read(queue, THREADS):
            fetch_add(queue, INSIDE, 1)
            if read(queue, GENERATION) == generation:
                assist(queue, thread, scratch)
            fetch_add(queue, INSIDE, -1)
            done, worked_at = generation, nanoseconds(queue)
        else:
            spin(queue, worked_at)
        now = nanoseconds(queue)
        if generation == done:  # waiting for another thread's last task is not idleness
            idle_since = now
