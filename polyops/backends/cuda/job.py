"""The job that CUDA steps are given: a thread's place in its team, and its share of a row."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite import ir

from polyops.backends.cuda import pairs, ptx
from polyops.backends.cuda.spec import DISGUISED_USES, WARP, CudaSpec
from polyops.backends.job import Job
from polyops.backends.spec import Access, Step
from polyops.dtypes import INT32, INT64, UINT32
from polyops.lanes import Ramp, Value, Values, branch, constant, minimum, tree_reduce, where
from polyops.lanes.target import builder


@dataclass(frozen=True)
class Piece:
    """One vector of a thread's chunk. A condition of None always holds."""

    column: Ramp
    inside: Value | None  # the row: for the whole vector, or lane by lane
    needed: Value | None  # it starts before the formula's limit


def both(first: Value | None, second: Value | None) -> Value | None:
    return first if second is None else second if first is None else first & second


class CudaJob(Job):
    """Its words are the kernel's one parameter. See `Team` for how threads are laid out."""

    target: ptx.CudaTarget

    def __init__(self, spec: CudaSpec, words: ir.Value) -> None:
        super().__init__(spec.layout)
        self.spec, self.team, self._parameter = spec, spec.team, words
        self.target = ptx.CudaTarget(spec.capability)
        self.piece_columns = 1 if self.layout.across else self.lanes
        self.run = self.team.interleaved or self.piece_columns

    def word_bits(self, position: int) -> Value:
        return Value(builder().extract_value(self._parameter, position), INT64)

    def fetch(self, bits: np.dtype, address: Value, lanes: int, live: Value | None) -> Value:
        return ptx.load(self.spec.load_hint if bits.itemsize * lanes == 16 else "global", bits, address, lanes, live)

    def put(self, address: Value, bits: Value, live: Value | None) -> None:
        ptx.store("global", address, bits, live)

    def setting(self, name: str) -> Value:
        return self.word(f"team.{name}").astype(UINT32)

    @cached_property
    def _thread(self) -> Value:
        return ptx.special("tid.x")

    @property
    def side(self) -> Value:
        """Which of the team's vectors of rows this thread works on."""
        return self._thread & (self.team.width - 1)

    @property
    def level(self) -> Value:
        """Its place among the threads of its warp that share those rows."""
        return (self._thread // self.team.width) & (self.team.depth - 1)

    @property
    def warp(self) -> Value:
        return self._thread // WARP if self.team.many_warps else constant(0, UINT32)

    @property
    def rank(self) -> Value:
        """Its block's place in the cluster."""
        return ptx.special("cluster_ctarank") if self.team.many_blocks else constant(0, UINT32)

    @property
    def is_leader(self) -> Value:
        return (self.level | self.warp | self.rank) == 0

    def open_turn(self, turn: int) -> Values:
        """The row of one of the team's turns. Past the last row there is a copy of it, which does not exist."""
        block = ptx.special("clusterid.x" if self.team.many_blocks else "ctaid.x").astype(INT64)
        number = (block * self.team.turns + turn) * ptx.special("ntid.y") + ptx.special("tid.y")
        exists, number = number < self.word("team.count"), minimum(number, self.word("team.count") - 1)
        if self.spec.kernel == "streamed":
            number = where(self.word("team.backwards") == 0, number, self.word("team.count") - 1 - number)
        rank = self.layout.row_rank
        if self.layout.across:
            vector, abreast = number * self.team.width + self.side, self.word("team.abreast")
            exists, vector = (
                exists & (vector < self.word("team.vectors")),
                minimum(vector, self.word("team.vectors") - 1),
            )
            outer, rows = vector // abreast if rank > 1 else constant(0), self.word(f"work.row{rank - 1}")
            first_row = (vector - outer * abreast) * self.lanes
            exists = exists & (first_row < rows)
            coordinates = [*self.coordinates(outer, "row", rank - 1), minimum(first_row, rows - self.lanes)]
        else:
            coordinates = self.coordinates(number, "row", rank)
        row = self.open_row(coordinates, exists=exists)
        if self.formula.may_idle:
            row["exists"] = exists & ~row.idle
        member = self.rank * self.setting("warps") + self.warp
        in_warp = self.level * self.run
        row["first"] = row.start + (member * (self.team.depth * self.piece_columns) + in_warp)
        return row

    @property
    def piece_distance(self) -> Value | int:
        """The columns that the whole team covers with one piece each."""
        in_warp = self.team.depth * self.piece_columns
        return (
            (self.setting("warps") * self.setting("blocks") * in_warp).view(INT32) if self.team.many_warps else in_warp
        )

    def disguised(self, value: Value, use: str) -> Value:
        """The same bits, in a form that the assembler cannot tell is the same.

        It would otherwise unpack a chunk once for all its uses, and spill what no longer fits in registers.
        """
        size = value.dtype.itemsize * value.lanes
        held = self.spec.kernel == "held" and use in DISGUISED_USES
        if not held or size < 4 or (value.dtype.itemsize >= 4 and value.dtype != INT32):
            return value
        return (value.view(UINT32) ^ self.setting(f"zero_for_{use}")).view(value.dtype)

    def pieces(self, row: Values, first: Value, sure: int, use: str) -> Iterator[Piece]:
        """The pieces of the chunk at `first`, of which the first `sure` are known to lie inside the row."""
        remaining, distance = self.disguised(Ramp(first).distance_to(row.stop), use), self.piece_distance
        for number in range(self.team.pieces):
            offset, slide = (number * distance, 0) if isinstance(distance, int) else (0, distance)
            column = Ramp(first, offset, self.piece_columns, self.run, self.run * self.team.depth, slide, number)
            checked = column if self.spec.ragged else column.lane(0)
            inside = None if number < sure else checked.offsets() < remaining - number * slide
            # Threads that pass values to each other must skip a piece together.
            start = replace(column, base=first - self.level * self.run) if self.team.interleaved else column
            yield Piece(column, inside, start.lane(0) < row.limit if "limit" in row else None)

    def _in_pairs(self, operand: Access, piece: Piece) -> bool:
        paired = self.team.interleaved == 2 == operand.itemsize
        return paired and operand.column_step is Step.UNIT and piece.inside is None

    def load_chunk(self, row: Values, pieces: list[Piece]) -> list[Values]:
        """Starts every load before it waits for any."""

        def start(operand: Access, piece: Piece) -> Any:
            if self._in_pairs(operand, piece):
                return pairs.start_load(self.address(operand, row, piece.column), self.lanes // 2, piece.needed)
            return self.read_bits(operand, row, piece.column, both(piece.inside, piece.needed))

        def finish(operand: Access, piece: Piece, loaded: Any) -> Value:
            in_pairs = self._in_pairs(operand, piece)
            return pairs.finish_load(self.address(operand, row, pieces[0].column), loaded) if in_pairs else loaded

        started = [[(operand, piece, start(operand, piece)) for operand in self.inputs] for piece in pieces]
        return [Values({load[0].name: finish(*load) for load in loads}) for loads in started]

    def store_piece(self, row: Values, piece: Piece, bits: Value) -> None:
        assert self.out is not None
        if self._in_pairs(self.out, piece):
            pairs.store(self.address(self.out, row, piece.column), bits, row.exists)
        else:
            self.write_bits(self.out, row, piece.column, bits, both(piece.inside, row.exists))

    def draw(self, row: Values, piece: Piece) -> Value:
        """The formula's `drawn` for a piece, as a bit for each lane."""

        def drawn(column: Ramp) -> Value:
            kept = self.formula.drawn(self.view(row, column, Values()))
            return where(kept, self.lane_bits(), 0).reduce(operator.or_)

        def shared() -> Value:
            """Each thread draws for consecutive columns of its warp's piece, and fetches the bits of its own."""
            column, run = piece.column, self.run
            bits = drawn(replace(column, base=column.base + self.level * (self.lanes - run), run=self.lanes))
            places = [(self.level + i * WARP) * run for i in range(self.lanes // run)]
            fetched = (ptx.from_thread(bits, at // self.lanes) >> (at & (self.lanes - 1)) for at in places)
            return tree_reduce(operator.or_, [(one & (1 << run) - 1) << i * run for i, one in enumerate(fetched)])

        compute = shared if self.team.interleaved else lambda: drawn(piece.column)
        return compute() if piece.needed is None else branch(piece.needed, compute, lambda: constant(0, UINT32))

    def lane_bits(self) -> Value:
        return constant([1 << lane for lane in range(self.lanes)], UINT32)

    def seen(self, row: Values, piece: Piece, loaded: Values, use: str) -> Values:
        """What the formula sees of a piece."""
        if use != "keys":  # the first use has nothing to be told apart from
            loaded = Values({name: self.disguised(bits, use) for name, bits in loaded.items()})
        at = self.view(row, piece.column, loaded)
        return Values(at, drawn=(loaded.drawn & self.lane_bits()) != 0) if "drawn" in loaded else at
