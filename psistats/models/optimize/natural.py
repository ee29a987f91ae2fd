"""Natural gradients for the rows of q(X).

Their coordinates are stacked as (2 or 3, N, Q): the mean, the log variance, and for spike-and-slab
rows the logit of the slab's probability.
"""

import numpy as np
from scipy.special import expit, logit

from psistats.arrays import Array
from psistats.rows import Rows

LEAST_PROBABILITY = 1e-10
_MEAN, _LOG_VARIANCE, _LOGIT = range(3)
_MOST_PRECISION_LOST = 0.7  # A step lowers a precision by at most this share, so it stays positive.
# The gradient says little about what lies further off than these, in each coordinate.
_LONGEST_STEPS = np.array([0.5, 3.0, 1.0])


def longest_steps(rows: Rows, prior_variance: Array | float) -> Array:
    """The limit on each coordinate's step. The mean's is in the prior's standard deviations."""
    longest = np.tile(_LONGEST_STEPS[: len(rows.arrays()), None, None], rows.mean.shape)
    longest[_MEAN] *= np.sqrt(prior_variance)
    return longest


def gradient(rows: Rows, drows: Rows) -> Array:
    """The ordinary gradient in these coordinates, from the gradients for the rows' arrays."""
    found = [drows.mean, drows.variance * rows.variance]
    if (on := rows.probability) is not None and drows.probability is not None:
        found.append(drows.probability * on * (1 - on))
    return np.array(found)


def inverse_fisher(rows: Rows) -> Array:
    """The inverse of the Fisher information, which is diagonal in these coordinates."""
    if (on := rows.probability) is None:
        return np.array([rows.variance, np.full(rows.variance.shape, 2.0)])
    return np.array([rows.variance / on, 2 / on, 1 / (on * (1 - on))])


def moved(rows: Rows, step: Array) -> Rows:
    """The rows after a ``step`` in these coordinates."""
    mean, variance = rows.mean + step[_MEAN], rows.variance * np.exp(step[_LOG_VARIANCE])
    if rows.probability is None:
        return Rows(mean, variance)
    on = expit(logit(rows.probability) + step[_LOGIT])
    return Rows(mean, variance, on.clip(2 * LEAST_PROBABILITY, 1 - 2 * LEAST_PROBABILITY))


def natural_step(rows: Rows, drows: Rows, rate: float, longest: Array) -> Rows:
    """The rows after one step. A ``rate`` of 1 is exact for a diagonal Gaussian likelihood.

    It takes 1 / S ← 1 / S - 2 rate dS, and then mean ← mean + rate S dmean.
    """
    step = rate * inverse_fisher(rows) * gradient(rows, drows)
    widening = 1 / (1 - np.minimum(step[_LOG_VARIANCE], _MOST_PRECISION_LOST * rate))
    step[_MEAN] *= widening
    step[_LOG_VARIANCE] = np.log(widening)
    return moved(rows, step.clip(-longest, longest))
