"""Each op's inputs, the bytes that it must move, its polyops call, and the check of a result."""

import math

import torch

from benchmarks import peers
from benchmarks.cases import ITEMSIZE
from polyops import DropoutMask, ops

RATIO = peers.RATIO
# What a GPU's registers, shared memory and L2 can hold between them. A longer row is read twice.
ON_CHIP_BYTES = 100 << 20
_GAP = 3  # elements between the rows of a sliced view
_READS_ONLY = ("logsumexp", "sum", "mean", "sum_squares", "max", "min", "cross_entropy", "token_logprobs")
_TWO_INPUTS = ("softmax_grad", "log_softmax_grad", "softmax_dropout_grad")
_ONE_PASS = (*_READS_ONLY, "dropout", "dropout_grad", "sum_squares_grad", "sum_grad", "mean_grad")


def _bytes_for_rows(case):
    """Labels, and each row's results or gradient."""
    rows, itemsize = math.prod(case.shape) // case.length, ITEMSIZE[case.dtype]
    labels = 8 * rows
    if case.op == "token_logprobs":  # with the entropy
        return labels + 2 * max(itemsize, 4) * rows
    if case.op.startswith(("cross_entropy", "token_logprobs")):
        counts_first = case.op.startswith("cross_entropy_")  # a mean's gradient needs the count of labels
        return 2 * labels if counts_first and labels > ON_CHIP_BYTES else labels
    return itemsize * rows if case.op.removesuffix("_grad") in _READS_ONLY else 0


def bytes_moved(case):
    if (
        case.op == "causal_softmax_dropout_and_grad"
    ):  # forward reads x and writes y; backward reads x and dy and writes dx
        return 5 * case.input_bytes
    reads = 0 if case.op in ("sum_grad", "mean_grad") else 2 if case.op in _TWO_INPUTS else 1
    if case.op not in _ONE_PASS and reads * case.length * ITEMSIZE[case.dtype] > ON_CHIP_BYTES:
        reads *= 2
    if case.view == "sliced":  # the gaps are under 32 bytes, the least that memory moves
        reads *= 1 + _GAP / case.shape[-1]
    return round((reads + (case.op not in _READS_ONLY)) * case.input_bytes) + _bytes_for_rows(case)


def inputs(case, device):
    dtype = getattr(torch, case.dtype)

    def elements():
        if case.view == "transposed":
            return torch.randn(case.shape[::-1], dtype=dtype, device=device).permute(*reversed(range(len(case.shape))))
        padded = (*case.shape[:-1], case.shape[-1] + _GAP * (case.view == "sliced"))
        return torch.randn(padded, dtype=dtype, device=device)[..., : case.shape[-1]]

    x = elements()
    rows = () if case.axis is None else x.select(case.axis, 0).shape
    if case.op in ("softmax_grad", "log_softmax_grad"):
        return x.copy_(getattr(torch, case.op.removesuffix("_grad"))(x, case.axis)), elements()
    if case.op in ("softmax_dropout_grad", "causal_softmax_dropout_and_grad"):
        return x, elements()
    if case.op.startswith(("cross_entropy", "token_logprobs")):
        return x, torch.randint(case.length, rows, device=device)
    if case.op.endswith("_grad") and case.op != "dropout_grad":
        return x, torch.randn(rows, dtype=dtype, device=device)
    return (x,)


def with_polyops(case, backend=None):
    axis, mask = case.axis, DropoutMask(case.shape, RATIO, 1)

    def causal_with_gradient(x, dy):
        y, drawn = ops.softmax_dropout(x, RATIO, seed=1, causal=True)
        return y, ops.softmax_dropout_grad(x, dy, drawn, causal=True)

    special = {
        "dropout": lambda x: ops.dropout(x, RATIO, seed=1)[0],
        "dropout_grad": lambda dy: ops.dropout_grad(dy, mask),
        "softmax_dropout": lambda x: ops.softmax_dropout(x, RATIO, seed=1)[0],
        "softmax_dropout_grad": lambda x, dy: ops.softmax_dropout_grad(x, dy, mask),
        "causal_softmax_dropout_and_grad": causal_with_gradient,
        "cross_entropy": lambda x, labels: ops.cross_entropy(x, labels, axis),
        "cross_entropy_grad": lambda x, labels: ops.cross_entropy_grad(x, labels, peers.LOSS_SCALE, axis),
        "cross_entropy_and_grad": lambda x, labels: ops.cross_entropy_and_grad(x, labels, axis, dy=peers.LOSS_SCALE),
        "token_logprobs": lambda x, ids: ops.token_logprobs(x, ids, return_entropy=True),
        "token_logprobs_grad": lambda x, ids: ops.token_logprobs_grad(x, ids, 1.0),
    }
    if case.op in special:
        return special[case.op]
    op = getattr(ops, case.op)
    return (
        (lambda x: op(x, axis, backend=backend))
        if not case.op.endswith("_grad")
        else lambda x, dy: op(x, dy, axis, backend=backend)
    )


def checker(case, arrays):
    """A function that gives a result's error: the norm of its difference from PyTorch's in more precision."""
    wide = torch.float32 if ITEMSIZE[case.dtype] == 2 else torch.float64
    x, *rest = (array.to(wide) if array.is_floating_point() else array for array in arrays)

    def expected_for(results):
        if "dropout" not in case.op:
            return peers.torch_function(case)(x, *rest)
        if case.op == "softmax_dropout_grad":  # only polyops runs this without a stored mask
            kept = ops.dropout(torch.ones_like(x), RATIO, seed=1)[0]
            y = torch.softmax(x, -1)
            return y * (rest[0] * kept - (y * rest[0] * kept).sum(-1, keepdim=True))
        # Each library has its own pattern: take it from the result, and check its rate.
        plain = (
            x if case.op.startswith("dropout") else peers.torch_softmax(x, case.op == "causal_softmax_dropout_and_grad")
        )
        kept, visible = results[0] != 0, plain.abs() > 1e-6
        count = float(visible.sum())
        if abs(float((kept & visible).sum()) - (1 - RATIO) * count) > 0.01 * count + 3 * count**0.5:
            raise AssertionError(f"{case}: the wrong share was dropped")
        y = plain * kept / (1 - RATIO)
        return (y, y * rest[0] - plain * (y * rest[0]).sum(-1, keepdim=True)) if rest else y

    def error(results):
        results = results if isinstance(results, tuple | list) else (results,)
        expected = expected_for(results)
        pairs = zip(results, expected if isinstance(expected, tuple) else (expected,), strict=True)
        # A sum of random signs can be small beside its terms.
        least = case.length**0.5 * (case.op == "sum") + case.length**-0.5 * (case.op == "mean")

        def distance(found, wanted):
            overflowed = found.isinf() & (found == wanted.to(found.dtype))
            parts = (found - wanted).masked_fill(overflowed, 0), wanted
            difference, size = (float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts)
            # Below the dtype's normal range, rounding is absolute.
            return difference / (size + least + torch.finfo(found.dtype).tiny * found.numel() ** 0.5)

        return max(distance(*pair) for pair in pairs)

    return error
