"""Chooses the row group for an inner reduction, whose rows run along memory.

Where the nest is batch invariant, whatever decides the order of a sum depends on the row's length and the dtypes alone.
"""

from dataclasses import replace

from polyops.backends.cuda.key import ACCESS_BYTES, WARP, RowGroup
from polyops.backends.cuda.tuning import config, transposed
from polyops.backends.cuda.tuning.config import Arch, LaunchConfig, RegisterBudget, is_costly, reduces
from polyops.codegen.loop_nest import LoopNest
from polyops.core.shapes import ceil_div

# Tables of `RegisterBudget`s, best first: small blocks overlap each other's loads and stores, and large ones serve
# where there are no clusters. The sparing ones are for formulas that need many registers themselves.
_LARGE, _LARGE_SPARING, _LARGEST = (96, 8, 16, 512), (80, 8, 16, 512), (64, 16, 16, 512)
_TWICE = (32, 4, 1, 1024), (40, 4, 16, 768), (48, 8, 16, 768), _LARGE, _LARGEST
_TWICE_SPARING = (40, 1, 1, 512), (32, 4, 1, 512), (48, 4, 16, 512), (48, 8, 16, 512), _LARGE_SPARING, _LARGEST
# With several rounds or many inputs, a cluster would come early and wait often, so a row stays in one block if it can.
_IN_ONE_BLOCK = (32, 4, 1, 1024), (32, 8, 1, 1024), (48, 8, 1, 768), (64, 8, 1, 768), (64, 16, 1, 512)
# Where instructions are the limit, a thread takes many elements to repay its share of the row's statistics.
_AMPLE = (64, 4, 8, 512), (64, 8, 8, 512), (80, 8, 8, 512), (64, 8, 16, 512)
_TWICE_IN_ONE_WARP, _TWICE_IN_ONE_WARP_SPARING = ((32, 1, 16, 1024),), ((32, 1, 16, 512),)
# A row that is needed once is resident only for the sake of a close fit.
_ONCE_COSTLY = ((48, 4, 1, 768),)
_ONCE_REDUCING = (32, 8, 16, 1024), (64, 8, 16, 512)
_ONCE_ELEMENTWISE = ((16, 8, 1, 768),)
# Checking a vector is costly, so only a tile's last is checked; or, for fewer kernels, the last two of many.
_TILE_VECTORS = (*range(12), *range(12, 33, 2))
_FEW_ROWS = 8  # they cannot fill the GPU, so checks cost them nothing
_FEW_COLUMNS = 12  # in longer rows, a kernel for each width of vector would make too many


