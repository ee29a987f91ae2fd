"""Lets a model use mixed precision wherever its bound can bear the rounding."""

import math

import numpy as np

from psistats.engine import Engine
from psistats.errors import FallbackWarning, warn
from psistats.models.inference.sums import RowSums, Sums
from psistats.program.arguments import SUMS, Arguments, Outputs
from psistats.program.dispatch import Options

_SINGLE_EPSILON = float(np.finfo(np.float32).eps)
_MOST_ERROR = 1e-2  # This and the next are in nats a row.
# L-BFGS stops once an iteration gains less than the error. Up to this much, even a thousand more
# iterations could not have gained `_MOST_ERROR`.
_HARMLESS_ERROR = 1e-5
_SAMPLED_ROWS = 64


class Precision:
    """One model's choice, which its batches share. All ranks call its methods together.

    The choice follows the latest estimate of the error. A fit often starts where Kuu is nearly
    singular, and can turn to mixed precision a few iterations later.
    """

    def __init__(self) -> None:
        self._error, self._most_error, self._has_warned = 0.0, _MOST_ERROR, False

    def applied(self, asked: Engine) -> Engine:
        return asked if self._is_bearable() else asked.in_double()

    def accepts(self, stream: RowSums, dsums: Sums | None) -> bool:
        """Whether the stream's sums are accurate enough, given the bound's gradient for them.

        That is None if they gave no bound at all.
        """
        was_refused, data = not self._is_bearable(), stream.task.data
        if not (was_refused or stream.task.engine.options.settings.precision):
            return True
        own = 0.0
        if was_refused or stream.is_mixed:
            own = _error_of_a_row(stream, dsums) if dsums else math.inf
        self._error = float(data.total(own)) / data.ranks.size
        self._warn_if_refused()
        return was_refused or self._is_bearable()

    def has_held_back_the_fit(self) -> bool:
        """Whether rounding may have stopped an optimiser. If so, less is borne from now on."""
        if not _HARMLESS_ERROR < self._error <= self._most_error:
            return False
        self._most_error = _HARMLESS_ERROR
        self._warn_if_refused()
        return True

    def _is_bearable(self) -> bool:
        return self._error <= self._most_error

    def _warn_if_refused(self) -> None:
        if not (self._has_warned or self._is_bearable()):
            self._has_warned = True
            warn(
                f"mixed precision may put the bound off by more than {self._most_error:g} nats a "
                "row here, so this model goes back to double for as long as that is so",
                FallbackWarning,
            )


def _error_of_a_row(stream: RowSums, dsums: Sums) -> float:
    """Estimates what rounding the covariances to single precision does to the bound.

    A few rows, on the host, stand for all. Errors in different entries are taken as independent.
    """
    task, data, count = stream.task, stream.task.data, len(stream.task.data.Y)
    if not count:
        return 0.0
    sample = task.inputs.cut(np.arange(0, count, -(-count // _SAMPLED_ROWS)))
    arguments = Arguments.of(stream.kernel, task.Z, sample)
    outputs = Outputs(psi0=False, psi1=None, psi2=SUMS, covariance=True)
    program = Engine(Options(rule=task.engine.options.rule)).program(
        arguments, outputs, warns=False
    )
    covariance = program.forward(arguments)[0].psi2[0] / len(sample.mean)
    mean_weights = data.totals.weights[data.example_columns] / data.total_rows  # of each pattern
    return _SINGLE_EPSILON * float(
        np.linalg.norm(np.tensordot(mean_weights, dsums.psi2, 1) * covariance)
    )
