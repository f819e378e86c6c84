"""Runs the work of a first call, such as an import or a compile, where no signal or fork can break into it.

Python runs signal handlers on the main thread, between any two lines. One that raises would leave numba half
imported, or be swallowed by one of its finalizers, and one that calls an op would enter the compiler twice.
So the main thread hands such work to another thread, and only waits.
"""

import _thread
import atexit

# These two take their own locks before a fork. Imported first, they do so after the fork has waited for ours.
import contextlib
import functools
import importlib
import logging  # noqa: F401
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from polyops.core.forks import register_at_fork

T = TypeVar("T")

lock: Any = threading.RLock()


def _wait_until_idle() -> None:
    with lock:
        pass


# A child would inherit the locks of an import or compile that is half done, and no thread to finish it.
register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
# After an interrupt a compile goes on, and would crash if LLVM were unloaded under it.
atexit.register(_wait_until_idle)


def protected(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, one at a time. If the caller is interrupted, the work still runs to its end."""
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            with lock:
                outcome.put((function(*arguments), None))
        except BaseException as error:
            outcome.put((None, error))

    started = False
    if threading.get_ident() == threading.main_thread().ident and not lock._is_owned() and not sys.is_finalizing():
        with contextlib.suppress(RuntimeError):  # the process may have all the threads that it is allowed
            started = bool(_thread.start_new_thread(work, ()))  # unlike Thread.start, this is one step
    if not started:
        work()
    result, error = outcome.get()
    if error is not None:
        raise error
    return result


def once(function: Callable[..., T]) -> Any:
    """A decorator for `protected` work whose result is kept."""
    return functools.cache(functools.wraps(function)(functools.partial(protected, function)))


# For a module that is too slow or too optional for `import polyops`.
imported = once(importlib.import_module)


class LazyModule:
    """Imports a module when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(imported(self._name), attribute)
