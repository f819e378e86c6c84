"""Lays some work out as CUDA grids: one, or a few stages for rows that are cut into parts."""

from typing import NamedTuple

from polyops.backends.cuda import grids, reordering, teams
from polyops.backends.cuda.grids import Grid
from polyops.backends.cuda.teams import Chip, Geometry, across, crosswise
from polyops.backends.cuda.teams.geometry import widest_lanes
from polyops.backends.split import split
from polyops.backends.work import Work, turned


class Plan(NamedTuple):
    grids: list[Grid]
    workspace_bytes: int = 0


def _cut(work: Work, geometry: Geometry) -> Work:
    return work.in_parts(geometry.part) if geometry.part else work


def _output_grid(stage: Work, weaves: bool, measuring: Geometry, chip: Chip, misaligned: frozenset[str]) -> Grid:
    """It starts from the end, which the cache still holds from the first stage."""
    if weaves:
        return grids.woven(stage, chip, misaligned)
    geometry = measuring
    if crossed := crosswise.find(stage):  # with no order of summation to keep, it may take the teams that suit it
        stage = reordering.along_the_output(stage, crossed)
        geometry = teams.geometry_for(stage, chip)
    return grids.of_teams(_cut(stage, geometry), geometry, chip, misaligned, backwards=True)


def plan_for(work: Work, chip: Chip, misaligned: frozenset[str] = frozenset()) -> Plan:
    """`misaligned` names the arguments whose addresses are not multiples of 16."""
    if across.weaves_at_once(work):
        return Plan([grids.woven(work, chip, misaligned)])
    work = turned(reordering.in_any_order(work))
    if work.length >= widest_lanes(work):  # so that no vector meets more than two rows
        work = work.as_one_row()
    geometry = teams.geometry_for(work, chip)
    if steps := reordering.by_way_of_the_output(work, geometry):
        return Plan([grid for step in steps for grid in plan_for(step, chip, misaligned).grids])
    if geometry.part is None or not work.formula.reduces:
        return Plan([grids.of_teams(_cut(work, geometry), geometry, chip, misaligned)])
    (measure, merge, *emit), workspace_bytes = split(work, geometry.part)
    stages = [
        grids.of_teams(measure, geometry, chip, misaligned),
        grids.of_teams(merge, teams.for_merging(merge), chip, misaligned),
        *(_output_grid(stage, across.weaves(work), geometry, chip, misaligned) for stage in emit),
    ]
    return Plan(stages, workspace_bytes)
