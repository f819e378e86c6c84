"""Logits that are hard to select from, and calls of `sample` whose rows all have options of their own."""

import numpy as np

KINDS = ("normal", "rounded", "equal", "clustered", "rising", "falling", "dominant", "sparse", "wide")


def logits_of(kind, classes, rng):
    normal = 3 * rng.standard_normal(classes)
    match kind:
        case "rounded":
            normal = np.round(normal)
        case "equal":
            normal[:] = -2.5
        case "clustered":  # a few neighbouring floats, and one that is far away
            normal = 1 + np.round(normal) * 2.0**-23
            normal[rng.integers(classes)] = -1e30
        case "rising" | "falling":
            normal = np.sort(normal)[:: 1 if kind == "rising" else -1]
        case "dominant":
            normal[rng.integers(classes)] = 25
        case "sparse":
            normal[rng.permutation(classes)[3:]] = -np.inf
        case "wide":
            normal *= 10.0 ** rng.integers(-30, 30, classes)
    return normal.astype(np.float32)


def every_kind(classes, seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([logits_of(kind, classes, rng) for kind in KINDS])


def mixed_options(rows, rng):
    return {
        "temperature": rng.choice(np.float32([0, 0.3, 0.7, 1, 1, 1.5, 20]), rows),
        "top_k": rng.choice([0, 0, 0, 0, 1, 2, 20, 50, 256, 257, 3000], rows),
        "top_p": rng.choice(np.float32([1, 1, 1, 0.95, 0.9, 0.5, 0.02]), rows),
        "min_p": rng.choice(np.float32([0, 0, 0, 0.001, 0.05, 0.5]), rows),
        "seed": rng.integers(2**64, size=rows, dtype=np.uint64),
        "offset": rng.integers(2**40, size=rows),
    }
