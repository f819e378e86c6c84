"""Lays some work out as CUDA grids: one, or a few stages for rows that are cut into parts."""

import math
from dataclasses import replace
from typing import NamedTuple

from polyops.backends.cuda import across, along
from polyops.backends.cuda.geometry import Chip, Geometry, for_merging, power_of_two
from polyops.backends.cuda.spec import ACCESS_BYTES, DISGUISED_USES, MOST_THREADS, WARP, CudaSpec
from polyops.backends.spec import Binding, bind
from polyops.backends.split import split
from polyops.backends.work import Walk, Work
from polyops.dtypes import INT64
from polyops.shapes import ceil_div

_FEWEST_OVERLAPPED = 1 << 15  # elements: below this the host's time is what counts, and overlapping adds to it
_FEWEST_THREADS = 128  # in a block: the GPU starts smaller ones too slowly
_SECTOR_BYTES = 32  # the least that memory moves
_CROSSING_BYTES = 64
_CROSSING_THREADS = 512
_CROSSING_WARPS = 1
_MOST_SHARED_BYTES = 48 << 10
_MOST_STRETCH_BYTES = 16 << 10
_JOINS = True
_PERSIST = 1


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


def _crosswise(work: Work) -> tuple[int, list[Walk]]:
    """A row dimension along which some operands lie closer than in a vector, and those operands."""
    found: dict[int, list[Walk]] = {}
    for walk in work.elements:
        in_vector, others = (walk.rows[-1], walk.rows[:-1]) if work.across else (walk.columns[-1], walk.rows)
        steps = [(abs(step), dimension) for dimension, step in enumerate(others) if step]
        if steps and min(steps)[0] < min(abs(in_vector), _SECTOR_BYTES):
            found.setdefault(min(steps)[1], []).append(walk)
    return next(iter(found.items()), (0, []))


def _statistics_bytes(work: Work, geometry: Geometry) -> int:
    """Of the rows that a team works on at once."""
    formula, rows = work.formula, geometry.team.width * (geometry.lanes if work.across else 1)
    return rows * (formula.peaked * formula.dtype.itemsize + formula.sum_count * formula.sum_dtype.itemsize)


