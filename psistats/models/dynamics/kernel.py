"""The kernels that a prior over time may have, as the state-space models that they equal."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, as_shaped
from psistats.backends.smoothing import Chain
from psistats.covariances.base import Kernel, Sum
from psistats.covariances.kernels import Matern32, Matern52, White
from psistats.errors import type_name
from psistats.models.dynamics.timeline import Timeline

_FIRST_GAPS = 8  # A time scale starts at this many typical gaps between rows.
# By the size of the state, which is the smoothness plus 1/2.
_DRIFTS = {2: [[0, 1], [-1, -2]], 3: [[0, 1, 0], [0, 0, 1], [-1, -3, -3]]}
_STATIONARY = {2: [[1, 0], [0, 1]], 3: [[1, 0, -1 / 3], [0, 1 / 3, 0], [-1 / 3, 0, 1]]}
_SIZES: dict[type, int] = {Matern32: 2, Matern52: 3}


class Dynamics(NamedTuple):
    """A Matérn kernel of a fixed ``variance``, and perhaps a white one.

    Its parameters are (1 or 2, Q): each dimension's time scale, and then its white variance.
    """

    size: int  # of the state
    variance: float

    def chain(self, timeline: Timeline, parameters: Array) -> Chain:
        rates = np.sqrt(2 * self.size - 1) / parameters[0]
        return Chain(
            drift=np.array(_DRIFTS[self.size], float),
            stationary=self.variance * np.array(_STATIONARY[self.size]),
            order=timeline.order,
            gaps=timeline.gaps,
            rates=rates,
            white=parameters[1].copy() if len(parameters) > 1 else np.zeros(len(rates)),
        )


def read_dynamics(kernel: Any, columns: int, gaps: list[float]) -> tuple[Dynamics, list[Array]]:
    """Returns its form, and candidates for its first parameters from the typical ``gaps``."""
    kernel = Matern32() if kernel is None else kernel
    if not isinstance(kernel, Kernel):
        raise TypeError(f"dynamics is of type {type_name(kernel)}; expected a psistats kernel")
    parts: list[Any] = kernel.parts if isinstance(kernel, Sum) else [kernel]
    whites = [part for part in parts if part.family is White]
    others = [part for part in parts if part.family is not White]
    if len(others) != 1 or others[0].family not in _SIZES:
        names = " + ".join(type(part).__name__ for part in parts)
        raise ValueError(
            f"dynamics is {names}, which has no small state-space form here; expected one Matern32 "
            "or Matern52, alone or plus White"
        )
    (matern,) = others
    if matern.active_dims not in (None, [0]):
        raise ValueError("dynamics has active_dims, but its only input is the time; leave them out")
    given = as_shaped(
        "the lengthscale of dynamics", np.squeeze(matern.lengthscale), scalar=(), Q=(columns,)
    )
    Matern32(matern.variance, given).flatten(columns)  # This checks the values.
    if not matern.variance:
        raise ValueError("the variance of dynamics is 0; it must be positive")
    # The default of 1 says nothing of the times' unit.
    is_default = given.ndim == 0 and given == 1
    scales = [_FIRST_GAPS * gap for gap in gaps] if is_default else [given]
    white = sum(part.flatten(1)[1].item() for part in whites)
    rest = [np.full(columns, white)] if white else []
    candidates = [np.array([np.full(columns, scale), *rest]) for scale in scales]
    return Dynamics(_SIZES[matern.family], float(matern.variance)), candidates
