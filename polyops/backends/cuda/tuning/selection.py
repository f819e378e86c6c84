"""Chooses the blocks for the stages of a `Selection`."""

from polyops.backends.cuda.key import MAX_THREADS, WARP, Kernel, RowGroup
from polyops.backends.cuda.tuning.config import Arch, LaunchConfig
from polyops.codegen.loop_nest import LoopNest
from polyops.codegen.selection.formula import SHORT_LIST, SHORTEST_CHUNK_BITS, Selection, chunk_count
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import larger, smaller

FUSED_CHUNKS = 128  # up to this many in a row, one kernel does both stages
SHARED_SWEEPS = 10  # enough for a radix select among equal float32s, and then for top-p
_LANES = (1 << SHORTEST_CHUNK_BITS) // WARP
_VECTORS = 4
_LONGEST_WARP_ROW = 1024
_FEW_WARPS, _MANY_WARPS = 4, 16
_PEER_COLUMNS = 8192  # the least that is worth a block in a shared sweep


def _config(kernel: Kernel, warps: int, blocks: int = 1) -> LaunchConfig:
    return LaunchConfig(kernel, _LANES, RowGroup(WARP, _VECTORS, max_warps=warps), warps, blocks)


def configs_for(nest: LoopNest, formula: Selection, arch: Arch) -> list[LaunchConfig]:
    """One for each kernel. Its `blocks` share a row, but are no cluster."""
    has_long_list = formula.list_size > SHORT_LIST
    if nest.length <= _LONGEST_WARP_ROW and not has_long_list:
        return [_config("selection", 1)]
    # How many large blocks each row could have, with all of them on the GPU at once.
    room = arch.multiprocessors * (MAX_THREADS // WARP // _MANY_WARPS) // larger(nest.row_count, 1)
    warps = _MANY_WARPS if room > 0 or has_long_list else _FEW_WARPS
    if nest.length <= FUSED_CHUNKS << SHORTEST_CHUNK_BITS:
        return [_config("selection", warps)]
    parts = ceil_div(chunk_count(nest.length), _FEW_WARPS * _VECTORS)
    peers = smaller(larger(room, 1), ceil_div(nest.length, _PEER_COLUMNS)) if formula.shared_words else 1
    return [_config("chunk_maxima", _FEW_WARPS, parts), _config("selection", warps, peers)]
