"""Compiled kernels on disk. Whatever is wrong with the cache, the worst outcome is a recompile.

numba's own cache cannot serve: it overlooks edits to helpers in other files, and loading from it
needs numba imported, which takes longer than all the rest of a process's first call.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
import tempfile
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TypeVar

from polyops.core.errors import BackendError

T = TypeVar("T")

_DIGEST_BYTES = 32
_KERNEL_SOURCES = ("backends", "codegen", "core", "fusion", "jax/runtime", "ops")
# numba's other settings may change the code that it makes.
_IRRELEVANT_SETTINGS = ("NUMBA_NUM_THREADS", "NUMBA_THREADING_LAYER", "NUMBA_CACHE_DIR", "NUMBA_DISABLE_JIT")

compiled_count = 0  # kernels that this process had to compile


def directory() -> Path:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("POLYOPS_CACHE_DIR") or Path(user_caches, "polyops"))


def _sources(path: Traversable) -> Iterator[bytes]:
    if path.is_dir() and path.name != "__pycache__":
        for child in sorted(path.iterdir(), key=str):
            yield from _sources(child)
    elif path.name.endswith((".py", ".pyc")):
        yield path.read_bytes()


def _numba_settings() -> list[str]:
    return sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("NUMBA_"))


@functools.cache
def fingerprint(compilers: tuple[str, ...]) -> bytes:
    """Changes with any source that kernels are made from, and with the compilers' versions and settings."""
    package = importlib.resources.files("polyops")
    sources = b"".join(source for name in _KERNEL_SOURCES for source in _sources(package / name))
    settings = [setting for setting in _numba_settings() if not setting.startswith(_IRRELEVANT_SETTINGS)]
    return hashlib.sha256(sources + repr([*map(importlib.metadata.version, compilers), *settings]).encode()).digest()


def _is_private(folder: Path) -> bool:
    """Entries are machine code, so nobody else may be able to write them."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        if _is_private(path.parent):
            entry = path.read_bytes()
            if entry[:_DIGEST_BYTES] == _seal(path, entry[_DIGEST_BYTES:]):
                return entry[_DIGEST_BYTES:]
    return None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(path.parent):
            descriptor, draft = tempfile.mkstemp(dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_seal(path, code) + code)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)


def cached(
    description: str, compilers: tuple[str, ...], compile_kernel: Callable[[], bytes], load: Callable[[bytes], T]
) -> T:
    """A kernel, loaded. Only code that has loaded is stored, and an entry that does not load is replaced."""
    global compiled_count
    path = directory() / "kernels" / hashlib.sha256(fingerprint(compilers) + description.encode()).hexdigest()
    if code := _read(path):
        with contextlib.suppress(RuntimeError):
            return load(code)
    try:
        kernel = load(code := compile_kernel())
    except Exception as error:
        suspects = [one for one in _numba_settings() if one.startswith(("NUMBA_OPT=", "NUMBA_DISABLE_JIT="))]
        if not suspects:
            raise
        raise BackendError(f"numba cannot compile this kernel with {' and '.join(suspects)}: unset that") from error
    compiled_count += 1
    _write(path, code)
    return kernel
