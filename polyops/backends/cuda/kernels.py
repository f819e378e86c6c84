"""The two CUDA kernels. A team of threads, from one up to a cluster of blocks, works on each row.

A thread takes its share in chunks, and loads all the pieces of a chunk before it uses any.
"""

from typing import Any

from polyops.backends.cuda import combining, ptx
from polyops.backends.cuda.compiler import step
from polyops.backends.cuda.job import CudaJob
from polyops.backends.job import State, add
from polyops.dtypes import BOOL
from polyops.lanes import Value, Values, constant, tree_reduce, where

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


def _load(job: CudaJob, row: Values, first: Value, complete: bool) -> Chunk:
    pieces = []
    for column, live in job.pieces(row, first, complete, "loads"):
        if "limit" in row:
            needed = column.lane(0) < row.limit
            live = needed if live is None else live & needed
        pieces.append(job.load(row, column, live))
    return tuple(pieces)


def _absorb(
    job: CudaJob, row: Values, first: Value, chunk: Chunk, complete: bool, state: State | None
) -> State:
    formula = job.formula

    def folded(value: Value, live: Value | None, combine: Any, neutral: float) -> Value:
        """One piece's part in its rows' statistics."""
        if live is not None and live.lanes > 1:
            value, live = where(live, value, neutral), None
        value = value if job.layout.across else value.reduce(combine)
        return value if live is None else where(live, value, neutral)

    peak = job.identity(job.row_lanes)[0]
    if formula.peaked:
        views = job.views(row, first, chunk, complete, "keys")
        keys = [folded(job.key(at), live, formula.higher, formula.lowest) for _, at, live in views]
        peak = tree_reduce(formula.higher, keys)
        peak = peak if state is None else formula.higher(peak, state[0])
    if not formula.sum_count:
        return peak, ()
    views = job.views(row, first, chunk, complete, "terms")
    terms = [
        tuple(folded(term, live, Value.__add__, 0) for term in job.terms(at, peak)) for _, at, live in views
    ]
    sums = tree_reduce(add, terms)
    return peak, sums if state is None else add(job.rebased(row, state, peak), sums)


def _summarise(job: CudaJob, row: Values, state: State) -> Values:
    summary = job.summarise(row, combining.combine(job, row, state))
    job.write_results(summary, row.exists & job.is_leader)
    return summary


def _emit(job: CudaJob, summary: Values, first: Value, chunk: Chunk, complete: bool) -> None:
    if job.out is None:
        return
    for column, at, live in job.views(summary, first, chunk, complete, "output"):
        job.write_bits(job.out, summary, column, job.output(at), live)


@step
def enter(job: CudaJob) -> tuple[Values, ...]:
    if job.team.many_blocks and job.formula.reduces:
        ptx.order("barrier.cluster.arrive.relaxed;")
    if job.spec.overlaps_launch:
        # This kernel may be started while the one before it ends; it touches no memory until that has.
        ptx.order("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    return tuple(job.open_turn(turn) for turn in range(job.team.turns))


@step
def load_all(job: CudaJob, rows: tuple[Values, ...]) -> tuple[Chunk, ...]:
    return tuple(_load(job, row, row.first, False) for row in rows)


@step
def summarise_all(job: CudaJob, rows: tuple[Values, ...], chunks: tuple[Chunk, ...]) -> tuple[Values, ...]:
    states = [
        _absorb(job, row, row.first, chunk, False, None) for row, chunk in zip(rows, chunks, strict=True)
    ]
    return tuple(_summarise(job, row, state) for row, state in zip(rows, states, strict=True))


@step
def emit_all(job: CudaJob, summaries: tuple[Values, ...], chunks: tuple[Chunk, ...]) -> None:
    for summary, chunk in zip(summaries, chunks, strict=True):
        _emit(job, summary, summary.first, chunk, False)


@step
def chunk_range(job: CudaJob, row: Values) -> tuple[Value, Value, Value, Value]:
    """This thread's first chunk, the last column at which one is complete, the row's end, and the stride."""
    reach = (job.team.pieces - 1) * job.piece_distance + job.piece_columns
    stride = job.word("team.warps") * job.word("team.blocks") * (job.team.pieces * job.piece_distance)
    return row.first, row.stop - reach, row.stop, stride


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
    return _absorb(job, row, first, _load(job, row, first, True), True, state)


@step
def absorb_last(job: CudaJob, row: Values, first: Value, state: State) -> State:
    return _absorb(job, row, first, _load(job, row, first, False), False, state)


summarise = step(_summarise)


@step
def emit_complete(job: CudaJob, summary: Values, first: Value) -> None:
    if job.out is not None:
        _emit(job, summary, first, _load(job, summary, first, True), True)


@step
def emit_last(job: CudaJob, summary: Values, first: Value) -> None:
    if job.out is not None:
        _emit(job, summary, first, _load(job, summary, first, False), False)
