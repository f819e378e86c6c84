"""How many CUDA threads share a row, and what each holds: the parts that both directions use."""

from dataclasses import replace
from typing import NamedTuple

from polyops.backends.cuda.spec import ACCESS_BYTES, BLOCK_THREADS, MOST_THREADS, WARP, Team
from polyops.backends.work import Work
from polyops.shapes import ceil_div

CLUSTER = 16  # the most blocks in one
RELAY = 1 << 16  # as many blocks as can run at once
BLOCK_WARPS = BLOCK_THREADS // WARP
HELD_REGISTERS = 32  # of data in a thread; at 64 registers in all, a multiprocessor then holds 128 KB
STREAMED_REGISTERS = 16
_MOST_CHUNKS = 16  # for one thread, whose float32 sum would drift with more
_TEAMS_WANTED = 2048  # several waves, so that the last one's idle share is small
_PIECE_COUNTS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)  # each is a kernel, so there are few
_UNPACKED_VALUES = 16
_TURN_REGISTERS = 16
_PREFETCHES = True
_FEWEST = 4
_ENOUGH_TEAMS = 128


class Chip(NamedTuple):
    capability: tuple[int, int]
    most_blocks: int  # in a cluster; 1 where there are none
    multiprocessors: int  # that a relay may use


class Geometry(NamedTuple):
    kernel: str
    lanes: int
    team: Team
    warps: int = 1
    blocks: int = 1
    part: int | None = None  # cut rows into parts of this many columns


class Spread(NamedTuple):
    """A way to hold a row in the registers of many warps."""

    registers: int  # of data in a thread
    warps: int  # in a block, at most
    blocks: int  # at most: 1, CLUSTER or RELAY
    resident_threads: int = MOST_THREADS


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def element_bytes(work: Work) -> int:
    return max(walk.itemsize for walk in work.elements)


def widest_lanes(work: Work) -> int:
    return min(ACCESS_BYTES // element_bytes(work), 8)


def fitting_pieces(work: Work, lanes: int, registers: int) -> int:
    """How many vectors of every input fit in a thread's registers."""
    each = sum(ceil_div(walk.itemsize * lanes, 4) for walk in work.elements if not walk.written)
    each = max(each, ceil_div(lanes, 2))  # however small the values, twice as many as registers is enough
    return max(registers // power_of_two(each), 1)


def holds(work: Work) -> bool:
    """Whether the row is needed twice."""
    return work.formula.reduces and work.emits


def is_heavy(work: Work) -> bool:
    """Random numbers, and exponentials in float64, need more registers than a full multiprocessor leaves."""
    return work.formula.wants_runs or (work.formula.weighs and work.formula.dtype.itemsize == 8)


def unpacks(work: Work, values: int) -> bool:
    """Whether a thread can keep that many values decoded."""
    return values <= _UNPACKED_VALUES or work.elements[0].itemsize >= work.formula.dtype.itemsize


def in_one_warp(work: Work, lanes: int, vectors: int, depth: int, width: int = 1) -> Geometry:
    pieces = next(count for count in _PIECE_COUNTS[1:] if count * depth >= vectors)
    sure = _PIECE_COUNTS[_PIECE_COUNTS.index(pieces) - 1]
    turns = min(max(fitting_pieces(work, lanes, _TURN_REGISTERS) // pieces, 1), 4)
    team = Team(depth, pieces, sure, width, turns, unpacks=unpacks(work, lanes * pieces))
    return Geometry("held", lanes, replace(team, resident_threads=768) if is_heavy(work) else team)


def spread_over(work: Work, chip: Chip, spread: Spread, lanes: int, team: Team) -> Geometry | None:
    """`team`, a warp's worth, in as many warps and blocks as hold the row; or None if the spread has too few."""
    relayed, formula = spread.blocks == RELAY, work.formula
    most_blocks = min(spread.blocks, chip.most_blocks)
    if relayed:
        if formula.dtype.kind != "f" or formula.sum_dtype != formula.dtype:  # it marks what is missing with a NaN
            return None
        # A thread fetches the statistics of one block.
        at_once = chip.multiprocessors * (spread.resident_threads // (WARP * spread.warps))
        most_blocks = min(at_once, team.depth * spread.warps)
    needed = ceil_div(work.length, team.depth * team.pieces * (1 if work.across else lanes))
    blocks = ceil_div(needed, spread.warps)
    if blocks > most_blocks:
        return None
    team = replace(
        team,
        most_warps=max(spread.warps, 2),
        most_blocks=1 if blocks == 1 else team.depth * spread.warps if relayed else CLUSTER,
        relayed=relayed and blocks > 1,
        prefetches=_PREFETCHES or not relayed,
        unpacks=unpacks(work, lanes * team.pieces),
        resident_threads=spread.resident_threads,
    )
    return Geometry("held", lanes, team, ceil_div(needed, blocks), blocks)


def streamed(work: Work, lanes: int, team: Team, teams: int, most_warps: int = BLOCK_WARPS) -> Geometry:
    """Cuts rows into parts where one team would take too long over each, or leave the GPU idle."""
    formula, warp_columns = work.formula, team.depth * team.pieces * (1 if work.across else lanes)
    fewest = _FEWEST if formula.reduces and team.pieces <= 8 else 1  # chunks for a thread, to repay merging its state
    warps = min(power_of_two(ceil_div(work.length, warp_columns * fewest * (1 + formula.weighs))), most_warps)
    chunks = ceil_div(work.length, warps * warp_columns)
    if not formula.reduces:
        each = _MOST_CHUNKS if formula.may_idle else 1  # even idle blocks take time to start
    elif chunks <= _MOST_CHUNKS * (1 + formula.weighs) and (work.batch_invariant or teams >= _ENOUGH_TEAMS):
        each = chunks
    else:
        each = min(max(chunks * (1 if work.batch_invariant else teams) // _TEAMS_WANTED, fewest), _MOST_CHUNKS)
    roomy = lanes * team.pieces > 16 or work.across or is_heavy(work)
    team = replace(team, most_warps=BLOCK_WARPS, resident_threads=768 if roomy else MOST_THREADS)
    return Geometry("streamed", lanes, team, warps, part=each * warps * warp_columns if each < chunks else None)


def for_merging(work: Work) -> Geometry:
    """For the stage that merges a row's parts. It has little data, and is never cut again."""
    width = min(power_of_two(work.rows[-1]), WARP if work.length < 64 else 8) if work.across else 1
    most_warps = BLOCK_WARPS if width == WARP else MOST_THREADS // WARP
    warps = min(power_of_two(ceil_div(work.length * width, 4 * WARP)), most_warps)
    return Geometry("streamed", 1, Team(WARP // width, 4, 0, width, most_warps=most_warps), warps)
