"""Weights w and lengthscales l such that k(r) ≈ sum of w exp(-r² / (2 l²)), for unit kernels."""

import functools
import json
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.kernels import Exponential, Matern32, Matern52, RatQuad

_MOST_GAUSS_NODES = 48
_HALF_SQUARES = np.geomspace(1e-5, 1e300, 8000)  # r² / 2, times the power
_POWER_STEP = 1e-3


class MixingRule(NamedTuple):
    terms: int
    error: float  # the largest, at any distance
    factors: Callable[..., Array]  # (J, 2): weights and lengthscales, from any shape parameter

    def derivatives(self, shape: float) -> Array:
        """The derivative of `factors`, which is smooth, by a difference of fourth order."""
        far, near = (
            self.factors(shape * (1 + step)) - self.factors(shape * (1 - step))
            for step in (2 * _POWER_STEP, _POWER_STEP)
        )
        return (8 * near - far) / (12 * _POWER_STEP * shape)


@functools.cache
def _tables() -> dict[str, Any]:
    """Reads the Matérn mixtures that ``scripts/fit_mixtures.py`` has fitted."""
    path = resources.files("psistats.covariances") / "matern_mixtures.json"
    return json.loads(path.read_bytes())


def _fitted(name: str, _: int, tolerance: float) -> MixingRule:
    """Returns the shortest mixture that meets the tolerance, or else the longest."""
    fits = _tables()[name]
    fit = next((each for each in fits if each["error"] <= tolerance), fits[-1])
    factors = np.column_stack([fit["weights"], fit["lengths"]])
    return MixingRule(len(factors), fit["error"], lambda: factors)


@functools.lru_cache(maxsize=256)
def _for_powers(order: int, tolerance: float) -> MixingRule:
    """The rule for `RatQuad`. All powers of one order get as many terms, so that it is smooth."""
    powers = 2.0 ** (min(max(order, -200), 200) / 2 + np.array([0, 0.25, 0.5]))
    root = min(3 + 4 / powers[0], 24.0)  # which needs about the fewest nodes

    def error(count: int, power: float) -> float:
        weights, lengths = _gauss_rule(count, root, power).T
        halves = _HALF_SQUARES[10 ** min(300, 3 + 12 / power) > _HALF_SQUARES] / power
        with np.errstate(over="ignore"):
            found = np.exp(-np.outer(halves, lengths**-2)) @ weights
            return 1.1 * np.abs(found - np.exp(-power * np.log1p(halves))).max()

    counts = range(2, _MOST_GAUSS_NODES)
    is_enough = (n for n in counts if all(error(n, power) <= tolerance for power in powers))
    count = next(is_enough, _MOST_GAUSS_NODES)
    largest = max(error(count, power) for power in powers)
    return MixingRule(count, largest, functools.partial(_gauss_rule, count, root))


@functools.lru_cache(maxsize=64)
def _gauss_rule(count: int, root: float, power: float) -> Array:
    """The kernel is E exp(-rate r² / 2) for a rate of distribution Gamma(power).

    This is the Gauss rule for a root of that rate, from Lanczos's iteration on a fine grid.
    """
    if not 0 < power < np.inf:
        return np.full((count, 2), np.nan)
    unit = max(1.0, power) ** -0.5  # of the logarithm of the rate over its mean
    low, high = -12 * unit - 80 / power, np.log1p(12 * unit + 150 / power)
    grid = np.linspace(np.arcsinh(low / unit), np.arcsinh(high / unit), 800)
    logs = unit * np.sinh(grid)
    # At a huge power the difference would cancel.
    excess = np.where(np.abs(logs) < 1e-5, logs**2 / 2, np.expm1(logs) - logs)
    density, nodes = np.cosh(grid) * np.exp(-power * excess), np.expm1(logs / root)
    basis = np.empty((count, len(grid)))
    basis[0] = np.sqrt(density / density.sum())
    for known in range(1, count):
        vector = nodes * basis[known - 1]
        for _ in range(2):
            vector -= basis[:known] @ vector @ basis[:known]
        basis[known] = vector / np.linalg.norm(vector)
    values, vectors = np.linalg.eigh(basis * nodes @ basis.T)
    lengths = np.exp(-root / 2 * np.log1p(values.clip(min=1e-12 - 1))) / np.sqrt(power)
    return np.column_stack([vectors[0] ** 2, lengths])


# Each takes a leaf's order and a tolerance. A subclass with another formula gets no mixture.
MIXING_RULES: dict[type, Callable[[int, float], MixingRule]] = {
    Matern32: functools.partial(_fitted, "Matern32"),
    Matern52: functools.partial(_fitted, "Matern52"),
    Exponential: functools.partial(_fitted, "Exponential"),
    RatQuad: _for_powers,
}
