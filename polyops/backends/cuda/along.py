"""Chooses the team for rows that run along memory.

Along the last axis, whatever decides the order of a sum depends on the row's length and the dtypes alone.
"""

import math
from dataclasses import replace

from polyops.backends.cuda import geometry
from polyops.backends.cuda.geometry import (
    BLOCK_WARPS,
    CLUSTER,
    HELD_REGISTERS,
    RELAY,
    STREAMED_REGISTERS,
    Chip,
    Geometry,
    Spread,
    fitting_pieces,
    power_of_two,
)
from polyops.backends.cuda.spec import WARP, Team
from polyops.backends.work import Work
from polyops.shapes import ceil_div

# Best first: small blocks overlap each other's loads and stores.
_RELAYS = (Spread(64, 8, RELAY, 512), Spread(64, 16, RELAY, 512))
_SPREADS = (Spread(32, 16, 1), Spread(32, 4, CLUSTER), Spread(32, 8, CLUSTER), *_RELAYS)
_HEAVY_SPREADS = (Spread(16, 8, 1, 768), Spread(32, 8, CLUSTER, 768), *_RELAYS)
_READING_SPREADS: tuple[Spread, ...] = (Spread(32, 4, 1, 768),)
_MAPPING_SPREADS: tuple[Spread, ...] = (Spread(16, 8, 1),)
_EACH = 1
_ONE_WARP_LOOSE = 16
_STREAM = 1
_ONE_WARP_READING = 32


def _loads_vectors(work: Work) -> bool:
    """Other rows start at any alignment, on which a thread's columns must not depend."""
    widest, run = geometry.widest_lanes(work), work.columns[-1]
    if len(work.columns) == 1 and run >= 4 * widest and not (work.batch_invariant and work.formula.reduces):
        return not any(step % (widest * walk.itemsize) for walk in work.elements[:1] for step in walk.rows)
    return run % widest == 0


def _short(work: Work) -> Geometry | None:
    """A row that part of a warp can hold."""
    widest, whole = geometry.widest_lanes(work), _loads_vectors(work)
    lanes = widest if whole else math.gcd(work.columns[-1], widest) if work.length <= 4 or work.columns[1:] else 1
    registers = HELD_REGISTERS if geometry.holds(work) else _ONE_WARP_READING if work.formula.reduces else 16
    vectors = ceil_div(work.length, lanes)
    fitting = min(fitting_pieces(work, lanes, registers), 32)
    if vectors > WARP * min(fitting, 4 if whole and geometry.is_heavy(work) else 16 if whole else _ONE_WARP_LOOSE):
        return None
    # Enough work for a thread to repay the shuffles, but two abreast: memory moves 32 bytes at once.
    each = min(int((2 if whole else 8) * (1 if work.emits else 2) * _EACH), fitting)
    depth = max(power_of_two(ceil_div(vectors, each)), min(vectors, 2 if work.emits or whole else 1))
    return geometry.in_one_warp(work, lanes, vectors, min(depth, WARP))


def _spreads(work: Work) -> tuple[Spread, ...]:
    if not geometry.holds(work):
        return _READING_SPREADS if work.formula.reduces else _MAPPING_SPREADS
    return _HEAVY_SPREADS if geometry.is_heavy(work) else _SPREADS


def _held(work: Work, chip: Chip, spread: Spread, lanes: int, interleaved: int) -> Geometry | None:
    pieces = fitting_pieces(work, lanes, spread.registers)
    pieces -= pieces // 8 * (interleaved == 2)  # loads of pairs need registers to spare
    found = geometry.spread_over(work, chip, spread, lanes, Team(WARP, pieces, interleaved=interleaved))
    if found is None or work.formula.may_idle:
        return None
    sure = min((work.length - 1) // (WARP * lanes * found.warps * found.blocks), pieces - 1)
    if interleaved or work.length % lanes or not geometry.holds(work):  # checking is costly, so leave just one piece to check
        pieces = sure + 1
    else:
        sure = pieces // 2 if sure >= pieces // 2 else 0
    return found._replace(team=replace(found.team, pieces=pieces, sure_pieces=sure))


def geometry_for(work: Work, chip: Chip, most_warps: int | None = None) -> Geometry:
    """`most_warps` keeps a team's share of a block small, to leave room for more teams."""
    if short := _short(work):
        return short
    lanes, interleaved = geometry.widest_lanes(work), 0
    if not _loads_vectors(work):
        lanes, interleaved = (math.gcd(work.columns[-1], lanes), 0) if work.columns[1:] else (lanes, 1 + (lanes == 8))
    for spread in _spreads(work) if most_warps is None else (Spread(32, most_warps, CLUSTER),) * geometry.holds(work):
        if held := _held(work, chip, spread, lanes, interleaved):
            return held

    formula = work.formula
    registers = int(_STREAM * STREAMED_REGISTERS) * (1 if formula.weighs or work.emits else 2)
    registers //= 2 if interleaved == 2 and formula.weighs else 1
    team = Team(WARP, fitting_pieces(work, lanes, registers), interleaved=interleaved)
    return geometry.streamed(work, lanes, team, work.row_count, most_warps or BLOCK_WARPS)
