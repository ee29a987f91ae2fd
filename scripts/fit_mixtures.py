"""Fits positive sums of RBFs to the Matérn kernels: ``python scripts/fit_mixtures.py``.

It writes ``psistats/covariances/matern_mixtures.json``. Each fit makes the largest weighted error
small, and starts from the fit that has one term fewer.
"""

import json
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from psistats.covariances.kernels import Exponential, Matern32, Matern52

TARGET = Path(__file__).parents[1] / "psistats/covariances/matern_mixtures.json"
LEAST_ERROR, MOST_TERMS = 1e-11, 24
DISTANCES = np.r_[0, np.geomspace(1e-7, 1e-3, 40, endpoint=False), np.geomspace(1e-3, 25, 260)]


class Projection:
    """Given the logarithms of the rates, the best weights come from linear least squares."""

    def __init__(self, target: np.ndarray, scale: np.ndarray) -> None:
        self.target, self.scale = scale * target, scale[:, None]

    def residuals(self, logs: np.ndarray) -> np.ndarray:
        self.exponents = -0.5 * np.outer(DISTANCES**2, np.exp(logs.clip(-20, 50)))
        self.terms = self.scale * np.exp(self.exponents)
        self.basis, triangle = np.linalg.qr(self.terms)
        self.weights = np.linalg.lstsq(triangle, self.basis.T @ self.target, rcond=1e-16)[0]
        return self.terms @ self.weights - self.target

    def jacobian(self, logs: np.ndarray) -> np.ndarray:
        self.residuals(logs)
        slopes = self.terms * self.exponents * self.weights
        return slopes - self.basis @ (self.basis.T @ slopes)


def fit(target: np.ndarray, allowed: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lawson's iteration: least squares, with more emphasis each time where the error was large."""
    emphasis, found = np.ones(len(target)), []
    for _ in range(15):
        problem = Projection(target, np.sqrt(emphasis) / allowed)
        limits = {"xtol": 1e-12, "ftol": 1e-4, "gtol": 1e-15, "max_nfev": 60}
        logs = least_squares(problem.residuals, logs, problem.jacobian, method="lm", **limits).x
        errors = np.abs(problem.residuals(logs)) / np.sqrt(emphasis)
        if problem.weights.min() > 0:
            found.append((errors.max(), problem.weights, logs))
        emphasis *= errors + 0.01 * errors.max()
        emphasis /= emphasis.max()
    return min(found, key=lambda each: each[0])[1:]


def with_one_more_term(logs: np.ndarray) -> np.ndarray:
    """Spreads the rates along the curve that they lie on, and a little further at both ends."""
    logs, places = np.sort(logs), np.linspace(-0.1, len(logs) - 0.55, len(logs) + 1)
    lower = np.clip(places.astype(int), 0, len(logs) - 2)
    return logs[lower] + (places - lower) * np.diff(logs)[lower]


def allowance(roughness: int, error: float) -> np.ndarray:
    """The error that each distance may have, relative to the largest.

    Below the distance that a fit resolves, it must still match the kernel's even powers of r. A
    variational bound is a difference of large terms, and would magnify any error in those.
    """
    ratio = (DISTANCES / (2 * error) ** (1 / roughness)) ** (roughness - 1)
    return np.maximum(ratio / (1 + ratio), max(1e-4, 1e-14 / error))


def fits(family: type) -> list[dict]:
    profile, dense = family().profile, np.r_[0, np.geomspace(1e-12, 60, 100_000)] ** 2
    logs, error, found = np.log([0.4, 1.5, 8.0]), 3e-3, []
    while len(logs) <= MOST_TERMS and error > LEAST_ERROR:
        weights, logs = fit(profile(DISTANCES**2), allowance(family.roughness, error / 3), logs)
        rates = np.exp(logs)
        weights /= weights.sum()
        error = np.abs(np.exp(-0.5 * np.outer(dense, rates)) @ weights - profile(dense)).max()
        error = float(f"{1.06 * error:.1e}")  # rounded up
        found.append({"error": error, "weights": list(weights), "lengths": list(rates**-0.5)})
        print(family.__name__, len(rates), error, flush=True)
        logs = with_one_more_term(logs)
    return found


if __name__ == "__main__":
    with np.errstate(over="ignore", invalid="ignore"):
        tables = {family.__name__: fits(family) for family in (Matern52, Matern32, Exponential)}
    lines = (
        f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]"
        for name, rows in tables.items()
    )
    TARGET.write_text("{" + ",\n".join(lines) + "}\n")
