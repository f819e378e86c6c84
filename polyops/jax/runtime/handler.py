"""The one function that XLA calls, for every op and both devices. It runs a program's launches.

It never takes the GIL: a Python thread may hold that while it waits for the executable. The positions below count
int64 words, in the structs of jaxlib's xla/ffi/api/c_api.h.
"""

import mmap
from typing import Any

from llvmlite import ir

from polyops.backends.cpu import machine
from polyops.backends.cpu.kernels.intrinsics import inlined, intrinsic
from polyops.backends.cpu.runtime import task_queue
from polyops.backends.cpu.runtime.work_stealing import (
    TaskQueue,
    address_of,
    entry,
    float_mode,
    on_stack,
    read,
    run,
    set_float_mode,
)
from polyops.backends.cpu.tuning import LINE_BYTES, SCRATCH_BYTES
from polyops.codegen.simd import Value
from polyops.codegen.simd.target import builder
from polyops.core.dtypes import INT32, INT64
from polyops.jax.runtime import formats

_I32, _I64 = ir.IntType(32), ir.IntType(64)

_EXTENSION, _API, _CONTEXT, _ARGUMENT_COUNT, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 3, 7, 9, 14, 19  # a call frame's
_CREATE_ERROR, _GET_STREAM = 6, 10  # in the API's table
_BUFFER_DATA, _ARRAY_DATA, _METADATA = 3, 2, 3
_VERSION, _TRAITS = 3, 4  # in the metadata
_API_VERSION = 0 | 3 << 32  # 0.3
_COMMAND_BUFFER_COMPATIBLE = 1
_INTERNAL_ERROR = 13
_DEFAULT_FLOAT_MODE = 0x1F80 if machine.IS_X86 else 0

EMITTER = TaskQueue  # any array of int64 that comes as the first argument: a call frame, the state or params


@intrinsic
def store(frame: TaskQueue, address: Value, position: Value, value: Value) -> None:
    machine.store(address + 8 * position, value)


@intrinsic
def exchange(frame: TaskQueue, address: Value, position: Value, value: Value) -> Value:
    return Value(
        builder().atomic_rmw("xchg", machine.pointer(address + 8 * position, _I64), value.llvm, "seq_cst"), INT64
    )


@intrinsic
def state_pointer(frame: TaskQueue) -> Value:
    """The address of a static variable, which holds that of the state."""
    module = builder().module
    if "polyops_state" not in module.globals:
        variable = ir.GlobalVariable(module, _I64, "polyops_state")
        variable.initializer, variable.linkage = _I64(0), "internal"
    return Value(builder().ptrtoint(module.globals["polyops_state"], _I64), INT64)


@intrinsic
def words_on_stack(frame: TaskQueue) -> Value:
    return Value(builder().ptrtoint(on_stack(_I64, formats.MOST_WORDS), _I64), INT64)


def _call(result: ir.Type, function: Value, arguments: tuple[Value, ...]) -> ir.Value:
    signature = ir.FunctionType(result, [_I64] * len(arguments))
    return builder().call(machine.pointer(function, signature), [argument.llvm for argument in arguments])


@intrinsic
def call_xla(frame: TaskQueue, function: Value, arguments: Value) -> Value:
    """An error, or 0."""
    return Value(_call(_I64, function, (arguments,)), INT64)


@intrinsic
def call_driver(frame: TaskQueue, function: Value, *arguments: Value) -> Value:
    """A CUresult."""
    return Value(_call(_I32, function, arguments), INT32).astype(INT64)


@intrinsic
def ring(frame: TaskQueue, doorbell: Value) -> None:
    machine.call("PyThread_release_lock", ir.VoidType(), doorbell.llvm)


@intrinsic
def wait_for(frame: TaskQueue, doorbell: Value) -> None:
    machine.call("PyThread_acquire_lock", _I32, doorbell.llvm, _I32(1))


@intrinsic
def new_scratch(frame: TaskQueue) -> Value:
    """Memory that starts on a cache line, or 0."""
    memory = machine.call("malloc", ir.PointerType(_I64), _I64(SCRATCH_BYTES + LINE_BYTES))
    return (Value(builder().ptrtoint(memory, _I64), INT64) + LINE_BYTES - 1) & -LINE_BYTES


