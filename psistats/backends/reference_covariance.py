"""The NumPy backend's covariance of two RBFs, by Mehler's formula.

Whiten each side's residual by that side's own length² + covariance, to w and w'. The two then have
a correlation R, and psi2 / (psi1 psi1') = exp(δ) is the ratio of their joint normal density to the
product of the marginal ones. With the scores ν = (I - R Rᵀ)⁻¹ (w - R w') and ν' likewise,

    δ = (wᵀ R ν' + νᵀ R w' - log det(I - R Rᵀ)) / 2.

Each term has R as a factor, so psi1 psi1' expm1(δ) does not cancel. Where R is near 1 this form
loses digits, but there psi2 far exceeds psi1 psi1', and the two are simply subtracted.
"""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends.base import Sensitivities
from psistats.backends.reference_algebra import HUGE, LEAST_HEIGHT, Whitening, scaled
from psistats.rows import Form, Rows, diagonal

_WIDEST = 0.9  # the largest R² that takes Mehler's formula


class _Gradients(NamedTuple):
    """Those for one side. They broadcast to the axes row, left, right and dimension."""

    residual: Array  # mean - z
    log_length: Array
    z: Any = 0.0  # beyond its part in the residual


class CovarianceTile:
    """Stands in for the tile of ``psi2``, with the same rows, points and axes."""

    def __init__(self, psi2: Any) -> None:
        self._psi2, self.rows, self.points, self.weights = (
            psi2,
            psi2.rows,
            psi2.points,
            psi2.weights,
        )
        kind = _Correlated if psi2.form == Form.FULL_GAUSSIAN else _Independent
        self._formula = kind(psi2, psi2.problem.rows.cut(psi2.rows), np.minimum(psi2.lengths, HUGE))
        self.value = self._formula.value

    def vjp(self, upstream: Array, into: Sensitivities, dlog_lengths: Array) -> None:
        """Add the gradients of ``sum(upstream * value)``; ``dlog_lengths`` is (2, Q)."""
        psi2, drows = self._psi2, into.rows.cut(self.rows)
        for side, found in enumerate(self._formula.vjp(upstream, drows)):
            drows.mean[:, psi2.dims] += found.residual.sum(axis=(1, 2))
            psi2.add_to_points(side, found.z - found.residual, into)
            dlog_lengths[side, psi2.dims] += found.log_length.sum(axis=(0, 1, 2))
        if isinstance(self._formula, _Correlated):
            psi2.vjp(upstream * self._formula.is_wide, into, dlog_lengths)


class _Bell:
    """One RBF in each independent dimension: its ``psi1`` under the slab, and its ``spike``."""

    def __init__(self, mean: Array, deviation: Array, z: Array, length: Array) -> None:
        self.length, self.width = length, np.hypot(length, deviation)
        self.height = np.maximum(length / self.width, LEAST_HEIGHT)
        self.root_blur, self.white = deviation / self.width, scaled(mean - z, self.width)
        self.psi1 = length / self.width * np.exp(-(self.white**2) / 2)
        self.distance = scaled(z, length)
        self.spike = np.exp(-(self.distance**2) / 2)
        blur, reach = self.root_blur**2, (mean / self.width) * ((2 * z - mean) / self.width)
        log_ratio = (np.log1p(-blur) + blur * self.distance**2 + reach) / 2
        is_close = (np.abs(log_ratio) < 1) & (blur < 0.5)
        self.jump = np.where(is_close, self.spike * np.expm1(log_ratio), self.psi1 - self.spike)


