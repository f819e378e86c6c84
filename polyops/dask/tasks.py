"""What a worker runs on one chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyops.core import threads
from polyops.core.errors import StateError, naming
from polyops.core.problem import Problem, Role
from polyops.core.shapes import Shape
from polyops.dispatch.op import Array, Arrays
from polyops.dispatch.parts import InParts, Named
from polyops.ops._checksum import checksum

UNREAD = "unread"  # the name of an array that only gives the tasks their shapes
Checksums = dict[tuple[str, Shape], int]  # of chunks of elements, by the operand's name and the place in the grid


class Summary(NamedTuple):
    """What is known of the rows in one or more chunks. It travels as one, so that a lost worker cannot split it."""

    statistics: Arrays
    row_operands: Named  # labels and the like, which the combining stage needs
    origin: Shape
    checksums: Checksums
    results: tuple[Array, ...] = ()  # those with a value per row


@dataclass(frozen=True)
class Layer:
    """What the tasks of one layer of the graph share."""

    parts: InParts
    names: tuple[str, ...]  # of the operands
    starts: tuple[Shape, ...]  # of the chunks, along each axis
    is_read_again: bool  # whether a later pass compares its chunks with these

    def locate(self, chunks: Sequence[Array], block_id: Shape) -> tuple[Named, Shape]:
        """The operands by name, and their origin."""
        origin = tuple(starts[block] for starts, block in zip(self.starts, block_id, strict=True))
        return dict(zip(self.names, chunks, strict=True)), origin

    def check_values(self, operands: Named) -> None:
        check = self.parts.whole.check
        if check and isinstance(operands[check.operand], np.ndarray):
            with naming(self.parts.whole.op):
                check.function(operands[check.operand], *check.arguments)

    def checksums(self, operands: Named, block_id: Shape, earlier: Summary | None) -> Checksums:
        """It raises if an earlier pass saw other values. Even a held chunk is computed again if its worker is lost."""
        if not (earlier or self.is_read_again):
            return {}
        elements = element_names(self.parts.whole)
        found = {(name, block_id): checksum(chunk) for name, chunk in operands.items() if name in elements}
        if earlier and any(earlier.checksums.get(key, own) != own for key, own in found.items()):
            raise StateError(
                f"{self.parts.whole.op}: chunk {block_id} was computed a second time and had other values. Seed its "
                "source, store it first, or let Dask hold it: call persist(), or raise the setting polyops.held-bytes"
            )
        return found


def element_names(whole: Problem) -> set[str]:
    return {UNREAD, *(operand.name for operand in whole.inputs if operand.role is Role.ELEMENT)}


# Dask runs a task for each thread that it was given, so a kernel that took more would oversubscribe.
@threads.single_threaded
def run_chunk(layer: Layer, earlier: Summary | None, *chunks: Array, block_id: Shape) -> tuple[Array, ...]:
    operands, origin = layer.locate(chunks, block_id)
    layer.check_values(operands)
    layer.checksums(operands, block_id, earlier)
    return layer.parts.run(operands, origin)


@threads.single_threaded
def partial_chunk(layer: Layer, earlier: Summary | None, *chunks: Array, block_id: Shape) -> Summary:
    operands, origin = layer.locate(chunks, block_id)
    layer.check_values(operands)
    elements, checksums = element_names(layer.parts.whole), layer.checksums(operands, block_id, earlier)
    row_operands = {name: chunk for name, chunk in operands.items() if name not in elements}
    return Summary(layer.parts.partial(operands, origin), row_operands, origin, checksums)


@threads.single_threaded
def combine_summaries(parts: InParts, *summaries: Summary) -> Summary:
    first, axis = summaries[0], parts.whole.axes[0]
    joined = [np.concatenate(values, axis) for values in zip(*(one.statistics for one in summaries), strict=True)]
    results, statistics = parts.combine(joined, first.row_operands, first.origin)
    checksums = {key: value for one in summaries for key, value in one.checksums.items()}
    return first._replace(statistics=statistics, checksums=checksums, results=results)


@threads.single_threaded
def epilogue_chunk(layer: Layer, summary: Summary, *chunks: Array, block_id: Shape) -> Arrays:
    """`chunks` are the operands with a value per element."""
    elements, origin = layer.locate(chunks, block_id)
    layer.checksums(elements, block_id, summary)
    return layer.parts.epilogue({**elements, **summary.row_operands}, summary.statistics, origin)


def row_results(summary: Summary) -> tuple[Array, ...]:
    return summary.results
