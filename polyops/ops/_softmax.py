"""softmax, log_softmax and their gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from polyops.codegen.formula import Named, Scope, Vectors
from polyops.codegen.simd import LOG2E, exp2, fma
from polyops.core import shapes
from polyops.core.annotations import Algorithm, Input, Like
from polyops.core.dtypes import DTypeLike
from polyops.core.problem import Operand, Problem
from polyops.core.shapes import Axis
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Gradient, Op
from polyops.fusion.traced import unsupported, without_gradient
from polyops.ops._exponential import Exponential, Logarithmic, Masked
from polyops.ops._samples import Sample, Sampler
from polyops.ops._traced import as_float, with_dtype

ALGORITHMS = get_args(Algorithm)


@dataclass(frozen=True)
class Softmax(Exponential):
    reuses_exps = True

    @property
    def sum_count(self) -> int:
        return 1 + self.masked

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return *at.exps, *self.kept_terms(at)

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        return sums[0] * self.exps(row, old, new)[0], *sums[1:]

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        inverse = sums[0].reciprocal() if maxima else 1 / sums[0]  # with no maximum, the sum may be of any size
        return {"inverse": self.unless_empty(row, sums, inverse)}

    def outputs(self, at: Scope) -> Vectors:
        return (self.kept(at, at.exps[0] * at.inverse, 0),)


@dataclass(frozen=True)
class FastSoftmax(Softmax):
    """Subtracts no maximum, and so can overflow."""

    max_count = 0

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        return (exp2(keys[0], row.scale_log2, may_overflow=True),)


@dataclass(frozen=True)
class LogSoftmax(Logarithmic):
    masked_output = -math.inf

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"row_max": maxima[0], "shift": -self.log_total(maxima[0], sums)}

    def outputs(self, at: Scope) -> Vectors:
        return (self.kept(at, fma(at.x - at.row_max, at.scale, at.shift), -math.inf),)


@dataclass(frozen=True)
class SoftmaxGrad(Masked):
    """scale * y * (dy - sum(dy * y))"""

    sum_count = 1

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return (self.kept(at, at.y * at.dy, 0),)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"total": sums[0] * -row.scale}

    def outputs(self, at: Scope) -> Vectors:
        return (self.kept(at, at.y * fma(at.dy, at.scale, at.total), 0),)


@dataclass(frozen=True)
class LogSoftmaxGrad(SoftmaxGrad):
    """scale * (dy - exp(y) * sum(dy))"""

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return (self.kept(at, at.dy, 0),)

    def outputs(self, at: Scope) -> Vectors:
        probability = exp2(at.y, LOG2E, may_overflow=True)
        return (self.kept(at, fma(probability, at.total, at.dy * at.scale), 0),)


def normalisation(
    formula: type[Masked],
    inputs: tuple[Operand, ...],
    mask: Operand | None,
    axis: Axis,
    scale: float,
    causal: bool,
    dtype: DTypeLike,
    **options: Any,
) -> Problem:
    """The problem of an op that takes softmax's keywords, and gives an array like its first input."""
    shape = inputs[0].shape
    axes, (compute, result) = shapes.canonical_axes(axis, shape), checks.float_dtypes(inputs[0], dtype)
    if causal := checks.flag("causal", causal):
        shapes.require_last_axis("causal=True", axes, shape)
    options |= {"scale": checks.positive("scale", scale, compute), "causal": causal}
    inputs = (*(checks.same_shape(one, shape) for one in inputs), *checks.mask(mask, shape))
    return Problem(
        formula(compute, mask is not None, causal), shape, axes, inputs, (checks.output(shape, result),), options
    )


def _softmax(
    x: Operand, where: Operand | None, /, axis: Axis, algorithm: str, scale: float, causal: bool, dtype: DTypeLike
) -> Problem:
    formulas = {"accurate": Softmax, "fast": FastSoftmax, "log": LogSoftmax}
    formula = formulas[checks.choice("algorithm", algorithm, ALGORITHMS)]
    return normalisation(formula, (x,), where, axis, scale, causal, dtype, algorithm=algorithm)


def _softmax_grad(
    y: Operand,
    dy: Operand,
    where: Operand | None,
    /,
    axis: Axis,
    algorithm: str,
    scale: float,
    causal: bool,
    dtype: DTypeLike,
) -> Problem:
    formula = LogSoftmaxGrad if checks.choice("algorithm", algorithm, ALGORITHMS) == "log" else SoftmaxGrad
    return normalisation(formula, (y, dy), where, axis, scale, causal, dtype, algorithm=algorithm)


def _log_softmax(
    x: Operand, where: Operand | None, /, axis: Axis, scale: float, causal: bool, dtype: DTypeLike
) -> Problem:
    return normalisation(LogSoftmax, (x,), where, axis, scale, causal, dtype)


def _log_softmax_grad(
    y: Operand, dy: Operand, where: Operand | None, /, axis: Axis, scale: float, causal: bool, dtype: DTypeLike
) -> Problem:
    return normalisation(LogSoftmaxGrad, (y, dy), where, axis, scale, causal, dtype)


def sample_softmax(draw: Sampler) -> Sample:
    return draw.on_axis(where=draw.mask(), scale=0.7, causal=draw.axis in (-1, len(draw.shape) - 1))


