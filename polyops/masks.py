"""The record of a dropout pattern, from which a gradient draws it again."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyops.arrays import library_of, moved
from polyops.core.errors import ArgumentError, ArgumentTypeError, StateError, naming
from polyops.core.registry import OPS
from polyops.dispatch import checks
from polyops.dispatch.op import Array

FORMAT_VERSION = 1


@dataclass
class CudnnReserve:
    """Where cuDNN's forward call leaves the device memory that its backward call reads."""

    space: Array = None
    states: Array = None
    address: Any = None  # the function that gives their addresses
    device: str | None = None
    dtype: Any = None


@dataclass(eq=False)
class DropoutMask:
    """What `ops.dropout` returns beside its result. It holds no array of the input's size, and pickles.

    A mask from `backend="cudnn"` is the exception: it holds a bit per element on the GPU, and does not pickle.

    >>> y, mask = ops.dropout(np.ones(6), 0.5, seed=0)
    >>> mask.to_array()
    array([ True, False,  True,  True,  True,  True])
    """

    shape: tuple[int, ...]
    ratio: float
    seed: Any  # an int, or a 0-d array
    offset: int = 0
    training: bool = True
    reserve: CudnnReserve | None = None

    def kernel_arguments(self) -> tuple[Array, tuple[Any, ...]]:
        """The seed if it is an array, and the call's scalars."""
        if self.reserve is not None:
            return None, (self.seed, self.offset, self.reserve)
        return (None, (self.seed, self.offset)) if isinstance(self.seed, int) else (self.seed, (self.offset,))

    def to_array(self, like: Array = None) -> Array:
        """Booleans of the input's shape, True where it was kept: NumPy's, or of the kind and device of `like`."""
        if like is not None and library_of(like).is_traced(like):  # and so may the seed be
            ones = like.__array_namespace__().ones(self.shape, np.float16)
            return OPS["dropout_grad"].function(ones, self) != 0
        kept = np.ones(self.shape, bool)
        if self.training and kept.size:
            ones = np.broadcast_to(np.ones((), self.reserve.dtype if self.reserve else np.float16), self.shape)
            where = {"backend": "cudnn", "device": self.reserve.device} if self.reserve else {"backend": "numba"}
            kept = np.asarray(OPS["dropout_grad"].function(ones, self, **where) != 0)
        return kept if like is None else moved(kept, library_of(like), library_of(like).device(like))

    def __getstate__(self) -> dict[str, Any]:
        if self.reserve is not None:
            raise ArgumentTypeError("a mask from backend='cudnn' holds GPU memory and cannot be pickled")
        state = {name: getattr(self, name) for name in ("shape", "ratio", "offset", "training")}
        return {"version": FORMAT_VERSION, "seed": int(library_of(self.seed).direct(self.seed)) % 2**64, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(checked_state("mask", state))


def checked_state(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """A pickled object's fields."""
    if state["version"] > FORMAT_VERSION:
        raise ArgumentError(f"this {kind} has format {state['version']}, from a newer polyops: upgrade to read it")
    return {name: value for name, value in state.items() if name != "version"}


def unsigned(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentTypeError(f"{name} must be an int, not {value!r}")
    if not 0 <= value < 2**64:
        raise ArgumentError(f"{name} must be at least 0 and below 2**64, not {value!r}")
    return operator.index(value)


def check_replayable(name: str, array: Array, x: Array) -> None:
    """For an array that a CUDA graph of a call on `x` should read at each replay."""
    if library_of(x).is_captured(x) and library_of(array).device(array) == "cpu":
        raise StateError(f"the {name} is on the host, where a CUDA graph would not see it change: move it to the GPU")


def draw(op: str, x: Array, ratio: Any, seed: Any, offset: Any, training: Any, backend: Any) -> DropoutMask:
    """Validates a forward call's arguments. The caller fills in the shape."""
    with naming(op):
        ratio, offset, training = (checks.ratio(ratio), unsigned("offset", offset), checks.flag("training", training))
        if seed is None:
            seed = library_of(x).fresh_seed(x) if training else 0
        elif isinstance(seed, np.generic) or not hasattr(seed, "shape"):
            seed = unsigned("seed", seed)
        else:
            check_replayable("seed", seed, x)
            seed = library_of(x if library_of(x).is_traced(x) else seed).as_seed(seed)
        if backend == "cudnn" and offset:
            raise ArgumentError(f"backend 'cudnn' takes no offset, but got offset={offset}")
        if backend == "cudnn" and not isinstance(seed, int):
            raise ArgumentError("backend 'cudnn' seeds from the host: it takes no array as seed, and no graph capture")
    return DropoutMask((), ratio, seed, offset, training, CudnnReserve() if backend == "cudnn" and training else None)


def check_for_gradient(op: str, mask: Any, name: str, array: Array, backend: Any) -> Any:
    """Checks that the mask suits an array and a backend, and returns the backend that can draw its pattern."""
    if not isinstance(mask, DropoutMask):
        raise ArgumentTypeError(f"{op}: mask must be the DropoutMask from the forward op, not a {type(mask).__name__}")
    if mask.training and backend is not None and (backend == "cudnn") != (mask.reserve is not None):
        origin = "cudnn" if mask.reserve else "numba"
        raise ArgumentError(f"{op}: backend={backend!r} cannot draw the pattern of a mask from backend {origin!r}")
    if array is not None and getattr(array, "shape", None) != mask.shape:
        with naming(op):
            if (shape := tuple(library_of(array).direct(array).shape)) != tuple(mask.shape):
                raise ArgumentError(f"{name} has shape {shape}, but the mask was drawn for shape {mask.shape}")
    return "cudnn" if mask.reserve else backend
