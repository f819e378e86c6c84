"""Merges the states of a team's threads: by shuffles in a warp, then through each block's shared memory.

Every thread ends with the same bits, in an order that the team's shape alone decides.
"""

from collections.abc import Iterator, Sequence

from polyops.backends.cuda import ptx
from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.spec import WARP
from polyops.backends.job import State, add
from polyops.dtypes import UINT32
from polyops.lanes import Value, Values, concatenate, tree_reduce, when, where
from polyops.lanes.bridge import flatten, unflatten


def _merge_in_warp(job: CudaJob, row: Values, states: Sequence[State], levels: int) -> State:
    """Merges this thread's states with those of its neighbours, in aligned groups of `levels`."""
    distances = [job.team.width << bit for bit in range(levels.bit_length() - 1)]
    peak = states[0][0]
    if job.formula.peaked:
        peak = tree_reduce(job.formula.higher, [own for own, _ in states])
        for distance in distances:
            peak = job.formula.higher(ptx.butterfly(peak, distance), peak)
    sums = tree_reduce(add, [job.rebased(row, state, peak) for state in states])
    for distance in distances:
        sums = tuple(value + ptx.butterfly(value, distance) for value in sums)
    return peak, sums


def _words(state: State) -> list[Value]:
    return [word for value in flatten(state)[0] for word in value.view(UINT32).split()]


def _state_bytes(job: CudaJob) -> int:
    """Of the states that a warp holds side by side."""
    return 4 * job.team.width * len(_words(job.identity(job.row_lanes)))


class _Exchange:
    """Shared memory with room for a warp's states in each of `slots`. Neighbours use different banks."""

    def __init__(self, job: CudaJob, name: str, slots: int) -> None:
        self.job, self.slots, self.stride = job, slots, 4 * slots * job.team.width
        self.address = ptx.shared_memory(name, slots * _state_bytes(job)) + 4 * job.side

    def slot(self, slot: Value) -> Value:
        return self.address + slot * (4 * self.job.team.width)

    def fields(self, address: Value, state: State) -> Iterator[tuple[Value, Value]]:
        return ((address + position * self.stride, word) for position, word in enumerate(_words(state)))

    def _read(self, address: Value, live: Value) -> State:
        identity = self.job.identity(self.job.row_lanes)
        words = (ptx.load("shared", UINT32, at, 1, live) for at, _ in self.fields(address, identity))

        def value_like(empty: Value) -> Value:
            bits = concatenate([next(words) for _ in range(empty.dtype.itemsize * empty.lanes // 4)])
            return where(live, bits.view(empty.dtype), empty)

        empties, structure = flatten(identity)
        return unflatten(structure, (value_like(empty).llvm for empty in empties))

    def merged(self, row: Values, first_slot: Value | int, count: Value) -> State:
        levels = min(self.slots, self.job.team.depth)
        members = [(self.job.level & (levels - 1)) + start for start in range(0, self.slots, levels)]
        states = [self._read(self.slot(member + first_slot), member < count) for member in members]
        return _merge_in_warp(self.job, row, states, levels)


def _mailbox() -> Value:
    """The barrier that counts the bytes which other blocks of the cluster have sent to this one."""
    return ptx.shared_memory("mailbox", 8)


def prepare(job: CudaJob) -> None:
    """Runs as the kernel starts, so that every block is ready to receive by the time any sends."""
    if job.team.many_blocks:
        with when(ptx.special("tid.x") == 0):
            ptx.expect_bytes(_mailbox(), job.setting("blocks") * _state_bytes(job))
        ptx.order("barrier.cluster.arrive.relaxed;")


def combine(job: CudaJob, row: Values, state: State) -> State:
    team = job.team
    if not job.formula.reduces:
        return state
    if team.depth > 1:
        state = _merge_in_warp(job, row, [state], team.depth)
    if not team.many_warps:
        return state

    warps = job.setting("warps")
    in_block, first_slot = (_Exchange(job, "warp_states", team.most_threads // WARP), ptx.special("tid.y") * warps)
    for address, word in in_block.fields(in_block.slot(first_slot + job.warp), state):
        ptx.store("shared", address, word, job.level == 0)
    ptx.order("bar.sync 0;")
    if not team.many_blocks:
        return in_block.merged(row, first_slot, warps)

    # Each block sends to all, so that none needs another to be alive afterwards. A barrier across the
    # cluster would do in place of the mailbox, but brings a memory fence that costs a tenth of the speed.
    in_cluster, blocks = _Exchange(job, "block_states", team.most_blocks), job.setting("blocks")
    ptx.order("barrier.cluster.wait;")
    with when(job.warp == 0):
        state = in_block.merged(row, first_slot, warps)
        for start in range(0, team.most_blocks, team.depth):
            peer = job.level + start
            with when(peer < blocks):
                slot, mailbox = ptx.in_block(in_cluster.slot(job.rank), peer), ptx.in_block(_mailbox(), peer)
                for address, word in in_cluster.fields(slot, state):
                    ptx.send(address, word, mailbox)
    ptx.wait_for_bytes(_mailbox())
    return in_cluster.merged(row, 0, blocks)
