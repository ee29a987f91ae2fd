"""Compares a model's gradient with central differences of its bound."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.inference.objective import BAD_STEP, Evaluation
from psistats.models.inference.parameters import Parameters
from psistats.models.optimize.constraints import Constraints
from psistats.models.optimize.full_batch import FreeCoordinates, free_gradient

# Rounding spoils a short difference and curvature a long one, so these multiples are tried in turn.
_STEP_FACTORS = 1e3, 1e4, 1e2, 1e5, 1e1, 1.0
_STENCIL = {-2: 1, -1: -8, 1: 8, 2: -1}  # A difference of fourth order allows longer steps.
_DIRECTIONS = 3  # In a single one, errors could cancel by chance.


class Comparison(NamedTuple):
    analytic: float
    numeric: float
    agrees: bool


class GradientCheck:
    """Steps are measured in each parameter's posterior deviations, so units do not matter."""

    def __init__(
        self,
        evaluate: Callable[[Parameters], Evaluation],
        start: Evaluation,
        constraints: Constraints,
    ) -> None:
        self._evaluate, self._constraints = evaluate, constraints
        self._coordinates = FreeCoordinates(start.objective, start.parameters, constraints)
        self._x = constraints.to_free(start.parameters)
        self._gradient = free_gradient(start, constraints)
        data, shared = start.objective.data, self._coordinates.shared
        signs = np.random.default_rng(data.first_row).choice([-1, 1], (_DIRECTIONS, len(self._x)))
        self._directions = signs * np.sqrt(self._coordinates.variances(start.parameters))
        self._directions[:, shared] = data.agreed(self._directions[:, shared].copy())

    def agrees(self, chosen: Indices, step: float, tolerance: float) -> bool:
        """Whether the slopes agree in a few random directions among the ``chosen`` coordinates."""
        is_chosen = np.isin(np.arange(len(self._x)), chosen)
        return all(self._along(is_chosen * d, step, tolerance).agrees for d in self._directions)

    def entry(self, index: int, step: float, tolerance: float) -> Comparison:
        """Compares the derivatives for one free coordinate."""
        unit = self._directions[0, index]
        found = self._along(unit * (np.arange(len(self._x)) == index), step, tolerance)
        return Comparison(found.analytic / unit, found.numeric / unit, found.agrees)

    def _along(self, direction: Array, step: float, tolerance: float) -> Comparison:
        dot = self._coordinates.dot
        analytic, terms = dot(self._gradient, direction), self._gradient * direction
        # The slope's terms may cancel by chance, so the error is set against their size.
        allowed, closest = tolerance * max(math.sqrt(dot(terms, terms)), 1.0), math.inf
        for length in (step * factor for factor in _STEP_FACTORS):
            with contextlib.suppress(*BAD_STEP):
                points = (self._x + move * length * direction for move in _STENCIL)
                values = [self._evaluate(self._constraints.from_free(x)).value for x in points]
                numeric = float(np.dot(values, list(_STENCIL.values()))) / (12 * length)
                closest = min(closest, numeric, key=lambda slope: abs(slope - analytic))
            if agrees := abs(closest - analytic) <= allowed:
                break
        return Comparison(analytic, closest, agrees)
