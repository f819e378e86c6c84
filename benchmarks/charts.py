"""Draws the JSON of `benchmarks` or `benchmarks.models`: `python -m benchmarks.charts cuda.json chart.png`."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

from benchmarks.report import case_of

COLOURS = {
    "polyops": "#000000",
    "PyTorch": "#d55e00",
    "torch.compile": "#e69f00",
    "Liger": "#0072b2",
    "cuDNN": "#009e73",
    "ONNX Runtime": "#009e73",
    "JAX": "#0072b2",
    "CuPy": "#cc79a7",
    "SciPy": "#cc79a7",
}


JOBS = {"full": "A training step", "ragged": "A step on small, ragged batches", "token": "A generated token"}


def whole_steps(results):
    figure, panels = pyplot.subplots(1, len(JOBS), figsize=(10, 3.4), layout="constrained", sharey=True)
    for axes, (job, title) in zip(panels, JOBS.items(), strict=True):
        timed = {name: jobs for name, jobs in results.items() if job in jobs}
        for place, jobs in enumerate(timed.values()):
            speeds = {name: jobs[job]["stock"]["ms"] / one["ms"] for name, one in jobs[job].items() if name != "stock"}
            for number, (name, speed) in enumerate(speeds.items()):
                middle = place + 0.28 * (number - (len(speeds) - 1) / 2)
                bar = axes.bar(middle, speed, 0.26, color=COLOURS[name], label=name if place == 0 else None)
                axes.bar_label(bar, fmt="%.1f", fontsize=8)
        axes.axhline(1, color="grey", linestyle="--", label="stock")
        axes.set_xticks(range(len(timed)), timed, fontsize=9)
        axes.set_title(title)
    panels[0].set_ylabel("speed, as a multiple of stock")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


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
    results = json.loads(options.json.read_text())
    (bandwidth_against_length if "suites" in results else whole_steps)(results).savefig(options.image, dpi=110)
