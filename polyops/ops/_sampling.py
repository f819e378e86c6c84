"""Draws a class from each row of logits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from polyops import masks
from polyops.arrays import library_of
from polyops.codegen.selection.formula import SHORT_LIST, SMALL_K
from polyops.core import dtypes, shapes
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import INT64, UINT64, DTypeLike
from polyops.core.errors import ArgumentError, ArgumentTypeError, naming
from polyops.core.problem import Operand, Problem, Role, ValueCheck
from polyops.core.registry import INTERNAL
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Arrays, Axes, Gradient, Op, Options
from polyops.ops._samples import Sample, Sampler
from polyops.ops._sampling_formulas import SampledLogprob, Sampling
from polyops.ops._top_k import selected_axis

_INTEGER_OPTIONS = ("top_k", "seed", "offset")
_PER_ROW = ("temperature", "top_k", "top_p", "min_p", "seed", "offset")  # what may be an array
_NO_ARRAYS = (None,) * len(_PER_ROW)
_DEFAULTS = (1.0, 0, 1.0, 0.0)  # of the first four, which stand in for an array
_PLAIN = frozenset((int, float))


def _temperature(name: str, value: Any, compute: np.dtype) -> float:
    if not (checked := checks.number(name, value)) >= 0:
        raise ArgumentError(f"{name} must be 0 or positive, not {value!r}")
    return checks.positive(name, value, compute) if checked > 0 else 0.0


def _probability(name: str, value: Any, compute: np.dtype) -> float:
    if not 0 <= (checked := checks.number(name, value)) <= 1:
        raise ArgumentError(f"{name} must be from 0 to 1, not {value!r}")
    return checked


def _count(name: str, value: Any, compute: np.dtype) -> int:
    if (checked := shapes.as_integer(value)) is None:
        raise ArgumentTypeError(f"{name} must be an int or None, not {value!r}")
    if checked < 0:
        raise ArgumentError(f"{name} must be positive, or 0 or None for all classes, not {value!r}")
    return min(checked, 2**63 - 1)


_CHECKS: dict[str, Callable[[str, Any, np.dtype], Any]] = {
    "temperature": _temperature,
    "top_k": _count,
    "top_p": _probability,
    "min_p": _probability,
}


def _check_values(values: np.ndarray, name: str, compute: np.dtype) -> None:
    if (given := values[values != 0]).size:  # 0 is always allowed
        for extreme in (given.min(), given.max()):  # either is NaN if any is
            _CHECKS[name](name, extreme.item(), compute)


def _per_row(name: str, operand: Operand, rows: shapes.Shape) -> Operand:
    if operand.shape not in (rows, ()):
        raise ArgumentError(f"{name} has shape {operand.shape}, but must be a scalar or have the rows' shape {rows}")
    if (is_integer := name in _INTEGER_OPTIONS) and operand.dtype not in dtypes.INTEGERS:
        raise ArgumentTypeError(f"{name} has dtype {dtypes.name_of(operand.dtype)}, but must hold integers")
    return replace(operand, name=name, role=Role.ROW, exact=is_integer, keyword=True)


def _problem(
    formula: Any,
    logits: Operand,
    where: Operand | None,
    numbers: Mapping[str, Any],
    arrays: Mapping[str, Operand | None],
) -> Problem:
    """With no results yet. Each option is one of `numbers`, unless it is among the `arrays`."""
    axis, given = selected_axis(logits, -1), {name: one for name, one in arrays.items() if one is not None}
    per_row = [_per_row(name, operand, logits.shape[:-1]) for name, operand in given.items()]
    return Problem(
        formula,
        logits.shape,
        (axis,),
        (replace(logits, name="x"), *checks.mask(where, logits.shape), *per_row),
        (),
        {name: _CHECKS[name](name, value, formula.dtype) for name, value in numbers.items()},
        option_checks=tuple(
            ValueCheck(name, _check_values, (name, formula.dtype)) for name in given if name in _CHECKS
        ),
    )


def _draw(
    logits: Operand,
    where: Operand | None,
    temperatures: Operand | None,
    top_ks: Operand | None,
    top_ps: Operand | None,
    min_ps: Operand | None,
    seed: Operand | None,
    offset: Operand | None,
    /,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> Problem:
    numbers = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    arrays = dict(zip(_PER_ROW, (temperatures, top_ks, top_ps, min_ps, seed, offset), strict=True))
    formula = Sampling(checks.float_dtypes(logits, None)[0], masked=where is not None)
    problem = _problem(formula, logits, where, numbers, arrays)
    k = problem.options["top_k"] if problem.options["top_k"] < problem.length else 0
    has_small_k, has_large_k = (True, True) if top_ks else (1 < k <= SMALL_K, k > SMALL_K)
    has_trials = top_ks is not None or not has_small_k
    has_nucleus = has_trials and (top_ps is not None or problem.options["top_p"] < 1)
    formula = replace(formula, list_size=SHORT_LIST * has_small_k, has_nucleus=has_nucleus)
    return replace(
        problem,
        formula=replace(formula, has_trials=has_trials, has_large_k=has_large_k),
        results=(checks.row_result("ids", logits.shape[:-1], INT64),),
        scalars={"seed": UINT64, "offset": UINT64},
    )


def _logprob(
    logits: Operand, ids: Operand, where: Operand | None, temperatures: Operand | None, /, temperature: float
) -> Problem:
    formula = SampledLogprob(checks.float_dtypes(logits, None)[0], masked=where is not None)
    problem = _problem(formula, logits, where, {"temperature": temperature}, {"temperature": temperatures})
    if not problem.length:
        raise ArgumentError(f"logits of shape {logits.shape} have no class, and so no log-probability")
    inputs = (*problem.inputs, replace(ids, role=Role.ROW, exact=True))
    return replace(problem, inputs=inputs, results=(checks.row_result("logprob", ids.shape, formula.dtype),))


def _logprob_grad(
    logits: Operand,
    ids: Operand,
    where: Operand | None,
    temperatures: Operand | None,
    dlogprob: Operand,
    /,
    temperature: float,
    dtype: DTypeLike,
) -> Problem:
    problem = _logprob(logits, ids, where, temperatures, temperature)
    result = checks.output(logits.shape, checks.float_dtypes(logits, dtype)[1])
    return replace(problem, inputs=(*problem.inputs, checks.per_row(dlogprob, ids.shape)), results=(result,))


def _sample(draw: Sampler) -> Sample:
    rng, rows = draw.rng, draw.rows
    if not draw.options:
        return Sample([draw.x], {"seed": int(rng.integers(2**64, dtype=np.uint64)), "offset": 2**35 - 43})
    per_row = {
        "temperature": rng.choice(np.array([0, 0.5, 1, 1, 2], draw.loss_dtype), rows),
        "top_k": rng.choice(np.array([0, 0, 1, 5, 50, 1000], np.int32), rows),
        "top_p": rng.choice(np.array([0.31, 0.93, 1], draw.loss_dtype), rows),
        "seed": rng.integers(2**63, size=rows),
    }
    keywords = {name: np.asarray(values) for name, values in per_row.items()}
    return Sample([draw.x], keywords | {"min_p": 0.003, "where": draw.mask(), "offset": 7})


SAMPLE = Op("sample", _draw, sample=_sample, axes=Axes.LAST, default_scalars=(0, 0), is_discrete=True)
# A step of its own, so that autograd records it and not the draw.
_LOGPROB_GRAD = Op("sample", _logprob_grad, kernel=INTERNAL, axes=Axes.LAST)
_LOGPROB = Op("sample", _logprob, Gradient(_LOGPROB_GRAD, ("logprob",)), kernel=INTERNAL, axes=Axes.LAST)


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or (hasattr(value, "shape") and not isinstance(value, np.generic))


def _counter(name: str, value: Any) -> tuple[int, Array]:
    """A seed or an offset, as a scalar or else as an array."""
    if isinstance(value, list | tuple):  # NumPy would make floats of a list with ints on both sides of 2**63
        listed = np.array(value, object)
        return 0, np.array([masks.unsigned(name, one) for one in listed.flat], UINT64).reshape(listed.shape)
    return (0, value) if _is_array(value) else (masks.unsigned(name, value), None)


def _separated(logits: Array, options: Options, seed: Any, offset: Any) -> tuple[Options, Arrays, tuple[int, int]]:
    """The options, the arrays that stand for some of them and for the seed and offset, and the call's scalars."""
    (seed, seeds), (offset, offsets) = _counter("seed", seed), _counter("offset", offset)
    arrays = (*[option if _is_array(option) else None for option in options], seeds, offsets)
    for name, array in zip(_PER_ROW, arrays, strict=True):
        if array is not None:
            masks.check_replayable(name, array, logits)
    numbers = [
        option if array is None else default for option, array, default in zip(options, arrays, _DEFAULTS, strict=False)
    ]
    return tuple(numbers), arrays, (seed, offset)


