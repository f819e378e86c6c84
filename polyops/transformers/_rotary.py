"""Recognises the rotary embedding.

That is a global function of the model's Python module, which other models share. So an attention module gets its own
`forward`'s code again, bound to globals in which only that name differs.
"""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polyops import ArgumentError, ops
from polyops.torch._serving import kernels_serve
from polyops.transformers import _probes
from polyops.transformers._layouts import Layout, kind_of, layouts_of
from polyops.transformers._parts import LeftAlone, Methods, stock_class

_USUAL_RANKS = ((4, 3), (4, 2), (3, 2), (4, 4))  # of what is rotated, and of the tables


def _parameter_names(function: Any) -> list[str]:
    # With the `kernels` package installed, the function is wrapped in a module.
    function = function.forward if isinstance(function, nn.Module) else function
    return list(inspect.signature(function).parameters) if inspect.isroutine(function) else []


def _rotated(rope: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Tables that are narrower than a head rotate only its start."""
    if (width := cos.shape[-1]) >= x.shape[-1]:
        return rope(x, cos, sin)
    start, rest = x.split([width, x.shape[-1] - width], dim=-1)
    return torch.cat([rope(start, cos, sin), rest], dim=-1)


def _plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _table_index(stock: Callable[..., Any], shapes: Sequence[Sequence[int]]) -> tuple[Any, ...] | None:
    """The index that lines the tables up as `stock` does, for tensors and tables of these ranks and widths."""
    rank, table_rank = len(shapes[0]), len(shapes[-1])
    missing = rank - table_rank
    places = range(table_rank) if missing > 0 else [0]
    for index in [(*[None] * (missing - 1), *[slice(None)] * place, *[None] * (missing > 0)) for place in places]:

        def formula(*tensors: Tensor, index: tuple[Any, ...] = index) -> tuple[Tensor, ...]:
            return tuple(_rotated(_plain_rope, x, tensors[-2][index], tensors[-1][index]) for x in tensors[:-2])

        if _probes.agree(stock, formula, [(*[3] * (len(shape) - 1), *shape[-1:]) for shape in shapes]):
            return index
    return None


class _Rotation(NamedTuple):
    table_index: tuple[Any, ...]
    layouts: list[Layout]

    def apply(self, *tensors: Tensor) -> Any:
        cos, sin, results = tensors[-2][self.table_index], tensors[-1][self.table_index], []
        for x, layout in zip(tensors, self.layouts, strict=False):
            rope = functools.partial(ops.rope, dtype=layout.dtype)
            results.append(layout.restored(_rotated(rope, *map(layout.arranged, (x, cos, sin)))))
        return results[0] if len(results) == 1 else tuple(results)


def _replacement(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Each kind of call is probed when it first comes, since the ranks and the other arguments decide its meaning."""
    count = _parameter_names(stock).index("sin") + 1
    rotations: dict[Hashable, _Rotation | None] = {}

    def rotate(*args: Any, **kwargs: Any) -> Any:
        tensors, others = args[:count], (*args[count:], *kwargs.values())
        is_usual = len(tensors) == count and all(type(one) is int or one is None for one in others)
        if not (is_usual and all(one is not None for one in tensors) and kernels_serve(*tensors)):
            return stock(*args, **kwargs)
        if (kind := (others, *kwargs, *map(kind_of, tensors))) not in rotations:

            def bound(*probes: Tensor) -> Any:
                return stock(*probes, *args[count:], **kwargs)

            index = _table_index(bound, [one.shape for one in tensors])
            layouts = index is not None and layouts_of(bound, tensors)
            rotations[kind] = _Rotation(index, layouts) if index is not None and layouts else None
        try:
            return rotation.apply(*tensors) if (rotation := rotations[kind]) else stock(*args, **kwargs)
        except ArgumentError:  # the tables do not broadcast, to which the model's function may have its own answer
            return stock(*args, **kwargs)

    return rotate


class _Globals(dict[str, Any]):
    """A Python module's globals as they are at each lookup, with some functions replaced."""

    def __init__(self, shared: dict[str, Any], functions: Sequence[Callable[..., Any]]) -> None:
        super().__init__({name: value for name, value in shared.items() if name.startswith("__")})
        self.shared, self.replacements = shared, {id(function): _replacement(function) for function in functions}

    def __missing__(self, name: str) -> Any:
        value = self.shared[name]
        return self.replacements.get(id(value), value)


def _rebound(function: Any, rotaries: Sequence[Callable[..., Any]]) -> Any:
    """A copy of the function and its decorators, which calls the replacements."""
    namespace, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = types.CellType(_rebound(wrapped, rotaries))
        cells = tuple(inner if cell == types.CellType(wrapped) else cell for cell in cells)
    else:
        namespace = _Globals(namespace, rotaries)
    copy = types.FunctionType(function.__code__.replace(), namespace, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@dataclass(frozen=True)
class Rotary:
    functions: tuple[Callable[..., Any], ...]

    def __str__(self) -> str:
        return "rotary embedding"

    def methods(self, stock: Any) -> Methods:
        stock_forward, rebound = stock.forward, _rebound(stock.forward, self.functions)

        @functools.wraps(stock_forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            # torch.compile cannot read such globals.
            return (stock_forward if torch.compiler.is_compiling() else rebound)(*args, **kwargs)

        return {"forward": forward}


@functools.cache
def _rotates_halves(function: Callable[..., Any]) -> bool:
    names = _parameter_names(function)
    count = names.index("cos")
    shapes = [[*[[8] * rank] * count, *[[8] * table_rank] * 2] for rank, table_rank in _USUAL_RANKS]
    return names[count + 1 : count + 2] == ["sin"] and any(_table_index(function, one) is not None for one in shapes)


def recognise(module: nn.Module) -> Rotary | None:
    forward = inspect.unwrap(stock_class(module).forward)
    if not isinstance(forward, types.FunctionType):
        return None
    called = [forward.__globals__.get(name) for name in forward.__code__.co_names]
    candidates = [one for one in called if inspect.isfunction(one) or isinstance(one, nn.Module)]
    candidates = [one for one in candidates if {"cos", "sin"} <= set(_parameter_names(one))]
    if functions := tuple(filter(_rotates_halves, candidates)):
        return Rotary(functions)
    if candidates:
        raise LeftAlone("its rotary embedding does not rotate the two halves of a head")
    return None
