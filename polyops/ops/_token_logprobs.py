"""A token's log-probability, its row's entropy, and their gradient."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyops.codegen.formula import Named, Scope, Vectors
from polyops.codegen.simd import LOG2E, Value, fma, log1p, maximum
from polyops.core.annotations import Input, Like
from polyops.core.dtypes import FLOAT32, DTypeLike
from polyops.core.problem import Operand, Problem, Role, ValueCheck
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Arrays, Axes, Gradient, Op, Options
from polyops.ops._labels import LabelledRows, labelled_rows, sample_labels
from polyops.ops._logits import cap_option
from polyops.ops._samples import Sample, Sampler


@dataclass(frozen=True)
class TokenLogprobs(LabelledRows):
    """Entropy adds the sum of each exponential times its base-2 logarithm."""

    entropy: bool = False

    @property
    def sum_count(self) -> int:
        return 2 + self.entropy

    @property
    def prefers_kept_exps(self) -> bool:
        return self.capped and not self.entropy

    def log2_exp(self, row: Scope, key: Value, row_max: Value) -> Value:
        """It is kept finite, so that a probability of 0 adds 0 to the entropy."""
        return maximum(self.gap(row, key, row_max) * self.scale_log2(row), 2 * np.finfo(self.dtype).minexp)

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        terms = super().terms(at, maxima)
        return (*terms, self.exp(at, maxima[0]) * self.log2_exp(at, at.x, maxima[0])) if self.entropy else terms

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        rescaled = super().rescale(row, sums, old, new)
        if not self.entropy:
            return rescaled
        rest, ties, logs = sums
        return *rescaled[:2], fma(rest + ties, self.log2_exp(row, *old, *new), logs) * self.exps(row, old, new)[0]

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        top = self.value(row, maxima[0])
        excess = self.excess(top, sums)
        log_total, inverse = log1p(excess), (excess + 1).reciprocal()
        logprob = fma(self.value(row, row.gathered) - top, self.scale(row), -log_total)
        results = {"logprob": self.for_label(row, logprob)}
        if "dlogprob" in row:
            on_label = self.for_label(row, row.dlogprob * self.inverse_temperature(row))
            results |= {"on_label": on_label, "factor": -(on_label * inverse), "at_top": on_label * inverse * excess}
            results["label_slope"] = self.slope(row, row.gathered)
        if self.entropy:
            mean_log2 = sums[2] * inverse
            results |= {"entropy": self.for_label(row, fma(mean_log2, -1 / LOG2E, log_total)), "row_max": maxima[0]}
            if "dentropy" in row:
                results["slope"] = row.dentropy * self.inverse_temperature(row) * inverse * (-1 / LOG2E)
                results |= {name: fma(-results["slope"], mean_log2, results[name]) for name in ("factor", "at_top")}
        return results

    def outputs(self, at: Scope) -> Vectors:
        factor = fma(self.log2_exp(at, at.x, at.row_max), at.slope, at.factor) if self.entropy else at.factor
        return (self.with_label(at, at.exps[0] * factor),)


def _check_temperatures(temperatures: np.ndarray, compute: np.dtype) -> None:
    for extreme in (temperatures.min(), temperatures.max()) if temperatures.size else ():  # either is NaN if any is
        checks.positive("temperature", float(extreme), compute)


def _logprobs(
    logits: Operand,
    ids: Operand,
    temperatures: Operand | None,
    /,
    temperature: float,
    softcap: float | None,
    ignore_index: int,
    return_entropy: bool,
    dtype: DTypeLike,
) -> Problem:
    (compute, _), entropy = checks.float_dtypes(logits, None), checks.flag("return_entropy", return_entropy)
    formula = TokenLogprobs(compute, capped=softcap is not None, has_temperatures=bool(temperatures), entropy=entropy)
    problem = labelled_rows(formula, logits, ids, -1, ignore_index)
    temperature = checks.positive("temperature", temperature, compute)
    options = {**problem.options, "temperature": temperature, **cap_option("softcap", softcap, compute, temperature)}
    if temperatures:
        checks.same_shape(replace(temperatures, name="temperature"), ids.shape)
        inputs = (*problem.inputs, replace(temperatures, role=Role.ROW, keyword=True))
        check = ValueCheck("temperatures", _check_temperatures, (compute,))
        problem = replace(problem, inputs=inputs, option_checks=(check,))
    dtype = checks.chosen_dtype(dtype, compute, [FLOAT32])
    entropies = [checks.row_result("entropy", ids.shape, dtype, keyword=True)] * entropy
    return replace(problem, results=(checks.row_result("logprob", ids.shape, dtype), *entropies), options=options)


def _gradient(
    logits: Operand,
    ids: Operand,
    temperatures: Operand | None,
    dlogprob: Operand,
    dentropy: Operand | None,
    /,
    temperature: float,
    softcap: float | None,
    ignore_index: int,
    dtype: DTypeLike,
) -> Problem:
    problem = _logprobs(logits, ids, temperatures, temperature, softcap, ignore_index, dentropy is not None, None)
    inputs = (*problem.inputs, checks.per_row(dlogprob, ids.shape))
    if dentropy is not None:
        inputs += (replace(checks.per_row(dentropy, ids.shape), keyword=True),)
    return replace(
        problem, inputs=inputs, results=(checks.output(logits.shape, checks.float_dtypes(logits, dtype)[1]),)
    )


def _sample_options(draw: Sampler) -> dict[str, Any]:
    """No one call has every kernel's options, so the rank chooses among them."""
    if len(draw.shape) > 2:
        return {"temperature": draw.rng.uniform(0.7, 2, draw.rows).astype(draw.loss_dtype)}
    return {"temperature": 1.3, "softcap": 7.0}


