"""What the kernels share: how they start, and the formula's passes over a tile in a thread's registers."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from polyops.backends.cuda.device import cluster, load_store, ptx, smem_transpose
from polyops.backends.cuda.device.block_reduce import Operator
from polyops.backends.cuda.device.emitter import CudaEmitter, Span, ThreadRow
from polyops.backends.cuda.device.load_store import Loaded
from polyops.backends.cuda.runtime.compiler import intrinsic
from polyops.codegen.emitter import State, add
from polyops.codegen.formula import Named, Scope, Vectors
from polyops.codegen.simd import Value, branch, constant, tree_reduce, where
from polyops.core.dtypes import BFLOAT16, FLOAT16, UINT32

Compute = Callable[[Scope, Span, Loaded], Vectors]


def start_kernel(emitter: CudaEmitter) -> None:
    cluster.prepare(emitter)
    emitter.wait_for_earlier_kernels()


@intrinsic
def open_rows(emitter: CudaEmitter) -> tuple[ThreadRow, ...]:
    start_kernel(emitter)
    rows = (emitter.open_row(which) for which in range(emitter.group.rows_per_group))
    if not emitter.key.transposed:
        return tuple(rows)
    return tuple(replace(row, partner=smem_transpose.Partner(emitter).open_row(i)) for i, row in enumerate(rows))


def finish_row(emitter: CudaEmitter, row: ThreadRow, block_state: State) -> ThreadRow:
    row = emitter.finish(row, cluster.combined(emitter, row, block_state))
    emitter.write_row_results(row, row.exists & ((emitter.place_in_row | emitter.warp | emitter.block_rank) == 0))
    return row


@dataclass(frozen=True)
class Tile:
    """The vectors that a thread has loaded from column `first` on, of which the first `full` lie inside the row."""

    emitter: CudaEmitter
    row: ThreadRow
    first: Value
    full: int
    vectors: tuple[Loaded, ...]

    def _scope(self, span: Span, loaded: Loaded, cached: Named, pass_name: str) -> Scope:
        emitter, bits = self.emitter, dict(loaded.bits)
        # One pass can go undisguised. The keys' is seldom worth it, since it may decode nothing.
        if (pass_name != "terms" or emitter.round) and not emitter.group.keeps_decoded:
            bits |= {name: emitter.disguised(own, pass_name) for name, own in bits.items() if own.dtype.itemsize < 4}
        at = emitter.scope_at(self.row, span.column, {**bits, **cached})
        at.exps = loaded.exps
        if loaded.random_bits is not None and emitter.formula is emitter.layout.formula:
            mask = (loaded.random_bits & constant([1 << lane for lane in range(emitter.lanes)], UINT32)) != 0
            at.random_mask = lambda: mask
        return at

    def _map(self, pass_name: str, compute: Compute, skipped: Vectors) -> Iterator[Vectors]:
        """`compute` for each vector; or `skipped`, at no cost, for one past the formula's limit."""

        def computed(span: Span, loaded: Loaded, cached: Named) -> Vectors:
            return compute(self._scope(span, loaded, cached, pass_name), span, loaded)

        spans, for_loads = itertools.tee(self.emitter.spans(self.row, self.first, self.full, pass_name))
        shared = load_store.load_cached(self.emitter, self.row, for_loads)
        for span, loaded, cached in zip(spans, self.vectors, shared, strict=True):
            run = functools.partial(computed, span, loaded, cached)
            yield run() if span.needed is None else branch(span.needed, run, lambda: skipped)

    def _folded(self, value: Value, inside: Value | None, combine: Operator, neutral: float) -> Value:
        """One vector's contribution to a statistic of its rows."""
        if inside is not None and inside.lanes > 1:
            value, inside = where(inside, value, neutral), None
        value = value if self.emitter.layout.is_outer else value.reduce(combine)
        return value if inside is None else where(inside, value, neutral)

    def _narrowed(self, key: Value, at: Scope, span: Span, loaded: Loaded) -> Value:
        """Two lanes with the key's maximum, if it is a 16-bit input. Those are compared in pairs, and undecoded."""
        emitter, is_whole = self.emitter, span.inside is None or span.inside.lanes == 1
        if is_whole and emitter.target.is_ampere and not emitter.layout.is_outer:
            for operand in emitter.inputs:
                bits, is_half = loaded.bits.get(operand.name), operand.dtype in (BFLOAT16, FLOAT16)
                if is_half and bits is not None and bits.lanes > 2 and key is getattr(at, operand.name):
                    return emitter.decode(operand, ptx.largest_pair(bits, is_bfloat16=operand.dtype == BFLOAT16))
        return key

    def maxima(self) -> Vectors:
        emitter, formula = self.emitter, self.emitter.formula

        def keys(at: Scope, span: Span, loaded: Loaded) -> Vectors:
            narrowed = (self._narrowed(key, at, span, loaded) for key in emitter.keys(at))
            return tuple(self._folded(key, span.inside, formula.larger, formula.lowest) for key in narrowed)

        lowest, _ = emitter.identity(emitter.row_lanes)
        return tree_reduce(emitter.larger, list(self._map("keys", keys, lowest))) if lowest else ()

    def sums(self, maxima: Vectors) -> tuple[Vectors, list[Vectors]]:
        """The sums under those maxima, and each vector's exps."""
        emitter, formula, count = self.emitter, self.emitter.formula, self.emitter.formula.sum_count

        def terms(at: Scope, span: Span, loaded: Loaded) -> Vectors:
            folded = [self._folded(term, span.inside, operator.add, 0) for term in emitter.terms(at, maxima)]
            return *(map(ptx.pinned, folded) if formula.branches else folded), *at.exps

        no_exps = (constant(0, formula.dtype, emitter.lanes),) * formula.exp_count
        zeros = *emitter.identity(emitter.row_lanes)[1], *no_exps
        found = list(self._map("terms", terms, zeros)) if count else [()] * len(self.vectors)
        return tree_reduce(add, [one[:count] for one in found]), [one[count:] for one in found]

    def outputs(self) -> Iterator[Vectors]:
        """For each vector, the bits of each output and then the terms of each column result."""
        emitter, row = self.emitter, self.row

        def computed(at: Scope, span: Span, loaded: Loaded) -> Vectors:
            return *emitter.output_bits(at, row), *emitter.column_terms(at, row)

        return self._map("outputs", computed, emitter.bits_past_limit())

    def store(self) -> None:
        load_store.store(self.emitter, self.row, self.first, self.full, self.outputs())
