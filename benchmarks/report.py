"""Turns the benchmark's records into Markdown."""

import statistics

from benchmarks.cases import Case

LARGE_BYTES = 64 << 20


def case_of(record):
    return Case(record["op"], tuple(record["shape"]), record["dtype"], record["axis"], record["view"])


def share_of_floor(record, rate):
    return record["bytes"] / rate / record["us"]["polyops"]


def best_peer(record):
    times = {name: us for name, us in record["us"].items() if name != "polyops"}
    return min(times.items(), key=lambda item: item[1], default=None)


def _figure(us):
    return "" if us is None else f"{us:.0f}" if us >= 100 else f"{us:.1f}"


def row(record, rate, names):
    times = [_figure(record["us"].get(name)) or "failed" * (name in record["failed"]) for name in ("polyops", *names)]
    return f"| {case_of(record)} | {share_of_floor(record, rate):.0%} | {' | '.join(times)} |"


def table(records, rate, names):
    header = ["case", "of copy rate", "polyops", *names]
    return [f"| {' | '.join(header)} |", "|" + "---|" * len(header), *(row(r, rate, names) for r in records)]


def summary(records, rate, names):
    speedups = {name: [r["us"][name] / r["us"]["polyops"] for r in records if name in r["us"]] for name in names}
    speedups["the best of them"] = [best[1] / r["us"]["polyops"] for r in records if (best := best_peer(r))]
    lines = ["| speed against | cases | geometric mean | median | lowest |", "|---|---|---|---|---|"]
    for name, ratios in speedups.items():
        if ratios:
            figures = statistics.geometric_mean(ratios), statistics.median(ratios), min(ratios)
            lines.append(f"| {name} | {len(ratios)} | " + " | ".join(f"{figure:.2f}x" for figure in figures) + " |")
    if shares := [share_of_floor(r, rate) for r in records if r["bytes"] >= LARGE_BYTES]:
        figures = statistics.geometric_mean(shares), statistics.median(shares), min(shares)
        lines.append(f"| the copy rate, from 64 MB | {len(shares)} | " + " | ".join(f"{f:.0%}" for f in figures) + " |")
    return lines
