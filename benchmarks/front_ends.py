"""What each front end adds to `ops`, whole small calls, and training: `python -m benchmarks.front_ends`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import scipy.special
import torch
from torch.nn import functional

import polyops.scipy
import polyops.torch
from benchmarks import runner, timing
from polyops import ops


def compare(device, title, calls, rounds=3):
    """The least of several medians, taken in turn so that a slow spell falls on all alike."""

    def measure(call):
        return timing.queued(lambda _: call(), 0.1) if device == "cuda" else timing.wall(lambda _: call())

    samples = [{name: measure(call) for name, call in calls.items()} for _ in range(rounds)]
    return report(title, {name: min(sample[name] for sample in samples) for name in calls}, "us")


def report(title, figures, unit):
    print(f"{title}: " + ", ".join(f"{name} {figure:.1f} {unit}" for name, figure in figures.items()), flush=True)
    return {title: figures}


def with_backward(function, x, *arguments, upstream=None, **keywords):
    def step():
        leaf = x.detach().requires_grad_()
        torch.autograd.grad(function(leaf, *arguments, **keywords), leaf, upstream)

    return step


def small_calls(device):
    x, labels = torch.randn(8, 128, device=device), torch.randint(128, (8,), device=device)
    calls = {"torch.softmax": lambda: torch.softmax(x, -1), "ops on a tensor": lambda: ops.softmax(x)}
    if device == "cpu":
        array = x.numpy()
        calls |= {"ops on NumPy": lambda: ops.softmax(array), "SciPy": lambda: scipy.special.softmax(array, -1)}
        calls |= {"polyops.scipy": lambda: polyops.scipy.softmax(array, -1)}
    results = compare(device, "softmax 8x128", calls)
    for name, argument, upstream in (("softmax", -1, x), ("dropout", 0.1, x), ("cross_entropy", labels, None)):
        libraries = {"PyTorch": functional, "polyops.torch": polyops.torch}
        calls = {
            key: with_backward(getattr(one, name), x, argument, upstream=upstream) for key, one in libraries.items()
        }
        results |= compare(device, f"{name} 8x128 with backward", calls)
    return results


def large_calls(device, rows):
    x = torch.randn(rows, 4096, device=device)
    leaf, array = (x.detach().requires_grad_(), x.numpy() if device == "cpu" else __import__("cupy").from_dlpack(x))
    calls = {
        "ops": lambda: ops.softmax(x),
        "polyops.torch": lambda: polyops.torch.softmax(x, -1),
        "with autograd": lambda: polyops.torch.softmax(leaf, -1),
        "polyops.scipy": lambda: polyops.scipy.softmax(array, -1),
    }
    if runner.installed(["JAX"]):
        held = __import__("jax").dlpack.from_dlpack(x.clone())
        calls["ops on JAX"] = lambda: ops.softmax(held)
    return compare(device, f"softmax {x.nbytes >> 20} MB", calls)


def loss_under_autograd(device):
    shape, dtype = ((4096, 128256), torch.bfloat16) if device == "cuda" else ((128, 128256), torch.float32)
    logits, labels = (torch.randn(shape, dtype=dtype, device=device), torch.randint(shape[1], shape[:1], device=device))

    def plain(x, labels):
        return functional.cross_entropy(x.float(), labels)

    calls = {"PyTorch": with_backward(plain, logits, labels)}
    calls |= {"torch.compile": with_backward(torch.compile(plain), logits, labels)} if device == "cuda" else {}
    calls["polyops.torch"] = with_backward(polyops.torch.cross_entropy, logits, labels)
    # Only an intermediate may be overwritten. `_Intermediate` stands in for the layer that would make it.
    calls["overwriting"] = with_backward(
        lambda x: polyops.torch.cross_entropy(_Intermediate.apply(x), labels, overwrite_logits=True), logits.clone()
    )
    return compare(device, "cross_entropy {}x{} with backward".format(*shape), calls)


class _Intermediate(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.detach()

    @staticmethod
    def backward(context, dy):
        return dy


def training_step():
    from transformers import GPT2Config, GPT2LMHeadModel

    model, ids = (
        GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda().train(),
        torch.randint(50257, (16, 1025), device="cuda"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    losses = {
        "PyTorch": functional.cross_entropy,
        "polyops.torch": polyops.torch.cross_entropy,
        "overwriting": lambda *arguments: polyops.torch.cross_entropy(*arguments, overwrite_logits=True),
    }

    def step(loss):
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    times, peaks = {}, {}
    for name, loss in losses.items():
        step(loss)
        torch.cuda.reset_peak_memory_stats()
        times[name] = timing.queued(lambda _, loss=loss: step(loss), 0.6) / 1e3
        peaks[name] = torch.cuda.max_memory_allocated() / 1e9
    return report("GPT-2 step, 16x1024 tokens", times, "ms") | report("its peak memory", peaks, "GB")


def start_up(device):
    code = f"""
import time
start = time.perf_counter()
import polyops
imported = time.perf_counter()
import {"cupy" if device == "cuda" else "numpy"} as xp
x = xp.asarray([[0.0] * 128] * 8, "float32")
ready = time.perf_counter()
polyops.ops.softmax(x)
print(imported - start, time.perf_counter() - ready)"""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "POLYOPS_CACHE_DIR": cache}
        cold, warm = (subprocess.check_output([sys.executable, "-c", code], env=environment).split() for _ in range(2))
    seconds = {"import": warm[0], "first call": cold[1], "first call in a second process": warm[1]}
    return report("start-up", {name: 1e3 * float(value) for name, value in seconds.items()}, "ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=Path, default=Path("results", "front_ends.json"))
    options = parser.parse_args()
    device = options.device
    results = start_up(device) | small_calls(device)
    for rows in (1024, 4096, 16384):
        results |= large_calls(device, rows)
    results |= loss_under_autograd(device) | (training_step() if device == "cuda" else {})
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
