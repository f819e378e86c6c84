"""The two CUDA kernels. A team of threads, from one up to a cluster of blocks, works on each row.

A thread takes its share in chunks, and loads all the pieces of a chunk before it uses any.
"""

import operator
from collections.abc import Iterator
from typing import Any

from polyops.backends.cuda import combining, ptx
from polyops.backends.cuda.compiler import step
from polyops.backends.cuda.job import CudaJob, Piece
from polyops.backends.cuda.spec import WARP
from polyops.backends.job import State, add
from polyops.dtypes import BOOL
from polyops.formulas.base import Sums
from polyops.lanes import Value, Values, branch, constant, tree_reduce, where

Chunk = tuple[Values, ...]


def held(job: Any) -> None:
    """Each thread's share is one chunk, which stays in registers: the row is read once."""
    rows = enter(job)
    chunks = load_all(job, rows)
    summaries = summarise_all(job, rows, chunks)
    emit_all(job, summaries, chunks)


def streamed(job: Any) -> None:
    """Any number of chunks. Only the last can cross the end of the row."""
    (row,) = enter(job)
    first, last_complete, stop, stride = chunk_range(job, row)
    state = nothing(job)
    if reduces(job):
        column = first
        while column <= last_complete:
            state = absorb_complete(job, row, column, state)
            column += stride
        if column < stop:
            state = absorb_last(job, row, column, state)
    summary = summarise(job, row, state)
    if has_output(job):
        column = first
        while column <= last_complete:
            emit_complete(job, summary, column)
            column += stride
        if column < stop:
            emit_last(job, summary, column)


def _load(job: CudaJob, row: Values, first: Value, sure: int) -> Chunk:
    pieces = list(job.pieces(row, first, sure, "loads"))
    chunk = job.load_chunk(row, pieces)
    if not job.formula.wants_runs or not (job.spec.kernel == "held" or job.team.interleaved):
        return tuple(chunk)
    # Once for all passes, while the loads are under way.
    return tuple(Values(loaded, drawn=job.draw(row, piece)) for loaded, piece in zip(chunk, pieces, strict=True))


def _each_piece(
    job: CudaJob, row: Values, first: Value, chunk: Chunk, sure: int, use: str, compute: Any, skipped: Any
) -> Iterator[tuple[Piece, Any]]:
    """`compute(at, piece)` for each piece; or `skipped`, at no cost, for one past the formula's limit."""
    for piece, loaded in zip(job.pieces(row, first, sure, use), chunk, strict=True):

        def computed(piece: Piece = piece, loaded: Values = loaded) -> Any:
            return compute(job.seen(row, piece, loaded, use), piece)

        yield piece, computed() if piece.needed is None else branch(piece.needed, computed, lambda: skipped)


def _absorb(job: CudaJob, row: Values, first: Value, chunk: Chunk, sure: int, state: State | None) -> State:
    formula = job.formula
    peak, zeros = job.identity(job.row_lanes)

    def folded(value: Value, inside: Value | None, combine: Any, neutral: float) -> Value:
        """One piece's part in its rows' statistics."""
        if inside is not None and inside.lanes > 1:
            value, inside = where(inside, value, neutral), None
        value = value if job.layout.across else value.reduce(combine)
        return value if inside is None else where(inside, value, neutral)

    def key(at: Values, piece: Piece) -> Value:
        return folded(job.key(at), piece.inside, formula.higher, formula.lowest)

    def terms(at: Values, piece: Piece) -> Sums:
        return tuple(folded(term, piece.inside, operator.add, 0) for term in job.terms(at, peak))

    if formula.peaked:
        keys = [value for _, value in _each_piece(job, row, first, chunk, sure, "keys", key, peak)]
        peak = tree_reduce(formula.higher, keys if state is None else [*keys, state[0]])
    if not formula.sum_count:
        return peak, ()
    sums = tree_reduce(add, [value for _, value in _each_piece(job, row, first, chunk, sure, "terms", terms, zeros)])
    return peak, sums if state is None else add(job.rebased(row, state, peak), sums)


def _summarise(job: CudaJob, row: Values, state: State) -> Values:
    summary = job.summarise(row, combining.combine(job, row, state))
    job.write_results(summary, row.exists & job.is_leader)
    return summary


def _emit(job: CudaJob, summary: Values, first: Value, chunk: Chunk, sure: int) -> None:
    if job.out is None:
        return
    outputs = _each_piece(job, summary, first, chunk, sure, "output", lambda at, _: job.output(at), job.filler())
    for piece, bits in outputs:
        job.store_piece(summary, piece, bits)


@step
def enter(job: CudaJob) -> tuple[Values, ...]:
    combining.prepare(job)
    if job.spec.overlaps_launch:
        # This kernel may be started while the one before it ends; it touches no memory until that has.
        ptx.order("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    return tuple(job.open_turn(turn) for turn in range(job.team.turns))


@step
def load_all(job: CudaJob, rows: tuple[Values, ...]) -> tuple[Chunk, ...]:
    return tuple(_load(job, row, row.first, job.team.sure_pieces) for row in rows)


@step
def summarise_all(job: CudaJob, rows: tuple[Values, ...], chunks: tuple[Chunk, ...]) -> tuple[Values, ...]:
    states = [
        _absorb(job, row, row.first, chunk, job.team.sure_pieces, None) for row, chunk in zip(rows, chunks, strict=True)
    ]
    return tuple(_summarise(job, row, state) for row, state in zip(rows, states, strict=True))


@step
def emit_all(job: CudaJob, summaries: tuple[Values, ...], chunks: tuple[Chunk, ...]) -> None:
    for summary, chunk in zip(summaries, chunks, strict=True):
        _emit(job, summary, summary.first, chunk, job.team.sure_pieces)


@step
def chunk_range(job: CudaJob, row: Values) -> tuple[Value, Value, Value, Value]:
    """This thread's first chunk, the last column at which one is complete, where to stop, and the stride.

    Threads that pass values to each other all take the same turns.
    """
    distance, stop = constant(0) + job.piece_distance, where(row.exists, row.stop, -WARP * job.lanes)
    # Short of the last column: a pair's load takes in the value after it.
    in_warp = job.team.depth * job.piece_columns - job.level * job.run + (job.team.interleaved == 2)
    reach = (job.team.pieces - 1) * distance + in_warp
    return row.first, stop - reach, stop + job.level * job.run * bool(job.team.interleaved), job.team.pieces * distance


@step
def reduces(job: CudaJob) -> Value:
    return constant(job.formula.reduces, BOOL)


@step
def has_output(job: CudaJob) -> Value:
    return constant(job.out is not None, BOOL)


@step
def nothing(job: CudaJob) -> State:
    return job.identity(job.row_lanes)


@step
def absorb_complete(job: CudaJob, row: Values, first: Value, state: State) -> State:
    return _absorb(job, row, first, _load(job, row, first, job.team.pieces), job.team.pieces, state)


@step
def absorb_last(job: CudaJob, row: Values, first: Value, state: State) -> State:
    return _absorb(job, row, first, _load(job, row, first, 0), 0, state)


summarise = step(_summarise)


@step
def emit_complete(job: CudaJob, summary: Values, first: Value) -> None:
    if job.out is not None:
        _emit(job, summary, first, _load(job, summary, first, job.team.pieces), job.team.pieces)


@step
def emit_last(job: CudaJob, summary: Values, first: Value) -> None:
    if job.out is not None:
        _emit(job, summary, first, _load(job, summary, first, 0), 0)
