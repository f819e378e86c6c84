"""Lays some work out as CUDA grids: one, or a few stages for rows that are cut into parts."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from polyops.backends.cuda import teams
from polyops.backends.cuda.spec import ACCESS_BYTES, DISGUISED_USES, CudaSpec
from polyops.backends.cuda.teams import Chip, Geometry, blocks
from polyops.backends.spec import Binding, bind
from polyops.backends.split import split
from polyops.backends.work import Walk, Work
from polyops.shapes import ceil_div

_FEWEST_OVERLAPPED = 1 << 15  # elements: below this the host's time is what counts, and overlapping adds to it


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


def _loads_whole(work: Work, geometry: Geometry, misaligned: frozenset[str], walk: Walk) -> bool:
    size = geometry.lanes * walk.itemsize
    others = (*walk.rows[:-1], *walk.columns) if work.across else (*walk.rows, *walk.columns[:-1])
    aligned = walk.base not in misaligned and not any(step % size for step in others)
    overlaps = work.across and work.rows[-1] % geometry.lanes
    return aligned and not overlaps and size <= ACCESS_BYTES and not geometry.team.interleaved


def divisor_words(size: int) -> tuple[int, int]:
    """The inverse, as the bits of an int64, and the shift with which `CudaJob.divide` multiplies.

    A GPU has no instruction to divide.
    """
    shift = max(size - 1, 0).bit_length()
    return ceil_div(1 << 63 + shift, max(size, 1)) - (1 << 64), shift


def _words(work: Work, geometry: Geometry, crosses: bool, backwards: bool) -> dict[str, int]:
    """The schedule's own arguments."""
    width = geometry.team.width
    # Across rows, a team takes the next `width` vectors, even from two outer indices, unless it is wider than one.
    abreast = max(ceil_div(work.rows[-1], geometry.lanes), width) if work.across else work.rows[-1]
    apart = work.rows[0] if crosses and work.across else 1
    vectors = math.prod(work.rows[:-1]) // apart * abreast
    settings = {
        "count": apart * ceil_div(vectors, width),
        "vectors": vectors,
        "abreast": abreast,
        "warps": geometry.warps,
        "blocks": geometry.blocks,
        "backwards": int(backwards),
    }
    settings |= {f"zero_for_{use}": 0 for use in DISGUISED_USES}
    words = {f"team.{name}": value for name, value in settings.items()}

    divisors = {"team.abreast": abreast}
    for kind, sizes in (("row", work.rows), ("column", work.columns)):
        divisors |= {f"work.{kind}{dimension}": size for dimension, size in enumerate(sizes)}
    for word, size in divisors.items():
        words[f"{word}.inverse"], words[f"{word}.shift"] = divisor_words(size)
    return words


def _grid(work: Work, geometry: Geometry, chip: Chip, misaligned: frozenset[str], backwards: bool = False) -> Grid:
    team, block_teams, crossed = geometry.team, geometry.neighbours, blocks.crosswise(work)
    crossed_names: tuple[str, ...] = ()
    if crossed and (crossing := blocks.crossing_teams(work, geometry, crossed)) > 1:
        work = work.with_rows_in(sorted(range(len(work.rows)), key=lambda other: other != crossed.dimension))
        team = replace(team, most_warps=blocks.compiled_warps(geometry))
        block_teams, crossed_names = crossing, tuple(walk.name for walk in crossed.walks)
    threads = team.width * team.depth * geometry.warps
    in_block = block_teams if team.many_blocks or block_teams > 1 else max(blocks.FEWEST_THREADS // threads, 1)

    words = _words(work, geometry, bool(crossed_names), backwards)
    binding = bind(work, geometry.lanes, words, functools.partial(_loads_whole, work, geometry, misaligned))
    ragged = team.interleaved > 0 or (not work.across and work.length % geometry.lanes != 0)
    is_in_order = not crossed_names or len(work.rows) == 1  # crossing teams count along the first dimension
    stretch = blocks.stretch_bytes(work, geometry, in_block, misaligned) if is_in_order else 0
    spec = CudaSpec(geometry.kernel, binding.layout, team, ragged, chip.capability, block_teams, crossed_names, stretch)
    count = ceil_div(words["team.count"], in_block * team.turns) * geometry.blocks
    is_small = work.row_count * work.span < _FEWEST_OVERLAPPED and "@workspace" not in work.arguments
    return Grid(spec, binding, count, (threads, in_block), geometry.blocks, spec.overlaps_launch and not is_small)


def plan_for(work: Work, chip: Chip, misaligned: frozenset[str] = frozenset()) -> Plan:
    """`misaligned` names the arguments whose addresses are not multiples of 16."""
    geometry = teams.geometry_for(work, chip)
    if geometry.part is None:
        return Plan([_grid(work, geometry, chip, misaligned)])
    stages = split(work, geometry.part)
    grids = [
        # The output stage starts from the end, which the cache still holds from the first stage.
        _grid(stage, geometry if stage.part else teams.for_merging(stage), chip, misaligned, position == 2)
        for position, stage in enumerate(stages.works)
    ]
    return Plan(grids, stages.workspace_bytes)
