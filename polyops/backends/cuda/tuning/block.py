"""Chooses what fits in a block's shared memory, and what its row groups move together."""

from polyops.backends.cuda import key
from polyops.backends.cuda.key import ACCESS_BYTES, BLOCK_THREADS, MAX_THREADS, WARP
from polyops.backends.cuda.tuning.config import (
    Arch,
    LaunchConfig,
    is_costly,
    needs_registers,
    needs_row_twice,
    shared_inputs,
)
from polyops.codegen.loop_nest import LoopNest, View
from polyops.core.shapes import ceil_div, contiguous_strides
from polyops.core.symbolic import larger

MIN_THREADS = 128  # in a block: the GPU starts smaller ones too slowly
_SHARED_BYTES = 47 << 10  # in a block, less some for barriers and padding
_MAX_COALESCED_BYTES = 16 << 10
_PREFETCHED_SHARE = 0.12  # of L2: fewer bytes arrive too late, and more leave the cache before they are used


def max_width(nest: LoopNest, lanes: int, warps: int) -> int:
    """The widest row group that has room for the statistics of that many warps."""
    row_bytes = key.statistic_bytes(nest.formula) * lanes * warps
    return next((width for width in (32, 16, 8, 4, 2) if width * row_bytes <= _SHARED_BYTES), 1)


def max_groups(nest: LoopNest, config: LaunchConfig, thread_bytes: int = 0) -> int:
    """How many groups' statistics fit in a block's shared memory, beside `thread_bytes` for each thread."""
    group, rounds = config.group, key.rounds_of(nest.formula)
    rows = group.width * (config.lanes if nest.is_outer else 1) * group.is_multiwarp
    block_bytes = rows * sum(map(key.statistic_bytes, rounds))
    # A round that lacks maxima or sums may need its slots twice: see `block_reduce.combined`.
    warp_bytes = block_bytes + rows * sum(key.statistic_bytes(f) for f in rounds if not (f.max_count and f.sum_count))
    group_threads = group.width * group.threads_per_row * config.warps_rounded_up

    def fits(groups: int) -> bool:
        threads, blocks = max(groups * group_threads, BLOCK_THREADS), group.max_blocks * (group.max_blocks > 1)
        slots = threads // WARP * warp_bytes + groups * blocks * block_bytes
        return slots + (threads + groups) * thread_bytes <= _SHARED_BYTES

    most = MAX_THREADS // group_threads
    return next((most >> halvings for halvings in range(most.bit_length()) if fits(most >> halvings)), 0)


def coalesced_rows(nest: LoopNest, config: LaunchConfig, groups: int, misaligned: frozenset[str]) -> int:
    """A block's rows, if they follow one another in every output and would be stored a few bytes at a time; or 0."""
    group, lanes, rows = config.group, config.lanes, groups * config.group.rows_per_group
    if nest.is_outer or group.is_multiwarp or group.interleave or nest.formula.may_skip_rows or not nest.outputs:
        return 0

    def suits(out: View) -> bool:
        offsets = out.start or 0, rows * out.itemsize
        is_aligned = out.base not in misaligned and not any(offset % ACCESS_BYTES for offset in offsets)
        is_dense = (*out.rows, *out.columns) == contiguous_strides((*nest.rows, nest.length), out.itemsize)
        return lanes * out.itemsize < ACCESS_BYTES and is_aligned and is_dense

    size = rows * group.threads_per_row * group.vectors * lanes * sum(out.itemsize for out in nest.outputs)
    fits = size <= _MAX_COALESCED_BYTES and groups * group.threads_per_row <= BLOCK_THREADS
    return rows if fits and all(map(suits, nest.outputs)) and nest.length % lanes == 0 and nest.length > lanes else 0


def prefetch_distance(nest: LoopNest, config: LaunchConfig, arch: Arch, clusters: int) -> int:
    """How many of the grid's `clusters` ahead each asks the cache for rows; 0 where that does not pay.

    It pays where a block goes long without loading, unless instructions are what limits it. Light rounds with no
    stores after them are too short for that.
    """
    computes = needs_registers(nest) if nest.is_outer else is_costly(nest) and config.group.threads_per_row >= 8
    shared = [view.name for view in shared_inputs(nest)]
    has_passes = bool(nest.outputs and (shared or nest.formula.earlier_rounds))
    waits = has_passes and not nest.is_outer and config.group.threads_per_row == WARP
    pauses = computes or waits or config.group.max_blocks > 1
    if config.kernel != "resident" or not needs_row_twice(nest) or nest.formula.draws or not pauses:
        return 0
    streams = (view for view in nest.elements if not view.written and view.name not in shared)
    size = nest.row_count * nest.length * sum(view.itemsize for view in streams)
    ahead = int(_PREFETCHED_SHARE * arch.l2_bytes)
    # The least distance is one cluster's rows, which a small cache may not have room for.
    return 0 if size > ahead * clusters else ceil_div(ahead * clusters, larger(size, ahead))
