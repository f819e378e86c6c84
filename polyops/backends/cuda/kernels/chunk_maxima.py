"""The first stage of a `Selection` on long rows. Many blocks share a row."""

from typing import Any

from polyops.backends.cuda.device.emitter import CudaEmitter
from polyops.backends.cuda.device.team import Block
from polyops.backends.cuda.runtime.compiler import intrinsic


def chunk_maxima(emitter: Any) -> None:
    find_maxima(emitter)


@intrinsic
def find_maxima(emitter: CudaEmitter) -> None:
    Block(emitter).open_row(reads_options=False).find_maxima()
