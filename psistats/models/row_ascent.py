"""Takes rows that do not affect one another each to its own optimum.

A row starts with natural steps, which its own L-BFGS history then corrects: alone they crawl where
dimensions are correlated. A step that loses is shortened, and a row that has arrived is dropped.

At low noise, rounding can hide a step's gain, and it differs with the other rows in the call. The
gradients are far more accurate, so such a step is judged by those at its two ends.
"""

from collections.abc import Callable

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models import natural
from psistats.models.lbfgs import two_loops
from psistats.models.parameters import arrays_of
from psistats.rows import Rows

_HISTORY = 8
_LEAST_GAIN = 1e-10  # that a step must promise, in nats
_MOST_HIDDEN_STEPS = 300  # for each row, since gradients that are all rounding would never stop it


def entries_for_a_row(columns: int) -> int:
    """The numbers that `climb` holds for it."""
    return 3 * columns * (4 * _HISTORY + 18)


def climb(
    first: Rows,
    evaluate: Callable[[Indices, Rows], tuple[Array, Rows]],
    longest: Array,
    rounding: Array,
    max_iters: int,
) -> Rows:
    """``evaluate`` gives the values (n,) and gradients of the n rows with the given numbers.

    No step is longer than ``longest``, which is laid out as the steps are. ``rounding`` (N,) is the
    likely error of each row's value.
    """
    active = np.arange(len(first.mean))
    best, lengths = first.cut(active), np.ones((len(active), 1))
    values, drows = evaluate(active, best)
    hidden_steps = np.zeros(len(active), int)
    slopes, history = natural.slopes(best, drows), list[tuple[Array, ...]]()
    for _ in range(max_iters):
        rows = best.cut(active)
        step = two_loops(-slopes, history, natural.metric(rows), _dot)
        excess = (np.abs(step) / np.maximum(longest[:, active], 5e-324)).max(axis=(0, 2))
        step *= lengths / np.maximum(excess, 1)[:, None]
        if not (goes_on := _dot(step, slopes)[:, 0] > _LEAST_GAIN).all():
            active, values, lengths = active[goes_on], values[goes_on], lengths[goes_on]
            rows, step, slopes = rows.cut(goes_on), step[:, goes_on], slopes[:, goes_on]
            history = [tuple(each[..., goes_on, :] for each in entry) for entry in history]
        if len(active) == 0:
            break
        trial = natural.moved(rows, step)
        new_values, drows = evaluate(active, trial)
        new_slopes = natural.slopes(trial, drows)
        is_hidden = np.abs(new_values - values) <= rounding[active]
        hidden_steps[active] += is_hidden
        is_hidden &= hidden_steps[active] <= _MOST_HIDDEN_STEPS
        gains = np.where(is_hidden, _dot(step, slopes + new_slopes)[:, 0], new_values - values) > 0
        change = slopes - new_slopes
        curvature = _dot(step, change)
        # An infinite curvature makes the entry count for nothing.
        entry = step, np.nan_to_num(change), np.where(curvature > 0, curvature, np.inf)
        history = [*history[1 - _HISTORY :], entry]
        for target, array in zip(arrays_of(best), arrays_of(trial), strict=True):
            target[active[gains]] = array[gains]
        values[gains], slopes[:, gains] = new_values[gains], new_slopes[:, gains]
        lengths = np.where(gains[:, None], np.minimum(1, 4 * lengths), lengths / 4)
    return best


def _dot(left: Array, right: Array) -> Array:
    return np.einsum("cnq,cnq->n", left, right)[:, None]
