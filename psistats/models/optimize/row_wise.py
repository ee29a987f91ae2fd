"""Takes rows that do not affect one another each to its own optimum.

A row starts with natural steps, which its own L-BFGS history then corrects: alone they crawl where
dimensions are correlated. A step that loses is shortened, and a row that has arrived is dropped.

At low noise, rounding can hide a step's gain, and it differs with the other rows in the call. The
gradients are far more accurate, so such a step is judged by those at its two ends.
"""

from collections.abc import Callable

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.optimize import natural
from psistats.models.optimize.lbfgs import Step, two_loops
from psistats.rows import Rows
from psistats.system.memory import floats

_HISTORY = 8
_LEAST_GAIN = 1e-10  # A row has arrived when its next step promises fewer nats than this.
_MOST_HIDDEN_STEPS = 300  # Gradients that are all rounding would otherwise never stop a row.


def bytes_for_a_row(columns: int) -> int:
    """The working memory of `maximize_rows`."""
    return floats(3 * columns * (4 * _HISTORY + 18))


def maximize_rows(
    first: Rows,
    evaluate: Callable[[Indices, Rows], tuple[Array, Rows]],
    longest: Array,
    rounding: Array,
    max_iters: int,
) -> Rows:
    """``evaluate`` gives the values (n,) and gradients of the n rows with the given numbers.

    ``longest`` is from `natural.longest_steps`, and ``rounding`` (N,) is each value's likely error.
    """
    active = np.arange(len(first.mean))
    best, lengths, hidden_steps = first.cut(active), np.ones((len(active), 1)), 0 * active
    values, drows = evaluate(active, best)
    gradient, history = natural.gradient(best, drows), list[Step]()
    for _ in range(max_iters):
        rows = best.cut(active)
        step = two_loops(-gradient, history, natural.inverse_fisher(rows), _dot)
        excess = (np.abs(step) / np.maximum(longest[:, active], 5e-324)).max(axis=(0, 2))
        step *= lengths / np.maximum(excess, 1)[:, None]
        if not (goes_on := _dot(step, gradient)[:, 0] > _LEAST_GAIN).all():
            active, values, lengths = active[goes_on], values[goes_on], lengths[goes_on]
            rows, step, gradient = rows.cut(goes_on), step[:, goes_on], gradient[:, goes_on]
            history = [Step(*(each[..., goes_on, :] for each in entry)) for entry in history]
        if len(active) == 0:
            break
        trial = natural.moved(rows, step)
        new_values, drows = evaluate(active, trial)
        new_gradient, gain = natural.gradient(trial, drows), new_values - values
        is_hidden = np.abs(gain) <= rounding[active]
        hidden_steps[active] += is_hidden
        is_hidden &= hidden_steps[active] <= _MOST_HIDDEN_STEPS
        is_better = np.where(is_hidden, _dot(step, gradient + new_gradient)[:, 0], gain) > 0
        curvature = _dot(step, change := gradient - new_gradient)
        # An infinite curvature makes the entry count for nothing.
        entry = Step(step, np.nan_to_num(change), np.where(curvature > 0, curvature, np.inf))
        history = [*history[1 - _HISTORY :], entry]
        best.put(active[is_better], trial.cut(is_better))
        values[is_better] = new_values[is_better]
        gradient[:, is_better] = new_gradient[:, is_better]
        lengths = np.where(is_better[:, None], np.minimum(1, 4 * lengths), lengths / 4)
    return best


def _dot(left: Array, right: Array) -> Array:
    """(n, 1): each row's inner product over its coordinates."""
    return np.einsum("cnq,cnq->n", left, right)[:, None]
