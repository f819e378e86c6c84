"""Runs an op on an array that lies in parts, as chunks or shards do, with no code for any one op.

Whoever holds the parts calls `partial` on each, brings the statistics of a row's parts together, calls
`combine` on those, and then `epilogue` on each part if the op has input-shaped results.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polyops.arrays import library_of
from polyops.codegen import stages
from polyops.core import shapes
from polyops.core.problem import ArrayInfo, Operand, Part, Problem, Role, Stage
from polyops.core.registry import INTERNAL
from polyops.core.shapes import Shape
from polyops.dispatch.cache import dispatch, dispatching
from polyops.dispatch.op import Array, Arrays, Call, Infos, Op, Plan

Named = Mapping[str, Array]


def in_steps(call: Call, infos: Infos, plan_kernel: Callable[[Call], Plan]) -> Plan:
    """For a front end that runs the op's own kernel in parts. Any other steps of the call are dispatched."""

    def plan_step(step: Call, infos: Infos, takes_out: bool) -> Plan:
        return plan_kernel(step) if step.op is call.op else dispatching(step)

    return call.op.compose(call, infos, plan_step) or plan_kernel(call)


def _problem_of(part: Part, given: dict[str, Operand]) -> Problem:
    """The whole has been validated, so this only picks the stage's operands and gives them the part's shape."""
    stage, whole, _ = part
    shape = next(iter(given.values())).shape

    def statistics_from(source: Stage) -> list[Operand]:
        role = Role.ELEMENT if (source, stage) == (Stage.PARTIAL, Stage.COMBINE) else Role.ROW
        pairs = zip(stages.statistic_names(whole.formula, source), stages.statistics(whole.formula), strict=True)
        return [Operand(name, ArrayInfo((), (), dtype), role=role, exact=True) for name, dtype in pairs]

    def sized(result: Operand) -> Operand:
        own = shapes.reduced_shape(shape, whole.axes, keepdims=True) if result.role is Role.ROW else shape
        if result.role is Role.RANKED:
            own = tuple(result.shape[axis] if axis in whole.axes else size for axis, size in enumerate(shape))
        own = tuple(size * (1 + (axis == result.halved)) for axis, size in enumerate(own))
        return replace(result, info=ArrayInfo.contiguous(own, result.dtype))

    inputs, results = stages.operands_of(stage, whole.inputs, whole.results, statistics_from)
    bound = tuple(
        replace(one, info=given[one.name].info, source=given[one.name].source) for one in inputs if one.name in given
    )
    formula = stages.formula_of(stage, whole.formula)
    return replace(
        whole, formula=formula, shape=shape, inputs=bound, results=tuple(map(sized, results)), check=None, part=part
    )


@functools.lru_cache(maxsize=1024)
def _op_of(part: Part, names: tuple[str, ...]) -> Op:
    def infer(*operands: Operand) -> Problem:
        return _problem_of(part, dict(zip(names, operands, strict=True)))

    return Op(part.whole.op, infer, kernel=INTERNAL, arrays=names, is_traced=False)  # it serves one shape


@dataclass(frozen=True)
class InParts:
    """A validated call on the whole array.

    Each method takes the part's share of the operands by name, and the `origin` of the part in the whole.
    The first operand has the part's shape. Tables are never cut. Per-row results keep the reduced axes.
    """

    whole: Problem
    scalars: tuple[Any, ...] = ()
    device: Any = None
    backend: Any = None

    def run(self, operands: Named, origin: Shape) -> Arrays:
        """All the op's results, for a part that holds whole rows or an op that needs no statistics."""
        return self._dispatch(Stage.ALL, operands, origin)

    def partial(self, operands: Named, origin: Shape) -> Arrays:
        first = next(iter(operands.values()))
        return self._dispatch(Stage.PARTIAL, operands, origin) if math.prod(first.shape) else self._of_nothing(first)

    def combine(self, statistics: Sequence[Array], operands: Named, origin: Shape) -> tuple[Arrays, Arrays]:
        """The per-row results and the statistics, from statistics that are joined along the reduced axes.

        It takes only the per-row operands and the tables. What it gives can be combined again.
        """
        results = self._dispatch(Stage.COMBINE, {**self._named(Stage.PARTIAL, statistics), **operands}, origin)
        return results[: -len(statistics)], results[-len(statistics) :]

    def epilogue(self, operands: Named, statistics: Sequence[Array], origin: Shape, out: Array = None) -> Arrays:
        return self._dispatch(Stage.EPILOGUE, {**operands, **self._named(Stage.COMBINE, statistics)}, origin, out)

    def _named(self, source: Stage, statistics: Sequence[Array]) -> Named:
        return dict(zip(stages.statistic_names(self.whole.formula, source), statistics, strict=True))

    def _of_nothing(self, part: Array) -> Arrays:
        """The statistics of an empty part, where a kernel would have no element to gather."""
        formula, library = self.whole.formula, library_of(part)
        rows = shapes.reduced_shape(part.shape, self.whole.axes, keepdims=True)
        values = tuple(library.allocator(rows, dtype, library.device(part))() for dtype in stages.statistics(formula))
        for position, value in enumerate(values):
            value[...] = formula.lowest if position < formula.max_count else 0
        return values

    def _dispatch(self, stage: Stage, operands: Named, origin: Shape, out: Array = None) -> Arrays:
        if not self.whole.formula.indices(self.whole):
            origin = (0,) * len(origin)  # so that parts of one shape share a plan
        op = _op_of(Part(stage, self.whole, origin), tuple(operands))
        results = dispatch((op, (), self.device, self.backend), tuple(operands.values()), out, self.scalars)
        return results if isinstance(results, tuple) else (results,)
