"""Chooses the blocks for the stages of a `Selection`."""

from polyops.backends.cuda.key import MAX_THREADS, WARP, RowGroup
from polyops.backends.cuda.tuning.config import Arch, LaunchConfig
from polyops.codegen.loop_nest import LoopNest
from polyops.codegen.selection.formula import SHORT_LIST, SHORTEST_CHUNK_BITS, Selection, chunk_count
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import larger, smaller

FUSED_CHUNKS = 128  # up to this many in a row, one kernel does both stages
_LANES = (1 << SHORTEST_CHUNK_BITS) // WARP
_VECTORS = 4
_LONGEST_WARP_ROW = 1024
_FEW_WARPS, _MANY_WARPS = 4, 16
_MAXIMA_WARPS, _MAXIMA_VECTORS = 4, 4
_PEER_COLUMNS = 8192  # the least that is worth a block in a shared sweep
_MOST_STEPS = 4  # of a block that finds maxima
_FILLING_BLOCKS = 32  # of those, for each multiprocessor


def _for_maxima(nest: LoopNest, arch: Arch) -> LaunchConfig:
    chunks, at_once = chunk_count(nest.length), _MAXIMA_WARPS * _MAXIMA_VECTORS
    waves = nest.row_count * chunks // (at_once * _FILLING_BLOCKS * arch.multiprocessors)
    part = at_once * smaller(larger(waves, 1), _MOST_STEPS)
    group = RowGroup(WARP, _MAXIMA_VECTORS, max_warps=_MAXIMA_WARPS)
    return LaunchConfig("chunk_maxima", _LANES, group, _MAXIMA_WARPS, ceil_div(chunks, part))


def _for_selecting(warps: int, blocks: int = 1) -> LaunchConfig:
    return LaunchConfig("selection", _LANES, RowGroup(WARP, _VECTORS, max_warps=warps), warps, blocks)


def configs_for(nest: LoopNest, formula: Selection, arch: Arch) -> list[LaunchConfig]:
    """One for each kernel. Its `blocks` share a row, but are no cluster."""
    has_long_list = formula.list_size > SHORT_LIST
    if nest.length <= _LONGEST_WARP_ROW and not has_long_list:
        return [_for_selecting(1)]
    # How many large blocks each row could have, with all of them on the GPU at once.
    room = arch.multiprocessors * (MAX_THREADS // WARP // _MANY_WARPS) // larger(nest.row_count, 1)
    warps = _MANY_WARPS if room > 0 or has_long_list else _FEW_WARPS
    if nest.length <= FUSED_CHUNKS << SHORTEST_CHUNK_BITS:
        return [_for_selecting(warps)]
    blocks = smaller(larger(room, 1), ceil_div(nest.length, _PEER_COLUMNS)) if formula.weighs_all else 1
    return [_for_maxima(nest, arch), _for_selecting(warps, blocks)]
