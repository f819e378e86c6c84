"""Vectors along each row.

A row is measured in segments that stay in the first-level cache between the two passes over them.
Segments depend on the row's length alone, so the bits are the same whether one thread takes a whole row
through all three stages, or the threads share a row's segments one stage at a time.
"""

from typing import Any

from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.schedules.plans import EMIT, FINISH, MEASURE
from polyops.backends.cpu.sizes import RECORD_BYTES
from polyops.backends.cpu.steps import finish, has_output, has_sums, is_peaked, keep, recall, step, widen
from polyops.backends.cpu.sweeps import add_up, blank, bounds, find_peak, write_out
from polyops.backends.job import State, add
from polyops.formulas.base import Sums
from polyops.lanes import Value, Values, branch, constant, where


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    stages, segments = settings(job)
    nothing, zeros = blank(job)
    for task in range(first_task, last_task):
        row, first_segment, last_segment, records, weights = open_task(job, task, scratch)
        peak, sums = nothing, zeros

        if stages & MEASURE:
            for segment in range(first_segment, last_segment):
                start, stop, _ = bounds(job, row, segment)
                if is_peaked(job):
                    peak = find_peak(job, row, start, stop)
                if has_sums(job):
                    sums = add_up(job, row, start, stop, peak, weights)
                keep(job, records + (segment + 1) * RECORD_BYTES, (peak, sums))

        if stages & FINISH and segments > 1:
            peak, merged = nothing, widen(job, zeros)
            for segment in range(segments):
                peak = higher(job, recall(job, records + (segment + 1) * RECORD_BYTES, peak), peak)
            for segment in range(segments):
                state = recall(job, records + (segment + 1) * RECORD_BYTES, (peak, sums))
                merged = merge(job, row, merged, state, peak)
            sums = narrow(job, merged)

        if stages & FINISH:
            summary = finish(job, row, peak, sums)
            if not stages & EMIT:
                keep(job, records, (peak, sums))
        elif stages & EMIT:
            summary = resume(job, row, recall(job, records, (peak, sums)))
        else:
            continue

        if stages & EMIT and has_output(job):
            for segment in range(first_segment, last_segment):
                start, stop, end = bounds(job, row, segment)
                own_peak = recall(job, records + (segment + 1) * RECORD_BYTES, peak)
                write_out(job, summary, start, stop, end, rescaling(job, summary, own_peak), weights)


class AlongJob(CpuJob):
    def _picked(self, row: Values) -> Value:
        """Only a row's results need it, and the other stages may have no more than a segment in reach."""
        picked, finishes = super()._picked, (self.word("along.stages") & FINISH) != 0
        return branch(finishes, lambda: picked(row), lambda: constant(0, self.inputs[0].read_as))


JOB = AlongJob


@step
def settings(job: CpuJob) -> tuple[Value, Value]:
    return job.word("along.stages"), job.word("along.segments")


@step
def open_task(job: CpuJob, task: Value, scratch: Value) -> tuple[Any, ...]:
    """A task's row and segments, and where the row's records and weights are kept."""
    segments = job.word("along.segments")
    by_segment = (job.word("along.stages") & FINISH) == 0
    index = branch(~by_segment, lambda: task, lambda: task // segments)
    first = where(by_segment, task - index * segments, 0)
    area = scratch + index * job.word("along.row_bytes")
    row = job.open_row(job.coordinates(index, "row", job.layout.row_rank))
    return row, first, where(by_segment, first + 1, segments), area, area + job.word("along.record_bytes")


@step
def higher(job: CpuJob, first: Value, second: Value) -> Value:
    return job.formula.higher(first, second) if job.formula.peaked else second


@step
def merge(job: CpuJob, row: Values, merged: Sums, state: State, peak: Value) -> Sums:
    return add(merged, job.rebased(row, state, peak))


@step
def narrow(job: CpuJob, sums: Sums) -> Sums:
    return tuple(value.astype(job.formula.sum_dtype) for value in sums)


@step
def resume(job: CpuJob, row: Values, state: State) -> Values:
    return job.summarise(row, state)


@step
def rescaling(job: CpuJob, summary: Values, own_peak: Value) -> Values:
    """Weights are taken under their segment's peak, kept or not; `factor` brings them to the row's."""
    if not (job.formula.reuses_weight and job.formula.peaked):
        return Values(peak=summary.peak)
    scope = job.scope(summary)
    one = constant(1, job.formula.dtype)
    factor = branch(own_peak == summary.peak, lambda: one, lambda: job.formula.weight(scope, own_peak, scope.peak))
    return Values(peak=own_peak, factor=factor)
