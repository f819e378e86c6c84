"""Every row of the registry against the float64 reference."""

import numpy as np
import pytest

import polyops
from polyops import ops
from polyops.testing import check_op
from polyops.testing.cases import make_case
from polyops.testing.parity import BOUNDS, SHAPES, to_numpy

# cuDNN makes no promise of its own: these are its measured bounds, as docs/numerics.md gives them.
CUDNN_BOUNDS = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 2e-4, "float64": 1e-6}
BUILT_IN = [kernel for kernel in polyops.kernels() if kernel.backend in ("numba", "cudnn") and kernel.op in ops.__all__]


def marks(kernel):
    return [pytest.mark.gpu] * (kernel.device == "cuda")


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        pytest.param(kernel, dtype, id=f"{kernel.op}-{kernel.device}-{kernel.backend}-{dtype}", marks=marks(kernel))
        for kernel in BUILT_IN
        for dtype in kernel.dtypes
        if dtype in BOUNDS
    ],
)
def test_kernel_agrees_with_reference(kernel, dtype, request):
    bound = CUDNN_BOUNDS[dtype] if kernel.backend == "cudnn" else None
    run = (kernel.op, kernel.device, kernel.backend, dtype)
    if dtype == "float32" or kernel.device == "cuda" or request.config.getoption("--slow"):
        assert check_op(*run, bound=bound)
    else:  # each shape is a kernel to compile, so the other dtypes take one each
        shape = SHAPES[list(BOUNDS).index(dtype) % 3]
        assert check_op(*run, [shape], options=[dtype == "float64"])


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(kernel, id=f"{kernel.op}-{kernel.device}-{kernel.backend}", marks=marks(kernel))
        for kernel in BUILT_IN
        if kernel.op.endswith("_grad") and not kernel.op.endswith("_and_grad")
    ],
)
def test_gradient_agrees_with_finite_differences(kernel):
    rng, common = np.random.default_rng(1), {"device": kernel.device, "backend": kernel.backend}
    name = kernel.op.removesuffix("_grad")
    case = make_case(name, (37, 5), -1, np.dtype(np.float64), rng, options=kernel.backend == "numba")
    (x, *labels), keywords = case.arguments(np.asarray, **common)

    def forward(point):
        results = getattr(ops, name)(point, *labels, **keywords)
        results = results if isinstance(results, tuple) else (results,)
        return [result for result in results if getattr(result, "dtype", None) == np.float64], results[-1]

    values, mask = forward(x)
    upstream = [rng.standard_normal(np.shape(value)) for value in values]
    first = {"softmax": values, "log_softmax": values, "dropout": [], "rope": []}.get(name, [x, *labels])
    shared = {key: value for key, value in keywords.items() if key not in case.pattern}
    given = {"dresidual": upstream[1]} if "residual" in shared else {}
    last = labels if name == "rope" else [mask] * bool(case.pattern)
    gradient = getattr(ops, kernel.op)(*first, *upstream[: len(upstream) - len(given)], *last, **shared, **given)
    gradient = gradient[0] if isinstance(gradient, tuple) else gradient

    def objective(point):
        return sum(
            (np.where(np.isfinite(y), y, 0) * dy).sum() for y, dy in zip(forward(point)[0], upstream, strict=True)
        )

    for _ in range(3):
        direction = rng.standard_normal(x.shape)
        slope = (objective(x + 1e-6 * direction) - objective(x - 1e-6 * direction)) / 2e-6
        assert (to_numpy(gradient) * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)
