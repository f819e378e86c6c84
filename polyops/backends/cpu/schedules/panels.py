"""Cuts work into panels, for operands whose neighbours in memory belong to different rows.

A panel is a range of columns of some neighbouring rows. `transposing` copies it to scratch memory with each row
side by side, and runs the `along` kernel there. That is the kernel of contiguous input, so the bits are the same.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

from polyops.backends.cpu.sizes import LINE_BYTES, PANEL_BYTES, SCRATCH_BYTES, TILE_BYTES, block_for
from polyops.backends.work import Walk, Work
from polyops.shapes import Shape, ceil_div

WORDS_START = SCRATCH_BYTES - PANEL_BYTES  # the inner kernel's words, and before them its own scratch memory
_WORDS_BYTES = 1 << 15  # a dozen operands of 64 dimensions take a fifth of this
_LONGEST_RUN = 1024  # bytes of an operand that are read in one go, where the cache has room
WIDTH = 16  # columns transposed at once, and so the fewest that a row may have


class Move(NamedTuple):
    """How one operand is transposed."""

    itemsize: int
    written: bool
    dimension: int  # along which it lies side by side: the last row dimension is -1, and the one before -2
    block: int  # how many rows are transposed at once


@dataclass(frozen=True)
class PanelSpec:
    """All that a `transposing` kernel is compiled for. It is the same for every formula."""

    moves: tuple[Move, ...]
    row_rank: int
    words: tuple[str, ...]


class Panels(NamedTuple):
    """A pass's words are the inner kernel's address, its shared scratch address or 0, `fixed`, and its words."""

    spec: PanelSpec
    fixed: bytes


def own_dimension(work: Work, walk: Walk) -> int | None:
    """The row dimension along which an operand lies side by side, if its columns do not. Counted from the end."""
    if len(work.columns) > 1 or walk.columns[0] in (0, walk.itemsize):
        return None
    return next((d for d in range(-len(work.rows), 0) if walk.rows[d] == walk.itemsize and work.rows[d] > 1), None)


def with_own_dimensions_last(work: Work) -> Work:
    owned = {own_dimension(work, walk) for walk in work.elements}
    return work.with_rows_sorted(lambda dimension: dimension - len(work.rows) in owned)


def moved(work: Work) -> dict[Walk, int]:
    """The operands that panels transpose, each with its own dimension."""
    return {walk: d for walk in work.elements if (d := own_dimension(work, walk)) in (-1, -2) and d}


def _odd_lines(size: int) -> int:
    """Rows this far apart fall in different sets of the cache."""
    return (ceil_div(size, LINE_BYTES) | 1) * LINE_BYTES


@dataclass(frozen=True)
class Cut:
    """One way to cut work into panels."""

    work: Work
    segment: int  # columns in a panel. The last takes in the remainder
    counts: Shape  # of panels along each of the last two row dimensions, which they share evenly

    @property
    def rows(self) -> Shape:
        return (1, *self.work.rows) if len(self.work.rows) == 1 else self.work.rows

    @property
    def segments(self) -> int:
        return max(self.work.length // self.segment, 1)

    @property
    def count(self) -> int:
        return math.prod((*self.rows[:-2], *self.counts, self.segments))

    def fewest_rows(self, dimension: int) -> int:
        return self.rows[dimension] // self.counts[dimension]

    def strides(self, walk: Walk) -> Shape:
        """In scratch memory: from an operand to the next, and along the last two row dimensions."""
        row = _odd_lines((self.work.length - (self.segments - 1) * self.segment) * walk.itemsize)
        sheet = _odd_lines(row * ceil_div(self.rows[-1], self.counts[-1]))
        return sheet * ceil_div(self.rows[-2], self.counts[-2]), sheet, row

    @property
    def size(self) -> int:
        return sum(self.strides(walk)[0] for walk in moved(self.work))

    @property
    def fits(self) -> bool:
        return self.size <= PANEL_BYTES - _WORDS_BYTES

    def runs(self) -> list[tuple[int, int]]:
        """The bytes of each operand that lie side by side in a panel, and along which dimension."""
        return [(self.fewest_rows(d) * walk.itemsize, d) for walk, d in moved(self.work).items()]

    @property
    def wastes_lines(self) -> bool:
        return any(run < LINE_BYTES // 2 and self.counts[d] > 1 for run, d in self.runs())

    def inner_work(self) -> Work:
        """The work as the inner kernel sees it."""

        def in_scratch(walk: Walk) -> Walk:
            rows = ((0,) * len(self.rows) + self.strides(walk)[1:])[-len(walk.rows) :]
            return replace(walk, rows=rows, columns=(walk.itemsize,))

        return replace(self.work, walks=tuple(in_scratch(w) if w in moved(self.work) else w for w in self.work.walks))

    def panels(self, writes: bool, inner_fixed: bytes) -> Panels:
        work, area, moves = self.work, WORDS_START + _WORDS_BYTES, list[Move]()
        words = {"inner_words": len(work.arguments) + len(inner_fixed) // 8, "length": work.length}
        words |= {"segment": self.segment, "segments": self.segments}
        counts = (*self.rows[:-2], *self.counts)
        for d in range(-len(self.rows), 0):
            words |= {f"rows{d}": self.rows[d], f"counts{d}": counts[d]}
        for walk, dimension in moved(work).items():
            size, sheet, row = self.strides(walk)
            own = {"word": list(work.arguments).index(str(walk.base)), "area": area, "column": walk.columns[0]}
            own |= {"kept-2": sheet, "kept-1": row} | {f"row{d}": (0, *walk.rows)[d] for d in range(-len(self.rows), 0)}
            area += size
            if writes or not walk.written:
                words |= {f"{len(moves)}.{name}": value for name, value in own.items()}
                block = block_for(walk.itemsize, self.fewest_rows(dimension))
                moves.append(Move(walk.itemsize, walk.written, dimension, block))
        spec = PanelSpec(tuple(moves), len(self.rows), ("kernel", "shared_scratch", *words))
        return Panels(spec, struct.pack(f"{len(words)}q", *words.values()))


def cut(work: Work, segment: int, threads: int) -> Cut:
    """Long runs suit the memory, and small panels suit the cache and the threads. The result may not fit."""
    found = Cut(work, segment, (1, 1))
    owned = set(moved(work).values())
    found = replace(found, counts=tuple(1 if d in owned else found.rows[d] for d in (-2, -1)))
    while True:
        run, dimension = max(found.runs())
        too_large = run > _LONGEST_RUN or (found.size > TILE_BYTES and 2 * run > _LONGEST_RUN) or not found.fits
        too_few = found.count < 2 * threads - 1 and run >= 2 * LINE_BYTES
        if not (too_large or too_few) or found.fewest_rows(dimension) < 4:
            return found
        found = replace(found, counts=tuple(found.counts[d] << (d == dimension) for d in (-2, -1)))
