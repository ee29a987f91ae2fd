"""Replaces Matérn and rational quadratic kernels by mixtures of RBFs, and measures the error.

The weights and the factor belong to the true kernel, so they can magnify a mixture's error.
"""

import dataclasses
import functools

import numpy as np

from psistats.covariances.mixtures import Mixture
from psistats.prediction import by_quadrature
from psistats.prediction.parts import Request
from psistats.prediction.process import Ensemble, MixtureError, Process
from psistats.rows import Rows

# The two GPs are compared near _PROBES of the points, at these fractions of the way to another.
_PROBES = 64
_STEPS = np.array([0, 0.003, 0.03, 0.15, 0.5])[:, None, None]


def with_mixtures(request: Request, tolerance: float) -> Request:
    """Returns the same request, for GPs whose kernels are mixtures of RBFs."""
    processes = []
    for process in request.ensemble.processes:
        if process.has_mixtures and tolerance not in process.mixtures:
            process.mixtures[tolerance] = _approximate(request, process, tolerance)
        processes.append(process.mixtures.get(tolerance, process))
    return request._replace(ensemble=Ensemble(processes))


def _approximate(request: Request, process: Process, tolerance: float) -> Process:
    columns, some = process.columns, process.Z[:: -(-process.points // _PROBES)]
    mixture = Mixture(process.spec, tolerance)
    approximation = dataclasses.replace(
        process,
        kernel=mixture.kernel(process.kernel, process.theta),
        known_inverses=process.inverses,
        theta_vjp=functools.partial(mixture.vjp, process.theta),
    )

    others = np.roll(some, 1, axis=0) if len(some) > 1 else some + 1
    probes = (some + _STEPS * (others - some)).reshape(-1, columns)
    rows = Rows(probes, np.zeros(probes.shape))
    exact, mixed = (
        by_quadrature.parts(request._replace(ensemble=Ensemble([each]), between=False), rows)
        for each in (process, approximation)
    )
    approximation.mixture_error = MixtureError(
        mean=np.abs(exact.mean - mixed.mean).max(axis=0),
        variance=np.abs(exact.expected_variance - mixed.expected_variance).max(axis=0),
    )
    return approximation
