"""Runs every round of a formula on a few tasks before going on to the next few, so that the cache holds their rows.

Each round is the same kernel, inlined with an emitter for that round. Its tasks must be whole rows.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import extending

from polyops.backends.cpu.kernels.emitter import CpuEmitter, bytes_of
from polyops.backends.cpu.kernels.intrinsics import inlined, intrinsic, nested
from polyops.codegen.simd import Value
from polyops.codegen.simd.bridge import EmitterType


def with_earlier_rounds(kernel: Callable[..., None], count: int) -> Callable[..., None]:
    one_round = nested(kernel)
    every_round = functools.reduce(functools.partial(_preceded, one_round), reversed(range(count)), one_round)

    def fused(emitter: Any, first_task: int, last_task: int, scratch: int) -> None:
        tasks, carried_bytes = _settings(emitter)
        while first_task < last_task:  # `range` would raise for a step of 0, and a kernel may not raise
            every_round(emitter, first_task, min(first_task + tasks, last_task), scratch + carried_bytes)
            first_task += tasks

    return fused


def _preceded(one_round: Any, later_rounds: Any, number: int) -> Any:
    """Each round has types of its own, so numba cannot loop over them, and they are chained here instead."""

    @extending.intrinsic
    def for_this_round(typing_context: Any, emitter: EmitterType) -> Any:
        return _round_type(emitter, number)(emitter), lambda context, builder, signature, arguments: arguments[0]

    def from_this_round(emitter: Any, first_task: int, last_task: int, scratch: int) -> None:
        one_round(for_this_round(emitter), first_task, last_task, scratch)
        later_rounds(emitter, first_task, last_task, scratch)

    return inlined(from_this_round)


@functools.cache
def _round_type(whole: EmitterType, number: int) -> EmitterType:
    emitter_class, key = whole.meaning
    return EmitterType((lambda *arguments: emitter_class(*arguments).for_earlier_round(number), key), whole.llvm)


@intrinsic
def _settings(emitter: CpuEmitter) -> tuple[Value, Value]:
    tasks = emitter.param("rounds.tasks")
    return tasks, tasks * bytes_of(emitter.carried_by(emitter.formula.earlier_rounds))
