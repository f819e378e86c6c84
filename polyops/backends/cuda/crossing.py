"""Moves an operand that lies across the teams' rows, as a transposed array does.

Each thread loads and stores it for a partner, chosen so that neighbouring threads touch neighbouring memory,
and the vectors change hands in shared memory. Who adds what is as for any other layout, and so are the bits.
"""

from collections.abc import Sequence
from dataclasses import replace

from polyops.backends.cuda import ptx
from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.spec import HANDED_BYTES
from polyops.backends.job import State
from polyops.lanes import Value, Values


class Partner(CudaJob):
    """The job as this thread's partner sees it. The next thread's partner is its like in the next team."""

    def __init__(self, job: CudaJob) -> None:
        super().__init__(job.spec, job.parameter)
        self._number = job.team_in_block * ptx.special("ntid.x") + job.thread

    @property
    def thread(self) -> Value:
        return self._number // self.spec.block_teams

    @property
    def team_in_block(self) -> Value:
        return self._number % self.spec.block_teams


def handed(vectors: list[Value], giver: CudaJob, taker: CudaJob) -> list[Value]:
    """Leaves the vectors in the giver's place, and fetches those left in the taker's."""
    spec, like = giver.spec, vectors[0]
    size, places = like.dtype.itemsize * like.lanes, spec.most_threads + spec.block_teams
    memory, together = ptx.shared_memory("crossing", places * HANDED_BYTES), HANDED_BYTES // size

    def address(job: CudaJob, number: int) -> Value:
        # A spare place after each team keeps the teams in different banks.
        return memory + (job.team_in_block * (ptx.special("ntid.x") + 1) + job.thread + number * places) * size

    taken: list[Value] = []
    for start in range(0, len(vectors), together):
        given = vectors[start : start + together]
        for number, vector in enumerate(given):
            ptx.store("shared", address(giver, number), vector.spread(like.lanes))
        ptx.wait_for_block()
        taken += [ptx.load("shared", like.dtype, address(taker, number), like.lanes) for number in range(len(given))]
        ptx.wait_for_block()
    return taken


def reducer(job: CudaJob, row: Values) -> tuple[CudaJob, Values]:
    """Whose share of which row this thread reduces."""
    if not job.team.keeps_loads:
        return job, row
    return Partner(CudaJob(replace(job.spec, crossed=()), job.parameter)), row.partner


def own_states(job: CudaJob, states: Sequence[State]) -> Sequence[State]:
    """This thread's, in return for those that it found as `reducer`."""
    if not job.team.keeps_loads:
        return states
    partner, peaks = Partner(job), [peak for peak, _ in states]
    peaks = handed(peaks, partner, job) if job.formula.peaked else peaks
    each_sum = [handed([sums[i] for _, sums in states], partner, job) for i in range(job.formula.sum_count)]
    return [(peak, tuple(sums)) for peak, *sums in zip(peaks, *each_sum, strict=True)]
