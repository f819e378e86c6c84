"""Chooses the CPU kernels for a loop nest, and cuts it into tasks.

Whatever decides the order of a sum depends on the shape alone, never on the number of threads.
"""

import math
from dataclasses import replace

from polyops.backends.cpu import tuning
from polyops.backends.cpu.schedule import inner, outer, panels, selection
from polyops.backends.cpu.schedule.runs import KernelKey, Run, Schedule, reuses_exps, size_of
from polyops.codegen.layout import StrideKind, bind
from polyops.codegen.loop_nest import LoopNest
from polyops.codegen.selection.formula import Selection
from polyops.core.shapes import ceil_div

_FEWEST_OUTER_ROWS = 4  # with fewer rows side by side, transposing them is quicker
_SHORTEST_ELEMENTWISE, _SHORTEST_COSTLY = 8, 48
_MOST_SCALAR_ELEMENTS = 1 << 13  # they take a few microseconds without vectors


def fuses_rounds(nest: LoopNest) -> bool:
    """Whether one kernel runs all the formula's rounds. For rows of unit stride, only their length decides."""
    return not nest.is_outer and not panels.is_transposed(nest) and nest.length <= tuning.LONGEST_RESIDENT_ROW


def _is_small_total(nest: LoopNest) -> bool:
    """Such as the sum of a batch's losses. Its length changes with the batch, and should not set off a compile."""
    is_plain = not (nest.batch_invariant or nest.outputs or nest.formula.is_costly)
    return is_plain and nest.row_count < _FEWEST_OUTER_ROWS and 0 < size_of(nest) <= _MOST_SCALAR_ELEMENTS


def _shortest_inner(nest: LoopNest) -> int:
    """Shorter rows get a lane each. The less there is to do for each row, the sooner it repays vectors of its own."""
    formula = nest.formula
    if nest.is_outer:
        return tuning.SHORT_ROW
    if not (formula.reduces or formula.earlier_rounds):
        return tuning.PANEL_COLUMNS if panels.is_transposed(nest) else _SHORTEST_ELEMENTWISE
    if formula.draws or panels.is_transposed(nest):
        return tuning.SHORT_ROW
    return _SHORTEST_COSTLY if formula.is_costly or formula.earlier_rounds else 2 * tuning.lanes_of(formula)


def _is_wholly_outer(nest: LoopNest) -> bool:
    """Whether no operand would rather have the lanes run another way. A mask is too small to have a say."""
    others = (view for view in nest.elements if view.rows[-1] not in (0, view.itemsize) and view.itemsize > 1)
    return nest.is_outer and not any(view.itemsize in (*view.rows, *view.columns) for view in others)


def _row_per_lane(nest: LoopNest) -> Schedule:
    lanes = tuning.lanes_of(nest.formula)
    if nest.inner_size < lanes:  # the lanes run along the last row dimension, so put the longest there
        nest = nest.with_rows_sorted(nest.rows.__getitem__)
    # Where an operand has unit stride along an earlier dimension, neighbouring tasks share its cache lines.
    earlier = range(len(nest.rows) - 1)
    shared = [d for d in earlier if any(abs(view.rows[d]) == view.itemsize for view in nest.elements)][:1]
    nest = replace(nest, is_outer=True).with_rows_sorted(lambda d: d in shared or d not in earlier)
    groups = ceil_div(nest.inner_size, lanes)
    settings = {"lanes.groups": groups, "lanes.interleaved": nest.rows[-2] if shared else 1, "rounds.tasks": 1}
    layout, fixed = bind(nest, lanes, settings)
    contiguous = any(one.column_stride is StrideKind.UNIT for one in layout.operands if one.dtype is not None)
    block = tuning.transpose_block(nest.elements[0].itemsize, nest.length) if contiguous else 1
    key = KernelKey("row_per_lane", layout, reuses_exps(nest), block=block)
    elements = 2 * size_of(nest) + 8 * nest.row_count  # as many as would take this long without transposing
    return Schedule([Run(key, fixed, math.prod(nest.rows[:-1]) * groups, elements)])


def schedule_for(nest: LoopNest, threads: int) -> Schedule:
    """A formula with earlier rounds must pass `fuses_rounds`."""
    if isinstance(nest.formula, Selection):
        return selection.schedule(nest, nest.formula, threads)
    if nest.column_results:
        return Schedule([inner.whole_rows(nest)])
    if _is_small_total(nest):
        return inner.scalar_schedule(nest)
    if outer.suits_flat(nest):
        return outer.schedule(nest, threads)
    fills_lanes = nest.inner_size >= tuning.lanes_of(nest.formula)
    if nest.length < _shortest_inner(nest):
        suits_outer = fills_lanes and _is_wholly_outer(nest) and nest.length > 0
        return outer.schedule(nest, threads) if suits_outer else _row_per_lane(nest)
    # A vector that is partly empty costs little in a plain sum.
    beats_packing = _is_wholly_outer(nest) and (fills_lanes or not (nest.outputs or nest.formula.is_costly))
    can_pack = panels.is_transposed(nest)
    if nest.is_outer and nest.inner_size >= _FEWEST_OUTER_ROWS and (beats_packing or not can_pack):
        return outer.schedule(nest, threads)
    nest = replace(nest, is_outer=False)
    return inner.packed_schedule(nest, threads) if can_pack else inner.schedule(nest, threads)
