"""A fitted Gaussian process as arrays."""

import copy
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_array, as_points, as_shaped, require
from psistats.arrays.labels import Names, names_of
from psistats.cache import make_key
from psistats.covariances.base import Kernel
from psistats.errors import type_name
from psistats.prediction.process import (
    Process,
    is_stale,
    prepare,
    solve,
    stacked,
    symmetric,
    unwhiten,
)
from psistats.program.arguments import read_kernel
from psistats.system.locks import LOCK


class Posterior:
    """A fitted GP, exact or sparse, as arrays.

    At a certain input x its mean is ``k(x, Z) @ woodbury_vector``, and its variance is
    ``k(x, x) - k(x, Z) @ woodbury_inv @ k(Z, x)``. ``Z`` (M, Q) holds the inducing or training
    inputs, and ``woodbury_vector`` is (M, D). ``woodbury_inv`` is (M, M), or (M, M, D) if it
    differs by output. ``noise_variance`` is a scalar or (D,). ``kern`` may be ours or GPy's.

    At low noise an explicit inverse loses the variance to rounding. `from_data` and
    `from_variational` keep a Cholesky factor as well, and do not.

    It keeps copies of its arguments. An edit of its own attributes changes the formulas above, and
    refits nothing. A factor that no longer belongs to ``kern`` and ``Z`` is dropped with a warning.
    """

    # Pickles of version 1 lack these.
    _names: Names = None
    _trend: Array | None = None
    # The factor, reductions and inverses of a `Process`. Pickles hold them as this plain tuple.
    _factors: tuple[Any, Any, Any] = None, None, None

    def __init__(
        self,
        kern: Any,
        Z: ArrayLike,
        woodbury_vector: ArrayLike,
        woodbury_inv: ArrayLike,
        noise_variance: ArrayLike = 0.0,
    ) -> None:
        arrays = _checked(Z, woodbury_vector, woodbury_inv, noise_variance)
        self.Z, self.woodbury_vector, self.woodbury_inv, self.noise_variance = map(np.copy, arrays)
        self.kern, self._names = _copy_of(kern, self.Z.shape[1]), names_of(Z)

    @functools.cached_property
    def woodbury_inv(self) -> Array:
        """(M, M) or (M, M, D). If you edit it, predictions no longer use the Cholesky factor."""
        # It is made on demand, for once it is handed out each call must look for edits.
        _, _, inverses = self._factors
        return _unstacked(inverses).copy()

    @classmethod
    def from_data(
        cls, kern: Any, X: ArrayLike, Y: ArrayLike, noise_variance: ArrayLike, *, mean: Any = None
    ) -> "Posterior":
        """The exact GP given inputs ``X`` (M, Q) and outputs ``Y`` (M, D).

        ``noise_variance`` is a scalar, or (M,) for a noise that belongs to each training point and
        so adds nothing at new inputs. ``mean`` is ``(A, b)``, for the prior mean ``x @ A + b``:
        ``A`` is (Q, D) or None, and ``b`` is (D,) or a scalar.
        """
        points = as_points("X", X, "M")
        outputs = _as_outputs("Y", Y, len(points))
        noise = as_shaped("noise_variance", noise_variance, scalar=(), M=(len(points),))
        require("X", points, "finite")
        require("Y", outputs, "finite")
        require("noise_variance", noise, "finite and non-negative")
        if (trend := _read_mean(mean, points.shape[1], outputs.shape[1])) is not None:
            outputs = outputs - (points @ trend[:-1] + trend[-1])
        factor = _cholesky(
            _covariance(kern, points) + noise * np.eye(len(points)),
            f"the covariance of X is singular at noise_variance={noise.min()}; raise the noise",
        )
        whitened, at_new_inputs = solve(factor, outputs), 0.0 if noise.ndim else noise
        return cls._from_factors(kern, X, factor, whitened, None, at_new_inputs, trend)

    @classmethod
    def from_variational(
        cls,
        kern: Any,
        Z: ArrayLike,
        q_mu: ArrayLike,
        q_sqrt: ArrayLike,
        noise_variance: ArrayLike = 0.0,
        *,
        whitened: bool = True,
        mean: Any = None,
    ) -> "Posterior":
        """The sparse GP whose values at ``Z`` (M, Q), less ``mean``, are Gaussian.

        They have the mean ``q_mu`` (M, D) and the covariance ``q_sqrt @ q_sqrt.T``, where
        ``q_sqrt`` is (M, M) or (D, M, M). If ``whitened``, they are first divided by the lower
        Cholesky factor of ``kern.K(Z)``. ``mean`` is as in `from_data`.
        """
        points = as_points("Z", Z, "M")
        q_mu, count = _as_outputs("q_mu", q_mu, len(points)), len(points)
        q_sqrt = as_shaped("q_sqrt", q_sqrt, MM=(count, count), DMM=(q_mu.shape[1], count, count))
        for name, array in ("Z", points), ("q_mu", q_mu), ("q_sqrt", q_sqrt):
            require(name, array, "finite")
        trend = _read_mean(mean, points.shape[1], q_mu.shape[1])
        factor = _cholesky(
            _covariance(kern, points),
            "the covariance of Z is singular; add the jitter of the fit, as kern + White(jitter)",
        )
        q_sqrt = q_sqrt.reshape(-1, count, count)
        if not whitened:
            q_mu, q_sqrt = solve(factor, q_mu), np.array([solve(factor, each) for each in q_sqrt])
        reductions = np.eye(count) - symmetric(q_sqrt @ q_sqrt.swapaxes(1, 2))  # I - S
        return cls._from_factors(kern, Z, factor, q_mu, reductions, noise_variance, trend)

    @classmethod
    def _from_factors(
        cls, kern: Any, Z: Any, L: Array, mean: Array, reductions: Any, noise: Any, trend: Any
    ) -> "Posterior":
        """``L`` and ``reductions`` are as in `Process`, whose weights are L⁻ᵀ ``mean``."""
        inverses, weights = unwhiten(L, reductions), solve(L, mean, transposed=True)
        gp = cls(kern, Z, weights, _unstacked(inverses), noise)
        gp._trend, gp._factors = trend, (L, reductions, inverses)
        del gp.woodbury_inv
        return gp

    def _process(self) -> Process:
        """`predict` reads the GP through this method, which notices edits of the attributes."""
        Z, weights = as_array("Z", self.Z), as_array("woodbury_vector", self.woodbury_vector)
        noise, exposed = as_array("noise_variance", self.noise_variance), None
        if "woodbury_inv" in vars(self):
            exposed = as_array("woodbury_inv", self.woodbury_inv)

        def build(kernel: Kernel) -> Process:
            L, reductions, inverses = self._factors
            _checked(Z, weights, _unstacked(inverses) if exposed is None else exposed, noise)
            if exposed is not None and not np.array_equal(given := stacked(exposed), inverses):
                L, reductions = None, given
            if L is not None and is_stale(L, self.kern.K, Z, "build the Posterior again"):
                L, reductions = None, inverses
            extras = {"trend": self._trend, "names": self._names, "known_inverses": inverses}
            return Process(kernel, Z.copy(), weights.copy(), L, reductions, noise.copy(), **extras)

        contents = Z.tobytes(), weights.tobytes(), noise.tobytes()
        state = Z.shape, weights.shape, contents, exposed is None or make_key([exposed])
        return prepare(self, state, self.kern, Z.shape[-1], build)


