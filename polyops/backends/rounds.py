"""Runs a formula's rounds as kernels of their own, for rows that no one kernel can keep between them."""

from polyops.arrays.library import Library
from polyops.core.launches import in_order, picker
from polyops.core.problem import Problem
from polyops.core.registry import Launch, Prepare


def one_by_one(problem: Problem, library: Library, device: str, prepare: Prepare) -> Launch:
    """Each round reads the inputs again, and leaves its values per row in temporary arrays for the later ones."""
    *earlier, _ = rounds = problem.rounds()
    temporaries = [result for one in earlier for result in one.results]
    names = [operand.name for operand in (*problem.operands, *temporaries)]
    return in_order(
        [prepare(one, library, device) for one in rounds],
        [picker([names.index(operand.name) for operand in one.operands]) for one in rounds],
        [library.allocator(one.shape, one.dtype, device) for one in temporaries],
    )
