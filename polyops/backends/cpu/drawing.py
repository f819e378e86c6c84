"""Draws dropout's pattern along each short row, once for all passes.

The generator gives a block of consecutive positions at a time, of which a row per lane would use only one.
"""

from typing import Any

from polyops.backends.cpu import machine
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.steps import inlined, lanes, step
from polyops.dtypes import BOOL, INT64, UINT64
from polyops.lanes import Ramp, Value, Values, constant, minimum, where

_SPAN = 64  # positions drawn at once


@inlined
def draw(job: Any, rows: Any, length: int) -> None:
    """Leaves a word for each lane at `rows.patterns`, with a bit for each column."""
    known_span, bits = 1, 0  # no span starts there
    for lane in range(lanes(job) if draws(job) else 0):
        start = first_position(job, rows, lane)
        column, pattern = -(start % _SPAN), 0
        while column < length:
            if start + column != known_span:  # neighbouring rows mostly share one
                known_span = start + column
                bits = span_bits(job, rows, known_span)
            pattern |= moved_to(job, bits, column)
            column += _SPAN
        keep_pattern(job, rows, lane, pattern)


def drawn(job: CpuJob, rows: Values, column: Value) -> Value:
    return (machine.load(UINT64, rows.patterns, job.lanes) & (constant(1) << column).view(UINT64)) != 0


@step
def draws(job: CpuJob) -> Value:
    return constant(job.has_runs, BOOL)


@step
def first_position(job: CpuJob, rows: Values, lane: Value) -> Value:
    if not job.has_runs:  # a loop that never runs is still compiled
        return constant(0)
    return rows["@position"] + minimum(lane, rows.last_lane) * job.word(f"position.row{job.layout.row_rank - 1}")


@step
def span_bits(job: CpuJob, rows: Values, first: Value) -> Value:
    if not job.has_runs:
        return constant(0)
    return machine.as_bits(job.formula.drawn(job.scope(rows, position=Ramp(first & -_SPAN, 0, _SPAN)))).view(INT64)


@step
def moved_to(job: CpuJob, bits: Value, column: Value) -> Value:
    """A span's bits in the places of their columns. It may start before the row."""
    unsigned = bits.view(UINT64)
    return where(column < 0, unsigned >> (-column & 63), unsigned << (column & 63)).view(INT64)


@step
def keep_pattern(job: CpuJob, rows: Values, lane: Value, pattern: Value) -> None:
    machine.store(rows.patterns + lane * INT64.itemsize, pattern)
