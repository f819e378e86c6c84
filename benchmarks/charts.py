"""Draws a benchmark's JSON: `python -m benchmarks.charts results/cuda.json chart.png`."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

from benchmarks.report import case_of

COLOURS = {
    "polyops": "#000000",
    "PyTorch": "#d55e00",
    "torch.compile": "#e69f00",
    "cuDNN": "#009e73",
    "ONNX Runtime": "#009e73",
    "JAX": "#0072b2",
    "CuPy": "#cc79a7",
    "SciPy": "#cc79a7",
}


def bandwidth_against_length(results):
    records = results["suites"]["lengths"]
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    axes.axhline(results["copy_bytes_per_us"] / 1e3, color="grey", linestyle="--", label="plain copy")
    for name in ("polyops", *results["peers"]):
        points = [(case_of(r).length, r["bytes"] / r["us"][name] / 1e3) for r in records if name in r["us"]]
        width = 2.5 if name == "polyops" else 1.2
        axes.plot(*zip(*points, strict=True), ".-", color=COLOURS[name], linewidth=width, label=name)
    first = case_of(records[0])
    title = f"Softmax of {first.input_bytes >> 20} MB of {first.dtype}, {results['hardware']}"
    axes.set(xscale="log", xlabel="row length", ylabel="GB/s, counting one read and one write", title=title)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    bandwidth_against_length(json.loads(options.json.read_text())).savefig(options.image, dpi=110)
