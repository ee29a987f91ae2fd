"""Gives a Matérn or rational quadratic GP a closed form, and measures what that changes.

The weights and the factor belong to the true kernel, so they can magnify a mixture's error.
"""

import dataclasses

import numpy as np

from psistats.covariances.mixtures import Mixture
from psistats.prediction import by_quadrature
from psistats.prediction.parts import Request
from psistats.prediction.process import Ensemble, Process
from psistats.rows import Rows

_PROBES = 64  # of the points, near each of which the two GPs are compared
_STEPS = np.array([0, 0.003, 0.03, 0.15, 0.5])[:, None, None]  # of the way to another point


def with_mixtures(request: Request, tolerance: float) -> Request:
    """The same request, for GPs whose kernels are mixtures of RBFs."""
    processes = []
    for process in request.ensemble.processes:
        if process.has_mixtures and tolerance not in process.stand_ins:
            process.stand_ins[tolerance] = _stand_in(request, process, tolerance)
        processes.append(process.stand_ins.get(tolerance, process))
    return request._replace(ensemble=Ensemble(processes))


def _stand_in(request: Request, process: Process, tolerance: float) -> Process:
    columns, some = process.Z.shape[1], process.Z[:: -(-process.points // _PROBES)]
    theta = process.kernel.flatten(columns)[1]
    kernel = Mixture(process.spec, tolerance).kernel(process.kernel, theta)
    twin = dataclasses.replace(process, kernel=kernel, known_inverses=process.inverses)

    others = np.roll(some, 1, axis=0) if len(some) > 1 else some + 1
    probes = (some + _STEPS * (others - some)).reshape(-1, columns)
    rows, plain = Rows(probes, np.zeros(probes.shape)), request._replace(between=False)
    exact, mixed = (
        by_quadrature.parts(plain._replace(ensemble=Ensemble([each])), rows)
        for each in (process, twin)
    )
    twin.departure = np.abs([exact.mean - mixed.mean, exact.own - mixed.own]).max(axis=1)
    return twin
