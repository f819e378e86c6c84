"""compute-sanitizer finds no bad access and no race in any kernel."""

from pathlib import Path

import child
import pytest

from polyops.testing.cases import takes_axis

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.parametrize("tool", ["memcheck", "racecheck"])]

SETUP = """
    import cupy
    from polyops.backends.cuda import tuning
    cupy.cuda.set_allocator(None)  # a pool would hide overruns
    tuning._SMALL_GROUP = 600  # so that most shapes get the kernels of large arrays
"""
STANDARDISED = """
    from formula_support import check_standardised
    shapes = [(131, 3), (9, 197), (5, 4096), (3, 50_257), (2, 1_100_001), (2, 5, 33), (2, 150, 72), (2, 3000, 36)]
    for shape, order in [(shape, "C") for shape in shapes] + [((77, 67), "F"), ((19, 3001), "F")]:
        x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
        check_standardised(x, 1, lambda array: cupy.asarray(array).copy(order))
    print("checked")
"""
COLUMN_SUMS = """
    from column_support import KINDS, check_summed
    from polyops.backends.cuda.runtime import launch
    arch_of = launch.arch_of  # with two multiprocessors, blocks loop even over a few rows
    launch.arch_of = lambda ordinal: arch_of(ordinal)._replace(multiprocessors=2)
    for kind in KINDS:
        for shape in [(1101, 24), (67, 197), (37, 1000), (11, 5120)]:
            check_summed(shape, "float16", kind, cupy.asarray)
    print("checked")
"""
SELECTION = """
    from sampling_support import every_kind, mixed_options
    for classes, copies in [(37, 1), (5001, 1), (20_000, 1), (300_001, 1), (17_000, 30)]:
        x = np.tile(every_kind(classes), (copies, 1))
        on_gpu, options = cupy.asarray(x), mixed_options(len(x), np.random.default_rng(classes))
        options["where"] = np.arange(classes) % 7 > 0
        assert np.array_equal(ops.sample(on_gpu, **options).get(), ops.sample(x, **options))
        for k in [30, 600][: 1 + (classes == 20_000)]:
            values, indices = ops.top_k(on_gpu, k)
            assert np.array_equal(indices.get(), ops.top_k(x, k)[1])
            assert np.array_equal(ops.top_k_grad(on_gpu, values, k).get(), ops.top_k_grad(x, values.get(), k))
        assert np.array_equal(ops.argmax(on_gpu, -1).get(), x.argmax(-1))
    print("checked")
"""
EVERY_SCHEDULE = """
    from polyops.backends.cuda.runtime import launch
    from polyops.core import registry
    from polyops.core.dtypes import from_any, to_numpy
    from polyops.testing import check_op
    from polyops.testing.cases import make_case, takes_axis
    from polyops.testing.parity import check_case
    def sliced(array):  # every other row starts inside a word, and the last ends in one
        return cupy.asarray(np.pad(array, [(0, 0), (1, 0)]))[:, 1:] if array.ndim == 2 else cupy.asarray(array)
    rows = [((5, n), -1) for n in (3, 64, 197, 1025, 4096, 50257, 65536)] + [((2, 1_100_001), -1)]
    columns = [((2, n, inner), 1) for n, inner in ((5, 33), (150, 72), (3000, 36), (70_000, 12))]
    columns += [((300, 515), 0), ((37, 29, 5), 1), ((3, 9001, 77), 1)]
    for shape, axis in [((77, 67), -1), ((19, 9001), -1), ((3, 700_001), -1), ((20_001, 19), 0), ((21, 2000, 3), 1)]:
        if takes_axis({0!r}, shape, axis):
            case = make_case({0!r}, shape, axis, to_numpy(from_any({1!r})), np.random.default_rng(0), {2})
            check_case(case, lambda array: cupy.asarray(np.asfortranarray(array)), device="cuda")
    for shape, axis in [((9, 4096), -1), ((901, 76), 0)]:
        if takes_axis({0!r}, shape, axis):
            case = make_case({0!r}, shape, axis, to_numpy(from_any({1!r})), np.random.default_rng(0), False)
            check_case(case, sliced, device="cuda")
    checked, arch = check_op({0!r}, "cuda", "numba", {1!r}, rows + columns, options=[{2}]), launch.arch_of(0)
    launch.arch_of = lambda ordinal: arch._replace(max_blocks=1)
    registry.forget_plans()
    print(checked + check_op({0!r}, "cuda", "numba", {1!r}, [((3, 140_001), -1), ((3001, 36), 0)], options=[{2}]))
"""


def sanitized(code, tool):
    prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    paths = f"import sys; sys.path.append({str(Path(child.__file__).parent)!r})"
    output = child.finish(child.start(f"    {paths}{SETUP}{code}", prefix))
    assert "SUMMARY: 0 " in output
    return output


@pytest.mark.parametrize(
    "call",
    [
        ("softmax", "bfloat16", False),
        ("softmax_grad", "float32", True),
        ("sum", "float16", False),
        ("cross_entropy_and_grad", "bfloat16", True),
        ("kl_divergence_and_grad", "bfloat16", True),
        ("token_logprobs", "float16", True),
        ("max_grad", "float64", False),
        ("sum_squares_grad", "bfloat16", False),
        ("dropout", "float32", False),
        ("softmax_dropout_grad", "float16", True),
    ],
    ids=lambda call: call[0],
)
def test_every_schedule(tool, call):
    assert f"\n{17 if takes_axis(call[0], (2, 2), 0) else 9}\n" in sanitized(EVERY_SCHEDULE.format(*call), tool)


def test_several_rounds_and_outputs(tool):
    assert "\nchecked\n" in sanitized(STANDARDISED, tool)


def test_column_sums(tool):
    assert "\nchecked\n" in sanitized(COLUMN_SUMS, tool)


def test_selection(tool):
    assert "\nchecked\n" in sanitized(SELECTION, tool)
