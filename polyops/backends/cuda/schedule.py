"""Lays a loop nest out as CUDA grids: one, or a few stages for rows that are cut into parts."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from polyops.backends import column_sums
from polyops.backends.cuda import tuning
from polyops.backends.cuda.key import ACCESS_BYTES, LINE_BYTES, PASSES, WARP, KernelKey, rounds_of
from polyops.backends.cuda.tuning import banded, block, selection, transposed
from polyops.backends.cuda.tuning.config import Arch, LaunchConfig, needs_row_twice, shared_inputs
from polyops.codegen.layout import Binding, Layout, StrideKind, bind, dimensions, size_param
from polyops.codegen.loop_nest import LoopNest, View
from polyops.codegen.selection.formula import Selection
from polyops.codegen.split import WORKSPACE, split
from polyops.core.dtypes import INT32, INT64
from polyops.core.shapes import ceil_div
from polyops.core.symbolic import concrete, larger

Names = frozenset[str]
Params = dict[str, int]

_MIN_OVERLAPPED = 1 << 15  # elements: below this the host's time is what counts, and overlapping adds to it
_INT32_LIMIT = 1 << 28  # for sizes and strides in an int32: kernels divide numbers up to four times as large


class Grid(NamedTuple):
    """One launch."""

    key: KernelKey
    fixed: bytes  # the params that follow the call's own
    blocks: int
    block: tuple[int, int]  # a row group's threads, and the groups
    cluster: int
    overlaps: bool  # it may start while the kernel before it ends


class Schedule(NamedTuple):
    grids: list[Grid]
    workspace_bytes: int = 0


def divisor_params(size: int, bits: int) -> tuple[int, int]:
    """A GPU cannot divide, so `CudaEmitter.divide` multiplies by this inverse, a signed integer, and then shifts."""
    size = larger(size, 1)
    shift = (size - 1).bit_length()
    return ceil_div(1 << bits - 1 + shift, size) - (1 << bits), shift


def _loads_whole(nest: LoopNest, config: LaunchConfig, misaligned: Names, view: View) -> bool:
    size = config.lanes * view.itemsize
    others = (*view.rows[:-1], *view.columns) if nest.is_outer else (*view.rows, *view.columns[:-1])
    aligned = view.base not in misaligned and not any(offset % size for offset in (view.start or 0, *others))
    overlaps = nest.is_outer and nest.inner_size % config.lanes
    return config.lanes == 1 or (aligned and not overlaps and size <= ACCESS_BYTES and not config.group.interleave)


def _bind(nest: LoopNest, config: LaunchConfig, misaligned: Names, divisors: Params, settings: Params) -> Binding:
    """With the grid's own params, and what it takes to divide by `divisors` and by the nest's sizes."""
    settings |= {f"zero_for_{name}{number}": 0 for number in range(len(rounds_of(nest.formula))) for name in PASSES}
    params = {f"grid.{name}": value for name, value in settings.items()}
    # A GPU takes two to four instructions for each one on an int64.
    largest = functools.reduce(larger, map(abs, (dimensions(nest) | params).values()))
    index_dtype = INT32 if largest < _INT32_LIMIT else INT64
    sizes = {size_param("row", d): size for d, size in enumerate(nest.rows) if d}
    sizes |= {size_param("column", d): size for d, size in enumerate(nest.columns) if d}
    for name, size in (sizes | divisors).items():
        params[f"{name}.inverse"], params[f"{name}.shift"] = divisor_params(size, 8 * index_dtype.itemsize)
    return bind(nest, config.lanes, params, functools.partial(_loads_whole, nest, config, misaligned), index_dtype)


def _cached(nest: LoopNest, layout: Layout) -> tuple[str, ...]:
    """The inputs that are whole vectors and the same for every row, where a row would keep them for several passes."""
    if not (needs_row_twice(nest) or nest.column_results):
        return ()
    whole = {operand.name for operand in layout.operands if operand.lane_stride is StrideKind.UNIT}
    return tuple(view.name for view in shared_inputs(nest) if view.name in whole)


def _grid(nest: LoopNest, config: LaunchConfig, arch: Arch, misaligned: Names, backwards: int = 0) -> Grid:
    group, block_groups, is_banded = config.group, config.block_groups, config.kernel == "banded"
    found = None if is_banded else transposed.find(nest)
    names: tuple[str, ...] = ()
    if found and (transposing := transposed.block_groups(nest, config, found)) > 1:
        nest = nest.with_rows_sorted(lambda dimension: dimension != found.dimension)
        group, block_groups, names = replace(group, max_warps=config.warps_rounded_up), transposing, found.names
    threads = group.width * group.threads_per_row * config.warps
    groups = (
        block_groups
        if group.max_blocks > 1 or block_groups > 1 or is_banded
        else larger(block.MIN_THREADS // threads, 1)
    )

    # An outer group takes the next `width` vectors of rows, even from two outer indices, unless it is wider than one.
    inner_vectors = larger(ceil_div(nest.inner_size, config.lanes), group.width) if nest.is_outer else nest.inner_size
    apart = nest.rows[0] if names and nest.is_outer else 1
    row_vectors = math.prod(nest.rows[:-1]) // apart * inner_vectors
    count = apart * ceil_div(row_vectors, group.width)
    clusters = ceil_div(count, groups * group.rows_per_group)
    distance = 0 if found else block.prefetch_distance(nest, config, arch, clusters)

    divisors = {size_param("row", 0): nest.rows[0]} if names else {}
    divisors |= {"grid.inner_vectors": inner_vectors} if nest.is_outer else {}
    sizes = {"count": count, "row_vectors": row_vectors, "inner_vectors": inner_vectors, "prefetch_distance": distance}
    sizes |= {"warps": config.warps, "blocks": config.blocks, "backwards": backwards}
    if is_banded:
        sizes["steps"], clusters = clusters, column_sums.band_count(clusters, arch.multiprocessors)
    layout, fixed = _bind(nest, config, misaligned, divisors, sizes)
    ragged, prefetches = bool(group.interleave or (not nest.is_outer and nest.length % config.lanes)), bool(distance)
    is_in_order = not names or len(nest.rows) == 1  # groups that transpose count along the first dimension
    coalesced = block.coalesced_rows(nest, config, groups, misaligned) if is_in_order and not is_banded else 0
    cached = () if config.kernel == "looped" or names else _cached(nest, layout)
    key = KernelKey(
        config.kernel, layout, group, arch.capability, ragged, block_groups, names, coalesced, prefetches, cached
    )
    overlaps = key.overlaps_launch and (WORKSPACE in nest.arguments or nest.row_count * nest.span >= _MIN_OVERLAPPED)
    return Grid(concrete(key), fixed, clusters * config.blocks, (threads, groups), config.blocks, overlaps)


def _cut(nest: LoopNest, config: LaunchConfig) -> LoopNest:
    return nest.in_parts(config.part) if config.part else nest


def _writes_whole_lines_in_halves(nest: LoopNest) -> bool:
    """Whether a row's outputs are the two halves of one cache line. Such rows can be written in any order."""
    is_halved = len(nest.outputs) == 2 and nest.outputs[0].base == nest.outputs[1].base
    return is_halved and not nest.is_outer and 2 * nest.length * nest.outputs[0].itemsize == LINE_BYTES


