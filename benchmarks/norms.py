"""The norms, swiglu and rope beside a copy and the peers, forward and with backward: `python -m benchmarks.norms`."""

import argparse
import importlib
import importlib.util
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks import runner, timing
from polyops import ops

_EPS = 1e-6
_L2_OVERFLOW_BYTES = 200 << 20
_TUNED = [(262144, 128), (16384, 1024), (16384, 4096), (8192, 7168), (50000, 768), (12000, 2560), (6000, 12288)]
_HELD_OUT = [(32768, 896), (24000, 1536), (9000, 5120)]  # no kernel was tuned on these lengths
_NORM_SHAPES = {"cuda": _TUNED + _HELD_OUT, "cpu": [(65536, 128), (512, 1024), (4096, 4096)]}
_SWIGLU_SHAPES = {"cuda": [(8192, 3072), (4096, 14336)], "cpu": [(4096, 3072)]}
# Batch, tokens, query heads, key heads, and the size of a head.
_ROPE_SHAPES = {"cuda": [(4, 4096, 32, 8, 128), (16, 2048, 14, 2, 64)], "cpu": [(2, 1024, 32, 8, 128)]}


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]


def cases(device):
    shapes = {"rms_norm": _NORM_SHAPES, "layer_norm": _NORM_SHAPES, "swiglu": _SWIGLU_SHAPES, "rope": _ROPE_SHAPES}
    return [Case(op, shape) for op, table in shapes.items() for shape in table[device]]


def inputs(case, device, dtype):
    """The arguments that have gradients, those that have none, and the results' upstream gradients."""

    def normal(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    if case.op == "rope":  # attention's views of its projections, and Hugging Face's tables
        batch, tokens, *heads, size = case.shape
        views = [normal(batch, tokens, count, size).transpose(1, 2) for count in heads * 2]
        angles = normal(1, tokens, size // 2).repeat(1, 1, 2)
        return views[:2], [angles.cos(), angles.sin()], views[2:]
    others = {"rms_norm": [case.shape[1:]], "layer_norm": [case.shape[1:]] * 2, "swiglu": [case.shape]}[case.op]
    return [normal(*shape) for shape in (case.shape, *others)], [], [normal(*case.shape)]


def floor_elements(case):
    """The elements that must be read or written: forward, and forward with backward."""
    if case.op == "rope":
        batch, tokens, query_heads, key_heads, size = case.shape
        return [passes * batch * tokens * (query_heads + key_heads) * size for passes in (2, 4)]
    return [passes * math.prod(case.shape) for passes in ((3, 8) if case.op == "swiglu" else (2, 5))]


def _on_both(rope):
    return lambda q, k, cos, sin: tuple(rope(x, cos[:, None], sin[:, None]) for x in (q, k))


def _torch_rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


_POLYOPS = {
    "rms_norm": lambda x, weight: ops.rms_norm(x, weight, eps=_EPS),
    "layer_norm": lambda x, weight, bias: ops.layer_norm(x, weight, bias, eps=_EPS),
    "swiglu": ops.swiglu,
    "rope": _on_both(ops.rope),
}
_PYTORCH = {
    "rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, _EPS),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, _EPS),
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "rope": _on_both(_torch_rope),
}
# Each op's autograd function and its further arguments. Its swiglu and rope overwrite their inputs, with no choice.
_LIGER = {
    "rms_norm": ("LigerRMSNormFunction", _EPS, 0.0, "gemma", False),
    "layer_norm": ("LigerLayerNormFunction", _EPS),
    "swiglu": ("LigerSiLUMulFunction",),
    "rope": ("LigerRopeFunction",),
}


def contenders(op, device):
    torch.compiler.reset()
    found = {
        "polyops": _POLYOPS[op],
        "PyTorch": _PYTORCH[op],
        "torch.compile": torch.compile(_PYTORCH[op], dynamic=False),
    }
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        name, *options = _LIGER[op]
        liger = getattr(importlib.import_module(f"liger_kernel.ops.{op}"), name)
        found["Liger"] = lambda *arguments: liger.apply(*arguments, *options)
    return found


def forward(function, leaves, constants, upstream):
    results = function(*leaves, *constants)
    return results if isinstance(results, tuple) else (results,)


def with_backward(function, leaves, constants, upstream):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    results = forward(function, leaves, constants, upstream)
    return *(result.detach() for result in results), *torch.autograd.grad(results, leaves, upstream)


def _error(op, function, arguments):
    """The worst relative error of the results and gradients, against PyTorch's in float64."""
    expected = with_backward(_PYTORCH[op], *([tensor.double() for tensor in group] for group in arguments))
    found = with_backward(function, *([tensor.clone() for tensor in group] for group in arguments))
    return max(((one - wanted).norm() / wanted.norm()).item() for one, wanted in zip(found, expected, strict=True))


def _time(step, function, sets, device):
    if device == "cuda":
        return timing.replayed(lambda number: step(function, *sets[number % len(sets)]), len(sets))
    time.sleep(0.1)  # another library's idle threads may still be spinning
    return timing.wall(lambda _: step(function, *sets[0]), seconds=0.3)


def measure(case, device, dtype_name, rate):
    """Microseconds forward and with backward, for the floor and for each contender."""
    dtype = getattr(torch, dtype_name)
    sizes = [count * dtype.itemsize for count in floor_elements(case)]
    count = max(math.ceil(2 * _L2_OVERFLOW_BYTES / sizes[0]), 2) if device == "cuda" else 1
    sets, times = [inputs(case, device, dtype) for _ in range(count)], {"floor": [size / rate for size in sizes]}
    for name, function in contenders(case.op, device).items():
        if name == "polyops" and not (error := _error(case.op, function, sets[0])) <= runner.TOLERANCE[dtype_name]:
            raise AssertionError(f"{case}: off by {error:.1e}")
        times[name] = [_time(step, function, sets, device) for step in (forward, with_backward)]
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=runner.TOLERANCE, help="bfloat16 on a GPU and float32 on a CPU by default")
    parser.add_argument("--json", type=Path, default=Path("results", "norms.json"))
    options = parser.parse_args()
    dtype = options.dtype or {"cuda": "bfloat16", "cpu": "float32"}[options.device]
    rate, results = timing.copy_rate(options.device), {}
    for case in cases(options.device):
        title = f"{case.op} {' x '.join(map(str, case.shape))}"
        results[title] = times = measure(case, options.device, dtype, rate)
        figures = ", ".join(f"{name} {alone:.1f} / {both:.1f}" for name, (alone, both) in times.items())
        shares = " / ".join(f"{floor / own:.0%}" for floor, own in zip(times["floor"], times["polyops"], strict=True))
        print(f"{title}: {figures} us; {shares} of the floor", flush=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
