"""Runs an op for a function of `polyops.torch`, on the path that `_serving.path_of` chose."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.fx import Proxy

from polyops.core.errors import PolyopsError
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Op, Options
from polyops.torch import _operators
from polyops.torch._errors import as_pytorchs
from polyops.torch._serving import KERNELS

Function = TypeVar("Function", bound=Callable[..., Any])


def run(path: str, op: Op, arrays: Arrays, options: Options, out: Tensor | None = None, scalars: Arrays = ()) -> Any:
    """On the kernels, directly or as an operator."""
    try:
        if path is KERNELS:
            return dispatch((op, options, None, None), arrays, out, scalars)
        return _operators.run(op, arrays, options)
    except PolyopsError as error:
        raise as_pytorchs(error) from error.__cause__


def scripted_as(composite: Callable[..., Any]) -> Callable[[Function], Function]:
    """Has TorchScript compile `composite` in place of the decorated function."""

    def decorate(function: Function) -> Function:
        vars(function)["__prepare_scriptable__"] = lambda: composite
        return function

    return decorate


def as_node(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Records a call whole, where torch.fx could not follow its branches on shapes and dtypes."""
    tracer = next(value.tracer for value in arguments.values() if isinstance(value, Proxy))
    return tracer.create_proxy("call_function", function, (), arguments)
