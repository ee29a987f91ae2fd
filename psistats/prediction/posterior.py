"""A fitted Gaussian process as arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats import foreign
from psistats.arrays import Array, as_array, as_points, as_shaped, require
from psistats.labels import Names, names_of
from psistats.rows import Rows


class Posterior:
    """A fitted GP, exact or sparse, as arrays.

    At a certain input x its mean is ``k(x, Z) @ woodbury_vector``, and its variance is
    ``k(x, x) - k(x, Z) @ woodbury_inv @ k(Z, x)``. ``Z`` (M, Q) holds the inducing or training
    inputs, and ``woodbury_vector`` is (M, D). ``woodbury_inv`` is (M, M), or (M, M, D) if it
    differs by output. ``noise_variance`` is a scalar or (D,). ``kern`` may be ours or GPy's.
    """

    _names: Names = None

    def __init__(
        self,
        kern: Any,
        Z: ArrayLike,
        woodbury_vector: ArrayLike,
        woodbury_inv: ArrayLike,
        noise_variance: ArrayLike = 0.0,
    ) -> None:
        self.kern, self.Z = kern, as_points("Z", Z, "M")
        points, self._names = len(self.Z), names_of(Z)
        self.woodbury_vector = _as_outputs("woodbury_vector", woodbury_vector, points)
        outputs = self.woodbury_vector.shape[1]
        self.woodbury_inv = as_shaped(
            "woodbury_inv", woodbury_inv, MM=(points, points), MMD=(points, points, outputs)
        )
        self.noise_variance = as_shaped("noise_variance", noise_variance, scalar=(), D=(outputs,))
        for name in ("Z", "woodbury_vector", "woodbury_inv"):
            require(name, getattr(self, name), "finite")
        require("noise_variance", self.noise_variance, "finite and non-negative")

    @classmethod
    def from_data(cls, kern: Any, X: ArrayLike, Y: ArrayLike, noise_variance: float) -> "Posterior":
        """The exact GP given inputs ``X`` (M, Q) and outputs ``Y`` (M, D)."""
        points = as_points("X", X, "M")
        outputs = _as_outputs("Y", Y, len(points))
        noise = as_shaped("noise_variance", noise_variance, scalar=())
        require("X", points, "finite")
        require("Y", outputs, "finite")
        try:
            factor = np.linalg.cholesky(kern.K(points) + noise * np.eye(len(points)))
        except np.linalg.LinAlgError:
            raise ValueError(
                f"the covariance of X is singular at noise_variance={noise}; raise the noise"
            ) from None
        whitener = np.linalg.inv(factor)
        return cls(kern, X, whitener.T @ (whitener @ outputs), whitener.T @ whitener, noise)


def read_model(model: Any, rows: Rows, include_noise: bool) -> tuple[Posterior, Array, Array]:
    """Another library's model, with the shift and scale (D,) that its outputs are given."""
    if (found := foreign.read("posterior", model, rows, include_noise)) is None:
        raise TypeError(
            f"gp is of type {type(model).__name__}; expected a psistats.Posterior or a GPy GP"
        )
    *arguments, shift, scale = found
    return Posterior(*arguments), shift, scale


def _as_outputs(name: str, value: ArrayLike, points: int) -> Array:
    array = as_array(name, value)
    if array.ndim != 2 or len(array) != points or array.shape[1] == 0:
        raise ValueError(
            f"{name} has shape {array.shape}; expected (M, D) with M = {points}. "
            f"For one output pass {name}[:, None]"
        )
    return array
