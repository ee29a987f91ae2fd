"""Finds q(X) for new sequences under the prior over time, while q(u) stays fixed."""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.data.observations import Observations
from psistats.models.data.outputs import OutputTable
from psistats.models.dynamics.prior import NO_SITE, Smoothing, TimeLatent
from psistats.models.dynamics.timeline import Timeline
from psistats.models.inference.latent import with_covariates
from psistats.models.new_rows import placing
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.models.new_rows.row_bound import RowBound
from psistats.models.optimize import lbfgs
from psistats.prediction.moments import moments
from psistats.prediction.process import Ensemble
from psistats.rows import Rows

_FIRST_STEPS = 10  # A row's own latent point is only a start.
_WIDEST_START = 100  # A first site's variance is at most this many times the prior's.
_GROUP_ROWS = 256  # Shorter sequences are placed together, which saves calls.
_GAIN = 1e9  # L-BFGS ends once a step gains less than this many roundings of the bound.


def place(gp: FittedGP, new: NewRows, timeline: Timeline, max_iters: int) -> Rows:
    """The rows' marginals (N, Q). Each row starts where it would lie on its own."""
    placed = placing.place(gp, new, _FIRST_STEPS)
    for rows in _groups(timeline):
        some = Timeline(
            timeline.times[rows], timeline.sequences[rows], timeline.labels, timeline.clock
        )
        placed.put(rows, _Sequences(gp, new.cut(rows), some, placed.cut(rows)).maximize(max_iters))
    return placed


def impute(gp: FittedGP, new: NewRows, timeline: Timeline, max_iters: int) -> tuple[Array, Array]:
    """Means and variances (N, D), which are those of a prediction at the rows' marginals."""
    inputs = with_covariates(place(gp, new, timeline, max_iters), new.side.covariates)
    found = moments(Ensemble([gp.process]), inputs, gp.objective.psicomp, include_noise=False)
    Y, scale = np.array(new.Y[:], float), new.side.noise_scale
    noise = gp.parameters.noise * (1.0 if scale is None else scale[:, None])
    return np.where(np.isnan(Y), found.mean, Y), np.isnan(Y) * (found.variance + noise)


def _groups(timeline: Timeline) -> list[Indices]:
    groups: list[Indices] = []
    for path in timeline.paths():
        is_short = groups and len(groups[-1]) + len(path) <= _GROUP_ROWS
        groups.append(np.append(groups.pop(), path) if is_short else path)
    return groups


class _Sequences:
    """The coordinates (2, n, Q) are the sites' means and log variances, for rows with values."""

    def __init__(self, gp: FittedGP, new: NewRows, timeline: Timeline, alone: Rows) -> None:
        latent, parameters = gp.objective.latent, gp.parameters.dynamics
        assert isinstance(latent, TimeLatent)
        assert parameters is not None
        self._chain, self._backend = latent.dynamics.chain(timeline, parameters), latent.backend
        data = Observations(OutputTable("Y_new", new.Y), new.side, gp.offset)
        self._seen, self._shape = np.flatnonzero(~data.empty_rows()), alone.mean.shape
        self._bound = RowBound(gp, new, data, alone, 0)
        # Dividing a row's own posterior by its prior leaves its site.
        alone, prior = alone.cut(self._seen), new.prior.variance[self._seen]
        variance = 1 / np.maximum(1 / alone.variance - 1 / prior, 1 / (_WIDEST_START * prior))
        self._first = np.array([alone.mean * variance / alone.variance, np.log(variance)])

    def maximize(self, max_iters: int) -> Rows:
        x = self._first.ravel()
        if len(x):
            self._latest = self._smoothing(x)
            x = lbfgs.minimize(self._loss, x, self._metric, max_iters, bfgs_factor=_GAIN).x
        return self._smoothing(x).marginals

    def _smoothing(self, x: Array) -> Smoothing:
        sites = Rows(np.zeros(self._shape), np.full(self._shape, NO_SITE))
        mean, log_variance = x.reshape(self._first.shape)
        sites.put(self._seen, Rows(mean, np.exp(log_variance)))
        return Smoothing(self._chain, sites, self._backend)

    def _loss(self, x: Array) -> tuple[float, Array]:
        with np.errstate(all="ignore"):
            smoothing = self._smoothing(x)
            rows, drows = smoothing.marginals, smoothing.marginals.zeros()
            if not (np.isfinite(rows.mean + rows.variance).all() and rows.variance.min() > 0):
                return np.inf, np.zeros(len(x))
            values, of_seen = self._bound.expected_log_likelihood(self._seen, rows.cut(self._seen))
            drows.put(self._seen, of_seen)
            smoothing.vjp(drows)
            dlog_variance = drows.variance[self._seen] * np.exp(x.reshape(self._first.shape)[1])
        self._latest = smoothing
        loss = smoothing.kl_by_entry().sum() - values.sum()
        return loss, -np.ravel([drows.mean[self._seen], dlog_variance])

    def _metric(self) -> Array:
        variances = self._latest.site_variances().cut(self._seen)
        return np.ravel([variances.mean, variances.variance])
