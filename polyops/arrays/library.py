"""What dispatch needs from an array library."""

import secrets
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from polyops.core import threads
from polyops.core.problem import ArrayInfo
from polyops.core.shapes import Shape

if TYPE_CHECKING:
    from polyops.dispatch.op import Call, Plan


class Library:
    """Devices are named "cpu" or "cuda:0"."""

    name: str
    # These run at every call, so they are plain callables. A signature is all about an array that a plan depends on.
    # If it is a tuple, it starts with the shape and the strides.
    signature: Callable[[Any], Hashable]
    address: Callable[[Any], int]
    get_num_threads: Callable[[], int] = staticmethod(threads.get_num_threads)
    strides_count_elements = False  # in the signature
    openmp_user: str | None = None  # a shared object of the library's, if its CPU ops run on OpenMP's threads
    is_lazy = False  # reading an array's values would compute it
    # If set, the backends hand it their launches in place of running them. See `polyops.jax.runtime.recording`.
    recorder: Any = None

    def info(self, array: Any) -> ArrayInfo:
        raise NotImplementedError

    def device(self, array: Any) -> str:
        return "cpu"

    def is_direct(self, array: Any) -> bool:
        """Whether a kernel can read the array from its address and strides. If not, it reads `direct()`."""
        return True

    def direct(self, array: Any) -> Any:
        return array

    def restore(self, result: Any, like: Any) -> Any:
        """A result computed from `direct(like)`, as the user should get it."""
        return result

    def take_over(self, call: "Call", arrays: tuple[Any, ...], out: Any, plain: Callable[[], "Plan"]) -> "Plan | None":
        """The plan for a call that this library must record or schedule itself. `plain()` is the one without it."""
        return None

    def allocator(self, shape: Shape, dtype: np.dtype, device: str) -> Callable[[], Any]:
        """A function that makes an uninitialised C-order array. The shape may be symbolic."""
        raise NotImplementedError

    def stream_getter(self, device: str) -> Callable[[], int]:
        """A function that gives the handle of the current CUDA stream."""
        raise NotImplementedError

    def to_host(self, array: Any) -> np.ndarray:
        raise NotImplementedError

    def from_host(self, array: np.ndarray, device: str) -> Any:
        raise NotImplementedError

    def from_dlpack(self, array: Any) -> Any:
        raise NotImplementedError

    def rearranged(self, array: Any, shape: Shape, order: Shape) -> Any:
        """A view, broadcast to `shape` and then with its axes in `order`."""
        raise NotImplementedError

    def copy(self, array: Any) -> Any:
        return self.direct(array).copy()

    def assign(self, destination: Any, source: Any) -> None:
        destination[...] = source

    def why_unwritable(self, array: Any) -> str | None:
        return None

    def why_no_out(self) -> str | None:
        """Why a result of this library cannot be put in any `out`, if that is so."""
        return None

    def mark_written(self, array: Any) -> None:
        pass

    def is_capturing(self, device: str) -> bool:
        """Whether work on this device now goes into a CUDA graph."""
        return False

    def is_captured(self, array: Any) -> bool:
        """Whether work on this array now goes into a CUDA graph."""
        return self.is_capturing(self.device(array))

    def is_traced(self, array: Any) -> bool:
        """Whether a call on it now joins a program, which may run again without any Python."""
        return False

    def as_seed(self, array: Any) -> Any:
        """An array given as a seed, for a call to keep. The caller may go on counting in its own."""
        return self.copy(array)

    def fresh_seed(self, array: Any) -> Any:
        """A seed for dropout: an int, or a 0-d array if it must be drawn on the device."""
        return secrets.randbits(64)
