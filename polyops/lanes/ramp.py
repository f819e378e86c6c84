"""Indices that rise by one from lane to lane."""

from dataclasses import dataclass

from polyops.dtypes import INT32, INT64
from polyops.lanes.value import Value, constant, maximum, minimum


@dataclass(frozen=True, eq=False)
class Ramp:
    """The indices `base + offset + lane`.

    The constant part stays apart, so that comparing 64-bit indices costs one 32-bit compare a lane.
    """

    base: Value
    offset: int = 0
    lanes: int = 1

    @property
    def first(self) -> Value:
        return self.base + self.offset

    def lane(self, lane: int) -> "Ramp":
        return Ramp(self.base, self.offset + lane)

    def value(self) -> Value:
        return self.base + constant(self._offsets(), INT64)

    def _offsets(self) -> range:
        return range(self.offset, self.offset + self.lanes)

    def distance_to(self, index: Value) -> Value:
        """`index - base` as an int32, which saturates where that changes no comparison."""
        return minimum(maximum(index - self.base, -1), 2**31 - 1).astype(INT32)

    def __eq__(self, index: Value) -> Value:  # type: ignore[override]
        return self.distance_to(index) == constant(self._offsets(), INT32)

    def __lt__(self, index: Value) -> Value:
        return self.distance_to(index) > constant(self._offsets(), INT32)
