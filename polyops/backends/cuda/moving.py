"""Loads and stores a thread's chunk, each operand in the way that suits how it lies in memory."""

from collections.abc import Iterable
from typing import Any

from polyops.backends.cuda import crossing, drawing, pairs
from polyops.backends.cuda.job import CudaJob, Piece, both
from polyops.backends.spec import Access, Step
from polyops.lanes import Value, Values

Chunk = tuple[Values, ...]  # for each piece, its operands' bits


def open_turn(job: CudaJob, turn: int) -> Values:
    row = job.open_turn(turn)
    return Values(row, partner=crossing.Partner(job).open_turn(turn)) if job.spec.crossed else row


def _mover(job: CudaJob, operand: Access, row: Values, first: Value) -> tuple[CudaJob, Values, Value]:
    """Whose chunk of an operand this thread moves: the job, the row and the first column."""
    if operand.name not in job.spec.crossed:
        return job, row, first
    return crossing.Partner(job), row.partner, row.partner.first + (first - row.first)


def _in_pairs(job: CudaJob, operand: Access, piece: Piece) -> bool:
    paired = job.team.interleaved == 2 == operand.itemsize
    return paired and operand.column_step is Step.UNIT and piece.inside is None


class _Load:
    """An operand's share of a chunk, on its way."""

    def __init__(self, job: CudaJob, operand: Access, row: Values, first: Value, sure: int) -> None:
        self.job, self.operand = job, operand
        self.mover, self.row, first = _mover(job, operand, row, first)
        self.pieces = list(self.mover.pieces(self.row, first, sure, "loads"))
        self.started: list[Any] = []

    def start(self, number: int) -> None:
        job, operand, piece = self.mover, self.operand, self.pieces[number]
        self.started.append(
            pairs.start_load(job.address(operand, self.row, piece.column), job.lanes // 2, piece.needed)
            if _in_pairs(job, operand, piece)
            else job.read_bits(operand, self.row, piece.column, both(piece.inside, piece.needed))
        )

    def finish(self) -> list[Value]:
        if self.mover is not self.job:
            return crossing.handed(self.started, self.mover, self.job)
        address = self.job.address(self.operand, self.row, self.pieces[0].column)
        return [
            pairs.finish_load(address, loaded) if _in_pairs(self.job, self.operand, piece) else loaded
            for piece, loaded in zip(self.pieces, self.started, strict=True)
        ]


def load(job: CudaJob, row: Values, first: Value, sure: int) -> Chunk:
    """Starts every load before it waits for any, and draws random bits meanwhile."""
    loads, numbers = [_Load(job, operand, row, first, sure) for operand in job.inputs], range(job.team.pieces)
    for number in numbers:
        for one in loads:
            one.start(number)
    found = {"drawn": drawing.draw(job, row, first)} if drawing.is_shared(job) else {}
    found |= {one.operand.name: one.finish() for one in loads}
    return tuple(Values({name: values[number] for name, values in found.items()}) for number in numbers)


def store(job: CudaJob, row: Values, first: Value, sure: int, outputs: Iterable[Value]) -> None:
    assert job.out is not None
    mover, row, first = _mover(job, job.out, row, first)
    if mover is not job:
        outputs = crossing.handed(list(outputs), job, mover)
    for piece, bits in zip(mover.pieces(row, first, sure, "output"), outputs, strict=True):
        if _in_pairs(job, job.out, piece):
            pairs.store(job.address(job.out, row, piece.column), bits, row.exists)
        else:
            mover.write_bits(job.out, row, piece.column, bits, both(piece.inside, row.exists))
