"""Compares a GPU with the reference on small problems, before anything is trusted to it."""

import contextvars
from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array
from psistats.backends.base import Backend, Problem, Sensitivities, Settings
from psistats.backends.device import MIXED, Check
from psistats.backends.reference import NumpyBackend
from psistats.rows import Rows

_TOLERANCE, _MIXED_TOLERANCE = 1e-11, 1e-5  # of each result's largest entry


def first_fault(backend: Backend, device: int, check: Check) -> str | None:
    """What ``backend`` gets wrong, if anything."""
    # In an empty context, so that a profile does not charge the check to the user's call.
    return contextvars.Context().run(_first_fault, backend, device, check)


def _first_fault(backend: Backend, device: int, check: Check) -> str | None:
    settings = Settings(device=device, precision=MIXED if check.is_mixed else None)
    for problem in _problems(check):
        found = _results(backend, problem, settings)
        for name, expected in _results(NumpyBackend(), problem, Settings()).items():
            error = np.abs(found[name] - expected).max() / np.abs(expected).max()
            if not error <= (_MIXED_TOLERANCE if check.is_mixed else _TOLERANCE):
                return f"for {check.form.name.lower()} inputs {name} is off by {error:.1e}"
    return None


def _problems(check: Check) -> Iterator[Problem]:
    """These problems are large enough to need several warps along both axes of the grid."""
    rng = np.random.default_rng(0)
    mean, (variance, probability) = rng.normal(size=(40, 2)), rng.uniform(0.1, 0.9, (2, 40, 2))
    Z, lengths = rng.normal(size=(6, 2)), np.array([0.8, 1.5])
    roots = rng.integers(-2, 3, (40, 2, 1)) * rng.choice([0.25, 64], (40, 1, 1))
    covariance = roots * roots.swapaxes(1, 2)  # the larger ones need the singular factorisation
    every = Rows(mean, variance), Rows(mean, variance, probability), Rows(mean, covariance)
    (rows,) = (each for each in every if each.form == check.form)
    yield Problem(lengths, lengths, 1.3, Z, rows, is_covariance=check.is_covariance)
    if not (check.is_covariance or check.is_mixed):
        yield Problem(None, lengths, 1.3, Z, rows, per_row=True)


def _results(backend: Backend, problem: Problem, settings: Settings) -> dict[str, Array]:
    into = Sensitivities(problem.rows.zeros(), np.zeros(problem.Z.shape))
    upstream = np.random.default_rng(1).normal(size=problem.shape)
    parameters = backend.backward(problem, upstream, into, settings)
    drows = list(into.rows.arrays().values())
    return {
        "the value": backend.forward(problem, settings),
        "dZ": into.Z,
        "a row's gradient": np.concatenate(drows, axis=None),
        "a parameter's gradient": np.append(parameters[:2] + parameters[2:4], parameters[-1]),
    }
