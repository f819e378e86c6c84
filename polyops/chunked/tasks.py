"""What a worker runs on one chunk.

A chunk's statistics travel as one array: they lie side by side along the first reduced axis, so that
Dask can join neighbouring chunks' as it joins any blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polyops import threads
from polyops.dispatch import Array
from polyops.ops._loss_steps import check_host_labels
from polyops.shapes import Shape
from polyops.staging import Named, Staged


@dataclass(frozen=True)
class Layer:
    """What the tasks of one layer of the graph share."""

    staged: Staged
    names: tuple[str, ...]  # of the operands
    starts: tuple[Shape, ...]  # of the chunks, along each axis

    def locate(self, chunks: Sequence[Array], block_id: Shape) -> tuple[Named, Shape]:
        """The operands by name, and their origin."""
        origin = tuple(starts[block] for starts, block in zip(self.starts, block_id, strict=True))
        return dict(zip(self.names, chunks, strict=True)), origin

    def check_labels(self, operands: Named) -> None:
        whole = self.staged.whole
        if self.staged.formula.picks:
            name = "ids" if whole.op.startswith("token_logprobs") else "labels"
            check_host_labels(whole.op, name, whole, operands["labels"], whole.axes[0], whole.options["ignore_index"])

    def packed(self, statistics: Named) -> Array:
        return np.concatenate(list(statistics.values()), self.staged.whole.axes[0])

    def unpacked(self, packed: Array) -> Named:
        names, before = self.staged.statistics, (slice(None),) * self.staged.whole.axes[0]
        return {name: packed[(*before, slice(i, None, len(names)))] for i, name in enumerate(names)}


# Dask runs a task for each thread that it was given, so a kernel that took more would oversubscribe.
@threads.single_threaded()
def run_chunk(layer: Layer, *chunks: Array, block_id: Shape) -> tuple[Array, ...]:
    operands, origin = layer.locate(chunks, block_id)
    layer.check_labels(operands)
    return layer.staged.run(operands, origin)


@threads.single_threaded()
def measure_chunk(layer: Layer, *chunks: Array, block_id: Shape) -> Array:
    operands, origin = layer.locate(chunks, block_id)
    layer.check_labels(operands)
    return layer.packed(layer.staged.measure(operands, origin))


@threads.single_threaded()
def merge_chunks(layer: Layer, parts: Array, *chunks: Array, block_id: Shape) -> tuple[Array, ...]:
    """The per-row results, and then the statistics."""
    results, merged = layer.staged.merge(layer.unpacked(parts), *layer.locate(chunks, block_id))
    return *results, layer.packed(merged)


@threads.single_threaded()
def emit_chunk(layer: Layer, merged: Array, *chunks: Array, block_id: Shape) -> Array:
    operands, origin = layer.locate(chunks, block_id)
    return layer.staged.emit(operands, layer.unpacked(merged), origin)


def merged_statistics(results: tuple[Array, ...]) -> Array:
    return results[-1]
