"""The bound computed densely, in a form that shares no formula with the models."""

import numpy as np
from scipy import stats

import psistats as ps


def inputs_of(model, covariates=None):
    """All that the kernel sees."""
    if isinstance(model.X, ps.Gaussian):
        return model.X
    parts = [parameter.values for parameter in model.X.parameters]
    if covariates is not None:
        more = covariates, 0 * covariates, 1 + 0 * covariates
        parts = list(map(np.hstack, zip(parts, more, strict=False)))
    return ps.Gaussian(*parts) if len(parts) == 2 else ps.SpikeAndSlab(*parts)


def noises_of(model, noise_scale=None):
    """(N, D)."""
    by_row = np.ones(len(model.Y)) if noise_scale is None else noise_scale
    return np.broadcast_to(np.outer(by_row, model.likelihood.variance.values), model.Y.shape)


def optimal_inducing(model, column, covariates=None, noise_scale=None):
    """The mean and covariance of the best q(u) for one column, Kuu, and psi over the noise."""
    kernel, Z, y = model.kern.to_kernel(), model.Z.values, model.Y[:, column]
    precision = ~np.isnan(y) / noises_of(model, noise_scale)[:, column]
    psi = ps.psicomputations(kernel, Z, inputs_of(model, covariates), "numpy", return_psi2_n=True)
    psi0, psi1 = precision @ psi[0], (precision * np.nan_to_num(y)) @ psi[1]
    psi2 = np.tensordot(precision, psi[2], 1)
    Kuu = kernel.K(Z) + model.jitter * np.eye(len(Z))
    covariance = Kuu @ np.linalg.solve(Kuu + psi2, Kuu)
    return covariance @ np.linalg.solve(Kuu, psi1), covariance, Kuu, (psi0, psi1, psi2)


def plain_bound(model, pi=0.5, X_prior=None, covariates=None, noise_scale=None):
    """The uncollapsed bound at the best q(u), one column at a time, with KL terms by entropy."""
    total = np.nansum(stats.norm.logpdf(model.Y, 0, np.sqrt(noises_of(model, noise_scale))))
    for column in range(model.Y.shape[1]):
        mean, covariance, Kuu, psi = optimal_inducing(model, column, covariates, noise_scale)
        inverse, second = np.linalg.inv(Kuu), covariance + np.outer(mean, mean)
        signal = psi[0] + np.trace(psi[2] @ (inverse @ second @ inverse - inverse))
        total += psi[1] @ inverse @ mean - signal / 2
        total += stats.multivariate_normal(cov=Kuu).logpdf(mean) - np.vdot(inverse, covariance) / 2
        total += stats.multivariate_normal(cov=covariance).entropy()
    if isinstance(model.X, ps.Gaussian):
        return total
    q = inputs_of(model)
    centre, width = (0.0, 1.0) if X_prior is None else (X_prior.mean, X_prior.variance)
    with np.errstate(divide="ignore", invalid="ignore"):
        slab = stats.norm.logpdf(q.mean, centre, np.sqrt(width)) - q.variance / width / 2
        slab = np.where(width == 0, 0.0, slab + stats.norm(0, q.variance**0.5).entropy())
    if isinstance(q, ps.Gaussian):
        return total + slab.sum()
    on = q.binary_prob
    switches = stats.entropy([on, 1 - on], [pi + 0 * on, 1 - pi + 0 * on])
    return total + np.sum(on * slab - switches)


def assert_gradient_of(function, model, tolerance, step=1e-4):
    """Each parameter's gradient matches a fourth-order difference along a random direction."""
    rng = np.random.default_rng(0)
    for parameter in model.flattened_parameters:
        centre, gradient = parameter.values.copy(), parameter.gradient.copy()
        direction, values = rng.uniform(-1, 1, centre.shape), []
        for shift in (-2, -1, 1, 2):
            parameter[:] = centre + shift * step * direction
            values.append(function(model))
        parameter[:] = centre
        slope, terms = np.dot(values, [1, -8, 8, -1]) / (12 * step), gradient * direction
        assert abs(slope - terms.sum()) < tolerance * np.abs(terms).sum(), parameter.name
