"""Cross-entropy and its gradient."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from polyops.codegen.formula import Formula
from polyops.core import dtypes, shapes
from polyops.core.annotations import Input, Like, Reduction
from polyops.core.dtypes import DTypeLike
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.core.problem import ArrayInfo, Operand, Problem, Role
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Call, Infos
from polyops.ops import _loss_steps
from polyops.ops._cross_entropy_formulas import CrossEntropy, SoftCrossEntropy
from polyops.ops._labels import checked_ignore_index, class_axis, labelled_rows, sample_labels
from polyops.ops._logits import cap_option
from polyops.ops._loss_steps import Counting, dispatch_gradient
from polyops.ops._samples import Sample, Sampler


def _options(label_smoothing: Any, softcap: Any, z_loss: Any, compute: np.dtype) -> dict[str, float]:
    if not 0 <= (smoothing := checks.number("label_smoothing", label_smoothing)) <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1, not {label_smoothing!r}")
    if not 0 <= (checked_z_loss := checks.number("z_loss", z_loss)) < math.inf:
        raise ArgumentError(f"z_loss must be finite and not negative, not {z_loss!r}")
    options = {"label_smoothing": smoothing, **cap_option("softcap", softcap, compute)}
    return options | {"z_loss": checked_z_loss} if checked_z_loss > 0 else options


def _soft_rows(formula: Formula, logits: Operand, labels: Operand, axis: Any, ignore_index: Any) -> Problem:
    axis = class_axis(logits.shape, axis)
    if labels.shape != logits.shape:
        # With one value for each row they were meant as indices, and the dtype is what is wrong.
        raise (ArgumentTypeError if labels.shape == shapes.reduced_shape(logits.shape, (axis,)) else ArgumentError)(
            f"labels has dtype {dtypes.name_of(labels.dtype)}, so it holds probabilities and must have the logits' "
            f"shape {logits.shape}, not {labels.shape}: class indices must be integers"
        )
    if checked_ignore_index(ignore_index) >= 0:
        raise ArgumentError(f"ignore_index={ignore_index} has no meaning when the labels hold probabilities")
    # It goes by keyword, so that a plug-in's kernel for class indices is passed over.
    inputs = replace(logits, name="x"), replace(labels, name="probabilities", keyword=True)
    return Problem(formula, logits.shape, (axis,), inputs, ())


def _along_classes(weight: Operand, problem: Problem) -> Operand:
    trailing = len(problem.shape) - 1 - problem.axes[0]
    info = ArrayInfo(weight.shape + (1,) * trailing, weight.info.strides + (0,) * trailing, weight.dtype)
    return replace(weight, name="class_weight", info=info, keyword=True)


def _loss(
    logits: Operand,
    labels: Operand,
    weight: Operand | None,
    /,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    reduction: str,
    dtype: DTypeLike,
) -> Problem:
    compute, _ = checks.float_dtypes(logits, None)
    options, is_soft = _options(label_smoothing, softcap, z_loss, compute), labels.dtype in dtypes.FLOATS
    formula = (SoftCrossEntropy if is_soft else CrossEntropy)(
        compute,
        capped="softcap" in options,
        weighted=weight is not None,
        smoothed=options["label_smoothing"] > 0,
        has_z_loss="z_loss" in options,
    )
    problem = (_soft_rows if is_soft else labelled_rows)(formula, logits, labels, axis, ignore_index)
    inputs = problem.inputs
    if weight is not None:
        checks.same_shape(weight, (problem.length,))
        inputs += () if is_soft else (replace(weight, role=Role.TABLE, keyword=True),)
        inputs += (_along_classes(weight, problem),) if formula.is_spread else ()
    problem = replace(problem, inputs=inputs, options={**problem.options, **options})
    return _loss_steps.with_loss_result(problem, reduction, dtype)


def _gradient(
    logits: Operand,
    labels: Operand,
    weight: Operand | None,
    dy: Operand | None,
    divisor: Operand | None,
    /,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    reduction: str,
    checks_labels: bool,
    mean_over: float,
    dtype: DTypeLike,
    *,
    with_loss: bool,
) -> Problem:
    """`divisor` and `mean_over` are for the steps of a mean to pass. Other callers pass None and 1.0."""
    problem = _loss(logits, labels, weight, axis, ignore_index, label_smoothing, softcap, z_loss, reduction, None)
    if is_soft := labels.dtype in dtypes.FLOATS:
        problem = _loss_steps.over_every_row(problem, mean_over)
    problem = problem if checks_labels else replace(problem, check=None)
    return _loss_steps.with_gradient_result(problem, dy, divisor, reduction == "mean" and not is_soft, dtype, with_loss)


def _counting(call: Call, infos: Infos) -> Counting | None:
    assert infos[1] is not None
    is_soft = infos[1].dtype in dtypes.FLOATS
    return None if is_soft else Counting(labels=1, weight=2, ignore_index=call.option("ignore_index"))


def _sample(draw: Sampler) -> Sample:
    """No one call has every kernel's options, so the rank chooses among them."""
    labels, weight = sample_labels(draw), draw.rng.uniform(0.5, 2, draw.shape[draw.axis]).astype(draw.loss_dtype)
    if draw.options and len(draw.shape) > 2:
        labels = (draw.rng.random(draw.shape) * draw.mask() / draw.shape[draw.axis]).astype(draw.float_dtype)
    return draw.on_axis(labels, weight=weight, label_smoothing=0.1, softcap=7.0, z_loss=0.01, reduction="none")


