"""The CUDA kernels in which a team of threads, from one up to a cluster of blocks, works on each row.

A thread takes its share in chunks, and loads all the pieces of a chunk before it uses any.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from polyops.backends.cuda import cluster, combining, crossing, joining, moving, prefetching, ptx
from polyops.backends.cuda.compiler import step
from polyops.backends.cuda.job import CudaJob, Piece
from polyops.backends.cuda.moving import Chunk
from polyops.backends.cuda.spec import WARP
from polyops.backends.job import State, add
from polyops.dtypes import BOOL, INT64
from polyops.formulas.base import Sums
from polyops.lanes import Value, Values, branch, constant, tree_reduce, where

T = TypeVar("T")


def held(job: Any) -> None:
    """Each thread's share is one chunk, which stays in registers: the row is read once."""
    rows = enter(job)
    work_on(job, rows, load_all(job, rows))


def streamed(job: Any) -> None:
    """Any number of chunks. Only the last can cross the end of the row."""
    (row,) = enter(job)
    first, last_complete, stop, stride = chunk_range(job, row)
    state = nothing(job)
    if reduces(job):
        column = first
        while for_all(job, column <= last_complete):
            state = absorb_complete(job, row, column, state)
            column += stride
        while for_any(job, column < stop):
            state = absorb_last(job, row, column, state)
            column += stride
    summary = summarise(job, row, state)
    if has_output(job):
        column = first
        while for_all(job, column <= last_complete):
            emit_complete(job, summary, column)
            column += stride
        while for_any(job, column < stop):
            emit_last(job, summary, column)
            column += stride


@dataclass(frozen=True)
class Passes:
    """The formula's passes over a loaded chunk, whose first `sure` pieces lie inside the row."""

    job: CudaJob
    row: Values
    first: Value
    sure: int
    chunk: Chunk

    @classmethod
    def loading(cls, job: CudaJob, row: Values, first: Value, sure: int) -> "Passes":
        first = first.astype(job.index_dtype)  # a kernel's loops count in int64
        return cls(job, row, first, sure, moving.load(job, row, first, sure))

    def _each_piece(self, use: str, compute: Callable[[Values, Piece], T], skipped: T) -> Iterator[T]:
        """`compute(at, piece)` for each piece; or `skipped`, at no cost, for one past the formula's limit."""
        for piece, loaded in zip(self.job.pieces(self.row, self.first, self.sure, use), self.chunk, strict=True):

            def computed(piece: Piece = piece, loaded: Values = loaded) -> T:
                return compute(self.job.seen(self.row, piece, loaded, use), piece)

            yield computed() if piece.needed is None else branch(piece.needed, computed, lambda: skipped)

    def _folded(self, value: Value, inside: Value | None, combine: combining.Combine, neutral: float) -> Value:
        """One piece's part in its rows' statistics."""
        if inside is not None and inside.lanes > 1:
            value, inside = where(inside, value, neutral), None
        value = value if self.job.layout.across else value.reduce(combine)
        return value if inside is None else where(inside, value, neutral)

    def peak(self) -> Value:
        job, formula = self.job, self.job.formula
        lowest, _ = job.identity(job.row_lanes)
        if not formula.peaked:
            return lowest

        def key(at: Values, piece: Piece) -> Value:
            return self._folded(job.key(at), piece.inside, formula.higher, formula.lowest)

        return tree_reduce(formula.higher, list(self._each_piece("keys", key, lowest)))

    def sums(self, peak: Value) -> tuple[Sums, list[Value]]:
        """The sums under a peak, and each piece's weight."""
        job, no_weight = self.job, constant(0, self.job.formula.dtype, self.job.lanes)
        if not job.formula.sum_count:
            return (), []

        def terms(at: Values, piece: Piece) -> Sums:
            folded = [self._folded(term, piece.inside, operator.add, 0) for term in job.terms(at, peak)]
            return *folded, at.get("weight", no_weight)

        found = list(self._each_piece("terms", terms, (*job.identity(job.row_lanes)[1], no_weight)))
        return tree_reduce(add, [one[:-1] for one in found]), [one[-1] for one in found]

    def outputs(self) -> Iterator[Value]:
        return self._each_piece("output", lambda at, _: self.job.output(at), self.job.filler())

    def store(self) -> None:
        moving.store(self.job, self.row, self.first, self.sure, self.outputs())


def finished(job: CudaJob, row: Values, state: State) -> Values:
    summary = job.summarise(row, state)
    job.write_results(summary, row.exists & job.is_leader)
    return summary


