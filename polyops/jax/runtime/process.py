"""Registers the handler with XLA, and keeps its state: the kernels that are loaded, and the worker threads."""

import contextlib
import ctypes
import hashlib
import sys
import threading
from typing import Any

import jax

from polyops.backends.cpu.runtime import loader, pool, task_queue
from polyops.backends.cpu.tuning import SCRATCH_BYTES
from polyops.codegen import disk_cache
from polyops.core.errors import BackendError
from polyops.core.loading import LazyModule, once, protected
from polyops.jax.runtime import formats

driver = LazyModule("polyops.backends.cuda.runtime.driver")

TARGET = "polyops"  # the custom call's name
HANDLER = "polyops.jax.runtime.handler"
_MESSAGES = {
    formats.NO_KERNEL_MESSAGE: (
        b"polyops: this program was lowered in another process, and this one has not loaded its kernels: "
        b"lower the same function here first, with the same version of polyops. "
        b"A sharded program must also be compiled here, and not come from JAX's compilation cache"
    ),
    formats.NO_MEMORY_MESSAGE: b"polyops: there is no memory for a thread's scratch",
}

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


def _lasting_words(count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(pool.lasting_memory(8 * count))


def _lasting_text(text: bytes) -> int:
    return ctypes.memmove(pool.lasting_memory(len(text) + 1), text, len(text))


def key_of(description: Any) -> int:
    """A kernel's name in programs. It is the same in every process that has this source."""
    digest = hashlib.sha256(disk_cache.fingerprint(()) + repr(description).encode()).digest()
    return int.from_bytes(digest[:7], "little")


class Process:
    def __init__(self) -> None:
        if sys.platform == "win32":
            raise BackendError("inside a JAX program polyops needs POSIX threads: on Windows, call it outside jit")
        self.state, self._threads, self._keys = _lasting_words(formats.STATE_LENGTH), 1, set[int]()
        self.state[formats.TASK_QUEUE] = pool.lasting_memory(8 * task_queue.LENGTH)
        for field, message in _MESSAGES.items():
            self.state[field] = _lasting_text(message)
        self.handler = loader.load(HANDLER, "handle")
        self.handler(None, self.state)

    def add_kernel(self, key: int, address: int) -> None:
        protected(self._add_kernel, key, address)

    def _add_kernel(self, key: int, address: int) -> None:
        if key not in self._keys:
            bucket, entry = formats.BUCKETS + key % formats.BUCKET_COUNT, _lasting_words(3)
            entry[formats.KEY], entry[formats.ADDRESS], entry[formats.NEXT] = key, address, self.state[bucket]
            self.state[bucket] = ctypes.addressof(entry)  # last, since handlers read the table meanwhile
            self._keys.add(key)

    def start_workers(self, threads: int) -> None:
        protected(self._start_workers, threads)

    def _start_workers(self, threads: int) -> None:
        self.state[formats.LEAD] = loader.address_of(loader.load("runtime.work_stealing", "lead"))
        self.state[formats.FOLLOW] = loader.address_of(loader.load("runtime.work_stealing", "follow"))
        serve = loader.load(HANDLER, "serve")
        for thread in range(self._threads, threads):
            doorbell = self.state[formats.DOORBELLS + thread] = _new_lock()
            ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(doorbell), 1)
            arguments = self.state, ctypes.c_int64(thread), ctypes.c_void_p(pool.lasting_memory(SCRATCH_BYTES))
            with contextlib.suppress(RuntimeError):  # where no thread can start, the others take its tasks
                threading.Thread(target=serve, args=arguments, name="polyops-xla", daemon=True).start()
        self._threads = max(self._threads, threads)


_process = once(Process)


@once
def registered(platform: str) -> Process:
    """The process's state, once XLA can call the handler on "cpu" or "cuda"."""
    process = _process()
    if platform == "cuda":
        for field, name in enumerate(formats.DRIVER_FUNCTIONS, formats.GET_CONTEXT):
            process.state[field] = driver.address_of(name)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(process.handler), "cpu" if platform == "cpu" else "CUDA")
    return process
