"""q(X) under a Gaussian-process prior over time, and its KL divergence from that prior.

The best q for a latent dimension is its prior times one Gaussian site for each row (Opper and
Archambeau, 2009). A site has a mean and a variance, as if the latent point had been measured with
that noise. The sites are the parameters, and a smoother gives the marginals from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from psistats.arrays import Array, require
from psistats.backends.smoothing import Chain, Sites, Smoothed, smooth, smooth_changes
from psistats.cache import make_key
from psistats.models.data.observations import Observations
from psistats.models.dynamics.kernel import Dynamics, read_dynamics
from psistats.models.dynamics.timeline import Timeline, read_timeline
from psistats.models.inference.latent import Latent, Prior
from psistats.models.inference.parameters import Parameters
from psistats.rows import Rows

NO_SITE = 1e30  # This is the variance of the site of a row with no values.
_TIED = 1e-5  # Rows that are closer than this many time scales share a latent point.
_LEAST_TIED_SITE = 1e-8  # This is a share of the prior's variance.


class Smoothing:
    """q(X) for some ``sites`` (N, Q), under a prior with these ``parameters``."""

    def __init__(self, chain: Chain, sites: Rows, backend: str) -> None:
        self._chain, self._backend, self._given = chain, backend, sites
        self._sites = Sites(1 / sites.variance, sites.mean / sites.variance)
        self._smoothed: Smoothed = smooth(chain, self._sites, backend)
        self.marginals = Rows(self._smoothed.mean, self._smoothed.variance)

    def kl_by_entry(self) -> Array:
        """(N, Q): terms that add up to each sequence's KL divergence in each dimension.

        That is (log det(I + K Λ) - trace(Λ Σ) + meanᵀ K⁻¹ mean) / 2, with Λ the sites' precisions.
        """
        mean, variance, weights, spreads = self._smoothed
        return (np.log1p(spreads) - self._sites.precisions * variance + weights * mean) / 2

    def log_evidence(self) -> float:
        """The log density of the sites' means, less terms that no prior changes."""
        _, _, weights, spreads = self._smoothed
        return -float(np.sum(np.log1p(spreads) + weights * self._given.mean)) / 2

    def vjp(self, drows: Rows) -> Array:
        """Turns gradients for the marginals into those, less the KL's, for the sites, in place.

        It returns those (2, Q) for the logarithms of the time scales and for the white variances.
        The marginal moments are the gradient of the sites' log evidence, so their Jacobian is
        symmetric, and a derivative along one direction gives its product with a vector.
        """
        (mean, _, weights, _), precisions = self._smoothed, self._sites.precisions
        # This direction leads to the sites that the gradients call for, and is 0 at the optimum.
        dprecisions = -2 * drows.variance - precisions
        direction = Sites(dprecisions, drows.mean - weights + dprecisions * mean)
        change = smooth_changes(self._chain, self._sites, direction, self._backend)
        drows.mean[...] = precisions * change.mean
        drows.variance[...] = precisions * (
            precisions * change.variance / 2 - weights * change.mean
        )
        return change.slopes

    def site_variances(self) -> Rows:
        """Roughly the posterior variances of the sites' means and of their log variances."""
        # A change in a site's variance also moves the mean, if the site pulls against its prior.
        pull = self._smoothed.weights**2 * self.marginals.variance
        return Rows(self._given.variance, 1 / (1 + 4 * pull))


