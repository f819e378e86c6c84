"""Reuses the memory of large results on the host, where page faults on fresh memory cost more than the op."""

import collections
import contextlib
import math
import weakref

import numpy as np

SMALLEST = 1 << 18
MOST_IDLE_BYTES = 1 << 28
_MOST_IDLE_BLOCKS = 16
_ALIGNMENT = 64

# Oldest first. Only single deque operations touch it: blocks come back from any thread, even during a `take`.
_idle: collections.deque[memoryview] = collections.deque(maxlen=_MOST_IDLE_BLOCKS)
_leases: dict[int, "_Lease"] = {}


class _Lease(weakref.ref[np.ndarray]):
    """Watches the array that every view of a result has as its base."""

    __slots__ = ("block",)
    block: memoryview


def _give_back(lease: _Lease) -> None:
    del _leases[id(lease)]
    if len(lease.block) <= MOST_IDLE_BYTES:
        _idle.append(lease.block)
        while sum(map(len, tuple(_idle))) > MOST_IDLE_BYTES:
            with contextlib.suppress(IndexError):
                _idle.popleft()


def _take(size: int) -> memoryview:
    passed_over: list[memoryview] = []
    try:
        while not size <= len(block := _idle.pop()) <= size + size // 4:  # newest first: it may be in the cache
            passed_over.append(block)
    except IndexError:
        fresh = np.empty(size + _ALIGNMENT, np.uint8)
        block = fresh[-fresh.ctypes.data % _ALIGNMENT :][:size].data
    if passed_over:
        _idle.extend(reversed(passed_over))
    return block


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count = math.prod(shape)
    block = _take(count * dtype.itemsize)
    base = np.frombuffer(block, dtype, count)
    lease = _Lease(base, _give_back)
    lease.block, _leases[id(lease)] = block, lease
    return base.reshape(shape)


def release_memory() -> None:
    """Free the host memory, at most 256 MB, that is kept from dead results for the next large ones.

    >>> polyops.release_memory()
    """
    _idle.clear()
