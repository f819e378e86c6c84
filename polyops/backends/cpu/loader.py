"""Loads CPU kernels into the process, from the disk cache where it has them."""

import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from polyops.backends import disk_cache
from polyops.backends.cpu import machine

_lock = threading.Lock()
# A child must not inherit a compile that is half done, with the locks that it holds.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_loaded: dict[tuple[str, str, Any], Callable[..., None]] = {}


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def _compile(module_name: str, function_name: str, spec: Any) -> bytes:
    from polyops.backends.cpu import compiler, job

    module = importlib.import_module(f"polyops.backends.cpu.{module_name}")
    return compiler.object_code(getattr(module, function_name), getattr(module, "JOB", job.CpuJob), spec)


def address_of(kernel: Any) -> int:
    return ctypes.cast(kernel, ctypes.c_void_p).value or 0


def load(module_name: str, function_name: str, spec: Any = None) -> Callable[..., None]:
    """A C function that releases the GIL. Give it bytes and ctypes objects: it converts nothing."""
    key = (module_name, function_name, spec)
    with _lock:
        if key not in _loaded:
            description = repr((key, machine.processor()))
            entry = disk_cache.cached(description, ("numba", "llvmlite"), lambda: _compile(*key))
            name, code = entry.split(b"\n", 1)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            library = builder.export_symbol(name.decode()).link(_linker(), f"kernel{len(_loaded)}")
            _loaded[key] = ctypes.CFUNCTYPE(None)(library[name.decode()])
            library.detach()  # never unloaded: a worker may still be inside it when the interpreter exits
        return _loaded[key]
