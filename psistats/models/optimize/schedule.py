"""Chooses the optimisers for a fit, and how long they run."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import as_count
from psistats.models.inference.objective import Evaluation
from psistats.models.optimize.fit import Optimizer
from psistats.models.optimize.full_batch import FullBatch
from psistats.models.optimize.svi import Svi

AUTO, _MINIBATCH = "auto", "minibatch"
_LBFGS_NAMES = "lbfgsb", "lbfgs", "bfgs"  # paramz takes all three for L-BFGS-B.
_ROWS_FOR_BATCHES, _BATCH_SIZE, _LEAST_PASSES = 5000, 1000, 10
_LEAST_BATCHES = 4  # in a pass, however many rows a GPU could take at once
_MOST_POLISHED = 500_000  # With more latent parameters, L-BFGS is slow, large, and adds little.


class Effort(NamedTuple):
    """How long a fit runs if ``max_iters`` is not given."""

    iterations: int  # of L-BFGS
    steps: int  # of minibatches
    to_whole_passes: Callable[[float], int]

    def passes(self, rows: int, batch_size: int) -> int:
        return max(_LEAST_PASSES, self.to_whole_passes(self.steps / math.ceil(rows / batch_size)))


# A model is fitted for its bound. The estimator is fitted for a picture, which settles sooner.
_FOR_A_MODEL, _FOR_A_PICTURE = Effort(1000, 5000, round), Effort(500, 3000, math.floor)


def default_batch_size(at: Evaluation) -> int:
    """It is larger on a GPU, which a small batch would leave idle. All ranks call it together."""
    if at.objective.data.total_rows <= _LEAST_BATCHES * _BATCH_SIZE:
        return _BATCH_SIZE
    return max(_BATCH_SIZE, at.objective.filling_rows(at.parameters, 1 / _LEAST_BATCHES))


def choose_optimizers(
    choice: Any,
    max_iters: int | None,
    options: dict[str, Any],
    *,
    rows: int,
    latent_size: int,
    batch_size: int | None,
    generator: np.random.Generator,
    other: Callable[[Any, int, dict[str, Any]], Optimizer],
) -> list[Optimizer]:
    """The optimisers that ``optimize`` runs in turn. ``other`` builds one of paramz's.

    ``batch_size`` is None for a model whose rows cannot be taken in batches.
    """
    name = choice.lower() if isinstance(choice, str) else None
    iterations = max_iters or _FOR_A_MODEL.iterations
    if name == AUTO and (options or rows < _ROWS_FOR_BATCHES or batch_size is None):
        name = choice = _MINIBATCH if "batch_size" in options else _LBFGS_NAMES[0]
    if name in _LBFGS_NAMES:
        _refuse_others(choice, options, "gtol", "bfgs_factor")
        return [FullBatch(iterations, **options)]
    if name not in (AUTO, _MINIBATCH):
        return [other(choice, iterations, options)]
    if batch_size is None:
        raise ValueError(
            "minibatches would cut apart the sequences of a model with times; use 'lbfgsb'"
        )
    if name == AUTO and latent_size <= _MOST_POLISHED:
        passes = min(_FOR_A_MODEL.passes(rows, batch_size), math.ceil(iterations / 2))
        polish = [FullBatch(iterations - passes)] if iterations > passes else []
        return [Svi(passes, batch_size, generator), *polish]
    _refuse_others(choice, options, "batch_size")
    size = as_count("batch_size", options.get("batch_size", batch_size))
    return [Svi(max_iters or _FOR_A_MODEL.passes(rows, size), size, generator)]


def name_of(title: str) -> str:
    """The name by which users choose the optimiser that has this title in a run's record."""
    return _MINIBATCH if title == Svi.name else _LBFGS_NAMES[0]


def options_for_a_picture(rows: int, batch_size: int, max_iters: int | None) -> dict[str, Any]:
    """The arguments of ``optimize`` for the estimator, which never follows batches with L-BFGS."""
    if rows < _ROWS_FOR_BATCHES:
        return {"optimizer": _LBFGS_NAMES[0], "max_iters": max_iters or _FOR_A_PICTURE.iterations}
    return {
        "optimizer": _MINIBATCH,
        "max_iters": max_iters or _FOR_A_PICTURE.passes(rows, batch_size),
    }


def _refuse_others(choice: str, options: dict[str, Any], *known: str) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"{choice!r} takes the options {' and '.join(known)}, not {min(unknown)}")
