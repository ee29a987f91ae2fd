"""The moments of a fitted Gaussian process's prediction at uncertain inputs."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.expectations.graph import Memory
from psistats.inputs import read_inputs
from psistats.labels import require_columns_in_step
from psistats.prediction.posterior import Posterior, read_model
from psistats.program.arguments import ROWS, SUMS, Arguments, Outputs, Statistics, read_kernel
from psistats.program.loop import Consumer
from psistats.psicomp import PSICOMP
from psistats.rows import Form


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
    rows, shift, scale = read_inputs(q), np.zeros(1), np.ones(1)
    if not isinstance(gp, Posterior):
        gp, shift, scale = read_model(gp, rows, include_noise)
    if rows.mean.shape[1] != (columns := gp.Z.shape[1]):
        raise ValueError(f"q has Q = {rows.mean.shape[1]} columns; the GP takes Q = {columns}")
    require_columns_in_step("q", getattr(q, "_names", None), "the GP", gp._names)
    if input_output_covariance and rows.form == Form.SPIKE_AND_SLAB:
        raise ValueError("input_output_covariance needs Gaussian inputs, not spike-and-slab")

    psicomp, weights = psicomp or PSICOMP(cache=False), gp.woodbury_vector
    arguments = Arguments.of(read_kernel(gp.kern, columns, are_cut=False)[0], gp.Z, rows)
    inverses = np.moveaxis(np.atleast_3d(gp.woodbury_inv), 2, 0)
    mean, variance, between = moments(psicomp, arguments, weights, inverses, output_covariance)
    if include_noise:
        variance += gp.noise_variance
    if between is not None:
        np.einsum("ndd->nd", between)[:] = variance
        between *= np.outer(scale, scale)
    across = _input_output(psicomp, arguments, weights * scale) if input_output_covariance else None
    mean *= scale
    mean += shift
    variance *= scale**2
    return Prediction(mean, variance, between, across)


def moments(
    psicomp: PSICOMP,
    arguments: Arguments,
    weights: Array,
    inverses: Array,
    between_outputs: bool = False,
    pattern: Any = slice(None),
    certain: bool = False,
) -> tuple[Array, Array, Array | None]:
    """The latent mean and variance, (N, D), and perhaps the means' covariance (N, D, D).

    ``weights`` is (M, D), and ``pattern`` picks each output's matrix from ``inverses`` (K, M, M).
    """
    count, (points, outputs) = len(arguments.mean), weights.shape
    mean, variance = np.empty((count, outputs)), np.empty((count, outputs))
    between = np.empty((count, outputs, outputs)) if between_outputs else None
    flat = inverses.reshape(len(inverses), -1).T

    def take(block: slice, statistics: list[Any]) -> None:
        psi0, psi1, psi2 = statistics
        mean[block] = psi1[:, 0] @ weights
        if certain:
            explained = np.einsum("knm,nm->nk", psi1[:, 0] @ inverses, psi1[:, 0])
            variance[block] = psi0[:, None] - explained[:, pattern]
            return
        variance[block] = psi0[:, None] - (psi2.reshape(len(psi0), -1) @ flat)[:, pattern]
        psi2 -= psi1.swapaxes(1, 2) * psi1  # now the covariance of k(x, Z)
        moved = psi2 @ weights
        variance[block] += np.einsum("nmd,md->nd", moved, weights)
        if between is not None:
            square = weights.T @ moved
            between[block] = (square + square.swapaxes(1, 2)) / 2

    by_point = len(inverses) if certain else points + outputs
    own = Memory(0, points * by_point + outputs * (4 + 3 * outputs * between_outputs))
    program = psicomp._program(arguments, Outputs(psi2=None if certain else ROWS, certain=certain))
    program.forward(arguments, consumer=Consumer(take, own))
    return mean, np.maximum(variance, 0, out=variance), between  # rounding can take a 0 below it


def _input_output(psicomp: PSICOMP, arguments: Arguments, weights: Array) -> Array:
    """Stein's lemma: cov(x, f) = cov(x) times the gradient of E f for the mean."""
    program = psicomp._program(arguments, Outputs(psi0=False, psi1=SUMS, psi2=None))
    slopes = [
        program.backward(arguments, Statistics(psi1=column[None, None]), frozenset({"mean"})).mean
        for column in weights.T
    ]
    slope, spread = np.stack(slopes, axis=-1), arguments.variance
    return spread @ slope if spread.ndim == 3 else spread[:, :, None] * slope
