"""64-bit numbers, which JAX has only under `jax_enable_x64`, and which seeds and some results need anyway.

A seed travels as a key, and `jax.random.key(n)` is the seed n. At a custom call, any such number is two uint32 words.
"""

from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from polyops.core import dtypes
from polyops.core.errors import ArgumentError
from polyops.core.problem import Operand

_TWO_WORDS = "threefry2x32"  # the kind of key that has them, with the high one first


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_raw_key(array: Any) -> bool:
    return array.dtype == np.uint32 and array.shape[-1:] == (2,)


def typed_if_raw(seed: Any, x: Any) -> Any:
    """For an op whose seed is a scalar or has a value for each row of `x`. `jax.random.PRNGKey` gives raw keys."""
    if not _is_raw_key(seed):
        return seed
    if seed.shape == np.shape(x)[:-1]:
        raise ArgumentError(
            f"a uint32 seed of shape {seed.shape} may be a raw key or a seed for each row: "
            "pass a key through jax.random.wrap_key_data, or the rows' seeds as int32 or as keys"
        )
    return as_key(seed)


def as_key(seed: Any) -> Any:
    """From a raw key, or from integers that JAX has no 64 bits for. All else stays as it is."""
    if _is_raw_key(seed):
        return jax.random.wrap_key_data(seed, impl=_TWO_WORDS)
    if is_key(seed) or seed.dtype.kind not in "iu" or (isinstance(seed, jax.Array) and seed.dtype.itemsize == 8):
        return seed
    xp = jnp if isinstance(seed, jax.Array) else np
    high = seed >> 32 if seed.dtype.itemsize == 8 else -(seed < 0).astype(np.int32)
    return jax.random.wrap_key_data(xp.stack([high.astype(np.uint32), seed.astype(np.uint32)], -1), impl=_TWO_WORDS)


def from_host(array: np.ndarray) -> Any:
    """As a JAX array. Integers that it would cut short, such as seeds, become keys."""
    is_cut = array.dtype.kind in "iu" and (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) != array).any()
    return as_key(array) if is_cut else jnp.asarray(array)


def joined(words: Any) -> Any:
    """The uint64 of each key's last two words, which may be of NumPy, CuPy or JAX."""
    words = words.astype(np.uint64)
    return (words[..., -2:-1] << 32 | words[..., -1:])[..., 0]


def stored_type(operand: Operand) -> Any:
    """The operand's shape and dtype at a custom call."""
    if operand.dtype.itemsize == 8 and not jax.config.jax_enable_x64:
        return jax.ShapeDtypeStruct((*operand.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(operand.shape, dtypes.to_numpy(operand.dtype))


def stored(array: Any) -> Any:
    """An input, with the dtype of its `stored_type`."""
    if not is_key(array):
        return array
    words = jax.random.key_data(array)
    return joined(words) if jax.config.jax_enable_x64 else words[..., -2:][..., ::-1]


def loaded(array: Any, result: Operand) -> Any:
    """A result of its `stored_type`, in the dtype that JAX has for it."""
    if array.dtype.itemsize == result.dtype.itemsize:
        return array
    narrow = jax.dtypes.canonicalize_dtype(result.dtype)
    with jax.enable_x64(True):
        return jax.lax.bitcast_convert_type(array, result.dtype).astype(narrow)
