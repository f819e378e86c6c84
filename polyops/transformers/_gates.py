"""Recognises `activation(gate) * up` in a module's own code, and rewrites that code to call one kernel.

Code without branches is run once on `torch.fx` proxies, the module itself among them. The graph then stands for the
code whatever the module holds, so adapters, hooks and attributes that come later are followed.
"""

import dis
import functools
import inspect
import operator
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from polyops.torch._serving import kernels_serve
from polyops.transformers import _activations, _probes
from polyops.transformers._activations import Activation
from polyops.transformers._parts import LeftAlone, Methods, is_watched, stock_class

_METHODS = ("forward", "_apply_gate")  # the second gates the experts of a mixture
_ACTIVATION_NAME = re.compile("silu|gelu|swish|^act(_|$|ivation)")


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


def _obstacle(function: Any) -> str:
    """Why proxies might not show all that the function does. A test such as `is None` would pass one unnoticed."""
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return "is decorated or nested"
    for one in dis.get_instructions(function):
        if one.opcode in dis.hasjrel or one.opname == "IS_OP":
            return "has a branch"
        is_method = one.opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_in_place = one.argval.endswith("_") if is_method else one.opname == "BINARY_OP" and "=" in one.argrepr
        if is_in_place or one.opname.startswith(("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE")):
            return "changes something in place"
        if one.opname == "LOAD_GLOBAL":
            found = function.__globals__.get(one.argval)
            if not isinstance(found, types.ModuleType) or found.__name__.partition(".")[0] != "torch":
                return f"calls {one.argval}"
    is_plain = all(one.kind is one.POSITIONAL_OR_KEYWORD for one in inspect.signature(function).parameters.values())
    return "" if is_plain else "has keyword-only or variable parameters"


def _graph(function: Any) -> fx.Graph | None:
    if _obstacle(function):
        return None
    _, *names = inspect.signature(function).parameters
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    try:
        result = function(*(fx.Proxy(graph.placeholder(name), tracer) for name in ("self", *names)))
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


def _gating(activation: Activation, probed: Any) -> Callable[..., Tensor]:
    """`probed` was shown to compute the activation. It is a function, or the class of a module."""

    def is_skippable(activate: Any) -> bool:
        if stock_class(activate) is not probed:
            return activate is probed
        return not is_watched(activate) and _probes.still_has(activate, activation.settings)

    def gated(activate: Any, gate: Any, up: Any) -> Tensor:
        if kernels_serve(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype) and is_skippable(activate):
            return activation.gated(gate, up)
        return activate(gate) * up

    return gated


@dataclass(frozen=True)
class Gate:
    method: str
    position: int  # among the method's products
    activation: Activation
    probed: Any

    def __str__(self) -> str:
        return f"{self.activation.name} gate"

    def methods(self, stock: Any) -> Methods:
        function = getattr(stock, self.method)
        graph = _graph(function)
        assert graph is not None
        found, gated = list(_products(graph))[self.position], _gating(self.activation, self.probed)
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


def _activation_of(module: nn.Module, product: _Product) -> tuple[Activation | None, Any]:
    """What the product's activation computes, and what was probed to show that."""
    if product.attribute is None:
        activation = _function_activation(product)
        return activation, activation and activation.function
    activate = getattr(module, product.attribute, None)
    if isinstance(activate, nn.Module):
        return _activations.computed_by(activate), stock_class(activate)
    return _activations.matching(activate) if inspect.isfunction(activate) or inspect.isbuiltin(
        activate
    ) else None, activate


def _may_gate(function: Any) -> bool:
    """Whether the code names an activation and multiplies, so that a reader would wonder why it was left alone."""
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    multiplies = any(one.argrepr in ("*", "*=") for one in dis.get_instructions(function))
    return multiplies and any(map(_ACTIVATION_NAME.search, function.__code__.co_names))


def recognise(module: nn.Module) -> Gate | None:
    functions = {method: getattr(stock_class(module), method, None) for method in _METHODS}
    for method, function in functions.items():
        for position, product in enumerate(_products_in(function)):
            activation, probed = _activation_of(module, product)
            if activation:
                return Gate(method, position, activation, probed)
    for function in filter(_may_gate, reversed(functions.values())):
        if obstacle := _obstacle(function):
            raise LeftAlone(f"its gate, since its code {obstacle}, which a trace could miss")
        raise LeftAlone("it has no SiLU or GELU whose only use is to multiply another tensor")
    return None
