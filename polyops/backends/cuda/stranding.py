"""Adds up transposed rows in the order that `held` has, with room in a block for many of them.

A sum waits for no peak, so a team needs no more threads than a warp: each does the work of its like in every
warp, a strand at a time.
"""

from typing import Any

from polyops.backends.cuda import cluster, combining, crossing
from polyops.backends.cuda.compiler import step
from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.kernels import Passes, enter, finished
from polyops.backends.cuda.teams.geometry import power_of_two
from polyops.backends.job import State
from polyops.lanes import Values


def stranded(job: Any) -> None:
    add_up(job, enter(job))


def _strands(job: CudaJob, row: Values) -> list[State]:
    """For each warp of the team that `held` would have, the sums of this thread's partner."""
    job, row = crossing.reducer(job, row)
    no_peak, _ = job.identity(1)
    firsts = (row.first + start for start in range(0, job.warp_columns, job.warp_columns // job.team.strands))
    return [(no_peak, Passes.loading(job, row, first, job.team.sure_pieces).sums(no_peak)[0]) for first in firsts]


@step
def add_up(job: CudaJob, rows: tuple[Values, ...]) -> None:
    count = job.team.strands
    own = crossing.own_states(job, [state for row in rows for state in _strands(job, row)])
    for turn, row in enumerate(rows):
        strands = own[turn * count : (turn + 1) * count]
        warps = [combining.merged(job, row, [state], job.team.depth) for state in strands]
        absent = [job.identity(1)] * (power_of_two(count) - count)
        finished(job, row, cluster.merged(job, row, combining.merged(job, row, warps + absent, levels=1)))
