"""What is timed: fixed suites of shapes from real models, and shapes drawn from a seed."""

import math
from dataclasses import dataclass

import numpy as np

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
F16, BF16, F32 = "float16", "bfloat16", "float32"
_FORWARD_OPS = (
    "softmax log_softmax logsumexp softmax_dropout dropout sum mean sum_squares max min cross_entropy token_logprobs"
)
# The order decides which cases a seed draws.
SEEDED_OPS = (*(op + suffix for op in _FORWARD_OPS.split() for suffix in ("", "_grad")), "cross_entropy_and_grad")
VOCABULARIES = (32000, 50257, 128256, 151936)


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dtype: str = F32
    axis: int | None = -1
    view: str = ""  # "sliced" or "transposed"

    def __str__(self):
        shape = "x".join(map(str, self.shape))
        return f"{self.op} {shape} {self.dtype} axis={self.axis} {self.view}".strip()

    @property
    def length(self):
        return math.prod(self.shape) if self.axis is None else self.shape[self.axis]

    @property
    def input_bytes(self):
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


GPU_SOFTMAX = [
    ((2097152, 8), F32, -1),
    ((524288, 64), BF16, -1),
    ((151296, 197), F16, -1),
    ((65536, 1000), F32, -1),
    ((131072, 1024), BF16, -1),
    ((32768, 4096), BF16, -1),
    ((8192, 32000), BF16, -1),
    ((4096, 50257), F32, -1),
    ((4096, 128256), BF16, -1),
    ((1024, 262144), F32, -1),
    ((1, 128256), F32, -1),
    ((32, 151936), F32, -1),
    ((1, 33554432), F32, -1),
    ((16, 21, 512, 512), F32, 1),
    ((16, 150, 128, 128), F16, 1),
    ((8192, 4096), F32, 0),
]
CPU_SOFTMAX = [
    *((shape, F32, -1) for shape in [(8, 128), (524288, 8), (2364, 197), (256, 1024), (16384, 1024)]),
    ((1, 128256), F32, -1),
    ((128, 128256), F32, -1),
    ((4, 21, 256, 256), F32, 1),
    ((2048, 2048), F32, 0),
]


def _reductions(square, short, dtype):
    forward = [Case(op, square, dtype, axis) for op in ("sum", "sum_squares", "max") for axis in (None, -1, 0)]
    return [*forward, Case("mean", short, dtype), Case("max", short, dtype), Case("mean", short, dtype, 0)]


def _gradients(shape, dtype):
    return [Case(f"{op}_grad", shape, dtype, axis) for op in ("sum", "sum_squares", "max") for axis in (-1, 0)]


def _tenfold(rows, length):
    """A shape, and then ten times its rows and ten times its length."""
    shapes = ((rows, length), (10 * rows, length), (rows, 10 * length))
    return [Case(op, shape) for op in ("softmax", "sum", "cross_entropy_and_grad", "dropout") for shape in shapes]


def _losses(rows, dtype):
    ops = ("cross_entropy_and_grad", "token_logprobs")
    return [Case(op, (rows, classes), dtype) for op in ops for classes in VOCABULARIES]


def fixed(suite, device):
    if device == "cpu":
        square = (2048, 2048)
        return {
            "softmax": [Case("softmax", *case) for case in CPU_SOFTMAX],
            "softmax_grad": [Case("softmax_grad", *case) for case in CPU_SOFTMAX],
            "logsumexp": [Case("logsumexp", square), Case("log_softmax", square)],
            "reductions": _reductions(square, (524288, 8), F32),
            "reduction_grads": _gradients(square, F32),
            "dropout": [Case("dropout", square)],
            "fused": [*_losses(128, F32), Case("causal_softmax_dropout_and_grad", (2, 8, 1024, 1024))],
            "lengths": [Case("softmax", ((1 << 24) // n, n)) for n in _lengths(20)],
            "tenfold": _tenfold(2048, 4096),
        }[suite]
    wide = (16384, 8192)
    return {
        "softmax": [Case("softmax", *case) for case in GPU_SOFTMAX],
        "softmax_grad": [Case("softmax_grad", *case) for case in GPU_SOFTMAX],
        "logsumexp": [Case("logsumexp", wide, BF16), Case("log_softmax", wide, BF16)],
        "reductions": [
            *_reductions(wide, (16777216, 8), BF16),
            *(Case("sum", (4096, 4096), F32, a) for a in (None, 0)),
        ],
        "reduction_grads": _gradients(wide, BF16),
        "dropout": [Case("dropout", wide, BF16), Case("dropout_grad", wide, BF16), Case("dropout", wide, F32)],
        "fused": [*_losses(4096, BF16), Case("causal_softmax_dropout_and_grad", (8, 16, 2048, 2048), BF16)],
        "lengths": [Case("softmax", ((1 << 27) // n, n), BF16) for n in _lengths(22)],
        "tenfold": _tenfold(8192, 4096),
    }[suite]


FIXED = (
    "softmax",
    "softmax_grad",
    "logsumexp",
    "reductions",
    "reduction_grads",
    "dropout",
    "fused",
    "lengths",
    "tenfold",
)


def _lengths(top):
    """Powers of four, with an odd length between each two."""
    return [n for bits in range(2, top + 1, 2) for n in (1 << bits, (2 << bits) + 1)][:-1]


def seeded(count, seed, device):
    """Every op in turn, on rows of 2 to 4 million, in any position and dtype, and on views."""
    rng, cases = np.random.default_rng(seed), []
    smallest, largest = (1 << 16, 1 << 26) if device == "cpu" else (1 << 24, 1 << 29)
    for number in range(count):
        op, dtype = SEEDED_OPS[number % len(SEEDED_OPS)], str(rng.choice(list(ITEMSIZE)))
        elements = int(2 ** rng.uniform(math.log2(smallest), math.log2(largest))) // ITEMSIZE[dtype]
        length = int(2 ** rng.uniform(1, math.log2(min(4_000_000, elements))))
        # As models have them, just past a power of two where a schedule may change, or any.
        length = int(rng.choice([-(-length // 8) * 8, (1 << length.bit_length() - 1) + 1, length]))
        rows, position = max(elements // length, 1), rng.random()
        shape, axis = (rows, length), -1
        if position > 0.65 and not op.startswith(("softmax_dropout", "token_logprobs")):
            inner = int(2 ** rng.uniform(0, math.log2(rows))) + 1 if position > 0.8 else rows
            inner = -(-inner // 8) * 8 if rng.random() < 0.5 else inner
            shape, axis = ((max(rows // inner, 1), length, inner), 1) if position > 0.8 else ((length, inner), 0)
        view = str(rng.choice(["", "sliced", "transposed"], p=[0.8, 0.1, 0.1]))
        cases.append(Case(op, shape, dtype, axis, view))
    return cases
