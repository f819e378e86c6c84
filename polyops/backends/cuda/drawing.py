"""Draws a chunk's dropout pattern, once for all passes and with few random bits wasted.

The generator gives eight consecutive positions at a time, from a multiple of eight: an octet. A thread's own
columns seldom are one. So the threads of a warp take the chunk's octets in turn, shift them to where the
row starts, and then fetch the bits of their own columns from each other.
"""

import operator

from polyops.backends.cuda import ptx
from polyops.backends.cuda.job import CudaJob
from polyops.dtypes import INT32, UINT32
from polyops.formulas import philox
from polyops.lanes import Ramp, Value, Values, branch, constant, minimum, tree_reduce, where
from polyops.shapes import ceil_div

_OCTET = philox.PER_BLOCK
_OCTETS_IN_WORD = 4


def is_shared(job: CudaJob) -> bool:
    """Elsewhere the formula draws for each vector as it needs to."""
    return job.has_runs and not job.layout.across and (job.formula.reduces or job.run < 4)


class _Chunk:
    """A warp's share of a row, as spans of consecutive columns: its pieces, or else an octet for each thread."""

    def __init__(self, job: CudaJob, row: Values, first: Value) -> None:
        self.job, self.row, self.depth = job, row, job.team.depth
        self.distance = job.piece_distance if job.team.is_spread else self.depth * _OCTET
        self.span_octets = self.depth * job.lanes // _OCTET if job.team.is_spread else self.depth
        start = first - job.level * job.run
        position = row["@position"] + start
        self.origin, self.shift = position & -_OCTET, position.astype(UINT32) & (_OCTET - 1)
        stop = minimum(row.stop, row.limit) if "limit" in row else row.stop
        self.wanted = Ramp(start).distance_to(stop + self.shift)

    def _from(self, level: Value, word: Value) -> Value:
        return ptx.from_thread(word, ptx.special("laneid") - self.job.level + (level & (self.depth - 1)))

    def _draw(self, span: Value, octet: Value | int, needed: Value | None = None) -> Value:
        """A bit for each position of an octet."""
        offset = span * self.distance + octet * _OCTET

        def drawn() -> Value:
            position = Ramp((self.origin + offset) & -_OCTET, 0, _OCTET)
            kept = self.job.formula.drawn(self.job.scope(self.row, position=position))
            return where(kept, constant([1 << bit for bit in range(_OCTET)], UINT32), 0).reduce(operator.or_)

        if needed is None and "limit" not in self.row and self.job.team.is_spread:
            return drawn()
        inside = offset.view(INT32) < self.wanted
        return branch(inside if needed is None else inside & needed, drawn, lambda: constant(0, UINT32))

    def octets(self) -> list[Value]:
        """For each round, the bits of the eight columns that are this thread's to draw."""
        level, each = self.job.level, self.span_octets
        rounds = ceil_div(self.job.team.pieces * self.job.lanes, _OCTET)
        in_round = self.depth // each
        spans = rounds * in_round
        # A shifted span ends in an octet of its own.
        ends = [
            self._draw(level + start, each, (self.shift != 0) & (level + start < spans))
            for start in range(0, spans, self.depth)
        ]
        octets = []
        for number in range(rounds):
            span, place = level // each + number * in_round, level & (each - 1)
            own = self._draw(span, place)
            end = self._from(span, ends[number * in_round // self.depth])
            following = where(place == each - 1, end, self._from(level + 1, own))
            octets.append(((own | following << _OCTET) >> self.shift) & 0xFF)
        return octets

    def own_bits(self, octets: list[Value]) -> Value:
        """From up to four rounds' octets, a bit for each of this thread's columns, in order."""
        run = self.job.run
        word = tree_reduce(operator.or_, [octet << _OCTET * number for number, octet in enumerate(octets)])
        if run == _OCTET:
            return word
        runs = []
        for bit in range(0, _OCTET, run):
            column = bit * self.depth + self.job.level * run
            fetched = self._from(column // _OCTET, word) >> (column & (_OCTET - 1))
            runs.append((fetched & 0x01010101 * ((1 << run) - 1)) << bit)
        return tree_reduce(operator.or_, runs)


def draw(job: CudaJob, row: Values, first: Value) -> list[Value]:
    """For each piece of the chunk at `first`, the formula's `drawn` as a bit for each lane."""
    chunk = _Chunk(job, row, first)
    octets = chunk.octets()
    words = [chunk.own_bits(octets[at : at + _OCTETS_IN_WORD]) for at in range(0, len(octets), _OCTETS_IN_WORD)]
    return [words[bit // 32] >> bit % 32 for bit in range(0, job.team.pieces * job.lanes, job.lanes)]
