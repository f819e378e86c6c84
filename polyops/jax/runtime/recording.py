"""Turns a problem into a custom call, by recording the launches that its backend would make.

The backend runs as usual, on arrays that have made-up addresses. It does so twice, with different ones. The words
that then differ are the addresses, so no kernel's params need to be described a second time.
"""

import functools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from polyops.arrays.library import Library
from polyops.backends.cpu.runtime import loader, pool, task_queue
from polyops.backends.cuda.schedule import Grid
from polyops.core.errors import ArgumentError
from polyops.core.loading import LazyModule, protected
from polyops.core.problem import Problem
from polyops.core.shapes import Shape
from polyops.dispatch import steps
from polyops.dispatch.selection import select
from polyops.jax.runtime import formats, process
from polyops.jax.runtime.process import driver

cuda_launch = LazyModule("polyops.backends.cuda.runtime.launch")

_HUGE_PAGES_FROM = 1 << 22  # bytes

Word = tuple[int, int]  # a kind and a value


def _gpus() -> list[int]:
    return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]


class Recorder(Library):
    """Its arrays are the `Word`s that stand for their addresses. It also plays the CPU's pool, loader and heap."""

    name = "XLA"

    def __init__(self, platform: str, origin: int, operands: int) -> None:
        self.recorder, self.process, self.origin = self, process.registered(platform), origin
        self.launches: list[bytes] = []
        self.symbols: list[Word] = []  # by their made-up addresses, less the origin
        self.operands = [(formats.BUFFER, position) for position in range(operands)]
        self.workspaces: list[int] = []  # the bytes of each temporary array, which becomes a further result

    def address(self, word: Word) -> int:  # type: ignore[override]
        self.symbols.append(word)
        return self.origin + len(self.symbols) - 1

    def allocator(self, shape: Shape, dtype: np.dtype, device: str) -> Callable[[], Word]:
        return functools.partial(self.empty, shape, dtype)

    def stream_getter(self, device: str) -> Callable[[], int]:
        return int

    def empty(self, shape: Shape, dtype: np.dtype) -> Word:
        self.workspaces.append(math.prod(shape) * dtype.itemsize)
        return formats.BUFFER, len(self.operands) + len(self.workspaces) - 1

    def address_of(self, thing: Any) -> int:
        """Of an array, or of a CPU kernel."""
        if not callable(thing):
            return self.address(thing)
        self.process.add_kernel(key := process.key_of(loader.request_of(thing)), loader.address_of(thing))
        return self.address((formats.KERNEL, key))

    def alone(self, kernel: Callable[..., None], tasks: int) -> pool.Runner:
        return self.shared(kernel, tasks, tasks, 1, 0, None)

    def shared(
        self, kernel: Callable[..., None], tasks: int, grain: int, threads: int, most_woken: int, openmp_user: None
    ) -> pool.Runner:
        if (threads := min(threads, task_queue.MOST_THREADS)) > 1:
            self.process.start_workers(threads)

        def record(params: bytes, shared_scratch: int) -> None:
            header = most_woken, self.address_of(kernel), 0, tasks, grain, threads, shared_scratch, 0
            self.launches.append(struct.pack(f"{formats.CPU_PARAMS}q", *header) + params)

        return record

    def on_grid(self, grid: Grid) -> Callable[[bytes, int], None]:
        key, attributes = process.key_of(grid.key), driver.launch_attributes(grid.cluster, grid.overlaps)
        for gpu in _gpus():  # an executable may run on any of them
            self.process.add_kernel(key + driver.primary_context(gpu), cuda_launch.loaded_kernel(grid.key, gpu))

        def record(arguments: bytes, stream: int) -> None:
            params = arguments + grid.fixed
            after_params = self.address((formats.POINTER, formats.CUDA_PARAMS + len(params) // 8))
            kernel = self.address((formats.KERNEL, key)), self.address((formats.POINTER, formats.CUDA_PARAMS))
            header = struct.pack("5q", stream, after_params, len(attributes), *kernel)
            self.launches.append(b"".join([driver.launch_sizes(grid.blocks, grid.block), header, params, *attributes]))

        return record


def _recorded(problem: Problem, scalars: Sequence[Any], platform: str, origin: int) -> Recorder:
    device = "cpu" if platform == "cpu" else f"cuda:{_gpus()[0]}"
    kernel = select(problem, device, None, "numba").kernel
    recorder = Recorder(platform, origin, len(problem.operands))
    for result, buffer in zip(problem.results, recorder.operands[len(problem.inputs) :], strict=True):
        size = math.prod(result.shape) * result.dtype.itemsize
        # XLA takes fresh memory for each run, and faulting in its small pages would cost more than the op.
        if platform == "cpu" and sys.platform == "linux" and size >= _HUGE_PAGES_FROM:
            advise = recorder.alone(loader.load(process.HANDLER, "use_huge_pages"), 1)
            advise(struct.pack("2q", recorder.address(buffer), size), 0)
    steps.prepare(problem, kernel, recorder, device)(recorder.operands, scalars)
    return recorder


def _program(platform: str, first: Recorder, second: Recorder) -> np.ndarray:
    program = [formats.CPU if platform == "cpu" else formats.CUDA, len(first.launches)]
    for launches in zip(first.launches, second.launches, strict=True):
        words, others = (np.frombuffer(launch, np.int64).tolist() for launch in launches)
        if len(words) > formats.MOST_WORDS:
            raise ArgumentError("the call has too many arrays and axes to run inside XLA")
        program.append(len(words))
        for word, other in zip(words, others, strict=True):
            program += (formats.LITERAL, word) if word == other else first.symbols[word - first.origin]
    return np.array(program, np.int64)


def custom_call(
    problem: Problem, scalars: Sequence[Any], platform: str, arrays: Sequence[Any], types: Sequence[Any]
) -> list[Any]:
    """The problem's results, in arrays of those types, given its inputs as tracers."""
    first, second = (_recorded(problem, scalars, platform, origin) for origin in (1 << 40, 1 << 41))
    if not first.launches:  # every result is empty
        return [jax.numpy.zeros(one.shape, one.dtype) for one in types]
    workspaces = [jax.ShapeDtypeStruct((size,), np.uint8) for size in first.workspaces]
    results = jax.ffi.ffi_call(process.TARGET, [*types, *workspaces])(
        *arrays, program=_program(platform, first, second)
    )
    return list(results[: len(problem.results)])


@functools.cache
def compute_stream(device: Any) -> int:
    """The handle of the CUDA stream on which XLA runs that GPU's programs."""
    state, program = process.registered("cuda").state, np.array([formats.CUDA, 0], np.int64)
    call = functools.partial(jax.ffi.ffi_call(process.TARGET, jax.ShapeDtypeStruct((), np.uint8)), program=program)
    # A command buffer is recorded on a stream of its own.
    options = {"xla_gpu_enable_command_buffer": ""}
    report = jax.jit(call, out_shardings=jax.sharding.SingleDeviceSharding(device), compiler_options=options)

    def ask() -> int:
        with jax.disable_jit(False):
            report().block_until_ready()
        return state[formats.REPORTED_STREAM]

    return protected(ask)
