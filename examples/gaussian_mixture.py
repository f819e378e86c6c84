"""Fits a Gaussian mixture by expectation-maximisation with polyops.scipy, and checks it against SciPy.

python examples/gaussian_mixture.py [--device cuda]
"""

import argparse
import importlib
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import scipy.special

import polyops.scipy

POINTS, STEPS = 20_000, 30


class Mixture(NamedTuple):
    weights: Any  # (components,)
    means: Any  # (components, dimensions)
    deviations: Any  # (components, dimensions): each component's dimensions are independent


TRUTH = Mixture(
    np.array([0.5, 0.3, 0.2]),
    np.array([[-3.0, 0.0], [1.0, 3.0], [3.0, -2.0]]),
    np.array([[1.0, 0.5], [0.7, 1.2], [0.5, 0.5]]),
)


def sample(mixture: Mixture, count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    component = rng.choice(len(mixture.weights), count, p=mixture.weights)
    return rng.normal(mixture.means[component], mixture.deviations[component])


def log_densities(points: Any, mixture: Mixture) -> Any:
    """Of each point under each component."""
    distances = (points[:, None] - mixture.means) / mixture.deviations
    return -(distances**2 / 2 + np.log(mixture.deviations) + np.log(2 * np.pi) / 2).sum(axis=2)


def fit(points: Any, mixture: Mixture, special: ModuleType) -> tuple[Mixture, list[float]]:
    """The fitted mixture, and the mean log-likelihood before each step. `special` is either module."""
    likelihoods = []
    for _ in range(STEPS):
        densities = log_densities(points, mixture)
        likelihoods.append(float(special.logsumexp(densities, axis=1, b=mixture.weights).mean()))
        shares = special.softmax(densities + np.log(mixture.weights), axis=1)[:, :, None]
        counts = shares.sum(axis=0)
        means = (shares * points[:, None]).sum(axis=0) / counts
        variances = (shares * (points[:, None] - means) ** 2).sum(axis=0) / counts
        mixture = Mixture(counts[:, 0] / len(points), means, np.sqrt(variances))
    return mixture, likelihoods


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda uses CuPy arrays")
    place = importlib.import_module("cupy" if parser.parse_args().device == "cuda" else "numpy").asarray

    points = sample(TRUTH, POINTS)
    guess = Mixture(np.full(3, 1 / 3), np.array([[-1.0, 0.0], [0.0, 1.0], [1.0, -1.0]]), np.ones((3, 2)))
    fitted, likelihoods = fit(place(points), Mixture(*map(place, guess)), polyops.scipy)
    print(f"mean log-likelihood: {likelihoods[0]:.4f} at first, {likelihoods[-1]:.4f} after {STEPS} steps")

    for name, found, true in zip(Mixture._fields, fitted, TRUTH, strict=True):
        print(f"{name}: {np.round(found.tolist(), 2).tolist()}, drawn with {true.tolist()}")
        np.testing.assert_allclose(found.tolist(), true, atol=0.05)
    np.testing.assert_allclose(likelihoods, fit(points, guess, scipy.special)[1], rtol=1e-10)
    print("Every step agrees with scipy.special.")


if __name__ == "__main__":
    main()
