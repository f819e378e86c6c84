"""Prints any benchmark's JSON as Markdown tables: `python -m benchmarks.report docs/figures/h100.json`."""

import argparse
import json
import statistics
from pathlib import Path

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


def _leaves(figures, path=()):
    if not isinstance(figures, dict):
        yield path, figures
        return
    for name, inner in figures.items():
        yield from _leaves(inner, (*path, name))


def _cell(value):
    if isinstance(value, list):
        return " / ".join(map(_cell, value))
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"


def nested_table(figures):
    """The innermost names are the columns, and the names around them make a row."""
    rows = {}
    for (*case, column), value in _leaves(figures):
        rows.setdefault(", ".join(case), {})[column] = _cell(value)
    settings = [f"{name}: {value}" for name, value in rows.pop("", {}).items()]
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [f"| {case} | {' | '.join(cells.get(column, '') for column in columns)} |" for case, cells in rows.items()]
    return [*settings, "", f"| case | {' | '.join(columns)} |", "|" + "---|" * (1 + len(columns)), *lines]


def markdown(results):
    if "suites" not in results:
        return nested_table(results)
    rate, names, lines = results["copy_bytes_per_us"], results["peers"], [f"{results['hardware']}, in microseconds."]
    for suite, records in results["suites"].items():
        lines += ["", f"## {suite}", "", *summary(records, rate, names), "", *table(records, rate, names)]
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    print(*markdown(json.loads(parser.parse_args().json.read_text())), sep="\n")
