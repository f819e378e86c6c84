"""Runs an op that is written in NumPy, as a fused function is, in PyTorch's own operations."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from polyops.arrays import with_axes
from polyops.core import registry
from polyops.core.problem import Operand, half_names
from polyops.dispatch.op import Arrays, Call, Infos
from polyops.dispatch.planning import infos_of
from polyops.fusion.graph import REDUCTIONS, Node, in_order
from polyops.fusion.tracing import Graph, Result, trace
from polyops.torch._operands import torch_dtype

# Any other operation of a trace has the same name in PyTorch.
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    "exact_divide": torch.divide,
    "expit": torch.sigmoid,
    "invert": operator.invert,
    "left_shift": operator.lshift,
    "power": torch.pow,
    "right_shift": operator.rshift,
}


def _by_name(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls a fused function, given its arguments under the names that its op has for them."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    positional = [arguments.pop(one.name, one.default) for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    while (name := f"argument{len(positional)}") in arguments:
        positional.append(arguments.pop(name))
    return function(*positional, **arguments)


def _graph(call: Call, infos: Infos) -> Graph:
    op = call.op
    operands = {name: info and Operand(name, info) for name, info in zip(op.arrays, infos, strict=True)}
    if expand := op.expand:
        return trace(lambda **traced: expand(*traced.values(), *call.options), operands)
    function, options = registry.FUSED[op.name].__wrapped__, op.problem(infos, call.options).options
    return trace(lambda **traced: _by_name(function, **traced, **options), operands)


def _leaves(graph: Graph, operand: Operand, tensor: Tensor) -> dict[str, Tensor]:
    """The tensor or its halves, with all the axes of the problem."""
    if operand.dims is None:  # nothing reads it
        return {}
    halves = [tensor] if operand.halved is None else tensor.tensor_split(2, operand.dims.index(operand.halved))
    placed = (with_axes(half, operand.dims, range(len(graph.shape))) for half in halves)
    return dict(zip(half_names(operand), placed, strict=True))


def _computed(graph: Graph, node: Node, args: list[Tensor]) -> Tensor:
    if node.op in REDUCTIONS:
        assert graph.reduced
        shape = [size if axis in graph.reduced else -1 for axis, size in enumerate(graph.shape)]
        whole = torch.cat(torch.broadcast_tensors(*(arg.expand(shape) for arg in args)), graph.reduced[0])
        return (torch.sum if node.op == "sum" else torch.amax)(whole, graph.reduced, keepdim=True)
    if node.op == "without_gradient":
        # A mean is marked so because its first derivative cancels. Its second does not.
        return args[0].detach() if node.is_element or node.args[0].op == "max" else args[0]
    if node.op == "round":
        return args[0].to(getattr(torch, node.label))
    return args[0] if node.op == "cast" else (_RENAMED.get(node.op) or getattr(torch, node.op))(*args)


def _stored(graph: Graph, result: Result, halves: list[Tensor]) -> Tensor:
    operand, dims = result.operand, result.operand.dims or ()
    halves = [with_axes(half, range(len(graph.shape)), dims) for half in halves]
    shape = [1 if axis is None else graph.shape[axis] for axis in dims]
    halves = [half.expand(shape) for half in halves]
    return halves[0] if operand.halved is None else torch.cat(halves, dims.index(operand.halved))


def replayed(call: Call, arrays: Arrays) -> tuple[Tensor, ...]:
    """The call's results, before 16-bit floats are rounded."""
    graph, tensors = _graph(call, infos_of(arrays)), dict(zip(call.op.arrays, arrays, strict=True))
    leaves, values = dict[str, Tensor](), dict[Node, Tensor]()
    for name, operand in graph.inputs.items():
        leaves |= _leaves(graph, operand, tensors[name])
    for node in in_order(node for result in graph.results for node in result.nodes):
        dtype = torch_dtype(node.dtype)
        if node.op == "element":
            value = leaves[node.label]
        elif node.op in ("literal", "constant"):
            number = node.number if node.op == "literal" else graph.constants[node.label].value
            value = torch.full((1,) * len(graph.shape), number, dtype=dtype, device=arrays[0].device)
        else:
            value = _computed(graph, node, [values[arg] for arg in node.args])
        values[node] = value.to(dtype)
    return tuple(_stored(graph, result, [values[node] for node in result.nodes]) for result in graph.results)
