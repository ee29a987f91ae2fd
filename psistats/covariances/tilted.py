"""RBF × linear. Weighting a Gaussian by an RBF tilts its mean towards that RBF's centre:

    E[x_q k(x, z_m)] = psi1[n, m] * sum over j of coefficients[n, q, j] * basis[m, q, j]

So the coefficients serve as row weights of psi1, and the backend's primitive does the rest.
"""

import abc

import numpy as np

from psistats.arrays import Array, Indices
from psistats.backends.reference import Whitening
from psistats.covariances.factors import Factor, RbfRbf
from psistats.covariances.job import PER_ROW, Gradients, Job, Reduction
from psistats.covariances.linear import LinearNode
from psistats.covariances.terms import Envelope
from psistats.rows import Form, Rows


class Tilt(abc.ABC):
    """The tilted mean in the columns ``dims``."""

    rows: Rows  # whose psi1 it multiplies
    coefficients: Array  # (N, dims, J)
    basis: Array  # (M, dims, J)

    def targets(self, into: Rows) -> Rows:
        """Where the gradients of psi1 go."""
        return into

    @abc.abstractmethod
    def pull(self, dcoefficients: Array, dbasis: Array, into: Gradients) -> None:
        """Add the gradients for the inputs, Z and the lengthscales."""


class DiagonalTilt(Tilt):
    """mean + blur (z - mean), where blur = variance / (variance + lengthscale²)."""

    def __init__(self, envelope: Envelope, dims: Indices, job: Job) -> None:
        self.envelope, self.dims, self.rows = envelope, dims, job.rows
        length = np.clip(np.abs(envelope.lengths[dims]), 5e-324, 1e300)
        deviation = np.sqrt(job.rows.variance[:, dims])
        self.width = np.hypot(length, deviation)
        self.sharpness, self.blur = (length / self.width) ** 2, (deviation / self.width) ** 2
        self.mean = job.rows.mean[:, dims]
        self.coefficients = np.stack([self.sharpness * self.mean, self.blur], axis=-1)
        self.basis = np.stack([np.ones((len(job.Z), len(dims))), job.Z[:, dims]], axis=-1)

    def pull(self, dcoefficients: Array, dbasis: Array, into: Gradients) -> None:
        dblur = self.sharpness * (dcoefficients[..., 1] - dcoefficients[..., 0] * self.mean)
        into.rows.mean[:, self.dims] += dcoefficients[..., 0] * self.sharpness
        into.rows.variance[:, self.dims] += dblur / self.width / self.width
        into.Z[:, self.dims] += dbasis[..., 1]
        dlog_lengths = np.zeros(into.Z.shape[1])
        dlog_lengths[self.dims] = -2 * np.sum(dblur * self.blur, axis=0)
        self.envelope.pull(dlog_lengths, into.theta)


class SlabTilt(DiagonalTilt):
    """One column, where only the slab contributes: its probability times psi1 given the slab."""

    def __init__(self, envelope: Envelope, dims: Indices, job: Job) -> None:
        super().__init__(envelope, dims, job)
        assert job.rows.probability is not None
        probability = job.rows.probability.copy()
        self.on, self.given_slab = probability[:, dims, None], self.coefficients
        probability[:, dims] = 1
        self.rows = job.rows._replace(probability=probability)
        self.coefficients = self.on * self.given_slab

    def targets(self, into: Rows) -> Rows:
        self.dprobability = np.zeros_like(into.mean)
        return into._replace(probability=self.dprobability)

    def pull(self, dcoefficients: Array, dbasis: Array, into: Gradients) -> None:
        assert into.rows.probability is not None
        self.dprobability[:, self.dims] = np.sum(dcoefficients * self.given_slab, axis=-1)
        into.rows.probability[:] += self.dprobability
        super().pull(self.on * dcoefficients, dbasis, into)


class CorrelatedTilt(Tilt):
    """mean + gain (z - mean), where gain = covariance (covariance + lengthscale²)⁻¹."""

    def __init__(self, envelope: Envelope, dims: Indices, job: Job) -> None:
        self.envelope, self.dims, self.rows = envelope, dims, job.rows
        self.seen = seen = np.array(sorted(envelope.columns))
        both = np.union1d(seen, dims)
        covariance = job.rows.variance[:, both[:, None], both]
        # To a column that the RBF ignores, this length is as good as infinite.
        endless = 1e20 * np.sqrt(np.abs(np.einsum("nqq->nq", covariance))) + 1
        lengths = np.abs(envelope.lengths[both]).clip(min=5e-324)
        whitening = Whitening(covariance, np.where(np.isinf(lengths), endless, lengths))
        down, across = np.searchsorted(both, dims), np.searchsorted(both, seen)
        self.width, self.height = (
            whitening.width[:, None, across],
            whitening.height[:, None, across],
        )
        self.precision = whitening.precision[:, across[:, None], across]
        self.scaled_gain = whitening.gain[:, down[:, None], across] * whitening.width[:, down, None]
        self.gain = self.scaled_gain / self.width
        offset = job.rows.mean[:, dims, None] - self.gain @ job.rows.mean[:, seen, None]
        self.coefficients = np.concatenate([offset, self.gain], axis=-1)
        basis = np.column_stack([np.ones(len(job.Z)), job.Z[:, seen]])
        self.basis = np.repeat(basis[:, None], len(dims), axis=1)

    def pull(self, dcoefficients: Array, dbasis: Array, into: Gradients) -> None:
        dims, seen, doffset = self.dims, self.seen, dcoefficients[..., :1]
        into.rows.mean[:, dims] += doffset[..., 0]
        into.rows.mean[:, seen] -= np.sum(doffset * self.gain, axis=1)
        into.Z[:, seen] += dbasis[..., 1:].sum(axis=1)
        dgain = dcoefficients[..., 1:] - doffset * self.rows.mean[:, None, seen]
        dscaled = dgain / self.width @ self.precision
        dcross = dscaled / self.width
        djoint = -self.gain.swapaxes(1, 2) @ dcross
        for down, gradient in ((dims, dcross), (seen, djoint)):
            into.rows.variance[:, down[:, None], seen] += gradient / 2
            into.rows.variance[:, seen[:, None], down] += gradient.swapaxes(1, 2) / 2
        dlog_lengths = np.zeros(into.Z.shape[1])
        dlog_lengths[seen] = -2 * np.sum(self.height**2 * self.scaled_gain * dscaled, axis=(0, 1))
        self.envelope.pull(dlog_lengths, into.theta)


