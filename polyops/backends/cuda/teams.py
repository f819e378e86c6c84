"""Chooses the team of CUDA threads for some work.

Along the last axis, whatever decides the order of a sum depends on the row's length and the dtypes alone.
"""

import math
from typing import NamedTuple

from polyops.backends.cuda.spec import BLOCK_THREADS, WARP, Team
from polyops.backends.work import Work
from polyops.problem import Role
from polyops.shapes import ceil_div

ACCESS_BYTES = 16
MOST_BLOCKS = 16  # in a cluster
_BLOCK_WARPS = BLOCK_THREADS // WARP
_HELD_REGISTERS = 32  # of data in a thread; at 64 registers in all, a multiprocessor then holds 128 KB
_STREAMED_REGISTERS = 16
_MOST_CHUNKS = 16  # for one thread, whose float32 sum would drift with more
_TEAMS_WANTED = 2048  # several waves, so that the last one's idle share is small
_PIECE_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # each is a kernel, so there are few
# Warps in a block and blocks in a cluster, best first: small blocks overlap each other's loads and stores.
_SPREADS = ((16, 1), (8, MOST_BLOCKS), (16, MOST_BLOCKS), (32, MOST_BLOCKS))
_ACROSS_SPREADS = ((16, 1), (16, 8))


class Chip(NamedTuple):
    capability: tuple[int, int]
    most_blocks: int  # in a cluster; 1 where there are none


