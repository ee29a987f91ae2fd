"""Reads the posterior of a fitted GPy model, or says why that model has none to read."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.gpy.kernels import gpy_kernels
from psistats.rows import Rows

_ONE_BY_ONE = "it holds one GP for each {}; pass one of model.{}"
_AS_EXACT = "pass a GPRegression on the same data and kernel"
_SAMPLE = "sample the inputs and call its own predict"
_TWO_KERNELS = f"its outputs are tied by a second kernel; {_SAMPLE}"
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


class GpyPosterior(NamedTuple):
    """The arguments of a `Posterior`, and what undoes the model's normalizer."""

    kern: Any
    Z: Any
    woodbury_vector: Array
    woodbury_inv: Array
    noise_variance: float
    shift: Array  # (D,)
    scale: Array  # (D,)


def read_model(model: Any, rows: Rows, include_noise: bool) -> GpyPosterior | None:
    """The posterior that ``model.predict`` uses, if it serves these inputs."""
    name = type(model).__name__
    for kind in type(model).__mro__:
        if kind.__module__.startswith("GPy.") and kind.__name__ in _REFUSALS:
            raise ValueError(
                f"cannot predict a {name} at uncertain inputs: {_REFUSALS[kind.__name__]}"
            )
    if getattr(model, "posterior", None) is None or not hasattr(model, "_predictive_variable"):
        return None
    if model.mean_function is not None:
        raise ValueError(
            f"cannot predict a {name} with a mean function at uncertain inputs; "
            "pass a model of Y less that function"
        )
    weights, inverse = model.posterior.woodbury_vector, model.posterior.woodbury_inv
    weights = weights.reshape(len(weights), -1)
    if inverse.ndim == 3 and inverse.shape[2] == 1:
        inverse = inverse[:, :, 0]
    zeros = np.zeros((1, weights.shape[1]))
    shift, scale = zeros[0], zeros[0] + 1
    if model.normalizer:
        shift = model.normalizer.inverse_mean(zeros)[0]
        scale = np.sqrt(model.normalizer.inverse_variance(zeros + 1)[0])
    noise = _noise_variance(model) if include_noise else 0.0
    Z = model._predictive_variable
    indices = _index_columns(model.kern, np.arange(Z.shape[1]))
    if rows.mean.shape[1] == Z.shape[1] and rows.variance[..., indices].any():
        raise ValueError(
            f"column {indices[0]} of this {name}'s inputs numbers its outputs; "
            "pass a q with no variance in that column"
        )
    posterior = GpyPosterior(model.kern, Z, weights, inverse, noise, shift, scale)
    _require_usual_prediction(model, posterior)
    return posterior


def _noise_variance(model: Any) -> float:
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


def _require_usual_prediction(model: Any, posterior: GpyPosterior) -> None:
    """A user's subclass may predict from more than its posterior, which only a trial can show."""
    methods = model.predict, model._raw_predict
    if all(getattr(method, "__module__", "").startswith("GPy.") for method in methods):
        return
    Z = np.array(posterior.Z)
    mean = model.kern.K(Z[:3], Z) @ posterior.woodbury_vector * posterior.scale + posterior.shift
    if not np.allclose(model.predict_noiseless(Z[:3])[0], mean, 1e-6, 1e-6 * np.abs(mean).max()):
        raise ValueError(
            f"cannot predict a {type(model).__name__} at uncertain inputs: it overrides predict "
            f"with another function; pass a psistats.Posterior, or {_SAMPLE}"
        )
