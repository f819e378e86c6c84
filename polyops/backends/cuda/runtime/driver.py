"""The CUDA driver: devices, contexts, loading a kernel and launching it."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from polyops.core.errors import BackendError

Runner = Callable[[bytes, int], None]  # of the call's packed arguments, and its stream

_LAUNCH_ATTRIBUTE = driver.CUlaunchAttributeID
_API_VERSION = 12000
# A CUlaunchConfig holds the sizes of the grid and of a block, no dynamic shared memory, a stream and attributes.
_pack_sizes, _pack_config = struct.Struct("6I8x").pack, struct.Struct("32sP16s").pack


def _check(status: Any, call: str) -> None:
    if status:
        raise BackendError(f"{call} failed with {driver.CUresult(status).name}")


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    _check(status, function.__name__)
    return results[0] if results else None


def gpu_count() -> int:
    _call(driver.cuInit, 0)
    return _call(driver.cuDeviceGetCount)


def cuda_major() -> int:
    """The newest major version of CUDA whose machine code the driver runs."""
    return _call(driver.cuDriverGetVersion) // 1000


@functools.cache
def attribute(ordinal: int, name: str) -> int:
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return _call(driver.cuDeviceGetAttribute, which, _call(driver.cuDeviceGet, ordinal))


def capability(ordinal: int) -> tuple[int, int]:
    return attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


def address_of(name: str) -> int:
    return int(_call(driver.cuGetProcAddress, name.encode(), _API_VERSION, 0))


@functools.cache
def _bare(name: str) -> Callable[..., int]:
    """A driver function without cuda.bindings' conversions, which cost as much as a launch."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(address_of(name))


@functools.cache
def primary_context(ordinal: int) -> int:
    return int(_call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, ordinal)))


def in_context(ordinal: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run with the GPU's context current, as it is not in a new thread or beside another GPU."""
    context, get_current = primary_context(ordinal), _bare("cuCtxGetCurrent")
    holder = ctypes.c_size_t * 1

    def run(*arguments: Any) -> Any:
        current = holder()
        get_current(current)
        if not current[0] and ordinal == 0:
            # CUDA's runtime would do the same at its first call. On autograd's thread, PyTorch warns if none has.
            _call(driver.cuCtxSetCurrent, driver.CUcontext(context))
            return function(*arguments)
        if current[0] == context:
            return function(*arguments)
        try:
            _call(driver.cuCtxPushCurrent, driver.CUcontext(context))
            return function(*arguments)
        finally:
            get_current(current)
            if current[0] == context:  # an interrupt may have come before the push
                _call(driver.cuCtxPopCurrent)

    return run


def load_kernel(ordinal: int, code: bytes, name: bytes, large_clusters: bool) -> int:
    def load() -> int:
        function = _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, code), name)
        if large_clusters:
            allow = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            _call(driver.cuFuncSetAttribute, function, allow, 1)
        return int(function)

    return in_context(ordinal, load)()


def launch_sizes(blocks: int, block: tuple[int, int]) -> bytes:
    """The fields of a CUlaunchConfig that come before its stream."""
    # Too large a grid fails only at the launch, after its result has failed to fit with a clearer error.
    return _pack_sizes(min(blocks, 1 << 31), 1, 1, *block, 1)


def launch_attributes(cluster: int, overlaps: bool) -> list[bytes]:
    """Each is a CUlaunchAttribute."""
    wanted = [(_LAUNCH_ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
    wanted += [(_LAUNCH_ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * overlaps
    return [struct.pack("I4x3I52x", *fields) for fields in wanted]


@functools.cache
def _attributes(cluster: int, overlaps: bool) -> tuple[bytes, Any]:
    """The fields of a CUlaunchConfig that follow its stream, and the memory that they point to."""
    memory = ctypes.create_string_buffer(b"".join(wanted := launch_attributes(cluster, overlaps)))
    return struct.pack("PI4x", ctypes.addressof(memory), len(wanted)), memory


@functools.cache
def launcher(ordinal: int, function: int) -> Callable[..., Runner]:
    """Makes a kernel's launches, one for each grid. Its one argument is the call's params and then `fixed`."""
    bare, kernel = _bare("cuLaunchKernelEx"), ctypes.c_void_p(function)
    in_own_context, by_reference, text = in_context(ordinal, bare), ctypes.byref, ctypes.c_char_p

    def on_grid(fixed: bytes, blocks: int, block: tuple[int, int], cluster: int, overlaps: bool) -> Runner:
        sizes, attributes = launch_sizes(blocks, block), _attributes(cluster, overlaps)[0]

        def launch(params: bytes, stream: int) -> None:
            config, parameters = _pack_config(sizes, stream, attributes), by_reference(text(params + fixed))
            # The driver refuses a kernel of another context, and asking it first would cost every call.
            if bare(config, kernel, parameters, None):
                _check(in_own_context(config, kernel, parameters, None), "cuLaunchKernelEx")

        return launch

    return on_grid


@functools.cache
def cluster_fits(ordinal: int, function: int, threads: int, cluster: int) -> bool:
    """Whether the GPU can run one whole cluster at once, which a slice of a GPU may not."""
    config = _pack_config(_pack_sizes(cluster, 1, 1, threads, 1, 1), 0, _attributes(cluster, False)[0])
    clusters, ask = ctypes.c_int(), in_context(ordinal, _bare("cuOccupancyMaxActiveClusters"))
    return not ask(ctypes.byref(clusters), ctypes.c_void_p(function), config) and clusters.value > 0
