"""The moments of a fitted Gaussian process's prediction at uncertain inputs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_array, as_points, as_shaped, require
from psistats.call import Call, bind
from psistats.covariances.job import PER_ROW, Reduction, Statistics
from psistats.gpy_models import read_model
from psistats.inputs import read_inputs
from psistats.psicomp import PSICOMP
from psistats.rows import Form, blocks

_BLOCK_BYTES = 32 * 2**20  # of per-row psi2


class Posterior:
    """A fitted GP, exact or sparse, as arrays.

    At a certain input x its mean is ``k(x, Z) @ woodbury_vector``, and its variance is
    ``k(x, x) - k(x, Z) @ woodbury_inv @ k(Z, x)``. ``Z`` (M, Q) holds the inducing or training
    inputs, and ``woodbury_vector`` is (M, D). ``woodbury_inv`` is (M, M), or (M, M, D) if it
    differs by output. ``noise_variance`` is a scalar or (D,). ``kern`` may be ours or GPy's.
    """

    def __init__(
        self,
        kern: Any,
        Z: ArrayLike,
        woodbury_vector: ArrayLike,
        woodbury_inv: ArrayLike,
        noise_variance: ArrayLike = 0.0,
    ) -> None:
        self.kern, self.Z = kern, as_points("Z", Z, "M")
        points = len(self.Z)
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
        return cls(kern, points, whitener.T @ (whitener @ outputs), whitener.T @ whitener, noise)


class Prediction(NamedTuple):
    """The two covariances are None unless they were asked for."""

    mean: Array  # (N, D)
    variance: Array  # (N, D)
    output_covariance: Array | None  # (N, D, D), with `variance` on its diagonal
    input_output_covariance: Array | None  # (N, Q, D)


def predict(
    gp: Any,
    q: Any,
    *,
    output_covariance: bool = False,
    input_output_covariance: bool = False,
    include_noise: bool = True,
    psicomp: PSICOMP | None = None,
) -> Prediction:
    """The mean (N, D) and variance (N, D) of a GP's outputs at the N uncertain inputs ``q``.

    ``gp`` is a `Posterior` or a fitted GPy model, and ``q`` has all of its input columns. On
    request come the covariances between outputs (N, D, D) and, for Gaussian ``q``, between input
    and output (N, Q, D). ``psicomp`` chooses the backend and the quadrature. Memory does not grow
    as N M².
    """
    if not isinstance(gp, Posterior):
        *arguments, shift, scale, index_columns = read_model(gp, include_noise)
        _require_certain(q, index_columns, arguments[1], type(gp).__name__)
        inner = predict(
            Posterior(*arguments),
            q,
            output_covariance=output_covariance,
            input_output_covariance=input_output_covariance,
            psicomp=psicomp,
        )
        factors = (scale, scale**2, np.outer(scale, scale), scale)
        for array, factor in zip(inner, factors, strict=True):
            if array is not None:
                array *= factor
        return inner._replace(mean=inner.mean + shift)

    psicomp = psicomp or PSICOMP(cache=False)
    rows, Z = read_inputs(q), gp.Z
    if rows.mean.shape[1] != Z.shape[1]:
        raise ValueError(f"q has Q = {rows.mean.shape[1]} columns; the GP takes Q = {Z.shape[1]}")
    if input_output_covariance and rows.form == Form.SPIKE_AND_SLAB:
        raise ValueError("input_output_covariance needs Gaussian inputs, not spike-and-slab")
    call = Call(*bind(gp.kern, Z.shape[1], are_cut=False), Z, rows, second=PER_ROW)

    weights, (count, columns) = gp.woodbury_vector, rows.mean.shape
    outputs = weights.shape[1]
    inverse = gp.woodbury_inv.reshape(len(Z) ** 2, -1)
    mean, variance = np.empty((count, outputs)), np.empty((count, outputs))
    between = np.empty((count, outputs, outputs)) if output_covariance else None
    across = np.empty((count, columns, outputs)) if input_output_covariance else None
    limit = min(_BLOCK_BYTES, psicomp._options.settings.memory_limit or _BLOCK_BYTES)
    for block in blocks(count, max(1, limit // (8 * len(Z) * (2 * len(Z) + outputs)))):
        part = call._replace(rows=rows.cut(block))
        psi0, psi1, psi2 = psicomp._forward(part)
        mean[block] = psi1[:, 0] @ weights
        own = psi0[:, None] - psi2.reshape(len(psi0), -1) @ inverse
        psi2 -= psi1.swapaxes(1, 2) * psi1  # now the covariance of k(x, Z)
        moved = psi2 @ weights
        # Rounding can leave a variance that is truly 0 slightly below it.
        variance[block] = np.maximum(own + np.sum(weights * moved, axis=1), 0)
        if between is not None:
            square = weights.T @ moved
            between[block] = (square + square.swapaxes(1, 2)) / 2
        if across is not None:
            across[block] = _input_output(psicomp, part, weights)
    if include_noise:
        variance += gp.noise_variance
    if between is not None:
        np.einsum("ndd->nd", between)[:] = variance
    return Prediction(mean, variance, between, across)


def _input_output(psicomp: PSICOMP, call: Call, weights: Array) -> Array:
    """Stein's lemma: cov(x, f) = cov(x) times the gradient of E f for the mean."""
    count, points = len(call.rows.mean), len(call.Z)
    call = call._replace(second=Reduction())
    slopes = []
    for column in weights.T:
        upstream = np.zeros(count), np.tile(column, (count, 1, 1)), np.zeros((1, points, points))
        slopes.append(psicomp._backward(call, Statistics(*upstream)).rows.mean)
    slope, spread = np.stack(slopes, axis=-1), call.rows.variance
    return spread @ slope if spread.ndim == 3 else spread[:, :, None] * slope


def _as_outputs(name: str, value: ArrayLike, points: int) -> Array:
    array = as_array(name, value)
    if array.ndim != 2 or len(array) != points or array.shape[1] == 0:
        raise ValueError(
            f"{name} has shape {array.shape}; expected (M, D) with M = {points}. "
            f"For one output pass {name}[:, None]"
        )
    return array


def _require_certain(q: Any, columns: list[int], Z: Array, name: str) -> None:
    rows = read_inputs(q)
    if rows.mean.shape[1] == Z.shape[1] and rows.variance[..., columns].any():
        raise ValueError(
            f"column {columns[0]} of this {name}'s inputs numbers its outputs; "
            "pass a q with no variance in that column"
        )