class _Independent:
    """Gaussian and spike-and-slab rows. Each dimension has its own R, and they are then joined."""

    def __init__(self, psi2: Any, rows: Rows, lengths: Array) -> None:
        self._dims, at = psi2.dims, np.s_[:, None, None, psi2.dims]
        mean, deviation = (
            np.clip(rows.mean[at], -HUGE, HUGE),
            np.sqrt(np.minimum(rows.variance[at], HUGE)),
        )
        self._bells = a, b = [
            _Bell(mean, deviation, *each) for each in zip(psi2.z, lengths, strict=True)
        ]
        self._R = R = a.root_blur * b.root_blur
        self._rest = rest = a.height**2 + (a.root_blur * b.height) ** 2  # 1 - R²
        self._scores = [
            scaled(far.height**2 * (mean - far_z) + (far_z - z), near.width) / rest
            for near, z, far, far_z in [(a, psi2.z[0], b, psi2.z[1]), (b, psi2.z[1], a, psi2.z[0])]
        ]
        exponent = R * (2 * a.white * b.white - R * (a.white**2 + b.white**2)) / rest
        exponent = (exponent - np.log1p(-R * R)) / 2
        self._psi2 = psi2.height * np.exp(-(psi2.residual**2 + psi2.gap**2) / 2)
        product, is_small = a.psi1 * b.psi1, (np.abs(exponent) < 1) & (R * R < _WIDEST)
        self._of_slab = np.where(is_small, product * np.expm1(exponent), self._psi2 - product)

        self._on = on = 1.0 if rows.probability is None else rows.probability[at]
        self._means = [on * bell.psi1 + (1 - on) * bell.spike for bell in (a, b)]
        self._own = on * (self._of_slab + (1 - on) * a.jump * b.jump)
        self._products = self._means[0] * self._means[1]
        self._before: list[tuple[Array, Array]] = []
        covariance, product = np.zeros(self._own.shape[:3]), np.ones(self._own.shape[:3])
        for own, means in zip(
            *(np.moveaxis(each, 3, 0) for each in (self._own, self._products)), strict=True
        ):
            self._before.append((covariance, product))
            covariance, product = covariance * (own + means) + product * own, product * means
        self.value = covariance

    def vjp(self, upstream: Array, drows: Rows) -> list[_Gradients]:
        down, dproducts = self._joining_vjp(upstream)
        (a, b), on, R = self._bells, self._on, self._R
        of_slab, of_psi2 = down * on * self._of_slab, down * on * self._psi2
        dR = of_psi2 * R / self._rest + of_psi2 * self._scores[0] * self._scores[1]
        dvariance = dR * (a.height**2 + b.height**2) / 2 / a.width / b.width
        don, found = down * (self._of_slab + (1 - 2 * on) * a.jump * b.jump), []
        for side, (bell, far) in enumerate([(a, b), (b, a)]):
            dmean, djump = dproducts * self._means[1 - side], down * on * (1 - on) * far.jump
            dlog_psi1 = of_slab + (on * dmean + djump) * bell.psi1
            dlog_spike = ((1 - on) * dmean - djump) * bell.spike * bell.distance
            dwhite = of_psi2 * R * self._scores[1 - side] - dlog_psi1 * bell.white
            don += dmean * bell.jump
            dvariance -= (dlog_psi1 + dwhite * bell.white) / 2 / bell.width / bell.width
            dlog_length = dlog_psi1 * bell.root_blur**2 + dlog_spike * bell.distance
            dlog_length -= (dwhite * bell.white + dR * R) * bell.height**2
            found.append(_Gradients(dwhite / bell.width, dlog_length, -dlog_spike / bell.length))
        drows.variance[:, self._dims] += dvariance.sum(axis=(1, 2))
        if drows.probability is not None:
            drows.probability[:, self._dims] += don.sum(axis=(1, 2))
        return found

    def _joining_vjp(self, dcovariance: Array) -> tuple[Array, Array]:
        """The gradients for each dimension's own covariance, and for its product of means."""
        down, dproducts, dproduct = (
            np.empty(self._own.shape),
            np.empty(self._own.shape),
            0 * dcovariance,
        )
        for q, (covariance, product) in reversed(list(enumerate(self._before))):
            own, means = self._own[..., q], self._products[..., q]
            down[..., q] = dcovariance * (covariance + product)
            dproducts[..., q] = dcovariance * covariance + dproduct * product
            dcovariance, dproduct = (
                dcovariance * (own + means),
                dcovariance * own + dproduct * means,
            )
        return down, dproducts