class RbfLinear(Factor):
    varies = (True, True)

    def __init__(self, envelope: Envelope, linear: LinearNode) -> None:
        self.envelope, self.linear, self.psi1 = envelope, linear, RbfRbf(None, envelope)

    def value(self, job: Job, reduction: Reduction, scale: float) -> Array:
        pieces = [_Piece(self, group, job, reduction).moment() for group in self._groups(job)]
        return np.concatenate(pieces, axis=-1) @ (scale * self.linear.coefficients(job.Z).T)

    def pull(
        self, job: Job, reduction: Reduction, scale: float, upstream: Array, into: Gradients
    ) -> float:
        matrix = self.linear.coefficients(job.Z)
        dmatrix, dmoment = np.empty_like(matrix), upstream @ (scale * matrix)
        for group in self._groups(job):
            piece = _Piece(self, group, job, reduction)
            dmatrix[:, group] = np.tensordot(upstream, piece.moment(), ((0, 1), (0, 1)))
            piece.pull(dmoment[..., group], into)
        self.linear.pull_coefficients(scale * dmatrix, job.Z, into.theta, into.Z)
        return float(np.vdot(dmatrix, matrix))

    def _groups(self, job: Job) -> list[slice]:
        if job.rows.form == Form.SPIKE_AND_SLAB:
            return [slice(q, q + 1) for q in range(len(self.linear.dims))]
        return [slice(None)]


_TILTS = {
    Form.GAUSSIAN: DiagonalTilt,
    Form.SPIKE_AND_SLAB: SlabTilt,
    Form.FULL_GAUSSIAN: CorrelatedTilt,
}


class _Piece:
    """E[x_q k(x, z_m)] for a group of the linear kernel's columns: (K or N, M, group)."""

    def __init__(self, owner: RbfLinear, group: slice, job: Job, reduction: Reduction) -> None:
        self.psi1, self.per_row = owner.psi1, reduction.per_row
        self.tilt = tilt = _TILTS[job.rows.form](owner.envelope, owner.linear.dims[group], job)
        self.job, count = job._replace(rows=tilt.rows), len(job.rows.mean)
        self.weights = np.ones((count, 1)) if reduction.weights is None else reduction.weights
        self.weighted = self.weights[:, :, None, None] * tilt.coefficients[:, None]
        columns = np.ascontiguousarray(self.weighted.reshape(count, -1))
        self.reduction = PER_ROW if self.per_row else Reduction(columns)
        self.values = self.psi1.value(self.job, self.reduction, 1.0)[:, 0]
        if self.per_row:
            self.means = np.einsum("nqj,mqj->nmq", self.weighted[:, 0], tilt.basis)
        else:
            self.values = self.values.reshape(*self.weighted.shape[1:], -1)

    def moment(self) -> Array:
        if self.per_row:
            return self.values[..., None] * self.means
        return np.einsum("kqjm,mqj->kmq", self.values, self.tilt.basis)

    def pull(self, upstream: Array, into: Gradients) -> None:
        tilt = self.tilt
        targets = into._replace(rows=tilt.targets(into.rows))
        if self.per_row:
            dvalues = np.sum(upstream * self.means, axis=-1)[:, None]
            self.psi1.pull(self.job, PER_ROW, 1.0, dvalues, targets)
            dmeans = upstream * self.values[..., None]
            dweighted = np.einsum("nmq,mqj->nqj", dmeans, tilt.basis)[:, None]
            dbasis = np.einsum("nmq,nqj->mqj", dmeans, self.weighted[:, 0])
        else:
            dvalues = np.einsum("kmq,mqj->kqjm", upstream, tilt.basis).reshape(
                -1, 1, len(self.job.Z)
            )
            dweighted = np.zeros(self.weighted.shape)
            targets = targets._replace(weights=dweighted.reshape(len(dweighted), -1))
            self.psi1.pull(self.job, self.reduction, 1.0, dvalues, targets)
            dbasis = np.einsum("kmq,kqjm->mqj", upstream, self.values)
        tilt.pull(np.einsum("nk,nkqj->nqj", self.weights, dweighted), dbasis, into)
