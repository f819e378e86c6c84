"""Adds the device "demo" to polyops, with a float32 softmax and gradient for the last axis only.

NumPy stands in for a vendor's library. To try it, from a checkout in which polyops is installed:

    pip install --no-deps ./examples/plugin
    python -c "import polyops.testing; print(polyops.testing.check_backend('demo'), 'calls checked')"

The entry point in pyproject.toml makes `device="demo"` work with no import of this module.
"""

import os
from dataclasses import dataclass

import numpy as np

import polyops


@dataclass
class Buffer:
    """An array in the device's own memory."""

    memory: np.ndarray


def is_available() -> bool:
    """Real hardware would ask its driver. Here, POLYOPS_DEMO_UNPLUGGED=1 takes the device away."""
    return os.environ.get("POLYOPS_DEMO_UNPLUGGED") != "1"


def upload(array: np.ndarray) -> Buffer:
    return Buffer(array.copy())


def download(buffer: Buffer) -> np.ndarray:
    return buffer.memory


polyops.register_device("demo", available=is_available, to_device=upload, to_host=download)


# polyops has checked the axis, shapes and dtypes: each buffer is (rows, n). As these kernels take no
# keywords, a call with `scale`, `where`, `causal` or another algorithm never reaches them.
@polyops.register_kernel("softmax", device="demo", backend="vendor", dtypes=["float32"], last_axis_only=True)
def softmax(x: Buffer, out: Buffer) -> None:
    weights = np.exp(x.memory - x.memory.max(axis=1, keepdims=True))
    out.memory[...] = weights / weights.sum(axis=1, keepdims=True)


@polyops.register_kernel("softmax_grad", device="demo", backend="vendor", dtypes=["float32"], last_axis_only=True)
def softmax_grad(y: Buffer, dy: Buffer, out: Buffer) -> None:
    out.memory[...] = y.memory * (dy.memory - (dy.memory * y.memory).sum(axis=1, keepdims=True))
