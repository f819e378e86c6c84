"""Compiled kernels on disk. Whatever is wrong with the cache, the worst outcome is a recompile.

numba's own cache cannot serve: it overlooks edits to helpers in other files, and loading from it
needs numba imported, which takes longer than all the rest of a process's first call.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32

compiled_count = 0  # kernels that this process had to compile


def directory() -> Path:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("POLYOPS_CACHE_DIR") or Path(user_caches, "polyops"))


@functools.cache
def _fingerprint(compilers: tuple[str, ...]) -> bytes:
    """Changes with any source that kernels are made from, and with the compilers' versions."""
    package = Path(__file__).parent.parent
    sources = sorted(path for folder in ("lanes", "formulas", "backends") for path in package.glob(f"{folder}/**/*.py"))
    versions = " ".join(map(importlib.metadata.version, compilers)).encode()
    return hashlib.sha256(b"".join(path.read_bytes() for path in [package / "dtypes.py", *sources]) + versions).digest()


def _is_private(folder: Path) -> bool:
    """Entries are machine code, so nobody else may be able to write them."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def cached(description: str, compilers: tuple[str, ...], compile_kernel: Callable[[], bytes]) -> bytes:
    global compiled_count
    name = hashlib.sha256(_fingerprint(compilers) + description.encode()).hexdigest()
    folder = directory() / "kernels"

    def seal(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()

    with contextlib.suppress(OSError):
        if _is_private(folder):
            entry = (folder / name).read_bytes()
            if entry[:_DIGEST_BYTES] == seal(entry[_DIGEST_BYTES:]):
                return entry[_DIGEST_BYTES:]
    code = compile_kernel()
    compiled_count += 1
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(seal(code) + code)
            os.replace(file.name, folder / name)
    return code
