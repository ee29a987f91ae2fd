"""Natural gradients for the rows' distributions.

Their coordinates are (2 or 3, N, Q): the mean, the log variance and the probability's logit.
"""

import numpy as np
from scipy.special import expit, logit

from psistats.arrays import Array
from psistats.rows import Rows

LEAST_PROBABILITY = 1e-10
# The gradient says little about what lies further off than these, in each coordinate.
_REACH = np.array([0.5, 3.0, 1.0])


def reach(rows: Rows, prior_variance: Array | float) -> Array:
    """The longest steps. The mean's is in units of the prior's standard deviation."""
    found = np.tile(_REACH[: 2 if rows.probability is None else 3, None, None], rows.mean.shape)
    found[0] *= np.sqrt(prior_variance)
    return found


def slopes(rows: Rows, drows: Rows) -> Array:
    """The gradient in these coordinates."""
    found = [drows.mean, drows.variance * rows.variance]
    if (on := rows.probability) is not None:
        assert drows.probability is not None
        found.append(drows.probability * on * (1 - on))
    return np.array(found)


def metric(rows: Rows) -> Array:
    """The inverse of the Fisher information, which is diagonal."""
    if (on := rows.probability) is None:
        return np.array([rows.variance, np.full(rows.variance.shape, 2.0)])
    return np.array([rows.variance / on, 2 / on, 1 / (on * (1 - on))])


def moved(rows: Rows, step: Array) -> Rows:
    """The rows after a ``step`` in these coordinates."""
    mean, variance = rows.mean + step[0], rows.variance * np.exp(step[1])
    if rows.probability is None:
        return Rows(mean, variance)
    on = expit(logit(rows.probability) + step[2])
    return Rows(mean, variance, on.clip(2 * LEAST_PROBABILITY, 1 - 2 * LEAST_PROBABILITY))


def stepped(rows: Rows, drows: Rows, rate: float, longest: Array) -> Rows:
    """A ``rate`` of 1 takes a row to its best, if the likelihood is a diagonal Gaussian."""
    step = rate * metric(rows) * slopes(rows, drows)
    # It is the precision that moves in a straight line, and it must stay positive.
    widening = 1 / (1 - np.minimum(step[1], 0.7 * rate))
    step[0] *= widening
    step[1] = np.log(widening)
    return moved(rows, step.clip(-longest, longest))
