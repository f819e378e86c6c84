"""Prepares a problem's kernel, or the kernels of its steps with the temporary arrays between them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from polyops.arrays.library import Library
from polyops.backends import column_sums
from polyops.core.launches import of_steps
from polyops.core.problem import Problem, Role
from polyops.core.registry import Kernel, Launch


def steps_of(whole: Problem, sums_columns: bool = True) -> list[Problem]:
    """The problems that kernels run. `sums_columns` allows results of the role COLUMN, where a kernel suits them."""
    if whole.steps is None:
        return [whole]
    infos = {result.name: result.info for result in whole.results}  # `out` has strides of its own
    planned: dict[str, Any] = {name: getattr(whole, name) for name in ("op", "dtype", "misaligned", "threads")}
    steps = [
        replace(
            step, results=tuple(replace(one, info=infos.get(one.name, one.info)) for one in step.results), **planned
        )
        for step in whole.steps(sums_columns)
    ]
    if any(result.role is Role.COLUMN for result in steps[0].results) and not column_sums.suits(steps[0]):
        return steps_of(whole, sums_columns=False)
    return steps


def _do_nothing(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
    pass


def prepare(problem: Problem, kernel: Kernel, library: Library, device: str) -> Launch:
    if not any(math.prod(result.shape) for result in problem.results):
        return _do_nothing
    if problem.steps is None or not kernel.is_traced:  # a plug-in's kernel gives all the results itself
        return kernel.prepare(problem, library, device)
    return of_steps(problem, steps_of(problem), library, device, lambda step, *place: prepare(step, kernel, *place))
