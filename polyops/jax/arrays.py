"""JAX's arrays and tracers. Outside a transformation, kernels read an array through NumPy, or through CuPy on a GPU."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from polyops.arrays import library_of
from polyops.arrays.library import Library
from polyops.core import dtypes
from polyops.core.errors import ArgumentError, ArgumentTypeError, StateError
from polyops.core.loading import LazyModule
from polyops.core.problem import ArrayInfo
from polyops.core.registry import OPS
from polyops.core.shapes import Shape
from polyops.core.symbolic import per_shape
from polyops.dispatch.op import Arrays, Call, Plan
from polyops.jax import staging, wide
from polyops.jax.runtime.recording import compute_stream
from polyops.masks import DropoutMask

cupy = LazyModule("cupy")


def _stream(handle: int) -> Any:
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


@functools.cache
def _stream_of_xla(device: Any) -> Any:
    return _stream(compute_stream(device))


def _in_order_with_xla(run: Plan, device: Any, arrays: Arrays, out: Any, scalars: Arrays) -> Any:
    """XLA hands out a dropped or donated array's memory at once, to later work on its own stream.

    So a call whose results are JAX's runs on that stream. Then nothing need keep its arrays alive, or wait for it.
    """
    own, home = _stream_of_xla(device), f"cuda:{device.local_hardware_id}"
    foreign = {library_of(array) for array in arrays if array is not None and not isinstance(array, jax.Array)}
    handles = {library.stream_getter(home)() for library in foreign if library.name != "NumPy"}
    with cupy.cuda.Device(device.local_hardware_id):
        others = list(map(_stream, handles))
        if not isinstance(arrays[0], jax.Array):
            results = run(arrays, out, scalars)
            for stream in (cupy.cuda.get_current_stream(), *others):
                own.wait_event(stream.record())
            return results
        for stream in others:
            own.wait_event(stream.record())
        with own:
            results = run(arrays, out, scalars)
        for stream in others:
            stream.wait_event(own.record())
        return results


@per_shape
def _plan(call: Call, eager: Plan) -> Plan:
    seed_at = call.op.arrays.index("seed") if call.op.name in OPS and "seed" in call.op.arrays else 0

    def plan(arrays: Arrays, out: Any, scalars: Arrays) -> Any:
        if seed_at and isinstance(arrays[seed_at], jax.Array):
            arrays = (*arrays[:seed_at], wide.typed_if_raw(arrays[seed_at], arrays[0]), *arrays[seed_at + 1 :])
        if staging.is_needed(arrays):
            if out is not None:
                raise ArgumentError(f"out cannot be used: {LIBRARY.why_no_out()}")
            return staging.staged(call, arrays, scalars)
        for array in arrays:
            if isinstance(array, jax.Array) and (device := _device_of(array)).platform == "gpu":
                return _in_order_with_xla(eager, device, arrays, out, scalars)
        return eager(arrays, out, scalars)

    return plan


def _device_of(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer) or array.sharding.num_devices > 1:
        raise ArgumentTypeError("this needs a JAX array on one device, and not one that is traced or sharded")
    (device,) = array.sharding.device_set
    return device


class JaxArrays(Library):
    name = "JAX"
    signature = operator.attrgetter("__class__")
    is_lazy = True  # when XLA runs the call. Otherwise the checks are made on what `direct` gives

    def info(self, array: Any) -> ArrayInfo:
        if not all(isinstance(size, int) for size in array.shape):
            raise ArgumentError(f"a kernel needs known sizes, but an array has the symbolic shape {array.shape}")
        return ArrayInfo.contiguous(array.shape, dtypes.UINT64 if wide.is_key(array) else dtypes.from_any(array.dtype))

    def device(self, array: Any) -> str:
        device = _device_of(array)
        return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else "cpu"

    def is_direct(self, array: Any) -> bool:
        return False

    def is_captured(self, array: Any) -> bool:
        return False  # and a traced or sharded array has no one device to ask about

    def is_traced(self, array: Any) -> bool:
        return staging.is_transforming()

    def direct(self, array: Any) -> Any:
        if wide.is_key(array):
            return wide.joined(self.direct(jax.random.key_data(array)))
        if (device := _device_of(array)).platform != "gpu":
            if array.dtype.kind == "V":  # JAX keeps the view of a bfloat16 on its array, which then cannot be donated
                array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
            return np.asarray(array)
        with cupy.cuda.Device(device.local_hardware_id):
            return cupy.from_dlpack(array)

    def restore(self, result: Any, like: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtypes.from_any(result.dtype)))
        if self.device(like) != "cpu":
            return jax.dlpack.from_dlpack(result.astype(dtype, copy=False))
        device = _device_of(like) if like.committed else None
        return jax.device_put(np.asarray(result).astype(dtype, copy=False), device, may_alias=True)

    def take_over(self, call: Call, arrays: Arrays, out: Any, plain: Callable[[], Plan]) -> Plan | None:
        others = {library_of(array) for array in arrays if array is not None} - {self}
        return None if any(library.is_lazy for library in others) else _plan(call, plain())

    def rearranged(self, array: Any, shape: Shape, order: Shape) -> Any:
        return jax.numpy.broadcast_to(array, shape).transpose(order)

    def from_host(self, array: np.ndarray, device: str) -> Any:
        kind, _, number = device.partition(":")
        places = jax.local_devices(backend=kind)
        return jax.device_put(array, next(p for p in places if not number or p.local_hardware_id == int(number)))

    def why_unwritable(self, array: Any) -> str | None:
        return self.why_no_out()

    def why_no_out(self) -> str | None:
        return "JAX arrays are immutable"

    def as_seed(self, array: Any) -> Any:
        return wide.as_key(array)

    def fresh_seed(self, array: Any) -> Any:
        if self.is_traced(array):
            raise StateError("seed=None would freeze one draw into the JAX program: pass a key as seed")
        return super().fresh_seed(array)


def _flatten_mask(mask: DropoutMask) -> tuple[Arrays, Any]:
    """A 64-bit seed on the host may not fit in a JAX array, and so is static."""
    is_static = isinstance(mask.seed, int) or (isinstance(mask.seed, np.ndarray) and mask.seed.itemsize == 8)
    seed = int(mask.seed) % 2**64 if is_static and not np.ndim(mask.seed) else None
    return (mask.seed if seed is None else None,), (mask.shape, mask.ratio, seed, mask.offset, mask.training)


def _unflatten_mask(fields: Any, children: Arrays) -> DropoutMask:
    mask = DropoutMask(*fields)
    return replace(mask, seed=children[0]) if mask.seed is None else mask


jax.tree_util.register_pytree_node(DropoutMask, _flatten_mask, _unflatten_mask)

LIBRARY = JaxArrays()
