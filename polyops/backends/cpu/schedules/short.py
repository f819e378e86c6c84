"""Plans the `short` kernel."""

import math
from dataclasses import replace

from polyops.backends.cpu.schedules.plans import CpuSpec, Pass, Plan, lanes_of, size_of
from polyops.backends.cpu.sizes import block_for
from polyops.backends.spec import Step, bind
from polyops.backends.work import Work
from polyops.shapes import ceil_div


def _longest_rows_last(work: Work) -> Work:
    """Lanes run along the last row dimension: if that cannot fill them, take the longest."""
    if work.rows[-1] >= lanes_of(work):
        return work
    return work.with_rows_sorted(work.rows.__getitem__)


def plan(work: Work) -> Plan:
    work = replace(_longest_rows_last(work), across=True)
    # Where an operand lies side by side along an outer dimension, its lines serve neighbouring tasks in turn.
    outer = range(len(work.rows) - 1)
    shared = [d for d in outer if any(abs(walk.rows[d]) == walk.itemsize for walk in work.elements)][:1]
    work = work.with_rows_sorted(lambda dimension: dimension in shared or dimension not in outer)
    groups = ceil_div(work.rows[-1], lanes_of(work))
    binding = bind(work, lanes_of(work), {"short.groups": groups, "short.turns": work.rows[-2] if shared else 1})
    contiguous = any(o.column_step is Step.UNIT for o in binding.layout.operands if o.dtype is not None)
    block = block_for(work.elements[0].itemsize, work.length) if contiguous else 1
    spec = CpuSpec("short", binding.layout, work.formula.reuses_weight and work.formula.reduces, block=block)
    elements = 2 * size_of(work) + 8 * work.row_count  # as many as would take this long without transposing
    return Plan([Pass(spec, binding, math.prod(work.rows[:-1]) * groups, elements)])
