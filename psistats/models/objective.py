"""What a model maximises, as a function of plain arrays."""

from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.models import bound, uncollapsed
from psistats.models.bound import Bound, collapse
from psistats.models.observations import Observations, Totals
from psistats.models.priors import Prior
from psistats.models.ranks import Ranks
from psistats.models.streaming import Stream, Sums
from psistats.models.uncollapsed import Inducing, Whitened
from psistats.psicomp import PSICOMP
from psistats.rows import Rows


class Point(NamedTuple):
    """Values for all of a model's parameters."""

    kernel: Kernel
    Z: Array
    noise: Array  # (1,) or (D,)
    rows: Rows  # this rank's


class Slopes(NamedTuple):
    """The gradients at a `Point`."""

    theta: Array
    Z: Array
    noise: Array
    rows: Rows | None  # None if the inputs are data


class Estimate(NamedTuple):
    """From a batch, scaled up to all rows. The rows' own slopes are not scaled."""

    value: float
    slopes: Slopes
    sums: Whitened


class Objective(NamedTuple):
    """The variational bound on the rows of all ranks."""

    data: Observations
    prior: Prior | None  # None if the inputs are data
    psicomp: PSICOMP
    jitter: float | None
    ranks: Ranks
    has_certain_inputs: bool = False

    def evaluate(self, point: Point, unused: frozenset[str] = frozenset()) -> tuple[Bound, Slopes]:
        """The collapsed bound. The gradients named in ``unused`` may be incomplete."""
        self.data.require_unchanged()
        stream = self.stream(point, bound.entries(len(point.Z), self.data), unused)
        found = self.collapsed(stream, point)
        drows = point.rows.zeros() if self.prior else None
        dtheta, dZ = stream.vjp(found.dsums, drows)
        value, dnoise = -self._divergence(point.rows, drows, stream.blocks), 0 * found.dnoise
        if self.ranks.rank == 0:  # what every rank knows must enter the sum once
            dtheta += stream.Kuu_vjp(found.dKuu, dZ)
            value, dnoise = value + found.value, found.dnoise
        total, dtheta, dZ, dnoise = self._finite_sums(value, dtheta, dZ, dnoise)
        # Nothing later needs the gradient for psi2, which is as large as the posterior.
        dsums = found.dsums._replace(psi2=np.empty(0))
        found = found._replace(value=float(total), dsums=dsums, kernel=stream.kernel)
        return found, Slopes(dtheta, dZ, _summed_like(point.noise, dnoise), drows)

    def collapsed(self, stream: Stream, point: Point) -> Bound:
        """Without the inputs' KL term, and with no gradient taken through the statistics."""
        sums = Sums(*self.ranks.sum(*stream.sums()))
        return collapse(sums, stream.Kuu(), point.noise, self.jitter, self.data)

    def whitened_sums(self, point: Point, scale: float) -> Whitened:
        """Those of these rows, times ``scale``."""
        stream = self.stream(point, uncollapsed.entries(len(point.Z), self.data))
        whitener = uncollapsed.whitener(stream.Kuu(), self.jitter, self.data)[0]
        return Whitened(*self._finite_sums(*Whitened.of(stream.sums(), whitener, scale)))

    def estimate(
        self, point: Point, sums: Whitened, scale: float, unused: frozenset[str] = frozenset()
    ) -> Estimate:
        """The bound at the inducing variables that suit ``sums``, from one pass over a batch."""
        data = self.data
        stream = self.stream(point, uncollapsed.entries(len(point.Z), data), unused)
        inducing = Inducing(sums, stream.Kuu(), point.noise, self.jitter, data)
        drows = point.rows.zeros() if self.prior else None
        own, dtheta, dZ = stream.single_pass(inducing.upstream(), drows)
        whitened = Whitened.of(own, inducing.whitener, scale)
        dtheta, dZ = scale * dtheta, scale * dZ
        dtheta += stream.Kuu_vjp(inducing.dKuu(whitened), dZ)
        divergence = self._divergence(point.rows, drows, stream.blocks)
        by_rows = (scale * part for part in (divergence, own.psi0, *data.own_totals()))
        dtheta, dZ, A, c, total_divergence, psi0, *totals = self._finite_sums(
            dtheta, dZ, *whitened, *by_rows
        )
        value, dnoise = inducing.bound(Whitened(A, c), psi0, Totals(*totals))
        slopes = Slopes(dtheta, dZ, _summed_like(point.noise, dnoise), drows)
        return Estimate(value - float(total_divergence), slopes, Whitened(A, c))

    def batch(self, rows: object) -> "Objective":
        """On some of this rank's rows."""
        return self._replace(data=self.data.batch(rows), prior=self.prior and self.prior.cut(rows))

    def stream(
        self,
        point: Point,
        reserved: int,
        unused: frozenset[str] = frozenset(),
        by_row: bool = False,
    ) -> Stream:
        given = self.psicomp, point.kernel, point.Z, point.rows, self.data
        return Stream(*given, reserved, self.has_certain_inputs, unused, by_row)

    def _divergence(self, rows: Rows, drows: Rows | None, blocks: list[slice]) -> float:
        if not (self.prior and drows):
            return 0.0
        parts = (self.prior.cut(cut).divergences(rows.cut(cut), drows.cut(cut)) for cut in blocks)
        return sum(part.sum() for part in parts)

    def _finite_sums(self, *parts: object) -> list[Array]:
        totals = self.ranks.sum(*parts)
        if not all(np.isfinite(total).all() for total in totals):
            raise np.linalg.LinAlgError("the bound or its gradient overflows at these parameters")
        return totals


def _summed_like(noise: Array, by_output: Array) -> Array:
    return by_output.reshape(len(noise), -1).sum(axis=1)