class Geometry(NamedTuple):
    kernel: str
    lanes: int
    team: Team
    warps: int = 1
    blocks: int = 1
    part: int | None = None  # cut rows into parts of this many columns

    @property
    def team_columns(self) -> int:
        """The columns in one chunk of every thread, for a team along rows."""
        return self.warps * self.team.depth * self.team.pieces * self.lanes


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _widest_lanes(work: Work) -> int:
    walks = [walk for walk in work.walks if walk.dtype and (work.across or walk.role is Role.ELEMENT)]
    return min(ACCESS_BYTES // max(walk.itemsize for walk in walks), 8)


def _fitting_pieces(work: Work, lanes: int, registers: int) -> int:
    """How many vectors of every input fit in a thread's registers: a power of two."""
    each = sum(ceil_div(walk.itemsize * lanes, 4) for walk in work.elements if not walk.written)
    each = max(each, ceil_div(lanes, 2))  # however small the values, twice as many as registers is enough
    return 1 << max(registers // each, 1).bit_length() - 1


def _holds(work: Work) -> bool:
    return work.formula.reduces and work.emits


def _in_one_warp(work: Work, lanes: int, vectors: int, depth: int, width: int = 1) -> Geometry:
    pieces = next(count for count in _PIECE_COUNTS[1:] if count * depth >= vectors)
    sure = _PIECE_COUNTS[_PIECE_COUNTS.index(pieces) - 1]
    turns = min(max(_fitting_pieces(work, lanes, _STREAMED_REGISTERS) // pieces, 1), 4)
    return Geometry("held", lanes, Team(depth, pieces, sure, width, turns))


def _in_many_warps(
    length: int, columns: int, pieces: int, chip: Chip, spreads: tuple[tuple[int, int], ...]
) -> tuple[int, int, int] | None:
    """Warps in a block, blocks in a cluster, and sure pieces; or None if the row does not fit.

    A warp covers `columns` with each piece.
    """
    needed = ceil_div(length, columns * pieces)
    for block_warps, most_blocks in spreads:
        if needed <= block_warps * min(most_blocks, chip.most_blocks):
            blocks = ceil_div(needed, block_warps)
            warps = ceil_div(needed, blocks)
            full = length // (columns * warps * blocks)
            return warps, blocks, next(sure for sure in (pieces * 3 // 4, pieces // 2, 1, 0) if sure <= full)
    return None


def _in_parts(work: Work, geometry: Geometry, teams: int, team_columns: int) -> Geometry:
    """Cuts rows that one team would take too long over, or that would leave the GPU idle."""
    chunks = ceil_div(work.length, team_columns)
    if not work.formula.reduces:
        each = 1
    elif work.batch_invariant:
        each = chunks if chunks <= _MOST_CHUNKS else chunks // _TEAMS_WANTED
    else:
        each = (
            chunks
            if chunks <= _MOST_CHUNKS and 16 * teams > _TEAMS_WANTED
            else chunks * teams // _TEAMS_WANTED
        )
    each = min(max(each, 4 if work.formula.reduces else 1), _MOST_CHUNKS)
    return geometry._replace(part=each * team_columns) if each < chunks else geometry


def _along(work: Work, chip: Chip) -> Geometry:
    widest, run, length = _widest_lanes(work), work.columns[-1], work.length
    order_is_free = not (work.batch_invariant and work.formula.reduces)
    # Other rows start at any alignment, on which a thread's columns must not depend.
    in_runs = run % widest == 0 or (
        len(work.columns) == 1
        and run >= 4 * widest
        and (work.formula.wants_runs or (order_is_free and work.row_count == 1))
    )
    lanes = widest if in_runs else math.gcd(run, widest) if length <= 4 or len(work.columns) > 1 else 1
    registers = _HELD_REGISTERS if _holds(work) else _STREAMED_REGISTERS
    vectors = ceil_div(length, lanes)
    if vectors <= WARP * min(_fitting_pieces(work, lanes, registers), 16):
        # Enough work for a thread to repay the shuffles, but at least two abreast: memory moves 32 bytes at once.
        depth = _power_of_two(ceil_div(vectors, 2 if in_runs else 8))
        return _in_one_warp(work, lanes, vectors, min(max(depth, min(vectors, 2), 1), WARP))

    interleaved = not in_runs and len(work.columns) == 1
    lanes = widest if interleaved else lanes
    pieces = _fitting_pieces(work, lanes, registers)
    if length <= lanes * WARP * pieces // 2:
        pieces //= 2
    if _holds(work) and (spread := _in_many_warps(length, lanes * WARP, pieces, chip, _SPREADS)):
        warps, blocks, sure = spread
        most_threads = BLOCK_THREADS if work.formula.wants_runs and warps <= _BLOCK_WARPS else 1024
        most_blocks = MOST_BLOCKS if blocks > 1 else 1
        team = Team(WARP, pieces, sure, 1, 1, interleaved, True, most_threads, most_blocks)
        return Geometry("held", lanes, team, warps, blocks)

    pieces, needed = _fitting_pieces(work, lanes, _STREAMED_REGISTERS), ceil_div(length, lanes * WARP)
    warps = min(_power_of_two(ceil_div(needed, pieces * (4 if work.formula.reduces else 1))), _BLOCK_WARPS)
    geometry = Geometry(
        "streamed", lanes, Team(WARP, pieces, interleaved=interleaved, many_warps=True), warps
    )
    return _in_parts(work, geometry, work.row_count, geometry.team_columns)


def _across(work: Work, chip: Chip) -> Geometry:
    # Each lane has a state of its own to merge, so a thread that holds its rows takes narrower vectors.
    lanes = math.gcd(work.rows[-1], min(max(_widest_lanes(work) // (1 + _holds(work)), 1), 4))
    abreast = _power_of_two(work.rows[-1] // lanes)
    line = 128 // (lanes * max(walk.itemsize for walk in work.elements))
    width = min(abreast, line, WARP)
    pieces = min(_fitting_pieces(work, lanes, _HELD_REGISTERS), _HELD_REGISTERS // lanes, 16)
    if work.length <= pieces * (WARP // width):
        depth = _power_of_two(ceil_div(work.length, pieces))
        return _in_one_warp(work, lanes, work.length, depth, min(abreast, WARP // depth))
    for narrowed in (width, max(width // 2, 1), max(width // 4, 1)) if _holds(work) else ():
        depth = WARP // narrowed
        if spread := _in_many_warps(work.length, depth, pieces, chip, _ACROSS_SPREADS):
            warps, blocks, sure = spread
            most_threads = max(_power_of_two(warps) * WARP, BLOCK_THREADS)
            team = Team(depth, pieces, sure, narrowed, 1, False, True, most_threads, _power_of_two(blocks))
            return Geometry("held", lanes, team, warps, blocks)

    depth, pieces = WARP // width, min(pieces, 8)
    warps = min(
        _power_of_two(ceil_div(work.length, depth * pieces * (4 if work.formula.reduces else 1))),
        _BLOCK_WARPS,
    )
    geometry = Geometry("streamed", lanes, Team(depth, pieces, width=width, many_warps=True), warps)
    teams = work.row_count // work.rows[-1] * ceil_div(work.rows[-1], lanes * width)
    return _in_parts(work, geometry, teams, warps * depth * pieces)


def geometry_for(work: Work, chip: Chip) -> Geometry:
    return _across(work, chip) if work.across else _along(work, chip)


def for_merging(work: Work, chip: Chip) -> Geometry:
    """For the stage that merges a row's parts. It has little data, and is never cut again."""
    if work.across:
        geometry = _across(work, chip)
        return geometry._replace(part=None, warps=_BLOCK_WARPS) if geometry.kernel == "streamed" else geometry
    warps = min(_power_of_two(ceil_div(work.length, 4 * WARP)), 32)
    return Geometry("streamed", 1, Team(WARP, 4, many_warps=True, most_threads=1024), warps)
