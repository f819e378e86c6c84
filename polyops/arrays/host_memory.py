"""Reuses the memory of large results on the host, where page faults on fresh memory cost more than the op."""

import collections
import math
import weakref

import numpy as np

SMALLEST = 1 << 18
MOST_IDLE_BYTES = 1 << 28
_MOST_IDLE_BLOCKS = 16
_ALIGNMENT = 64

# Oldest first. Only single deque operations touch it: blocks come back from any thread, even during a `take`.
_idle: collections.deque[np.ndarray] = collections.deque(maxlen=_MOST_IDLE_BLOCKS)


def _pop_oldest() -> np.ndarray | None:
    try:
        return _idle.popleft()
    except IndexError:
        return None


def _give_back(block: np.ndarray) -> None:
    if block.nbytes <= MOST_IDLE_BYTES:
        _idle.append(block)
        while sum(idle.nbytes for idle in tuple(_idle)) > MOST_IDLE_BYTES:
            _pop_oldest()


def _take(size: int) -> np.ndarray:
    passed_over = []
    try:
        while True:  # newest first, which the cache may still hold
            block = _idle.pop()
            if size <= block.nbytes <= size + size // 4:
                return block
            passed_over.append(block)
    except IndexError:
        block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        return block[start : start + size]
    finally:
        _idle.extend(reversed(passed_over))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    block = _take(math.prod(shape) * dtype.itemsize)
    # Every view of the result has `lease` as its base, so the block is idle only when all are gone.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _give_back, block).atexit = False
    return np.ndarray(shape, dtype, lease)


def release_memory() -> None:
    """Free the host memory, at most 256 MB, that is kept from dead results for the next large ones.

    >>> polyops.release_memory()
    """
    _idle.clear()
