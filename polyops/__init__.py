"""Deep learning's memory-bound operators, with their gradients, on CPUs and NVIDIA GPUs."""

from polyops import backends, layers, ops
from polyops.arrays.host_memory import release_memory
from polyops.core.errors import (
    AllocationError,
    ArgumentError,
    ArgumentTypeError,
    AxisError,
    BackendError,
    FallbackWarning,
    PolyopsError,
    StateError,
)
from polyops.core.registry import devices, kernels
from polyops.core.threads import get_num_threads, set_num_threads
from polyops.dispatch.explain import explain
from polyops.dispatch.plugins import register_device, register_kernel
from polyops.fusion.fused import fuse
from polyops.masks import DropoutMask

__version__ = "0.2.0.dev0"

__all__ = [
    "AllocationError",
    "ArgumentError",
    "ArgumentTypeError",
    "AxisError",
    "BackendError",
    "DropoutMask",
    "FallbackWarning",
    "PolyopsError",
    "StateError",
    "devices",
    "explain",
    "fuse",
    "get_num_threads",
    "kernels",
    "layers",
    "ops",
    "register_device",
    "register_kernel",
    "release_memory",
    "set_num_threads",
]

backends.add_cudnn_kernels()