def _crossing_teams(work: Work, geometry: Geometry, dimension: int, itemsize: int) -> int:
    """How many teams should share a block to move a crosswise operand; 1 if they cannot, or need not."""
    team = geometry.team
    threads = team.width * team.depth * power_of_two(geometry.warps)
    if team.relayed or (dimension == len(work.rows) - 1 and WARP // threads * itemsize >= _SECTOR_BYTES):
        return 1
    teams = min(power_of_two(work.rows[dimension]), max(_CROSSING_BYTES // itemsize, _CROSSING_THREADS // threads))
    teams = min(max(teams, _FEWEST_THREADS // threads), MOST_THREADS // threads)
    if teams * threads > _CROSSING_THREADS and teams * itemsize > _SECTOR_BYTES:
        teams //= 2
    slots = (2 * threads // WARP + team.most_blocks) * team.many_warps
    each = (threads + 1) * _SECTOR_BYTES + slots * _statistics_bytes(work, geometry)
    return max(min(teams, power_of_two(_MOST_SHARED_BYTES // each + 1) // 2), 1)


def _stretch_bytes(work: Work, geometry: Geometry, teams: int, misaligned: frozenset[str]) -> int:
    """Room for a block's output, if its rows follow one another and would be stored a few bytes at a time."""
    team = geometry.team
    if not _JOINS or not work.emits or work.across or team.many_warps or work.formula.may_idle:
        return 0
    out, rows = next(walk for walk in work.elements if walk.written), teams * team.turns
    is_dense = (out.rows, out.columns) == ((work.length * out.itemsize,), (out.itemsize,))
    is_aligned = out.base not in misaligned and rows * out.itemsize % ACCESS_BYTES == 0
    is_piecemeal = geometry.lanes * out.itemsize < ACCESS_BYTES and work.length % geometry.lanes == 0
    size = rows * team.depth * team.pieces * geometry.lanes * out.itemsize
    return size * (
        is_dense and is_aligned and is_piecemeal and work.length > geometry.lanes and size <= _MOST_STRETCH_BYTES
    )


def _divisor_words(word: str, size: int) -> dict[str, int]:
    """What `CudaJob.divide` needs to divide any index by multiplying, as a GPU has no instruction for it."""
    shift = max(size - 1, 0).bit_length()
    inverse = ceil_div(1 << 63 + shift, max(size, 1))
    return {f"{word}.inverse": inverse - (1 << 64), f"{word}.shift": shift}  # its bits, as an int64


def _grid(work: Work, geometry: Geometry, chip: Chip, misaligned: frozenset[str], backwards: bool = False) -> Grid:
    kernel, lanes, team, warps, blocks, _ = geometry
    threads = team.width * team.depth * warps
    in_block = 1 if team.many_blocks else max(_FEWEST_THREADS // threads, 1)
    dimension, crossed = _crosswise(work)
    crossing = _crossing_teams(work, geometry, dimension, crossed[0].itemsize) if crossed else 1
    if crossing > 1:
        work = work.with_rows_in(sorted(range(len(work.rows)), key=lambda other: other != dimension))
        in_block, team = crossing, replace(team, most_warps=min(team.most_warps, max(power_of_two(warps), 2)))

    def loads_whole(walk: Walk) -> bool:
        size = lanes * walk.itemsize
        others = (*walk.rows[:-1], *walk.columns) if work.across else (*walk.rows, *walk.columns[:-1])
        aligned = walk.base not in misaligned and not any(step % size for step in others)
        overlaps = work.across and work.rows[-1] % lanes
        return aligned and not overlaps and size <= ACCESS_BYTES and not team.interleaved

    # Across rows, a team takes the next `width` vectors, even from two outer indices, unless it is wider than one.
    abreast = max(ceil_div(work.rows[-1], lanes), team.width) if work.across else work.rows[-1]
    apart = work.rows[0] if crossing > 1 and work.across else 1
    vectors = math.prod(work.rows[:-1]) // apart * abreast
    count = apart * ceil_div(vectors, team.width)
    all_blocks = ceil_div(count, in_block * team.turns) * blocks
    settings = {
        "count": count,
        "vectors": vectors,
        "abreast": abreast,
        "warps": warps,
        "blocks": blocks,
        "all_blocks": all_blocks,
        "backwards": int(backwards),
    }
    settings |= {f"zero_for_{use}": 0 for use in DISGUISED_USES}
    words = {f"team.{name}": value for name, value in settings.items()}
    divisors = {"team.abreast": abreast, "team.blocks": blocks}
    for kind, sizes in (("row", work.rows), ("column", work.columns)):
        divisors |= {f"work.{kind}{dimension}": size for dimension, size in enumerate(sizes)}
    for word, size in divisors.items():
        words |= _divisor_words(word, size)
    binding = bind(work, lanes, words, loads_whole)
    ragged = team.interleaved > 0 or (not work.across and work.length % lanes != 0)
    names = tuple(walk.name for walk in crossed if crossing > 1)
    stretch = _stretch_bytes(work, geometry, in_block, misaligned) if crossing * threads <= _CROSSING_THREADS else 0
    spec = CudaSpec(kernel, binding.layout, team, ragged, chip.capability, names, crossing, stretch)
    if team.relayed and _PERSIST:
        all_blocks = min(all_blocks, chip.multiprocessors * (team.resident_threads // (WARP * team.most_warps)))
        all_blocks -= all_blocks % blocks * (_PERSIST == 2)
    is_small = work.row_count * work.span < _FEWEST_OVERLAPPED and "@workspace" not in work.arguments
    cluster = blocks if team.clustered else 1
    return Grid(spec, binding, all_blocks, (threads, in_block), cluster, spec.overlaps_launch and not is_small)


def geometry_for(work: Work, chip: Chip) -> Geometry:
    is_free = not (work.batch_invariant and work.formula.reduces)
    most_warps = _CROSSING_WARPS if is_free and _crosswise(work)[1] else None
    return (across if work.across else along).geometry_for(work, chip, most_warps)


def plan_for(work: Work, chip: Chip, misaligned: frozenset[str] = frozenset()) -> Plan:
    """`misaligned` names the arguments whose addresses are not multiples of 16."""
    geometry = geometry_for(work, chip)
    if geometry.team.relayed:
        grid = _grid(replace(work, arguments={**work.arguments, "@workspace": INT64}), geometry, chip, misaligned)
        teams = work.row_count // work.rows[-1] * ceil_div(work.rows[-1], geometry.lanes * geometry.team.width)
        return Plan(
            [grid], (teams if work.across else work.row_count) * geometry.blocks * _statistics_bytes(work, geometry)
        )
    if geometry.part is None:
        return Plan([_grid(work, geometry, chip, misaligned)])
    stages = split(work, geometry.part)
    grids = [
        # The output stage starts from the end, which the cache still holds from the first stage.
        _grid(stage, geometry if stage.part else for_merging(stage), chip, misaligned, position == 2)
        for position, stage in enumerate(stages.works)
    ]
    return Plan(grids, stages.workspace_bytes)
