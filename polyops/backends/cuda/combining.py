"""Combines values over the threads that a team has in one block: by shuffles, then through shared memory.

Every thread ends with the same bits, in an order that the team's shape alone decides.
"""

import operator
from collections.abc import Callable, Sequence

from polyops.backends.cuda import ptx
from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.spec import WARP
from polyops.backends.job import State, add
from polyops.formulas.base import Sums
from polyops.lanes import Value, Values, minimum, tree_reduce

Combine = Callable[[Value, Value], Value]


class Slots:
    """Shared memory with `count` slots, `each` for a team. A slot has a value like `like` for each side."""

    def __init__(self, job: CudaJob, name: str, like: Value, count: int, each: Value | int) -> None:
        size = like.dtype.itemsize * like.lanes
        self.like, self.slot_bytes = like, size * job.team.width
        self.start = ptx.shared_memory(name, count * self.slot_bytes) + size * job.side
        self.start += job.team_in_block * each * self.slot_bytes

    def address(self, slot: Value) -> Value:
        return self.start + slot * self.slot_bytes

    def read(self, slot: Value, live: Value | None = None) -> Value:
        """Zeros where `live` is false."""
        return ptx.load("shared", self.like.dtype, self.address(slot), self.like.lanes, live)


def in_warp(job: CudaJob, value: Value, combine: Combine, levels: int) -> Value:
    """Over this thread's neighbours, in aligned groups of `levels`."""
    for bit in range(levels.bit_length() - 1):
        value = combine(ptx.butterfly(value, job.team.width << bit), value)
    return value


def dealt(job: CudaJob, count: int) -> tuple[list[Value], int]:
    """Which of `count` slots this thread reads, and how many neighbours read them all between them."""
    levels = min(count, job.team.depth)
    return [(job.level & (levels - 1)) + start for start in range(0, count, levels)], levels


def _posted(job: CudaJob, name: str, values: Sequence[Value]) -> list[Slots]:
    """A slot for each warp. A name's memory may be used again only after another barrier, such as another name's."""
    count, warps = job.spec.most_threads // WARP, job.setting("warps")
    stores = [Slots(job, f"{name}{i}", value, count, warps) for i, value in enumerate(values)]
    for slots, value in zip(stores, values, strict=True):
        ptx.store("shared", slots.address(job.warp), value, job.level == 0)
    ptx.wait_for_block()
    return stores


def _in_block(job: CudaJob, name: str, values: Sequence[Value], combine: Combine) -> tuple[Value, ...]:
    team = job.team
    values = tuple(in_warp(job, value, combine, team.depth) for value in values)
    if not team.many_warps or not values:
        return values
    stores, warps = _posted(job, name, values), job.setting("warps")
    members, levels = dealt(job, team.most_warps)

    def read(slots: Slots, member: Value) -> Value:
        """In place of a warp that is not there: zeros to add, or another's peak again."""
        if combine is operator.add:
            return slots.read(member, member < warps)
        return slots.read(minimum(member, warps - 1))

    return tuple(
        in_warp(job, tree_reduce(combine, [read(slots, member) for member in members]), combine, levels)
        for slots in stores
    )


def highest(job: CudaJob, peak: Value) -> Value:
    return _in_block(job, "peaks", [peak], job.formula.higher)[0] if job.formula.peaked else peak


def total(job: CudaJob, sums: Sums, name: str = "sums") -> Sums:
    return _in_block(job, name, sums, operator.add)


def merged(job: CudaJob, row: Values, states: Sequence[State], levels: int | None = None) -> State:
    """States with peaks of their own as one: over `levels` neighbours, or else over the block."""
    peak = states[0][0]
    if job.formula.peaked:
        peak = tree_reduce(job.formula.higher, [own for own, _ in states])
        peak = in_warp(job, peak, job.formula.higher, levels) if levels else highest(job, peak)
    sums = tree_reduce(add, [job.rebased(row, state, peak) for state in states])
    if levels:
        return peak, tuple(in_warp(job, value, operator.add, levels) for value in sums)
    return peak, total(job, sums, "sums" if job.formula.peaked else "merged_sums")


def statistics(job: CudaJob, state: State) -> list[Value]:
    peak, sums = state
    return [peak] * job.formula.peaked + list(sums)


def state_in(job: CudaJob, stores: Sequence[Slots], member: Value, members: Value) -> State:
    """From slots of `statistics`. In place of a member that is not there: another's peak, with nothing under it."""
    peaked = job.formula.peaked
    peak = stores[0].read(minimum(member, members - 1)) if peaked else job.identity(job.row_lanes)[0]
    return peak, tuple(slots.read(member, member < members) for slots in stores[peaked:])


def merged_by_warp(job: CudaJob, row: Values, state: State) -> State:
    """Over the block, with the same bits as if each of its warps were a block of a cluster."""
    if job.layout.across or not job.formula.reduces:  # across, each thread would have to rebase every warp's sums
        return merged(job, row, [state])
    state = merged(job, row, [state], job.team.depth)
    if not job.team.many_warps:
        return state
    stores, (warps, levels) = _posted(job, "states", statistics(job, state)), dealt(job, job.team.most_warps)
    return merged(job, row, [state_in(job, stores, warp, job.setting("warps")) for warp in warps], levels)
