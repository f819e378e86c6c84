"""What every CUDA schedule must keep to, and both sides of each length at which one changes."""

import math
from dataclasses import replace

import numpy as np
import pytest
from cuda_schedule_probe import AMPERE, HOPPER, TURING, assert_compiles, fitted_kernels, outline, schedule_of
from op_marks import every_op
from schedule_probe import edges, metadata_array, nest_of, nest_of_case, plain_planning, problem_of_call

from polyops import ops
from polyops.backends.cuda.key import MAX_THREADS, WARP
from polyops.backends.cuda.schedule import schedule_for
from polyops.codegen.loop_nest import nest_for
from polyops.core import dtypes, registry
from polyops.core.problem import ArrayInfo
from polyops.core.shapes import contiguous_strides
from polyops.testing import check_op
from polyops.testing.cases import make_case, takes_axis

# A formula of each kind: one resident input, two of them, nothing written, nothing reduced.
KINDS = ["softmax", "softmax_grad", "sum", "dropout"]
ARCHS = {"sm_75": TURING, "sm_80": AMPERE, "sm_90": HOPPER}
LONGEST = 1_300_000
LENGTHS = {"vectors": range(8, LONGEST, 8), "pairs": range(2, LONGEST, 8), "odd": range(1, LONGEST, 2)}


def check_edges(op, dtype, arch, lengths, inner=1):
    def shape(length):
        return (2, length) if inner == 1 else (2, length, inner)

    def at(length, arch=arch):
        return outline(nest_of(op, shape(length), 1, dtype), arch)

    found = edges(at, lengths)
    assert found
    if arch.max_blocks == 1 and arch.capability >= HOPPER.capability:  # its own schedules cover the rest
        found = [length for length in found if at(length) != at(length, HOPPER)]
    assert check_op(op, "cuda", "numba", dtype, [(shape(n), 1) for n in found], options=[False]) == len(found)


@pytest.mark.gpu
@pytest.mark.parametrize("op", KINDS)
@pytest.mark.parametrize(
    ("dtype", "lengths"),
    [("bfloat16", kind) for kind in LENGTHS] + [("float32", "vectors"), ("float32", "odd"), ("float64", "vectors")],
)
def test_inner_edges(op, dtype, lengths, chip):
    check_edges(op, dtype, chip, LENGTHS[lengths])


