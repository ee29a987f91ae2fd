"""L-BFGS on vectors that may be spread over ranks, for objectives that may fail at a point.

Without bounds, which paramz turns into transformations, this is the method of L-BFGS-B. SciPy's
needs all parameters in one process, and can take an infinite value for convergence.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from paramz.optimization import Optimizer

from psistats.arrays import Array

CONVERGED = "Converged"
_HISTORY, _TRIALS = 10, 20
_DECREASE, _CURVATURE = 1e-4, 0.9  # the Wolfe conditions
_EPSILON = float(np.finfo(np.float64).eps)

Objective = Callable[[Array], tuple[float, Array]]  # the value is infinite where it fails
Metric = Callable[[Array], Array]  # a guess at the diagonal of the inverse Hessian, up to scale
Dot = Callable[[Array, Array], float]


class _Point(NamedTuple):
    x: Array
    value: float
    gradient: Array


class Lbfgs(Optimizer):
    """It has converged when the gradient's norm is below ``gtol``, or when a sound step lowers
    the value by less than the fraction ``bfgs_factor`` × machine epsilon.
    """

    def __init__(self, max_iters: int, gtol: float = 1e-5, bfgs_factor: float = 1e7) -> None:
        super().__init__(max_iters=max_iters, gtol=gtol, bfgs_factor=bfgs_factor)
        self.opt_name, self.iterations = "L-BFGS", 0

    def opt(
        self,
        x_init: Array,
        f_fp: Objective,
        metric_at: Metric,
        dot: Dot = np.dot,
        on_iteration: Callable[[], None] = lambda: None,
        **_: Any,
    ) -> None:
        point = _Point(x_init, *f_fp(x_init))
        history: deque[tuple[Array, Array, float]] = deque(maxlen=_HISTORY)
        self.status = "Maximum number of iterations reached"
        while self.iterations < self.max_iters:
            metric = metric_at(point.x)
            norm = math.sqrt(dot(point.gradient, metric * point.gradient))
            if norm <= self.gtol:
                self.status = CONVERGED
                break
            if history:
                change, curvature = history[-1][1:]
                scaled = metric * np.divide(curvature, dot(change, metric * change))
                direction = two_loops(point.gradient, history, scaled, dot)
            else:
                direction = point.gradient * (-metric / norm)
            found, is_sound = _line_search(f_fp, point, direction, dot)
            if found is point:
                if not history:
                    self.status = "Stalled: no step along the gradient improves the objective"
                    break
                history.clear()
                continue
            self.iterations += 1
            on_iteration()
            step, change = found.x - point.x, found.gradient - point.gradient
            if (curvature := dot(step, change)) > 0:
                history.append((step, change, curvature))
            gain, point = point.value - found.value, found
            if is_sound and gain <= self.bfgs_factor * _EPSILON * max(abs(point.value), 1):
                self.status = CONVERGED
                break
        self.x_opt, self.f_opt = point.x, point.value


def two_loops(gradient: Array, history: Sequence[Any], metric: Array, dot: Any) -> Array:
    """Minus the estimated inverse Hessian times the gradient.

    ``history`` has the latest steps, each with the gradient's change and the two's product.
    """
    direction, amounts = -gradient, []
    for step, change, curvature in reversed(history):
        amounts.append(dot(step, direction) / curvature)
        direction -= amounts[-1] * change
    direction *= metric
    for step, change, curvature in history:
        direction += (amounts.pop() - dot(change, direction) / curvature) * step
    return direction


def _line_search(
    objective: Objective, start: _Point, direction: Array, dot: Dot
) -> tuple[_Point, bool]:
    """The best point found, and whether it meets the Wolfe conditions with no failure on the way.

    It keeps a length that is too short and, once it has seen one, a length that is too long.
    """
    start_slope = dot(start.gradient, direction)
    best, short, short_slope = start, 0.0, start_slope
    long, long_value, length, has_failed = math.inf, math.inf, 1.0, False
    for _ in range(_TRIALS if start_slope < 0 else 0):
        x = start.x + length * direction
        trial = _Point(x, *objective(x))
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
        else:  # to the lowest point of a parabola, but well inside the bracket
            drop = -short_slope * (long - short)
            rise = long_value - best.value + drop
            length = short + (long - short) * min(max(drop / (2 * rise) if rise else 0, 0.1), 0.5)
    return best, False
