"""PyTorch tensors, on the CPU or on CUDA."""

import ctypes
import functools
import hashlib
import math
import mmap
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from polyops.arrays import host_memory
from polyops.arrays.library import Library
from polyops.core import dtypes, registry, symbolic, threads
from polyops.core.errors import AllocationError, ArgumentError, ArgumentTypeError
from polyops.core.problem import ArrayInfo
from polyops.core.shapes import Shape, contiguous_strides
from polyops.dispatch import cache, planning
from polyops.dispatch.op import Call, Plan
from polyops.torch import _autograd, _internals
from polyops.torch._internals import PLAIN_TYPES, is_watched, is_zero_tensor
from polyops.torch._operands import torch_dtype
from polyops.torch._refusals import refuse_interception

_is_grad_enabled, _is_inference_mode = torch.is_grad_enabled, torch.is_inference_mode_enabled
_HUGE_PAGES_FROM = 1 << 22  # bytes, as in NumPy: fresh memory then takes far fewer page faults


def _signature(tensor: Any) -> Hashable:
    if type(tensor) not in PLAIN_TYPES or is_watched():
        refuse_interception(tensor)
    try:
        strides = tensor.stride()
        # Without memory, a tensor's address is just its offset, which is never as large as most addresses.
        address = tensor.data_ptr()
        has_memory = address > 1 << 42 or address != tensor.storage_offset() * tensor.itemsize
    except RuntimeError:
        kind = "nested tensor" if tensor.is_nested else f"tensor of layout {tensor.layout}"
        if kind == "tensor of layout torch.strided":
            kind = "batched or wrapped tensor"
        raise ArgumentTypeError(f"a {kind} is not supported: pass a plain, dense one") from None
    if not has_memory and tensor.numel() and not tensor.is_meta and not is_zero_tensor(tensor):
        raise ArgumentError(f"a tensor of shape {tuple(tensor.shape)} has no memory: was its storage freed?")
    return (
        tensor.shape,
        strides,
        tensor.dtype,
        "cpu" if tensor.is_cpu else tensor.get_device() if tensor.is_cuda else None,  # quicker to hash than a device
        tensor.requires_grad and _is_grad_enabled() and not _is_inference_mode(),
        tensor.is_neg(),
        has_memory,
        address % 16 == 0,
    )


class _TensorBlock(host_memory.Block):
    """Storage from PyTorch's own allocator. Borrowed storage could not be resized, and crashes after an attempt."""

    def __init__(self, size: int) -> None:
        self.size, self.bytes = size, _internals.empty_on_cpu((size,), (1,), torch.uint8)
        self.address, self.storage = self.bytes.data_ptr(), _internals.storage_address(self.bytes)
        if size >= _HUGE_PAGES_FROM and sys.platform == "linux":
            skipped = -self.address % mmap.PAGESIZE
            pages = ctypes.c_void_p(self.address + skipped), ctypes.c_size_t(size - skipped)
            ctypes.pythonapi.madvise(*pages, mmap.MADV_HUGEPAGE)

    def fits(self, size: int) -> bool:
        return size == self.size  # saving a tensor writes its whole storage

    def is_idle(self) -> bool:
        # Resizing or sharing the storage moves it.
        return _internals.storage_use_count(self.storage) == 1 and self.bytes.data_ptr() == self.address

    def lend(self, shape: Shape, dtype: Any) -> Any:
        tensor = _internals.empty_on_cpu((0,), (1,), dtype)
        with _internals.without_dispatch_modes():
            return tensor.set_(self.bytes.view(dtype).view(shape))


def _empty_on_cuda(shape: Shape, strides: Shape, dtype: Any, ordinal: int) -> Any:
    try:
        if _internals.current_device() == ordinal:
            return _internals.empty_on_cuda(shape, strides, dtype)
        with torch.cuda.device(ordinal):
            return _internals.empty_on_cuda(shape, strides, dtype)
    except torch.OutOfMemoryError as error:
        raise _OutOfMemory(f"a result of shape {shape} does not fit on cuda:{ordinal}: {error}") from None