def _sample_grad(draw: Sampler, finish: Callable[[np.ndarray], np.ndarray]) -> Sample:
    sample = sample_softmax(draw)
    x, axes = draw.x.astype(np.float64), shapes.canonical_axes(draw.axis, draw.shape)
    log_y = np.where(sample.keywords.get("where", True), x - np.log(np.exp(x).sum(axes, keepdims=True)), -np.inf)
    return replace(sample, arrays=[np.asarray(finish(log_y)).astype(draw.float_dtype), draw.normal(draw.shape)])


def _shifted(x: Any, mask: Any, axis: Axis, scale: Any, causal: bool) -> Any:
    if causal:
        raise unsupported("causal=True", "pass a mask as where=")
    z = as_float(x) if type(scale) is float and scale == 1 else as_float(x) * scale
    z = z if mask is None else np.where(mask, z, -np.inf)
    return z - without_gradient(z.max(axis, keepdims=True))


def _expand_softmax(x: Any, mask: Any, axis: Axis, algorithm: str, scale: Any, causal: bool, dtype: DTypeLike) -> Any:
    if checks.choice("algorithm", algorithm, ALGORITHMS) == "log":
        return _expand_log_softmax(x, mask, axis, scale, causal, dtype)
    exps = np.exp(_shifted(x, mask, axis, scale, causal))
    y = exps / exps.sum(axis, keepdims=True)
    return with_dtype(y if mask is None else np.where(mask, y, 0), x, dtype)


def _expand_log_softmax(x: Any, mask: Any, axis: Axis, scale: Any, causal: bool, dtype: DTypeLike) -> Any:
    z = _shifted(x, mask, axis, scale, causal)
    y = z - np.log(np.exp(z).sum(axis, keepdims=True))
    return with_dtype(y if mask is None else np.where(mask, y, -np.inf), x, dtype)


SOFTMAX_GRAD = Op("softmax_grad", _softmax_grad, sample=lambda draw: _sample_grad(draw, np.exp))
SOFTMAX = Op("softmax", _softmax, Gradient(SOFTMAX_GRAD), sample_softmax, expand=_expand_softmax)
LOG_SOFTMAX_GRAD = Op("log_softmax_grad", _log_softmax_grad, sample=lambda draw: _sample_grad(draw, np.asarray))
LOG_SOFTMAX = Op("log_softmax", _log_softmax, Gradient(LOG_SOFTMAX_GRAD), sample_softmax, expand=_expand_log_softmax)


@SOFTMAX.public
def softmax(
    x: Input[Like],
    axis: Axis = -1,
    *,
    algorithm: Algorithm = "accurate",
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """exp(z) / sum(exp(z)) over `axis`, for z = scale * (x - max(x)). A tuple of axes is normalised jointly.

    `algorithm` is "accurate"; "fast", which subtracts no maximum and can overflow; or "log", which is
    `log_softmax`. `where` (boolean, broadcast) keeps the elements under True. `causal` keeps column j of
    row i when j <= i + columns - rows, and needs the last axis.

    -inf gives exactly 0. A row holding NaN or +inf, or only -inf, is NaN. What is masked gives 0 and
    affects nothing else, so a row with nothing kept is all zeros.

    >>> ops.softmax([0.0, np.log(3), -np.inf])
    array([0.25, 0.75, 0.  ])
    """
    return dispatch((SOFTMAX, (axis, algorithm, scale, causal, dtype), device, backend), (x, where), out)


@SOFTMAX_GRAD.public
def softmax_grad(
    y: Input[Like],
    dy: Array,
    axis: Axis = -1,
    *,
    algorithm: Algorithm = "accurate",
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """scale * y * (dy - sum(dy * y)), where `y` is the result of `softmax`. It is 0 wherever that masked.

    With `algorithm="log"` it is `log_softmax_grad`.

    >>> ops.softmax_grad([0.25, 0.75], [1.0, 0.0])
    array([ 0.1875, -0.1875])
    """
    return dispatch((SOFTMAX_GRAD, (axis, algorithm, scale, causal, dtype), device, backend), (y, dy, where), out)


@LOG_SOFTMAX.public
def log_softmax(
    x: Input[Like],
    axis: Axis = -1,
    *,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """z - log(sum(exp(z))) over `axis`, for z = scale * (x - max(x)). The keywords are those of `softmax`.

    Results near 0 keep their relative precision. -inf and masked elements give -inf. A row holding NaN or
    +inf, or only -inf, is NaN.

    >>> ops.log_softmax([0.0, -18.0, -18.0]).round(11)
    array([-3.046e-08, -1.800e+01, -1.800e+01])
    """
    return dispatch((LOG_SOFTMAX, (axis, scale, causal, dtype), device, backend), (x, where), out)


@LOG_SOFTMAX_GRAD.public
def log_softmax_grad(
    y: Input[Like],
    dy: Array,
    axis: Axis = -1,
    *,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """scale * (dy - exp(y) * sum(dy)), where `y` is the result of `log_softmax`.

    It is 0 wherever that masked, and `dy` there is left out of the sum.

    >>> ops.log_softmax_grad(np.log([0.25, 0.75]), [1.0, 0.0])
    array([ 0.75, -0.75])
    """
    return dispatch((LOG_SOFTMAX_GRAD, (axis, scale, causal, dtype), device, backend), (y, dy, where), out)