@SAMPLE.public
def sample(
    logits: Input[Like],
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = None,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    where: Array = None,
    seed: Any = None,
    offset: int | Array = 0,
    return_logprob: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
) -> Like | Any:
    """Draws one int64 class for each row of logits, along the last axis, from their softmax.

    `where` (True keeps), `temperature`, `top_k`, `top_p` and `min_p` apply in that order, and equal logits rank by
    the lower index. Temperature 0 is argmax. A row with NaN, or with nothing finite to keep, gives -1.
    Each option, `seed` and `offset` included, is a scalar or has one value per row.

    A row's token depends only on its logits, options, seed and offset, and with a scalar seed on its row number:
    not on the device, the batch or the threads. Advance `offset` for each token, or the draw repeats.
    `return_logprob` also returns the token's log-probability after the temperature and before the filters.

    >>> ops.sample([[0.0, 1.0, 9.0], [5.0, 5.0, -np.inf]], top_k=1, seed=0)
    array([2, 0])
    """
    if seed is None:
        seed = library_of(logits).fresh_seed(logits)
    options, arrays, scalars = (temperature, 0 if top_k is None else top_k, top_p, min_p), _NO_ARRAYS, (seed, offset)
    # Plain numbers skip the checks that would double the time of a call.
    has_plain_counters = type(seed) is type(offset) is int and 0 <= seed | offset < 2**64
    if not (has_plain_counters and _PLAIN.issuperset(map(type, options)) and type(return_logprob) is bool):
        with naming("sample"):
            return_logprob = checks.flag("return_logprob", return_logprob)
            options, arrays, scalars = _separated(logits, options, seed, offset)
    ids = dispatch((SAMPLE, options, device, backend), (logits, where, *arrays), out, scalars)
    if not return_logprob:
        return ids
    return ids, dispatch((_LOGPROB, options[:1], device, backend), (logits, ids, where, arrays[0]))
