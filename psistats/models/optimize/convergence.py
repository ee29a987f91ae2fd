"""Decides when a fit has converged to within the user's ``tol``."""

from collections import deque
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.models.inference.objective import Objective
from psistats.models.inference.parameters import Parameters

CONVERGED = "Converged: the bound gains less than tol"
PICTURE_TOL = 0.002  # By then an embedding has settled.
_FADING = 10  # A dimension is switching off while it sheds this many times tol for each row.


class _Mark(NamedTuple):
    bound: float  # the best so far, for each observed value
    information: Array  # (Q,): each latent dimension's KL divergence for each row


class Plateau:
    """Compares each state of a fit with the one that came ``window`` states earlier.

    With many outputs, switching off a spare dimension gains next to nothing for each value of Y.
    So a dimension whose divergence from the prior still falls keeps the fit going. It falls in
    bursts, so it is watched over two windows.
    """

    def __init__(self, objective: Objective, tol: float | None, window: int) -> None:
        self._objective, self._tol, self._window = objective, tol, window
        self._marks = deque[_Mark](maxlen=2 * window + 1)

    def is_reached(self, bound: float, parameters: Parameters) -> bool:
        """Notes the next state. All ranks call this together, and get the same answer."""
        if self._tol is None:
            return False
        data, marks = self._objective.data, self._marks
        information = data.total(self._objective.latent.kl_by_column(parameters)) / data.total_rows
        # An estimate from minibatches may dip, which is no sign of having arrived.
        best = max(bound / data.count, marks[-1].bound if marks else -np.inf)
        marks.append(_Mark(best, information))
        if len(marks) <= self._window:
            return False
        is_flat = marks[-1].bound - marks[-1 - self._window].bound < self._tol
        is_fading = np.any(marks[0].information - information > _FADING * self._tol)
        return data.agreed(bool(is_flat and not is_fading))
