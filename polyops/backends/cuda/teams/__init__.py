"""Chooses how many CUDA threads share a row, what each holds, and how teams share a block."""

from polyops.backends.cuda.teams import across, along, blocks, crosswise
from polyops.backends.cuda.teams.geometry import CLUSTER, Chip, Geometry, for_merging
from polyops.backends.work import Work

__all__ = ["CLUSTER", "Chip", "Geometry", "blocks", "crosswise", "for_merging", "geometry_for"]


def geometry_for(work: Work, chip: Chip) -> Geometry:
    # Small teams leave room in a block for the many that move a crosswise operand well.
    is_small = not (work.batch_invariant and work.formula.reduces) and crosswise.find(work) is not None
    return (across if work.across else along).geometry_for(work, chip, is_small)
