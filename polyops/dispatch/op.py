"""The one record of an op, from which the registry's rows, autograd, torch.compile, Dask and the tests follow."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from polyops import backends
from polyops.core import dtypes, registry
from polyops.core.errors import ArgumentTypeError
from polyops.core.launches import picker
from polyops.core.problem import ArrayInfo, Operand, Problem

Array = Any  # of NumPy, CuPy, PyTorch, JAX or Dask, or anything that NumPy takes as one
Arrays = tuple[Array, ...]
Options = tuple[Any, ...]
# Runs a call, given its arrays (None for one left out), `out`, and its scalars. It returns a result or a tuple of them.
Plan = Callable[[Arrays, Array, tuple[Any, ...]], Any]
Infos = Sequence[ArrayInfo | None]
# Plans one step of a call, given its arrays' metadata, and whether it writes to the whole call's `out`.
PlanStep = Callable[["Call", Infos, bool], Plan]
Function = TypeVar("Function", bound=Callable[..., Any])


class Call(NamedTuple):
    """A call of an op, apart from its arrays. Public functions pass these fields as a plain tuple, which is quicker."""

    op: "Op"
    options: Options
    device: Any = None
    backend: Any = None

    def option(self, name: str) -> Any:
        return self.options[self.op.options.index(name)]

    def with_options(self, **changes: Any) -> "Call":
        return self._replace(options=tuple((dict(zip(self.op.options, self.options, strict=True)) | changes).values()))


@dataclass(eq=False)
class DryRun:
    """What `explain` passes to an op as its device. Planning raises `answer(selection)` in place of making a plan."""

    device: Any
    answer: Callable[..., Exception]


class Axes(enum.Enum):
    """What an op can work along."""

    ANY = "any axis or tuple of axes"
    ONE = "any one axis"
    LAST = "the last axis"


@dataclass(frozen=True)
class Gradient:
    """The op that gives another's gradients. Its parameters are filled in by name.

    An array named after one of the forward op's arrays or `results` is saved for it, and one named "d" and a result's
    name is that result's upstream gradient. Options come from `options`, or else from the forward call, except `dtype`.
    """

    op: "Op"
    results: tuple[str, ...] = ("y",)
    options: Mapping[str, Any] = field(default_factory=dict)
    reads_input: bool = True  # if not, it needs only the first array's shape and dtype, and the array may be freed
    # For an op with more than its first array's gradient: each such array, and the name of the gradient that is its.
    # The gradient op's option `wanted` lists some of those names, with commas, and it gives a result for each.
    arrays: Mapping[str, str] = field(default_factory=dict)
    # What to save in place of some arrays, given the forward call's arrays and results by name, and `wanted`.
    substitutes: Callable[[Mapping[str, Array], str], Mapping[str, Array]] | None = None
    # For a loss: an op with the parameters of `op` that gives the loss too, and can take `dy` as its one scalar.
    with_loss: "Op | None" = None


@dataclass(eq=False)
class Op:
    """`infer(*operands, /, *options)` validates a call from metadata alone, and describes it as a `Problem`.

    It gets an `Operand` of real numbers for each array, named after the parameter, or None where its annotation allows.
    It must treat options that compare equal alike, because a plan is found by `==`.
    """

    name: str
    infer: Callable[..., Problem]
    gradient: Gradient | None = None
    sample: Callable[..., Any] | None = None  # random arguments for the tests: see `ops._samples`
    axes: Axes = Axes.ANY
    # For a call that takes several kernels: its plan, given a function that plans each of them. None for other calls.
    compose: Callable[[Call, Infos, PlanStep], Plan | None] = lambda call, infos, plan_step: None
    kernel: str = ""  # the op whose registered kernels run it, if not its own
    arrays: tuple[str, ...] = ()  # their names, if not those of `infer`
    default_scalars: tuple[Any, ...] = ()  # for a caller that passes only arrays and options, every array among them
    is_traced: bool = True  # `infer` can run on symbolic sizes, and on symbols for the options annotated as floats
    expand: Callable[..., Any] | None = None  # the op in NumPy, for a fused function. It takes the arguments of `infer`
    is_discrete: bool = False  # it gives only indices, so it takes arrays that require grad and records nothing
    function: Any = None  # the public one

    def __post_init__(self) -> None:
        self.parameters = [
            one for one in inspect.signature(self.infer).parameters.values() if one.kind is not one.KEYWORD_ONLY
        ]
        self.arrays = self.arrays or tuple(one.name for one in self.parameters if one.kind is one.POSITIONAL_ONLY)
        self.options = tuple(one.name for one in self.parameters[len(self.arrays) :])
        annotations = [one.annotation for one in self.parameters[len(self.arrays) :]]
        self.float_options = [i for i, annotation in enumerate(annotations) if annotation in (float, float | None)]

    def public(self, function: Function) -> Function:
        """Decorates the function that users call. It joins `polyops.ops`, and the op gets its numba kernels."""
        self.function = function
        registry.OPS[self.name] = self
        backends.add_numba_kernels(self.name)
        return function

    def requires(self, position: int) -> bool:
        """Whether that array may not be None."""
        return position >= len(self.parameters) or self.parameters[position].annotation != Operand | None

    def problem(self, infos: Infos, options: Options) -> Problem:
        operands = []
        for position, (name, info) in enumerate(zip(self.arrays, infos, strict=True)):
            if info is None and self.requires(position):
                raise ArgumentTypeError(f"{name} must be an array, not None")
            if info is not None and info.dtype not in dtypes.SUPPORTED:
                raise ArgumentTypeError(f"{name} has dtype {info.dtype}, but must hold real numbers of at most 64 bits")
            operands.append(info and Operand(name, info, position))
        assert infos[0] is not None
        problem = self.infer(*operands, *options)
        misaligned = frozenset(one.name for one in problem.operands if not problem.is_aligned(one))
        return replace(problem, op=self.kernel or self.name, dtype=infos[0].dtype, misaligned=misaligned)

    @cached_property
    def backward(self) -> "Backward":
        assert self.gradient is not None
        return Backward(self, self.gradient)


class Backward:
    """A `Gradient`, with its names turned into positions. Each front end with autograd records a call through this."""

    def __init__(self, op: Op, gradient: Gradient) -> None:
        self.gradient, wanted = gradient, gradient.op.arrays
        upstream, offered = [f"d{name}" for name in gradient.results], [*op.arrays, *gradient.results]
        saved = [name for name in wanted if name in offered and name not in upstream]
        self._pick_saved = picker([offered.index(name) for name in saved])
        found = [*saved, *upstream]
        self._pick_arrays = picker([found.index(name) if name in found else -1 for name in wanted])
        self._needed = [i for i, name in enumerate(wanted) if name in upstream and gradient.op.requires(i)]
        self._absent, self._offered = (None,) * len(upstream), offered
        self.differentiable = [op.arrays.index(name) for name in gradient.arrays] or [0]

    def wanted(self, positions: Sequence[int]) -> tuple[str, tuple[int, ...]]:
        """For the gradients of those arrays: the option `wanted`, and which of the results is each one's."""
        names = [self.gradient.arrays.get(self._offered[position], "") for position in positions]
        distinct = list(dict.fromkeys(names))
        return ",".join(distinct), tuple(map(distinct.index, names))

    def call(self, forward: Call, wanted: str = "") -> Call:
        options = dict(zip(forward.op.options, forward.options, strict=True))
        options |= {"dtype": None, "wanted": wanted, **self.gradient.options}
        return forward._replace(op=self.gradient.op, options=tuple(options[name] for name in self.gradient.op.options))

    def saved(self, arrays: Arrays, results: Arrays, wanted: str = "") -> Arrays:
        offered = arrays + results
        if self.gradient.substitutes:
            named = dict(zip(self._offered, offered, strict=False))
            offered = tuple({**named, **self.gradient.substitutes(named, wanted)}.values())
        return self._pick_saved(offered)

    def arrays(self, saved: Arrays, upstream: Arrays, zero: Callable[[Arrays], Array]) -> Arrays:
        """The gradient op's. `upstream` has None for a result that was not used, for which `zero(upstream)` stands."""
        arrays = self._pick_arrays(saved + upstream + self._absent)
        for position in self._needed:
            if arrays[position] is None:
                arrays = (*arrays[:position], zero(upstream), *arrays[position + 1 :])
        return arrays
