"""Chooses how CUDA threads share some work.

Along the last axis, whatever decides the order of a sum depends on the row's length and the dtypes alone.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from polyops.backends.spec import Binding, Layout, bind
from polyops.backends.split import split
from polyops.backends.work import Walk, Work
from polyops.problem import Role

WARP = 32
MOST_BLOCKS = 16  # in a cluster
_PORTABLE_BLOCKS = 8
_ACCESS_BYTES = 16
DISGUISED_USES = ("keys", "terms", "output")  # see CudaJob.disguised
_HELD_REGISTERS = 32  # of data in a thread; at 64 registers in all, a multiprocessor then holds 128 KB
_STREAMED_REGISTERS = 16
_BLOCK_THREADS = 256
_FEWEST_THREADS = 128  # in a block
_MOST_CHUNKS = 16  # for one thread, whose float32 sum would drift with more
_BLOCKS_WANTED = 1024


class Chip(NamedTuple):
    capability: tuple[int, int]
    most_blocks: int  # in a cluster; 1 where there are none


@dataclass(frozen=True)
class Team:
    """The threads that work together: `width * depth` in each of one or more warps.

    Side by side, `width` threads take different rows. The `depth` threads below each take turns along the
    columns, `pieces` vectors each. A team takes `turns` rows at once where one gives too few loads.
    """

    depth: int
    pieces: int
    width: int = 1
    turns: int = 1
    many_warps: bool = False
    most_threads: int = _BLOCK_THREADS  # in a block
    most_blocks: int = 1  # in a cluster

    @property
    def many_blocks(self) -> bool:
        return self.most_blocks > 1


@dataclass(frozen=True)
class CudaSpec:
    """All that one CUDA kernel is compiled for."""

    kernel: str
    layout: Layout
    team: Team
    ragged: bool  # the row may end inside a vector
    capability: tuple[int, int]
    resident_threads: int = 1024
    load_hint: str = "global.L1::no_allocate"
    overlaps_launch: bool = False


class Geometry(NamedTuple):
    kernel: str
    lanes: int
    team: Team
    warps: int = 1
    blocks: int = 1
    part: int | None = None  # cut rows into parts of this many columns


class Grid(NamedTuple):
    """One launch."""

    spec: CudaSpec
    binding: Binding
    blocks: int
    block: tuple[int, int]
    cluster: int


class Plan(NamedTuple):
    grids: list[Grid]
    workspace_bytes: int = 0


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _widest_lanes(work: Work) -> int:
    walks = [walk for walk in work.walks if walk.dtype and (work.across or walk.role is Role.ELEMENT)]
    return min(_ACCESS_BYTES // max(walk.itemsize for walk in walks), 8)


def _pieces(work: Work, lanes: int, registers: int) -> int:
    """How many vectors of every input fit in a thread's registers."""
    each = sum(_ceil(walk.itemsize * lanes, 4) for walk in work.elements if not walk.written)
    return (
        1
        << max(
            registers // max(each, 1 if not work.across and lanes < 4 else 2 if work.across else 4), 1
        ).bit_length()
        - 1
    )


def _spread(warps: int, chip: Chip, most_warps: int) -> tuple[int, int] | None:
    """Warps in a block and blocks in a cluster. Small blocks overlap each other's loads and stores best."""
    for block_warps, blocks in (
        (8, _PORTABLE_BLOCKS),
        (16, _PORTABLE_BLOCKS),
        (16, MOST_BLOCKS),
        (32, MOST_BLOCKS),
    ):
        if block_warps <= most_warps and warps <= block_warps * min(blocks, chip.most_blocks):
            count = _ceil(warps, block_warps)
            return _ceil(warps, count), count
    return None


def _along_lanes(work: Work) -> int:
    widest, run = _widest_lanes(work), work.columns[-1]
    if run % widest == 0:
        return widest
    if len(work.columns) > 1:
        return math.gcd(run, widest)
    order_is_free = not (work.batch_invariant and work.formula.reduces)
    if run >= 4 * widest and (work.formula.wants_runs or (order_is_free and work.row_count == 1)):
        return widest
    # Such rows start at any alignment, and a thread's columns must not depend on it.
    return math.gcd(run, 2) if widest == 8 else 1


