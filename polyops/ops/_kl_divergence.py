"""The Kullback-Leibler and Jensen-Shannon divergences between two sets of logits, and their gradient."""

from dataclasses import replace
from typing import Any

import numpy as np

from polyops.codegen.formula import Formula
from polyops.core import dtypes, shapes
from polyops.core.annotations import Input, Like, Reduction
from polyops.core.dtypes import DTypeLike
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.core.problem import Operand, Problem, Role
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Call, Infos
from polyops.ops import _loss_steps
from polyops.ops._kl_formulas import JensenShannon, KullbackLeibler, Normalisers
from polyops.ops._labels import class_axis
from polyops.ops._logits import cap_option
from polyops.ops._loss_steps import Counting, dispatch_gradient
from polyops.ops._samples import Sample, Sampler


def _formula(compute: np.dtype, beta: float, capped: bool, target_capped: bool) -> Formula:
    if 0 < beta < 1:
        first = Normalisers(compute, capped, target_capped)
        return JensenShannon(compute, capped, target_capped, earlier_rounds=(first,))
    return KullbackLeibler(compute, capped, target_capped, is_reverse=beta > 0)


def _loss(
    logits: Operand,
    target_logits: Operand,
    row_mask: Operand | None,
    /,
    axis: int,
    beta: float,
    temperature: float,
    softcap: float | None,
    target_softcap: float | None,
    reduction: str,
    dtype: DTypeLike,
) -> Problem:
    axes, (compute, _) = (class_axis(logits.shape, axis),), checks.float_dtypes(logits, None)
    if not 0 <= (checked_beta := checks.number("beta", beta)) <= 1:
        raise ArgumentError(f"beta must be between 0 and 1, not {beta!r}")
    temperature = checks.positive("temperature", temperature, compute)
    options = {"beta": checked_beta, "temperature": temperature}
    options |= cap_option("softcap", softcap, compute, temperature)
    options |= cap_option("target_softcap", target_softcap, compute, temperature)
    inputs = [replace(logits, name="x"), replace(checks.same_shape(target_logits, logits.shape), name="target_x")]
    if row_mask is not None:
        if row_mask.dtype != dtypes.BOOL:
            found = dtypes.name_of(row_mask.dtype)
            raise ArgumentTypeError(f"row_mask has dtype {found}, but must be boolean (True keeps)")
        row_mask = checks.same_shape(row_mask, shapes.reduced_shape(logits.shape, axes))
        inputs.append(replace(row_mask, role=Role.ROW, exact=True, keyword=True))
    formula = _formula(compute, checked_beta, softcap is not None, target_softcap is not None)
    problem = Problem(formula, logits.shape, axes, tuple(inputs), (), options)
    return _loss_steps.with_loss_result(problem, reduction, dtype)


def _gradient(
    logits: Operand,
    target_logits: Operand,
    row_mask: Operand | None,
    dy: Operand | None,
    divisor: Operand | None,
    /,
    axis: int,
    beta: float,
    temperature: float,
    softcap: float | None,
    target_softcap: float | None,
    reduction: str,
    mean_over: float,
    dtype: DTypeLike,
    *,
    with_loss: bool,
) -> Problem:
    """`divisor` and `mean_over` are for the steps of a mean to pass. Other callers pass None and 1.0."""
    problem = _loss(logits, target_logits, row_mask, axis, beta, temperature, softcap, target_softcap, reduction, None)
    if row_mask is None:
        problem = _loss_steps.over_every_row(problem, mean_over)
    divides = reduction == "mean" and row_mask is not None
    return _loss_steps.with_gradient_result(problem, dy, divisor, divides, dtype, with_loss)


def _counting(call: Call, infos: Infos) -> Counting | None:
    """The mask counts as labels of which 0 is ignored."""
    return None if infos[2] is None else Counting(labels=2, weight=None, ignore_index=0)


def _sample(draw: Sampler) -> Sample:
    """No one call has every kernel's options, so the rank chooses among them."""
    target, row_mask = (3 * draw.normal(draw.shape)).astype(draw.float_dtype), draw.rng.random(draw.rows) < 0.8
    variant = {"beta": 1.0, "target_softcap": 9.0} if len(draw.shape) > 2 else {"beta": 0.3, "softcap": 7.0}
    return draw.on_axis(np.asarray(target), temperature=1.3, row_mask=np.asarray(row_mask), reduction="none", **variant)


KL_DIVERGENCE, KL_DIVERGENCE_GRAD, KL_DIVERGENCE_AND_GRAD = _loss_steps.loss_ops(
    "kl_divergence", _loss, _gradient, _counting, _sample, backward_options={}
)


@KL_DIVERGENCE.public
def kl_divergence(
    logits: Input[Like],
    target_logits: Array,
    axis: int = -1,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    row_mask: Array = None,
    reduction: Reduction = "mean",
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """KL(p, q) = sum(p * log(p / q)), for p = softmax(target_logits) and q = softmax(logits).

    `beta=1` gives KL(q, p). Between 0 and 1 it gives beta * KL(p, m) + (1 - beta) * KL(q, m), for
    m = beta * p + (1 - beta) * q; the two ends are special cases, and not its limits. Each side is capped as in
    `cross_entropy`, and then divided by `temperature`. The result has no factor of the temperature's square.

    A class of probability 0 adds 0. `row_mask` keeps the rows that are True, and a mean is over those. Other rows
    give 0, and so does a mean over no rows. Losses of 16-bit logits are float32.

    >>> ops.kl_divergence([[0.0, np.log(3)]], [[0.0, 0.0]]).round(4)
    np.float64(0.1438)
    """
    options = (axis, beta, temperature, softcap, target_softcap, reduction, dtype)
    return dispatch((KL_DIVERGENCE, options, device, backend), (logits, target_logits, row_mask), out)


@KL_DIVERGENCE_GRAD.public
def kl_divergence_grad(
    logits: Input[Like],
    target_logits: Array,
    dy: Array,
    axis: int = -1,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    row_mask: Array = None,
    reduction: Reduction = "mean",
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """The gradient of `kl_divergence` by `logits`. With `beta=0` and no cap, it is dy * (q - p) / temperature.

    `dy`, a scalar or one value per row, multiplies the gradient before it is rounded. A masked row's gradient is 0.

    >>> ops.kl_divergence_grad([[0.0, np.log(3)]], [[0.0, 0.0]], 1.0)
    array([[-0.25,  0.25]])
    """
    options = (axis, beta, temperature, softcap, target_softcap, reduction, 1.0, dtype)
    return dispatch_gradient((KL_DIVERGENCE_GRAD, options, device, backend), (logits, target_logits, row_mask), dy, out)


@KL_DIVERGENCE_AND_GRAD.public
def kl_divergence_and_grad(
    logits: Input[Like],
    target_logits: Array,
    axis: int = -1,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    row_mask: Array = None,
    reduction: Reduction = "mean",
    dy: Array = 1.0,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, Like]:
    """`kl_divergence` and `kl_divergence_grad` from one read of both sets of logits.

    `out` and `dtype` are the gradient's. With `out=logits` it needs no memory of their size.

    >>> loss, dlogits = ops.kl_divergence_and_grad([[0.0, np.log(3)]], [[0.0, 0.0]])
    >>> loss.round(4), dlogits
    (np.float64(0.1438), array([[-0.25,  0.25]]))
    """
    options = (axis, beta, temperature, softcap, target_softcap, reduction, 1.0, dtype)
    call = (KL_DIVERGENCE_AND_GRAD, options, device, backend)
    return dispatch_gradient(call, (logits, target_logits, row_mask), dy, out)
