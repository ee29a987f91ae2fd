"""Small problems."""

import numpy as np

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression

KINDS = ("gplvm", "spike_and_slab", "regression")


def arrays(rows=30, points=5, outputs=4, gaps=0.0, seed=0):
    """Y, X, X_variance, Z and binary_prob, in two input dimensions."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2))
    Y = np.sin(X @ rng.normal(size=(2, outputs))) + 0.1 * rng.normal(size=(rows, outputs))
    Y.flat[rng.permutation(Y.size)[: round(gaps * Y.size)]] = np.nan
    variance, probability = rng.uniform(0.1, 0.5, X.shape), rng.uniform(0.2, 0.8, X.shape)
    return Y, X, variance, 1.5 * rng.normal(size=(points, 2)), probability


def build(kind, given=None, rows=slice(None), **options):
    """A model with every starting value set, on some of the rows."""
    Y, X, variance, Z, probability = arrays() if given is None else given
    common = {"kernel": ps.RBF(1.3, [0.9, 1.4]), "Z": Z, "noise_variance": 0.2}
    common = {**common, "X": X[rows], "X_variance": variance[rows], "Y": Y[rows], **options}
    if kind == "regression":
        return SparseGPRegression(**common)
    if kind == "gplvm":
        return BayesianGPLVM(input_dim=2, **common)
    return SSGPLVM(input_dim=2, **{"binary_prob": probability[rows], **common})


def side_information(kind, given, rows=slice(None)):
    """What `plain_bound` must be told, and the arguments with which `build` uses all of it."""
    (Y, X, variance, Z, _), rng = given, np.random.default_rng(1)
    told = {"noise_scale": rng.uniform(0.3, 3, len(Y))[rows]}
    options = {"per_column_noise": True, "noise_variance": rng.uniform(0.1, 0.4, Y.shape[1])}
    if kind == "regression":
        options.update(told, infer_X=True)
        return {**told, "X_prior": ps.Gaussian(X[rows], variance[rows])}, options
    prior = (X + rng.normal(size=X.shape) / 2)[rows], rng.uniform(0.5, 2, X.shape)[rows]
    told.update(X_prior=ps.Gaussian(*prior), covariates=rng.normal(size=(len(Y), 1))[rows])
    options["kernel"] = ps.RBF(1.3, [0.9, 1.4, 2.0]) + ps.Linear(0.4, active_dims=[2])
    return told, {**told, **options, "Z": np.c_[Z, rng.normal(size=len(Z))]}


def informed(kind, given=None, rows=slice(None), **options):
    """A model with a prior, a noise for each column and each row, and covariates if it can."""
    given = arrays() if given is None else given
    return build(kind, given, rows, **{**side_information(kind, given, rows)[1], **options})


def assert_close(actual, expected, tolerance):
    """Relative to the largest entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    atol = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)
