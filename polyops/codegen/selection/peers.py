"""Several teams on one row. They all do the same work, except that they share the sweeps that add something up.

The last team to end the first such sweep leads, and gives the row's result. The others help for as long as they keep
up. Nothing promises that they all run at once, so no team waits for long: a helper then stops, and the leader repeats
the sweep alone. Sums are exact, so none of this changes a result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polyops.codegen.selection.team import Table, Team, int32
from polyops.codegen.simd import Value, constant, minimum, when, where
from polyops.codegen.simd.control import Variable, for_range, leavable, while_loop
from polyops.core.dtypes import BOOL, INT32

_FEWEST_LOOKS = 256  # at a tally, before a team gives up
_COLUMNS_PER_LOOK = 64  # of its share, so that on a GPU it waits several times as long as that takes


class Peers:
    _leave_if: Callable[[Value], None]

    def __init__(self, team: Team, number: Value, count: Value, tallies: Table, tally_count: Value) -> None:
        self._team, self._number, self._count = team, Variable(number), Variable(count)
        self._tallies, self._tally_count, self._tally_words = tallies, tally_count, 1 + team.formula.shared_words
        self._leads, self._sweep = Variable(number == 0), Variable(int32(0))

    def share_of(self, total: Value) -> tuple[Value, Value]:
        """This team's range of so many things."""
        each = (total + self._count.value - 1) // self._count.value
        return self._number.value * each, minimum((self._number.value + 1) * each, total)

    def clear_tallies(self) -> None:
        """An earlier stage must do this."""
        start, stop = self.share_of(self._tally_count * self._tally_words)
        with for_range(start + self._team.thread, stop, self._team.threads) as word:
            self._tallies.store(word, constant(0))

    @contextmanager
    def selecting(self) -> Iterator[None]:
        """The block that a helper leaves when it stops."""
        with leavable() as self._leave_if:
            yield

    def dismiss_helpers(self) -> None:
        self._leave_if(~self._leads.value)
        self._number.set(0)
        self._count.set(1)

    def _meet(self, tally: Value, is_last_sweep: Value) -> Value:
        """Counts this team in, and says whether all the others have come too."""
        team, count, seen = self._team, self._count.value, self._team.table("arrivals", INT32, 2)
        team.barrier()
        with when(team.thread == 0):
            arrived = Variable(self._tallies.add(tally, constant(1), is_fence=True).astype(INT32) + 1)
            leads = where(self._sweep.value == 0, arrived.value == count, self._leads.value)
            patience = team.length // count // _COLUMNS_PER_LOOK + _FEWEST_LOOKS
            looks = Variable(where(is_last_sweep & ~leads, 0, patience))
            with while_loop(lambda: (arrived.value < count) & (looks.value > 0)):
                arrived.set(self._tallies.watch(tally))
                looks.set(looks.value - 1)
            seen.store(int32(0), arrived.value)
            seen.store(int32(1), leads.astype(INT32))
        team.barrier()
        self._leads.set(seen.load(int32(1)) != 0)
        return seen.load(int32(0)) == count

    @contextmanager
    def adding_up(self, sums: Table, words: int) -> Iterator[None]:
        """A block that stores int64 sums over this team's share, and ends with a barrier.

        It may run twice. Afterwards the sums cover the row.
        """
        if not self._team.formula.shared_words:
            yield
            return
        team, is_complete = self._team, Variable(constant(False, BOOL))
        with while_loop(lambda: ~is_complete.value):
            yield
            is_complete.set(True)
            with when(self._count.value > 1):
                tally, is_last_sweep = self._sweep.value * self._tally_words, self._sweep.value + 1 == self._tally_count
                with team.each(words) as word, when((own := sums.load(word)) != 0):
                    self._tallies.add(tally + 1 + word, own)
                is_complete.set(self._meet(tally, is_last_sweep))
                self._sweep.set(self._sweep.value + 1)
                with when(is_last_sweep | ~is_complete.value):
                    self.dismiss_helpers()
                with team.each(words) as word:
                    sums.store(word, self._tallies.watch(tally + 1 + word))
                team.barrier()
