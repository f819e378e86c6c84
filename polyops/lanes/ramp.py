"""Indices that rise evenly from lane to lane."""

from dataclasses import dataclass, replace

from polyops.dtypes import INT32, INT64, UINT32
from polyops.lanes.value import Value, constant, maximum, minimum


@dataclass(frozen=True, eq=False)
class Ramp:
    """The indices `base + slide + offset + step * lane`, where `slide` is a small int32.

    The parts stay apart, so that comparing 64-bit indices costs one 32-bit compare a lane.
    """

    base: Value
    offset: int = 0
    lanes: int = 1
    step: int = 1  # a power of two
    slide: Value | int = 0

    @property
    def first(self) -> Value:
        return self.base + self.slide + self.offset

    def lane(self, lane: int) -> "Ramp":
        return replace(self, offset=self.offset + self.step * lane, lanes=1)

    def value(self) -> Value:
        return self.first + constant(range(0, self.lanes * self.step, self.step), INT64)

    def offsets(self) -> Value:
        return constant(range(self.offset, self.offset + self.lanes * self.step, self.step), INT32)

    def distance_to(self, index: Value) -> Value:
        """`index - base - slide` as an int32, which saturates where that changes no comparison."""
        return minimum(maximum(index - self.base, -1), 2**31 - 1).astype(INT32) - self.slide

    def __eq__(self, index: Value) -> Value:  # type: ignore[override]
        return self.distance_to(index) == self.offsets()

    def __lt__(self, index: Value) -> Value:
        return self.distance_to(index) > self.offsets()

    def holds(self, index: Value) -> Value:
        """Whether any lane equals a one-lane index."""
        lane_bits = (self.lanes - 1) * self.step
        return ((self.distance_to(index) - self.offset).view(UINT32) & (0xFFFFFFFF ^ lane_bits)) == 0
