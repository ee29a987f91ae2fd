"""Reads scikit-learn's fitted ``GaussianProcessRegressor``, without importing scikit-learn."""

import functools
import math
import operator
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from psistats.arrays import Array, as_array, as_points
from psistats.cache import make_key
from psistats.covariances import kernels as ours
from psistats.covariances.base import Kernel
from psistats.prediction.process import Process, is_stale, prepare, unwhiten

if TYPE_CHECKING:
    from sklearn.gaussian_process import GaussianProcessRegressor

_MOST_POWER = 8
_BY_SMOOTHNESS = {0.5: ours.Exponential, 1.5: ours.Matern32, 2.5: ours.Matern52, math.inf: ours.RBF}


class Matern(ours.Stationary):
    """The Matérn kernel of any smoothness ``nu``, computed through Bessel functions."""

    nu: float

    def profile(self, squared: Array) -> Array:
        return self._bessel(self.nu, squared, 1.0)

    def slope(self, squared: Array) -> Array:
        # Up to a smoothness of 1 there is a cusp, where the slope counts as 0.
        limit = 1 / (2 * (self.nu - 1)) if self.nu > 1 else 0.0
        return 2 * self.nu * self._bessel(self.nu - 1, squared, limit)

    def _bessel(self, order: float, squared: Array, at_zero: float) -> Array:
        from scipy.special import kve

        distance, constant = np.sqrt(2 * self.nu * squared), (1 - self.nu) * math.log(2)
        with np.errstate(all="ignore"):
            power = np.exp(constant - math.lgamma(self.nu) + order * np.log(distance) - distance)
            values = power * kve(order, distance)
        return np.where(np.isfinite(values), values, at_zero)


def read_regressor(model: "GaussianProcessRegressor") -> Process | None:
    """The white terms of its kernel are the noise. Its ``alpha`` adds nothing at new inputs."""
    module: Any = sys.modules.get("sklearn.gaussian_process")
    if not module or not isinstance(model, module.GaussianProcessRegressor):
        return None
    if type(model).predict is not module.GaussianProcessRegressor.predict:
        raise ValueError(
            f"cannot predict a {type(model).__name__} at uncertain inputs: it overrides predict; "
            "pass a GaussianProcessRegressor or a psistats.Posterior"
        )
    if not hasattr(model, "L_"):
        raise ValueError("this GaussianProcessRegressor is not fitted; call its fit first")
    terms = list(_summands(model.kernel_, module.kernels))
    noise = sum(term.variance for term in terms if type(term) is ours.White)
    signal = [term for term in terms if type(term) is not ours.White]
    kern = functools.reduce(operator.add, signal or [ours.Bias(0.0)])
    Z = as_points("X_train_", model.X_train_, "M")
    weights = as_array("alpha_", model.alpha_).reshape(len(Z), -1)
    trend, scale = np.zeros((Z.shape[1] + 1, weights.shape[1])), np.zeros(weights.shape[1])
    trend[-1], scale[:] = model._y_train_mean, model._y_train_std
    names = [*map(str, getattr(model, "feature_names_in_", ()))]

    def build(kernel: Kernel) -> Process:
        factor: Any = np.array(model.L_, float, order="C")
        reductions = None
        if is_stale(model.L_, model.kernel_, model.X_train_, "call its fit again"):
            factor, reductions = None, unwhiten(factor, None)
        extras: dict[str, Any] = {"trend": trend, "scale": scale, "names": names or None}
        return Process(
            kernel, Z.copy(), weights.copy(), factor, reductions, np.array(noise), **extras
        )

    state = make_key([Z, weights, model.L_.diagonal().copy(), trend, scale, noise, *names])
    smoothness = [getattr(leaf, "nu", None) for leaf in kern.leaves()]
    return prepare(model, (state, *smoothness), kern, Z.shape[1], build)


def _summands(kernel: Any, sk: Any) -> Iterator[Any]:
    if type(kernel) is sk.Sum:
        yield from _summands(kernel.k1, sk)
        yield from _summands(kernel.k2, sk)
    else:
        yield _convert(kernel, sk)


def _convert(kernel: Any, sk: Any) -> Kernel:
    kind = type(kernel)  # It must match exactly, because a subclass may change the formula.
    if kind in (sk.Sum, sk.Product):
        left, right = _convert(kernel.k1, sk), _convert(kernel.k2, sk)
        return left + right if kind is sk.Sum else left * right
    if kind is sk.Exponentiation and kernel.exponent in range(1, _MOST_POWER + 1):
        factors = [_convert(kernel.kernel, sk)] * int(kernel.exponent)
        return functools.reduce(operator.mul, factors)
    if kind is sk.ConstantKernel:
        return ours.Bias(kernel.constant_value)
    if kind is sk.WhiteKernel:
        return ours.White(kernel.noise_level)
    if kind is sk.DotProduct:
        return ours.Bias(kernel.sigma_0**2) + ours.Linear()
    if kind in (sk.RBF, sk.Matern):
        nu = getattr(kernel, "nu", math.inf)
        leaf = _BY_SMOOTHNESS.get(nu, Matern)(1.0, np.squeeze(kernel.length_scale))
        if isinstance(leaf, Matern):
            leaf.nu = float(nu)
        return leaf
    raise ValueError(
        f"cannot predict with scikit-learn's {kind.__name__} kernel at uncertain inputs; use sums, "
        "products and whole powers of ConstantKernel, RBF, Matern, DotProduct and WhiteKernel"
    )
