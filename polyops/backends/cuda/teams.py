"""Chooses the team of CUDA threads for some work.

Along the last axis, whatever decides the order of a sum depends on the row's length and the dtypes alone.
"""

import math
from dataclasses import replace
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
Spreads = tuple[tuple[int, int], ...]
_SPREADS = ((16, 1), (4, MOST_BLOCKS), (8, MOST_BLOCKS), (16, MOST_BLOCKS), (32, MOST_BLOCKS))
# Across rows, best first: bytes in a vector, registers of data, the most values in them, the part of a cache
# line that a team covers, and spreads.
_ACROSS_CHOICES: tuple[tuple[int, int, int, int, Spreads], ...] = (
    (8, _HELD_REGISTERS, 32, 1, ((8, 1),)),
    (8, _HELD_REGISTERS, 32, 2, ((8, 1),)),
    (16, 2 * _HELD_REGISTERS, 64, 1, ((8, MOST_BLOCKS), (16, MOST_BLOCKS))),
    (16, 2 * _HELD_REGISTERS, 128, 2, ((8, MOST_BLOCKS), (16, MOST_BLOCKS))),
    (16, 2 * _HELD_REGISTERS, 128, 4, ((16, MOST_BLOCKS),)),
)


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


def _is_heavy(work: Work) -> bool:
    """Random numbers, and exponentials in float64, need more registers than a full multiprocessor leaves."""
    return work.formula.wants_runs or (work.formula.weighs and work.formula.dtype.itemsize == 8)


