"""Combines the states of a cluster's blocks, which write them to each other's shared memory."""

import operator

from polyops.backends.cuda.device import block_reduce, ptx
from polyops.backends.cuda.device.block_reduce import Slots
from polyops.backends.cuda.device.emitter import CudaEmitter
from polyops.backends.cuda.key import rounds_of, statistic_bytes
from polyops.codegen.emitter import Row, State
from polyops.codegen.formula import Vectors
from polyops.codegen.simd import Value, when
from polyops.core.dtypes import UINT32
from polyops.core.shapes import ceil_div


def _mailbox(round_number: int) -> Value:
    """The barrier that counts the bytes which the blocks of the cluster have sent to this one in that round."""
    return ptx.shared_memory(f"mailbox{round_number}", 8)


def prepare(emitter: CudaEmitter) -> None:
    """Runs as the kernel starts, so that every block is ready to receive by the time any sends."""
    if emitter.group.max_blocks > 1:
        rows = emitter.row_lanes * emitter.group.width * emitter.key.block_groups
        with when((emitter.thread | emitter.group_in_block) == 0):
            for number, formula in enumerate(rounds_of(emitter.formula)):
                if formula.reduces:
                    ptx.expect_bytes(_mailbox(number), emitter.setting("blocks") * (statistic_bytes(formula) * rows))
        ptx.order("barrier.cluster.arrive.relaxed;")


def _after_gathering(emitter: CudaEmitter, row: Row) -> Value | int:
    """A zero that waits for the gathered element, which another block may overwrite once it hears from this one."""
    if row.gathered is None:
        return 0
    return row.gathered.view(UINT32).reduce(operator.or_) & emitter.setting("zero_for_outputs0")


def _exchanged(emitter: CudaEmitter, row: Row, own: Vectors) -> list[Slots]:
    """Each block sends to all, so that none needs another to be alive afterwards.

    A barrier across the cluster would do in place of the mailbox, but its memory fence costs a tenth of the speed.
    """
    most, mailbox = emitter.group.max_blocks, _mailbox(emitter.round)
    count = most * emitter.key.block_groups
    buffers = [Slots(emitter, f"blocks{i}", value, count, most) for i, value in enumerate(own)]
    for start in range(0, most, emitter.group.threads_per_row):
        peer = emitter.place_in_row + start + _after_gathering(emitter, row)
        with when((emitter.warp == 0) & (peer < emitter.setting("blocks"))):
            for slots, value in zip(buffers, own, strict=True):
                ptx.send(ptx.in_block(slots.address(emitter.block_rank), peer), value, ptx.in_block(mailbox, peer))
    ptx.wait_for_bytes(mailbox)
    return buffers


def combined(emitter: CudaEmitter, row: Row, state: State) -> State:
    """The whole row's state, from this block's."""
    group, (maxima, sums) = emitter.group, state
    if group.max_blocks > 1 and emitter.round == 0:
        ptx.order("barrier.cluster.wait;")
    if group.max_blocks == 1 or not emitter.formula.reduces:
        return state
    buffers, count = _exchanged(emitter, row, (*maxima, *sums)), len(maxima)

    def state_of(rank: Value) -> State:
        values = tuple(slots.read(rank, emitter.setting("blocks"), i >= count) for i, slots in enumerate(buffers))
        return values[:count], values[count:]

    if group.max_blocks <= 2 * group.threads_per_row:
        ranks, threads = block_reduce.slots_to_read(emitter, group.max_blocks)
        return block_reduce.combined(emitter, row, list(map(state_of, ranks)), threads)
    # These are too many for each warp to read them all. A block has the most warps, or at least one for each block.
    reads = range(ceil_div(group.max_blocks, group.threads_per_row * group.max_warps))
    warps = (emitter.warp + number * emitter.setting("warps") for number in reads)
    states = [state_of(warp * group.threads_per_row + emitter.place_in_row) for warp in warps]
    return block_reduce.combined(emitter, row, states)
