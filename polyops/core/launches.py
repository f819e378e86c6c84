"""Joins several kernels' launches into one, with temporary arrays between them."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from polyops.core.problem import Problem
from polyops.core.registry import Launch, Prepare
from polyops.core.symbolic import per_shape

if TYPE_CHECKING:
    from polyops.arrays.library import Library

Pick = Callable[[Sequence[Any]], tuple[Any, ...]]


def picker(positions: Sequence[int]) -> Pick:
    """A function that gives those items of a tuple. It gives a tuple even for one."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


@per_shape
def in_order(launches: list[Launch], picks: list[Pick], allocators: list[Callable[[], Any]]) -> Launch:
    """Each launch picks its operands from the call's arrays, followed by a new temporary from each allocator."""
    steps = list(zip(launches, picks, strict=True))

    def launch(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        operands = (*arrays, *[allocate() for allocate in allocators])
        for run, pick in steps:
            run(pick(operands), scalars)

    return launch


def of_steps(whole: Problem, steps: Sequence[Problem], library: "Library", device: str, prepare: Prepare) -> Launch:
    """The steps share arrays by name. Those of their results that the whole lacks are temporary."""
    names = [operand.name for operand in whole.operands]
    temporaries = [result for step in steps for result in step.results if result.name not in names]
    names += [result.name for result in temporaries]
    return in_order(
        [prepare(step, library, device) for step in steps],
        [picker([names.index(operand.name) for operand in step.operands]) for step in steps],
        [library.allocator(one.shape, one.dtype, device) for one in temporaries],
    )