def _widest_lanes(nest: LoopNest) -> int:
    return min(ACCESS_BYTES // config.element_bytes(nest), 8)


def _has_whole_vectors(nest: LoopNest) -> bool:
    """Other rows start at any alignment, on which a thread's columns must not depend."""
    widest, run, found = _widest_lanes(nest), nest.columns[-1], transposed.find(nest)
    if len(nest.columns) == 1 and run >= 4 * widest and not (nest.batch_invariant and reduces(nest)):
        views = (view for view in nest.elements if not found or view.name not in found.names)
        return not any(stride % (widest * view.itemsize) for view in views for stride in (view.start or 0, *view.rows))
    return run % widest == 0


def _vectors_wanted(nest: LoopNest, whole: bool, one_warp: bool) -> int:
    """Enough work for a thread to repay its shuffles and its row's results."""
    itemsize, costly = config.element_bytes(nest), is_costly(nest)
    if not whole:
        return 8 if one_warp else 12 if not costly else 16 if nest.outputs and itemsize > 2 else 24
    if not nest.outputs:
        return 8 if costly and itemsize != 4 else 4
    return 4 if one_warp or config.needs_registers(nest) else 2


def _short(nest: LoopNest, one_warp: bool) -> LaunchConfig | None:
    """For a row that fits in part of a warp."""
    widest, whole = _widest_lanes(nest), _has_whole_vectors(nest)
    takes_runs = not reduces(nest) or len(nest.columns) > 1 or nest.length < _FEW_COLUMNS
    lanes = widest if whole else config.dividing_lanes(nest.columns[-1], widest) if takes_runs else 1
    vectors, fitting = ceil_div(nest.length, lanes), config.fitting_vectors(nest, lanes, config.TILE_REGISTERS)
    if whole and nest.outputs and (config.needs_registers(nest) or not reduces(nest)):
        fitting = min(fitting, 4)
    if vectors > WARP * fitting:
        return None
    threads = config.power_of_two(ceil_div(vectors, min(_vectors_wanted(nest, whole, one_warp), fitting)), WARP)
    # Two vectors make the 32 bytes that memory moves at once; but two threads would both take a short row's logarithm.
    if threads == 1 and whole and vectors > (4 if is_costly(nest) and not nest.outputs else 1):
        threads = 2
    return config.in_one_warp(nest, lanes, vectors, threads)


def _widens(nest: LoopNest) -> bool:
    """Whether 16-bit elements are computed in float32, and so bring few bytes for their instructions."""
    return config.element_bytes(nest) < nest.formula.dtype.itemsize and not config.needs_registers(nest)


def _budgets(nest: LoopNest, one_warp: bool) -> tuple[tuple[int, int, int, int], ...]:
    if config.needs_row_twice(nest):
        usual, sparing = (_TWICE_IN_ONE_WARP, _TWICE_IN_ONE_WARP_SPARING) if one_warp else (_TWICE, _TWICE_SPARING)
        if config.needs_registers(nest):
            return sparing
        if nest.formula.exp_count and len(config.wide_inputs(nest)) > 1 and _widens(nest) and not one_warp:
            return usual[0], *_AMPLE, *usual[1:]
        is_heavy = nest.formula.earlier_rounds or len(config.wide_inputs(nest)) > 2
        return (*_IN_ONE_BLOCK, *usual) if is_heavy and not one_warp else usual
    if one_warp or nest.formula.may_skip_rows:
        return ()
    return _ONCE_COSTLY if is_costly(nest) else _ONCE_REDUCING if reduces(nest) else _ONCE_ELEMENTWISE


def _resident(
    nest: LoopNest, arch: Arch, budget: RegisterBudget, lanes: int, interleave: int, keeps_exps: bool = False
) -> LaunchConfig | None:
    """With `keeps_exps`, the budget's registers hold each element's exponentials in place of its inputs."""
    vectors = config.fitting_vectors(nest, lanes, budget.registers)
    if keeps_exps:
        vectors = min(vectors, budget.registers // (nest.formula.exp_count * lanes))
    if interleave == 2:  # loads of pairs need registers to spare
        vectors -= vectors // 8
    found = config.in_warps(nest, arch, budget, lanes, RowGroup(WARP, vectors, interleave=interleave))
    if found and keeps_exps:
        found = found._replace(group=replace(found.group, keeps_decoded=True))
    if found is None or (not nest.batch_invariant and nest.row_count <= _FEW_ROWS):
        return found
    # Large blocks in a cluster of middling size would leave multiprocessors idle.
    blocks = found.blocks
    if budget in _AMPLE:
        blocks = min(config.power_of_two(blocks), arch.max_blocks)
    elif budget in (_LARGE, _LARGE_SPARING, _LARGEST) and blocks > 1:
        blocks = arch.max_blocks
    full, vectors = config.bracket(_TILE_VECTORS, ceil_div(nest.length, WARP * lanes * found.warps * blocks))
    return found._replace(group=replace(found.group, vectors=vectors, full_vectors=full), blocks=blocks)


def _looped_registers(nest: LoopNest, lanes: int, in_pairs: bool) -> int:
    """Of data, in a thread. The first case that applies decides. Loads of pairs need registers to spare."""
    cases = (
        (nest.formula.draws and reduces(nest), 32 if lanes < 8 else 16),
        (config.is_float64_bound(nest), 32),
        ((is_costly(nest) and in_pairs) or nest.elements[0].written, 8),
        (is_costly(nest) or nest.outputs or in_pairs, 16),
    )
    return next((registers for applies, registers in cases if applies), 32)


def config_for(nest: LoopNest, arch: Arch, one_warp: bool) -> LaunchConfig:
    """`one_warp` asks for groups with at most one warp in a block."""
    if short := _short(nest, one_warp):
        return short
    lanes, interleave = _widest_lanes(nest), 0
    if nest.columns[1:]:
        lanes = config.dividing_lanes(nest.columns[-1], lanes)
    elif not _has_whole_vectors(nest):
        interleave = 2 if lanes == 8 else 1
    if nest.formula.prefers_kept_exps and nest.outputs and nest.formula.reduces and _widens(nest) and not one_warp:
        for budget in (*_AMPLE, _LARGE, _LARGEST):
            if resident := _resident(nest, arch, RegisterBudget(*budget), lanes, interleave, keeps_exps=True):
                return resident
    for budget in _budgets(nest, one_warp):
        if resident := _resident(nest, arch, RegisterBudget(*budget), lanes, interleave):
            return resident
    vectors = config.fitting_vectors(nest, lanes, _looped_registers(nest, lanes, interleave == 2))
    warp = RowGroup(WARP, vectors, interleave=interleave)
    if one_warp and not reduces(nest):  # so that a small block has the groups to cover a column's sectors
        threads = 16 if interleave == 2 else min(4 * config.element_bytes(nest), WARP)
        warp = replace(warp, threads_per_row=threads, interleave=min(interleave, 1))
    return config.looped(nest, arch, lanes, warp, nest.row_count, one_warp)
