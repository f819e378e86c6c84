"""Transposed operands on a GPU: the results are right, and along the last axis have the usual bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from schedule_probe import HOPPER, assert_compiles, cuda_schedule, edges, plan_of, work_of

from polyops import ops
from polyops.backends.cuda import schedules
from polyops.testing.cases import make_case, takes_axis
from polyops.testing.parity import check_case, check_results, placer, to_numpy

# Held by part of a warp, a block and a cluster, and streamed; the rows leave the last block partly idle.
TRANSPOSED = [
    ((301, 67), -1),
    ((45, 3000), -1),
    ((19, 20_001), -1),
    ((3, 700_001), -1),
    ((700, 37), 0),
    ((40_001, 19), 0),
    ((21, 50, 36), 1),
    ((21, 5000, 12), 1),
    ((41, 2000, 3), 1),
    ((5, 3000, 64), 1),
]


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["softmax_grad", "logsumexp", "cross_entropy_and_grad", "softmax_dropout", "dropout"])
@pytest.mark.parametrize(("shape", "axis"), TRANSPOSED)
def test_transposed_inputs_and_out(op, shape, axis):
    if not takes_axis(op, shape, axis):
        shape, axis = (*shape[:axis], *shape[axis + 1 :], shape[axis]), -1
    place, dtype = placer("cuda"), np.dtype("float16" if shape[0] % 3 else "float32")
    case = make_case(op, shape, axis, dtype, np.random.default_rng(0), options=len(shape) == 3)
    check_case(case, lambda array: place(array).copy("F"))

    arrays, keywords = case.arguments(place)
    results = getattr(ops, op)(*arrays, **keywords)
    out = (results[int(op == "cross_entropy_and_grad")] if isinstance(results, tuple) else results).copy("F")
    out.fill(77)
    check_results(case, getattr(ops, op)(*arrays, **keywords, out=out))


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "stages"), [(255, 1), (256, 3)])
def test_many_reversed_rows_whose_output_splits_sectors(length, stages, monkeypatch):
    case = make_case("softmax", (64, length, 1025), 1, np.dtype(np.float32), np.random.default_rng(0), options=False)
    assert len(plan_of("softmax", case.arrays[0].copy("F"), 1, monkeypatch, options=False).grids) == stages
    arrays, keywords = case.arguments(lambda array: placer("cuda")(array).copy("F"))
    check_results(case, ops.softmax(*arrays, **keywords))


@pytest.mark.gpu
def test_a_stepped_input_whose_output_lies_another_way():
    case = make_case("softmax", (64, 50_000, 3), 1, np.dtype(np.float32), np.random.default_rng(0), options=False)
    arrays, keywords = case.arguments(lambda array: placer("cuda")(array.T).repeat(8, -1)[..., ::8].T)
    check_results(case, ops.softmax(*arrays, **keywords))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("shape", [(301, 67), (45, 30_001)])
def test_transposed_extrema_have_the_same_zeros_and_nans(op, dtype, shape):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(shape) < 0.5, -0.0, 0.0).astype(dtype)
    x[0], x[1], x[2, 3:5], x[3] = -0.0, 0.0, (np.nan, -np.nan), rng.standard_normal(shape[1])
    plain, transposed = (to_numpy(getattr(ops, op)(placer("cuda")(x).copy(order), -1)) for order in "CF")
    assert_array_equal(plain, getattr(np, op)(x, -1))
    assert plain.tobytes() == transposed.tobytes()


def in_both_orders(case):
    """All the results as one array, for C and for Fortran order, each checked."""
    for order in "CF":
        arrays, keywords = case.arguments(lambda array, order=order: placer("cuda")(array).copy(order))
        results = getattr(ops, case.op)(*arrays, **keywords)
        check_results(case, results, arrays[-1])
        listed = results if isinstance(results, tuple) else (results,)
        yield np.concatenate([to_numpy(result).ravel() for result in listed if hasattr(result, "dtype")])


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "dtype"), [("sum", "float16"), ("sum_squares", "float32"), ("mean", "float64")])
@pytest.mark.parametrize("lengths", [range(8, 600_000, 8), range(3, 600_000, 2)], ids=["vectors", "odd"])
def test_transposed_sums_at_every_schedule_edge(op, dtype, lengths):
    def schedule(length):
        return cuda_schedule(HOPPER)(work_of("sum", (9, length), 1, dtype))

    for length in edges(schedule, lengths):
        shape = (4099 if length < 300 else 131 if length < 9000 else 9, length)
        case = make_case(op, shape, -1, np.dtype(dtype), np.random.default_rng(0), options=False)
        x, wide = placer("cuda")(case.arrays[0]), np.promote_types(dtype, np.float32)  # 16 bits would hide the order
        plain, transposed = (to_numpy(getattr(ops, op)(x.copy(order), -1, dtype=wide)) for order in "CF")
        check_results(case, transposed)
        assert_array_equal(transposed, plain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [("token_logprobs", "float16", True), ("cross_entropy", "float32", True), ("logsumexp", "float64", False)],
)
@pytest.mark.parametrize("lengths", [range(800, 400_000, 8), range(801, 400_000, 2)], ids=["vectors", "odd"])
def test_transposed_exponentials_at_every_change_of_warps(op, dtype, options, lengths, chip):
    def schedule(length):
        plan = schedules.plan_for(work_of("logsumexp", (9, length), 1, dtype), chip)
        return plan.grids[0].spec.kernel, plan.grids[0].block[0], len(plan.grids)

    for length in edges(schedule, lengths):
        shape = (67 if length < 20_000 else 19, length)
        case = make_case(op, shape, -1, np.dtype(dtype), np.random.default_rng(0), options)
        x = case.arrays[0]
        x[0, 40:], x[1, :-1], x[2, -1], x[3] = -np.inf, -np.inf, np.nan, x[3].round()  # warps with no peak, and ties
        assert_array_equal(*in_both_orders(case))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["softmax", "log_softmax_grad", "cross_entropy_and_grad", "min_grad"])
@pytest.mark.parametrize(("length", "dtype"), [(1_100_001, "float16"), (600_000, "float32")])
def test_transposed_rows_that_are_cut_into_parts(op, length, dtype, chip):
    case = make_case(op, (6, length), -1, np.dtype(dtype), np.random.default_rng(0), options=False)
    assert_array_equal(*in_both_orders(case))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["softmax", "softmax_grad", "cross_entropy_and_grad", "softmax_dropout", "max_grad"])
@pytest.mark.parametrize(("length", "dtype"), [(250_001, "float16"), (220_000, "float32")])
@pytest.mark.parametrize("options", [False, True])
def test_rows_that_go_by_way_of_the_output(op, length, dtype, options):
    case = make_case(op, (5, length), -1, np.dtype(dtype), np.random.default_rng(0), options)
    assert_array_equal(*in_both_orders(case))


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("overwritten", [0, 1])
def test_no_copy_goes_over_an_input_that_is_the_output(transposed, overwritten):
    case = make_case("softmax_grad", (5, 150_000), -1, np.dtype(np.float16), np.random.default_rng(0), options=False)
    arrays, keywords = case.arguments(placer("cuda"))
    arrays = [array.copy("F" if position in transposed else "C") for position, array in enumerate(arrays)]
    check_results(case, ops.softmax_grad(*arrays, **keywords, out=arrays[overwritten]))


@pytest.mark.parametrize(
    ("op", "length", "kernels"),
    [
        ("sum", 257, ["stranded"]),
        ("sum", 20_000, ["stranded"]),
        ("logsumexp", 50_000, ["streamed"]),
        ("softmax", 250_000, ["streamed", "held"]),
    ],
)
def test_transposed_schedules_compile(op, length, kernels, monkeypatch):
    plan = plan_of(op, np.zeros((40, length), np.float16, "F"), -1, monkeypatch, options=False)
    assert [grid.spec.kernel for grid in plan.grids] == kernels
    assert_compiles(plan)
