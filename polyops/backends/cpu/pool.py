"""The worker threads.

numba's own layers do not serve a library: workqueue aborts when two Python threads enter it, GNU OpenMP
kills a forked child, and a Python executor adds tens of microseconds to each call.
"""

import ctypes
import os
import queue
import struct
import threading
import weakref
from collections.abc import Callable

from polyops.backends.cpu import board, loader
from polyops.backends.cpu.sizes import SCRATCH_BYTES
from polyops.shapes import ceil_div

_MOST_THREADS = 1024


_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))
_spare_scratch: queue.SimpleQueue[int] = queue.SimpleQueue()  # of threads that have ended


def _lasting_memory(size: int) -> int:
    """Zeros that start on a cache line. Never freed: a daemon thread may use them while the interpreter exits."""
    if not (address := _calloc(size + 64, 1)):
        raise MemoryError
    return ceil_div(address, 64) * 64


class _Scratch(threading.local):
    def __init__(self) -> None:
        try:
            address = _spare_scratch.get_nowait()
        except queue.Empty:
            address = _lasting_memory(SCRATCH_BYTES)
        self.pointer = ctypes.c_void_p(address)
        weakref.finalize(self.pointer, _spare_scratch.put, address).atexit = False


scratch = _Scratch()


class _Pool:
    def __init__(self) -> None:
        self.board = ctypes.c_void_p(_lasting_memory(8 * (board.CLAIMS + _MOST_THREADS * board.LINE)))
        self.in_use = threading.Lock()
        self.doorbells: list[queue.SimpleQueue[None]] = []  # worker i + 1 sleeps on the i-th
        self.asleep: set[int] = set()

    def wake(self, threads: int, most: int) -> None:
        while len(self.doorbells) < threads - 1:
            self.doorbells.append(queue.SimpleQueue())
            arguments = (len(self.doorbells), loader.load("sharing", "follow"))
            threading.Thread(target=self._work, args=arguments, name="polyops", daemon=True).start()
        for thread in sorted(thread for thread in self.asleep.copy() if thread < threads)[:most]:
            self.asleep.discard(thread)
            self.doorbells[thread - 1].put(None)

    def _work(self, thread: int, follow: Callable[..., None]) -> None:
        while True:
            follow(self.board, ctypes.c_int64(thread), scratch.pointer, None)
            self.asleep.add(thread)
            self.doorbells[thread - 1].get()


_pool = _Pool()


def _start_afresh() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_afresh)


def run_alone(kernel: Callable[..., None], words: bytes, tasks: int, shared_scratch: int) -> None:
    kernel(words, None, ctypes.c_int64(tasks), ctypes.c_void_p(shared_scratch) if shared_scratch else scratch.pointer)


def shared(
    kernel: Callable[..., None], tasks: int, grain: int, threads: int, most_woken: int
) -> Callable[[bytes, int], None]:
    """A function of a kernel's words and its shared scratch address (or 0) that runs it on `threads`.

    A call wakes at most `most_woken` sleepers, so a run of small calls gathers its threads by degrees.
    """
    lead, threads = loader.load("sharing", "lead"), min(threads, _MOST_THREADS)
    address = loader.address_of(kernel)
    posting = struct.Struct("7q").pack

    def run(words: bytes, shared_scratch: int) -> None:
        pool = _pool
        if not pool.in_use.acquire(False):  # another Python thread has the workers, and they have the cores
            run_alone(kernel, words, tasks, shared_scratch)
            return
        try:
            if pool.asleep or len(pool.doorbells) < threads - 1:
                pool.wake(threads, most_woken)
            lead(pool.board, posting(0, address, 0, tasks, grain, threads, shared_scratch), words, scratch.pointer)
        finally:
            pool.in_use.release()

    return run
