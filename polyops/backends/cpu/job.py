"""The job that CPU steps are given."""

import numpy as np
from llvmlite import ir

from polyops.backends.cpu import machine
from polyops.backends.cpu.schedules.plans import CpuSpec
from polyops.backends.job import Job
from polyops.backends.spec import Access, Step
from polyops.dtypes import INT64
from polyops.lanes import Ramp, Value, Values, branch, when
from polyops.problem import Role


class CpuJob(Job):
    """Its words lie in memory, at the address that the kernel was given."""

    target = machine.CpuTarget()

    def __init__(self, spec: CpuSpec, words: ir.Value) -> None:
        super().__init__(spec.layout)
        self.spec, self._words_address = spec, Value(words, INT64)

    def word_bits(self, position: int) -> Value:
        return machine.load_unchanging(self._words_address + 8 * position)

    def fetch(self, bits: np.dtype, address: Value, lanes: int, live: Value | None) -> Value:
        return machine.load(bits, address, lanes)

    def put(self, address: Value, bits: Value, live: Value | None) -> None:
        machine.store(address, bits)

    def divide(self, index: Value, word: str) -> tuple[Value, Value]:
        quotient, remainder = super().divide(index, word)
        return machine.settled(quotient), machine.settled(remainder)

    def _lies_whole(self, operand: Access, row: Values, column: Ramp | None) -> Value | None:
        """Whether these lanes are side by side, for an operand where that varies from vector to vector."""
        if operand.lane_step is Step.RUNS and column is not None:
            run = self.word(f"work.column{self.layout.column_rank - 1}")
            return column.first % run + self.lanes <= run
        if operand.lane_step is Step.UNIT and "last_lane" in row:
            return row.last_lane == self.lanes - 1
        return None

    def read_bits(self, operand: Access, row: Values, column: Ramp | None, live: Value | None = None) -> Value:
        whole = self._lies_whole(operand, row, column)
        if whole is None:
            return super().read_bits(operand, row, column)
        return branch(
            whole,
            lambda: machine.load(operand.bits, self.address(operand, row, column), self.lanes),
            lambda: self.gather(operand, row, column),
        )

    def write_bits(
        self, operand: Access, row: Values, column: Ramp | None, bits: Value, live: Value | None = None
    ) -> None:
        whole = self._lies_whole(operand, row, column)
        if whole is None:
            super().write_bits(operand, row, column, bits)
            return
        with when(whole, likely=True):
            machine.store(self.address(operand, row, column), bits)
        with when(~whole, likely=False):
            self.scatter(operand, row, column, bits)

    def column(self, first: Value) -> Ramp:
        return Ramp(first, 0, 1 if self.layout.across else self.lanes)

    def at(self, row: Values, column: Value) -> Values:
        """What the formula sees at a column."""
        return self.view(row, self.column(column), self.load(row, self.column(column)))

    def streams(self) -> list[Access]:
        """The operands worth prefetching."""
        elements = (o for o in self.layout.operands if o.role is Role.ELEMENT and o.dtype is not None)
        return [operand for operand in elements if operand.lane_step is Step.UNIT]

    def weight_address(self, area: Value, position: Value) -> Value:
        return area + position * self.formula.dtype.itemsize
