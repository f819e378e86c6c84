"""The job that CUDA steps are given: a thread's place in its team, and its share of a row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir

from polyops.backends.cuda import pairs, ptx
from polyops.backends.cuda.spec import ACCESS_BYTES, DISGUISED_USES, WARP, CudaSpec
from polyops.backends.job import Job
from polyops.backends.spec import Access, Step
from polyops.dtypes import INT32, INT64, UINT32
from polyops.lanes import Ramp, Value, Values, constant, minimum, where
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
        self.spec, self.team, self.parameter = spec, spec.team, words
        self.target = ptx.CudaTarget(spec.capability)
        self.piece_columns = 1 if self.layout.across else self.lanes
        self.warp_columns = self.team.strands * self.team.depth * self.piece_columns  # in one piece
        self.run = self.team.interleaved or self.piece_columns

    def word_bits(self, position: int) -> Value:
        return Value(builder().extract_value(self.parameter, position), INT64)

    def fetch(self, bits: np.dtype, address: Value, lanes: int, live: Value | None) -> Value:
        # What is read once, whole cache lines at a time, need not displace anything.
        passes_by = (
            self.out is None and bits.itemsize * lanes == ACCESS_BYTES and self.team.depth * self.team.width >= 8
        )
        return ptx.load("global.L1::no_allocate" if passes_by else "global", bits, address, lanes, live)

    def put(self, address: Value, bits: Value, live: Value | None) -> None:
        ptx.store("global", address, bits, live)

    def setting(self, name: str) -> Value:
        return self.word(f"team.{name}").astype(UINT32)

    def divide(self, index: Value, word: str) -> tuple[Value, Value]:
        index = index.astype(self.index_dtype)
        quotient = ptx.multiply_high(index << 1, self.word(f"{word}.inverse")) >> self.word(f"{word}.shift")
        return quotient, index - quotient * self.word(word)

    def stepped(self, address: Value, count: Value | int, stride: Value | int) -> Value:
        is_constant = isinstance(count, int) and (count == 0 or isinstance(stride, int))
        if self.index_dtype == INT64 or is_constant:
            return super().stepped(address, count, stride)
        return ptx.add_product(address, *((constant(0) + factor).astype(INT32) for factor in (count, stride)))

    def address(self, operand: Access, row: Values, column: Ramp | None) -> Value:
        if operand.column_step is Step.REPEATED and column is not None:
            column = Ramp(self.divide(column.first, f"{operand.name}.repeats")[0])
        return super().address(operand, row, column)

    def gather(self, operand: Access, row: Values, column: Ramp | None, live: Value | None = None) -> Value:
        if operand.column_step is Step.REPEATED:
            assert column is not None
            return self._repeated(operand, row, column, live)
        is_run = operand.lane_step is Step.UNALIGNED and not self.team.interleaved and (live is None or live.lanes == 1)
        if is_run and operand.itemsize == 2 and self.lanes > 2:
            return pairs.load_run(self.address(operand, row, column), self.lanes // 2, live)
        return super().gather(operand, row, column, live)

    def _repeated(self, operand: Access, row: Values, column: Ramp, live: Value | None) -> Value:
        """A vector that meets at most two of the operand's values."""
        index, place = self.divide(column.first, f"{operand.name}.repeats")
        left, stride = self.word(f"{operand.name}.repeats") - place, self.word(f"{operand.name}.column0")
        takes_next = constant(range(self.lanes), UINT32) >= minimum(left, self.lanes).astype(UINT32)
        address = self.stepped(row["@" + operand.name], index, stride)
        needs_next = takes_next[self.lanes - 1] if live is None else (takes_next & live).any()
        own = self.fetch(operand.bits, address, 1, None if live is None else live[0])
        return where(takes_next, self.fetch(operand.bits, address + stride, 1, needs_next), own)

    # The thread's place

    @property
    def thread(self) -> Value:
        """Its number among the threads that its team has in this block."""
        return ptx.special("tid.x")

    @property
    def team_in_block(self) -> Value:
        return ptx.special("tid.y")

    @property
    def side(self) -> Value:
        """Which of the team's vectors of rows this thread works on."""
        return self.thread & (self.team.width - 1)

    @property
    def level(self) -> Value:
        """Its place among the threads of its warp that share those rows."""
        return (self.thread // self.team.width) & (self.team.depth - 1)

    @property
    def warp(self) -> Value:
        return self.thread // WARP if self.team.many_warps else constant(0, UINT32)

    @property
    def rank(self) -> Value:
        """Its block's place in the cluster."""
        return ptx.special("cluster_ctarank") if self.team.many_blocks else constant(0, UINT32)

    @property
    def is_leader(self) -> Value:
        return (self.level | self.warp | self.rank) == 0

    # Its rows

    def _coordinates(self, number: Value) -> tuple[list[Value], Value | None]:
        """Those of a team's row, and whether this thread has one."""
        leading: list[Value] = []
        last = self.layout.row_rank - 1
        if self.spec.crossed and last:
            number, *leading = self.divide(number, "work.row0")
        if not self.layout.across:
            return leading + self.coordinates(number, "row", last + 1, len(leading)), None
        vector, vectors = number * self.team.width + self.side, self.word("team.vectors")
        exists, vector = vector < vectors, minimum(vector, vectors - 1)
        outer, vector = self.divide(vector, "team.abreast") if last > len(leading) else (constant(0), vector)
        first_row, rows = vector * self.lanes, self.word(f"work.row{last}")
        others = self.coordinates(outer, "row", last, len(leading))
        return [*leading, *others, minimum(first_row, rows - self.lanes)], exists & (first_row < rows)

    def locate_turn(self, turn: int, blocks_on: Value | int = 0) -> Values:
        """The row of one of the team's turns. Past the last row there is a copy of it, which does not exist."""
        block = ptx.special("clusterid.x" if self.team.many_blocks else "ctaid.x").astype(self.index_dtype)
        block += blocks_on
        count = self.word("team.count")
        team_number = (block * self.team.turns + turn) * ptx.special("ntid.y") + self.team_in_block
        number = minimum(team_number, count - 1)
        if self.spec.kernel == "streamed":
            number = where(self.word("team.backwards") == 0, number, count - 1 - number)
        coordinates, has_row = self._coordinates(number)
        row = self.locate_row(coordinates, team_number=team_number)
        row["exists"] = both(team_number < count, has_row)
        member = self.rank * self.setting("warps") + self.warp
        row["first"] = row.start + (member * self.warp_columns + self.level * self.run)
        return row

    def open_turn(self, turn: int) -> Values:
        row = self.begin_row(self.locate_turn(turn))
        return Values(row, exists=row.exists & ~row.idle) if self.formula.may_idle else row

    # Its share of a row

    @property
    def piece_distance(self) -> Value | int:
        """The columns that the whole team covers with one piece each."""
        if not self.team.is_spread:
            return self.warp_columns
        return (self.setting("warps") * self.setting("blocks") * self.warp_columns).view(INT32)

    def disguised(self, value: Value, use: str) -> Value:
        """The same bits, in a form that the assembler cannot tell is the same.

        It would otherwise unpack a chunk once for all its uses, and spill what no longer fits in registers.
        """
        if self.spec.kernel != "held" or use not in DISGUISED_USES or value.dtype.itemsize * value.lanes < 4:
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
            has_one_limit = "limit" in row and row.limit.lanes == 1
            yield Piece(column, inside, start.lane(0) < row.limit if has_one_limit else None)

    def seen(self, row: Values, piece: Piece, loaded: Values, use: str) -> Values:
        """What the formula sees of a piece: its operands' bits decoded, and what earlier passes left."""
        bits = Values({operand.name: loaded[operand.name] for operand in self.inputs})
        if use != "keys" and not self.team.unpacks:  # the first use has nothing to be told apart from
            bits.update({o.name: self.disguised(bits[o.name], use) for o in self.inputs if o.itemsize < 4})
        at = self.view(row, piece.column, bits)
        if "drawn" in loaded:
            at["drawn"] = (loaded.drawn & constant([1 << lane for lane in range(self.lanes)], UINT32)) != 0
        if "weight" in loaded:
            at["weight"] = loaded.weight
        return at