def _copy_of(kern: Any, columns: int) -> Any:
    """Copies our kernel or GPy's, so that later edits of the original have no effect."""
    kernel = read_kernel(kern, columns, False)[0]
    if kernel is kern:  # its parameters may be tensors, which are read as numbers first
        return copy.deepcopy(kernel.with_theta(kernel.flatten(columns)[1]))
    with LOCK:  # paramz marks the original as it walks it
        return kern.copy()


def _unstacked(inverses: Array) -> Array:
    return inverses[0] if len(inverses) == 1 else np.moveaxis(inverses, 0, 2)


def _checked(Z: Any, woodbury_vector: Any, woodbury_inv: Any, noise_variance: Any) -> list[Array]:
    points = as_points("Z", Z, "M")
    weights = _as_outputs("woodbury_vector", woodbury_vector, len(points))
    count, outputs = weights.shape
    inverse = as_shaped(
        "woodbury_inv", woodbury_inv, MM=(count, count), MMD=(count, count, outputs)
    )
    noise = as_shaped("noise_variance", noise_variance, scalar=(), D=(outputs,))
    for name, array in ("Z", points), ("woodbury_vector", weights), ("woodbury_inv", inverse):
        require(name, array, "finite")
    require("noise_variance", noise, "finite and non-negative")
    return [points, weights, inverse, noise]


def _covariance(kern: Any, points: Array) -> Array:
    """GPy remembers results by an array's id, and would miss an edit since an earlier call."""
    return kern.K(points.copy())


def _cholesky(covariance: Array, refusal: str) -> Array:
    try:
        return np.ascontiguousarray(np.linalg.cholesky(covariance))
    except np.linalg.LinAlgError:
        raise ValueError(refusal) from None


def _read_mean(mean: Any, columns: int, outputs: int) -> Array | None:
    """Returns the trend (Q + 1, D), which is A with b as a last row."""
    if mean is None:
        return None
    if not isinstance(mean, tuple | list) or len(mean) != 2:
        raise TypeError(
            f"mean is of type {type_name(mean)}; expected a pair (A, b), for x @ A + b. "
            "For a constant pass (None, b)"
        )
    trend = np.zeros((columns + 1, outputs))
    if mean[0] is not None:
        trend[:-1] = as_shaped("A of mean", mean[0], QD=(columns, outputs))
    trend[-1] = as_shaped("b of mean", mean[1], scalar=(), D=(outputs,))
    require("mean", trend, "finite")
    return trend


def _as_outputs(name: str, value: ArrayLike, points: int) -> Array:
    array = as_array(name, value)
    if array.ndim != 2 or len(array) != points or array.shape[1] == 0:
        raise ValueError(
            f"{name} has shape {array.shape}; expected (M, D) with M = {points}. "
            f"For one output pass {name}[:, None]"
        )
    return array
