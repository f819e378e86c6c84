"""Adds up transposed rows in the order that `held` has, with room in a block for many of them.

A sum waits for no peak, so a team needs no more threads than a warp: each does the work of its like in every
warp, a strand at a time. It adds the values that it loads for its partner, and only the sums change hands.
"""

import operator
from dataclasses import replace
from typing import Any

from polyops.backends.cuda import cluster, combining, crossing
from polyops.backends.cuda.compiler import step
from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.kernels import Passes, enter, finished
from polyops.backends.cuda.teams.geometry import power_of_two
from polyops.backends.job import add
from polyops.formulas.base import Sums
from polyops.lanes import Values, tree_reduce


def stranded(job: Any) -> None:
    add_up(job, enter(job))


def _strands(job: CudaJob, row: Values) -> list[Sums]:
    """For each warp of the team that `held` would have, the sums of this thread's partner."""
    partner = crossing.Partner(CudaJob(replace(job.spec, crossed=()), job.parameter))
    no_peak, _ = job.identity(1)
    firsts = (row.first + start for start in range(0, job.warp_columns, job.warp_columns // job.team.strands))
    return [Passes.loading(partner, row, first, job.team.sure_pieces).sums(no_peak)[0] for first in firsts]


@step
def add_up(job: CudaJob, rows: tuple[Values, ...]) -> None:
    count = job.team.strands
    no_peak, zeros = job.identity(1)
    found = [sums for row in rows for sums in _strands(job, row.partner)]
    own = [crossing.handed(list(values), crossing.Partner(job), job) for values in zip(*found, strict=True)]
    for turn, row in enumerate(rows):
        warps = [
            tuple(combining.in_warp(job, values[turn * count + strand], operator.add, job.team.depth) for values in own)
            for strand in range(count)
        ]
        sums = tree_reduce(add, warps + [zeros] * (power_of_two(count) - count))
        finished(job, row, cluster.merged(job, row, (no_peak, sums)))
