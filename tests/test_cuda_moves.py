"""What CUDA threads do for each other: move transposed operands, store short rows together, and draw random bits."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from schedule_probe import HOPPER, problem_of

from polyops import ops
from polyops.backends.cuda import schedules
from polyops.backends.work import work_for
from polyops.testing import check_op, reference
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
@pytest.mark.parametrize("op", ["softmax", "sum_squares_grad"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_short_rows_end_anywhere_in_a_block(op, dtype):
    shapes = [((rows, length), -1) for length in (3, 17, 131) for rows in (1, 2, 7, 127, 128, 129, 513, 1031)]
    shapes += [((37, 29, 5), 1)]
    assert check_op(op, "cuda", "numba", dtype, shapes, options=[False]) == len(shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("length", [3, 8, 23, 64, 129, 512, 777, 4096, 5001, 70_001, 1_200_001])
def test_the_pattern_is_the_same_at_every_offset(dtype, length):
    shape = (9 if length < 10_000 else 2, length)
    x = placer("cuda")(np.ones((shape[0], length + 1), dtype))[:, :length]
    for offset in (*range(8), 2**64 - length) if length < 10_000 else (0, 3):
        kept = reference.dropout_pattern(shape, 0.4, 5, offset)
        for op in (ops.dropout, ops.softmax_dropout):
            assert_array_equal(to_numpy(op(x, 0.4, seed=5, offset=offset)[0]) != 0, kept)


def plan_of(op, x, axis, monkeypatch):
    case = make_case(op, x.shape, axis, x.dtype, np.random.default_rng(0), options=True)
    case.arrays[0] = x
    return schedules.plan_for(work_for(problem_of(case, monkeypatch)), HOPPER)


@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [
        ((40, 20_000), -1, "F"),
        ((64, 9), -1, "F"),
        ((64, 300, 128), 1, "F"),
        ((1500, 260), 0, "C"),
        ((300, 515), 0, "C"),
    ],
)
def test_the_most_statistics_fit_in_shared_memory(shape, axis, order, monkeypatch):
    """The assembler refuses a kernel that needs too much."""
    pytest.importorskip("numba_cuda")
    from polyops.backends.cuda import launch

    x = np.zeros(shape, ml_dtypes.bfloat16 if order == "F" else np.float32, order)
    for grid in plan_of("cross_entropy_and_grad", x, axis, monkeypatch).grids:
        assert launch.machine_code(grid.spec).split(b"\n", 1)[1].startswith(b"\x7fELF")


@pytest.mark.parametrize("size", [1, 2, 3, 7, 641, 2**31 - 1, 2**32 + 1, 2**62 + 1])
def test_multiplying_divides_any_index_exactly(size):
    inverse, shift = schedules.divisor_words(size)
    last = (2**63 - 1) // size * size
    for index in (0, size - 1, size, last - 1, last, 2**63 - 1):
        assert (index << 1) * (inverse % 2**64) >> 64 >> shift == index // size
