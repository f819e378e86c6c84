"""Cuts a simplified graph into rounds, and each round into the programs of a formula."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from polyops.core.dtypes import FLOAT32, FLOAT64
from polyops.fusion.formula import TracedFormula
from polyops.fusion.graph import REDUCTIONS, Node, apply, in_order
from polyops.fusion.program import Program
from polyops.fusion.rounds import Rounds

Nodes = tuple[Node, ...]
NamedNodes = tuple[tuple[str, Node], ...]


def _compute_dtype(nodes: Sequence[Node], outputs: Nodes) -> np.dtype:
    """A float64 that only a row's results need does not slow the loops over its elements."""
    looped = [node for node in nodes if node.is_element or node.op in REDUCTIONS]
    return FLOAT64 if any(node.dtype == FLOAT64 for node in (*looped, *outputs)) else FLOAT32


class _Lowering:
    """It works from the last round back, since each round must leave what the later ones turn out to read."""

    def __init__(self, nodes: Sequence[Node], dtype: np.dtype) -> None:
        self.rounds, self.dtype = Rounds(), dtype
        self.reductions = [node for node in nodes if node.op in REDUCTIONS]
        self.constants = tuple(node.label for node in nodes if node.op == "constant")
        self.carried: dict[Node, str] = {}

    def _reader(self, number: int, own: dict[Node, str]) -> Callable[[Node], str | None]:
        """Names what a program of that round reads: its own statistics, and what earlier rounds carry."""

        def name_of(node: Node) -> str | None:
            if node in own:
                return own[node]
            # A row value that the formula's dtype cannot hold is computed again from those that it can.
            fits = node.dtype.kind == "f" and node.dtype.itemsize <= self.dtype.itemsize
            if fits and not node.is_element and 0 < self.rounds[node] < number:
                return self.carried.setdefault(node, f"carried{len(self.carried)}")
            return None

        return name_of

    def round(
        self, number: int, finished: Sequence[tuple[str, Node]], outputs: Nodes = (), columns: NamedNodes = ()
    ) -> TracedFormula:
        maxima, sums = (
            [one for one in self.reductions if (one.op, self.rounds[one]) == (op, number)] for op in ("max", "sum")
        )
        online = [self.rounds.online(one) for one in sums]
        exps = {one.factor: maxima.index(one.maximum) for one in online if one and not one.counts_ties}
        names = {
            prefix: {node: f"{prefix}{position}" for position, node in enumerate(group)}
            for prefix, group in (("max", maxima), ("sum", sums), ("exp", list(exps)))
        }
        shared: dict[Node, str] = {}  # the row values that the outputs read

        def after_finish(node: Node) -> str | None:
            if node.args and not node.is_element and self.reductions:
                return shared.setdefault(node, f"shared{len(shared)}")
            return names["exp"].get(node)

        keys = [functools.reduce(functools.partial(apply, "maximum"), one.args) for one in maxima]
        key_program = Program.of(keys, self._reader(number, {}))
        term_program = Program.of([one.args[0] for one in sums], self._reader(number, names["max"] | names["exp"]))
        output_program = Program.of(outputs, after_finish)
        column_program = Program.of([node for _, node in columns], after_finish)
        finished = [*finished, *((name, node) for node, name in shared.items())]
        return TracedFormula(
            self.dtype,
            key_program,
            term_program,
            Program.of([node for _, node in finished], self._reader(number, names["max"] | names["sum"])),
            output_program,
            column_program,
            finished=tuple(name for name, _ in finished),
            columns=tuple(name for name, _ in columns),
            exp_maxima=tuple(exps.values()),
            online=tuple(one and (maxima.index(one.maximum), one.counts_ties) for one in online),
            constant_names=self.constants,
            is_costly=bool(exps) or max(key_program.cost + term_program.cost, output_program.cost) >= 1,
        )


@functools.lru_cache(maxsize=256)
def lowered(outputs: Nodes, rows: NamedNodes, columns: NamedNodes) -> TracedFormula:
    """The formula with those outputs, row results, and terms of sums down the columns."""
    per_element = (*outputs, *(node for _, node in columns))
    nodes = in_order([*per_element, *(node for _, node in rows)])
    lowering = _Lowering(nodes, _compute_dtype(nodes, per_element))
    count = max((lowering.rounds[node] for node in lowering.reductions), default=1)
    last, earlier = lowering.round(count, rows, outputs, columns), []
    for number in range(count - 1, 0, -1):
        carried = {name: node for node, name in lowering.carried.items() if lowering.rounds[node] == number}
        earlier.append(replace(lowering.round(number, list(carried.items())), carried=tuple(carried)))
    is_elementwise = not (lowering.reductions or rows or columns)
    return replace(last, earlier_rounds=tuple(reversed(earlier)), is_elementwise=is_elementwise)
