"""L-BFGS on vectors that may be spread over processes, for functions that may fail at a point.

Without bounds, which transformations take care of, this is the method of L-BFGS-B. SciPy's needs
all parameters in one process, and can take an infinite value for convergence.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array

MAX_ITERS_REACHED = "Maximum number of iterations reached"
_STALLED = "Stalled: no step along the gradient improves the objective"
_HISTORY, _TRIALS = 10, 20
_DECREASE, _CURVATURE = 1e-4, 0.9  # These are the constants of the Wolfe conditions.
_FIRST_STEP = 0.3  # With no history, a step may move each coordinate by about this, in its metric.
_EPSILON = float(np.finfo(np.float64).eps)

Function = Callable[[Array], tuple[float, Array]]  # Its value is infinite where it fails.
Dot = Callable[[Array, Array], float]


class Minimum(NamedTuple):
    x: Array
    status: str


class Step(NamedTuple):
    """One entry of the history: the changes in x and in the gradient, and their inner product."""

    dx: Array
    dgradient: Array
    curvature: Any


class _Point(NamedTuple):
    x: Array
    value: float
    gradient: Array


def minimize(
    function: Function,
    x: Array,
    guess_metric: Callable[[], Array],
    max_iters: int,
    *,
    dot: Dot = np.dot,
    on_iteration: Callable[[], None] = lambda: None,
    gtol: float = 1e-5,
    bfgs_factor: float = 1e7,
) -> Minimum:
    """Descends from ``x``. ``guess_metric`` gives the inverse Hessian's diagonal, up to a factor.

    It has converged when the gradient's norm is below ``gtol``, or when a step with no failure in
    it lowers the value by less than the fraction ``bfgs_factor`` × machine epsilon.
    """
    point, history, iterations = _Point(x, *function(x)), deque[Step](maxlen=_HISTORY), 0
    while iterations < max_iters:
        metric = guess_metric()
        norm = math.sqrt(dot(point.gradient, metric * point.gradient))
        if norm <= gtol:
            return Minimum(point.x, "Converged")
        if history:
            last = history[-1]
            scale = np.divide(last.curvature, dot(last.dgradient, metric * last.dgradient))
            direction = two_loops(point.gradient, history, metric * scale, dot)
        else:
            coordinates = dot(np.ones(len(x)), np.ones(len(x)))  # in all processes
            length = np.clip(norm, 1, max(1, _FIRST_STEP * math.sqrt(coordinates)))
            direction = point.gradient * (-metric * (length / norm))
        found, is_sound = _line_search(function, point, direction, dot)
        if found is point:
            if not history:
                return Minimum(point.x, _STALLED)
            history.clear()
            continue
        iterations += 1
        on_iteration()
        dx, dgradient = found.x - point.x, found.gradient - point.gradient
        if (curvature := dot(dx, dgradient)) > 0:
            history.append(Step(dx, dgradient, curvature))
        gain, point = point.value - found.value, found
        if is_sound and gain <= bfgs_factor * _EPSILON * max(abs(point.value), 1):
            return Minimum(point.x, "Converged")
    return Minimum(point.x, MAX_ITERS_REACHED)


def two_loops(gradient: Array, history: Sequence[Step], metric: Array, dot: Any) -> Array:
    """Minus the estimated inverse Hessian times the gradient, by the two-loop recursion."""
    direction, amounts = -gradient, []
    for step in reversed(history):
        amounts.append(dot(step.dx, direction) / step.curvature)
        direction -= amounts[-1] * step.dgradient
    direction *= metric
    for step in history:
        direction += (amounts.pop() - dot(step.dgradient, direction) / step.curvature) * step.dx
    return direction


def _line_search(
    function: Function, start: _Point, direction: Array, dot: Dot
) -> tuple[_Point, bool]:
    """The best point found, and whether it meets the Wolfe conditions with no failure on the way.

    It keeps a length that is too short and, once it has seen one, a length that is too long.
    """
    start_slope = dot(start.gradient, direction)
    best, short, short_slope = start, 0.0, start_slope
    long, long_value, length, has_failed = math.inf, math.inf, 1.0, False
    for _ in range(_TRIALS if start_slope < 0 else 0):
        x = start.x + length * direction
        trial = _Point(x, *function(x))
        slope = dot(trial.gradient, direction)
        if not math.isfinite(trial.value + slope):
            long, long_value, has_failed = length, math.inf, True
        elif trial.value >= min(best.value, start.value + _DECREASE * length * start_slope):
            long, long_value = length, trial.value
        elif slope < _CURVATURE * start_slope:
            best, short, short_slope = trial, length, slope
        else:
            return trial, not has_failed
        if long == math.inf:
            length *= 4
        else:  # Go to the lowest point of a parabola, but stay well inside the bracket.
            drop = -short_slope * (long - short)
            rise = long_value - best.value + drop
            length = short + (long - short) * min(max(drop / (2 * rise) if rise else 0, 0.1), 0.5)
    return best, False
