"""Small time series, and the prior over time by dense algebra."""

import numpy as np

import psistats as ps
from psistats.models import BayesianGPLVM
from tests.models.problems import arrays, build


def awkward_times(rows=30):
    """They are irregular, unsorted and in part repeated, and one sequence has a single row."""
    rng = np.random.default_rng(3)
    times, sequences = rng.uniform(0, 6, rows), rng.choice(["b", "a"], rows)
    times[5:8], sequences[5:8], sequences[2] = times[5], "a", "z"
    return times, sequences


def small(given=None, **options):
    times, sequences = awkward_times()
    options = {"times": times, "sequences": sequences, "dynamics": ps.Matern32(1, 1.5), **options}
    return build("gplvm", given, **options)


def with_empty_rows():
    given = arrays(gaps=0.2)
    given[0][[4, 11, 12]] = np.nan
    return given


def prior_covariance(model, column, times, sequences, family=ps.Matern32, variance=1.0):
    lengthscale = model.dynamics.lengthscale.values[column]
    white = model.dynamics.white_variance[column] if len(model.dynamics.parameters) > 1 else 0
    K = family(variance, lengthscale).K(times[:, None]) * (sequences[:, None] == sequences)
    return K + float(white) * np.eye(len(times))


def posterior(model, column, K):
    """The means, variances and KL divergence. Rows of K beyond the model's have no site."""
    mean, variance = (each.values[:, column] for each in model.sites.parameters)
    seen = np.flatnonzero(variance < 1e20)
    mean, variance, inner = mean[seen], variance[seen], K[np.ix_(seen, seen)]
    gain = np.linalg.solve(inner + np.diag(variance), K[seen]).T
    means, variances = gain @ mean, np.diag(K - gain @ K[seen])
    # Repeated times make K singular, so this takes the KL divergence from Bayes' rule.
    total = inner + np.diag(variance)
    evidence = -(mean @ np.linalg.solve(total, mean) + np.linalg.slogdet(total)[1]) / 2
    fit = -np.sum(((mean - means[seen]) ** 2 + variances[seen]) / variance + np.log(variance)) / 2
    return means, variances, fit - evidence


def circling(times, phase=0.0):
    """Eight outputs of a point that goes round once in 2π."""
    weights = np.random.default_rng(0).normal(size=(2, 8))
    return np.tanh(np.c_[np.cos(times + phase), np.sin(times + phase)] @ weights)


def fitted_circle(**options):
    times = np.arange(0, 20, 0.125)
    Y = circling(times) + 0.03 * np.random.default_rng(1).normal(size=(len(times), 8))
    Y[80:88] = np.nan
    model = BayesianGPLVM(Y, 2, 15, times=times, seed=0, **options)
    model.optimize(max_iters=200)
    return model
