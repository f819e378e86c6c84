"""Vectors along rows of a few vectors each.

Each pass over such a row would wait for the one before. So a batch of rows goes through each pass together,
and the processor overlaps them.
"""

from typing import Any

from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.sizes import RECORD_BYTES
from polyops.backends.cpu.steps import finish, has_output, has_sums, is_peaked, keep, recall, size_of, step
from polyops.backends.cpu.sweeps import add_up, blank, bounds, find_peak, open_neighbour, place_of, unscaled, write_out
from polyops.lanes import Value


def kernel(job: Any, first_task: int, last_task: int, scratch: int) -> None:
    batch, row_bytes = settings(job)
    summaries = scratch + batch * row_bytes
    peak, sums = blank(job)
    first = first_task
    while first < last_task:
        place, neighbours = place_of(job, first)
        count = min(batch, neighbours, last_task - first)
        if is_peaked(job):
            for i in range(count):
                row = open_neighbour(job, place, i)
                start, stop, _ = bounds(job, row, 0)
                keep(job, scratch + i * row_bytes, find_peak(job, row, start, stop))

        if has_sums(job):
            for i in range(count):
                row, record = open_neighbour(job, place, i), scratch + i * row_bytes
                start, stop, _ = bounds(job, row, 0)
                peak = recall(job, record, peak) if is_peaked(job) else peak
                keep(job, record + 8, add_up(job, row, start, stop, peak, record + RECORD_BYTES))

        i = 0
        while True:
            peak = recall(job, scratch + i * row_bytes, peak) if is_peaked(job) else peak
            summary = finish(job, open_neighbour(job, place, i), peak, recall(job, scratch + i * row_bytes + 8, sums))
            if has_output(job):
                keep(job, summaries + i * size_of(job, summary), summary)
            i += 1
            if i == count:
                break

        if has_output(job):
            for i in range(count):
                summary = recall(job, summaries + i * size_of(job, summary), summary)
                start, stop, end = bounds(job, summary, 0)
                write_out(
                    job, summary, start, stop, end, unscaled(job, summary), scratch + i * row_bytes + RECORD_BYTES
                )
        first += count


@step
def settings(job: CpuJob) -> tuple[Value, Value]:
    return job.word("batched.rows"), job.word("batched.row_bytes")
