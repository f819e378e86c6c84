"""Runs a `Selection` with a block for each row, or several as peers. It finds a short row's maxima itself."""

from typing import Any

from polyops.backends.cuda.device.emitter import CudaEmitter
from polyops.backends.cuda.device.team import Block
from polyops.backends.cuda.runtime.compiler import intrinsic


def selection(emitter: Any) -> None:
    select(emitter)


@intrinsic
def select(emitter: CudaEmitter) -> None:
    team = Block(emitter)
    row = team.open_row(reads_options=True)
    if not team.has_workspace:
        row.find_maxima()
        team.barrier()
    row.select()
