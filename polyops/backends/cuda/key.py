"""What a CUDA kernel is compiled for."""

from dataclasses import dataclass
from typing import Literal

from polyops.codegen.formula import Formula
from polyops.codegen.layout import Layout

WARP = 32
BLOCK_THREADS = 256  # the usual size of a block
MAX_THREADS = 1024  # in a block
ACCESS_BYTES = 16  # the most that a thread moves in one instruction
SECTOR_BYTES = 32  # the least that memory moves
LINE_BYTES = 128
EXCHANGE_BYTES = 32  # that a thread passes to another at once, in a transpose
PASSES = ("keys", "terms", "outputs")  # over a tile, in each round

Kernel = Literal["resident", "looped", "banded", "chunk_maxima", "selection"]


def rounds_of(formula: Formula) -> tuple[Formula, ...]:
    return *formula.earlier_rounds, formula


def statistic_bytes(formula: Formula) -> int:
    """The size of one row's maxima and sums, in one round."""
    return formula.max_count * formula.dtype.itemsize + formula.sum_count * formula.sum_dtype.itemsize


@dataclass(frozen=True)
class RowGroup:
    """The threads that share a row: `width * threads_per_row` of them in each of one or more warps.

    They take the row's vectors in rotation. A thread loads `vectors` of them at once, which make a tile.
    """

    threads_per_row: int  # in one warp
    vectors: int
    full_vectors: int = 0  # a tile's first vectors, which lie inside the row for every thread and need no check
    width: int = 1  # in an outer reduction, the neighbouring threads that take different rows
    rows_per_group: int = 1  # more than one where a single row would keep too few loads in flight
    # If not 0, a vector is made of runs this long, each beside the next thread's, which suits any alignment.
    interleave: int = 0
    max_warps: int = 1  # in a block
    max_blocks: int = 1  # in a cluster
    keeps_decoded: bool = False  # between passes the registers keep decoded values and exps, and not the loaded bits
    occupancy: int = MAX_THREADS  # the threads in a multiprocessor, which sets the registers that each may use

    @property
    def is_multiwarp(self) -> bool:
        return self.max_warps > 1 or self.max_blocks > 1


@dataclass(frozen=True)
class KernelKey:
    kernel: Kernel
    layout: Layout
    group: RowGroup
    capability: tuple[int, int]
    ragged: bool  # the row may end inside a vector
    block_groups: int  # the groups that must share a block, to share its cache lines or a transpose
    transposed: tuple[str, ...]  # the operands that go through `smem_transpose`, along the first row dimension
    coalesced_rows: int  # if not 0, a block has this many rows, and writes them with `coalesced_store`
    prefetches: bool
    cached: tuple[str, ...]  # the inputs that all rows share, which each pass loads from the cache as it needs them

    @property
    def max_threads(self) -> int:
        """In a block."""
        group = self.group
        return max(group.width * group.threads_per_row * group.max_warps * self.block_groups, BLOCK_THREADS)

    @property
    def overlaps_launch(self) -> bool:
        return self.capability >= (9, 0)
