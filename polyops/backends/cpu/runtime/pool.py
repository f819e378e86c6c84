"""The worker threads: a pool of our own, or the OpenMP team of the library whose arrays are at hand.

numba's own layers do not serve a library: workqueue aborts when two Python threads enter it, GNU OpenMP
kills a forked child, and a Python executor adds tens of microseconds to each call. So OpenMP is used only where
its threads are there already.

The caller may be interrupted at any line. So it holds no lock in Python, and only a worker marks itself awake.
"""

import contextlib
import ctypes
import functools
import queue
import struct
import sys
import threading
from collections.abc import Callable

from polyops.backends.cpu.runtime import loader, openmp, task_queue
from polyops.backends.cpu.tuning import SCRATCH_BYTES
from polyops.core.finalizers import Finalized
from polyops.core.forks import register_at_fork
from polyops.core.loading import once, protected
from polyops.core.shapes import ceil_div

Runner = Callable[[bytes, int], None]  # of a kernel's params, and its shared scratch address or 0

_posting = struct.Struct("7q").pack  # line 0 of the task queue

_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))
_spare_scratch: queue.SimpleQueue[int] = queue.SimpleQueue()  # of threads that have ended


def lasting_memory(size: int) -> int:
    """Zeros that start on a cache line. Never freed: a daemon thread may use them while the interpreter exits."""
    if not (address := _calloc(size + 64, 1)):
        raise MemoryError
    return ceil_div(address, 64) * 64


class _Scratch(threading.local):
    """Memory for the length of one kernel. Between two, a signal handler may run another op in it."""

    def __init__(self) -> None:
        try:
            address = _spare_scratch.get_nowait()
        except queue.Empty:
            address = lasting_memory(SCRATCH_BYTES)
        self.pointer, self.lease = ctypes.c_void_p(address), Finalized()
        self.lease.finalize = functools.partial(_spare_scratch.put, address)


scratch = _Scratch()


class _Pool:
    def __init__(self) -> None:
        self.task_queue = ctypes.c_void_p(lasting_memory(8 * task_queue.LENGTH))
        self.threads = 1  # that have been asked for, with the caller
        self.asleep: dict[int, queue.SimpleQueue[None]] = {}  # each sleeping worker's doorbell

    def grow(self, threads: int) -> None:
        follow = loader.load("runtime.work_stealing", "follow")
        with contextlib.suppress(RuntimeError):  # where no thread can start, the others take its tasks
            for thread in range(self.threads, threads):
                threading.Thread(target=self._work, args=(thread, follow), name="polyops", daemon=True).start()
        self.threads = max(self.threads, threads)

    def wake(self, threads: int, most: int) -> None:
        sleepers = sorted(self.asleep.copy().items())
        for doorbell in [doorbell for thread, doorbell in sleepers if thread < threads and doorbell.empty()][:most]:
            doorbell.put(None)

    def _work(self, thread: int, follow: Callable[..., None]) -> None:
        doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            follow(self.task_queue, ctypes.c_int64(thread), scratch.pointer, None)
            self.asleep[thread] = doorbell
            doorbell.get()
            del self.asleep[thread]


class _Team:
    """Another library's OpenMP threads. They spin after each of its ops, so a second pool would fight them."""

    def __init__(self, runtime: ctypes.CDLL) -> None:
        self.task_queue = ctypes.c_void_p(address := lasting_memory(8 * task_queue.LENGTH))
        self.fields = (ctypes.c_int64 * task_queue.LENGTH).from_address(address)
        self.fields[task_queue.GOMP_PARALLEL] = loader.address_of(runtime.GOMP_parallel)
        self.fields[task_queue.OMP_GET_THREAD_NUM] = loader.address_of(runtime.omp_get_thread_num)
        self.fields[task_queue.MEMBER] = loader.address_of(loader.load("runtime.work_stealing", "member"))
        self.size = runtime.omp_get_max_threads  # each Python thread has a team of its own
        self.threads = 0  # that have scratch

    def grow(self, threads: int) -> None:
        for thread in range(self.threads, threads):
            self.fields[task_queue.MEMBER_SCRATCH + thread * task_queue.LINE] = lasting_memory(SCRATCH_BYTES)
        self.threads = max(self.threads, threads)


@once
def _team_of(shared_object: str) -> _Team | None:
    runtime = None if _is_forked else openmp.runtime_of(shared_object)
    return None if runtime is None else _Team(runtime)


_pool, _is_forked = _Pool(), False
_lead = functools.cache(functools.partial(loader.load, "runtime.work_stealing", "lead"))
_addresses: dict[int, int] = {}  # by the id of a kernel, which cannot be hashed but is never unloaded


def _start_afresh() -> None:
    global _pool, _is_forked
    _pool, _is_forked = _Pool(), True


register_at_fork(after_in_child=_start_afresh)


def alone(kernel: Callable[..., None], tasks: int) -> Runner:
    """Runs a kernel on the caller's thread."""
    count = ctypes.c_int64(tasks)
    return lambda params, shared: kernel(params, None, count, ctypes.c_void_p(shared) if shared else scratch.pointer)


def shared(
    kernel: Callable[..., None], tasks: int, grain: int, threads: int, most_woken: int, openmp_user: str | None = None
) -> Runner:
    """Like `alone`, on up to `threads`: those of the OpenMP that the shared object `openmp_user` links, if enough.

    In our own pool a call wakes at most `most_woken` sleepers, so a run of small calls gathers its threads by degrees.
    """
    if sys.is_finalizing():  # nothing can be compiled any more, and a new thread would never run
        return alone(kernel, tasks)
    lead, threads = _lead(), min(threads, task_queue.MOST_THREADS)
    team = _team_of(openmp_user) if openmp_user else None
    address = _addresses.get(id(kernel)) or _addresses.setdefault(id(kernel), loader.address_of(kernel))

    def run(params: bytes, shared_scratch: int) -> None:
        pool = _pool
        workers = team if team and not _is_forked and threads <= team.size() else pool
        # At exit our pool runs without the threads that it lacks, but a team's would run without their scratch.
        if workers.threads < threads and not (workers is pool and sys.is_finalizing()):
            protected(workers.grow, threads)
        if workers is pool and pool.asleep:
            pool.wake(threads, most_woken)
        posting = _posting(0, address, 0, tasks, grain, threads, shared_scratch)
        lead(workers.task_queue, posting, params, scratch.pointer)

    return run
