"""Rewrites work that has a transposed operand, where other work gives the same bits and moves memory better."""

from dataclasses import replace

from polyops.backends.cuda.spec import WARP
from polyops.backends.cuda.teams import Geometry, crosswise
from polyops.backends.cuda.teams.geometry import holds
from polyops.backends.work import Work
from polyops.formulas.dropout import Copy

_FEWEST_CROSSED_BYTES = 16  # of a column, in a block: with fewer, reading costs more than a copy does


def in_any_order(work: Work) -> Work:
    """Maxima, counts and sums of integers have the same bits in any order, so transposed rows may take any teams."""
    formula, source = work.formula, work.elements[0]
    is_transposed = not work.across and 0 < abs(source.rows[-1]) < abs(source.columns[-1])
    if is_transposed and formula.reduces and formula.is_exact:
        return replace(work, across=not work.emits, batch_invariant=False)
    return work


def along_the_output(stage: Work, crossed: crosswise.Crosswise) -> Work:
    """A stage that only writes, with its vectors along a crosswise output if its own would idle or split sectors."""
    if stage.across and (crossed.splits_sectors or stage.rows[-1] < min(WARP, stage.rows[crossed.dimension])):
        return stage.with_rows_sorted(lambda dimension: dimension == crossed.dimension)
    return stage


def by_way_of_the_output(work: Work, geometry: Geometry) -> list[Work]:
    """A copy of a transposed input into the output, and the work in place there; or nothing, where that is slower."""
    crossed, is_large = crosswise.find(work), geometry.kernel == "held" and geometry.team.is_spread
    if work.across or not holds(work) or not is_large or not crossed:
        return []
    source, out = crossed.walks[0], work.out
    # An input that lies as the output does may be the output.
    others = [walk for walk in work.elements if walk is not out and walk not in crossed.walks]
    if out in crossed.walks or source.dtype != out.dtype or any(walk.itemsize == out.itemsize for walk in others):
        return []
    if crosswise.teams_in_block(work, geometry, crossed) * source.itemsize >= _FEWEST_CROSSED_BYTES:
        return []
    copied = replace(out, name=source.name, written=False)
    return [
        replace(work, formula=Copy(work.formula.dtype), walks=(replace(source, name="x"), out)),
        replace(work, walks=tuple(copied if walk is source else walk for walk in work.walks)),
    ]
