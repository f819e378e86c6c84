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
_SWEEP_COST = 4  # of a sweep that adds a row up, in times that of reading it
_SHARED_SWEEPS = 1  # for any more, a thread would have to wait for others that may be asleep


def schedule(nest: LoopNest, formula: Selection, threads: int) -> Schedule:
    nest, rows, cost = replace(nest, is_outer=False), nest.row_count, _SWEEP_COST if formula.shared_words else 1

    def run(stages: int, parts: int, tallies: int) -> Run:
        if stages == PARTIAL | COMBINE:  # there is no workspace, but a constant in its place lets one kernel serve
            own = replace(nest, constants={WORKSPACE: (INT64, 0), **nest.constants})
        else:
            own = replace(nest, arguments={**nest.arguments, WORKSPACE: INT64})
        row_bytes = formula.row_bytes(nest.length, tallies)
        settings = {"stages": stages, "parts": parts, "tallies": tallies, "row_bytes": row_bytes}
        layout, fixed = bind(own, _LANES, {f"selection.{name}": value for name, value in settings.items()})
        elements = size_of(nest) * (cost if stages & COMBINE else 1) + rows * _SETUP_ELEMENTS
        return Run(KernelKey("selection", layout), fixed, rows * parts, elements)

    if nest.length * cost <= _LONGEST_WHOLE_ROW or not leaves_idle(rows, threads):
        return Schedule([run(PARTIAL | COMBINE, 1, 0)])
    parts = ceil_div(nest.length, _PART_COLUMNS)
    peers, tallies = (smaller(parts, ceil_div(threads, rows)), _SHARED_SWEEPS) if formula.shared_words else (1, 0)
    stages = [run(PARTIAL, parts, tallies), run(COMBINE, peers, tallies)]
    return Schedule(stages, rows * formula.row_bytes(nest.length, tallies))
