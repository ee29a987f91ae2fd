"""Which optimisers a call of ``optimize`` asks for."""

import math
from typing import Any

from paramz.optimization import Optimizer, get_optimizer

from psistats.arrays import as_count
from psistats.models.fitting import Stage
from psistats.models.lbfgs import Lbfgs
from psistats.models.minibatch import MinibatchStage
from psistats.models.whole import WholeStage

AUTO, _MINIBATCH = "auto", "minibatch"
_LBFGS_NAMES = ("lbfgsb", "lbfgs", "bfgs")  # paramz takes all three for L-BFGS-B
_LBFGS_OPTIONS = ("gtol", "bfgs_factor")
_ITERATIONS, _BATCH_SIZE = 1000, 1000
_STEPS, _LEAST_PASSES = 5000, 10  # of minibatches, unless max_iters is given
_ROWS_FOR_BATCHES = 5000
_MOST_POLISHED = 500_000  # parameters: past this L-BFGS is slow, large, and adds little


def choose_stages(
    model: Any, choice: Any, max_iters: int | None, options: dict[str, Any]
) -> list[Stage]:
    """The same on all ranks."""
    name, rows = choice.lower() if isinstance(choice, str) else None, model._data.total_rows
    if name == AUTO:
        if "batch_size" in options:
            name = choice = _MINIBATCH
        elif options or rows < _ROWS_FOR_BATCHES:
            name = choice = _LBFGS_NAMES[0]
        else:
            return _for_many_rows(rows, int(model._ranks.sum(model._own_size)[0]), max_iters)
    if name == _MINIBATCH:
        _refuse_others(choice, options, "batch_size")
        size = as_count("batch_size", options.get("batch_size", _BATCH_SIZE))
        return [MinibatchStage(max_iters or _passes(rows, size), size)]
    if name in _LBFGS_NAMES:
        _refuse_others(choice, options, *_LBFGS_OPTIONS)
        return [WholeStage(Lbfgs(max_iters or _ITERATIONS, **options))]
    if model._ranks.size > 1 and not isinstance(choice, Lbfgs):
        raise ValueError("only the optimizers 'lbfgsb' and 'minibatch' work across ranks")
    if isinstance(choice, Optimizer):
        return [WholeStage(choice)]
    try:
        return [WholeStage(get_optimizer(choice)(max_iters=max_iters or _ITERATIONS, **options))]
    except KeyError:
        raise ValueError(
            f"optimizer is {choice!r}; expected 'lbfgsb', 'minibatch', or another of paramz's "
            "such as 'scg'"
        ) from None


def _for_many_rows(rows: float, latent_size: int, max_iters: int | None) -> list[Stage]:
    passes = _passes(rows, _BATCH_SIZE)
    if latent_size > _MOST_POLISHED:
        return [MinibatchStage(max_iters or passes, _BATCH_SIZE)]
    iterations = max_iters or _ITERATIONS
    passes = min(passes, math.ceil(iterations / 2))
    polish = [WholeStage(Lbfgs(iterations - passes))] if iterations > passes else []
    return [MinibatchStage(passes, _BATCH_SIZE), *polish]


def _passes(rows: float, batch_size: int) -> int:
    return max(_LEAST_PASSES, round(_STEPS / math.ceil(rows / batch_size)))


def _refuse_others(choice: str, options: dict[str, Any], *known: str) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"{choice!r} takes the options {' and '.join(known)}, not {min(unknown)}")
