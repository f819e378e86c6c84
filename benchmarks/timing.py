"""Microseconds per call: the median of several measurements, after a warm-up."""

import itertools
import statistics
import time

import torch

REPEATS = 5


def wall(call, wait=lambda result: None, seconds=0.1):
    """By the host's clock. `call(i)` is the i-th call; `wait` blocks until a result is there."""

    def measure(count):
        start = time.perf_counter()
        for number in range(count):
            result = call(number)
        wait(result)
        return (time.perf_counter() - start) / count

    measure(1)
    once = measure(1)
    count = max(int(seconds / REPEATS / once), 1)
    return 1e6 * statistics.median(measure(count) for _ in range(REPEATS if once < seconds else 1))


def queued(call, seconds=0.02):
    return wall(call, lambda result: torch.cuda.synchronize(), seconds)


def replayed(call, sets):
    """A GPU's time alone, by replaying a CUDA graph that goes through all the input sets and keeps results apart."""
    estimate = queued(call, 0)
    if estimate > 5000:
        return estimate
    count = max(sets, min(int(2000 / estimate), 50), 2)
    graph, stream, results = torch.cuda.CUDAGraph(), torch.cuda.Stream(), [None] * sets
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for number in range(count):
            results[number % sets] = call(number)
        graph.capture_end()
    queued(lambda _: graph.replay())  # lets the clocks settle after whatever ran before
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / count


def copy_rate(device):
    """Bytes read and written per microsecond by a plain copy that is far larger than any cache."""
    source = torch.rand(1 << 28 if device == "cuda" else 1 << 27, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / (queued if device == "cuda" else wall)(lambda number: target.copy_(source), seconds=0.2)
