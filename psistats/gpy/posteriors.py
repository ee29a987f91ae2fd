"""Reads the posterior of a fitted GPy model, or says why that model has none to read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from psistats.arrays import Array, as_array, require
from psistats.cache import make_key
from psistats.covariances.base import Kernel
from psistats.errors import type_name
from psistats.gpy.unknown_kernel import gpy_kernels
from psistats.prediction.process import Process, is_stale, prepare, solve, stacked, symmetric
from psistats.rows import blocks

if TYPE_CHECKING:
    from GPy.reduction import GP

_ONE_BY_ONE = "it holds one GP for each {}; pass one of model.{}"
_AS_EXACT = "pass a GPRegression on the same data and kernel"
_SAMPLE = "sample the inputs and call its own predict"
_TWO_KERNELS = f"its outputs are tied by a second kernel; {_SAMPLE}"
_REFRESH = "call its update_model(True)"
# By the name of a class in GPy.
_REFUSALS = {
    "MRD": _ONE_BY_ONE.format("view", "bgplvms"),
    "SSMRD": _ONE_BY_ONE.format("view", "models"),
    "OneVsAllClassification": "it keeps only its predictions; pass a GPClassification for a class",
    "OneVsAllSparseClassification": "it keeps only its predictions; pass a SparseGPClassification",
    "WarpedGP": "its outputs are warped; pass a GPRegression on model.Y for the latent function",
    "InputWarpedGP": "its inputs are warped; pass a GPRegression on model.X, and a warped q",
    "TPRegression": f"it is a Student-t process; {_AS_EXACT}",
    "GpGrid": f"it keeps its posterior in Kronecker factors; {_AS_EXACT}",
    "StateSpace": f"it filters, and keeps no posterior; {_AS_EXACT}",
    "GPKroneckerGaussianRegression": "pass a GPRegression on the whole grid, with kern1 * kern2",
    "GPMultioutRegression": _TWO_KERNELS,
    "GPMultioutRegressionMD": _TWO_KERNELS,
    "IBPLFM": f"its latent forces are switched at random; {_SAMPLE}",
}


def read_model(model: GP, include_noise: bool) -> list[Process] | None:
    """Returns the posterior that ``model.predict`` uses, or None if this is no GP of GPy's."""
    name = type(model).__name__
    for kind in type(model).__mro__:
        if kind.__module__.startswith("GPy.") and kind.__name__ in _REFUSALS:
            raise ValueError(
                f"cannot predict a {name} at uncertain inputs: {_REFUSALS[kind.__name__]}"
            )
    if getattr(model, "posterior", None) is None or not hasattr(model, "_predictive_variable"):
        return None
    Z = as_array("Z", model._predictive_variable)
    weights = as_array("woodbury_vector", model.posterior.woodbury_vector).reshape(len(Z), -1)
    trend, scale = _trend_and_scale(model, Z.shape[1], weights.shape[1])
    noise = _noise_variance(model) if include_noise else 0.0

    def build(kernel: Kernel) -> Process:
        L, reductions = _factors(model, kernel, Z)
        for label, array in ("Z", Z), ("woodbury_vector", weights), ("woodbury_inv", reductions):
            if array is not None:
                require(label, array, "finite")
        indices = tuple(_index_columns(model.kern, np.arange(Z.shape[1])))
        extras = {"trend": trend, "scale": scale, "index_columns": indices, "title": name}
        return Process(kernel, Z.copy(), weights.copy(), L, reductions, np.array(noise), **extras)

    # GPy makes a new posterior at each change of the parameters.
    state = make_key([Z, weights, trend, scale, noise])
    process = prepare(model.posterior, state, model.kern, Z.shape[1], build)
    _require_usual_prediction(model, process)
    return [process]


def _factors(model: GP, kernel: Kernel, Z: Array) -> tuple[Array | None, Array | None]:
    """Returns the factor and the reductions of a `Process`. GPy's inverse is the last resort."""
    posterior = model.posterior
    if type(posterior).__name__ == "PosteriorExact" and posterior.woodbury_chol.ndim == 2:
        factor = np.array(posterior.woodbury_chol, order="C")
        if not is_stale(factor, model.kern.K, Z, _REFRESH):
            return factor, None
    inverses = stacked(np.asarray(posterior.woodbury_inv))
    if len(inverses) == 1 and (found := _sparse_factors(model, kernel, Z)):
        factor, reduction = found
        rounding = 1e-14 * len(Z) * np.abs(inverses).max() * np.abs(factor).max() ** 2
        if np.abs(factor.T @ inverses[0] @ factor - reduction).max() <= 1e-9 + rounding:
            return factor, reduction[None]
    return None, inverses


