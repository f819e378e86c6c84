"""Random arguments for any op, and the results that the reference expects of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyops import ops, shapes
from polyops.masks import DropoutMask
from polyops.testing import reference
from polyops.testing.reference import Expected

Shape = tuple[int, ...]
LAST_AXIS_OPS = ("softmax_dropout", "token_logprobs")


@dataclass
class Case:
    """A call, with its arrays on the host. A dropout gradient's mask comes from a forward call."""

    op: str
    arrays: list[np.ndarray]
    keywords: dict[str, Any] = field(default_factory=dict)
    pattern: dict[str, Any] = field(default_factory=dict)  # dropout's ratio, seed and offset

    def __str__(self) -> str:
        shown = {name: getattr(value, "shape", value) for name, value in (self.keywords | self.pattern).items()}
        return f"{self.op} of {self.arrays[0].dtype} {self.arrays[0].shape} with {shown}"

    def arguments(self, place: Callable[[np.ndarray], Any], **common: Any) -> tuple[list[Any], dict[str, Any]]:
        arrays = [place(array) for array in self.arrays]
        keywords = {name: place(v) if isinstance(v, np.ndarray) else v for name, v in self.keywords.items()}
        if not self.pattern or not self.op.endswith("_grad"):
            return arrays, keywords | self.pattern | common
        if common.get("backend") == "cudnn":
            return [*arrays, ops.dropout(arrays[0], **self.pattern, backend="cudnn")[1]], common
        return [*arrays, DropoutMask(self.arrays[0].shape, **self.pattern)], keywords | common

    def expected(self, kept: np.ndarray | None = None) -> tuple[Expected, ...]:
        def exact(value: Any) -> Any:
            return (
                value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype.kind not in "iub" else value
            )

        arrays = [self.arrays[0].astype(np.float64), *map(exact, self.arrays[1:])]
        if self.pattern:
            kept = reference.dropout_pattern(arrays[0].shape, **self.pattern) if kept is None else kept
            arrays += [kept, self.pattern["ratio"]]
        with np.errstate(all="ignore"):
            results = getattr(reference, self.op)(*arrays, **{name: exact(v) for name, v in self.keywords.items()})
        return (results,) if isinstance(results, Expected) else results


def takes_axis(op: str, shape: Shape, axis: Any) -> bool:
    if op.startswith(LAST_AXIS_OPS):
        return axis in (-1, len(shape) - 1)
    return isinstance(axis, int) or not op.startswith("cross_entropy")


def make_case(op: str, shape: Shape, axis: Any, dtype: np.dtype, rng: np.random.Generator, options: bool) -> Case:
    """With `options`, it uses every option that changes the op's kernel."""
    family = op.removesuffix("_and_grad").removesuffix("_grad")
    is_gradient, real = op.endswith("_grad"), dtype if dtype.kind not in "iub" else np.dtype(np.float64)

    def normal(size: Shape, kind: Any = real) -> np.ndarray:
        return np.asarray(rng.standard_normal(size)).astype(kind)

    x = np.asarray(3 * rng.standard_normal(shape))
    x = np.asarray(x > 0 if dtype.kind == "b" else abs(x) if dtype.kind == "u" else x).astype(dtype)
    rows = shapes.reduced_shape(shape, shapes.canonical_axes(axis, shape))
    case = Case(op, [x], {} if op.startswith((*LAST_AXIS_OPS, "dropout")) else {"axis": axis})
    keywords = case.keywords

    if options and family in ("softmax", "log_softmax", "logsumexp", "softmax_dropout"):
        keywords["where"] = np.asarray(rng.random(shape[len(shape) > 2 :]) < 0.8)
        if family != "logsumexp":
            keywords |= {"scale": 0.7, "causal": axis in (-1, len(shape) - 1)}
    if "dropout" in family:
        case.pattern = {
            "ratio": 0.3,
            "seed": int(rng.integers(2**64, dtype=np.uint64)),
            "offset": (2**35 - 43) * options,
        }

    if family in ("softmax", "log_softmax") and is_gradient:
        case.arrays = [np.asarray(Case(family, [x], keywords).expected()[0].value).astype(real), normal(shape)]
    elif op == "softmax_dropout_grad":
        case.arrays.append(normal(shape))
    elif family in ("cross_entropy", "token_logprobs"):
        _add_labels(case, rows, shape[axis], rng, options)
    elif is_gradient and family != "dropout":
        case.arrays.append(normal(rows))

    if options and family in ("sum", "mean", "sum_squares", "max", "min"):
        keywords |= {"average": True} if family == "sum_squares" else {}
        keywords |= {"ties": "all"} if op in ("max_grad", "min_grad") else {}
    return case


def _add_labels(case: Case, rows: Shape, classes: int, rng: np.random.Generator, options: bool) -> None:
    real = np.float64 if case.arrays[0].dtype.itemsize == 8 else np.float32
    labels = np.where(rng.random(rows) < 0.1, -100, rng.integers(classes, size=rows))
    case.arrays.append(labels.astype(np.int32 if options else np.int64))

    def upstream() -> np.ndarray:
        return np.asarray(rng.standard_normal(rows)).astype(real)

    if case.op.startswith("token_logprobs"):
        case.keywords |= {"temperature": 1.3} if options else {}
        if case.op.endswith("_grad"):
            case.arrays += [upstream() for _ in range(1 + options)]
        else:
            case.keywords["return_entropy"] = options
        return
    if options:
        weight = rng.uniform(0.5, 2, classes).astype(real)
        case.keywords |= {"weight": weight, "label_smoothing": 0.1, "reduction": "none"}
    dy = upstream() if options else np.array(64, real)
    if case.op == "cross_entropy_grad":
        case.arrays.append(dy)
    elif case.op == "cross_entropy_and_grad":
        case.keywords["dy"] = dy if options else float(dy)
