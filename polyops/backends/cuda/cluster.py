"""Merges the states of a cluster's blocks, which write them to each other's shared memory."""

import functools
import operator

from polyops.backends.cuda import combining, ptx
from polyops.backends.cuda.combining import Slots
from polyops.backends.cuda.job import CudaJob
from polyops.backends.job import State
from polyops.dtypes import UINT32
from polyops.lanes import Value, Values, when
from polyops.shapes import ceil_div


def _mailbox() -> Value:
    """The barrier that counts the bytes which the blocks of the cluster have sent to this one."""
    return ptx.shared_memory("mailbox", 8)


def prepare(job: CudaJob) -> None:
    """Runs as the kernel starts, so that every block is ready to receive by the time any sends."""
    if job.team.many_blocks:
        sent = combining.statistics(job, job.identity(job.row_lanes))
        size = sum(value.dtype.itemsize * value.lanes for value in sent)
        with when((job.thread | job.team_in_block) == 0):
            ptx.expect_bytes(_mailbox(), job.setting("blocks") * (size * job.team.width * job.spec.block_teams))
        ptx.order("barrier.cluster.arrive.relaxed;")


def _after_picking(job: CudaJob, row: Values) -> Value | int:
    """A zero that waits for the picked element, which another block may overwrite once it hears from this one."""
    if not job.formula.picks or not job.results:
        return 0
    return row.picked.view(UINT32).reduce(operator.or_) & job.setting("zero_for_output")


def _exchanged(job: CudaJob, row: Values, own: list[Value]) -> list[Slots]:
    """Each block sends to all, so that none needs another to be alive afterwards.

    A barrier across the cluster would do in place of the mailbox, but its memory fence costs a tenth of the speed.
    """
    most = job.team.most_blocks
    stores = [Slots(job, f"blocks{i}", value, most * job.spec.block_teams, most) for i, value in enumerate(own)]
    ptx.order("barrier.cluster.wait;")
    for start in range(0, most, job.team.depth):
        peer = job.level + start + _after_picking(job, row)
        with when((job.warp == 0) & (peer < job.setting("blocks"))):
            for slots, value in zip(stores, own, strict=True):
                ptx.send(ptx.in_block(slots.address(job.rank), peer), value, ptx.in_block(_mailbox(), peer))
    ptx.wait_for_bytes(_mailbox())
    return stores


def merged(job: CudaJob, row: Values, state: State) -> State:
    """The whole row's state, from this block's."""
    team, blocks = job.team, job.setting("blocks")
    if not team.many_blocks:
        return state
    stores = _exchanged(job, row, combining.statistics(job, state))
    read = functools.partial(combining.state_in, job, stores, members=blocks)
    if team.most_blocks <= 2 * team.depth:
        ranks, levels = combining.dealt(job, team.most_blocks)
        return combining.merged(job, row, list(map(read, ranks)), levels)
    # Too many for each warp to merge by itself. Blocks have the most warps, or at least one for each block.
    turns = range(ceil_div(team.most_blocks, team.depth * team.most_warps))
    ranks = [(job.warp + turn * job.setting("warps")) * team.depth + job.level for turn in turns]
    return combining.merged(job, row, list(map(read, ranks)))