def _along(work: Work, chip: Chip) -> Geometry:
    lanes = _along_lanes(work)
    vectors, most_pieces = _ceil(work.length, lanes), _pieces(work, lanes, _HELD_REGISTERS)
    streamed_pieces = _pieces(work, lanes, _STREAMED_REGISTERS)
    holds = work.formula.reduces and work.emits
    if vectors <= WARP * (most_pieces if holds else streamed_pieces):
        few = 2 if lanes == _widest_lanes(work) else 8 // lanes
        depth = min(_power_of_two(_ceil(vectors, few)), WARP) if vectors > 2 else _power_of_two(vectors)
        pieces = _power_of_two(_ceil(vectors, depth))
        return Geometry("held", lanes, Team(depth, pieces, turns=min(max(streamed_pieces // pieces, 1), 4)))
    if holds and (spread := _spread(_ceil(vectors, WARP * most_pieces), chip, 32)):
        team = Team(
            WARP,
            most_pieces,
            many_warps=True,
            most_threads=1024,
            most_blocks=MOST_BLOCKS if spread[1] > 1 else 1,
        )
        return Geometry("held", lanes, team, *spread)

    warp_columns = WARP * streamed_pieces * lanes
    chunks = _MOST_CHUNKS if work.formula.reduces else 1
    warps = min(_power_of_two(_ceil(work.length, warp_columns * min(chunks, 4))), _BLOCK_THREADS // WARP)
    parts = _ceil(work.length, warps * warp_columns * chunks)
    if work.formula.reduces and not work.batch_invariant:
        parts = max(parts, min(_BLOCKS_WANTED // work.row_count, work.length // (warps * warp_columns * 2)))
    part = _ceil(work.length, parts * warps * warp_columns) * warps * warp_columns
    team = Team(WARP, streamed_pieces, many_warps=True)
    return Geometry("streamed", lanes, team, warps, part=part if part < work.length else None)


def _across(work: Work, chip: Chip) -> Geometry:
    lanes = math.gcd(work.rows[-1], min(_widest_lanes(work), 4))
    vectors = work.rows[-1] // lanes
    vector_bytes = lanes * max(walk.itemsize for walk in work.elements)
    holds = work.formula.reduces and work.emits
    most_pieces = min(_pieces(work, lanes, _HELD_REGISTERS if holds else 2 * _STREAMED_REGISTERS), 16)
    width = min(_power_of_two(vectors), 128 // vector_bytes, WARP)
    if work.length <= most_pieces * (WARP // width):
        depth = _power_of_two(_ceil(work.length, most_pieces))
        pieces = max(_power_of_two(_ceil(work.length, depth)), 2)
        width = min(_power_of_two(vectors), WARP // depth)
        return Geometry("held", lanes, Team(depth, pieces, width, turns=max(4 // pieces, 1)))
    for narrowed in (width, max(width // 2, 1)) if holds else ():
        depth = WARP // narrowed
        if spread := _spread(_ceil(work.length, depth * most_pieces), chip, 16):
            team = Team(
                depth,
                most_pieces,
                narrowed,
                many_warps=True,
                most_threads=512,
                most_blocks=_power_of_two(spread[1]),
            )
            return Geometry("held", lanes, team, *spread)

    depth, pieces = WARP // width, min(most_pieces, 8)
    chunks = _MOST_CHUNKS if work.formula.reduces else 1
    warps = min(_power_of_two(_ceil(work.length, depth * pieces * min(chunks, 4))), _BLOCK_THREADS // WARP)
    team_columns, teams = warps * depth * pieces, work.row_count // work.rows[-1] * _ceil(vectors, width)
    parts = max(
        _ceil(work.length, team_columns * chunks),
        min(_BLOCKS_WANTED // teams, work.length // (2 * team_columns)),
    )
    part = _ceil(work.length, parts * team_columns) * team_columns
    team = Team(depth, pieces, width, many_warps=True)
    return Geometry("streamed", lanes, team, warps, part=part if part < work.length else None)


def geometry_for(work: Work, chip: Chip) -> Geometry:
    return _across(work, chip) if work.across else _along(work, chip)


def _merging(work: Work, chip: Chip) -> Geometry:
    """For the stage that merges parts, which has little data and is never cut again."""
    geometry = geometry_for(work, chip)
    return (
        geometry._replace(part=None, warps=_BLOCK_THREADS // WARP)
        if geometry.kernel == "streamed"
        else geometry
    )


def _grid(work: Work, geometry: Geometry, chip: Chip, misaligned: frozenset[str]) -> Grid:
    kernel, lanes, team, warps, blocks, _ = geometry

    def loads_whole(walk: Walk) -> bool:
        size = lanes * walk.itemsize
        others = (*walk.rows[:-1], *walk.columns) if work.across else (*walk.rows, *walk.columns[:-1])
        return (
            walk.base not in misaligned and size <= _ACCESS_BYTES and not any(step % size for step in others)
        )

    groups = _ceil(work.rows[-1], team.width * lanes) if work.across else work.rows[-1]
    count = math.prod(work.rows[:-1]) * groups
    settings = {"team.count": count, "team.groups": groups, "team.warps": warps, "team.blocks": blocks}
    settings |= {f"team.zero_for_{use}": 0 for use in DISGUISED_USES}
    binding = bind(work, lanes, settings, loads_whole)
    ragged = not work.across and work.length % lanes != 0
    spec = CudaSpec(
        kernel, binding.layout, team, ragged, chip.capability, overlaps_launch=chip.capability >= (9, 0)
    )
    threads = team.width * team.depth * warps
    teams = 1 if team.many_blocks else max(_FEWEST_THREADS // threads, 1)
    return Grid(spec, binding, _ceil(count, teams * team.turns) * blocks, (threads, teams), blocks)


def plan_for(work: Work, chip: Chip, misaligned: frozenset[str] = frozenset()) -> Plan:
    """`misaligned` names the arguments whose addresses are not multiples of 16."""
    geometry = geometry_for(work, chip)
    if geometry.part is None:
        return Plan([_grid(work, geometry, chip, misaligned)])
    stages = split(work, geometry.part)
    geometries = [geometry if stage.part else _merging(stage, chip) for stage in stages.works]
    return Plan(
        [_grid(*pair, chip, misaligned) for pair in zip(stages.works, geometries, strict=True)],
        stages.workspace_bytes,
    )
