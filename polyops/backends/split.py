"""Turns work whose rows are too long for one team of threads into stages that meet in a workspace."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

from polyops import shapes
from polyops.backends.work import Walk, Work
from polyops.dtypes import INT64
from polyops.formulas.base import Formula
from polyops.formulas.stages import Emit, Measure, Merge, operand_name, statistics
from polyops.problem import Role
from polyops.shapes import Shape, ceil_div

_ALIGNMENT = 256


class Stages(NamedTuple):
    """Work to run in order. The workspace's address follows the call's other arguments."""

    works: list[Work]
    workspace_bytes: int


def split(work: Work, part: int) -> Stages:
    """For a formula that reduces. The last stage, if there is output, has whole rows and may be cut at will."""
    formula = work.formula
    work = replace(work, arguments={**work.arguments, "@workspace": INT64})
    parted = work.in_parts(part)
    at = work.part_dimension
    used = 0

    def allot(kind: str, rows: Shape, column_rank: int) -> list[Walk]:
        nonlocal used
        walks = []
        for statistic, dtype in statistics(formula).items():
            name = operand_name(formula, kind, statistic)
            strides = shapes.contiguous_strides(rows, dtype.itemsize)
            columns = (0,) * column_rank
            walks.append(Walk(name, dtype, dtype, Role.ROW, True, "@workspace", used, strides, columns))
            used += ceil_div(math.prod(rows) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        return walks

    partials = allot("part", parted.rows, len(work.columns))
    merged = allot("whole", work.rows, 1) if work.emits else []
    inputs = [walk for walk in parted.walks if not walk.written]
    measure = replace(parted, formula=cast(Formula, Measure(formula)), walks=(*inputs, *partials))

    per_row = [replace(walk, columns=(0,)) for walk in work.walks if walk.role is not Role.ELEMENT]
    as_elements = [
        replace(w, role=Role.ELEMENT, written=False, rows=w.rows[:at] + w.rows[at + 1 :], columns=(w.rows[at],))
        for w in partials
    ]
    walks = (*as_elements, *per_row, *merged)
    merge = replace(work, formula=cast(Formula, Merge(formula)), walks=walks, columns=(parted.rows[at],))
    if not work.emits:
        return Stages([measure, merge], used)

    kept = [walk for walk in work.walks if not walk.written or walk.role is Role.ELEMENT]
    totals = [replace(walk, written=False, columns=(0,) * len(work.columns)) for walk in merged]
    emit = replace(work, formula=cast(Formula, Emit(formula)), walks=(*kept, *totals))
    return Stages([measure, merge, emit], used)
