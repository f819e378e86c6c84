"""A row with the maximum of each of its chunks, which lets a sweep skip those that hold nothing high enough."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polyops.codegen.emitter import Row
from polyops.codegen.selection.formula import SHORTEST_CHUNK_BITS
from polyops.codegen.selection.peers import Peers
from polyops.codegen.selection.ranking import Rank, key_dtype, key_of
from polyops.codegen.selection.team import Table, Team, int32
from polyops.codegen.simd import Value, constant, maximum, minimum, tree_reduce, when, where
from polyops.codegen.simd.control import Variable, for_range
from polyops.core.dtypes import INT32, INT64

_PIECE = 1 << SHORTEST_CHUNK_BITS  # the columns that a sweep gives to a warp at once


class Share(NamedTuple):
    """A team's part in one stage of a row."""

    workspace: Value  # the row's
    tallies: Value  # how many it holds
    number: Value
    teams: Value


class RankedRow:
    def __init__(self, team: Team, row: Row, share: Share | None) -> None:
        """Without a share, the team has the row to itself and keeps its maxima."""
        self.team, self.row, self.length = team, row, team.length
        self.scope, self.formula, dtype = team.emitter.scope(row), team.formula, key_dtype(team.formula.dtype)
        self.maxima = team.workspace(dtype, share.workspace) if share else team.table("maxima", dtype, team.most_chunks)
        workspace, tally_count, number, teams = share or (constant(0), int32(0), int32(0), int32(1))
        self.peers = Peers(team, number, teams, team.workspace(INT64, workspace + self.scope.maxima_bytes), tally_count)
        self.chunk_bits, self.chunk_count = self.scope.chunk_bits.astype(INT32), self.scope.chunk_count.astype(INT32)
        self.chunk_columns = minimum(int32(1) << self.chunk_bits, self.length)
        self._warp, self._place_in_warp = team.thread // team.warp_threads, team.thread % team.warp_threads
        self._warp_columns = team.warp_threads * team.lanes

    @property
    def last(self) -> Rank:
        """The cut that keeps everything."""
        return Rank(key_of(constant(self.formula.lowest, self.formula.dtype)), self.length - 1)

    def find_maxima(self) -> None:
        """The first stage: it stores a key for each of this team's chunks."""
        team, formula, at_once = self.team, self.formula, self.team.loads_at_once
        first_chunk, stop_chunk = self.peers.share_of(self.chunk_count)
        if formula.shared_words:
            self.peers.clear_tallies()
        with for_range(first_chunk + self._warp * at_once, stop_chunk, team.warps * at_once) as first:
            chunks = [first + number for number in range(at_once)]
            largest = [Variable(constant(formula.lowest, formula.dtype, team.lanes)) for _ in chunks]
            with for_range(int32(0), self.chunk_columns, self._warp_columns) as offset:
                firsts = [(chunk << self.chunk_bits) + offset + self._place_in_warp * team.lanes for chunk in chunks]
                for own, vector in zip(largest, team.vectors(self.row, firsts), strict=True):
                    own.set(formula.larger(vector, own.value))
            keys = [team.over_warp(key_of(own.value.reduce(formula.larger)), maximum) for own in largest]
            for chunk, key in zip(chunks, keys, strict=True):
                with when((self._place_in_warp == 0) & (chunk < stop_chunk)):
                    self.maxima.store(chunk, key)

    def select(self) -> None:
        """The second stage."""
        with self.peers.selecting():
            self.formula.select(self)

    def best_in(self, chunk: Value) -> Rank:
        """No element of the chunk precedes this."""
        return Rank(self.maxima.load(chunk), chunk << self.chunk_bits)

    def over_chunks(
        self, key: Callable[[Value], Value], combine: Callable[[Value, Value], Value], start: Value
    ) -> Value:
        """`combine`, which is `maximum` or `minimum`, over `start` and each chunk's `key`."""
        team, found = self.team, Variable(start)
        with for_range(team.thread, self.chunk_count, team.threads * team.loads_at_once) as first:
            chunks = (minimum(first + n * team.threads, self.chunk_count - 1) for n in range(team.loads_at_once))
            found.set(tree_reduce(combine, [*map(key, chunks), found.value]))
        return team.over_team((found.value,), combine)[0]

    @cached_property
    def top(self) -> Value:
        """The highest key. Ask for it first outside any branch."""
        return self.over_chunks(self.maxima.load, maximum, self.last.key)

    def first_column(self) -> Value:
        """Where the element lies that ranks first."""
        none = int32(np.iinfo(INT32).max)
        self.peers.dismiss_helpers()

        def start_if_top(chunk: Value) -> Value:
            return where(self.maxima.load(chunk) == self.top, chunk << self.chunk_bits, none)

        found = Variable(none.spread(self.team.lanes))
        self.sweep(
            Rank(self.top, self.over_chunks(start_if_top, minimum, none)),
            lambda values, columns: found.set(minimum(where(key_of(values) == self.top, columns, none), found.value)),
        )
        return self.team.over_team((found.value.reduce(minimum),), minimum)[0]

    def _chunks_reaching(self, cut: Rank) -> tuple[Table, Value]:
        """A list of them, in any order, and its length."""
        team = self.team
        chunks, count = team.table("chunks", INT32, team.most_chunks), team.table("chunk_count", INT32, 1)
        start, stop = self.peers.share_of(self.chunk_count)
        with (
            team.clearing(count, 1),
            for_range(start + team.thread, stop, team.threads) as chunk,
            when(self.best_in(chunk).reaches(cut)),
        ):
            chunks.store(count.increment(int32(0)), chunk)
        return chunks, count.load(int32(0))

    def sweep(self, cut: Rank, visit: Callable[[Value, Value], None]) -> None:
        """Calls `visit` with the values and columns of vectors, which include every element that reaches the cut.

        Lanes past the row's end rank after all others. A team that has peers takes only its share.
        """
        team, (chunks, count) = self.team, self._chunks_reaching(cut)
        piece_bits = self.chunk_bits - SHORTEST_CHUNK_BITS
        pieces = count << piece_bits

        def start_of(piece: Value) -> Value:
            chunk = chunks.load(minimum(piece, pieces - 1) >> piece_bits)
            start = (chunk << self.chunk_bits) + (piece & ((int32(1) << piece_bits) - 1)) * _PIECE
            return where(piece < pieces, start + self._place_in_warp * team.lanes, self.length)

        def visit_all(firsts: list[Value]) -> None:
            for first, values in zip(firsts, team.vectors(self.row, firsts), strict=True):
                visit(values, team.columns(first))

        with for_range(self._warp, pieces, team.warps * team.loads_at_once) as piece:
            starts = [start_of(piece + number * team.warps) for number in range(team.loads_at_once)]
            if self._warp_columns == _PIECE:
                visit_all(starts)
            else:
                with for_range(int32(0), minimum(self.length, _PIECE), self._warp_columns) as offset:
                    visit_all([start + offset for start in starts])
