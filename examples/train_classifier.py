"""Trains a classifier on three spirals with polyops' layers and gradient ops, and no autograd.

    python examples/train_classifier.py [--device cuda]

It trains twice from one seed, first on NumPy arrays and then on the device (CuPy arrays for cuda), and checks
that both runs drop the same units at every step.
"""

import argparse
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from polyops import layers, ops

CLASSES, HIDDEN, STEPS = 3, 64, 400
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, DROPOUT = 0.3, 0.9, 1e-5, 0.1


def spirals(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + rng.normal(0, 0.2, count)
    return (radius * np.stack([np.cos(angle), np.sin(angle)])).T.astype(np.float32), labels


def product(a: Any, b: Any) -> Any:
    """a @ b, for small matrices. CuPy's own would need cuBLAS, which polyops does not install."""
    return ops.sum(a[:, :, None] * b, axis=1)


class Network:
    """Linear, tanh, dropout, linear, log-softmax."""

    def __init__(self, place: Callable[[np.ndarray], Any], seed: int) -> None:
        rng = np.random.default_rng(seed)
        shapes_and_scales = [((2, HIDDEN), 2), (HIDDEN, 1), ((HIDDEN, CLASSES), 0.1), (CLASSES, 0)]
        self.parameters = [place(np.float32(rng.normal(0, scale, shape))) for shape, scale in shapes_and_scales]
        self.dropout, self.log_softmax = layers.Dropout(DROPOUT, seed=seed), layers.Softmax("log")

    def forward(self, x: Any, training: bool) -> Any:
        w1, b1, w2, b2 = self.parameters
        self.x, self.hidden = x, np.tanh(product(x, w1) + b1)
        self.dropped = self.dropout.forward(self.hidden, training)
        return self.log_softmax.forward(product(self.dropped, w2) + b2, training)

    def backward(self, dy: Any) -> list[Any]:
        """The parameters' gradients, with weight decay."""
        w1, _, w2, _ = self.parameters
        dlogits = self.log_softmax.backward(dy)
        dhidden = self.dropout.backward(product(dlogits, w2.T)) * (1 - self.hidden**2)
        return [
            product(self.x.T, dhidden) + ops.sum_squares_grad(w1, WEIGHT_DECAY),
            ops.sum(dhidden, axis=0),
            product(self.dropped.T, dlogits) + ops.sum_squares_grad(w2, WEIGHT_DECAY),
            ops.sum(dlogits, axis=0),
        ]


class Run(NamedTuple):
    losses: list[float]
    patterns: list[Any]  # which units dropout kept, at each step
    accuracy: float  # on points that it was not trained on


def train(place: Callable[[np.ndarray], Any]) -> Run:
    x, labels = spirals(300, seed=0)
    x, targets = place(x), place(np.eye(CLASSES, dtype=np.float32)[labels])
    network = Network(place, seed=7)
    velocities = [0 * parameter for parameter in network.parameters]
    losses, patterns = [], []
    for _ in range(STEPS):
        picked = ops.sum(network.forward(x, training=True) * targets, axis=1)
        losses.append(-float(ops.mean(picked)))
        patterns.append(network.dropped != 0)
        gradients = network.backward(ops.mean_grad(picked, -1.0)[:, None] * targets)
        for parameter, velocity, gradient in zip(network.parameters, velocities, gradients, strict=True):
            velocity[...] = MOMENTUM * velocity + gradient
            parameter -= LEARNING_RATE * velocity
    x, labels = map(place, spirals(1000, seed=1))
    return Run(losses, patterns, float(ops.mean(network.forward(x, training=False).argmax(axis=1) == labels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the second run goes")
    library = importlib.import_module("cupy" if parser.parse_args().device == "cuda" else "numpy")

    first, second = train(np.asarray), train(library.asarray)
    for name, run in (("numpy", first), (library.__name__, second)):
        print(f"{name}: loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}, test accuracy {run.accuracy:.1%}")
        assert run.accuracy > 0.95, "the classifier did not learn"
    for step, (one, other) in enumerate(zip(first.patterns, second.patterns, strict=True)):
        assert (library.asarray(one) == other).all(), f"the dropout patterns of step {step} differ"
    assert (first.patterns[0] != first.patterns[1]).any(), "dropout repeated its pattern"
    np.testing.assert_allclose(second.losses, first.losses, rtol=1e-2)
    print(f"Both runs dropped the same units at all {STEPS} steps.")


if __name__ == "__main__":
    main()