def _sample(draw: Sampler) -> Sample:
    keywords = _sample_options(draw) | {"return_entropy": True} if draw.options else {}
    return Sample([draw.x, sample_labels(draw)], keywords)


def _sample_grad(draw: Sampler) -> Sample:
    upstream = [draw.upstream() for _ in range(1 + draw.options)]
    return Sample([draw.x, sample_labels(draw), *upstream], _sample_options(draw) if draw.options else {})


TOKEN_LOGPROBS_GRAD = Op("token_logprobs_grad", _gradient, sample=_sample_grad, axes=Axes.LAST)
TOKEN_LOGPROBS = Op(
    "token_logprobs", _logprobs, Gradient(TOKEN_LOGPROBS_GRAD, ("logprob", "entropy")), _sample, Axes.LAST
)


def call_of(
    logits: Array,
    ids: Array,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    dtype: Any = None,
) -> tuple[Options, Arrays]:
    """The options and arrays of `TOKEN_LOGPROBS`. A temperature with axes is an array, and any other an option."""
    if type(temperature) is not float and (
        isinstance(temperature, (list, tuple)) or getattr(temperature, "ndim", 0) > 0
    ):
        return (1.0, softcap, ignore_index, return_entropy, dtype), (logits, ids, temperature)
    return (temperature, softcap, ignore_index, return_entropy, dtype), (logits, ids, None)


@TOKEN_LOGPROBS.public
def token_logprobs(
    logits: Input[Like],
    ids: Array,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like | Any:
    """log_softmax(logits / temperature) at `ids` on the last axis, from one read of the logits.

    With `return_entropy` it returns that and each row's entropy, -sum(p * log p), in which a probability of
    0 counts as 0. Results of 16-bit logits are float32. An ignored row gives 0 for both. An id out of range
    raises if the ids are on the host; on a GPU its row is NaN.

    `softcap=c` first replaces the logits by c * tanh(logits / c). `temperature` is a number, or an array of the
    ids' shape. A temperature in it that is not finite and positive is treated as an id out of range is.

    >>> logprob, entropy = ops.token_logprobs([[0.0, 0.0, -np.inf]], [1], return_entropy=True)
    >>> logprob.round(6), entropy.round(6)
    (array([-0.693147]), array([0.693147]))
    """
    options, arrays = call_of(logits, ids, temperature, softcap, ignore_index, return_entropy, dtype)
    return dispatch((TOKEN_LOGPROBS, options, device, backend), arrays, out)


@TOKEN_LOGPROBS_GRAD.public
def token_logprobs_grad(
    logits: Input[Like],
    ids: Array,
    dlogprob: Array,
    dentropy: Array = None,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Like:
    """(dlogprob * (onehot(ids) - p) - dentropy * p * (log p + entropy)) / temperature, times a `softcap`'s slope.

    `dlogprob` and `dentropy` are scalars or one value per row, and multiply before rounding. An ignored
    row's gradient is 0. `return_entropy` is accepted, as the forward op's keywords are, and changes nothing.

    >>> ops.token_logprobs_grad([[0.0, np.log(3)]], [1], [1.0])
    array([[-0.25,  0.25]])
    """
    (temperature, *_), arrays = call_of(logits, ids, temperature)
    call = (TOKEN_LOGPROBS_GRAD, (temperature, softcap, ignore_index, dtype), device, backend)
    return dispatch(call, (*arrays, dlogprob, dentropy), out)
