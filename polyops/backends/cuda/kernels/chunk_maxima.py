"""The first stage of a `Selection` on long rows. Many blocks share a row."""

from typing import Any

from polyops.backends.cuda.device.emitter import CudaEmitter
from polyops.backends.cuda.device.team import Block
from polyops.backends.cuda.runtime.compiler import intrinsic
from polyops.codegen.simd import minimum
from polyops.core.dtypes import INT32


def chunk_maxima(emitter: Any) -> None:
    find_maxima(emitter)


@intrinsic
def find_maxima(emitter: CudaEmitter) -> None:
    (row, part), share = Block(emitter).open_row(reads_options=False), emitter.setting("chunks").view(INT32)
    row.find_maxima(part * share, minimum((part + 1) * share, row.chunk_count))
