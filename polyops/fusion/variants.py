"""The ops behind a fused function: one for each way of calling it, and for each value of its fixed arguments."""

import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyops.core import dtypes
from polyops.core.errors import ArgumentError, ArgumentTypeError, StateError
from polyops.core.launches import picker
from polyops.core.problem import Operand, Problem
from polyops.dispatch.op import Gradient, Op
from polyops.fusion import problems
from polyops.fusion.traced import unsupported
from polyops.fusion.tracing import Float, Graph, trace
from polyops.fusion.watches import Watches

# An op has a fixed list of arrays, but how many upstream gradients there are is known only from a trace.
MOST_RESULTS = 16
_RESULTS = tuple(f"y{position}_" for position in range(MOST_RESULTS))
_FIXED = (type(None), int, str, tuple, type, np.dtype, np.integer, np.bool_, enum.Enum)


def is_float(kind: type) -> bool:
    return issubclass(kind, float | np.floating)


def is_fixed(kind: type) -> bool:
    return issubclass(kind, _FIXED)


class _Given(NamedTuple):
    """Stands for an argument while a call is bound to the parameters."""

    position: int


class Form:
    """One way of calling a function: the arguments' types, and the keywords of the last ones.

    A call's values are its arguments in that order, followed by `defaults`.
    """

    def __init__(self, function: Callable[..., Any], kinds: Sequence[type], keywords: Sequence[str]) -> None:
        signature, count = inspect.signature(function, follow_wrapped=False), len(kinds) - len(keywords)
        given = list(map(_Given, range(len(kinds))))
        try:
            bound = signature.bind(*given[:count], **dict(zip(keywords, given[count:], strict=True)))
        except TypeError as error:
            raise ArgumentTypeError(str(error)) from None
        bound.apply_defaults()
        ordered = [one.name for one in signature.parameters.values() if one.kind <= one.POSITIONAL_OR_KEYWORD]
        self._positional = [ordered[i] if i < len(ordered) else f"argument{i}" for i in range(len(bound.args))]
        arguments = dict(zip(self._positional, bound.args, strict=True)) | bound.kwargs
        defaults = {name: value for name, value in arguments.items() if not isinstance(value, _Given)}
        self.function, self.defaults = function, tuple(defaults.values())
        self.positions = {
            name: len(kinds) + list(defaults).index(name) if name in defaults else value.position
            for name, value in arguments.items()
        }
        kind_of = {name: [*kinds, *map(type, self.defaults)][at] for name, at in self.positions.items()}
        self.floats = {
            name: None if kind is float else np.dtype(kind) for name, kind in kind_of.items() if is_float(kind)
        }
        # Any other default is captured, and is watched as a global is.
        others = [name for name in arguments if name not in self.floats]
        self.fixed = [name for name in others if name in defaults or is_fixed(kind_of[name])]
        self.arrays = [name for name in others if name not in self.fixed]
        if not self.arrays:
            raise ArgumentTypeError("at least one argument must be an array")
        self.pick_arrays, self.pick_floats, self.pick_given_fixed = (
            picker([self.positions[name] for name in names])
            for names in (self.arrays, self.floats, [name for name in self.fixed if name not in defaults])
        )
        self.variants: dict[Any, Variant] = {}

    def call(self, /, **arguments: Any) -> Any:
        return self.function(*[arguments.pop(name) for name in self._positional], **arguments)


def _with_signature(infer: Callable[..., Problem], arrays: dict[str, Any], options: dict[str, Any]) -> Any:
    """An `Op` learns its arrays and options from the names and annotations of its `infer`."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, arrays), (inspect.Parameter.POSITIONAL_OR_KEYWORD, options)
    parameters = [inspect.Parameter(name, kind, annotation=group[name]) for kind, group in kinds for name in group]

    def function(*arguments: Any) -> Problem:
        return infer(dict(zip((*arrays, *options), arguments, strict=True)))

    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _holds_only_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_holds_only_fixed, value))
    return is_fixed(type(value)) or is_float(type(value))


class Variant:
    """The op of a form with these values of its fixed arguments, for as long as nothing captured changes."""

    def __init__(self, name: str, form: Form, values: Sequence[Any], watches: Watches) -> None:
        if not _holds_only_fixed(form.pick_given_fixed(values)):
            raise unsupported("a tuple that holds arrays or other objects", "pass each as an argument")
        self._form, self._watches = form, watches
        self._fixed = {name: values[form.positions[name]] for name in form.fixed}
        self.returns_tuple = False  # known once it has been traced
        arrays, options = dict.fromkeys(form.arrays, Operand), dict.fromkeys(form.floats, float) | {"dtype": Any}
        upstream = {f"d{result}": Operand | None for result in _RESULTS}
        # The option `dy` is how many upstream gradients `Fused.grad` was given.
        infer_gradient = _with_signature(self._infer_gradient, arrays | upstream, options | {"wanted": str, "dy": int})
        self.gradient_op = Op(name, infer_gradient, kernel=f"{name}_grad")
        gradient = Gradient(self.gradient_op, _RESULTS, {"dy": None}, arrays={array: array for array in form.arrays})
        self.op = Op(name, _with_signature(self._infer, arrays, options), gradient)

    def _traced(self, given: dict[str, Any]) -> tuple[Graph, dict[str, Any]]:
        """The graph, and the options that a plug-in's kernel gets."""
        if self._watches.have_changed():
            raise StateError("a value that the function captured changed between the call and its gradient")
        form = self._form
        arguments = {name: given[name] for name in form.arrays}
        arguments |= {name: Float(given[name], dtype) for name, dtype in form.floats.items()}
        try:
            graph = trace(form.function, arguments | self._fixed, form.call)
        finally:
            self._watches.renew()  # the function may itself have changed something, such as a count of its calls
        if len(graph.results) > MOST_RESULTS:
            raise unsupported(f"a tuple of more than {MOST_RESULTS} results")
        self.returns_tuple = graph.returns_tuple
        plain = {name: value for name, value in self._fixed.items() if _holds_only_fixed(value)}
        return graph, {name: given[name] for name in form.floats} | plain

    def _infer(self, given: dict[str, Any]) -> Problem:
        graph, options = self._traced(given)
        return problems.forward(graph, [given["dtype"]] * len(graph.results), options)

    def _infer_gradient(self, given: dict[str, Any]) -> Problem:
        graph, options = self._traced(given)
        upstream = [given[f"d{result}"] for result in _RESULTS]
        floats = [name for name, operand in graph.inputs.items() if operand.dtype in dtypes.FLOATS]
        if given["dy"] not in (None, len(graph.results)):
            raise ArgumentError(
                f"dy must be a tuple with an array or None for each of the {len(graph.results)} results"
            )
        if not floats:
            raise ArgumentTypeError("no argument is an array of floats, so there is no gradient")
        names = given["wanted"].split(",") if given["wanted"] else floats
        return problems.gradient(graph, upstream, names, [given["dtype"]] * len(names), options)
