"""Loads CPU kernels into the process, from the disk cache where it has them."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from polyops.backends.cpu import machine
from polyops.codegen import disk_cache
from polyops.core.loading import protected

_numbers = itertools.count()
_loaded: dict[tuple[str, str, Any], Callable[..., None]] = {}


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def _compile(module_name: str, function_name: str, key: Any) -> bytes:
    from polyops.backends.cpu.runtime import compiler

    return compiler.object_code(module_name, function_name, key)


def address_of(kernel: Any) -> int:
    return ctypes.cast(kernel, ctypes.c_void_p).value or 0


def _link(entry: bytes) -> Callable[..., None]:
    name, code = entry.split(b"\n", 1)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol(name.decode()).link(_linker(), f"kernel{next(_numbers)}")
    kernel = ctypes.CFUNCTYPE(None)(library[name.decode()])
    library.detach()  # never unloaded: a worker may still be inside it when the interpreter exits
    return kernel


def _load(request: tuple[str, str, Any]) -> Callable[..., None]:
    if request not in _loaded:
        description = repr((request, machine.processor()))
        _loaded[request] = disk_cache.cached(description, ("numba", "llvmlite"), lambda: _compile(*request), _link)
    return _loaded[request]


def request_of(kernel: Callable[..., None]) -> tuple[str, str, Any]:
    """The arguments of `load` that gave it."""
    return next(request for request, loaded in tuple(_loaded.items()) if loaded is kernel)


def load(module_name: str, function_name: str, key: Any = None) -> Callable[..., None]:
    """A C function that releases the GIL. Give it bytes and ctypes objects: it converts nothing.

    The module's name is relative to this backend, unless it starts with the package's.
    """
    request = (module_name, function_name, key)
    return _loaded.get(request) or protected(_load, request)
