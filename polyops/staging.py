"""Runs an op on an array that lies in parts, as chunks or shards do, with no code for any one op.

Whoever holds the parts calls `measure` on each, brings the statistics of a row's parts together, calls
`merge` on those, and then `emit` on each part if the op has an input-shaped result.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from polyops import shapes
from polyops.arrays import library_of
from polyops.dispatch import Array, dispatch
from polyops.formulas import formula_for
from polyops.formulas.base import Formula
from polyops.formulas.stages import operand_name, statistics
from polyops.problem import ArrayInfo, Operand, Part, Problem, Role, Stage
from polyops.shapes import Shape

Named = Mapping[str, Array]


def _statistic_operands(formula: Formula, kind: str, role: Role) -> tuple[Operand, ...]:
    return tuple(
        Operand(operand_name(formula, kind, name), ArrayInfo((), (), dtype), role=role, exact=True)
        for name, dtype in statistics(formula).items()
    )


@dataclass(frozen=True)
class _Inference:
    """Stands in a request for an op's own inference, which has already passed the whole."""

    part: Part
    given: tuple[str, ...]  # the names of the call's arrays

    def __call__(self, op: str, *infos: ArrayInfo) -> Problem:
        stage, whole, _ = self.part
        formula, shape = formula_for(whole), infos[0].shape
        inputs, results = whole.inputs, whole.results
        if stage is Stage.MEASURE:
            results = _statistic_operands(formula, "part", Role.ROW)
        elif stage is Stage.MERGE:
            inputs = _statistic_operands(formula, "part", Role.ELEMENT) + inputs
            results = tuple(result for result in results if result.role is Role.ROW)
            results += _statistic_operands(formula, "whole", Role.ROW)
        elif stage is Stage.EMIT:
            inputs += _statistic_operands(formula, "whole", Role.ROW)
            results = (results[whole.out_position],)

        def bound(operand: Operand) -> Operand:
            source = self.given.index(operand.name)
            return replace(operand, info=infos[source], source=source)

        def sized(result: Operand) -> Operand:
            own = shapes.reduced_shape(shape, whole.axes, keepdims=True) if result.role is Role.ROW else shape
            return replace(result, info=ArrayInfo.contiguous(own, result.info.dtype))

        inputs = tuple(bound(operand) for operand in inputs if operand.name in self.given)
        return replace(
            whole, op="stage", shape=shape, inputs=inputs, results=tuple(map(sized, results)), part=self.part
        )


@dataclass(frozen=True)
class Staged:
    """A validated call on the whole array.

    Each method takes the part's share of the operands by name, and the `origin` of the part in the whole.
    The first operand has the part's shape. Tables are never cut. Per-row results keep the reduced axes.
    """

    whole: Problem
    scalars: tuple[Any, ...] = ()
    device: Any = None
    backend: Any = None

    @cached_property
    def formula(self) -> Formula:
        return formula_for(self.whole)

    @cached_property
    def statistics(self) -> dict[str, np.dtype]:
        return statistics(self.formula)

    def run(self, operands: Named, origin: Shape) -> tuple[Array, ...]:
        """All the op's results, for a part that holds whole rows or an op that needs no statistics."""
        return self._dispatch(Stage.ALL, operands, origin)

    def measure(self, operands: Named, origin: Shape) -> Named:
        first = next(iter(operands.values()))
        if not math.prod(first.shape):
            return self._of_nothing(first)
        return dict(zip(self.statistics, self._dispatch(Stage.MEASURE, operands, origin), strict=True))

    def merge(self, parts: Named, operands: Named, origin: Shape) -> tuple[tuple[Array, ...], Named]:
        """The per-row results and the statistics, from statistics that are joined along the reduced axes.

        It takes only the per-row operands and the tables. What it gives can be merged again.
        """
        results = self._dispatch(Stage.MERGE, {**self._as_operands("part", parts), **operands}, origin)
        count = len(results) - len(self.statistics)
        return results[:count], dict(zip(self.statistics, results[count:], strict=True))

    def emit(self, operands: Named, merged: Named, origin: Shape, out: Array = None) -> Array:
        return self._dispatch(Stage.EMIT, {**operands, **self._as_operands("whole", merged)}, origin, out)[0]

    def _as_operands(self, kind: str, values: Named) -> Named:
        return {operand_name(self.formula, kind, name): values[name] for name in self.statistics}

    def _of_nothing(self, part: Array) -> Named:
        """The statistics of an empty part, where a kernel would have no element to pick."""
        library, rows = library_of(part), shapes.reduced_shape(part.shape, self.whole.axes, keepdims=True)
        values = {}
        for name, dtype in self.statistics.items():
            values[name] = library.allocator(rows, dtype, library.device(part))()
            values[name][...] = self.formula.lowest if name == "peak" else 0
        return values

    def _dispatch(self, stage: Stage, operands: Named, origin: Shape, out: Array = None) -> tuple[Array, ...]:
        if not self.formula.indices(self.whole):
            origin = (0,) * len(origin)  # so that parts of one shape share a plan
        inference = _Inference(Part(stage, self.whole, origin), tuple(operands))
        request = (self.whole.op, inference, (), self.device, self.backend)
        results = dispatch(request, tuple(operands.values()), out, self.scalars)
        return results if isinstance(results, tuple) else (results,)
