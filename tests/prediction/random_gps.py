"""Random GPs of every kind, each beside an object whose ``predict`` serves certain inputs."""

import functools
import operator
from types import SimpleNamespace

import GPy
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression
from tests.prediction.moments import Exact

# A kernel's shape is a sum of products of these names.
SHAPES = [
    "Linear",
    "Bias",
    "Linear + Bias + White",
    "RBF * RBF + Linear",
    "RBF * Linear + Bias",
    "Matern52 + White",
    "RatQuad * Bias",
    "StdPeriodic + Linear",
]


def _combined(shape, leaf):
    products = (map(leaf, term.split(" * ")) for term in shape.split(" + "))
    return functools.reduce(operator.add, (functools.reduce(operator.mul, p) for p in products))


def _kernel(shape, columns, rng, library=ps):
    """Each leaf reads all the columns, or one of them."""

    def leaf(name):
        dims = list(range(columns)) if rng.random() < 0.6 else [int(rng.integers(columns))]
        values = {"variances" if name == "Linear" else "variance": rng.uniform(0.3, 1.5)}
        if name not in ("Linear", "Bias", "White"):
            values["lengthscale"] = rng.uniform(1, 2.5)
        if name == "RatQuad":
            values["power"] = 10.0  # which needs few terms
        if name == "StdPeriodic":
            values["period"] = rng.uniform(3, 6)
        if library is not ps:
            return getattr(library, name)(len(dims), **values, active_dims=dims)
        if name not in ("Bias", "White"):
            values["active_dims"] = dims
        return getattr(ps, name)(**values)

    return _combined(shape, leaf)


def _from_data(shape, X, Y, rng):
    mean = rng.normal(size=(X.shape[1], Y.shape[1])), 1.0
    library = GPy.kern if rng.random() < 0.3 else ps
    model = Exact(_kernel(shape, X.shape[1], rng, library), X, Y, 0.05, mean)
    return model.gp, model


def _from_arrays(shape, X, Y, rng):
    model = Exact(_kernel(shape, X.shape[1], rng), X, Y, 0.05)
    inverse = np.linalg.inv(model.factor @ model.factor.T)
    return ps.Posterior(model.kern, X, model.weights, inverse, 0.05), model


def _from_variational(shape, X, Y, rng):
    kern = _kernel(shape, X.shape[1], rng) + ps.White(0.05)
    roots = 0.1 * rng.normal(size=(Y.shape[1], len(X), len(X)))

    def predict(points):
        across = kern.K(X, points)
        gain = np.linalg.solve(kern.K(X), across)
        left = kern.Kdiag(points) - np.sum(gain * across, axis=0)
        return gain.T @ Y, left[:, None] + np.sum((gain.T @ roots) ** 2, axis=2).T + 0.1

    gp = ps.Posterior.from_variational(kern, X, Y, roots, 0.1, whitened=False)
    return gp, SimpleNamespace(predict=predict)


def _latent_model(kind, shape, X, Y, rng):
    model = kind(Y, X.shape[1], 3, _kernel(shape, X.shape[1], rng), X, 0.1, X[:3], 0.1)
    return model, model


def _regression(shape, X, Y, rng):
    kern = _kernel(shape, X.shape[1], rng)
    model = SparseGPRegression(X, Y, kern, X[:3], noise_variance=0.1, center=True)
    return model, model


def _gpy(shape, X, Y, rng):
    kern = _kernel(shape, X.shape[1], rng, GPy.kern)
    if rng.random() < 0.5:
        model = GPy.models.GPRegression(X, Y, kern, normalizer=True, noise_var=0.05)
    else:
        model = GPy.models.SparseGPRegression(X, Y, kern, X[:3].copy())
    return model, model


def _scikit_learn(shape, X, Y, rng):
    def leaf(name):
        value = rng.uniform(1, 2.5)
        # It has no rational quadratic or periodic kernel that we read, so other Matérns stand in.
        nu = {"Matern32": 1.5, "Matern52": 2.5, "RatQuad": 3.0, "StdPeriodic": 4.5, "RBF": np.inf}
        if name in nu:
            return kernels.Matern(value, nu=nu[name])
        others = {"Linear": "DotProduct", "Bias": "ConstantKernel", "White": "WhiteKernel"}
        return getattr(kernels, others[name])(value)

    kernel = _combined(shape, leaf)
    model = GaussianProcessRegressor(kernel, alpha=0.05, optimizer=None, normalize_y=True).fit(X, Y)

    def predict(points):
        mean, deviation = model.predict(points, return_std=True)
        return mean.reshape(len(points), -1), deviation.reshape(len(points), -1) ** 2

    return model, SimpleNamespace(predict=predict)


KINDS = {
    "arrays": _from_arrays,
    "from_data": _from_data,
    "from_variational": _from_variational,
    "BayesianGPLVM": functools.partial(_latent_model, BayesianGPLVM),
    "SSGPLVM": functools.partial(_latent_model, SSGPLVM),
    "SparseGPRegression": _regression,
    "GPy": _gpy,
    "scikit-learn": _scikit_learn,
}


def random_gp(kind, shape, columns, rng):
    """The GP, and its reference."""
    X = rng.normal(size=(rng.integers(4, 10), columns))
    Y = np.sin(X @ rng.normal(size=(columns, rng.integers(1, 4))) + 0.5)
    return KINDS[kind](shape, X, Y, rng)
