"""Joins several kernels' launches into one, with temporary arrays between them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from polyops.core.registry import Launch
from polyops.core.symbolic import per_shape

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