@dataclass(frozen=True, kw_only=True)
class TimeLatent(Latent):
    """Its ``prior`` is that of one row alone. The rows among its `Parameters` are the sites."""

    has_independent_rows: ClassVar[bool] = False
    timeline: Timeline
    dynamics: Dynamics
    backend: str  # "numpy" rules the native smoother out
    _latest: list[Any] = field(default_factory=lambda: [None], compare=False)

    def smoothing(self, parameters: Parameters) -> Smoothing:
        """An evaluation asks for it several times, so the latest is kept."""
        sites, values = _parts(parameters)
        key, kept = make_key([sites.mean, sites.variance, values]), self._latest[0]
        if kept is None or kept[0] != key:
            chain, own = self.dynamics.chain(self.timeline, values), sites.cut(slice(None))
            found = Smoothing(chain, Rows(own.mean, own.variance.copy()), self.backend)
            kept = self._latest[0] = key, found
        return kept[1]

    def require_valid(self, parameters: Parameters) -> None:
        sites, values = _parts(parameters)
        require("sites.mean", sites.mean, "finite")
        require("sites.variance", sites.variance, "finite and positive")
        require("dynamics.lengthscale", values[0], "finite and positive")
        require("dynamics.white_variance", values[1:].ravel(), "finite and non-negative")
        if len(values) == 1 and self.timeline.gaps.min(initial=np.inf) < _TIED * values[0].max():
            least, lowest = _LEAST_TIED_SITE * self.dynamics.variance, sites.variance.min()
            if lowest < least:
                raise ValueError(
                    f"sites.variance, which starts as X_variance, is as low as {lowest:.1g}. Where "
                    f"times coincide it must be at least {least:.1g}, or rounding takes over"
                )
        marginals = self.marginals(parameters)
        require("X.mean", marginals.mean, "finite")
        require("X.variance", marginals.variance, "finite and positive")

    def marginals(self, parameters: Parameters) -> Rows:
        return self.smoothing(parameters).marginals

    def gradients_needed(self, wanted: frozenset[str]) -> frozenset[str]:
        return wanted | {"mean", "variance"}

    def kl_and_grad(
        self, parameters: Parameters, gradients: Parameters, blocks: list[slice]
    ) -> float:
        smoothing, (drows, dvalues) = self.smoothing(parameters), _parts(gradients)
        dvalues[...] = smoothing.vjp(drows)[: len(dvalues)]
        dvalues[0] /= _parts(parameters)[1][0]
        return float(smoothing.kl_by_entry().sum())

    def kl_by_column(self, parameters: Parameters) -> Array:
        return self.smoothing(parameters).kl_by_entry().sum(axis=0)

    def row_variances(self, parameters: Parameters) -> Rows:
        return self.smoothing(parameters).site_variances()

    def at_times(self, parameters: Parameters, times: Any, sequences: Any) -> Rows:
        """The marginals at further times, as if rows with no values lay there."""
        own, values = _parts(parameters)
        timeline, count = self.timeline.extended(times, sequences), len(self.timeline.times)
        more = (0, len(timeline.times) - count), (0, 0)
        sites = Rows(np.pad(own.mean, more), np.pad(own.variance, more, constant_values=NO_SITE))
        chain = self.dynamics.chain(timeline, values)
        return Smoothing(chain, sites, self.backend).marginals.cut(slice(count, None))


def _parts(parameters: Parameters) -> tuple[Rows, Array]:
    """The sites, and the parameters of the dynamics."""
    assert parameters.rows is not None
    assert parameters.dynamics is not None
    return parameters.rows, parameters.dynamics


class TimePrior(NamedTuple):
    """All that a model is told of time, with the first ``parameters`` of the dynamics."""

    timeline: Timeline
    dynamics: Dynamics
    parameters: Array
    others: Sequence[Array] = ()  # further candidates for those

    @classmethod
    def read(
        cls, times: Any, sequences: Any, kernel: Any, data: Observations, columns: int
    ) -> "TimePrior":
        timeline = read_timeline(times, sequences, len(data.Y), data.ranks)
        dynamics, candidates = read_dynamics(kernel, columns, timeline.typical_gaps(data.ranks))
        data.ranks.require_same("dynamics", (dynamics, np.array(candidates).tolist()))
        return cls(timeline, dynamics, candidates[0], candidates[1:])

    def suited_to(self, sites: Rows, data: Observations, backend: str) -> "TimePrior":
        """It takes the likeliest candidate. Only data can tell bursts from runs with pauses."""

        def evidence(parameters: Array) -> float:
            chain = self.dynamics.chain(self.timeline, parameters)
            return float(data.total(Smoothing(chain, sites, backend).log_evidence()))

        best = (
            max([self.parameters, *self.others], key=evidence) if self.others else self.parameters
        )
        return TimePrior(self.timeline, self.dynamics, best)

    def of_one_row(self) -> Prior:
        return Prior(0.0, self.dynamics.variance + self.parameters[1:].sum(axis=0).mean())

    def marginals(self, sites: Rows, backend: str) -> Rows:
        chain = self.dynamics.chain(self.timeline, self.parameters)
        return Smoothing(chain, sites, backend).marginals


def with_time(latent: Latent, timeline: Timeline, dynamics: Dynamics, backend: str) -> TimeLatent:
    return TimeLatent(**vars(latent), timeline=timeline, dynamics=dynamics, backend=backend)
