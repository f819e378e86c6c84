"""swiglu and its gradient."""

from typing import Any

from polyops.core.annotations import Input, Like
from polyops.core.dtypes import DTypeLike
from polyops.core.problem import Operand, Problem
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Axes, Gradient, Op
from polyops.fusion.traced import expit
from polyops.ops import _traced
from polyops.ops._samples import Sample, Sampler
from polyops.ops._traced import as_float, with_dtype


def _gated(gate: Any, up: Any, dtype: DTypeLike = None) -> Any:
    return with_dtype(as_float(gate) * expit(as_float(gate)) * up, gate, dtype)


def _swiglu(gate: Operand, up: Operand, /, dtype: DTypeLike) -> Problem:
    return _traced.forward(_gated, gate=gate, up=checks.same_shape(up, gate.shape), dtype=dtype)


def _swiglu_grad(gate: Operand, up: Operand, dy: Operand, /, wanted: str, dtype: DTypeLike) -> Problem:
    return _traced.gradient(_gated, [dy], wanted, dtype, gate=gate, up=checks.same_shape(up, gate.shape))


def _sample_grad(draw: Sampler) -> Sample:
    return Sample([draw.x.astype(draw.float_dtype), draw.normal(draw.shape), draw.normal(draw.shape)])


SWIGLU_GRAD = Op("swiglu_grad", _swiglu_grad, sample=_sample_grad, axes=Axes.LAST)
SWIGLU = Op(
    "swiglu",
    _swiglu,
    Gradient(SWIGLU_GRAD, arrays={"gate": "gate", "up": "up"}),
    lambda draw: Sample([draw.x, draw.normal(draw.shape)]),
    Axes.LAST,
    expand=_gated,
)


@SWIGLU.public
def swiglu(
    gate: Input[Like],
    up: Array,
    *,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """silu(gate) * up, where silu(g) = g / (1 + exp(-g)). The two have one shape, and may be halves of one array.

    A gate of -inf gives NaN, as in PyTorch.

    >>> ops.swiglu([0.0, 50.0], [3.0, 2.0])
    array([  0., 100.])
    """
    return dispatch((SWIGLU, (dtype,), device, backend), (gate, up), out)


@SWIGLU_GRAD.public
def swiglu_grad(
    gate: Input[Like],
    up: Array,
    dy: Array,
    *,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> tuple[Like, Like]:
    """(dgate, dup) for `swiglu`.

    >>> ops.swiglu_grad([0.0], [3.0], [1.0])
    (array([1.5]), array([0.]))
    """
    return dispatch((SWIGLU_GRAD, ("gate,up", dtype), device, backend), (gate, up, dy), out)
