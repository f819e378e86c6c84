"""Reduces over the threads that a row group has in one block: by shuffles, then through shared memory.

Every thread ends with the same bits, in an order that the group's shape alone decides.
"""

import operator
from collections.abc import Callable, Sequence

from polyops.backends.cuda.device import ptx
from polyops.backends.cuda.device.emitter import CudaEmitter
from polyops.backends.cuda.key import WARP
from polyops.codegen.emitter import Row, State, add
from polyops.codegen.formula import Vectors
from polyops.codegen.simd import Value, minimum, tree_reduce

Operator = Callable[[Value, Value], Value]


class Slots:
    """Shared memory with `count` slots, `each` for a group. A slot has `width` values shaped as `like` is."""

    def __init__(self, emitter: CudaEmitter, name: str, like: Value, count: int, each: Value | int) -> None:
        size = like.dtype.itemsize * like.lanes
        self.like, self.slot_bytes = like, size * emitter.group.width
        memory = ptx.shared_memory(f"{name}_{emitter.round}", count * self.slot_bytes)
        self.start = memory + size * emitter.place_in_width + emitter.group_in_block * each * self.slot_bytes

    def address(self, slot: Value) -> Value:
        return self.start + slot * self.slot_bytes

    def read(self, slot: Value, used: Value, is_sum: bool) -> Value:
        """Past the `used` slots it gives what changes nothing: zeros to add, or the last maximum again."""
        address, live = (self.address(slot), slot < used) if is_sum else (self.address(minimum(slot, used - 1)), None)
        return ptx.load("shared", self.like.dtype, address, self.like.lanes, live)


def slots_to_read(emitter: CudaEmitter, count: int) -> tuple[list[Value], int]:
    """Which of `count` slots this thread reads, and how many neighbouring threads read them all between them."""
    threads = min(count, emitter.group.threads_per_row)
    return [(emitter.place_in_row & (threads - 1)) + start for start in range(0, count, threads)], threads


def over_warp(emitter: CudaEmitter, value: Value, combine: Operator, threads: int) -> Value:
    for bit in range(threads.bit_length() - 1):
        value = combine(ptx.butterfly(value, emitter.group.width << bit), value)
    return value


def over_block(emitter: CudaEmitter, name: str, values: Vectors, combine: Operator) -> Vectors:
    """The shared memory of a `name` may be used again only after another barrier, such as another name's."""
    group, warps = emitter.group, emitter.setting("warps")
    values = tuple(over_warp(emitter, value, combine, group.threads_per_row) for value in values)
    if group.max_warps == 1 or not values:
        return values
    count = emitter.key.max_threads // WARP
    buffers = [Slots(emitter, f"{name}{i}", value, count, warps) for i, value in enumerate(values)]
    for slots, value in zip(buffers, values, strict=True):
        ptx.store("shared", slots.address(emitter.warp), value, emitter.place_in_row == 0)
    ptx.wait_for_block()
    own, threads = slots_to_read(emitter, group.max_warps)
    read = ([slots.read(warp, warps, combine is operator.add) for warp in own] for slots in buffers)
    return tuple(over_warp(emitter, tree_reduce(combine, partials), combine, threads) for partials in read)


def combined(emitter: CudaEmitter, row: Row, states: Sequence[State], threads: int | None = None) -> State:
    """States that have maxima of their own, as one: over that many neighbouring threads, or else over the block."""
    # This may follow an earlier reduction over the block. Maxima and sums in alternation put a barrier between uses.
    suffix = "" if all(states[0]) else "_again"

    def reduced(name: str, values: Vectors, combine: Operator) -> Vectors:
        if threads:
            return tuple(over_warp(emitter, value, combine, threads) for value in values)
        return over_block(emitter, name + suffix, values, combine)

    maxima = reduced("maxima", tree_reduce(emitter.larger, [own for own, _ in states]), emitter.formula.larger)
    sums = tree_reduce(add, [emitter.rescaled(row, state, maxima) for state in states])
    return maxima, reduced("sums", sums, operator.add)