@pytest.mark.gpu
@pytest.mark.parametrize("op", KINDS[:3])
@pytest.mark.parametrize(("dtype", "inner"), [("float16", 72), ("float32", 3), ("float32", 36), ("float64", 33)])
def test_outer_edges(op, dtype, inner, chip):
    with fitted_kernels():
        check_edges(op, dtype, chip, range(2, LONGEST // inner), inner)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["softmax", "sum"])
def test_edges_of_small_work(op):
    shapes = [((n, inner), 0) for n in (1, 63, 64, 2048, 2049) for inner in (3, 8, 33)]
    shapes += [((2, n), None) for n in (1, 64, 65, 2048, 2049, 8192, 8193, 40_000)]
    assert check_op(op, "cuda", "numba", "float32", shapes, options=[False]) == len(shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("op", every_op())
@pytest.mark.parametrize(("shape", "axis"), [((2, 600_001), -1), ((50_000, 24), 0), ((3, 21, 40), 1)], ids=str)
def test_every_op_in_parts_and_on_short_columns(op, shape, axis):
    with fitted_kernels():
        checked = check_op(op, "cuda", "numba", "float32", [(shape, axis)], options=[True])
    assert checked or not takes_axis(op, shape, axis)


@pytest.mark.parametrize("target", ARCHS)
@pytest.mark.parametrize(
    "shape",
    [*((9, n) for n in (8, 197, 2048, 8192, 128256, 1 << 24)), *((999, n, 64) for n in (3, 150, 4096, 1 << 20))],
)
def test_schedule_compiles(shape, target):
    assert_compiles(
        schedule_for(nest_of("softmax", shape, 1, "float16" if shape[1] % 2 else "bfloat16"), ARCHS[target])
    )


@pytest.mark.parametrize(
    ("target", "shape"), [("sm_75", (3, 50_257)), ("sm_80", (300, 20_000)), ("sm_90", (1, 151_936))]
)
def test_selection_compiles(target, shape):
    case = make_case("sample", shape, -1, dtypes.FLOAT16, np.random.default_rng(0), options=True)
    assert_compiles(schedule_for(nest_of_case(case), ARCHS[target]))


@pytest.mark.parametrize(("position", "op"), list(enumerate(registry.OPS)))
def test_formula_compiles(position, op):
    dtype = dtypes.to_numpy(dtypes.FLOATS[position % 4])
    case = make_case(op, (5, 64), -1, dtype, np.random.default_rng(0), options=True)
    assert_compiles(schedule_for(nest_of_case(case), HOPPER))


def keys_of(nests):
    return {grid.key for nest in nests for grid in schedule_for(nest, HOPPER).grids}


@pytest.mark.parametrize("lengths", [range(1, 1001), range(1, 4_000_000, 4001)], ids=["short", "long"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_thousand_lengths_need_at_most_forty_kernels(lengths, dtype):
    assert len(keys_of(nest_of("softmax", (64, length), -1, dtype) for length in lengths)) <= 40


@pytest.mark.parametrize("length", [10, 64, 1000])
@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda x: ops.cross_entropy(x, np.zeros(len(x), int)), 2),
        (lambda x: ops.cross_entropy_and_grad(x, np.zeros(len(x), int)), 3),
        (ops.softmax, 1),
        (lambda x: ops.sum(x, None), 5),
        (lambda x: ops.mean(x, 0), 2),
    ],
    ids=["loss", "loss_and_grad", "softmax", "sum", "mean"],
)
def test_a_changing_number_of_rows_needs_few_kernels(call, most, length, monkeypatch):
    nests = []

    def recording(problem, library, device):
        nests.append(nest_for(problem))
        return lambda arrays, scalars: None

    monkeypatch.setattr("polyops.backends.cpu.runtime.launch.prepare", recording)
    with plain_planning():
        for rows in range(10, 411, 5):
            call(np.zeros((rows, length), np.float32))
    assert 0 < len(keys_of(nests)) <= most


def draw_layout(rng, shape, dtype):
    order = rng.permutation(len(shape))
    strides = contiguous_strides(tuple(shape[axis] for axis in order), dtype.itemsize * int(rng.choice([1, 1, 2, 16])))
    return ArrayInfo(shape, tuple(strides[place] for place in np.argsort(order)), dtype)


def problem_on(op, x, axis):
    array = metadata_array(x.shape, x.dtype, x.strides)
    return problem_of_call(op, *{"softmax_grad": (array, array, axis), "dropout": (array, 0.3)}.get(op, (array, axis)))


@pytest.mark.parametrize("op", ["softmax", "softmax_grad", "logsumexp", "sum", "dropout"])
def test_random_layouts(op):
    rng = np.random.default_rng(0)
    for _ in range(500):
        shape = [int(size) for size in rng.choice([2, 3, 5, 8, 12, 33, 64, 257], rng.integers(2, 4))]
        axis, dtype = int(rng.integers(len(shape))), np.dtype(rng.choice(["float16", "float32", "float64"]))
        shape[axis], arch = int(2 ** rng.uniform(1, 20)), AMPERE if rng.random() < 0.3 else HOPPER
        x, out = (draw_layout(rng, tuple(shape), dtype) for _ in range(2))
        problem = problem_on(op, x, axis)
        if problem.outputs and rng.random() < 0.5:
            problem = replace(problem, results=(replace(problem.results[0], info=out),))
        nest = nest_for(problem)
        for grid in schedule_for(nest, arch).grids:
            threads, layout = math.prod(grid.block), grid.key.layout
            assert threads <= grid.key.max_threads <= MAX_THREADS and threads % WARP == 0, problem
            if layout.is_outer:  # the last vector may overlap the one before, but only to read
                inner_size = param_of(grid, f"nest.row{layout.row_rank - 1}")
                writes = any(operand.written and operand.role.name == "ELEMENT" for operand in layout.operands)
                assert inner_size >= layout.lanes and not (writes and inner_size % layout.lanes), problem


def param_of(grid, name):
    values = np.frombuffer(grid.fixed, np.int64)
    return values[[name for name, _ in grid.key.layout.params[-len(values) :]].index(name)]


@pytest.mark.parametrize("op", ["softmax", "softmax_grad", "logsumexp", "sum"])
def test_the_order_of_summation_depends_on_the_length_alone(op):
    def order(rows, length, gap, misaligned=frozenset()):
        x = ArrayInfo((rows, length), ((length + gap) * dtype.itemsize, dtype.itemsize), dtype)
        grids = schedule_for(nest_for(problem_on(op, x, 1)), arch, misaligned).grids
        return [(g.key.layout.lanes, g.key.group, g.block[0], g.cluster, param_of(g, "nest.span")) for g in grids]

    rng = np.random.default_rng(0)
    for _ in range(200):
        dtype, arch = np.dtype(rng.choice(["float16", "float32", "float64"])), AMPERE if rng.random() < 0.3 else HOPPER
        length, rows, gap = int(2 ** rng.uniform(1, 22)), int(2 ** rng.uniform(1, 14)), int(rng.integers(4))
        assert order(rows, length, gap, frozenset(["x.address"])) == order(1, length, 0), (rows, length, gap, dtype)


@pytest.mark.parametrize("op", ["softmax", "sum", "max", "max_grad"])
@pytest.mark.parametrize(("shape", "axis"), [((512, 256), 0), ((8, 16, 56, 56), 1), ((20_000, 64), 0)])
def test_rows_that_lie_side_by_side_have_a_lane_each(op, shape, axis):
    schedule = schedule_of(op, np.zeros(shape, np.float32), axis, options=False)
    assert all(grid.key.layout.is_outer and not grid.key.transposed for grid in schedule.grids)


@pytest.mark.parametrize("arch", [TURING, AMPERE, HOPPER, HOPPER._replace(l2_bytes=3 << 20)], ids=str)
@pytest.mark.parametrize("length", [4096, 32000, 128256])
def test_prefetching_stays_inside_the_devices_own_cache(arch, length):
    for grid in schedule_for(nest_of("softmax", (4096, length), 1, "float32"), arch).grids:
        share = param_of(grid, "grid.prefetch_distance") * grid.cluster / grid.blocks
        assert share * 4096 * length * 4 < arch.l2_bytes / 4
        assert grid.key.prefetches or arch != HOPPER
