"""Computes once, in a step of its own, what a formula would compute again for every row.

The bits stay the same, so a small call need not pay for the second launch.
"""

import math
from dataclasses import replace

from polyops.core.problem import ArrayInfo, Operand, Problem, Role, half_names

_FEWEST_SPARED = 1 << 15  # evaluations that repay a launch


def steps(problem: Problem) -> list[Problem] | None:
    """None where there is nothing to gain. A stage's formula only stands for the whole's, so it is left as it is."""
    rows = [axis for axis in range(len(problem.shape)) if axis not in problem.axes]
    elements = (one for one in problem.inputs if one.role is Role.ELEMENT and one.dims is not None)
    shared = tuple(one for one in elements if set(rows).isdisjoint(one.dims or ()))
    names = frozenset(name for one in shared for name in half_names(one))
    if not names or problem.part is not None or not (hoisted := problem.formula.hoisted(names)):
        return None
    if math.prod(problem.shape) - problem.length < _FEWEST_SPARED:
        return None
    shape = tuple(1 if axis in rows else size for axis, size in enumerate(problem.shape))
    values = tuple(Operand(name, ArrayInfo.contiguous(shape, dtype), exact=True) for name, dtype in hoisted.values)
    return [
        replace(problem, formula=hoisted.first, shape=shape, inputs=shared, results=values),
        replace(problem, formula=hoisted.rest, inputs=problem.inputs + values),
    ]
