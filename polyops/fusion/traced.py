"""What a fused function is given in place of its arrays and floats. NumPy hands every operation on them back to us."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from polyops.core import dtypes, shapes
from polyops.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.core.problem import Constant
from polyops.fusion import elementwise, reductions
from polyops.fusion.axes import Dims, Variables
from polyops.fusion.elementwise import Kind, register_dtype
from polyops.fusion.graph import Node, apply, cast, literal, select


def unsupported(what: str, cure: str = "") -> ArgumentTypeError:
    return ArgumentTypeError(f"{what} is not supported in a fused function{': ' * bool(cure)}{cure}")


class _NoSuchAttribute(ArgumentTypeError, AttributeError):
    """`hasattr` must still work."""


class Tracer:
    """What the values of one run of a function share."""

    def __init__(self) -> None:
        self.variables = Variables()
        self.constants: dict[str, Constant] = {}
        self._names: dict[tuple[str, np.dtype], str] = {}

    def constant(self, expression: str, value: Any, dtype: np.dtype) -> Node:
        """A number that the kernel takes at each call. Equal values stay apart, since they may differ next time."""
        name = self._names.setdefault((expression, dtype), f"constant{len(self._names)}")
        if dtype.kind == "f":
            largest, value = float(np.finfo(dtype).max), value * 1.0
            value = math.inf if value > largest else -math.inf if value < -largest else value
        self.constants[name] = Constant(dtype, value)
        return Node("constant", (), dtype, name)

    def count(self, dims: Dims) -> "Number":
        roots = [self.variables.root(variable) for variable in dims if variable is not None]
        return Number(self, f"count{roots}", math.prod(map(self.variables.size, roots)), int)

    def lift(self, value: Any) -> "Traced":
        if isinstance(value, Traced):
            if value.tracer is not self:
                raise unsupported("a value that was kept from another call")
            return value
        if isinstance(value, np.generic | np.ndarray | bool) and not np.ndim(value):
            if (dtype := dtypes.from_any(np.asarray(value).dtype)) in dtypes.SUPPORTED:
                return Traced(self, literal(value, register_dtype(dtype)), (), dtype)
        elif isinstance(value, int | float):
            return Literal(self, value)
        if getattr(value, "shape", ()) or isinstance(value, list | tuple):
            raise unsupported("a captured array", "pass it as an argument")
        raise unsupported(f"an operand of type {type(value).__name__}")

    def applied(self, ufunc: np.ufunc, arguments: Sequence[Any]) -> "Traced":
        values = [self.lift(argument) for argument in arguments]
        common, result = elementwise.signature(ufunc, [value.kind for value in values])
        node = elementwise.UFUNCS[ufunc.__name__](*(value.node_as(common) for value in values))
        return Traced(self, node, self.variables.broadcast([value.dims for value in values]), result)


def _refusing(what: str, cure: str = "") -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported(what, cure)

    return refuse


class Traced(NDArrayOperatorsMixin):
    """An array. `kind` is the dtype that NumPy would give it, which may be narrower than its node's."""

    # NumPy's functions, by name. The module `functions` fills this in.
    functions: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init__(self, tracer: Tracer, node: Node, dims: Dims, kind: Kind) -> None:
        self.tracer, self.node, self.dims, self.kind = tracer, node, dims, kind
        self.is_shared = False  # whether NumPy would show a change to it in another array

    def node_as(self, dtype: np.dtype) -> Node:
        return cast(self.node, register_dtype(dtype))

    def view(self, node: Node, dims: Dims) -> "Traced":
        view = Traced(self.tracer, node, dims, self.kind)
        self.is_shared = view.is_shared = True
        return view

    @property
    def own_dtype(self) -> np.dtype:
        return np.dtype(self.kind)

    @property
    def dtype(self) -> np.dtype:
        return dtypes.to_numpy(self.own_dtype)

    @property
    def shape(self) -> tuple["Number", ...]:
        return tuple(self.tracer.count((variable,)) for variable in self.dims)

    @property
    def size(self) -> "Number":
        return self.tracer.count(self.dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **keywords: Any) -> "Traced":
        name, (out,) = ufunc.__name__, keywords.pop("out", (None,))[:1]
        if method != "__call__" or name not in elementwise.UFUNCS:
            raise unsupported(name if method == "__call__" else f"{name}.{method}")
        if keywords:
            raise unsupported(f"{name} with {', '.join(keywords)}=")
        result = self.tracer.applied(ufunc, arguments)
        return result if out is None else self.tracer.lift(out)._assign(result)

    def _assign(self, result: "Traced") -> "Traced":
        if not self.dims:  # NumPy's scalars are replaced, and not changed
            return result
        if self.is_shared:
            raise unsupported("changing an argument or a view in place", "write x = x + y for x += y")
        span = self.tracer.variables.span
        if span(result.dims) != span(self.dims) or (result.own_dtype in FLOATS and self.own_dtype not in FLOATS):
            raise ArgumentError("the result does not fit the array that is changed in place")
        self.node = result.node_as(self.own_dtype)
        return self

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name not in self.functions:
            raise unsupported(f"np.{name}")
        return self.functions[name](*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name in ("sum", "mean", "var", "std", "max", "min", "clip", "astype", "copy", "squeeze"):
            return functools.partial(self.functions[name], self)
        raise _NoSuchAttribute(str(unsupported(f"the attribute {name!r} of an array")))

    def __getitem__(self, index: Any) -> "Traced":
        return self.functions["getitem"](self, index)

    __bool__ = _refusing("a branch on values or sizes", "use np.where, or pass a bool or an int")
    __float__ = __int__ = __index__ = _refusing(
        "making a Python number of an array, a size or a float argument",
        "use operators and NumPy's functions, such as n ** 0.5 for math.sqrt(n)",
    )
    __array__ = _refusing("making a NumPy array or scalar of a traced value", "use it as it is, or its astype method")
    __len__ = _refusing("len()", "use x.shape[0]")
    __iter__ = _refusing("a loop over an array")
    __setitem__ = _refusing("assigning to elements", "use np.where")

    def reduced(self, name: str, axis: Any, keepdims: bool, dtype: np.dtype | None = None) -> "Traced":
        """Its "sum", "max" or "min"."""
        axes = shapes.canonical_axes(axis, (1,) * self.ndim)
        variables = tuple(variable for one in axes if (variable := self.dims[one]) is not None)
        length, own = self.tracer.count(variables).value, self.own_dtype
        if dtype is None:
            dtype = own if name != "sum" or own in FLOATS else UINT64 if own.kind == "u" else INT64
        if not variables:
            node = self.node_as(dtype)
        elif name == "sum":
            node = reductions.total(self.node, register_dtype(dtype), length)
        elif length == 0:
            raise ArgumentError(f"the {name} of no elements is undefined")
        else:
            node = (reductions.largest if name == "max" else reductions.smallest)(self.node)
        self.tracer.variables.reduce(variables)
        dims = tuple(None if d in axes else one for d, one in enumerate(self.dims) if keepdims or d not in axes)
        return Traced(self.tracer, node, dims, dtype)


class Literal(Traced):
    """A Python number in the function's text."""

    def __init__(self, tracer: Tracer, value: float) -> None:
        kind = float if isinstance(value, float) else int
        self.value = value
        super().__init__(tracer, literal(value, INT64 if kind is int and abs(value) < 2**63 else FLOAT64), (), kind)

    def node_as(self, dtype: np.dtype) -> Node:
        return literal(self.value, register_dtype(dtype))


def _on_host(name: str) -> tuple[Any, Any]:
    """An operator of `Number`s, and its reflection."""

    def operate(number: "Number", other: Any, is_reflected: bool) -> Any:
        if type(other) not in (Number, int, float):
            return getattr(Traced, f"__{'r' * is_reflected}{name}__")(number, other)
        pair = [
            one if isinstance(one, Number) else Number(number.tracer, repr(one), one, type(one))
            for one in (number, other)
        ]
        a, b = reversed(pair) if is_reflected else pair
        is_int = a.kind is b.kind is int and name != "truediv" and not (name == "pow" and b.value < 0)
        value = getattr(operator, name)(a.value, b.value)
        return Number(number.tracer, f"{name}({a.expression}, {b.expression})", value, int if is_int else float)

    return lambda number, other: operate(number, other, False), lambda number, other: operate(number, other, True)


class Number(Traced):
    """A size or a float argument. As a Python number does, it takes the dtype of the array beside it.

    Arithmetic among these is done on the host, and the kernel takes the outcome as a constant.
    """

    def __init__(self, tracer: Tracer, expression: str, value: Any, kind: type) -> None:
        self.tracer, self.dims, self.kind, self.is_shared = tracer, (), kind, False
        self.expression, self.value = expression, value

    @property
    def node(self) -> Node:  # type: ignore[override]
        return self.node_as(self.own_dtype)

    def node_as(self, dtype: np.dtype) -> Node:
        passed = register_dtype(dtype) if dtype in FLOATS else self.own_dtype
        return cast(self.tracer.constant(self.expression, self.value, passed), register_dtype(dtype))

    __add__, __radd__ = _on_host("add")
    __sub__, __rsub__ = _on_host("sub")
    __mul__, __rmul__ = _on_host("mul")
    __truediv__, __rtruediv__ = _on_host("truediv")
    __floordiv__, __rfloordiv__ = _on_host("floordiv")
    __mod__, __rmod__ = _on_host("mod")
    __pow__, __rpow__ = _on_host("pow")
    __iadd__, __isub__, __imul__, __itruediv__ = __add__, __sub__, __mul__, __truediv__
    __ifloordiv__, __imod__, __ipow__ = __floordiv__, __mod__, __pow__

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return Number(self.tracer, f"abs({self.expression})", abs(self.value), self.kind)  # type: ignore[arg-type]


def without_gradient(x: Any) -> Traced:
    """The same values, as a constant to the gradient."""
    return Traced(x.tracer, apply("without_gradient", x.node), x.dims, x.kind)


def stored_as(x: Traced, dtype: Any) -> Traced:
    """As `astype`, but a 16-bit float is rounded only if it is stored."""
    own = dtypes.from_any(dtype)
    return Traced(x.tracer, x.node_as(own), x.dims, own)


def expit(x: Traced) -> Traced:
    """SciPy's, for floats, without SciPy."""
    return Traced(x.tracer, apply("expit", x.node), x.dims, x.kind)


def erf(x: Traced) -> Traced:
    """SciPy's, for floats, without SciPy."""
    return Traced(x.tracer, apply("erf", x.node), x.dims, x.kind)


def where(condition: Any, chosen: Any, otherwise: Any) -> Traced:
    tracer = next(value.tracer for value in (condition, chosen, otherwise) if isinstance(value, Traced))
    test, *sides = values = [tracer.lift(value) for value in (condition, chosen, otherwise)]
    dtype = elementwise.promoted([side.kind for side in sides])
    node = select(test.node_as(BOOL), *(side.node_as(dtype) for side in sides))
    return Traced(tracer, node, tracer.variables.broadcast([value.dims for value in values]), dtype)