CROSS_ENTROPY, CROSS_ENTROPY_GRAD, CROSS_ENTROPY_AND_GRAD = _loss_steps.loss_ops(
    "cross_entropy", _loss, _gradient, _counting, _sample, backward_options={"checks_labels": False}
)


@CROSS_ENTROPY.public
def cross_entropy(
    logits: Input[Like],
    labels: Array,
    axis: int = -1,
    *,
    weight: Array = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """-(1 - e) * w[label] * logp[label] - e / classes * sum(w * logp), for logp = log_softmax(logits, axis).

    e is `label_smoothing` and w is `weight`, as in PyTorch. `reduction` is "none", "sum", or "mean", which
    divides by the sum of w[label] over the rows that are not ignored. Losses of 16-bit logits are float32.

    Labels of a float dtype are probabilities t, with the logits' shape. The loss is then
    -sum(w * ((1 - e) * t + e / classes) * logp), in which a target of 0 adds 0, and a mean is over the rows.

    `softcap=c` first replaces the logits by c * tanh(logits / c). `z_loss=a` adds a * logsumexp(logits)**2, of the
    capped logits, to each row that is not ignored.

    An ignored row gives 0, and so does a mean over only ignored rows. A label out of range raises if the
    labels are on the host; on a GPU its row is NaN.

    >>> ops.cross_entropy([[0.0, np.log(3)]], [1], label_smoothing=0.1).round(4)
    np.float64(0.3426)
    """
    options = (axis, ignore_index, label_smoothing, softcap, z_loss, reduction, dtype)
    return dispatch((CROSS_ENTROPY, options, device, backend), (logits, labels, weight), out)


@CROSS_ENTROPY_GRAD.public
def cross_entropy_grad(
    logits: Input[Like],
    labels: Array,
    dy: Array,
    axis: int = -1,
    *,
    weight: Array = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """dy * (softmax(logits) * sum(t) - t), where t is `cross_entropy`'s weighted, smoothed target.

    A `z_loss` adds 2 * z_loss * logsumexp(logits) to sum(t), and a `softcap` multiplies the whole by tanh's slope.

    `dy`, a scalar or one value per row, multiplies the gradient before it is rounded, so a loss scale
    keeps a float16 gradient from vanishing. An ignored row's gradient is 0.

    >>> ops.cross_entropy_grad([[0.0, np.log(3)]], [1], 1.0)
    array([[ 0.25, -0.25]])
    """
    options = (axis, ignore_index, label_smoothing, softcap, z_loss, reduction, True, 1.0, dtype)
    return dispatch_gradient((CROSS_ENTROPY_GRAD, options, device, backend), (logits, labels, weight), dy, out)


@CROSS_ENTROPY_AND_GRAD.public
def cross_entropy_and_grad(
    logits: Input[Like],
    labels: Array,
    axis: int = -1,
    *,
    weight: Array = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    dy: Array = 1.0,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, Like]:
    """`cross_entropy` and `cross_entropy_grad` from one read of the logits.

    `out` and `dtype` are the gradient's. With `out=logits` it needs no memory of their size.

    >>> loss, dlogits = ops.cross_entropy_and_grad([[0.0, np.log(3)]], [1])
    >>> loss.round(4), dlogits
    (np.float64(0.2877), array([[ 0.25, -0.25]]))
    """
    options = (axis, ignore_index, label_smoothing, softcap, z_loss, reduction, True, 1.0, dtype)
    return dispatch_gradient((CROSS_ENTROPY_AND_GRAD, options, device, backend), (logits, labels, weight), dy, out)
