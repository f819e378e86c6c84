"""Chooses the team for rows that lie side by side in memory, so that a vector has a row in each lane."""

import math
from dataclasses import replace
from typing import NamedTuple

from polyops.backends.cuda import geometry
from polyops.backends.cuda.geometry import (
    BLOCK_WARPS,
    CLUSTER,
    HELD_REGISTERS,
    RELAY,
    Chip,
    Geometry,
    Spread,
    power_of_two,
)
from polyops.backends.cuda.spec import ACCESS_BYTES, WARP, Team
from polyops.backends.work import Work
from polyops.shapes import ceil_div

_LINE_BYTES = 128


class _Choice(NamedTuple):
    vector_bytes: int
    team_bytes: int  # of a column, that a team covers
    values: int  # in a thread, at most
    spread: Spread


# Best first. Each lane has a state of its own to merge, so a thread that holds short rows takes narrow vectors.
_CHOICES = (
    _Choice(8, 128, 32, Spread(32, 8, 1)),
    _Choice(8, 64, 32, Spread(32, 8, 1)),
    _Choice(16, 128, 64, Spread(64, 8, CLUSTER, 512)),
    _Choice(16, 128, 64, Spread(64, 16, CLUSTER, 512)),
    _Choice(16, 64, 128, Spread(64, 8, CLUSTER, 512)),
    _Choice(16, 64, 128, Spread(64, 8, RELAY, 512)),
    _Choice(16, 32, 128, Spread(64, 8, RELAY, 512)),
    _Choice(16, 32, 128, Spread(64, 16, RELAY, 512)),
)
_SHORT_BYTES = 8
_STREAMED = (16, 128, 32)


def _one_warp(work: Work, vector_bytes: int, team_bytes: int, registers: int, values: int = 32) -> tuple[int, Team]:
    """The lanes in a vector, and a warp of such vectors."""
    itemsize, abreast = geometry.element_bytes(work), work.rows[-1]
    widest = min(max(vector_bytes // itemsize, 1), 4)
    # Reading a few rows twice, where the last vector overlaps, costs less than narrow vectors do.
    lanes = widest if not work.emits and abreast >= 8 * widest else math.gcd(abreast, widest)
    width = min(power_of_two(abreast // lanes), team_bytes // (lanes * itemsize), WARP)
    pieces = min(geometry.fitting_pieces(work, lanes, registers), values // lanes)
    return lanes, Team(WARP // width, pieces, width=width)


def _short(work: Work) -> Geometry | None:
    """Rows that one warp can hold."""
    lanes, team = _one_warp(work, _SHORT_BYTES if geometry.holds(work) else ACCESS_BYTES, _LINE_BYTES, HELD_REGISTERS)
    if work.length > team.pieces * team.depth:
        return None
    depth = power_of_two(ceil_div(work.length, team.pieces))
    width = min(power_of_two(work.rows[-1] // lanes), WARP // depth)
    return geometry.in_one_warp(work, lanes, work.length, depth, width)


def _held(work: Work, chip: Chip, choice: _Choice) -> Geometry | None:
    lanes, team = _one_warp(work, choice.vector_bytes, choice.team_bytes, choice.spread.registers, choice.values)
    pieces = min(team.pieces, 16 if lanes == 1 else 32)
    found = geometry.spread_over(work, chip, choice.spread, lanes, replace(team, pieces=pieces))
    if found is None:
        return None
    full = work.length // (team.depth * found.warps * found.blocks)
    team = replace(found.team, sure_pieces=next(sure for sure in (pieces * 3 // 4, pieces // 2, 0) if sure <= full))
    if not team.relayed:
        team = replace(team, most_warps=max(power_of_two(found.warps), 2), most_blocks=power_of_two(found.blocks))
    return found._replace(team=team)


def geometry_for(work: Work, chip: Chip, most_warps: int | None = None) -> Geometry:
    """`most_warps` keeps a team's share of a block small, to leave room for more teams."""
    if short := _short(work):
        return short
    for choice in _CHOICES if geometry.holds(work) else ():
        if (held := _held(work, chip, choice)) and (most_warps is None or held.warps * held.blocks <= most_warps):
            return held
    lanes, team = _one_warp(work, *_STREAMED)
    team = replace(team, pieces=min(team.pieces, 8 if work.formula.weighs else 32))
    teams = work.row_count // work.rows[-1] * ceil_div(work.rows[-1], lanes * team.width)
    return geometry.streamed(work, lanes, team, teams, most_warps or BLOCK_WARPS)
