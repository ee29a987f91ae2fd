"""References for the moments of predictions, from grids of predictions at certain inputs."""

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

import psistats as ps
from psistats.prediction.adjoint import moments_vjp
from psistats.prediction.moments import Prediction, make_request, read_ensemble
from tests.oracles import grid

ALL = {"output_covariance": True, "input_output_covariance": True}


class Exact:
    """An exact GP by triangular solves, beside the same as a `Posterior`."""

    def __init__(self, kern, X, Y, noise, mean=None):
        self.gp = ps.Posterior.from_data(kern, X, Y, noise, mean=mean)
        self.kern, self.X, self.noise = kern, X, 0 if np.ndim(noise) else noise
        self.trend = (lambda x: x @ mean[0] + mean[1]) if mean else (lambda x: 0)
        self.factor = np.linalg.cholesky(kern.K(X) + noise * np.eye(len(X)))
        self.weights = cho_solve((self.factor, True), Y - self.trend(X))

    def predict(self, points):
        K = self.kern.K(self.X, points)
        explained = np.sum(solve_triangular(self.factor, K, lower=True) ** 2, axis=0)
        mean = K.T @ self.weights + self.trend(points)
        return mean, 0 * mean + (self.kern.Kdiag(points) - explained + self.noise)[:, None]


class Collapsed:
    """The optimal sparse GP for certain inputs, by a QR factorisation."""

    def __init__(self, kern, Z, X, Y, noise, jitter):
        self.kern, self.Z, self.noise = kern, Z, noise
        self.factor = np.linalg.cholesky(kern.K(Z) + jitter * np.eye(len(Z)))
        rotation, self.upper = np.linalg.qr(np.r_[self.whiten(X).T / noise**0.5, np.eye(len(Z))])
        self.rotated = rotation[: len(X)].T @ np.asarray(Y) / noise**0.5

    def whiten(self, points):
        return solve_triangular(self.factor, self.kern.K(self.Z, points), lower=True)

    def predict(self, points):
        first = self.whiten(points)
        second = solve_triangular(self.upper, first, trans=1)
        own = self.kern.Kdiag(points) - np.sum(first**2 - second**2, axis=0)
        return second.T @ self.rotated, own[:, None] + self.noise


def integrated(models, q, degree=40):
    """The four moments of each row, from the models' own predictions on a grid."""
    by_row = []
    for n in range(len(q._rows().mean)):
        points, weights = grid(q._rows(), n, degree)
        found = [model.predict(points) for model in models]
        mean = np.hstack([each[0] for each in found])
        variance = np.hstack([np.broadcast_to(each[1], each[0].shape) for each in found])
        centred, offsets = mean - weights @ mean, points - weights @ points
        covariance = (centred.T * weights) @ centred + np.diag(weights @ variance)
        across = (offsets.T * weights) @ centred
        by_row.append((weights @ mean, covariance.diagonal(), covariance, across))
    return Prediction(*map(np.array, zip(*by_row, strict=True)))


def adjoint(gps, q, psicomp, upstream):
    rows = q._rows()
    ensemble = read_ensemble(gps, rows.mean.shape[1], None, True)
    return moments_vjp(
        make_request(ensemble, psicomp, True, True, True), rows, Prediction(*upstream)
    )


def assert_as_promised(found, expected, prior):
    assert np.all(np.abs(found - expected) <= np.maximum(0.01 * expected, 1e-12 * prior))


def objective_of(gps, q, psicomp):
    """A random linear function of all the moments, and its coefficients."""
    rng = np.random.default_rng(1)
    upstream = [rng.normal(size=each.shape) for each in ps.predict(gps, q, psicomp=psicomp, **ALL)]
    return lambda: sum(map(np.vdot, ps.predict(gps, q, psicomp=psicomp, **ALL), upstream)), upstream
