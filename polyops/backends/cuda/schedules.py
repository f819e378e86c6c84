"""Lays some work out as CUDA grids: one, or a few stages for rows that are cut into parts."""

import math
from typing import NamedTuple

from polyops.backends.cuda import teams
from polyops.backends.cuda.spec import DISGUISED_USES, CudaSpec
from polyops.backends.cuda.teams import ACCESS_BYTES, Chip, Geometry
from polyops.backends.spec import Binding, bind
from polyops.backends.split import split
from polyops.backends.work import Walk, Work
from polyops.shapes import ceil_div

_FEWEST_OVERLAPPED = 1 << 15  # elements: below this the host's time is what counts, and overlapping adds to it
_FEWEST_THREADS = 128  # in a block: the GPU starts smaller ones too slowly


class Grid(NamedTuple):
    """One launch."""

    spec: CudaSpec
    binding: Binding
    blocks: int
    block: tuple[int, int]
    cluster: int
    overlaps: bool  # it may start while the kernel before it ends


class Plan(NamedTuple):
    grids: list[Grid]
    workspace_bytes: int = 0


def _grid(work: Work, geometry: Geometry, chip: Chip, misaligned: frozenset[str], backwards: bool = False) -> Grid:
    kernel, lanes, team, warps, blocks, _ = geometry

    def loads_whole(walk: Walk) -> bool:
        size = lanes * walk.itemsize
        others = (*walk.rows[:-1], *walk.columns) if work.across else (*walk.rows, *walk.columns[:-1])
        aligned = walk.base not in misaligned and not any(step % size for step in others)
        overlaps = work.across and work.rows[-1] % lanes
        return aligned and not overlaps and size <= ACCESS_BYTES and not team.interleaved

    # Across rows, a team takes the next `width` vectors, even from two outer indices, unless it is wider than one.
    abreast = max(ceil_div(work.rows[-1], lanes), team.width) if work.across else work.rows[-1]
    vectors = math.prod(work.rows[:-1]) * abreast
    count = ceil_div(vectors, team.width)
    settings = {
        "count": count,
        "vectors": vectors,
        "abreast": abreast,
        "warps": warps,
        "blocks": blocks,
        "backwards": int(backwards),
    }
    settings |= {f"zero_for_{use}": 0 for use in DISGUISED_USES}
    binding = bind(work, lanes, {f"team.{name}": value for name, value in settings.items()}, loads_whole)
    ragged = team.interleaved > 0 or (not work.across and work.length % lanes != 0)
    load_hint = "global" if work.emits else "global.L1::no_allocate"
    spec = CudaSpec(kernel, binding.layout, team, ragged, chip.capability, load_hint)
    threads = team.width * team.depth * warps
    is_small = work.row_count * work.span < _FEWEST_OVERLAPPED and "@workspace" not in work.arguments
    overlaps = spec.overlaps_launch and not is_small
    in_block = 1 if team.many_blocks else max(_FEWEST_THREADS // threads, 1)
    return Grid(spec, binding, ceil_div(count, in_block * team.turns) * blocks, (threads, in_block), blocks, overlaps)


def plan_for(work: Work, chip: Chip, misaligned: frozenset[str] = frozenset()) -> Plan:
    """`misaligned` names the arguments whose addresses are not multiples of 16."""
    geometry = teams.geometry_for(work, chip)
    if geometry.part is None:
        return Plan([_grid(work, geometry, chip, misaligned)])
    stages = split(work, geometry.part)
    grids = [
        # The output stage starts from the end, which the cache still holds from the first stage.
        _grid(stage, geometry if stage.part else teams.for_merging(stage, chip), chip, misaligned, position == 2)
        for position, stage in enumerate(stages.works)
    ]
    return Plan(grids, stages.workspace_bytes)
