"""Sampling and top-k against transformers and PyTorch: `python -m benchmarks.sampling --device cuda`."""

import argparse
import functools
import json
import statistics
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import timing
from polyops import ops

CLASSES = 151_936
ROWS = {"cuda": (1, 16, 64, 256), "cpu": (1, 16)}
FILTERS = {
    "no filter": {},
    "top-p 0.9": {"top_p": 0.9},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "min-p 0.05": {"min_p": 0.05},
}
WARPERS = {
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
TOP = 20
TEXT = (
    "The harbour was quiet before dawn. A few boats had already left, and the others lay along the quay while their "
    "crews mended nets, drank coffee and argued about the weather. Nobody expected the storm to arrive before noon."
)
_ROTATED_BYTES = 200 << 20  # of a GPU's inputs, so that its cache does not hold them
_MOST_SETS = 48


def model_logits(name):
    """A row for each token of a short text."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits[0]


def with_transformers(logits, **filters):
    """What `generate` does with each step's logits."""
    scores = logits.float()
    for name, value in filters.items():
        scores = WARPERS[name](value)(None, scores)
    return torch.multinomial(scores.softmax(-1), 1)


def with_topk_first(logits, top_k, top_p):
    values, indices = logits.topk(top_k)
    probabilities = values.float().softmax(-1)
    kept = probabilities.cumsum(-1) - probabilities < top_p
    return indices.gather(-1, torch.multinomial(probabilities * kept, 1))


def contenders(case):
    """Functions of the logits and the call's number."""
    if case == "argmax":
        return {"polyops": lambda x, _: ops.argmax(x, -1), "PyTorch": lambda x, _: x.argmax(-1)}
    if case not in FILTERS:
        return {"polyops": lambda x, _: ops.top_k(x, TOP), "PyTorch": lambda x, _: x.topk(TOP)}
    filters = FILTERS[case]
    found = {
        "polyops": lambda x, number: ops.sample(x, **filters, seed=1, offset=number),
        "transformers": lambda x, _: with_transformers(x, **filters),
    }
    return found | ({"topk first": lambda x, _: with_topk_first(x, **filters)} if "top_k" in filters else {})


def input_sets(rows, device, dtype, real=None):
    """Logits that are 3 times a standard normal, or else the rows of `real` in rotation."""
    classes = CLASSES if real is None else real.shape[1]
    count = min(-(-_ROTATED_BYTES // (rows * classes * dtype.itemsize)), _MOST_SETS) if device == "cuda" else 1
    if real is None:
        return list(torch.randn((count, rows, classes), device=device).mul_(3).to(dtype))
    return list(real.to(device, dtype)[torch.arange(count * rows).view(count, rows) % len(real)])


def microseconds(function, sets):
    def call(number):
        return function(sets[number % len(sets)], number)

    return timing.replayed(call, len(sets)) if sets[0].is_cuda else timing.wall(call)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", default="float32", type=functools.partial(getattr, torch))
    parser.add_argument("--model", help="take the logits from this Hugging Face model")
    parser.add_argument("--logits", type=Path, help="or from the rows of this .npy file")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the microseconds to this file")
    options, results = parser.parse_args(), {}
    real = model_logits(options.model) if options.model else options.logits and torch.tensor(np.load(options.logits))
    for rows in ROWS[options.device]:
        sets = input_sets(rows, options.device, options.dtype, real)
        for case in (*FILTERS, f"top {TOP}", "argmax"):
            chosen = list(contenders(case).items())[: 1 if options.no_peers else None]
            times = results[f"{case}, {rows} rows"] = {who: microseconds(function, sets) for who, function in chosen}
            print(
                f"{case}, {rows} rows:", ", ".join(f"{who} {time:.1f}" for who, time in times.items()), "us", flush=True
            )
    ours = [results[f"{case}, {rows} rows"]["polyops"] for case in FILTERS for rows in ROWS[options.device]]
    print(f"geometric mean of sample: {statistics.geometric_mean(ours):.1f} us")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
