"""A problem with a further axis, as vmap needs, and with a share of its rows, as one device of many has.

Both leave the formula, its constants and its indices as the original problem has them. So no op needs a rule.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from polyops.core.problem import ArrayInfo, Operand, Part, Problem, Role, Stage
from polyops.core.shapes import Shape
from polyops.dispatch.steps import steps_of

Dims = tuple[int | None, ...]


def dims_of(problem: Problem, operand: Operand) -> Dims:
    """The problem's axis for each of the operand's, or None where it does not follow one."""
    rank, axes = len(operand.shape), range(len(problem.shape))
    if operand.role is Role.TABLE:
        return (None,) * rank
    has_all = operand.role is not Role.ROW or rank == len(problem.shape)
    lined_up = [*[None] * rank, *(axis for axis in axes if has_all or axis not in problem.axes)]
    dims = lined_up[len(lined_up) - rank :] if operand.dims is None else operand.dims
    return tuple(None if size == 1 else axis for axis, size in zip(dims, operand.shape, strict=True))


def _as_part(problem: Problem, origin: Shape) -> Part:
    return Part(Stage.ALL, problem.whole, origin)


def can_batch(problem: Problem, shared: Collection[str]) -> bool:
    """A kernel has one address for a table, whatever the row."""
    return all(operand.name in shared for operand in problem.inputs if operand.role is Role.TABLE)


def batched(problem: Problem, size: int, shared: Collection[str]) -> Problem:
    """The problem `size` times over, along a new first axis. All its operands gain that axis, except the `shared`."""

    def with_batch(operand: Operand) -> Operand:
        dims = tuple(None if axis is None else axis + 1 for axis in dims_of(problem, operand))
        operand = replace(operand, dims=dims, halved=None if operand.halved is None else operand.halved + 1)
        if operand.name in shared:
            return operand
        shape, strides, dtype, _ = operand.info
        info = ArrayInfo((size, *shape), (math.prod(shape) * dtype.itemsize, *strides), dtype)
        return replace(operand, info=info, dims=(0, *dims))

    def steps(sums_columns: bool) -> tuple[Problem, ...]:
        # Each example has its own sums over rows, and a kernel's column sums are over all of its rows.
        return tuple(batched(step, size, shared) for step in steps_of(problem, sums_columns=False))

    return replace(
        problem,
        shape=(size, *problem.shape),
        axes=tuple(axis + 1 for axis in problem.axes),
        inputs=tuple(map(with_batch, problem.inputs)),
        results=tuple(map(with_batch, problem.results)),
        steps=steps if problem.steps else None,
        part=_as_part(problem, (0,) * (len(problem.shape) + 1)),
    )


def divisible_axes(problem: Problem) -> list[int]:
    """Those along which devices can each take a share, and need nothing of the others' but their column sums."""
    is_free = problem.formula.is_elementwise and all(result.role is Role.ELEMENT for result in problem.results)
    halved = {operand.halved for operand in problem.operands}
    return [axis for axis in range(len(problem.shape)) if axis not in halved and (is_free or axis not in problem.axes)]


def indexed_axes(problem: Problem) -> set[int]:
    """Those along which the formula knows where it is, as dropout's pattern and a causal mask do."""
    batch, indices = len(problem.shape) - len(problem.whole.shape), problem.formula.indices(problem.whole).values()
    return {batch + axis for index in indices for axis, stride in enumerate(index.strides) if stride}


def share(problem: Problem, counts: Mapping[int, int], place: Mapping[int, int]) -> Problem:
    """One share, where each axis in `counts` is cut into that many. `place` says which, along the indexed axes."""

    def cut(operand: Operand) -> Operand:
        dims = dims_of(problem, operand)
        shape = tuple(size // counts.get(axis, 1) for axis, size in zip(dims, operand.shape, strict=True))  # type: ignore[arg-type]
        return replace(operand, info=ArrayInfo.contiguous(shape, operand.dtype), dims=dims)

    shape = tuple(size // counts.get(axis, 1) for axis, size in enumerate(problem.shape))
    origin = tuple(size * place.get(axis, 0) for axis, size in enumerate(shape))
    inputs, results = tuple(map(cut, problem.inputs)), tuple(map(cut, problem.results))
    return replace(problem, shape=shape, inputs=inputs, results=results, part=_as_part(problem, origin))
