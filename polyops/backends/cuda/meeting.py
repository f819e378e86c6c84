"""Merges the states of a team's blocks, while each keeps its share of the row in registers.

The blocks of a cluster write to each other's shared memory. A relay, which may span the whole GPU, goes
through a workspace in global memory; it is launched so that all its blocks run at once.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from polyops.backends.cuda import combining, ptx
from polyops.backends.cuda.combining import Slots
from polyops.backends.cuda.job import CudaJob
from polyops.backends.job import State
from polyops.lanes import Value, Values, concatenate, minimum, retry, tree_reduce, when, where


def _statistics(job: CudaJob, state: State) -> list[Value]:
    peak, sums = state
    return [peak] * job.formula.peaked + list(sums)


def _merged(job: CudaJob, row: Values, read: Callable[[list[Value]], Sequence[list[Value]]]) -> State:
    """`read` gives the statistics of some blocks. Each warp reads all if they are few; else they share them."""
    team, blocks = job.team, job.setting("blocks")
    levels = min(team.most_blocks, team.depth)
    if by_warp := team.most_blocks <= 2 * team.depth and not team.relayed:
        ranks = [(job.level & (levels - 1)) + start for start in range(0, team.most_blocks, levels)]
    else:
        # Such a team's blocks have more than half of the most warps.
        turns = range(-(-team.most_blocks // (team.depth * team.most_warps)))
        ranks = [(job.warp + turn * job.setting("warps")) * team.depth + job.level for turn in turns]
    nothing, _ = job.identity(job.row_lanes)
    # In place of a block that is not there: another's peak, with nothing under it.
    states = [
        (
            found[0] if job.formula.peaked else nothing,
            tuple(where(rank < blocks, v, 0) for v in found[job.formula.peaked :]),
        )
        for rank, found in zip(ranks, read([minimum(rank, blocks - 1) for rank in ranks]), strict=True)
    ]
    return combining.merged(job, row, states, levels if by_warp else None)


def _mailbox() -> Value:
    """The barrier that counts the bytes which the blocks of the cluster have sent to this one."""
    return ptx.shared_memory("mailbox", 8)


def prepare(job: CudaJob) -> None:
    """Runs as the kernel starts, so that every block of a cluster is ready to receive by the time any sends."""
    if job.team.clustered:
        size = sum(value.dtype.itemsize * value.lanes for value in _statistics(job, job.identity(job.row_lanes)))
        with when((job.thread | job.team_in_block) == 0):
            ptx.expect_bytes(_mailbox(), job.setting("blocks") * (size * job.team.width * job.spec.crossing_teams))
        ptx.order("barrier.cluster.arrive.relaxed;")


def _in_cluster(job: CudaJob, row: Values, own: list[Value]) -> State:
    # Each block sends to all, so that none needs another to be alive afterwards. A barrier across the
    # cluster would do in place of the mailbox, but brings a memory fence that costs a tenth of the speed.
    most = job.team.most_blocks
    stores = [Slots(job, f"blocks{i}", value, most * job.spec.crossing_teams) for i, value in enumerate(own)]
    first = job.team_in_block * most
    ptx.order("barrier.cluster.wait;")
    for start in range(0, most, job.team.depth):
        peer = job.level + start
        with when((job.warp == 0) & (peer < job.setting("blocks"))):
            for slots, value in zip(stores, own, strict=True):
                ptx.send(ptx.in_block(slots.address(first + row.rank), peer), value, ptx.in_block(_mailbox(), peer))
    ptx.wait_for_bytes(_mailbox())
    return _merged(job, row, lambda ranks: [[slots.read(first + rank) for slots in stores] for rank in ranks])


def _in_relay(job: CudaJob, row: Values, own: list[Value]) -> State:
    # The workspace starts with every bit set, which is a NaN that is never sent. So each number tells
    # by itself that it has come, and no fence is needed.
    like, blocks = own[0], job.setting("blocks")
    bits = np.dtype(f"uint{8 * like.dtype.itemsize}")
    unsent, count = int(np.iinfo(bits).max), len(own) * like.lanes
    field_bytes = blocks * (job.team.width * bits.itemsize)
    start = job.word("@workspace") + row.team_number * (field_bytes * count) + job.side * bits.itemsize

    def fields(rank: Value) -> list[Value]:
        return [start + (rank * (job.team.width * bits.itemsize) + field_bytes * field) for field in range(count)]

    with when((job.level | job.warp) == 0):
        for address, number in zip(fields(row.rank), (n for value in own for n in value.split()), strict=True):
            ptx.publish(address, minimum(number.view(bits), unsent - 1))

    def read(ranks: list[Value]) -> list[list[Value]]:
        def attempt() -> tuple[Value, list[list[Value]]]:
            found = [[ptx.observe(bits, address) for address in fields(rank)] for rank in ranks]
            return tree_reduce(operator.and_, [word != unsent for words in found for word in words]), found

        return [
            [concatenate(words[at : at + like.lanes]).view(like.dtype) for at in range(0, count, like.lanes)]
            for words in retry(attempt)
        ]

    return _merged(job, row, read)


def meet(job: CudaJob, row: Values, state: State) -> State:
    """The whole row's state, from this block's."""
    if not job.team.many_blocks:
        return state
    return (_in_relay if job.team.relayed else _in_cluster)(job, row, _statistics(job, state))
