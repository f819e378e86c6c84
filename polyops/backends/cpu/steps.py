"""Steps that the CPU kernels share. A row here may be one row, or a row per lane."""

from typing import Any

from numba import extending, njit
from numba.core import datamodel

from polyops.backends.cpu import machine
from polyops.backends.cpu.job import CpuJob
from polyops.backends.cpu.sizes import LINE_BYTES
from polyops.backends.job import State, add
from polyops.dtypes import BOOL, UINT8
from polyops.formulas.base import Sums
from polyops.formulas.stages import wide
from polyops.lanes import Value, Values, constant
from polyops.lanes.bridge import flatten, step_decorator, unflatten
from polyops.shapes import ceil_div

step = step_decorator(extending, datamodel.models)
inlined = njit(inline="always")  # for a loop that kernels share


@step
def lanes(job: CpuJob) -> Value:
    return constant(job.lanes)


@step
def is_peaked(job: CpuJob) -> Value:
    return constant(job.formula.peaked, BOOL)


@step
def has_sums(job: CpuJob) -> Value:
    return constant(job.formula.sum_count > 0, BOOL)


@step
def has_output(job: CpuJob) -> Value:
    return constant(job.out is not None, BOOL)


@step
def identity(job: CpuJob) -> State:
    return job.identity(job.lanes)


@step
def plus(job: CpuJob, first: Sums, second: Sums) -> Sums:
    return add(first, second)


def widened(sums: Sums) -> Sums:
    return tuple(value.astype(wide(value.dtype)) for value in sums)


@step
def widen(job: CpuJob, sums: Sums) -> Sums:
    return widened(sums)


@step
def finish(job: CpuJob, row: Values, peak: Value, sums: Sums) -> Values:
    summary = job.summarise(row, (peak, sums))
    job.write_results(summary)
    return summary


def raised_peak(job: CpuJob, row: Values, column: Value, peak: Value) -> Value:
    return job.formula.higher(job.key(job.at(row, column)), peak) if job.formula.peaked else peak


raise_peak = step(raised_peak)


def weighed_terms(job: CpuJob, at: Values, peak: Value, weight_address: Value) -> Sums:
    """An element's terms. Its weight is kept for the output pass, if there is room."""
    if not job.formula.sum_count:
        return ()
    terms = job.terms(at, peak)
    if job.spec.keeps_weights:
        machine.store(weight_address, at.weight)
    return terms


def kept_weight(job: CpuJob, weight_address: Value) -> dict[str, Value]:
    return {"weight": machine.load(job.formula.dtype, weight_address, job.lanes)} if job.spec.keeps_weights else {}


def from_lane(job: CpuJob, first_lane: Value) -> Value:
    return constant(range(job.lanes), job.formula.dtype) >= first_lane.astype(job.formula.dtype)


def _fields(address: Value, like: Any) -> list[tuple[Value, Value]]:
    fields, offset = [], 0
    for leaf in flatten(like)[0]:
        fields.append((address + offset, leaf))
        offset += _field_bytes(leaf)
    return fields


def _field_bytes(leaf: Value) -> int:
    return ceil_div(leaf.dtype.itemsize * leaf.lanes, 8) * 8


def bytes_of(values: Any) -> int:
    """What `store` takes, in whole cache lines."""
    return ceil_div(sum(map(_field_bytes, flatten(values)[0])), LINE_BYTES) * LINE_BYTES


def store(address: Value, values: Any) -> None:
    for field, leaf in _fields(address, values):
        machine.store(field, leaf.astype(UINT8) if leaf.dtype == BOOL else leaf)


def loaded(address: Value, like: Any) -> Any:
    leaves = (
        machine.load(UINT8 if leaf.dtype == BOOL else leaf.dtype, field, leaf.lanes).astype(leaf.dtype).llvm
        for field, leaf in _fields(address, like)
    )
    return unflatten(flatten(like)[1], leaves)


@step
def size_of(job: CpuJob, values: Any) -> Value:
    return constant(bytes_of(values))


@step
def keep(job: CpuJob, address: Value, values: Any) -> None:
    store(address, values)


@step
def recall(job: CpuJob, address: Value, like: Any) -> Any:
    return loaded(address, like)


def output_bits(job: CpuJob, summary: Values, column: Value, weight_address: Value) -> Value:
    return job.output(Values(job.at(summary, column), **kept_weight(job, weight_address)))
