"""Finds what a program would compute again for every row, such as the logarithm of a column's scale."""

from polyops.fusion.graph import Node, in_order
from polyops.fusion.program import Program

_LEAST_COST = 0.5  # in exponentials: a division or a square root is worth one more load


class Hoister:
    """`shared` names the inputs that are the same for every row. `names` gathers the values to compute beforehand."""

    def __init__(self, shared: frozenset[str], constants: frozenset[str]) -> None:
        self._shared, self._known = shared, shared | constants
        self.names: dict[Node, str] = {}

    def rewritten(self, program: Program) -> Program:
        """The program, reading those values by name."""
        roots, fixed = program.nodes(), set[Node]()
        for node in in_order(roots):
            if node.label in self._known if node.op == "read" else fixed.issuperset(node.args):
                fixed.add(node)
        for node in in_order(roots, fixed.__contains__):
            if node in fixed and node not in self.names:
                own = Program.of([node], lambda node: None)
                if own.cost >= _LEAST_COST and not self._shared.isdisjoint(own.reads):
                    self.names[node] = f"hoisted{len(self.names)}"
        return Program.of(roots, self.names.get)
