"""The bound computed densely, in a form that shares no formula with the models."""

import numpy as np
from scipy import stats

import psistats as ps
from psistats.models import BayesianGPLVM, SparseGPRegression


def inputs_of(model):
    if isinstance(model, SparseGPRegression):
        return model.X
    parts = [parameter.values for parameter in model.X.parameters]
    return ps.Gaussian(*parts) if len(parts) == 2 else ps.SpikeAndSlab(*parts)


def optimal_inducing(model, column):
    """The mean and covariance of the best q(u) for one column, then Kuu and its statistics."""
    kernel, Z, y = model.kern.to_kernel(), model.Z.values, model.Y[:, column]
    seen, noise = ~np.isnan(y), model.likelihood.variance[0]
    psi = ps.psicomputations(kernel, Z, inputs_of(model), "numpy", return_psi2_n=True)
    psi0, psi1, psi2 = psi[0][seen].sum(), psi[1][seen].T @ y[seen], psi[2][seen].sum(axis=0)
    Kuu = kernel.K(Z) + model.jitter * np.eye(len(Z))
    covariance = Kuu @ np.linalg.solve(Kuu + psi2 / noise, Kuu)
    return covariance @ np.linalg.solve(Kuu, psi1) / noise, covariance, Kuu, (psi0, psi1, psi2)


def plain_bound(model, pi=0.5):
    """The uncollapsed bound at the best q(u), one column at a time, with KL terms by entropy."""
    total, noise = 0.0, model.likelihood.variance[0]
    for column, y in enumerate(model.Y.T):
        mean, covariance, Kuu, (psi0, psi1, psi2) = optimal_inducing(model, column)
        inverse, second = np.linalg.inv(Kuu), covariance + np.outer(mean, mean)
        signal = psi0 + np.trace(psi2 @ (inverse @ second @ inverse - inverse))
        total += stats.norm(0, np.sqrt(noise)).logpdf(y[~np.isnan(y)]).sum()
        total += (psi1 @ inverse @ mean - signal / 2) / noise
        total += stats.multivariate_normal(cov=Kuu).logpdf(mean) - np.vdot(inverse, covariance) / 2
        total += stats.multivariate_normal(cov=covariance).entropy()
    if isinstance(model, SparseGPRegression):
        return total
    q = inputs_of(model)
    slab = stats.norm.logpdf(q.mean) - q.variance / 2 + stats.norm(0, q.variance**0.5).entropy()
    if isinstance(model, BayesianGPLVM):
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
