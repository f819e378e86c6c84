"""Runs a function on traced values, and describes what it computed."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import polyops.fusion.functions  # noqa: F401, it gives traced values their methods
from polyops.core.errors import ArgumentError, PolyopsError
from polyops.core.problem import ArrayInfo, Constant, Operand, half_names
from polyops.core.shapes import Shape
from polyops.fusion.axes import Dims
from polyops.fusion.elementwise import register_dtype
from polyops.fusion.graph import REDUCTIONS, Node, apply, in_order
from polyops.fusion.traced import Number, Traced, Tracer, unsupported


class Float(NamedTuple):
    """An argument that the kernel takes at each call. One of NumPy's scalars has a dtype of its own."""

    value: Any
    dtype: np.dtype | None = None


class Result(NamedTuple):
    operand: Operand
    nodes: tuple[Node, ...]  # one, or one for each half


@dataclass(frozen=True)
class Graph:
    """A traced call. Its operands have `dims`, but no roles yet."""

    shape: Shape
    reduced: Shape | None  # None if the function has no reductions, so that any axes may serve as its rows
    inputs: Mapping[str, Operand]  # by parameter
    results: tuple[Result, ...]
    constants: Mapping[str, Constant]
    returns_tuple: bool


def leaves(operand: Operand) -> tuple[Node, ...]:
    return tuple(Node("element", (), register_dtype(operand.dtype), name) for name in half_names(operand))


def span(operand: Operand) -> set[int]:
    """The problem's axes that it has."""
    return {axis for axis in operand.dims or () if axis is not None}


def _in_halves(roots: Sequence[Node], inputs: Sequence[Operand], reduces_halves: bool) -> list[tuple[Node, ...]]:
    """Each value that spans the halved axis becomes two, so that no later pass meets a slice or a concatenation."""
    operands, new = {operand.name: leaves(operand) for operand in inputs}, dict[Node, tuple[Node, ...]]()
    for node in in_order(roots):
        args = [new[arg] for arg in node.args]
        count = max(map(len, args), default=1)
        if node.op == "element":
            new[node] = operands[node.label]
        elif node.op == "half":
            new[node] = (args[0][int(node.label)],)
        elif node.op == "join":
            new[node] = args[0] + args[1]
        elif node.op in REDUCTIONS and count == 2 and reduces_halves:
            # A maximum keeps both arguments, since all its ties must get equal shares of the gradient.
            new[node] = (node.with_args(args[0] if node.op == "max" else [apply("add", *args[0])]),)
        else:
            new[node] = tuple(node.with_args([arg[half % len(arg)] for arg in args]) for half in range(count))
    return [new[root] for root in roots]


def _described(tracer: Tracer, arrays: Mapping[str, tuple[Operand, Dims]], returned: Any) -> Graph:
    variables, listed = tracer.variables, returned if isinstance(returned, tuple) else (returned,)
    if not listed or not all(isinstance(value, Traced) for value in listed):
        raise unsupported("a result that is not computed from the arguments", "return an array, or a tuple of them")
    values = [tracer.lift(value) for value in listed]
    nodes = in_order(value.node for value in values)
    read = {node.label for node in nodes if node.op == "element"}
    used = [dims for operand, dims in arrays.values() if operand.name in read]
    if not any(node.op in REDUCTIONS for node in nodes):
        variables.reduced = ()
    axes = variables.problem_axes(used, [value.dims for value in values])
    reduced = tuple(sorted(map(axes.index, variables.span(variables.reduced))))

    def placed(operand: Operand, dims: Dims) -> Operand:
        if not set(variables.span(dims)) <= set(axes):  # nothing reads it
            return operand
        own = tuple(None if variable is None else axes.index(variables.axis(variable)) for variable in dims)
        halved = next((axis for axis, variable in zip(own, dims, strict=True) if variables.is_halved(variable)), None)
        return replace(operand, dims=own, halved=halved)

    inputs, results = {name: placed(*pair) for name, pair in arrays.items()}, []
    for position, value in enumerate(values):
        info = ArrayInfo.contiguous(variables.shape(value.dims), value.own_dtype)
        results.append(placed(Operand(f"result{position}", info), value.dims))
    shape = variables.shape(tuple(axes))
    for result in results:
        missing = {axis for axis, size in enumerate(shape) if axis not in span(result) and size != 1}
        reduced = reduced or tuple(sorted(missing))  # with no reductions, a row is whatever a result takes for one
        if missing and missing != {axis for axis in reduced if shape[axis] != 1}:
            raise ArgumentError(f"a result of shape {result.shape} has a value neither per element nor per row")
    reduces_halves = variables.half_axis in variables.span(variables.reduced)
    halves = _in_halves([value.node for value in values], list(inputs.values()), reduces_halves)
    described = tuple(map(Result, results, halves))
    return Graph(
        shape,
        reduced if reduced or variables.has_reduced_one else None,
        inputs,
        described,
        tracer.constants,
        isinstance(returned, tuple),
    )


def place_of(error: BaseException, function: Callable[..., Any]) -> str:
    """The user's line that raised it, or else the function's first."""
    places = [
        (frame.f_code.co_filename, line, frame.f_globals) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if code := getattr(function, "__code__", None):
        places.insert(0, (code.co_filename, code.co_firstlineno, function.__globals__))
    for file, line, names in reversed(places):
        if names.get("__name__", "").partition(".")[0] not in ("polyops", "numpy", "scipy"):
            text = traceback.FrameSummary(file, line, "").line
            return f'\n  File "{file}", line {line}' + (f"\n    {text}" if text else "")
    return ""


def trace(function: Callable[..., Any], arguments: Mapping[str, Any], call: Callable[..., Any] | None = None) -> Graph:
    """`arguments` are `Operand`s, `Float`s and fixed values. `call(**arguments)` runs the function, if it is given."""
    tracer, given, arrays = Tracer(), dict(arguments), dict[str, tuple[Operand, Dims]]()
    for name, argument in arguments.items():
        if isinstance(argument, Operand):
            # A kernel is then the same whatever its parameters are called.
            operand = argument if argument.keyword else replace(argument, name=f"input{len(arrays)}")
            arrays[name] = operand, (dims := tracer.variables.for_shape(operand.shape))
            given[name] = Traced(tracer, leaves(operand)[0], dims, operand.dtype)
            given[name].is_shared = True
        elif isinstance(argument, Float):
            given[name] = number = Number(tracer, name, argument.value, float)
            if argument.dtype is not None:
                given[name] = Traced(tracer, number.node_as(argument.dtype), (), argument.dtype)
    try:
        return _described(tracer, arrays, (call or function)(**given))
    except PolyopsError as error:
        raise type(error)(f"{error}{place_of(error, function)}").with_traceback(error.__traceback__) from None
