"""Layers for code without autograd. `forward` keeps what `backward` needs; calls nest last in, first out."""

import hashlib
import os
import secrets
import struct
from typing import Any

from polyops import masks, ops
from polyops.arrays import library_of
from polyops.core.annotations import Algorithm, Input, Like
from polyops.core.errors import StateError, naming
from polyops.core.shapes import Axis
from polyops.dispatch import checks
from polyops.dispatch.op import Array
from polyops.ops._softmax import ALGORITHMS

__all__ = ["Dropout", "Softmax"]


class _Layer:
    def __init__(self, device: str | None, backend: str | None) -> None:
        self.device, self.backend = device, backend
        self.kept: list[Any] = []

    def _gradient(self, kept: Any, dy: Array) -> Array:
        raise NotImplementedError

    def backward(self, dy: Input[Like]) -> Like:
        """The gradient for the latest `forward` that has had none. If `dy` is refused, that one still waits."""
        if not self.kept:
            raise StateError(f"{type(self).__name__}.backward: no forward call with training=True is waiting for it")
        dx = self._gradient(self.kept[-1], dy)
        self.kept.pop()
        return dx

    def reset(self) -> None:
        """Drop what `forward` calls have kept."""
        self.kept.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {"version": masks.FORMAT_VERSION, **self.__dict__, "kept": list(self.kept)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(masks.checked_state("layer", state))


class Softmax(_Layer):
    """`ops.softmax` with algorithm "accurate", "fast" or "log". It keeps its result, so do not overwrite that.

    >>> layer = polyops.layers.Softmax()
    >>> layer.forward([0.0, np.log(3)])
    array([0.25, 0.75])
    >>> layer.backward([1.0, 0.0])
    array([ 0.1875, -0.1875])
    """

    def __init__(
        self,
        algorithm: Algorithm = "accurate",
        axis: Axis = -1,
        *,
        device: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(device, backend)
        with naming("Softmax"):
            checks.choice("algorithm", algorithm, ALGORITHMS)
        self.algorithm, self.axis = algorithm, axis

    def forward(self, x: Input[Like], training: bool = True) -> Like:
        """The softmax of `x`. With `training=False` nothing is kept."""
        with naming("Softmax.forward"):
            training = checks.flag("training", training)
        y = ops.softmax(x, self.axis, algorithm=self.algorithm, device=self.device, backend=self.backend)
        if training:
            self.kept.append(y)
        return y

    def _gradient(self, kept: Any, dy: Array) -> Array:
        return ops.softmax_grad(kept, dy, self.axis, algorithm=self.algorithm, device=self.device, backend=self.backend)


class Dropout(_Layer):
    """`ops.dropout` with a new pattern at each call. A pickled layer continues its sequence.

    Training call k, counted from 0, uses as its seed the 8-byte BLAKE2b digest of `seed` and k, all
    little-endian uint64. With `seed=None` the layer draws its seed when it is made, and again in a
    forked child.

    >>> layer = polyops.layers.Dropout(0.5, seed=7)
    >>> y = layer.forward(np.ones(100))
    >>> np.array_equal(layer.backward(np.ones(100)), y)
    True
    """

    drawn: tuple[int, int] | None = None  # the process that drew a seed, and that seed

    def __init__(
        self, ratio: float = 0.5, seed: int | None = None, *, device: str | None = None, backend: str | None = None
    ) -> None:
        super().__init__(device, backend)
        with naming("Dropout"):
            self.ratio = checks.ratio(ratio)
            self.seed = secrets.randbits(64) if seed is None else masks.unsigned("seed", seed)
        self.calls = 0
        self.drawn = (os.getpid(), self.seed) if seed is None else None

    def _redraw_after_fork(self) -> None:
        if self.drawn and self.drawn[0] != os.getpid() and self.drawn[1] == self.seed:
            self.seed = secrets.randbits(64)
            self.drawn = os.getpid(), self.seed

    def __getstate__(self) -> dict[str, Any]:
        self._redraw_after_fork()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.drawn = self.drawn and (os.getpid(), self.drawn[1])  # loading it continues the sequence, in any process

    def forward(self, x: Input[Like], training: bool = True) -> Like:
        """`x` with the next pattern applied. With `training=False` it is copied, and nothing is kept."""
        if training and library_of(x).is_traced(x):
            raise StateError("Dropout.forward: a JAX program would repeat one pattern for ever; use ops.dropout")
        if training and library_of(x).is_captured(x):
            raise StateError("Dropout.forward: a CUDA graph would replay one pattern for ever; use ops.dropout")
        self._redraw_after_fork()
        digest = hashlib.blake2b(struct.pack("<QQ", self.seed, self.calls), digest_size=8).digest()
        seed = int.from_bytes(digest, "little")
        y, mask = ops.dropout(x, self.ratio, seed=seed, training=training, device=self.device, backend=self.backend)
        if training:
            self.kept.append(mask)
            self.calls += 1
        return y

    def _gradient(self, kept: Any, dy: Array) -> Array:
        return ops.dropout_grad(dy, kept, device=self.device, backend=self.backend)
