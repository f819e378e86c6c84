"""The three passes over one segment of a row, with vectors along it.

The last vector ends with the segment, and may overlap the one before.
"""

from typing import Any

from polyops.backends.cpu import machine, steps
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.sizes import BATCH_ELEMENTS, LINE_BYTES
from polyops.backends.cpu.steps import identity, inlined, lanes, plus, step
from polyops.formulas.base import Sums
from polyops.formulas.philox import PER_BLOCK
from polyops.lanes import Value, Values, constant, maximum, minimum, where

# Additions to one accumulator before it is emptied into the next: longer runs drift.
RUN = 16
_FEWEST_SHIFTED = 3  # vectors that repay one more, to start the others on a block of random bits
_OUTPUT_AHEAD = 256  # elements
_PEAK_AHEAD_BYTES = 2048


@inlined
def find_peak(job: Any, row: Any, start: int, stop: int) -> Any:
    width = lanes(job)
    column, tail = start, stop - width
    # Two chains, as one would wait for each comparison in turn.
    even = odd = raise_peak(job, row, tail, identity(job)[0])
    while column < tail:
        even = raise_peak(job, row, column, even)
        odd = raise_peak(job, row, min(column + width, tail), odd)
        column += 2 * width
    return fold_peak(job, even, odd)


@inlined
def add_up(job: Any, row: Any, start: int, stop: int, peak: Any, weights: int) -> Any:
    width = lanes(job)
    column, tail = start, stop - width
    total = tail_terms(job, row, start, tail, peak, weights)
    while column < tail:
        partial, run_end = identity(job)[1], min(column + RUN * width, tail)
        while column < run_end:
            partial = plus(job, partial, terms(job, row, column, peak, weights))
            column += width
        total = plus(job, total, partial)
    return fold_sums(job, total)


@inlined
def write_out(job: Any, summary: Any, start: int, stop: int, end: int, scaling: Any, weights: int) -> None:
    width = lanes(job)
    lead, tail = columns_before_block(job, summary, start, stop), stop - width
    # Working in place, the others would overwrite the input of these two.
    first = last = output(job, summary, tail, scaling, weights)
    if lead:
        first = output(job, summary, start, scaling, weights)
    column = start + lead
    while column < tail:
        write(job, summary, column, output(job, summary, column, scaling, weights))
        column += width
    if lead:
        write(job, summary, start, first)
    write(job, summary, tail, last)
    column = stop
    while column < end:
        fill(job, summary, min(column, end - width))
        column += width


@step
def place_of(job: CpuJob, index: Value) -> tuple[tuple[Value, ...], Value]:
    """A row's coordinates, and how many rows from there on differ only in the last."""
    place = job.coordinates(index, "row", job.layout.row_rank)
    return tuple(place), job.word(f"work.row{len(place) - 1}") - place[-1]


@step
def open_neighbour(job: CpuJob, place: tuple[Value, ...], distance: Value) -> Values:
    return job.open_row([*place[:-1], place[-1] + distance])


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
def columns_before_block(job: CpuJob, row: Values, start: Value, stop: Value) -> Value:
    """Random bits come in blocks, and a vector that starts inside one takes twice as many."""
    if not job.has_runs or job.lanes < PER_BLOCK:
        return constant(0)
    return where(stop - start < _FEWEST_SHIFTED * job.lanes, 0, -(row["@position"] + start) & (PER_BLOCK - 1))


@step
def blank(job: CpuJob) -> tuple[Value, Sums]:
    """The statistics of no elements."""
    return job.identity(1)


@step
def raise_peak(job: CpuJob, row: Values, column: Value, peak: Value) -> Value:
    if not job.formula.weighs and job.layout.column_rank == 1:  # otherwise the pass of exponentials has fetched it
        for operand in job.streams():
            if not operand.written:
                machine.prefetch(job.address(operand, row, job.column(column)) + _PEAK_AHEAD_BYTES)
    return steps.raised_peak(job, row, column, peak)


@step
def fold_peak(job: CpuJob, first: Value, second: Value) -> Value:
    return job.formula.higher(first, second).reduce(job.formula.higher) if job.formula.peaked else first[0]


@step
def fold_sums(job: CpuJob, sums: Sums) -> Sums:
    return tuple(value.reduce(lambda a, b: a + b) for value in sums)


def _prefetch(job: CpuJob, row: Values, column: Value) -> None:
    """A pass of exponentials computes while the others only move data, so it fetches for them."""
    if job.formula.weighs and job.layout.column_rank == 1:
        ahead = minimum(job.word("along.segment"), maximum(job.word("work.length"), BATCH_ELEMENTS))
        for operand in job.streams():
            address = job.address(operand, row, job.column(column + (_OUTPUT_AHEAD if operand.written else ahead)))
            for line in range(0, job.lanes * operand.itemsize, LINE_BYTES):
                machine.prefetch(address + line, operand.written)


def _terms(job: CpuJob, row: Values, column: Value, peak: Value, weights: Value) -> Sums:
    return steps.weighed_terms(job, job.at(row, column), peak, job.weight_address(weights, column))


@step
def terms(job: CpuJob, row: Values, column: Value, peak: Value, weights: Value) -> Sums:
    _prefetch(job, row, column)
    return _terms(job, row, column, peak, weights)


@step
def tail_terms(job: CpuJob, row: Values, start: Value, tail: Value, peak: Value, weights: Value) -> Sums:
    _prefetch(job, row, tail)
    new = steps.from_lane(job, (start - tail) & (job.lanes - 1))
    return tuple(where(new, term, 0) for term in _terms(job, row, tail, peak, weights))


@step
def unscaled(job: CpuJob, summary: Values) -> Values:
    return Values(peak=summary.peak)


@step
def output(job: CpuJob, summary: Values, column: Value, scaling: Values, weights: Value) -> Values:
    """`scaling` has the `peak` that weights are taken under, and the `factor` that they then need, if any."""
    if job.out is None:
        return Values()
    at = job.at(summary, column)
    if job.formula.reuses_weight:
        at.update(steps.kept_weight(job, job.weight_address(weights, column)))
        weight = at.weight if "weight" in at else job.weigh(at, scaling.peak)
        at["weight"] = weight * scaling.factor if "factor" in scaling else weight
    return Values(bits=job.output(at))


@step
def write(job: CpuJob, summary: Values, column: Value, output: Values) -> None:
    if job.out is not None:
        job.write_bits(job.out, summary, job.column(column), output.bits)


@step
def fill(job: CpuJob, summary: Values, column: Value) -> None:
    if job.out is not None and "limit" in summary:
        job.write_bits(job.out, summary, job.column(column), job.filler())
