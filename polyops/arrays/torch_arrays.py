"""PyTorch tensors, on the CPU or on CUDA."""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from polyops import dtypes
from polyops.arrays import host_memory
from polyops.arrays.library import Library
from polyops.errors import AllocationError, ArgumentError, ArgumentTypeError
from polyops.problem import ArrayInfo
from polyops.request import Plan, Request
from polyops.shapes import Shape, contiguous_strides

_is_grad_enabled = torch.is_grad_enabled


def records_gradient(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.requires_grad and _is_grad_enabled()


def _signature(tensor: Any) -> Hashable:
    try:
        strides = tensor.stride()
    except RuntimeError:
        raise ArgumentTypeError(
            f"a tensor of layout {tensor.layout} is not supported: make it dense"
        ) from None
    return (
        tensor.shape,
        strides,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad and _is_grad_enabled(),
        tensor.is_neg(),
    )


def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtypes.name_of(dtype))


class TorchTensors(Library):
    name = "PyTorch"
    signature = staticmethod(_signature)
    address = staticmethod(torch.Tensor.data_ptr)

    def info(self, array: Any) -> ArrayInfo:
        if array.layout != torch.strided:
            raise ArgumentTypeError(f"a tensor of layout {array.layout} is not supported: make it dense")
        try:
            dtype = dtypes.from_any(array.dtype)
        except TypeError:
            raise ArgumentTypeError(f"dtype {array.dtype} is not supported") from None
        return ArrayInfo(tuple(array.shape), tuple(step * dtype.itemsize for step in array.stride()), dtype)

    def device(self, array: Any) -> str:
        if array.device.type not in ("cpu", "cuda"):
            raise ArgumentError(
                f"a tensor on device {str(array.device)!r} is not supported: move it to the CPU or CUDA"
            )
        return str(array.device) if array.is_cuda else "cpu"

    def is_direct(self, array: Any) -> bool:
        return not array.is_neg()

    def direct(self, array: Any) -> Any:
        return array.resolve_neg()

    def take_over(self, request: Request, arrays: tuple[Any, ...], out: Any) -> Plan | None:
        if not any(map(records_gradient, (*arrays, out))):
            return None
        raise ArgumentError("a tensor requires grad, and its gradient would be lost: detach it")

    def allocator(self, shape: Shape, dtype: np.dtype, device: str) -> Callable[[], Any]:
        kind, size = _torch_dtype(dtype), math.prod(shape) * dtype.itemsize
        if device == "cpu" and size >= host_memory.SMALLEST:
            bits = np.dtype(f"int{8 * dtype.itemsize}")
            return lambda: torch.from_numpy(host_memory.empty(shape, bits)).view(kind)
        allocate = functools.partial(
            torch.empty_strided, shape, contiguous_strides(shape, 1), dtype=kind, device=torch.device(device)
        )

        def allocate_or_explain() -> Any:
            try:
                return allocate()
            except torch.OutOfMemoryError as error:
                raise _OutOfMemory(f"a result of shape {shape} does not fit on {device}: {error}") from None

        return allocate if size < host_memory.SMALLEST else allocate_or_explain

    def stream_getter(self, device: str) -> Callable[[], int]:
        # What torch.compile's own kernels call; torch.cuda.current_stream() takes microseconds.
        return functools.partial(torch._C._cuda_getCurrentRawStream, torch.device(device).index)

    def to_host(self, array: Any) -> np.ndarray:
        if array.dtype == torch.bfloat16:
            return self.to_host(array.detach().view(torch.int16)).view(dtypes.to_numpy(dtypes.BFLOAT16))
        return array.numpy(force=True)

    def from_host(self, array: np.ndarray, device: str) -> Any:
        if dtypes.from_any(array.dtype) == dtypes.BFLOAT16:
            return self.from_host(array.view(np.int16), device).view(torch.bfloat16)
        # A broadcast axis travels once. PyTorch has no read-only tensors and no negative strides.
        compact = np.asarray(array[tuple(slice(None, None if stride else 1) for stride in array.strides)])
        tensor = torch.from_numpy(np.require(compact, requirements="CWA") if compact.ndim else compact.copy())
        tensor = tensor.to(device, non_blocking=True)
        return tensor if tensor.shape == array.shape else tensor.expand(array.shape)

    def from_dlpack(self, array: Any) -> Any:
        # PyTorch aborts on a negative stride.
        return torch.from_dlpack(array.copy() if any(stride < 0 for stride in array.strides) else array)

    def rearranged(self, array: Any, shape: Shape, order: Shape) -> Any:
        return array.expand(shape).permute(order)

    def assign(self, destination: Any, source: Any) -> None:
        destination.copy_(source)

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def is_capturing(self, array: Any) -> bool:
        return array.is_cuda and torch.cuda.is_current_stream_capturing()

    def fresh_seed(self, array: Any) -> Any:
        if not array.is_cuda:
            return int(torch.randint(2**63 - 1, (), device="cpu"))
        if self.is_capturing(array):
            return torch.randint(2**63 - 1, (), device=array.device)
        generator = torch.cuda.default_generators[array.device.index]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        state = (generator.initial_seed() << 64 | offset).to_bytes(16, "little")
        return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little")


class _OutOfMemory(AllocationError, torch.OutOfMemoryError):
    """Training loops catch PyTorch's own class to retry with a smaller batch."""


LIBRARY = TorchTensors()
