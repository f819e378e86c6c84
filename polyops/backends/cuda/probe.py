"""Finds out what of CUDA is usable, and says what to install where it is not."""

import functools
import importlib.util
import os

_INSTALL = "install polyops with the extra cuda12 or cuda13, whichever your driver and PyTorch use"
_OLDEST_GPU = (7, 5)


def why_no_gpu() -> str | None:
    return _why_no_gpu(os.getpid())  # CUDA does not survive a fork


@functools.cache
def _why_no_gpu(process: int) -> str | None:
    try:
        from polyops.backends.cuda import driver
    except ImportError as error:
        return f"the CUDA packages are missing ({error}): {_INSTALL}"
    try:
        return None if driver.gpu_count() else "the NVIDIA driver finds no GPU"
    except (RuntimeError, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(" :.")
        return f"no NVIDIA GPU can be used ({reason}): check the driver, and after a fork start processes with spawn"


def gpu_count() -> int:
    from polyops.backends.cuda import driver

    return driver.gpu_count()


@functools.cache
def why_no_cupy() -> str | None:
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        return f"CuPy, which holds this input on the GPU, cannot be imported ({str(error).strip()}): {_INSTALL}"
    return None


def why_no_numba(device: str) -> str | None:
    from polyops.backends.cuda import driver

    # Found, not imported: that takes a second, and cached kernels do without it.
    if importlib.util.find_spec("numba_cuda") is None:
        return f"numba-cuda is missing: {_INSTALL}"
    capability = driver.capability(int(device.partition(":")[2] or 0))
    return "the GPU has compute capability {}.{}, below 7.5".format(*capability) if capability < _OLDEST_GPU else None


@functools.cache
def why_no_cudnn(device: str) -> str | None:
    from polyops.backends.cuda import cudnn

    try:
        cudnn.library()
    except (RuntimeError, OSError) as error:
        return f"cuDNN cannot be loaded ({str(error).splitlines()[0]}): {_INSTALL}"
    return None
