"""Schedules the kernel that selects."""

from dataclasses import replace

from polyops.backends.cpu.schedule.inner import leaves_idle
from polyops.backends.cpu.schedule.runs import COMBINE, PARTIAL, KernelKey, Run, Schedule, size_of
from polyops.codegen.layout import bind
from polyops.codegen.loop_nest import LoopNest
from polyops.codegen.selection.formula import chunk_count
from polyops.codegen.split import WORKSPACE
from polyops.core.dtypes import INT64
from polyops.core.shapes import ceil_div

_LANES = 16
_PART_CHUNKS = 64
_LONGEST_WHOLE_ROW = 1 << 18  # one thread reads this in less time than it takes to gather the others twice
_SETUP_ELEMENTS = 2048  # a row's fixed cost is that of reading so many


def schedule(nest: LoopNest, threads: int) -> Schedule:
    nest = replace(nest, is_outer=False)
    rows, chunks = nest.row_count, chunk_count(nest.length)

    def run(stages: int, parts: int, share: int) -> Run:
        settings = {"selection.stages": stages, "selection.parts": parts, "selection.chunks": share}
        if stages == PARTIAL | COMBINE:  # there is no workspace, but a constant in its place lets one kernel serve
            own = replace(nest, constants={WORKSPACE: (INT64, 0), **nest.constants})
        else:
            own = replace(nest, arguments={**nest.arguments, WORKSPACE: INT64})
        layout, fixed = bind(own, _LANES, settings)
        return Run(KernelKey("selection", layout), fixed, rows * parts, size_of(nest) + rows * _SETUP_ELEMENTS)

    if nest.length <= _LONGEST_WHOLE_ROW or not leaves_idle(rows, threads):
        return Schedule([run(PARTIAL | COMBINE, 1, chunks)])
    stages = [run(PARTIAL, ceil_div(chunks, _PART_CHUNKS), _PART_CHUNKS), run(COMBINE, 1, 0)]
    return Schedule(stages, rows * chunks * nest.formula.dtype.itemsize)
