"""Dropout, alone and after softmax, and the gradients. No mask is stored: a gradient draws the pattern again."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyops import masks
from polyops.codegen import philox
from polyops.codegen.formula import Formula, Index, IndexKind, Named, Scope, Vectors
from polyops.codegen.simd import Ramp, Value, fma, where
from polyops.core import shapes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import INT64, UINT64, DTypeLike
from polyops.core.errors import ArgumentTypeError
from polyops.core.problem import Operand, Problem, Role
from polyops.core.registry import INTERNAL
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Axes, Gradient, Op
from polyops.masks import DropoutMask
from polyops.ops._samples import Sample, Sampler
from polyops.ops._softmax import SOFTMAX, Softmax, normalisation, sample_softmax


@dataclass(frozen=True)
class Dropping(Formula):
    draws = True

    def constants(self, problem: Problem) -> dict[str, Any]:
        ratio = problem.options["ratio"]
        return {**super().constants(problem), "threshold": math.floor(ratio * 2**32), "boost": 1 / (1 - ratio)}

    def indices(self, problem: Problem) -> dict[str, Index]:
        position = Index(shapes.contiguous_strides(problem.shape, 1), scalar="offset", kind=IndexKind.COUNTER)
        return {**super().indices(problem), "position": position}

    def random_mask(self, row: Scope, counter: Ramp | Value) -> Value:
        return philox.keeps(counter, row.seed, row.threshold)

    def dropped(self, at: Scope, value: Value) -> Value:
        return where(at.random_mask(), value, 0)


@dataclass(frozen=True)
class Dropout(Dropping):
    """The forward op, and also its gradient."""

    def outputs(self, at: Scope) -> Vectors:
        return (self.dropped(at, at.x * at.boost),)


@dataclass(frozen=True)
class Copy(Formula):
    """Dropout outside training."""

    def outputs(self, at: Scope) -> Vectors:
        return (at.x,)


@dataclass(frozen=True)
class SoftmaxDropout(Dropping, Softmax):
    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        return {"inverse": super().finish(row, maxima, sums)["inverse"] * row.boost}

    def outputs(self, at: Scope) -> Vectors:
        return (self.dropped(at, *super().outputs(at)),)


@dataclass(frozen=True)
class SoftmaxDropoutGrad(Dropping, Softmax):
    """scale * p * (g - sum(g * p)), for p = softmax(x) and g = dropout(dy)"""

    @property
    def sum_count(self) -> int:
        return 2 + self.masked

    def upstream(self, at: Scope) -> Value:
        return self.kept(at, self.dropped(at, at.dy), 0)

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return *at.exps, at.exps[0] * self.upstream(at), *self.kept_terms(at)

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        (factor,) = self.exps(row, old, new)
        return sums[0] * factor, sums[1] * factor, *sums[2:]

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        inverse = super().finish(row, maxima, sums)["inverse"]
        factor = inverse * row.boost * row.scale
        return {"factor": factor, "shift": -(sums[1] * inverse * factor)}

    def outputs(self, at: Scope) -> Vectors:
        return (self.kept(at, at.exps[0] * fma(self.upstream(at), at.factor, at.shift), 0),)


def _seeded(problem: Problem, seed: Operand | None) -> Problem:
    """With the seed as an operand if it is an array, and else as one of the call's scalars."""
    if seed is None:
        return replace(problem, scalars={"seed": UINT64, "offset": UINT64})
    if seed.shape or seed.dtype not in (INT64, UINT64):
        raise ArgumentTypeError(
            f"an array as seed must be a 0-d int64 or uint64, not {seed.dtype} of shape {seed.shape}"
        )
    seed = replace(seed, role=Role.ROW, exact=True, keyword=True)
    return replace(problem, inputs=(*problem.inputs, seed), scalars={"offset": UINT64})


def _copy(x: Operand, /, dtype: DTypeLike) -> Problem:
    compute, result = checks.float_dtypes(x, dtype)
    return Problem(Copy(compute), x.shape, (), (replace(x, name="x"),), (checks.output(x.shape, result),))


def _dropout(x: Operand, seed: Operand | None, /, ratio: float, dtype: DTypeLike) -> Problem:
    plain = _copy(x, dtype)
    return _seeded(replace(plain, formula=Dropout(plain.compute), options={"ratio": ratio}), seed)


def _softmax_dropout(
    x: Operand,
    where: Operand | None,
    seed: Operand | None,
    /,
    ratio: float,
    scale: float,
    causal: bool,
    dtype: DTypeLike,
) -> Problem:
    return _seeded(normalisation(SoftmaxDropout, (x,), where, -1, scale, causal, dtype, ratio=ratio), seed)


def _softmax_dropout_grad(
    x: Operand,
    dy: Operand,
    where: Operand | None,
    seed: Operand | None,
    /,
    ratio: float,
    scale: float,
    causal: bool,
    dtype: DTypeLike,
) -> Problem:
    return _seeded(normalisation(SoftmaxDropoutGrad, (x, dy), where, -1, scale, causal, dtype, ratio=ratio), seed)


def _sample(draw: Sampler) -> Sample:
    seed = int(draw.rng.integers(2**64, dtype=np.uint64))
    return Sample([draw.x], pattern={"ratio": 0.3, "seed": seed, "offset": (2**35 - 43) * draw.options})


def _sample_fused(draw: Sampler, *arrays: np.ndarray) -> Sample:
    keywords = {name: value for name, value in sample_softmax(draw).keywords.items() if name != "axis"}
    return replace(_sample(draw), arrays=[draw.x, *arrays], keywords=keywords)


