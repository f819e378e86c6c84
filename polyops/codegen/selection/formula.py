"""The kind of formula that chooses among a row's elements, and the sizes that its kernels agree on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from polyops.codegen.formula import Formula, Scope
from polyops.codegen.simd import Value, maximum, where
from polyops.core.problem import Problem
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import larger

if TYPE_CHECKING:
    from polyops.codegen.selection.ranked_row import RankedRow

# A row is cut into chunks by its length alone. Seeded draws depend on these two.
SHORTEST_CHUNK_BITS = 7
CHUNK_COUNT_BITS = 11
MOST_CHUNKS = 1 << CHUNK_COUNT_BITS
LONGEST_ROW = 1 << 30  # columns are counted in an int32
SHORT_LIST, LONG_LIST = 512, 2560  # the room that a kernel may have for listed elements
SMALL_K = 256  # the short list serves up to this k. Seeded draws depend on it too
BIN_BITS = 9  # that one pass of a radix select settles
BIN_WORDS = 1 << BIN_BITS - 1  # its counts, as int64s that hold two each


def chunk_bits(length: int) -> int:
    """The base-2 logarithm of a chunk's columns."""
    return larger((length - 1).bit_length() - CHUNK_COUNT_BITS, SHORTEST_CHUNK_BITS)


def chunk_count(length: int) -> int:
    return ceil_div(length, 1 << chunk_bits(length))


@dataclass(frozen=True)
class Selection(Formula):
    """It has two stages. The first reads `x` once, for each chunk's maximum. Then one team runs `select` on a row.

    The maxima say which chunks can matter, so `select` seldom reads the others again. It needs its whole row.
    """

    masked: bool = False
    list_size: int = 0  # the most elements that `select` lists at once

    max_count = 1

    @property
    def shared_words(self) -> int:
        """The most int64 sums in one of the sweeps that teams may share. 0 if its sweeps are too short for that."""
        return 0

    def row_bytes(self, length: int, tallies: int = 0) -> int:
        """A row's workspace: its maxima, and then a tally for each shared sweep, with a count of teams and the sums."""
        return 8 * (ceil_div(chunk_count(length) * self.dtype.itemsize, 8) + tallies * (1 + self.shared_words))

    def constants(self, problem: Problem) -> dict[str, Any]:
        chunks = {"chunk_bits": chunk_bits(problem.length), "chunk_count": chunk_count(problem.length)}
        return {**chunks, "maxima_bytes": self.row_bytes(problem.length)}

    def element(self, at: Scope) -> Value:
        """What is ranked."""
        return where(at.where, at.x, self.lowest) if self.masked else at.x

    def larger(self, first: Value, second: Value) -> Value:
        return maximum(first, second, keep_nan=True)

    def select(self, row: "RankedRow") -> None:
        """Writes the row's results. Every thread of the team runs it."""
        raise NotImplementedError
