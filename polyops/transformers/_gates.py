"""Recognises `activation(gate) * up` in a module's own code, and rewrites that code to call one kernel.

Code without branches is run once on `torch.fx` proxies, the module itself among them. The graph then stands for the
code whatever the module holds, so adapters, hooks and attributes that come later are followed.
"""

import dis
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from polyops.torch._serving import kernels_serve
from polyops.transformers import _activations
from polyops.transformers._activations import Activation
from polyops.transformers._parts import LeftAlone, Methods, is_watched, stock_class

_METHODS = ("forward", "_apply_gate")  # the second gates the experts of a mixture


class _Product(NamedTuple):
    """An activation whose result has no other use than as a factor of one product."""

    activated: fx.Node
    product: fx.Node

    @property
    def attribute(self) -> str | None:
        """The module's attribute that is called, or None if a function is."""
        return str(self.activated.target) if self.activated.op == "call_method" else None

    @property
    def gate(self) -> Any:
        return self.activated.args[-1]

    @property
    def up(self) -> Any:
        return next(factor for factor in self.product.args if factor is not self.activated)

    def function(self, gate: Tensor) -> Tensor:
        assert callable(self.activated.target)
        return self.activated.target(gate, **self.activated.kwargs)


def _is_straight(function: Any) -> bool:
    """Whether it has no branch and calls only PyTorch. A test such as `is None` would pass a proxy unnoticed."""
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return False
    for instruction in dis.get_instructions(function):
        if instruction.opcode in dis.hasjrel or instruction.opname.startswith(("IS_OP", "STORE_ATTR", "STORE_GLOBAL")):
            return False
        if instruction.opname == "LOAD_GLOBAL":
            found = function.__globals__.get(instruction.argval)
            if not isinstance(found, types.ModuleType) or found.__name__.partition(".")[0] != "torch":
                return False
    return all(one.kind is one.POSITIONAL_OR_KEYWORD for one in inspect.signature(function).parameters.values())


def _graph(function: Any) -> fx.Graph | None:
    if not _is_straight(function):
        return None
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    try:
        result = function(
            *(fx.Proxy(graph.placeholder(name), tracer) for name in inspect.signature(function).parameters)
        )
        graph.output(tracer.create_arg(result))
    except (fx.proxy.TraceError, TypeError, NotImplementedError):
        return None
    return graph


def _products(graph: fx.Graph) -> Iterator[_Product]:
    nodes = list(graph.nodes)
    for position, node in enumerate(nodes):
        is_attribute = node.op == "call_method" and node.args[0] is nodes[0] and len(node.args) == 2 and not node.kwargs
        is_function = node.op == "call_function" and len(node.args) == len(node.all_input_nodes) == 1
        if not (is_attribute or is_function) or len(node.users) != 1:
            continue
        (product,) = node.users
        # The activation moves down to the product, so nothing on the way may write to its input.
        between = nodes[position + 1 : nodes.index(product)]
        is_left_unchanged = all(node.args[-1] not in other.all_input_nodes for other in between)
        if product.target is operator.mul and len(product.all_input_nodes) == 2 and is_left_unchanged:
            yield _Product(node, product)


@functools.cache
def _products_in(function: Any) -> list[_Product]:
    graph = _graph(function)
    return list(_products(graph)) if graph else []


def _gating(activation: Activation, probed_class: type | None) -> Callable[..., Tensor]:
    """`probed_class` is that of the module which was shown to compute the activation, or None if a function was."""

    def gated(activate: Any, gate: Any, up: Any) -> Tensor:
        is_served = kernels_serve(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
        if is_served and (probed_class is None or (stock_class(activate) is probed_class and not is_watched(activate))):
            return activation.gated(gate, up)
        return activate(gate) * up

    return gated


@dataclass(frozen=True)
class Gate:
    method: str
    position: int  # among the method's products
    activation: Activation
    probed_class: type | None

    def __str__(self) -> str:
        return f"{self.activation.name} gate"

    def methods(self, stock: Any) -> Methods:
        function = getattr(stock, self.method)
        graph = _graph(function)
        assert graph is not None
        found, gated = list(_products(graph))[self.position], _gating(self.activation, self.probed_class)
        with graph.inserting_before(found.product):
            if found.attribute:
                activate = graph.call_function(getattr, (found.activated.args[0], found.attribute))
                call = graph.call_function(gated, (activate, found.gate, found.up))
            else:
                call = graph.call_function(_applied(gated, self.activation.function), (found.gate, found.up))
        found.product.replace_all_uses_with(call)
        graph.erase_node(found.product)
        graph.erase_node(found.activated)
        rewritten = type(fx.GraphModule({}, graph)).forward
        rewritten.__defaults__ = function.__defaults__
        return {self.method: functools.update_wrapper(rewritten, function)}


def _applied(gated: Callable[..., Tensor], function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def gated_by_function(gate: Tensor, up: Tensor) -> Tensor:
        return gated(function, gate, up)

    return gated_by_function


@functools.cache
def _function_activation(product: _Product) -> Activation | None:
    return _activations.matching(product.function)


def recognise(module: nn.Module) -> Gate | None:
    stock = stock_class(module)
    for method in _METHODS:
        for position, product in enumerate(_products_in(getattr(stock, method, None))):
            if product.attribute is None:
                activation, probed_class = _function_activation(product), None
            elif isinstance(child := getattr(module, product.attribute, None), nn.Module):
                activation, probed_class = _activations.computed_by(child), stock_class(child)
            else:
                continue
            if activation:
                return Gate(method, position, activation, probed_class)
    if any(word in stock.__name__.lower() for word in ("mlp", "gatedact", "experts")):
        is_read = any(_graph(getattr(stock, method, None)) for method in _METHODS)
        raise LeftAlone(
            "it has no SiLU or GELU whose only use is to multiply another tensor"
            if is_read
            else "its code has branches or calls helpers, so no one trace shows what it computes"
        )
    return None
