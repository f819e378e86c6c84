"""Vectors along each row.

A row is measured in segments that stay in the first-level cache between the two passes over them.
Segments depend on the row's length alone, so the bits are the same whether one thread takes a whole row
through all three stages, or the threads share a row's segments one stage at a time.
"""

from typing import Any

from polyops.backends.cpu import machine, steps
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.schedules import EMIT, FINISH, MEASURE
from polyops.backends.cpu.sizes import RECORD_BYTES
from polyops.backends.cpu.steps import (
    finish,
    has_output,
    has_sums,
    identity,
    is_peaked,
    keep,
    lanes,
    plus,
    raise_peak,
    recall,
    step,
    widen,
)
from polyops.backends.job import State, add
from polyops.dtypes import BOOL
from polyops.formulas.base import Sums
from polyops.lanes import Value, Values, branch, constant, maximum, minimum, where

# Additions to one accumulator before it is emptied into the next: longer runs drift.
RUN = 16
_FEWEST_AHEAD = 1024  # elements by which a prefetch must lead, to cover the latency of memory


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    width = lanes(job)
    stages, segments = settings(job)
    for task in range(first_task, last_task):
        row, first_segment, last_segment, records, weights = open_task(job, task, scratch)
        nothing, zeros = identity(job)
        peak, sums = fold_peak(job, nothing), fold_sums(job, zeros)

        if stages & MEASURE and reduces(job):
            for segment in range(first_segment, last_segment):
                start, stop, _ = bounds(job, row, segment)
                tail = stop - width  # the last vector ends with the segment, and may overlap the one before
                if is_peaked(job):
                    # Two chains, as one would wait for each comparison in turn.
                    even = odd = raise_peak(job, row, tail, nothing)
                    column = start
                    while column < tail:
                        even = raise_peak(job, row, column, even)
                        odd = raise_peak(job, row, min(column + width, tail), odd)
                        column += 2 * width
                    peak = fold_peak(job, even, odd)
                if has_sums(job):
                    total = tail_terms(job, row, start, tail, peak, weights)
                    column = start
                    while column < tail:
                        partial, run_end = zeros, min(column + RUN * width, tail)
                        while column < run_end:
                            partial = plus(job, partial, terms(job, row, column, peak, weights))
                            column += width
                        total = plus(job, total, partial)
                    sums = fold_sums(job, total)
                keep(job, records + (segment + 1) * RECORD_BYTES, (peak, sums))

        if stages & FINISH and segments > 1 and reduces(job):
            peak, merged = fold_peak(job, nothing), widen(job, fold_sums(job, zeros))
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
                scaling = rescaling(job, summary, own_peak)
                emit_tail(job, summary, start, stop - width, scaling, weights)
                column = start
                while column < stop - width:
                    emit(job, summary, column, scaling, weights)
                    column += width
                column = stop
                while column < end:
                    fill(job, summary, min(column, end - width))
                    column += width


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
def reduces(job: CpuJob) -> Value:
    return constant(job.formula.reduces, BOOL)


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
def bounds(job: CpuJob, row: Values, segment: Value) -> tuple[Value, Value, Value]:
    """A segment's start, the end of what must be read, and its end. The last takes in the remainder."""
    start = segment * job.word("along.segment")
    end = where(segment + 1 == job.word("along.segments"), row.stop, start + job.word("along.segment"))
    if "limit" not in row:
        return start, end, end
    stop = start + ((maximum(row.limit - start, 1) + job.lanes - 1) & -job.lanes)
    return start, where(stop + job.lanes > end, end, stop), end


@step
def higher(job: CpuJob, first: Value, second: Value) -> Value:
    return job.formula.higher(first, second) if job.formula.peaked else second


@step
def fold_peak(job: CpuJob, first: Value, second: Value | None = None) -> Value:
    if second is None or not job.formula.peaked:
        return first[0]
    return job.formula.higher(first, second).reduce(job.formula.higher)


@step
def fold_sums(job: CpuJob, sums: Sums) -> Sums:
    return tuple(value.reduce(lambda a, b: a + b) for value in sums)


def _terms(job: CpuJob, row: Values, column: Value, peak: Value, weights: Value) -> Sums:
    return steps.weighed_terms(job, job.at(row, column), peak, job.weight_address(weights, column))


@step
def terms(job: CpuJob, row: Values, column: Value, peak: Value, weights: Value) -> Sums:
    if job.formula.weighs and job.layout.column_rank == 1:
        # This pass computes and the others only move data, so it fetches for them.
        ahead = minimum(job.word("along.segment"), maximum(job.word("work.length"), _FEWEST_AHEAD))
        for operand in job.streams():
            address = job.address(operand, row, job.column(column + (_FEWEST_AHEAD // 4 if operand.written else ahead)))
            for line in range(0, job.lanes * operand.itemsize, 64):
                machine.prefetch(address + line, operand.written)
    return _terms(job, row, column, peak, weights)


def _first_new_lane(job: CpuJob, start: Value, tail: Value) -> Value:
    return (start - tail) & (job.lanes - 1)


@step
def tail_terms(job: CpuJob, row: Values, start: Value, tail: Value, peak: Value, weights: Value) -> Sums:
    new = steps.from_lane(job, _first_new_lane(job, start, tail))
    return tuple(where(new, term, 0) for term in _terms(job, row, tail, peak, weights))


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


def _output(job: CpuJob, summary: Values, column: Value, scaling: Values, weights: Value) -> Value:
    at = job.at(summary, column)
    if job.formula.reuses_weight:
        at.update(steps.kept_weight(job, job.weight_address(weights, column)))
        weight = at.weight if "weight" in at else job.weigh(at, scaling.peak)
        at["weight"] = weight * scaling.factor if "factor" in scaling else weight
    return job.output(at)


@step
def emit(job: CpuJob, summary: Values, column: Value, scaling: Values, weights: Value) -> None:
    if job.out is not None:
        job.write_bits(job.out, summary, job.column(column), _output(job, summary, column, scaling, weights))


@step
def emit_tail(job: CpuJob, summary: Values, start: Value, tail: Value, scaling: Values, weights: Value) -> None:
    if job.out is not None:
        bits = _output(job, summary, tail, scaling, weights)
        steps.write_from_lane(job, summary, tail, bits, _first_new_lane(job, start, tail))


@step
def fill(job: CpuJob, summary: Values, column: Value) -> None:
    if job.out is not None and "limit" in summary:
        job.write_bits(job.out, summary, job.column(column), job.filler())
