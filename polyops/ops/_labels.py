"""What the losses share: labels that may be ignored or out of range, and a row's logit at its label."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyops.codegen.formula import Formula, Index, Scope, column_index
from polyops.codegen.simd import Ramp, Value, branch, constant, fma, where
from polyops.core import dtypes, shapes
from polyops.core.dtypes import INT64, UINT64
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.core.problem import Operand, Problem, Role, ValueCheck
from polyops.core.shapes import Shape
from polyops.ops._logits import Logits
from polyops.ops._samples import Sampler

_FEW_LABELS = 32  # up to here, a Python loop is quicker than NumPy's calls


@dataclass(frozen=True)
class Labelled(Formula):
    """A formula that reads `labels`, and maybe a table `weight` with a value for each class."""

    def constants(self, problem: Problem) -> dict[str, Any]:
        classes = problem.options.get("classes", problem.length)
        return {**super().constants(problem), "ignore_index": problem.options["ignore_index"], "classes": classes}

    def is_ignored(self, at: Scope) -> Value:
        ignored = at.labels.astype(INT64) == at.ignore_index
        # A uint64 label never equals a negative index, although its bits may.
        return ignored & (at.ignore_index >= 0) if at.labels.dtype == UINT64 else ignored

    def in_range(self, at: Scope) -> Value:
        return at.labels.astype(INT64).view(UINT64) < at.classes.astype(UINT64)

    def label_weight(self, at: Scope, weighted: bool) -> Value:
        if not weighted:
            return constant(1, self.dtype)
        return at.look_up("weight", where(self.in_range(at), at.labels.astype(INT64), 0))


@dataclass(frozen=True)
class LabelledRows(Labelled, Logits):
    gathers = reuses_exps = True

    def indices(self, problem: Problem) -> dict[str, Index]:
        return {"column": column_index(problem)}

    def gathered_column(self, row: Scope) -> Value:
        return row.labels.astype(INT64)

    def for_label(self, row: Scope, value: Value) -> Value:
        """`value`, but 0 in an ignored row and NaN where the label is out of range."""
        return where(self.is_ignored(row), 0, where(self.in_range(row), value, math.nan))

    def with_label(self, at: Scope, gradient: Value, offset: Value | float = -0.0) -> Value:
        """`gradient`, plus `at.on_label` through the cap at the label; or 0 in an ignored row.

        At the row's maximum, `gradient` is `at.factor` through the cap, plus `offset`. The sum of `at.factor` and
        `at.on_label` cancels if the label is almost certain, so `finish` gives it as `at.at_top`, from the other
        classes' exponentials. It also gives `at.label_slope`, which is the cap's at the label.
        """
        label = self.gathered_column(at)

        def plus_through_cap(value: Value | float, term: Value) -> Value:
            return fma(at.label_slope, term, value) if self.capped else term + value

        def checked() -> Value:
            # Comparing the logit with the maximum would keep a vector of logits in registers.
            is_top = gradient == plus_through_cap(offset, at.factor)
            at_label = where(is_top, plus_through_cap(offset, at.at_top), plus_through_cap(gradient, at.on_label))
            return where(self.is_ignored(at), 0, where(at.column == label, at_label, gradient))

        if not isinstance(at.column, Ramp) or at.column.lanes == 1 or label.lanes > 1:
            return checked()
        return branch(~(at.column.holds(label) | self.is_ignored(at)), lambda: gradient, checked)


def check_range(labels: np.ndarray, name: str, classes: int, ignore_index: int) -> None:
    if labels.size > _FEW_LABELS:
        wrapped = labels.astype(np.uint64)  # a negative label becomes a large one
        if wrapped.item(wrapped.argmax()) < classes:
            return
        labels = labels[(wrapped >= classes) & (labels != ignore_index)][:1]
    for label in labels.ravel().tolist():
        if not 0 <= label < classes and label != ignore_index:
            raise ArgumentError(
                f"{name} holds {label}, which is neither one of the {classes} classes nor ignore_index={ignore_index}"
            )


def checked_ignore_index(ignore_index: Any) -> int:
    if (checked := shapes.as_integer(ignore_index)) is None or not -(2**63) <= checked < 2**63:
        raise ArgumentTypeError(f"ignore_index must be a 64-bit int, not {ignore_index!r}")
    return checked


def class_axis(shape: Shape, axis: Any) -> int:
    axes = shapes.canonical_axes(axis, shape)
    if len(axes) != 1 or not shape[axes[0]]:
        raise ArgumentError(
            f"logits need one class axis with at least one class, but have shape {shape} and axis={axis!r}"
        )
    return axes[0]


def labelled_rows(formula: Formula, logits: Operand, labels: Operand, axis: Any, ignore_index: Any) -> Problem:
    """A loss's problem so far: logits and labels in, and nothing out."""
    axis = class_axis(logits.shape, axis)
    if labels.dtype not in dtypes.INTEGERS:
        raise ArgumentTypeError(f"{labels.name} has dtype {dtypes.name_of(labels.dtype)}, but must hold integers")
    if labels.shape != (rows := shapes.reduced_shape(logits.shape, (axis,))):
        raise ArgumentError(
            f"{labels.name} has shape {labels.shape}, but logits of shape {logits.shape} need shape {rows}"
        )
    inputs = replace(logits, name="x"), replace(labels, name="labels", role=Role.ROW, exact=True)
    ignore_index = checked_ignore_index(ignore_index)
    check = ValueCheck("labels", check_range, (labels.name, logits.shape[axis], ignore_index))
    return Problem(formula, logits.shape, (axis,), inputs, (), {"ignore_index": ignore_index}, check=check)


def sample_labels(draw: Sampler) -> np.ndarray:
    labels = np.where(draw.rng.random(draw.rows) < 0.1, -100, draw.rng.integers(draw.shape[draw.axis], size=draw.rows))
    return labels.astype(np.int32 if draw.options else np.int64)
