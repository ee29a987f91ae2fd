"""Chooses a GPLVM's start among several, by a race of short pilot fits.

A GPLVM has many local optima. The pilots see only a sample of the rows, on the leading principal
components, so their cost does not grow with the data. The winner places every row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.models.data.arguments import read_data
from psistats.models.data.observations import Observations
from psistats.models.optimize import diagnosis
from psistats.models.optimize.convergence import PICTURE_TOL
from psistats.models.starts import manifolds
from psistats.models.starts.first_values import FirstValues
from psistats.rows import Rows

_ROWS, _LAP, _MOST_LAPS = 2000, 12, 3  # A lap is so many iterations of L-BFGS.
# In nats for each value: the most that a pilot may still make up, and a lap's gain that is settled.
_MOST_HOPE, _LEAST_PACE = 0.15, 0.06
_CLEAR_LEAD = 0.02  # This too is in nats for each value.
_LEAST_SHARE_FOR_FLAT = 0.9  # Pilots that see less of the variance undervalue further dimensions.
_PLACING_STEPS = 8  # A row's first latent point need not be exact.
_LEAST_ROWS_FOR_MANIFOLDS = 30  # Fewer have no neighbourhoods to go by.
FIRST_VARIANCE = 0.01  # More would blur the neighbourhoods that a start has found.
_OFF = 1e4  # This is the lengthscale of a dimension that starts switched off.


class Pilot(Protocol):
    """What the race needs of a `BayesianGPLVM`."""

    Z: Any
    kern: Any
    likelihood: Any
    optimize: Callable[..., Any]
    infer_newX: Callable[..., Any]
    log_likelihood: Callable[[], float]


class Start(NamedTuple):
    """The winner's name and values. ``Z`` is None if the model has covariates."""

    name: str
    rows: Rows  # (N, Q)
    Z: Array | None
    noise: float
    kernel: Kernel


def read_init(init: Any) -> str:
    if not (isinstance(init, str) and init in ("auto", *manifolds.METHODS)):
        raise ValueError(f"init is {init!r}; expected 'auto', 'pca', 'isomap' or 'tsne'")
    return init


@dataclass
class Race:
    """For a model with Q latent ``columns``. ``kernel`` is None for the default.

    ``build`` makes a pilot from its data, its Q, and keyword arguments of `BayesianGPLVM`.
    """

    first: FirstValues
    columns: int
    kernel: Kernel | None
    build: Callable[..., Pilot]

    def run(self, init: str) -> Start:
        """``init`` is "auto" or the name of one method."""
        first, data, names = self.first, self.first.data, [init]
        if init == "auto":
            has_manifolds = data.total_rows >= _LEAST_ROWS_FOR_MANIFOLDS
            names = list(manifolds.METHODS) if has_manifolds else ["pca"]
        scores, share = manifolds.principal_scores(data, self.columns, first.generator)
        chosen, known = data.sample(_ROWS, first.generator), data.side.covariates
        # Least squares leaves a little of the covariates' effect, which a pilot must not embed.
        known = None if known is None else known - data.moments(known)[0]
        of_sample = None if known is None else data.pick(known, chosen)
        scale = data.side.noise_scale
        scale_of_sample = None if scale is None else data.pick(scale[:, None], chosen)[:, 0]
        sample = read_data(data.pick(scores, chosen), True, of_sample, scale_of_sample)
        name, pilot = data.agreed(self._best_pilot(names, sample, share))
        placed = pilot.infer_newX(scores, known, noise_scale=scale, max_iters=_PLACING_STEPS)
        rows = Rows(self._padded(placed.mean, 0.0), self._padded(placed.variance, 1.0))
        Z = self._padded(pilot.Z.values, 0.0) if known is None else None
        # What the pilot did not see is noise too.
        unseen = (1 - share) * sample.mean_square / data.mean_noise_scale
        noise, kernel = share * pilot.likelihood.variance.values[0] + unseen, pilot.kern.to_kernel()
        if self._own_kernel:
            return Start(name, rows, Z, noise, kernel)
        rbf = kernel.leaves()[0]
        lengths = self._padded(rbf.lengthscale, _OFF)
        return Start(
            name, rows, Z, noise, self.kernel or first.kernel(lengths, share * rbf.variance)
        )

    @property
    def _own_kernel(self) -> Kernel | None:
        """The given kernel, unless it must explain means or covariates that no pilot sees."""
        data = self.first.data
        is_alike = data.side.covariates is None and np.array_equal(data.offset, data.means)
        return self.kernel if is_alike else None

    def _best_pilot(
        self, names: list[str], sample: Observations, share: float
    ) -> tuple[str, Pilot]:
        generator = self.first.generator
        seed = int(generator.integers(2**63))
        starts = {
            each: manifolds.latent_points(each, sample, self.columns, generator) for each in names
        }

        def pilot(name: str, columns: int) -> Pilot:
            X, lengths = starts[name]
            return self.build(
                sample,
                columns,
                kernel=self._own_kernel or FirstValues(sample, generator).kernel(lengths[:columns]),
                X=X[:, :columns],
                X_variance=FIRST_VARIANCE,
                noise_variance=manifolds.first_noise(sample, columns),
                seed=seed,
            )

        best = _winner([_Entry(name, pilot(name, self.columns), sample.count) for name in names])
        # Inducing points that cover a plane closely may be too sparse for more dimensions, and no
        # fit finds its way back from those. A flat pilot settles sooner, so it must lead clearly.
        if self.columns > 2 and self.kernel is None and share > _LEAST_SHARE_FOR_FLAT:
            flat = _Entry(names[-1], pilot(names[-1], 2), sample.count)
            mark = best.bound + best.gain + _CLEAR_LEAD
            flat.run_lap()
            if flat.bound + flat.gain > mark:
                flat.run_lap()
            best = flat if flat.bound > mark else best
        return best.name, best.pilot

    def _padded(self, array: Any, value: float) -> Array:
        """Adds the dimensions that the pilot lacks."""
        array = np.atleast_1d(array)
        more = np.full((*array.shape[:-1], self.columns - array.shape[-1]), value)
        return np.concatenate([array, more], axis=-1)


class _Entry:
    """A pilot of so many ``values``, with its bound and its last lap's gain for each of them."""

    def __init__(self, name: str, pilot: Pilot, values: float) -> None:
        self.name, self.pilot, self._values = name, pilot, values
        self.bound, self.gain = pilot.log_likelihood() / values, 0.0

    def run_lap(self) -> None:
        with diagnosis.worded(None):  # The real fit will warn of any fault.
            self.pilot.optimize("lbfgsb", max_iters=_LAP, tol=PICTURE_TOL)
        before, self.bound = self.bound, self.pilot.log_likelihood() / self._values
        self.gain = min(self.bound - before, _MOST_HOPE)


def _winner(entries: list[_Entry]) -> _Entry:
    """Runs laps, and drops the pilots that cannot catch the leader."""
    for lap in range(_MOST_LAPS):
        for entry in entries:
            entry.run_lap()
        leader = max(entries, key=lambda entry: entry.bound)
        entries = [entry for entry in entries if entry.bound + entry.gain >= leader.bound]
        if lap and (len(entries) == 1 or max(entry.gain for entry in entries) < _LEAST_PACE):
            break
    return leader