def _summarised(job: CudaJob, passes: Passes) -> Passes:
    """A held chunk made ready for its output."""
    formula, chunk = job.formula, passes.chunk
    peak = combining.highest(job, passes.peak())
    sums, weights = passes.sums(peak)
    summary = finished(job, passes.row, cluster.merged(job, passes.row, (peak, combining.total(job, sums))))
    if job.team.unpacks and formula.reuses_weight and weights:
        if job.team.many_blocks and formula.peaked:  # they were taken under this block's peak
            factor = formula.weight(job.scope(summary), peak, summary.peak)
            weights = [weight * factor for weight in weights]
        chunk = tuple(Values(loaded, weight=weight) for loaded, weight in zip(chunk, weights, strict=True))
    return replace(passes, row=summary, chunk=chunk)


def wait_for_earlier_kernel(job: CudaJob) -> None:
    """This kernel may be started while the one before it ends; it touches no memory until that has."""
    if job.spec.overlaps_launch:
        ptx.order("griddepcontrol.wait; griddepcontrol.launch_dependents;")


@step
def enter(job: CudaJob) -> tuple[Values, ...]:
    cluster.prepare(job)
    wait_for_earlier_kernel(job)
    return tuple(moving.open_turn(job, turn) for turn in range(job.team.turns))


# Steps of the held kernel


@step
def load_all(job: CudaJob, rows: tuple[Values, ...]) -> tuple[Chunk, ...]:
    chunks = tuple(moving.load(job, row, row.first, job.team.sure_pieces) for row in rows)
    if job.spec.prefetches and "limit" not in rows[0]:  # what lies past a limit is never read
        prefetching.ask_for_later_rows(job)
    return chunks


@step
def work_on(job: CudaJob, rows: tuple[Values, ...], chunks: tuple[Chunk, ...]) -> None:
    stretch = joining.Stretch(job, rows[0]) if job.spec.stretch_bytes else None
    for row, chunk in zip(rows, chunks, strict=True):
        passes = _summarised(job, Passes(job, row, row.first, job.team.sure_pieces, chunk))
        if stretch:
            stretch.put(row, passes.outputs())
        elif job.out is not None:
            passes.store()
    if stretch:
        stretch.store()


# Steps of the streamed kernel


@step
def chunk_range(job: CudaJob, row: Values) -> tuple[Value, Value, Value, Value]:
    """This thread's first chunk, the last column at which one is complete, where to stop, and the stride.

    The threads of a warp all take the same turns, since they may pass values to each other.
    """
    job, row = crossing.reducer(job, row)
    distance, stop = constant(0) + job.piece_distance, where(row.exists, row.stop, -WARP * job.lanes).astype(INT64)
    reach = (job.team.pieces - 1) * distance + (job.warp_columns - job.level * job.run)
    return row.first.astype(INT64), stop - reach, stop + job.level * job.run, job.team.pieces * distance


def _in_step(job: CudaJob, vote: str, condition: Value) -> Value:
    """Where values change hands, the whole block takes the same turns."""
    return ptx.block_vote(vote, condition) if job.spec.crossed and not job.team.keeps_loads else condition


@step
def for_all(job: CudaJob, condition: Value) -> Value:
    return _in_step(job, "and", condition)


@step
def for_any(job: CudaJob, condition: Value) -> Value:
    return _in_step(job, "or", condition)


@step
def reduces(job: CudaJob) -> Value:
    return constant(job.formula.reduces, BOOL)


@step
def has_output(job: CudaJob) -> Value:
    return constant(job.out is not None, BOOL)


@step
def nothing(job: CudaJob) -> State:
    return job.identity(job.row_lanes)


def _absorbed(job: CudaJob, row: Values, first: Value, sure: int, state: State) -> State:
    if not job.formula.reduces:
        return state
    job, row = crossing.reducer(job, row)
    passes = Passes.loading(job, row, first, sure)
    peak = job.formula.higher(passes.peak(), state[0]) if job.formula.peaked else state[0]
    return peak, add(job.rebased(row, state, peak), passes.sums(peak)[0])


@step
def absorb_complete(job: CudaJob, row: Values, first: Value, state: State) -> State:
    return _absorbed(job, row, first, job.team.pieces, state)


@step
def absorb_last(job: CudaJob, row: Values, first: Value, state: State) -> State:
    return _absorbed(job, row, first, 0, state)


@step
def summarise(job: CudaJob, row: Values, state: State) -> Values:
    (state,) = crossing.own_states(job, [state])
    return finished(job, row, cluster.merged(job, row, combining.merged_by_warp(job, row, state)))


@step
def emit_complete(job: CudaJob, summary: Values, first: Value) -> None:
    if job.out is not None:
        Passes.loading(job, summary, first, job.team.pieces).store()


@step
def emit_last(job: CudaJob, summary: Values, first: Value) -> None:
    if job.out is not None:
        Passes.loading(job, summary, first, 0).store()