DROPOUT_GRAD = Op("dropout_grad", _dropout, sample=_sample, arrays=("dy", "seed"))
DROPOUT_GRAD.gradient = Gradient(DROPOUT_GRAD)  # it is its own gradient, to any order
DROPOUT = Op("dropout", _dropout, Gradient(DROPOUT_GRAD), _sample)
SOFTMAX_DROPOUT_GRAD = Op(
    "softmax_dropout_grad",
    _softmax_dropout_grad,
    None,
    lambda draw: _sample_fused(draw, draw.normal(draw.shape)),
    Axes.LAST,
)
SOFTMAX_DROPOUT = Op("softmax_dropout", _softmax_dropout, Gradient(SOFTMAX_DROPOUT_GRAD), _sample_fused, Axes.LAST)

for _op in (DROPOUT, DROPOUT_GRAD, SOFTMAX_DROPOUT, SOFTMAX_DROPOUT_GRAD):
    _op.default_scalars = (0,)  # the offset

# What they are outside training.
COPY_GRAD = Op("dropout_grad", _copy, kernel=INTERNAL, arrays=("dy",))
COPY_GRAD.gradient = Gradient(COPY_GRAD)
_COPY = Op("dropout", _copy, Gradient(COPY_GRAD), kernel=INTERNAL)
_SOFTMAX_ALONE = replace(SOFTMAX, name="softmax_dropout", kernel=SOFTMAX.name)


def _apply(op: Op, copy: Op, x: Array, mask: DropoutMask, device: Any, backend: Any, out: Array, dtype: Any) -> Array:
    if not mask.training:
        return dispatch((copy, (dtype,), device, backend), (x,), out)
    seed_array, scalars = mask.kernel_arguments()
    return dispatch((op, (mask.ratio, dtype), device, backend), (x, seed_array), out, scalars)


@DROPOUT.public
def dropout(
    x: Input[Like],
    ratio: float = 0.5,
    *,
    seed: Any = None,
    offset: int = 0,
    training: bool = True,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, DropoutMask]:
    """Sets each element to exactly 0 with probability `ratio`, and scales the rest by 1 / (1 - ratio).

    Returns the result and the mask that `dropout_grad` needs. An element's fate depends only on `seed`,
    `ratio`, and `offset` plus its C-order index: not on the device, dtype, layout or thread count.
    `seed` is an int below 2**64, a 0-d int64 array that is read when the kernel runs, or None for a fresh
    one. `training=False` copies. `backend="cudnn"` has a pattern of its own, and takes no `offset`.

    >>> y, mask = ops.dropout(np.ones(6), 0.5, seed=0)
    >>> y
    array([2., 0., 2., 2., 2., 2.])
    """
    mask = masks.draw("dropout", x, ratio, seed, offset, training, backend)
    y = _apply(DROPOUT, _COPY, x, mask, device, backend, out, dtype)
    mask.shape = tuple(y.shape)
    return y, mask


@DROPOUT_GRAD.public
def dropout_grad(
    dy: Input[Like],
    mask: DropoutMask,
    *,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """dy / (1 - ratio) where `dropout` kept the element, and exactly 0 where it did not.

    The mask records the ratio, the pattern and whether cuDNN drew it.

    >>> y, mask = ops.dropout(np.ones(6), 0.5, seed=0)
    >>> ops.dropout_grad(np.full(6, 3.0), mask)
    array([6., 0., 6., 6., 6., 6.])
    """
    backend = masks.check_for_gradient("dropout_grad", mask, "dy", dy, backend)
    return _apply(DROPOUT_GRAD, COPY_GRAD, dy, mask, device, backend, out, dtype)


@SOFTMAX_DROPOUT.public
def softmax_dropout(
    x: Input[Like],
    ratio: float,
    *,
    seed: Any = None,
    offset: int = 0,
    training: bool = True,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, DropoutMask]:
    """`dropout(softmax(x))` along the last axis in one pass, with the pattern that `dropout` gives this seed.

    Returns the result and the mask. The keywords and the edge cases are those of the two ops.

    >>> ops.softmax_dropout(np.zeros(4), 0.5, seed=0)[0]
    array([0.5, 0. , 0.5, 0.5])
    """
    mask = masks.draw("softmax_dropout", x, ratio, seed, offset, training, None)
    if mask.training:
        seed_array, scalars = mask.kernel_arguments()
        call = (SOFTMAX_DROPOUT, (mask.ratio, scale, causal, dtype), device, backend)
        y = dispatch(call, (x, where, seed_array), out, scalars)
    else:
        y = dispatch((_SOFTMAX_ALONE, (-1, "accurate", scale, causal, dtype), device, backend), (x, where), out)
    mask.shape = tuple(y.shape)
    return y, mask


@SOFTMAX_DROPOUT_GRAD.public
def softmax_dropout_grad(
    x: Input[Like],
    dy: Array,
    mask: DropoutMask,
    *,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """`softmax_grad(softmax(x), dropout_grad(dy, mask))` in one pass. `x` is the forward op's input.

    It is 0 for masked elements, and for a row with nothing kept.

    >>> y, mask = ops.softmax_dropout(np.zeros(4), 0.5, seed=0)
    >>> ops.softmax_dropout_grad(np.zeros(4), np.ones(4), mask)
    array([ 0.125, -0.375,  0.125,  0.125])
    """
    backend = masks.check_for_gradient("softmax_dropout_grad", mask, "x", x, backend)
    seed_array, scalars = mask.kernel_arguments()
    call = (SOFTMAX_DROPOUT_GRAD, (mask.ratio if mask.training else 0.0, scale, causal, dtype), device, backend)
    return dispatch(call, (x, dy, where, seed_array), out, scalars)
