"""Vectors along each row, for formulas that reduce nothing. A task is a row, or a segment of a long one."""

from typing import Any

from polyops.backends.cpu import machine
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.steps import finish, step
from polyops.backends.cpu.sweeps import blank, bounds, open_neighbour, place_of, unscaled, write_out
from polyops.dtypes import BOOL
from polyops.lanes import Value, Values, constant


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    segments = segment_count(job)
    peak, sums = blank(job)
    task = first_task
    while task < last_task:
        index, segment = split_task(job, task)
        place, neighbours = place_of(job, index)
        count = min(neighbours, last_task - task) if segments == 1 or repeats(job) else 1
        for i in range(1 if repeats(job) else count):
            summary = finish(job, open_neighbour(job, place, i), peak, sums)
            start, stop, end = bounds(job, summary, segment)
            write_out(job, summary, start, stop, end, unscaled(job, summary), scratch)
            for distance in range(1, count if repeats(job) else 0):
                copy_output(job, summary, start, end, distance)
        task += count


@step
def segment_count(job: CpuJob) -> Value:
    return job.word("along.segments")


@step
def repeats(job: CpuJob) -> Value:
    return constant(job.spec.repeats, BOOL)


@step
def split_task(job: CpuJob, task: Value) -> tuple[Value, Value]:
    """A task's row and segment. Tasks follow the memory, except that the repeats of a segment come together."""
    if not job.spec.repeats:
        return job.divide(task, "along.segments")
    neighbours = f"work.row{job.layout.row_rank - 1}"
    rest, position = job.divide(task, neighbours)
    outer, segment = job.divide(rest, "along.segments")
    return outer * job.word(neighbours) + position, segment


@step
def copy_output(job: CpuJob, row: Values, start: Value, end: Value, distance: Value) -> None:
    if job.out is not None and job.spec.repeats:
        source, stride = (
            job.address(job.out, row, job.column(start)),
            job.word(f"{job.out.name}.row{job.layout.row_rank - 1}"),
        )
        machine.copy(source + distance * stride, source, (end - start) * job.out.itemsize)
