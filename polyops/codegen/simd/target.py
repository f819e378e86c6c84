"""The few operations whose best instruction differs between devices, and the target now compiling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from llvmlite import ir

    from polyops.codegen.simd.value import Value


class Target(Protocol):
    """Operands are floats that already agree in dtype and lane count."""

    has_cheap_branches: bool  # a GPU's unrolled passes would spill their registers around one

    def multiply(self, a: Value, b: Value) -> Value:
        """A product that is never fused with a later sum, so that every schedule rounds alike."""

    def fma(self, a: Value, b: Value, c: Value) -> Value: ...

    def maximum(self, a: Value, b: Value, keep_nan: bool) -> Value: ...

    def reciprocal(self, value: Value) -> Value:
        """Within one unit in the last place, and exact for a power of two. A subnormal may count as 0."""

    def quotient(self, a: Value, b: Value) -> Value:
        """Within two units in the last place, over the whole range."""

    def sqrt(self, value: Value) -> Value:
        """Within two units in the last place, over the whole range."""

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """The constant term comes first, and the count is even."""

    def hardware_exp2(self, x: Value, factor: Value | float) -> Value | None: ...

    def hardware_log2(self, x: Value) -> Value | None:
        """Near 1 its error is only small in absolute terms."""

    def widen_half(self, bits: Value, dtype: np.dtype) -> Value:
        """The bits of a 16-bit float, as float32."""

    def round_to_half(self, value: Value, dtype: np.dtype) -> Value:
        """The bits of the 16-bit float nearest to a float32."""


_active: ContextVar[tuple[ir.IRBuilder, Target]] = ContextVar("active")


@contextmanager
def emitting(builder: ir.IRBuilder, target: Target) -> Iterator[None]:
    token = _active.set((builder, target))
    try:
        yield
    finally:
        _active.reset(token)


def builder() -> ir.IRBuilder:
    return _active.get()[0]


def target() -> Target:
    return _active.get()[1]
