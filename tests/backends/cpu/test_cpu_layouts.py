"""The CPU kernels on awkward layouts, with every array and the scratch memory against an unreadable page."""

import ctypes
import math

import numpy as np
import pytest
from formula_support import check_standardised, standardised
from guard_pages import against_unreadable_page
from numpy.testing import assert_array_equal
from schedule_probe import edges, metadata_array, nest_of, nest_of_call, nest_of_case

import polyops
from polyops import ops
from polyops.backends.cpu import tuning
from polyops.backends.cpu.runtime import loader, pool
from polyops.backends.cpu.schedule import schedule_for
from polyops.core import registry
from polyops.testing.cases import make_case
from polyops.testing.parity import check_results


@pytest.fixture(autouse=True)
def guarded_scratch(monkeypatch):
    """This thread's scratch memory ends at an unreadable page, and starts full of NaN."""
    memory = against_unreadable_page(np.full(tuning.SCRATCH_BYTES, 255, np.uint8), at_end=True)
    monkeypatch.setattr(pool.scratch, "pointer", ctypes.c_void_p(memory.ctypes.data))
    yield
    polyops.set_num_threads(None)


def guarded(array):
    return against_unreadable_page(array, at_end=True)


def transposed(array):
    return guarded(array.T).T


def case_of(op, shape, axis, dtype="float32", options=False):
    return make_case(op, shape, axis, np.dtype(dtype), np.random.default_rng(0), options)


def run(case, place, threads, in_place=False):
    polyops.set_num_threads(threads)
    arrays, keywords = case.arguments(place)
    return getattr(ops, case.op)(*arrays, **keywords, out=arrays[0] if in_place else None)


def first(results):
    return results[0] if isinstance(results, tuple) else results


def check(case, place):
    """Checks the results, in place too, and that more threads give the same bits."""
    results = run(case, place, 1)
    check_results(case, results)
    assert_array_equal(first(run(case, place, 16)), first(results))
    if first(results).shape == case.arrays[0].shape:
        check_results(case, run(case, place, 1, in_place=True))
    return first(results)


def kernels(nest):
    return {one.key.kernel for one in schedule_for(nest, 1).runs}


@pytest.mark.parametrize(
    ("op", "dtype", "options", "shapes"),
    [
        ("softmax", "float32", False, [(5, 64), (301, 77), (37, 513), (67, 8191), (13, 70_001)]),
        ("softmax_grad", "float16", False, [(9, 32), (1100, 63)]),
        ("cross_entropy", "float64", True, [(3, 9001), (70, 12_289)]),
        ("dropout", "float32", True, [(300, 16), (130, 31)]),
        ("mean", "float32", False, [(3, 9001), (7, 300), (17, 64), (1047, 545), (150, 13_001)]),
        ("softmax_dropout", "float32", True, [(16, 3), (24, 63), (1033, 17), (40, 200)]),
    ],
)
def test_transposed_rows(op, dtype, options, shapes):
    for shape in shapes:
        check(case_of(op, shape, -1, dtype, options), transposed)


@pytest.mark.parametrize("shape", [(3, 200), (6, 70), (40, 17), (40, 200)])
def test_causal_rows_that_are_transposed_in_and_out(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    exps = np.exp(x.astype(np.float64)) * np.tri(*shape, shape[1] - shape[0])
    totals = exps.sum(1, keepdims=True)
    found = ops.softmax(transposed(x), causal=True, out=transposed(x))
    np.testing.assert_allclose(found, exps / np.where(totals == 0, 1, totals), 1e-5)


@pytest.mark.parametrize(
    ("shape", "axis"), [((700, 41), 0), ((40_000, 21), 0), ((19, 600, 23), 1), ((17, 2100, 18), 1), ((21, 5, 37), 1)]
)
def test_input_and_output_that_lie_different_ways(shape, axis):
    check(case_of("softmax", shape, axis), transposed)


def transposed_schedule(shape, axis):
    strides = tuple(4 * math.prod(shape[:d]) for d in range(len(shape)))
    return schedule_for(nest_of_call("softmax", metadata_array(shape, "float32", strides), axis), 1)


@pytest.mark.parametrize("rows", [4, 16])
def test_both_sides_of_the_largest_panel(rows):
    lengths = edges(lambda n: len(transposed_schedule((rows, n), 1).runs), range(8192, 400_000))
    assert lengths
    for length in lengths:
        check(case_of("softmax", (rows, length), 1), transposed)


@pytest.mark.parametrize(("shape", "axis"), [((64, 1 << 20), 1), ((1 << 20, 64), 0), ((200, 2048, 200), 1)])
def test_panels_need_no_large_workspace(shape, axis):
    schedule = transposed_schedule(shape, axis)
    assert schedule.runs[-1].packing
    assert schedule.workspace_bytes < 4 * math.prod(shape) / 25


@pytest.mark.parametrize(
    ("op", "dtype", "widest"),
    [("softmax", "float32", 15), ("cross_entropy_grad", "float16", 15), ("max", "float64", 7)],
)
def test_both_sides_of_the_widest_flat_rows(op, dtype, widest):
    for length, width in [(128, 2), (131, 3), (305, 4), (333, 7), (140, 8), (200, 15), (200, 16)]:
        case = case_of(op, (3, length, width), 1, dtype)
        assert kernels(nest_of_case(case)) == {"outer_flat" if width <= widest else "outer"}
        check(case, guarded)


@pytest.mark.parametrize("length", [26_215, 39_323, 100_003])
def test_flat_rows_cut_into_parts(length):
    check(case_of("softmax", (1, length, 5), 1), guarded)


@pytest.mark.parametrize("width", [15, 17])
def test_both_sides_of_the_most_exps_kept_for_a_tile(width):
    def keeps(length):
        return schedule_for(nest_of("softmax", (32, length, width), 1, "float32"), 1).runs[0].key.keeps_exps

    polyops.set_num_threads(1)
    longest, too_long = edges(keeps, range(2000, 200_000))
    for length in (longest, too_long):
        case = case_of("softmax", (length, width), 0)
        check_results(case, ops.softmax(np.broadcast_to(case.arrays[0], (32, length, width)), 1)[-1])


def test_a_nan_stays_in_its_flat_row():
    x = np.zeros((200, 3))
    x[199, 1], x[7, 2] = np.nan, 5
    assert_array_equal(ops.max(x, 0), [0, np.nan, 5])


@pytest.mark.parametrize("length", [64, 65, 511, 512])
def test_batches_end_with_the_last_row_dimension(length):
    def sliced(array):
        return guarded(np.concatenate([array, array], 1))[:, : array.shape[1]]

    case = case_of("softmax", (3, 19, length), -1)
    assert_array_equal(check(case, sliced), run(case, guarded, 1))


def test_a_transposed_mean_of_integers():
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (19, 3, 8200), np.int32)
    np.testing.assert_allclose(ops.mean(transposed(x), -1), x.mean(-1), 1e-12)


