"""One round of a traced function, as the `Formula` that kernels run."""

import math
from dataclasses import dataclass, replace
from typing import Any

from polyops.codegen.formula import Formula, Hoisted, Named, Scope, Vectors
from polyops.codegen.simd import LOG2E, Value, constant, exp2, maximum, where
from polyops.core.problem import Problem
from polyops.fusion.hoisting import Hoister
from polyops.fusion.program import Program

_NOTHING = Program()
_LOOPED = ("key_program", "term_program", "output_program", "column_program")


def _emit(program: Program, scope: Scope, own: Named) -> Vectors:
    return program.emit(lambda name: own[name] if name in own else getattr(scope, name))


def _numbered(prefix: str, values: Vectors) -> dict[str, Value]:
    return {f"{prefix}{position}": value for position, value in enumerate(values)}


@dataclass(frozen=True)
class TracedFormula(Formula):
    """Besides the scope, its programs read this round's statistics, as `max0`, `sum0`, `exp0` and so on."""

    key_program: Program = _NOTHING
    term_program: Program = _NOTHING
    finish_program: Program = _NOTHING
    output_program: Program = _NOTHING
    column_program: Program = _NOTHING
    finished: tuple[str, ...] = ()  # the names of what `finish_program` gives
    columns: tuple[str, ...] = ()  # and of what `column_program` gives
    exp_maxima: tuple[int, ...] = ()  # for each exponential, the maximum that it is taken under
    # For each sum that is taken under a maximum: that maximum, and whether the sum is over its ties or its exponential.
    online: tuple[tuple[int, bool] | None, ...] = ()
    constant_names: tuple[str, ...] = ()
    carried: tuple[str, ...] = ()
    is_costly: bool = False
    is_elementwise: bool = False

    @property
    def max_count(self) -> int:
        return len(self.key_program.results)

    @property
    def sum_count(self) -> int:
        return len(self.term_program.results)

    @property
    def exp_count(self) -> int:
        return len(self.exp_maxima)

    @property
    def reuses_exps(self) -> bool:
        reads = self.output_program.reads | self.column_program.reads
        return any(f"exp{position}" in reads for position in range(self.exp_count))

    def constants(self, problem: Problem) -> dict[str, Any]:
        return {name: problem.constants[name] for name in self.constant_names}

    def hoisted(self, shared: frozenset[str]) -> Hoisted | None:
        hoister = Hoister(shared, frozenset(self.constant_names))

        def rewritten(formula: Any) -> Any:
            programs = {name: hoister.rewritten(getattr(formula, name)) for name in _LOOPED}
            return replace(formula, **programs, earlier_rounds=tuple(map(rewritten, formula.earlier_rounds)))

        rest = rewritten(self)
        if not hoister.names:
            return None
        program = Program.of(list(hoister.names), lambda node: None)
        first = TracedFormula(
            self.dtype, output_program=program, constant_names=self.constant_names, is_costly=True, is_elementwise=True
        )
        return Hoisted(first, tuple((name, node.dtype) for node, name in hoister.names.items()), rest)

    def _widened(self, values: Vectors) -> Vectors:
        return tuple(value.astype(self.dtype) for value in values)

    def keys(self, at: Scope) -> Vectors:
        return self._widened(_emit(self.key_program, at, {}))

    def larger(self, first: Value, second: Value) -> Value:
        return maximum(first, second, keep_nan=True)

    def exps(self, row: Scope, keys: Vectors, maxima: Vectors) -> Vectors:
        # A part of only -inf must add 0 to its row's sums. `finish` restores the NaN of a whole row of -inf.
        return tuple(exp2(keys[i] - where(maxima[i] == -math.inf, 0, maxima[i]), LOG2E) for i in self.exp_maxima)

    def terms(self, at: Scope, maxima: Vectors) -> Vectors:
        return self._widened(_emit(self.term_program, at, _numbered("max", maxima) | _numbered("exp", at.exps)))

    def rescale(self, row: Scope, sums: Vectors, old: Vectors, new: Vectors) -> Vectors:
        factors, rescaled = dict(zip(self.exp_maxima, self.exps(row, old, new), strict=True)), []
        for total, online in zip(sums, self.online, strict=True):
            if online:
                position, counts_ties = online
                total = where(old[position] == new[position], total, total * (0 if counts_ties else factors[position]))
            rescaled.append(total)
        return tuple(rescaled)

    def finish(self, row: Scope, maxima: Vectors, sums: Vectors) -> Named:
        undefined = {i: where(maxima[i] == -math.inf, math.nan, constant(0, self.dtype)) for i in self.exp_maxima}
        # Some kernels pad a sum with zeros and others do not. Adding one more gives them all the same sign.
        sums = tuple(
            total + (undefined[online[0]] if online and not online[1] else 0)
            for total, online in zip(sums, self.online, strict=True)
        )
        values = _emit(self.finish_program, row, _numbered("max", maxima) | _numbered("sum", sums))
        named = dict(zip(self.finished, self._widened(values) if self.carried else values, strict=True))
        return named | (_numbered("undefined", tuple(undefined.values())) if self.reuses_exps else {})

    def _after_finish(self, program: Program, at: Scope) -> Vectors:
        exps = at.exps if self.reuses_exps else ()
        exps = tuple(exp + getattr(at, f"undefined{position}") for position, exp in enumerate(exps))
        return _emit(program, at, _numbered("exp", exps))

    def outputs(self, at: Scope) -> Vectors:
        return self._after_finish(self.output_program, at)

    def column_terms(self, at: Scope) -> Named:
        return dict(zip(self.columns, self._after_finish(self.column_program, at), strict=True))
