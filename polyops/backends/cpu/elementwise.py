"""Vectors along each row, for formulas that reduce nothing. A task is a row, or a segment of a long one."""

from typing import Any

from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.steps import finish, step
from polyops.backends.cpu.sweeps import blank, bounds, open_neighbour, place_of, unscaled, write_out
from polyops.lanes import Value


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    segments = segment_count(job)
    peak, sums = blank(job)
    task = first_task
    while task < last_task:
        index, segment = split_task(job, task)
        place, neighbours = place_of(job, index)
        count = min(neighbours, last_task - task) if segments == 1 else 1
        for i in range(count):
            summary = finish(job, open_neighbour(job, place, i), peak, sums)
            start, stop, end = bounds(job, summary, segment)
            write_out(job, summary, start, stop, end, unscaled(job, summary), scratch)
        task += count


@step
def segment_count(job: CpuJob) -> Value:
    return job.word("along.segments")


@step
def split_task(job: CpuJob, task: Value) -> tuple[Value, Value]:
    return task // job.word("along.segments"), task % job.word("along.segments")
