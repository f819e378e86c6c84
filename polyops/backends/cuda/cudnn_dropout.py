"""dropout and its gradient through cudnnDropoutForward and cudnnDropoutBackward."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polyops import canonical
from polyops.arrays.library import Library
from polyops.backends.cuda import cudnn, driver
from polyops.dtypes import UINT8
from polyops.errors import ArgumentError
from polyops.problem import Problem
from polyops.registry import Launch

_SLAB = 2**30  # elements in one call; a descriptor takes fewer than 2**31
_BELOW_ONE = float(np.nextafter(np.float32(1), np.float32(0)))


def prepare(problem: Problem, library: Library, device: str) -> Launch:
    ordinal, current_stream = int(device.partition(":")[2]), library.stream_getter(device)
    size, forward = math.prod(problem.shape), problem.op == "dropout"
    ratio = min(problem.options["ratio"], _BELOW_ONE)  # cuDNN takes it as a float32
    call = cudnn.function("DropoutForward" if forward else "DropoutBackward")
    slabs, reserve_bytes = [], 0
    for first in range(0, size, _SLAB):
        tensor = cudnn.tensor(problem.dtype, 1, min(_SLAB, size - first), 1)
        needed = cudnn.size_query("DropoutGetReserveSpaceSize", tensor)
        slabs.append((tensor, first * problem.dtype.itemsize, reserve_bytes, needed))
        reserve_bytes += needed

    def launch(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        (seed, _, reserve), handle = scalars, cudnn.handle(ordinal, current_stream())
        state_bytes = cudnn.size_query("DropoutGetStatesSize", handle)
        if forward:
            # States of its own for each call: seeding then always takes effect, and no two streams share any.
            reserve.states, reserve.space = (
                library.allocator((n,), UINT8, device)() for n in (state_bytes, reserve_bytes)
            )
            reserve.address, reserve.device, reserve.dtype = library.address, device, problem.dtype
        elif (reserve.device, reserve.dtype) != (device, problem.dtype):
            raise ArgumentError(
                f"dy is {problem.dtype} on {device}, but cuDNN drew the mask for {reserve.dtype} on {reserve.device}"
            )
        descriptor, space = cudnn.Owned("DropoutDescriptor"), reserve.address(reserve.space)
        seeding = cudnn.function("SetDropoutDescriptor" if forward else "RestoreDropoutDescriptor")
        seeding(descriptor, handle, ratio, reserve.address(reserve.states), state_bytes, seed)
        source, out = map(library.address, arrays)
        for tensor, offset, reserved_at, reserved in slabs:
            call(handle, descriptor, tensor, source + offset, tensor, out + offset, space + reserved_at, reserved)

    return canonical.on_contiguous(problem, library, device, driver.in_context(ordinal, launch))