@intrinsic
def advise_huge_pages(frame: TaskQueue, start: Value, size: Value) -> None:
    machine.call("madvise", _I32, start.llvm, size.llvm, _I32(mmap.MADV_HUGEPAGE))


@inlined
def borrow_scratch(frame: Any, state: int) -> int:
    """XLA's own would be fresh memory at each run. There are as many blocks as calls that have run at once."""
    slot = scratch = 0
    while not scratch and slot < task_queue.MOST_THREADS:
        scratch, slot = exchange(frame, state, formats.SPARE_SCRATCH + slot, 0), slot + 1
    return scratch or new_scratch(frame)


@inlined
def return_scratch(frame: Any, state: int, scratch: int) -> None:
    slot = 0
    while scratch and slot < task_queue.MOST_THREADS:
        scratch, slot = exchange(frame, state, formats.SPARE_SCRATCH + slot, scratch), slot + 1


@inlined
def ask_xla(frame: Any, function: int, words: int, first: int, second: int) -> int:
    """Calls a function of the API whose struct has two fields after its size and extension."""
    store(frame, words, 0, 32)
    store(frame, words, 1, 0)
    store(frame, words, 2, first)
    store(frame, words, 3, second)
    return call_xla(frame, entry(frame, read(frame, _API), function), words)


@inlined
def error(frame: Any, words: int, message: int) -> int:
    return ask_xla(frame, _CREATE_ERROR, words, message, _INTERNAL_ERROR)


@inlined
def find_kernel(frame: Any, state: int, key: int) -> int:
    found = entry(frame, state, formats.BUCKETS + (key & (formats.BUCKET_COUNT - 1)))
    while found and entry(frame, found, formats.KEY) != key:
        found = entry(frame, found, formats.NEXT)
    return entry(frame, found, formats.ADDRESS) if found else 0


@inlined
def resolve(frame: Any, state: int, launch: int, context: int, words: int) -> bool:
    """Writes out a launch's words. It fails if this process lacks a kernel."""
    arguments, has_kernels = read(frame, _ARGUMENT_COUNT), True
    for position in range(entry(frame, launch, 0)):
        kind, value = entry(frame, launch, 2 * position + 1), entry(frame, launch, 2 * position + 2)
        if kind == formats.BUFFER and value < arguments:
            value = entry(frame, entry(frame, read(frame, _ARGUMENTS), value), _BUFFER_DATA)
        elif kind == formats.BUFFER:
            value = entry(frame, entry(frame, read(frame, _RESULTS), value - arguments), _BUFFER_DATA)
        elif kind == formats.POINTER:
            value = words + 8 * value
        elif kind == formats.KERNEL:
            value = find_kernel(frame, state, value + context)
            has_kernels = has_kernels and value != 0
        store(frame, words, position, value)
    return has_kernels


@inlined
def following(frame: Any, launch: int) -> int:
    return launch + 8 * (1 + 2 * entry(frame, launch, 0))


@inlined
def launch_on_cpu(frame: Any, state: int, words: int, scratch: int) -> None:
    params, threads = words + 8 * formats.CPU_PARAMS, entry(frame, words, task_queue.THREADS)
    if threads == 1 or not entry(frame, state, formats.LEAD):  # a program from another process may find no workers
        memory = entry(frame, words, task_queue.SHARED_SCRATCH) or scratch
        run(frame, entry(frame, words, task_queue.KERNEL), params, 0, entry(frame, words, task_queue.TASKS), memory)
    else:
        wakings = entry(frame, words, formats.MOST_WOKEN)
        for thread in range(1, threads):
            if wakings and exchange(frame, state, formats.ASLEEP + thread, 0):
                ring(frame, entry(frame, state, formats.DOORBELLS + thread))
                wakings -= 1
        run(frame, entry(frame, state, formats.LEAD), entry(frame, state, formats.TASK_QUEUE), words, params, scratch)


