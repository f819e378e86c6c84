"""The kernel calls that make up a loss: the mean's divisor, the rows, and their reduction."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyops.arrays import library_of
from polyops.dispatch import Array, dispatch
from polyops.errors import ArgumentError, ArgumentTypeError, naming
from polyops.inference import checks
from polyops.inference import losses as infer
from polyops.problem import Problem
from polyops.request import Question

# Up to here, a Python loop is quicker than NumPy's calls.
_FEW_LABELS = 64


def class_count(logits: Array, axis: Any) -> int:
    shape = logits.shape if hasattr(logits, "shape") else library_of(logits).direct(logits).shape
    return (
        shape[axis]
        if type(axis) is int and -len(shape) <= axis < len(shape) and shape[axis]
        else shape[infer.class_axis(tuple(shape), axis)]
    )


def check_host_labels(op: str, name: str, logits: Array, labels: Array, axis: Any, ignore_index: Any) -> None:
    """Raises for a label out of range, if that takes no wait for a GPU. Inference finds the other faults."""
    library = library_of(labels)
    with naming(op):
        if labels is None:
            raise ArgumentTypeError(f"{name} must be an array, not None")
        if library.is_lazy or library.device(labels) != "cpu":
            return
        direct = library.direct(labels)
        values, classes = library_of(direct).to_host(direct), class_count(logits, axis)
        if values.dtype.kind in "iu":
            check_range(name, values, classes, infer.checked_ignore_index(ignore_index))


def check_range(name: str, values: np.ndarray, classes: int, ignore_index: int) -> None:
    if values.size > _FEW_LABELS:  # a negative label wraps to a large one
        values = values[(values.astype(np.uint64) >= classes) & (values != ignore_index)][:1]
    for label in values.ravel().tolist():
        if not 0 <= label < classes and label != ignore_index:
            raise ArgumentError(
                f"{name} holds {label}, which is neither one of the {classes} classes nor ignore_index={ignore_index}"
            )


def whole_loss(op: str, logits: Any, labels: Any, weight: Any, *options: Any) -> Problem:
    """Marks a loss that is dispatched as one call, for a recording library to take over with all its steps.

    The options are axis, ignore_index, label_smoothing, reduction, dtype and overwrite_logits.
    Only `explain` gets as far as inferring it, and is told about the rows' kernel, with the whole call's result.
    """
    axis, ignore_index, smoothing, reduction, dtype, _ = options
    on_rows = functools.partial(infer.cross_entropy, op, logits, labels, weight, None, None, axis, ignore_index)
    if reduction == "none":
        return on_rows(smoothing, dtype)
    rows = on_rows(smoothing, None)
    return replace(rows, results=infer.loss_total(op, rows.results[0].info, None, dtype).results)


@dataclass
class Loss:
    op: str
    logits: Array
    labels: Array
    axis: Any
    weight: Array
    ignore_index: Any
    label_smoothing: Any
    reduction: Any
    device: Any
    backend: Any

    def __post_init__(self) -> None:
        with naming(self.op):
            checks.choice("reduction", self.reduction, ("mean", "sum", "none"))
        check_host_labels(self.op, "labels", self.logits, self.labels, self.axis, self.ignore_index)

    @functools.cached_property
    def divisor(self) -> Array:
        """The mean's divisor, computed where the labels live and left there."""
        if self.reduction != "mean":
            return None
        divisor = dispatch(self.divisor_request(), (self.labels, self.weight), None)
        return np.asarray(divisor) if isinstance(divisor, np.generic) else divisor  # converted once for all its uses

    def divisor_request(self) -> tuple[Any, ...]:
        with naming(self.op):
            options = (class_count(self.logits, self.axis), self.ignore_index)
        return self.op, infer.label_weight_sum, options, None, None

    def total_request(self, dtype: Any) -> tuple[Any, ...]:
        return self.op, infer.loss_total, (dtype,), None, None

    def request(self, op: str, dtype: Any) -> tuple[Any, ...]:
        """The call on the rows, whose arrays are the logits, labels, weight, dy and divisor."""
        options = (self.axis, self.ignore_index, self.label_smoothing, dtype)
        return op, infer.cross_entropy, options, self.device, self.backend

    def _rows(self, dy: Array, divisor: Array, out: Array, dtype: Any, scalars: tuple[float, ...] = ()) -> Any:
        arrays = (self.logits, self.labels, self.weight, dy, divisor)
        return dispatch(self.request(self.op, dtype), arrays, out, scalars)

    def reduced(self, rows: Array, out: Array, dtype: Any) -> Array:
        if self.reduction == "none":
            return rows
        return dispatch(self.total_request(dtype), (rows, self.divisor), out)

    def value(self, out: Array, dtype: Any) -> Array:
        if self.reduction == "none":
            return self._rows(None, None, out, dtype)
        if isinstance(self.device, Question):  # it stops at the rows, which see neither `out` nor `dtype`
            options = (self.axis, self.ignore_index, self.label_smoothing, self.reduction, dtype, False)
            request = (self.op, whole_loss, options, self.device, self.backend)
            return dispatch(request, (self.logits, self.labels, self.weight), out)
        return self.reduced(self._rows(None, None, None, None), out, dtype)

    def gradient(self, dy: Array, out: Array, dtype: Any) -> Any:
        """The gradient, after the rows' losses if the op gives both."""
        if dy is None:
            raise ArgumentError(f"{self.op}: dy must be a scalar or one value per row, not None")
        if isinstance(dy, float | int | np.floating) and abs(dy if isinstance(dy, int) else float(dy)) < 1e38:
            return self._rows(None, self.divisor, out, dtype, (float(dy),))
        return self._rows(dy, self.divisor, out, dtype)
