"""Several teams on one row, which share a sweep without ever waiting for each other."""

from polyops.codegen.formula import Vectors
from polyops.codegen.selection.formula import TALLY_WORDS
from polyops.codegen.selection.team import Table, Team, int32
from polyops.codegen.simd import Value, constant, minimum, when
from polyops.codegen.simd.control import Variable
from polyops.core.dtypes import INT64


class Peers:
    """They all do the same work until the shared sweep. The last to end that goes on alone, and the others stop."""

    def __init__(self, team: Team, tally: Table, number: Value, count: Value) -> None:
        self._team, self._tally, self._number, self._count = team, tally, Variable(number), Variable(count)

    @property
    def leads(self) -> Value:
        """Whether this is the team that gives the row's result."""
        return self._number.value == 0

    def clear_tally(self) -> None:
        """An earlier stage must do this."""
        with self._team.each(TALLY_WORDS) as index:
            self._tally.store(index, constant(0))

    def share_of(self, total: Value) -> tuple[Value, Value]:
        """This team's range of so many things."""
        each = (total + self._count.value - 1) // self._count.value
        return self._number.value * each, minimum((self._number.value + 1) * each, total)

    def join(self, sums: Vectors) -> Vectors:
        """The totals of all the teams' int64 sums. They are complete only in the team that now leads."""
        team, tally, totals = self._team, self._tally, [Variable(one) for one in sums]
        with when(self._count.value > 1):
            seen = team.table("tally", INT64, TALLY_WORDS)
            with when(team.thread == 0):
                for word, own in enumerate(sums, 1):
                    tally.add(int32(word), own)
                earlier = tally.add(int32(0), constant(1), is_fence=True)
                words = [earlier, *(tally.add(int32(word + 1), constant(0)) for word in range(len(sums)))]
                for word, value in enumerate(words):
                    seen.store(int32(word), value)
            team.barrier()
            for word, total in enumerate(totals, 1):
                total.set(seen.load(int32(word)))
            self._number.set(self._count.value - 1 - seen.load(int32(0)))
            self._count.set(1)
        return tuple(total.value for total in totals)