def _sparse_factors(model: GP, kernel: Kernel, Z: Array) -> tuple[Array, Array] | None:
    """Returns L and I - S = A (I + A)⁻¹, with A = L⁻¹ psi2 L⁻ᵀ / noise, which GPy does not keep."""
    method, factor = model.inference_method, model.posterior._K_chol
    is_plain = type(model.likelihood).__name__ == "Gaussian" and model.likelihood.variance.size == 1
    if type(method).__name__ != "VarDTC" or factor is None or not is_plain:
        return None
    factor = np.array(factor, order="C")
    if is_stale(factor, model.kern.K, Z, _REFRESH):
        return None
    if hasattr(model.X, "variance"):
        gram = solve(factor, solve(factor, model.kern.psi2(model.Z, model.X)).T)
    else:
        X = np.asarray(model.X)
        halves = (solve(factor, kernel.covariance(Z, X[part])) for part in blocks(len(X), 1024))
        gram = np.asarray(sum(half @ half.T for half in halves))
    values, vectors = np.linalg.eigh(gram / max(_noise_variance(model), method.const_jitter))
    return factor, symmetric(vectors * (values / (1 + values)) @ vectors.T)


def _trend_and_scale(model: GP, columns: int, outputs: int) -> tuple[Any, Any]:
    """Returns the trend and the scale of a `Process`, from the mean function and the normalizer."""
    if model.mean_function is None and not model.normalizer:
        return None, None
    trend, scale, zeros = np.zeros((columns + 1, outputs)), None, np.zeros((1, outputs))
    if model.mean_function is not None:
        trend += _affine(model.mean_function, type(model).__name__, columns)
    if model.normalizer:
        scale = np.array(np.sqrt(model.normalizer.inverse_variance(zeros + 1)[0]))
        trend *= scale
        trend[-1] += model.normalizer.inverse_mean(zeros)[0]
    return trend, scale


def _affine(mapping: Any, model_name: str, columns: int) -> Array:
    """Returns the mean function x @ A + b as (Q + 1, outputs), with b in the last row."""
    name = type(mapping).__name__
    # The class must be GPy's own, because a subclass may be any function.
    kind = name if type(mapping).__module__.startswith("GPy.") and "f" not in vars(mapping) else ""
    if kind == "Constant":
        return np.vstack([np.zeros((columns, mapping.C.size)), mapping.C.values])
    if kind == "Linear":
        return np.vstack([mapping.A.values, np.zeros(mapping.A.shape[1])])
    if kind == "Identity":
        return np.eye(columns + 1, columns)
    if kind in ("Additive", "Compound"):
        first = _affine(mapping.mapping1, model_name, columns)
        if kind == "Additive":
            return first + _affine(mapping.mapping2, model_name, columns)
        with_one = np.column_stack([first, np.arange(columns + 1) == columns])
        return with_one @ _affine(mapping.mapping2, model_name, first.shape[1])
    raise ValueError(
        f"cannot predict a {model_name} with the mean function {type_name(mapping)} at uncertain "
        "inputs: only GPy's constant and linear ones have exact moments; pass a model of Y less "
        "that function"
    )


def _noise_variance(model: GP) -> float:
    likelihood = model.likelihood
    if type(likelihood).__name__ != "Gaussian" or np.size(likelihood.variance) != 1:
        raise ValueError(
            f"the {type(likelihood).__name__} likelihood of this {type(model).__name__} has no "
            "single noise variance to add; pass include_noise=False for the latent function"
        )
    return float(likelihood.variance[0])


def _index_columns(kern: Any, columns: Any) -> list[int]:
    gpy, columns = gpy_kernels(), columns[kern._all_dims_active]
    if isinstance(kern, gpy.Add | gpy.Prod):
        return [column for part in kern.parts for column in _index_columns(part, columns)]
    by_output = gpy.Coregionalize | gpy.IndependentOutputs | gpy.MultioutputKern
    return [int(columns[-1])] if isinstance(kern, by_output | gpy.EQ_ODE1 | gpy.EQ_ODE2) else []


def _require_usual_prediction(model: GP, process: Process) -> None:
    """A user's subclass may predict from more than its posterior, which only a trial can show."""
    methods = model.predict, model._raw_predict
    if all(getattr(method, "__module__", "").startswith("GPy.") for method in methods):
        return
    Z, scale = process.Z, 1 if process.scale is None else process.scale
    mean = model.kern.K(Z[:3], Z) @ process.weights * scale
    if process.trend is not None:
        mean = mean + Z[:3] @ process.trend[:-1] + process.trend[-1]
    if not np.allclose(model.predict_noiseless(Z[:3])[0], mean, 1e-6, 1e-6 * np.abs(mean).max()):
        raise ValueError(
            f"cannot predict a {type(model).__name__} at uncertain inputs: it overrides predict "
            f"with another function; pass a psistats.Posterior, or {_SAMPLE}"
        )