class TorchTensors(Library):
    name = "PyTorch"
    signature = staticmethod(_signature)
    address = staticmethod(torch.Tensor.data_ptr)
    get_num_threads = staticmethod(threads.following(torch.get_num_threads, "MKL_NUM_THREADS", "OMP_NUM_THREADS"))
    openmp_user = _internals.EXTENSION_PATH if torch.backends.openmp.is_available() else None
    strides_count_elements = True

    def info(self, array: Any) -> ArrayInfo:
        if array.layout != torch.strided:
            raise ArgumentTypeError(f"a tensor of layout {array.layout} is not supported: make it dense")
        try:
            dtype = dtypes.from_any(array.dtype)
        except TypeError:
            raise ArgumentTypeError(f"dtype {array.dtype} is not supported") from None
        strides = tuple(step * dtype.itemsize for step in array.stride())
        has_address = not (array.is_meta or isinstance(array, _internals.FakeTensor))
        return ArrayInfo(tuple(array.shape), strides, dtype, not has_address or array.data_ptr() % 16 == 0)

    def device(self, array: Any) -> str:
        if array.is_cpu:
            return "cpu"
        if not array.is_cuda:
            raise ArgumentError(
                f"a tensor on device {str(array.device)!r} is not supported: move it to the CPU or CUDA"
            )
        return str(array.device)

    def is_direct(self, array: Any) -> bool:
        return not (array.is_neg() or is_zero_tensor(array))

    def direct(self, array: Any) -> Any:
        # Autograd passes some gradients as zeros that have no memory.
        return array.clone() if is_zero_tensor(array) else array.resolve_neg()

    def take_over(self, call: Call, arrays: tuple[Any, ...], out: Any, plain: Callable[[], Plan]) -> Plan | None:
        is_recorded = any(map(_autograd.records_gradient, (*arrays, out, *call.options)))
        return _autograd.plan_for(call, arrays, out, plain) if is_recorded and not call.op.is_discrete else None

    def allocator(self, shape: Shape, dtype: np.dtype, device: str) -> Callable[[], Any]:
        kind, size = torch_dtype(dtype), math.prod(shape) * dtype.itemsize
        if device == "cpu" and size >= host_memory.SMALLEST:
            return symbolic.partial(host_memory.lend, _TensorBlock, shape, kind)
        if device == "cpu":
            return symbolic.partial(_internals.empty_on_cpu, shape, contiguous_strides(shape, 1), kind)
        return symbolic.partial(_empty_on_cuda, shape, contiguous_strides(shape, 1), kind, torch.device(device).index)

    def stream_getter(self, device: str) -> Callable[[], int]:
        return functools.partial(_internals.current_stream, torch.device(device).index)

    def to_host(self, array: Any) -> np.ndarray:
        if type(array) not in PLAIN_TYPES or is_watched():
            refuse_interception(array)
        if array.dtype == torch.bfloat16:
            return self.to_host(array.detach().view(torch.int16)).view(dtypes.to_numpy(dtypes.BFLOAT16))
        return array.numpy(force=True)

    def from_host(self, array: np.ndarray, device: str) -> Any:
        if dtypes.from_any(array.dtype) == dtypes.BFLOAT16:
            return self.from_host(array.view(np.int16), device).view(torch.bfloat16)
        if not array.ndim:  # a fill waits for nothing, unlike a copy, and a CUDA graph can hold it
            bits = array.view(f"i{array.itemsize}")
            filled = torch.full((), int(bits), dtype=torch_dtype(bits.dtype), device=device)
            return filled.view(torch_dtype(array.dtype))
        # A broadcast axis travels once. PyTorch has no read-only tensors and no negative strides.
        compact = array[tuple(slice(None, None if stride else 1) for stride in array.strides)]
        compact = np.require(compact, requirements=("C", "W", "A"))
        tensor = torch.from_numpy(compact)
        if device != "cpu" and tensor.is_pinned():
            # The GPU reads pinned memory only when it gets to the copy, and the caller may have refilled it.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        tensor = tensor.to(device, non_blocking=True)
        return tensor if tensor.shape == array.shape else tensor.expand(array.shape)

    def from_dlpack(self, array: Any) -> Any:
        # PyTorch aborts on a negative stride.
        return torch.from_dlpack(array.copy() if any(stride < 0 for stride in array.strides) else array)

    def rearranged(self, array: Any, shape: Shape, order: Shape) -> Any:
        return array.expand(shape).permute(order)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def assign(self, destination: Any, source: Any) -> None:
        destination.copy_(source)

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def is_capturing(self, device: str) -> bool:
        return device != "cpu" and torch.cuda.is_current_stream_capturing()

    def fresh_seed(self, array: Any) -> Any:
        if not array.is_cuda:
            return int(torch.randint(2**63 - 1, (), device="cpu"))
        if torch.cuda.is_current_stream_capturing():
            return torch.randint(2**63 - 1, (), device=array.device)
        generator = torch.cuda.default_generators[array.device.index]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        state = (generator.initial_seed() << 64 | offset).to_bytes(16, "little")
        return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little")


class _OutOfMemory(AllocationError, torch.OutOfMemoryError):
    """Training loops catch PyTorch's own class to retry with a smaller batch."""


# The first four also cover a backward pass, and the call that is under way while this module is imported.
_function: Any
for _function in (
    cache.dispatch,
    planning.Planner.plan,
    host_memory.lend,
    _autograd.Polyops.backward,
    *(op.function for op in registry.OPS.values()),
):
    _internals.hide_from_compiler(_function)

LIBRARY = TorchTensors()
