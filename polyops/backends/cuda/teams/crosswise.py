"""Finds operands that lie across the teams' rows, and fits enough teams in a block to move them well."""

from dataclasses import replace
from typing import NamedTuple

from polyops.backends.cuda.spec import BLOCK_THREADS, HANDED_BYTES, LINE_BYTES, MOST_THREADS, SECTOR_BYTES, WARP
from polyops.backends.cuda.teams.blocks import FEWEST_THREADS, most_teams
from polyops.backends.cuda.teams.geometry import Chip, Geometry, power_of_two
from polyops.backends.work import Walk, Work

_ROOMY_THREADS = 512  # in a multiprocessor: a larger block has too few registers for threads like these
_ENOUGH_BLOCKS = 128  # to keep a GPU busy


class Crosswise(NamedTuple):
    """Operands whose neighbours in memory lie along a row dimension that vectors do not follow."""

    dimension: int
    walks: list[Walk]

    @property
    def itemsize(self) -> int:
        return self.walks[0].itemsize

    @property
    def splits_sectors(self) -> bool:
        """Whether two blocks may each write a part of a sector, which memory is slow to take."""
        at, written = self.dimension, [walk for walk in self.walks if walk.written]
        return any(step % SECTOR_BYTES for w in written for step in (*w.rows[:at], *w.rows[at + 1 :], *w.columns))


def find(work: Work) -> Crosswise | None:
    found: dict[int, list[Walk]] = {}
    for walk in work.elements:
        in_vector, others = (walk.rows[-1], walk.rows[:-1]) if work.across else (walk.columns[-1], walk.rows)
        steps = [(abs(step), dimension) for dimension, step in enumerate(others) if step]
        if steps and min(steps)[0] < min(abs(in_vector), SECTOR_BYTES):
            found.setdefault(min(steps)[1], []).append(walk)
    return next((Crosswise(*item) for item in found.items()), None)


def _aims(work: Work, geometry: Geometry, crossed: Crosswise) -> tuple[int, int]:
    """The bytes of a column that a block should cover, and the most threads that it should have for that."""
    if geometry.team.keeps_loads:  # its threads meet only at the end, so a large block costs little
        spare_teams = power_of_two(work.row_count * geometry.blocks // _ENOUGH_BLOCKS)
        return min(LINE_BYTES, spare_teams * crossed.itemsize), MOST_THREADS >> (geometry.team.strands == 1)
    return (LINE_BYTES, MOST_THREADS) if crossed.splits_sectors else (2 * SECTOR_BYTES, BLOCK_THREADS)


def teams_in_block(work: Work, geometry: Geometry, crossed: Crosswise) -> int:
    """How many should share a block to move the operands; 1 if they cannot, or need not."""
    team, sector = geometry.team, SECTOR_BYTES // crossed.itemsize
    threads = team.width * team.depth * power_of_two(geometry.warps)
    if crossed.dimension == len(work.rows) - 1 and WARP // threads >= sector:
        return 1  # the teams of one warp cover a sector as they are
    covered, block_threads = _aims(work, geometry, crossed)
    wanted = max(sector, min(covered // crossed.itemsize, block_threads // threads))
    wanted = max(min(wanted, power_of_two(work.rows[crossed.dimension])), FEWEST_THREADS // threads)
    if team.resident_threads <= _ROOMY_THREADS:
        wanted = min(wanted, _ROOMY_THREADS // threads)
    return max(min(wanted, most_teams(work, geometry, HANDED_BYTES)), 1)


def _stranded(work: Work, geometry: Geometry) -> Geometry | None:
    """One warp does the work of all."""
    if work.formula.peaked or not geometry.team.keeps_loads:
        return None
    team = replace(geometry.team, most_warps=1, strands=geometry.warps)
    return geometry._replace(kernel="stranded", team=team, warps=1)


def _clustered(geometry: Geometry, chip: Chip) -> Geometry:
    """Each warp takes a block of its own, if a cluster can have that many."""
    if geometry.warps > chip.most_blocks:
        return geometry
    resident = MOST_THREADS if geometry.team.resident_threads > _ROOMY_THREADS else _ROOMY_THREADS
    team = replace(geometry.team, most_warps=1, most_blocks=geometry.warps, resident_threads=resident)
    return geometry._replace(team=team, warps=1, blocks=geometry.warps)


def thinned(work: Work, geometry: Geometry, chip: Chip) -> Geometry:
    """The same order of summation, by teams with fewer warps in a block, or with less to hand over."""
    if work.across or not work.formula.reduces or not (crossed := find(work)):
        return geometry
    keeps_loads = not work.emits and not work.formula.wants_runs and crossed.walks == work.elements
    keeping = geometry._replace(team=replace(geometry.team, keeps_loads=keeps_loads))
    thin = _stranded(work, keeping) if geometry.kernel == "held" else _clustered(keeping, chip)
    return thin if thin and teams_in_block(work, thin, crossed) > 1 else geometry