@inlined
def run_on_cpu(frame: Any, state: int, launch: int, count: int, words: int) -> int:
    scratch = borrow_scratch(frame, state)
    message = 0 if scratch else entry(frame, state, formats.NO_MEMORY_MESSAGE)
    # XLA's threads flush subnormals, and a result must not depend on whether it was jitted.
    mode_of_xla = float_mode(frame)
    set_float_mode(frame, _DEFAULT_FLOAT_MODE)
    while count and not message:
        if resolve(frame, state, launch, 0, words):
            launch_on_cpu(frame, state, words, scratch)
        else:
            message = entry(frame, state, formats.NO_KERNEL_MESSAGE)
        launch, count = following(frame, launch), count - 1
    set_float_mode(frame, mode_of_xla)
    return_scratch(frame, state, scratch)
    return error(frame, words, message) if message else 0


@inlined
def describe_status(frame: Any, state: int, status: int, words: int) -> int:
    call_driver(frame, entry(frame, state, formats.ERROR_STRING), status, words)
    return entry(frame, words, 0)


@inlined
def launch_on_stream(frame: Any, state: int, launch: int, count: int, words: int, stream: int) -> int:
    """An error's message, or 0."""
    status = call_driver(frame, entry(frame, state, formats.GET_CONTEXT), stream, words)
    context, message = entry(frame, words, 0), 0
    status = status or call_driver(frame, entry(frame, state, formats.PUSH_CONTEXT), context)
    if not status:
        while count and not (status or message):
            if resolve(frame, state, launch, context, words):
                store(frame, words, formats.STREAM, stream)
                function, params = entry(frame, words, formats.FUNCTION), words + 8 * formats.PARAMS_POINTER
                status = call_driver(frame, entry(frame, state, formats.LAUNCH), words, function, params, 0)
            else:
                message = entry(frame, state, formats.NO_KERNEL_MESSAGE)
            launch, count = following(frame, launch), count - 1
        call_driver(frame, entry(frame, state, formats.POP_CONTEXT), words)
    return describe_status(frame, state, status, words) if status else message


@inlined
def run_on_cuda(frame: Any, state: int, launch: int, count: int, words: int) -> int:
    failure = ask_xla(frame, _GET_STREAM, words, read(frame, _CONTEXT), 0)
    if failure:
        return failure
    if not count:
        store(frame, state, formats.REPORTED_STREAM, entry(frame, words, 3))
    message = launch_on_stream(frame, state, launch, count, words, entry(frame, words, 3))
    return error(frame, words, message) if message else 0


def handle(frame: Any, new_state: int, unset_2: int, unset_3: int) -> int:
    """An XLA_FFI_Handler, to which XLA passes only the frame. Python calls it once with no frame, to give the state."""
    if not address_of(frame):
        store(frame, state_pointer(frame), 0, new_state)
        return 0
    if read(frame, _EXTENSION):  # XLA asks what this handler is
        metadata = entry(frame, read(frame, _EXTENSION), _METADATA)
        store(frame, metadata, _VERSION, _API_VERSION)
        store(frame, metadata, _TRAITS, _COMMAND_BUFFER_COMPATIBLE)
        return 0
    state, words = entry(frame, state_pointer(frame), 0), words_on_stack(frame)
    program = entry(frame, entry(frame, read(frame, _ATTRIBUTES), 0), _ARRAY_DATA)
    if entry(frame, program, 0) == formats.CPU:
        return run_on_cpu(frame, state, program + 16, entry(frame, program, 1), words)
    return run_on_cuda(frame, state, program + 16, entry(frame, program, 1), words)


def use_huge_pages(params: Any, first_task: int, last_task: int, scratch: int) -> None:
    """A kernel, whose params are a result's address and size."""
    skipped = -read(params, 0) % mmap.PAGESIZE
    advise_huge_pages(params, read(params, 0) + skipped, read(params, 1) - skipped)


def serve(state: Any, thread: int, scratch: int, unset_3: int) -> None:
    """A worker's whole life. Those of the backend's own pool sleep in Python, where a handler could not wake them."""
    while True:
        run(state, read(state, formats.FOLLOW), read(state, formats.TASK_QUEUE), thread, scratch, 0)
        exchange(state, address_of(state), formats.ASLEEP + thread, 1)
        wait_for(state, read(state, formats.DOORBELLS + thread))