class _Correlated:
    """Rows with full covariances. A wide one has -psi1 psi1' here, and psi2 from its own tile."""

    def __init__(self, psi2: Any, rows: Rows, lengths: Array) -> None:
        self._dims = dims = psi2.dims
        covariance, mean = (
            rows.variance[:, dims[:, None], dims],
            np.clip(rows.mean[:, dims], -HUGE, HUGE),
        )
        self._sides = a, b = [Whitening(covariance, length) for length in lengths]
        self._white, product = [], np.ones((len(mean), 1, 1))
        for side, z in zip(self._sides, psi2.z, strict=True):
            white = (
                scaled(mean[:, None, None] - z, side.width[:, None, None]) @ side.matrix[:, None]
            )
            height = np.prod(side.height * diagonal(side.matrix), axis=1)[:, None, None]
            product = product * height * np.exp(-np.sum(white**2, axis=3) / 2)
            self._white.append(white)
        R = _T(a.matrix) @ (covariance / a.width[:, :, None] / b.width[:, None]) @ b.matrix
        squares = np.linalg.svd(np.nan_to_num(R), compute_uv=False) ** 2
        self.is_wide = is_wide = (squares.max(axis=1, initial=0) > _WIDEST)[:, None, None]
        self._R = R = np.where(is_wide, 0.0, R)
        inverse, (w, other_w) = np.linalg.inv(np.eye(len(dims)) - R @ _T(R)), self._white
        score = (w - other_w @ _T(R)[:, None]) @ inverse[:, None]
        self._scores, self._B = [score, other_w - score @ R[:, None]], inverse @ R
        exponent = np.sum(w @ R[:, None] * self._scores[1] + score @ R[:, None] * other_w, axis=3)
        exponent = (exponent - np.log1p(-squares).sum(axis=1)[:, None, None]) / 2
        direct = np.where(exponent < 1, product * np.expm1(exponent), psi2.value - product)
        self._own, self._psi2 = (
            np.where(is_wide, -product, direct),
            np.where(is_wide, 0.0, psi2.value),
        )
        self.value = self._own + np.where(is_wide, psi2.value, 0.0)

    def vjp(self, upstream: Array, drows: Rows) -> list[_Gradients]:
        (a, b), identity = self._sides, np.eye(len(self._dims))
        of_own, of_psi2 = (upstream * self._own)[..., None], (upstream * self._psi2)[..., None]
        dR = np.einsum("nijq,nijr->nqr", of_psi2 * self._scores[0], self._scores[1])
        dR += of_psi2.sum(axis=(1, 2))[:, None] * self._B
        dcovariance, total, found = _unwhitened(a, dR, b), of_own.sum(axis=(1, 2)), []
        for index, (side, R, own_dR) in enumerate([(a, self._R, dR), (b, _T(self._R), _T(dR))]):
            white = self._white[index]
            dwhite = of_psi2 * (self._scores[1 - index] @ _T(R)[:, None]) - of_own * white
            moments = np.einsum("nijq,nijr->nqr", dwhite, white) + own_dR @ _T(R)
            dcovariance -= _unwhitened(side, moments + total[:, None] * identity, side) / 2
            of_width = side.height**2 * diagonal(side.matrix @ moments @ _T(side.matrix))
            dlog_length = (total * diagonal(side.gain) - of_width)[:, None, None]
            dresidual = dwhite @ _T(side.matrix)[:, None] / side.width[:, None, None]
            found.append(_Gradients(dresidual, dlog_length))
        drows.variance[:, self._dims[:, None], self._dims] += (dcovariance + _T(dcovariance)) / 2
        return found


def _unwhitened(down: Whitening, gradient: Array, across: Whitening) -> Array:
    """The gradient for the covariance, from that for its whitened form."""
    return (
        down.matrix @ gradient @ _T(across.matrix) / down.width[:, :, None] / across.width[:, None]
    )


def _T(matrices: Array) -> Array:
    return matrices.swapaxes(1, 2)
