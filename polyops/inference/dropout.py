"""Dropout, alone and after softmax, and the copy that stands for it outside training."""

from typing import Any

import numpy as np

from polyops import shapes
from polyops.dtypes import INT64, UINT64
from polyops.errors import ArgumentError, ArgumentTypeError
from polyops.inference import checks
from polyops.inference.softmax import masking_options, softmax, softmax_grad
from polyops.problem import ArrayInfo, Operand, Problem, Role
from polyops.shapes import Shape


def checked_ratio(ratio: Any) -> float:
    if not 0 <= (checked := checks.number("ratio", ratio)) < 1:
        raise ArgumentError(f"ratio must be at least 0 and below 1, not {ratio!r}")
    return checked


def _check_mask(name: str, info: ArrayInfo, mask_shape: Shape | None) -> None:
    if mask_shape is not None and info.shape != mask_shape:
        raise ArgumentError(f"{name} has shape {info.shape}, but the mask was drawn for shape {mask_shape}")


def _seeding(seed: ArrayInfo | None, source: int) -> tuple[tuple[Operand, ...], dict[str, np.dtype]]:
    """The seed as an operand if it is an array, and the call's scalars."""
    if seed is None:
        return (), {"seed": UINT64, "offset": UINT64}
    if seed.shape or seed.dtype not in (INT64, UINT64):
        raise ArgumentTypeError(
            f"an array as seed must be a 0-d int64 or uint64, not {seed.dtype} of shape {seed.shape}"
        )
    return (Operand("seed", seed, source, Role.ROW, exact=True, keyword=True),), {"offset": UINT64}


def copy(op: str, x: ArrayInfo, mask_shape: Shape | None, dtype: Any) -> Problem:
    _check_mask("dy", checks.real_array("x", x), mask_shape)
    compute, result = checks.float_dtypes(x, dtype)
    return Problem("copy", x.shape, (), x.dtype, compute, (Operand("x", x, 0),), (checks.output(x.shape, result),))


def dropout(
    op: str, x: ArrayInfo, seed: ArrayInfo | None, ratio: float, mask_shape: Shape | None, dtype: Any
) -> Problem:
    plain = copy(op, x, mask_shape, dtype)
    seeds, scalars = _seeding(seed, 1)
    return Problem(
        op, x.shape, (), x.dtype, plain.compute, plain.inputs + seeds, plain.results, {"ratio": ratio}, scalars
    )


def softmax_alone(op: str, *arguments: Any) -> Problem:
    """softmax_dropout outside training."""
    return softmax("softmax", *arguments)


def softmax_alone_grad(op: str, *arguments: Any) -> Problem:
    return softmax_grad("softmax_grad", *arguments)


def softmax_dropout(
    op: str,
    x: ArrayInfo,
    dy: ArrayInfo | None,
    where: ArrayInfo | None,
    seed: ArrayInfo | None,
    ratio: float,
    mask_shape: Shape | None,
    scale: Any,
    causal: Any,
    dtype: Any,
) -> Problem:
    _check_mask("x", checks.real_array("x", x), mask_shape)
    axes = shapes.canonical_axes(-1, x.shape)
    compute, result = checks.float_dtypes(x, dtype)
    seeds, scalars = _seeding(seed, 3)
    upstream = (checks.same_shape("dy", dy, x.shape, 1),) if op.endswith("_grad") else ()
    inputs = (Operand("x", x, 0), *upstream, *checks.mask(where, x.shape, 2), *seeds)
    options = {"ratio": ratio, **masking_options(x.shape, axes, compute, scale, causal)}
    return Problem(op, x.shape, axes, x.dtype, compute, inputs, (checks.output(x.shape, result),), options, scalars)
