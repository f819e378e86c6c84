"""Loops and variables over `Value`s, for an algorithm that both devices share. A numba function serves only one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from polyops.codegen.simd.target import builder
from polyops.codegen.simd.value import Value, agree, when


class Variable:
    """A value that a loop or a `when` block may change. It keeps the dtype and the lanes that it starts with."""

    def __init__(self, initial: Value) -> None:
        with builder().goto_entry_block():  # from where LLVM moves it to a register
            self._slot = builder().alloca(initial.llvm.type)
        self._initial = initial
        self.set(initial)

    @property
    def value(self) -> Value:
        return self._initial.like(builder().load(self._slot))

    def set(self, value: Any) -> None:
        builder().store(agree(self._initial, value)[1].astype(self._initial.dtype).llvm, self._slot)


@contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block(name) for name in ("test", "body", "after"))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().llvm, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


@contextmanager
def for_range(start: Value, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    counter = Variable(start)
    with while_loop(lambda: counter.value < stop):
        yield counter.value
        counter.set(counter.value + step)


@contextmanager
def leavable() -> Iterator[Callable[[Value], None]]:
    """A block with a function that jumps to its end if a condition holds."""
    end = builder().append_basic_block("end")

    def leave_if(condition: Value) -> None:
        with when(condition):
            builder().branch(end)

    yield leave_if
    builder().branch(end)
    builder().position_at_end(end)
