"""Schedules the kernel that selects."""

from dataclasses import replace

from polyops.backends.cpu.schedule.inner import leaves_idle
from polyops.backends.cpu.schedule.runs import COMBINE, PARTIAL, KernelKey, Run, Schedule, size_of
from polyops.codegen.layout import bind
from polyops.codegen.loop_nest import LoopNest
from polyops.codegen.selection.formula import Selection
from polyops.codegen.split import WORKSPACE
from polyops.core.dtypes import INT64
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import smaller

_LANES = 16
_PART_COLUMNS = 1 << 15
_LONGEST_WHOLE_ROW = 1 << 18  # one thread reads this in less time than it takes to gather the others twice
_SETUP_ELEMENTS = 2048  # a row's fixed cost is that of reading so many
_WEIGHING_COST = 4  # times that of reading


def schedule(nest: LoopNest, threads: int) -> Schedule:
    nest, formula, rows = replace(nest, is_outer=False), nest.formula, nest.row_count
    assert isinstance(formula, Selection)
    cost = _WEIGHING_COST if formula.weighs_all else 1

    def run(stages: int, parts: int) -> Run:
        if stages == PARTIAL | COMBINE:  # there is no workspace, but a constant in its place lets one kernel serve
            own = replace(nest, constants={WORKSPACE: (INT64, 0), **nest.constants})
        else:
            own = replace(nest, arguments={**nest.arguments, WORKSPACE: INT64})
        layout, fixed = bind(own, _LANES, {"selection.stages": stages, "selection.parts": parts})
        elements = size_of(nest) * (cost if stages & COMBINE else 1) + rows * _SETUP_ELEMENTS
        return Run(KernelKey("selection", layout), fixed, rows * parts, elements)

    if nest.length * cost <= _LONGEST_WHOLE_ROW or not leaves_idle(rows, threads):
        return Schedule([run(PARTIAL | COMBINE, 1)])
    parts = ceil_div(nest.length, _PART_COLUMNS)
    peers = smaller(parts, ceil_div(threads, rows)) if formula.weighs_all else 1
    return Schedule([run(PARTIAL, parts), run(COMBINE, peers)], rows * formula.row_bytes(nest.length))
