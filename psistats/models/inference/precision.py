"""Lets a model use mixed precision wherever its bound can bear the rounding."""

import math

import numpy as np

from psistats.arrays import Array, Indices
from psistats.engine import Engine
from psistats.errors import FallbackWarning, warn
from psistats.models.inference.kernel import relevance
from psistats.models.inference.sums import RowSums, Sums, Task
from psistats.program.arguments import SUMS, Arguments, Outputs

_SINGLE_EPSILON = float(np.finfo(np.float32).eps)
_MOST_ERROR = 1e-2  # This and the next are in nats a row.
# L-BFGS stops once an iteration gains less than the error. Up to this much, even a thousand more
# iterations could not have gained `_MOST_ERROR`.
_HARMLESS_ERROR = 1e-5
_SAMPLED_ROWS = 64
_STEPS_BETWEEN_ESTIMATES = 16


class Precision:
    """One model's choice, which its batches share. All ranks call its methods together.

    The choice follows the latest estimate of the error. A fit often starts where Kuu is nearly
    singular, and can turn to mixed precision a few iterations later.
    """

    def __init__(self) -> None:
        self._error, self._is_refused, self._has_warned = 0.0, False, False
        self._most_error = self._most_error_to_return = _MOST_ERROR
        self._steps = 0

    def applied(self, asked: Engine) -> Engine:
        return asked.in_double() if self._is_refused else asked

    def is_due(self) -> bool:
        """Whether to check this minibatch step. An estimate takes longer than a GPU's step."""
        self._steps += 1
        return self._steps % _STEPS_BETWEEN_ESTIMATES == 1

    def must_redo(self, stream: RowSums, dsums: Sums | None) -> bool:
        """Estimates the error, and says whether the stream's sums must be taken again in double.

        ``dsums`` is the bound's gradient for them, or None if they gave no bound at all.
        """
        data = stream.task.data
        if not (self._is_refused or stream.task.engine.options.settings.precision):
            return False
        own = 0.0
        if self._is_refused or stream.is_mixed:
            own = _error_of_a_row(stream, dsums) if dsums else math.inf
        self._error = float(data.total(own)) / data.ranks.size
        if self._is_refused:
            self._is_refused = not self._error <= self._most_error_to_return
            return False
        return self._refuses()

    def has_held_back_the_fit(self) -> bool:
        """Whether rounding may have stopped an optimiser. If so, less is borne from now on."""
        if self._is_refused or self._error <= _HARMLESS_ERROR:
            return False
        self._most_error = _HARMLESS_ERROR
        return self._refuses()

    def _refuses(self) -> bool:
        if self._error <= self._most_error:
            return False
        # An estimate from sums in double can be far lower than one from mixed sums. So each return
        # is harder than the last, or else every evaluation could be done twice.
        self._is_refused = True
        self._most_error_to_return = min(self._most_error_to_return, self._most_error) / 4
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"mixed precision may put the bound off by more than {self._most_error:g} nats a "
                "row here, so this model goes back to double for as long as that is so",
                FallbackWarning,
            )
        return True


def _error_of_a_row(stream: RowSums, dsums: Sums) -> float:
    """Estimates what rounding the covariances to single precision does to the bound.

    A few rows, on the host, stand for all. Errors in different entries are taken as independent.
    """
    task, data = stream.task, stream.task.data
    if not len(data.Y):
        return 0.0
    rows, shares = _sample(task)
    arguments = Arguments.of(stream.kernel, task.Z, task.inputs.cut(rows), None, shares[:, None])
    outputs = Outputs(psi0=False, psi1=None, psi2=SUMS, covariance=True)
    engine = task.engine.in_double().with_options(backend="auto", direct=False, gpu_only=False)
    covariance = engine.program(arguments, outputs, warns=False).forward(arguments)[0].psi2[0]
    mean_weights = data.totals.weights[data.example_columns] / data.total_rows  # of each pattern
    return _SINGLE_EPSILON * float(
        np.linalg.norm(np.tensordot(mean_weights, dsums.psi2, 1) * covariance)
    )


def _sample(task: Task) -> tuple[Indices, Array]:
    """Some rows, and the share of all that each stands for. Wider rows are likelier."""
    widths = task.inputs.variance @ relevance(task.kernel, np.ones(task.Z.shape[1])) ** 2
    chances = 1 + widths / (widths.mean() or 1)
    bounds = np.cumsum(chances)
    rows = np.searchsorted(bounds, bounds[-1] * (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS)
    return rows, chances.mean() / chances[rows] / _SAMPLED_ROWS
