"""Vectors along each row.

A row is reduced in segments, which stay in the first-level cache between the pass for maxima and the pass for sums.
Segments depend on the row's length alone, so the bits are the same whether one thread takes a whole row
through all three stages, or the threads share a row's segments one stage at a time.
"""

from dataclasses import replace
from typing import Any

from polyops.backends.cpu import tuning
from polyops.backends.cpu.kernels.emitter import CpuEmitter, CpuRow, reload, spill
from polyops.backends.cpu.kernels.intrinsics import (
    finish,
    has_maxima,
    has_outputs,
    has_sums,
    intrinsic,
    keep,
    plus,
    recall,
    widened,
)
from polyops.backends.cpu.kernels.row_loops import add_up, bounds, find_maxima, row_identity, write_out
from polyops.backends.cpu.schedule.runs import COMBINE, EPILOGUE, PARTIAL
from polyops.codegen.emitter import Row, State
from polyops.codegen.formula import Vectors
from polyops.codegen.simd import Value, branch, constant, tree_reduce, where


def kernel(emitter: Any, first_task: int, last_task: int, scratch: int) -> None:
    stages, segments, record_bytes = settings(emitter)
    for task in range(first_task, last_task):
        row, first_segment, last_segment, row_record = open_task(emitter, task, scratch)
        records, exps = row_record + record_bytes, row_record + (segments + 1) * record_bytes
        maxima, sums = lowest, zeros = row_identity(emitter)

        if stages & PARTIAL:
            for segment in range(first_segment, last_segment):
                start, stop, _ = bounds(emitter, row, segment)
                if has_maxima(emitter):
                    maxima = find_maxima(emitter, row, start, stop)
                if has_sums(emitter):
                    sums = add_up(emitter, row, start, stop, maxima, exps)
                keep(emitter, records + segment * record_bytes, (maxima, sums))
        if stages == PARTIAL:
            continue

        totals = widen(emitter, sums)
        if stages == EPILOGUE:
            row, (maxima, totals) = recall_combined(emitter, row_record, row, (maxima, totals))
        elif segments > 1:
            maxima, totals = lowest, widen(emitter, zeros)
            for segment in range(segments):
                maxima = larger(emitter, recall(emitter, records + segment * record_bytes, maxima), maxima)
            for segment in range(segments):
                state = recall(emitter, records + segment * record_bytes, (maxima, sums))
                totals = plus(emitter, totals, rescaled(emitter, row, state, maxima))
        finished = finish(emitter, row, (maxima, totals), stages != EPILOGUE)

        if stages == COMBINE:
            keep_combined(emitter, row_record, row, (maxima, totals))
        elif has_outputs(emitter):
            for segment in range(first_segment, last_segment):
                start, stop, end = bounds(emitter, row, segment)
                own_maxima = recall(emitter, records + segment * record_bytes, maxima)
                write_out(emitter, finished, start, stop, end, scaling(emitter, finished, own_maxima), exps)


class InnerEmitter(CpuEmitter):
    def gathered(self, row: Row) -> Value:
        """Only the stage that combines reads it. Under `pack`, the others have no more than a segment in reach."""
        gathered, combines = super().gathered, (self.param("inner.stages") & COMBINE) != 0
        return branch(combines, lambda: gathered(row), lambda: constant(0, self.inputs[0].read_as))


EMITTER = InnerEmitter
larger, rescaled = intrinsic(CpuEmitter.larger), intrinsic(CpuEmitter.rescaled)


@intrinsic
def settings(emitter: CpuEmitter) -> Vectors:
    record_bytes = constant(tuning.record_bytes(emitter.layout.formula))
    return emitter.param("inner.stages"), emitter.param("inner.segments"), record_bytes


@intrinsic
def open_task(emitter: CpuEmitter, task: Value, scratch: Value) -> tuple[Row, Value, Value, Value]:
    """A task's row, its range of segments, and the row's memory."""
    segments = emitter.param("inner.segments")
    by_segment = (emitter.param("inner.stages") & COMBINE) == 0
    index = branch(~by_segment, lambda: task, lambda: task // segments)
    first = where(by_segment, task - index * segments, 0)
    coordinates = emitter.coordinates(index, "row", emitter.layout.row_rank)
    row = emitter.open_row(CpuRow, coordinates, carried=emitter.carried_at(scratch, 0))
    return row, first, where(by_segment, first + 1, segments), scratch + index * emitter.param("inner.row_bytes")


@intrinsic
def keep_combined(emitter: CpuEmitter, record: Value, row: Row, state: State) -> None:
    spill(record, (state, row.gathered))


@intrinsic
def recall_combined(emitter: CpuEmitter, record: Value, row: Row, like: State) -> tuple[Row, State]:
    state, gathered = reload(record, (like, row.gathered))
    return replace(row, gathered=gathered), state


@intrinsic
def widen(emitter: CpuEmitter, sums: Vectors) -> Vectors:
    return widened(sums)


@intrinsic
def scaling(emitter: CpuEmitter, finished: Row, own_maxima: Vectors) -> tuple[Vectors, ...]:
    """Exponentials are taken under their segment's maxima, kept or not, so that keeping them changes no bit."""
    formula = emitter.formula
    if not (formula.reuses_exps and own_maxima):
        return ()
    same = tree_reduce(Value.__and__, [own == row for own, row in zip(own_maxima, finished.maxima, strict=True)])
    ones = (constant(1, formula.dtype),) * formula.exp_count
    factors = branch(same, lambda: ones, lambda: formula.exps(emitter.scope(finished), own_maxima, finished.maxima))
    return own_maxima, factors
