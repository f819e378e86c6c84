"""Times polyops beside the installed peers and a plain copy: `python -m benchmarks --device cuda`."""

import argparse
import faulthandler
import functools
import importlib.metadata
import json
import multiprocessing
from pathlib import Path

import torch

import polyops
from benchmarks import cases, report, runner, timing
from polyops.backends.cpu import machine

SUITES = (*cases.FIXED, "seeded")
PACKAGES = (
    "polyops",
    "numpy",
    "numba",
    "numba-cuda",
    "torch",
    "jax",
    "scipy",
    "onnxruntime",
    "cupy-cuda13x",
    "nvidia-cudnn-cu13",
)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="for the seeded suite")
    parser.add_argument("--count", type=int, default=200, help="of cases in the seeded suite")
    parser.add_argument("--peers", nargs="*", help="all that are installed by default")
    parser.add_argument("--jobs", type=int, default=1, help="processes that fill the compilers' caches first")
    parser.add_argument("--json", type=Path, help="results/<device>.json by default")
    parsed = parser.parse_args()
    if unknown := set(parsed.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(unknown)}")
    return parsed


def main():
    faulthandler.enable()  # six libraries' native code runs here, and a crash should say whose it was
    options = arguments()
    device, path = options.device, options.json or Path("results", f"{options.device}.json")
    names = runner.installed(runner.PEERS[device] if options.peers is None else options.peers)
    suites = {
        suite: cases.seeded(options.count, options.seed, device) if suite == "seeded" else cases.fixed(suite, device)
        for suite in options.suites or SUITES
    }
    everything = [case for suite in suites.values() for case in suite]
    if options.jobs > 1:
        compiled = [name for name in names if name == "torch.compile"]
        with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
            pool.map(functools.partial(runner.measure, device=device, names=compiled, timed=False), everything, 1)

    present = {found.name: found.version for found in importlib.metadata.distributions()}
    rate = timing.copy_rate(device)
    results = {
        "hardware": torch.cuda.get_device_name()
        if device == "cuda"
        else f"{polyops.get_num_threads()} {machine.processor()[0]} cores",
        "versions": {package: present[package] for package in PACKAGES if package in present},
        "copy_bytes_per_us": rate,
        "peers": names,
        "seed": options.seed,
        "suites": {},
    }
    print(f"{results['hardware']}: a copy moves {rate / 1e3:.0f} GB/s. Times are in microseconds.")
    path.parent.mkdir(parents=True, exist_ok=True)
    for suite, chosen in suites.items():
        records = results["suites"][suite] = []
        print(f"\n{suite}: {len(chosen)} cases\n", *report.table([], rate, names), sep="\n")
        for case in chosen:
            records.append(runner.measure(case, device, names))
            print(report.row(records[-1], rate, names), flush=True)
            path.write_text(json.dumps(results))
        print("", *report.summary(records, rate, names), sep="\n")
    if abs((later := timing.copy_rate(device)) / rate - 1) > 0.1:
        print(f"\nThe copy rate is now {later / 1e3:.0f} GB/s: something else is using this machine.")


if __name__ == "__main__":
    main()