@pytest.mark.parametrize(
    ("op", "dtype", "axis", "length"),
    [("sum_grad", "float16", 2, 7), ("mean_grad", "float64", 1, 3), ("sum_squares_grad", "float32", 2, 15)],
)
def test_gradients_of_short_rows(op, dtype, axis, length):
    for rows in (7, 9, 4099):
        check(case_of(op, (1 if axis == 2 else 3, rows, length), axis, dtype), guarded)


def test_gradients_of_short_rows_with_gaps_and_broadcast_operands():
    x, dy = np.arange(200.0).reshape(50, 4), np.arange(100.0)[::2]
    assert_array_equal(ops.sum_squares_grad(x, 3.0, 1), 6 * x)
    for view in (x[:, :3], np.broadcast_to(x[1], x.shape), np.broadcast_to(dy[:, None], x.shape)):
        assert_array_equal(ops.sum_squares_grad(view, dy, 1), 2 * view * dy[:, None])


def test_both_sides_of_the_fewest_rows_that_need_no_parts():
    widths = edges(lambda n: len(schedule_for(nest_of("sum", (130, n), 0, "float32"), 2).runs), range(4000, 20_000))
    assert widths
    for width in widths:
        check(case_of("sum", (130, width), 0), guarded)


@pytest.mark.parametrize("op", ["sum", "max"])
def test_both_sides_of_the_largest_total_without_vectors(op):
    def lanes(rows):
        return schedule_for(nest_of(op, (rows, 2), None, "float32"), 1).runs[0].key.layout.lanes

    largest, too_large = edges(lanes, range(2, 20_000))
    for rows in (2, 9, largest, too_large):
        check(case_of(op, (rows, 2), None), guarded)


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shapes", "axis", "place", "expected"),
    [
        ([(37, 5), (37, 47)], 1, guarded, {"row_per_lane"}),
        ([(37, 48), (5, 511)], 1, guarded, {"multirow"}),
        ([(5, 513), (2, 9001), (1, tuning.LONGEST_RESIDENT_ROW)], 1, guarded, {"inner"}),
        ([(5, 1100), (70, 37)], 0, guarded, {"outer"}),
        slow([(1, tuning.LONGEST_RESIDENT_ROW + 1)], 1, guarded, {"inner"}),
        slow([(9000, 24)], 0, guarded, {"outer"}),
        slow([(3000, 3), (333, 7)], 0, guarded, {"outer_flat"}),
        slow([(21, 700), (21, 40_000)], 1, transposed, {"outer", "inner", "pack"}),
    ],
)
def test_several_rounds_maxima_and_outputs(shapes, axis, place, expected, monkeypatch):
    loaded, load = set(), loader.load
    monkeypatch.setattr(loader, "load", lambda module, *rest: loaded.add(module) or load(module, *rest))
    registry.forget_plans()
    for shape in shapes:
        check_standardised(normal(shape), axis, place)
    assert loaded - {"runtime.work_stealing"} == {f"kernels.{name}" for name in expected}


@pytest.mark.parametrize("length", [63, 200, 9001])
def test_rounds_give_the_same_bits_in_any_batch(length):
    x = normal((70, length))
    polyops.set_num_threads(4)
    for whole, part in zip(standardised(x, 1), standardised(x[67:69], 1), strict=True):
        assert_array_equal(whole[67:69], part)
