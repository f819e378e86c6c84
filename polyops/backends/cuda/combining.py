"""Merges the states of a team's threads: by shuffles in a warp, then through each block's shared memory.

Every thread ends with the same bits, in an order that the team's shape alone decides.
"""

from collections.abc import Iterator, Sequence

from polyops.backends.cuda import ptx
from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.schedules import WARP
from polyops.backends.job import State, add
from polyops.dtypes import UINT32
from polyops.lanes import Value, Values, concatenate, tree_reduce, where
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


class _Exchange:
    """Shared memory with room for a state in each of `slots`, laid out so that neighbours use different banks."""

    def __init__(self, job: CudaJob, name: str, slots: int, like: State) -> None:
        self.job, self.like, self.stride = job, like, 4 * slots * job.team.width
        self.address = ptx.shared_memory(name, self.stride * len(self._words(like))) + 4 * job.side

    @staticmethod
    def _words(state: State) -> list[Value]:
        return [word for value in flatten(state)[0] for word in value.view(UINT32).split()]

    def slot(self, slot: Value) -> Value:
        return self.address + slot * (4 * self.job.team.width)

    def write(self, space: str, address: Value, state: State, live: Value) -> None:
        for position, word in enumerate(self._words(state)):
            ptx.store(space, address + position * self.stride, word, live)

    def _read(self, address: Value, live: Value) -> State:
        nothing, structure = flatten(self.job.identity(self.job.row_lanes))
        offsets = iter(range(0, 1 << 20, self.stride))

        def values() -> Iterator[Value]:
            for empty in nothing:
                count = empty.dtype.itemsize * empty.lanes // 4
                words = [ptx.load("shared", UINT32, address + next(offsets), 1, live) for _ in range(count)]
                yield where(live, concatenate(words).view(empty.dtype), empty)

        return unflatten(structure, (value.llvm for value in values()))

    def merged(self, row: Values, first_slot: Value | int, count: Value, most: int) -> State:
        levels = min(most, self.job.team.depth)
        members = [(self.job.level & (levels - 1)) + start for start in range(0, most, levels)]
        states = [self._read(self.slot(member + first_slot), member < count) for member in members]
        return _merge_in_warp(self.job, row, states, levels)


def combine(job: CudaJob, row: Values, state: State) -> State:
    team = job.team
    if not job.formula.reduces:
        return state
    if team.depth > 1:
        state = _merge_in_warp(job, row, [state], team.depth)
    if team.many_warps:
        most_warps, warps = team.most_threads // WARP, job.setting("warps")
        exchange, first_slot = _Exchange(job, "warp_states", most_warps, state), ptx.special("tid.y") * warps
        exchange.write("shared", exchange.slot(first_slot + job.warp), state, job.level == 0)
        ptx.order("bar.sync 0;")
        state = exchange.merged(row, first_slot, warps, most_warps)
    if team.many_blocks:
        # Each block writes to all, so that none needs another to be alive after the barrier.
        exchange, blocks = _Exchange(job, "block_states", team.most_blocks, state), job.setting("blocks")
        ptx.order("barrier.cluster.wait;")  # for the arrival in `enter`: every block has started
        for start in range(0, team.most_blocks, team.depth):
            peer = job.level + start
            address = ptx.in_block(exchange.slot(job.rank), where(peer < blocks, peer, 0))
            exchange.write("shared::cluster", address, state, (peer < blocks) & (job.warp == 0))
        ptx.order("barrier.cluster.arrive; barrier.cluster.wait;")
        state = exchange.merged(row, 0, blocks, team.most_blocks)
    return state
