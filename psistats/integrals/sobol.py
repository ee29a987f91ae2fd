"""Sobol's indices of a GP's posterior mean."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.errors import ApproximationWarning, warn
from psistats.inputs import names_of_inputs, read_inputs
from psistats.integrals.decomposition import Decomposition, decompose
from psistats.integrals.sampling import decompose_by_sampling
from psistats.integrals.separable import NotSeparableError, tabulate
from psistats.prediction.moments import make_request, read_ensemble
from psistats.prediction.parts import Request, as_independent
from psistats.prediction.process import Ensemble, Process
from psistats.prediction.with_mixtures import with_mixtures
from psistats.psicomp import PSICOMP
from psistats.rows import Rows

_PROMISED = 1e-3  # the error of an index, beyond which there is a warning
_FINEST_MIXTURE = 1e-8


class SobolIndices(NamedTuple):
    first: Array  # (Q, D)
    total: Array  # (Q, D)
    variance: Array  # (D,)


def sobol_indices(gp: Any, q: Any, *, psicomp: PSICOMP | None = None) -> SobolIndices:
    """How much each of Q independent inputs adds to the variance of a GP's posterior mean.

    ``gp`` is anything that `predict` reads, and ``q`` has one row. ``first`` (Q, D) is the share of
    the ``variance`` (D,) that each input causes alone, and ``total`` (Q, D) includes all that it
    causes with others. An output that does not vary has indices of 0. ``psicomp`` sets the first
    tolerance of a Matérn kernel, and the number of samples for a kernel that needs them.
    """
    rows = read_inputs(q)
    if len(rows.mean) != 1:
        raise ValueError(
            f"q has N = {len(rows.mean)} rows; expected one, for the distribution of the inputs"
        )
    if (rows := as_independent(rows)).variance.ndim == 3:
        raise ValueError(
            "the inputs are correlated, so the variance has no unique share for each: Sobol's "
            "decomposition needs independent inputs. Fit the GP to decorrelated ones"
        )
    ensemble = read_ensemble(gp, rows.mean.shape[1], names_of_inputs(q), False)
    ensemble.require_certain_indices(rows)
    parts = [_decompose(process, ensemble.local(rows), psicomp) for process in ensemble.processes]
    first, total, variance, _ = (
        np.maximum(np.hstack(each), 0) for each in zip(*parts, strict=True)
    )
    divisor = np.where(variance > 0, variance, np.inf)
    return SobolIndices(np.minimum(first / divisor, 1), np.minimum(total / divisor, 1), variance)


def _decompose(process: Process, row: Rows, psicomp: PSICOMP | None) -> Decomposition:
    request = make_request(Ensemble([process]), psicomp, False, False, False)
    try:
        found = (
            _by_mixtures(request, row)
            if process.has_mixtures
            else decompose(*tabulate(process, row))
        )
    except NotSeparableError as reason:
        found = decompose_by_sampling(process, row, request.engine.options.rule.nodes)
        warn(
            f"the indices are estimated by sampling, because {reason}. They may be off by about "
            f"{_index_error(found):.1g}; PSICOMP(nodes=...) sets the number of samples",
            ApproximationWarning,
        )
        return found
    if _index_error(found) > _PROMISED:
        cause = "rounding or a mixture's error" if process.has_mixtures else "rounding"
        warn(
            f"the indices may be off by up to about {_index_error(found):.1g}, and the variance by "
            f"that share of itself. The GP's weights magnify {cause}, and its mean varies little "
            "beside that. A fit with more noise has smaller weights",
            ApproximationWarning,
        )
    return found


def _by_mixtures(request: Request, row: Rows) -> Decomposition:
    """Refines the mixture while its error matters, and while its tables are within the limits."""

    def at(tolerance: float) -> Decomposition:
        (mixed,) = with_mixtures(request, tolerance).ensemble.processes
        found, error = decompose(*tabulate(mixed, row)), mixed.mixture_error
        of_f = (error.mean if error else 0) * np.abs(1 if mixed.scale is None else mixed.scale)
        of_variance = of_f * (2 * np.sqrt(np.abs(found.variance)) + of_f) * (found.variance != 0)
        return found._replace(error=found.error + of_variance)

    tolerance = request.engine.options.rule.tolerance
    found = at(tolerance)
    while _index_error(found) > _PROMISED and tolerance > 2 * _FINEST_MIXTURE:
        tolerance = max(tolerance / 30, _FINEST_MIXTURE)
        try:
            found = min(found, at(tolerance), key=_index_error)
        except NotSeparableError:
            break
    return found


def _index_error(found: Decomposition) -> float:
    return float(np.max(found.error / np.maximum(found.variance, found.error + 5e-324)))
