"""What the losses with a `reduction` share: their results, their upstream gradient, their steps and their ops.

Each has three arrays. Its gradient ops have `dy` and `divisor` after those, and the option `mean_over`.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from polyops.codegen.formula import Scope
from polyops.codegen.simd import Value, constant, where
from polyops.core import shapes
from polyops.core.annotations import Reduction
from polyops.core.dtypes import FLOAT32, FLOAT64, DTypeLike
from polyops.core.errors import ArgumentError
from polyops.core.problem import ArrayInfo, Operand, Problem, Role
from polyops.core.symbolic import larger, per_shape
from polyops.dispatch import checks
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Array, Arrays, Axes, Call, Gradient, Infos, Op, Plan, PlanStep
from polyops.ops._loss_totals import DIVISOR, TOTAL
from polyops.ops._samples import Sample, Sampler, sample_and_grad, sample_grad

_NUMBERS = (float, int, np.floating)
_SCALAR = ArrayInfo((), (), FLOAT64)


class Counting(NamedTuple):
    """How a mean finds its divisor from the call's arrays: it adds the weights of the labels that are not ignored."""

    labels: int  # positions among the arrays
    weight: int | None
    ignore_index: int


def _counted(counting: Counting | None, arrays: Any) -> tuple[Any, Any]:
    if counting is None:
        return None, None
    return arrays[counting.labels], None if counting.weight is None else arrays[counting.weight]


def with_loss_result(problem: Problem, reduction: str, dtype: DTypeLike) -> Problem:
    is_per_row = checks.choice("reduction", reduction, get_args(Reduction)) == "none"
    rows = shapes.reduced_shape(problem.shape, problem.axes) if is_per_row else ()
    loss = checks.row_result("loss", rows, checks.chosen_dtype(dtype, problem.formula.dtype, [FLOAT32]))
    return replace(problem, results=(loss,))


def with_gradient_result(
    problem: Problem, dy: Operand | None, divisor: Operand | None, divides: bool, dtype: DTypeLike, with_loss: bool
) -> Problem:
    """Without `dy` as an array, the kernel takes it as a scalar. `divides` says that the call is a counted mean."""
    inputs, scalars = problem.inputs, {} if dy else {"dy": problem.compute}
    if dy:
        inputs += (replace(checks.per_row(dy, shapes.reduced_shape(problem.shape, problem.axes)), keyword=True),)
    if divisor or divides:  # a kernel that cannot take it must not be chosen for a mean
        inputs += (replace(divisor or Operand("divisor", _SCALAR), role=Role.ROW, keyword=True),)
    gradient = checks.output(problem.shape, checks.float_dtypes(inputs[0], dtype)[1])
    return replace(problem, inputs=inputs, results=(*problem.results * with_loss, gradient), scalars=scalars)


def over_every_row(problem: Problem, mean_over: float) -> Problem:
    """For a gradient that leaves no row out, so that a mean's divisor is known without a kernel."""
    return replace(problem, options={**problem.options, "mean_over": mean_over})


def upstream_constants(problem: Problem) -> dict[str, Any]:
    return {"share": 1 / problem.options["mean_over"]} if "mean_over" in problem.options else {}


def upstream(row: Scope, dtype: np.dtype) -> Value:
    """The gradient of this row's loss."""
    dy = row.dy if "dy" in row else constant(1, dtype)
    if "divisor" in row:
        return where(row.divisor == 0, 0, dy * (1 / row.divisor))
    return dy * row.share if "share" in row else dy


def _in_steps(
    counting_of: Callable[[Call, Infos], Counting | None],
    call: Call,
    infos: Infos,
    plan_step: PlanStep,
    with_loss: bool,
    with_gradient: bool,
) -> Plan | None:
    """A reduced loss: the divisor that a mean's gradient needs, then the rows, and then the total of their losses.

    `counting_of` gives None for a call whose mean is over every row.
    """
    if call.option("reduction") == "none":
        return None
    # `dtype` and `out` are the gradient's if there is one, and else the total's.
    gradient_dtype, total_dtype = (call.option("dtype"), None) if with_gradient else (None, call.option("dtype"))
    rows, is_mean = call.with_options(reduction="none", dtype=gradient_dtype), call.option("reduction") == "mean"
    problem, counting = call.op.problem(infos, rows.options), counting_of(call, infos) if is_mean else None
    ignore_index, mean_over = counting.ignore_index if counting else 0, 1.0
    if is_mean and not counting:
        mean_over = 1.0 * larger(math.prod(shapes.reduced_shape(problem.shape, problem.axes)), 1)
        rows = rows.with_options(mean_over=mean_over) if with_gradient else rows

    counted, divisor, total = _counted(counting, infos), None, None
    if with_gradient and counting:
        divisor, infos = plan_step(Call(DIVISOR, (ignore_index,)), counted, False), (*infos[:4], _SCALAR)
    if with_loss:
        adding = Call(TOTAL, (ignore_index, mean_over, total_dtype))
        total = plan_step(adding, (problem.results[0].info, *counted), not with_gradient)
    return _run_steps(divisor, plan_step(rows, infos, with_gradient), total, counting, with_gradient)


@per_shape
def _run_steps(divisor: Any, rows: Plan, total: Any, counting: Counting | None, with_gradient: bool) -> Plan:
    def loss(arrays: Arrays, out: Array, scalars: Arrays) -> Array:
        return total((rows(arrays, None, ()), *_counted(counting, arrays)), out, ())

    def gradient(arrays: Arrays, out: Array, scalars: Arrays) -> Any:
        counted = _counted(counting, arrays)
        results = rows((*arrays[:4], divisor and divisor(counted, None, ())), out, scalars)
        return (total((results[0], *counted), None, ()), results[1]) if total else results

    return gradient if with_gradient else loss


def loss_ops(
    name: str,
    infer_loss: Callable[..., Problem],
    infer_gradient: Callable[..., Problem],
    counting_of: Callable[[Call, Infos], Counting | None],
    sample: Callable[[Sampler], Sample],
    backward_options: Mapping[str, Any],
) -> tuple[Op, Op, Op]:
    """A loss, its `_grad` and its `_and_grad`. `infer_gradient` tells the last two apart by the keyword `with_loss`."""

    def gradient_op(suffix: str, with_loss: bool, sample_of: Callable[..., Sample]) -> Op:
        compose = functools.partial(_in_steps, counting_of, with_loss=with_loss, with_gradient=True)
        infer = functools.partial(infer_gradient, with_loss=with_loss)
        return Op(name + suffix, infer, sample=functools.partial(sample_of, sample), axes=Axes.ONE, compose=compose)

    gradient, both = gradient_op("_grad", False, sample_grad), gradient_op("_and_grad", True, sample_and_grad)
    compose = functools.partial(_in_steps, counting_of, with_loss=True, with_gradient=False)
    backward = Gradient(gradient, options={**backward_options, "mean_over": 1.0}, with_loss=both)
    loss = Op(name, infer_loss, backward, sample, Axes.ONE, compose=compose)
    return loss, gradient, both


def dispatch_gradient(call: tuple[Any, ...], arrays: Arrays, dy: Array, out: Array) -> Any:
    """A `dy` that is a plain number reaches the kernel as a scalar, which no GPU need be sent."""
    if dy is None:
        raise ArgumentError(f"{call[0].name}: dy must be a scalar or one value per row, not None")
    if isinstance(dy, _NUMBERS) and abs(dy if isinstance(dy, int) else float(dy)) < 1e38:
        return dispatch(call, (*arrays, None, None), out, (float(dy),))
    return dispatch(call, (*arrays, dy, None), out)