def _for_selection(nest: LoopNest, formula: Selection, arch: Arch, misaligned: Names) -> Schedule:
    configs = selection.configs_for(nest, formula, arch)
    has_workspace, tallies = len(configs) > 1, selection.SHARED_SWEEPS if configs[-1].blocks > 1 else 0
    row_bytes = formula.row_bytes(nest.length, tallies) if has_workspace else 0
    nest = replace(nest, is_outer=False, arguments={**nest.arguments, **({WORKSPACE: INT64} if has_workspace else {})})

    def grid(config: LaunchConfig) -> Grid:
        sizes = {"warps": config.warps, "blocks": config.blocks, "tallies": tallies, "row_bytes": row_bytes}
        sizes["count"] = blocks = nest.row_count * config.blocks  # which also decides the width of the indices
        layout, fixed = _bind(nest, config, misaligned, {"grid.blocks": config.blocks}, sizes)
        ragged = bool(nest.length % config.lanes)
        key = KernelKey(config.kernel, layout, config.group, arch.capability, ragged, 1, (), 0, False, ())
        overlaps = key.overlaps_launch and has_workspace
        return Grid(concrete(key), fixed, blocks, (WARP * config.warps, 1), 1, overlaps)

    return Schedule(list(map(grid, configs)), nest.row_count * row_bytes)


def schedule_for(nest: LoopNest, arch: Arch, misaligned: Names = frozenset()) -> Schedule | None:
    """None if the formula's rounds must run one by one. `misaligned` names the addresses that 16 does not divide."""
    if isinstance(nest.formula, Selection):
        return _for_selection(nest, nest.formula, arch, misaligned)
    if nest.column_results:
        return Schedule([_grid(nest, banded.config_for(nest), arch, misaligned)])
    if transposed.find(nest):
        nest = replace(nest, batch_invariant=False)
    elif _writes_whole_lines_in_halves(nest):  # and scattered lines cost more to read than to write
        strides = nest.elements[0].rows
        nest = nest.with_rows_sorted(lambda dimension: -abs(strides[dimension]))
    # A row that stays in registers may as well be laid out for the output, with the input transposed on its way in.
    if transposed.has_inner_output(nest):
        inner = replace(nest, is_outer=False)
        nest = inner if tuning.config_for(inner, arch).kernel == "resident" else nest
    config = tuning.config_for(nest, arch)
    if nest.formula.earlier_rounds and config.kernel != "resident":
        return None
    if config.part is None or not nest.formula.reduces:
        return Schedule([_grid(_cut(nest, config), config, arch, misaligned)])
    partial, combine, epilogue, workspace_bytes = split(nest, config.part)
    grids = [_grid(partial, config, arch, misaligned), _grid(combine, tuning.for_any_length(combine), arch, misaligned)]
    if epilogue:
        if epilogue.is_outer or transposed.find(epilogue):  # what suited reading may not suit writing
            epilogue = transposed.along_the_output(epilogue)
            config = tuning.config_for(epilogue, arch)
        # It starts from the end, which the cache still has from the first stage.
        grids.append(_grid(_cut(epilogue, config), config, arch, misaligned, backwards=1))
    return Schedule(grids, workspace_bytes)