def _in_one_warp(work: Work, lanes: int, vectors: int, depth: int, width: int = 1) -> Geometry:
    pieces = next(count for count in _PIECE_COUNTS[1:] if count * depth >= vectors)
    sure = _PIECE_COUNTS[_PIECE_COUNTS.index(pieces) - 1]
    turns = min(max(_fitting_pieces(work, lanes, _STREAMED_REGISTERS) // pieces, 1), 4)
    return Geometry("held", lanes, Team(depth, pieces, sure, width, turns))


def _spread(length: int, warp_columns: int, chip: Chip, spreads: Spreads) -> tuple[int, int] | None:
    """Warps in a block and blocks in a cluster; or None if the row does not fit."""
    needed = ceil_div(length, warp_columns)
    for block_warps, most_blocks in spreads:
        if needed <= block_warps * min(most_blocks, chip.most_blocks):
            # Blocks that each fill a multiprocessor would leave many idle in a cluster of middling size.
            blocks = ceil_div(needed, block_warps) if block_warps < 32 else min(most_blocks, chip.most_blocks)
            return ceil_div(needed, blocks), blocks
    return None


def _streamed(work: Work, lanes: int, team: Team, warp_columns: int, teams: int) -> Geometry:
    """Cuts rows into parts where one team would take too long over each, or leave the GPU idle."""
    fewest = 4 if work.formula.reduces and team.pieces <= 8 else 1  # chunks for a thread, to repay merging its state
    warps = min(_power_of_two(ceil_div(work.length, warp_columns * fewest * (1 + work.formula.weighs))), _BLOCK_WARPS)
    chunks = ceil_div(work.length, warps * warp_columns)
    if not work.formula.reduces:
        each = _MOST_CHUNKS if work.formula.may_idle else 1  # even idle blocks take time to start
    elif chunks <= _MOST_CHUNKS * (1 + work.formula.weighs) and (work.batch_invariant or 16 * teams >= _TEAMS_WANTED):
        each = chunks
    else:
        each = min(max(chunks * (1 if work.batch_invariant else teams) // _TEAMS_WANTED, fewest), _MOST_CHUNKS)
    roomy = lanes * team.pieces > 16 or work.across or _is_heavy(work)
    team = replace(team, many_warps=True, resident_threads=768 if roomy else 1024)
    return Geometry("streamed", lanes, team, warps, part=each * warps * warp_columns if each < chunks else None)


def _streamed_registers(work: Work) -> int:
    return _STREAMED_REGISTERS * (1 if work.formula.weighs or work.emits else 2)


def _along(work: Work, chip: Chip) -> Geometry:
    widest, run, length = _widest_lanes(work), work.columns[-1], work.length
    order_is_free = not (work.batch_invariant and work.formula.reduces)
    # Other rows start at any alignment, on which a thread's columns must not depend.
    in_runs = run % widest == 0
    if len(work.columns) == 1 and run >= 4 * widest:
        if work.formula.wants_runs and run < WARP * widest:
            in_runs = True
        elif order_is_free:
            in_runs = not any(step % (widest * work.elements[0].itemsize) for step in work.elements[0].rows)
    lanes = widest if in_runs else math.gcd(run, widest) if length <= 4 or len(work.columns) > 1 else 1
    registers = _HELD_REGISTERS if _holds(work) else _STREAMED_REGISTERS
    vectors = ceil_div(length, lanes)
    if vectors <= WARP * min(
        _fitting_pieces(work, lanes, registers), (4 if in_runs else 3) if work.formula.wants_runs else 16
    ):
        # Enough work for a thread to repay the shuffles, but two abreast: memory moves 32 bytes at once.
        each = (2 if in_runs else 8) * (1 if work.emits else 2)
        depth = max(_power_of_two(ceil_div(vectors, each)), min(vectors, 2 if work.emits or in_runs else 1))
        return _in_one_warp(work, lanes, vectors, min(depth, WARP))

    interleaved = 0
    if not in_runs and len(work.columns) == 1:
        lanes, interleaved = widest, 2 if widest == 8 else 1
    pieces = _fitting_pieces(work, lanes, _HELD_REGISTERS)
    pieces -= interleaved == 2 and pieces > 4  # loads of pairs need registers to spare
    heavy = _is_heavy(work)
    if work.formula.wants_runs and length <= BLOCK_THREADS * lanes * 4:
        pieces = min(pieces, 4)
    spreads = ((_BLOCK_WARPS, 1), (_BLOCK_WARPS, MOST_BLOCKS)) * heavy + _SPREADS
    if _holds(work) and (spread := _spread(length, WARP * lanes * pieces, chip, spreads)):
        warps, blocks = spread
        sure = min((length - 1) // (WARP * lanes * warps * blocks), pieces - 1)
        if interleaved or length % lanes:  # checking each lane is costly, so leave just one piece to check
            pieces = sure + 1
        else:
            sure = pieces // 2 if sure >= pieces // 2 else 0
        team = Team(WARP, pieces, sure, interleaved=interleaved, many_warps=True, most_threads=1024)
        if heavy and warps <= _BLOCK_WARPS:
            team = replace(team, most_threads=BLOCK_THREADS, resident_threads=768)
        return Geometry("held", lanes, replace(team, most_blocks=MOST_BLOCKS if blocks > 1 else 1), warps, blocks)

    registers = _streamed_registers(work) // (2 if interleaved == 2 and work.formula.weighs else 1)
    team = Team(WARP, _fitting_pieces(work, lanes, registers), interleaved=interleaved)
    return _streamed(work, lanes, team, WARP * lanes * team.pieces, work.row_count)


def _across(work: Work, chip: Chip) -> Geometry:
    itemsize = max(walk.itemsize for walk in work.elements)

    def shaped(vector_bytes: int, registers: int, values: int = 32) -> tuple[int, int, int]:
        """Lanes, the width that covers a cache line, and pieces."""
        widest = min(max(vector_bytes // itemsize, 1), _widest_lanes(work), 4)
        # Reading a few rows twice, where the last vector overlaps, costs less than narrow vectors do.
        lanes = widest if not work.emits and work.rows[-1] >= 8 * widest else math.gcd(work.rows[-1], widest)
        width = min(_power_of_two(work.rows[-1] // lanes), 128 // (lanes * itemsize), WARP)
        return lanes, width, min(_fitting_pieces(work, lanes, registers), values // lanes)

    # Each lane has a state of its own to merge, so a thread that holds short rows takes narrow vectors.
    lanes, width, pieces = shaped(8 if _holds(work) else ACCESS_BYTES, _HELD_REGISTERS)
    if work.length <= pieces * (WARP // width):
        depth = _power_of_two(ceil_div(work.length, pieces))
        abreast = min(_power_of_two(work.rows[-1] // lanes), WARP // depth)
        return _in_one_warp(work, lanes, work.length, depth, abreast)

    for vector_bytes, registers, values, narrowing, spreads in _ACROSS_CHOICES if _holds(work) else ():
        lanes, width, pieces = shaped(vector_bytes, registers, values)
        width = max(width // narrowing, 1)
        depth, pieces = WARP // width, min(pieces, 16 if lanes == 1 else 32)
        if spread := _spread(work.length, depth * pieces, chip, spreads):
            warps, blocks = spread
            full = work.length // (depth * warps * blocks)
            sure = next(sure for sure in (pieces * 3 // 4, pieces // 2, 0) if sure <= full)
            most_threads = max(_power_of_two(warps) * WARP, BLOCK_THREADS)
            resident = 1024 if _fitting_pieces(work, lanes, _HELD_REGISTERS) >= pieces and lanes * pieces <= 32 else 512
            team = Team(depth, pieces, sure, width, 1, 0, True, most_threads, _power_of_two(blocks), resident)
            return Geometry("held", lanes, team, warps, blocks)

    lanes, width, pieces = shaped(ACCESS_BYTES, _HELD_REGISTERS)
    team = Team(WARP // width, min(pieces, 8 if work.formula.weighs else 32), width=width)
    teams = work.row_count // work.rows[-1] * ceil_div(work.rows[-1], lanes * width)
    return _streamed(work, lanes, team, team.depth * team.pieces, teams)


def geometry_for(work: Work, chip: Chip) -> Geometry:
    return _across(work, chip) if work.across else _along(work, chip)


def for_merging(work: Work, chip: Chip) -> Geometry:
    """For the stage that merges a row's parts. It has little data, and is never cut again."""
    width = min(_power_of_two(work.rows[-1]), WARP if work.length < 64 else 8) if work.across else 1
    warps = min(_power_of_two(ceil_div(work.length * width, 4 * WARP)), _BLOCK_WARPS if width == WARP else 32)
    most_threads = BLOCK_THREADS if width == WARP else 1024
    return Geometry("streamed", 1, Team(WARP // width, 4, 0, width, many_warps=True, most_threads=most_threads), warps)
