"""Stores a block's short rows as the one stretch of memory that they make.

On their own they would be written a few bytes at a time, and the cache takes as long over those as over 32.
"""

from collections.abc import Iterable

from polyops.backends.cuda import ptx
from polyops.backends.cuda.job import CudaJob
from polyops.backends.cuda.spec import ACCESS_BYTES
from polyops.dtypes import UINT32
from polyops.lanes import Value, Values, minimum, when
from polyops.shapes import ceil_div


class Stretch:
    """A copy in shared memory of the output of the rows from the block's first on."""

    def __init__(self, job: CudaJob, first_row: Values) -> None:
        assert job.out is not None
        self.job, self.out = job, job.out
        self.thread_bytes = job.team.turns * job.team.pieces * job.lanes * self.out.itemsize
        self.memory = ptx.shared_memory("stretch", job.spec.stretch_bytes)
        self.row_bytes = job.word("work.length").astype(UINT32) * self.out.itemsize
        self.first_number = first_row.team_number - job.team_in_block

    def put(self, row: Values, outputs: Iterable[Value]) -> None:
        start = self.memory + (row.team_number - self.first_number).astype(UINT32) * self.row_bytes
        pieces = self.job.pieces(row, row.first, self.job.team.sure_pieces, "output")
        for piece, bits in zip(pieces, outputs, strict=True):
            ptx.store("shared", start + piece.column.first.astype(UINT32) * self.out.itemsize, bits, piece.inside)

    def store(self) -> None:
        job, (across, down) = self.job, (ptx.special("ntid.x"), ptx.special("ntid.y"))
        rows = minimum(job.word("team.count") - self.first_number, down * job.team.turns)
        size, thread = rows.astype(UINT32) * self.row_bytes, job.team_in_block * across + job.thread
        start = job.stepped(job.word("@" + self.out.name), self.first_number, self.row_bytes)
        whole = size & -ACCESS_BYTES

        def copy(offset: Value, lanes: int, live: Value) -> None:
            with when(live):
                job.put(start + offset, ptx.load("shared", self.out.bits, self.memory + offset, lanes), None)

        ptx.wait_for_block()
        for turn in range(ceil_div(self.thread_bytes, ACCESS_BYTES)):
            offset = (thread + turn * across * down) * ACCESS_BYTES
            copy(offset, ACCESS_BYTES // self.out.itemsize, offset < whole)
        offset = whole + thread * self.out.itemsize
        copy(offset, 1, offset < size)
