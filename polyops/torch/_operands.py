"""Brings a call's arrays, options and results into the forms that PyTorch takes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polyops.arrays import library_of, moved, named
from polyops.core import dtypes
from polyops.dispatch.op import Arrays


def torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtypes.name_of(dtype))


def listed(results: Any) -> list[Tensor]:
    """A call's result, or its tuple of them, as a list."""
    return list(results) if type(results) is tuple else [results]


def unlisted(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def plain(option: Any) -> Any:
    """With Python's numbers in place of NumPy's scalars and of tensors that hold one number."""
    if isinstance(option, (tuple, list)):
        return tuple([plain(one) for one in option])
    return option.item() if isinstance(option, (Tensor, np.ndarray, np.generic)) and not option.ndim else option


def as_tensor(array: Any, device: str | None = None) -> Any:
    """Another library's array is copied, since PyTorch would not notice if it changed before backward."""
    if array is None or (isinstance(array, Tensor) and device is None):
        return array
    direct = library_of(array).direct(array)
    tensor = moved(direct, named("torch"), device or library_of(direct).device(direct))
    return tensor if isinstance(array, Tensor) else tensor.clone()


def beside(tensor: Tensor, array: Any) -> Any:
    return as_tensor(array, library_of(tensor).device(tensor))


def alike(arrays: Arrays) -> Arrays:
    """Tensors that PyTorch's operations can mix with the first: on its device, and on its mesh if it has one."""
    tensors = [None if array is None else as_tensor(array).to(arrays[0].device) for array in arrays]
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is None or not isinstance(arrays[0], distributed.DTensor):
        return tuple(tensors)
    mesh, kind = arrays[0].device_mesh, distributed.DTensor
    return tuple([one if one is None or isinstance(one, kind) else kind.from_local(one, mesh) for one in tensors])
