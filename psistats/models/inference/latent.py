"""The inputs X of a model: their distribution q(X), and its KL divergence from their prior."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from psistats.arrays import Array, Indices, require
from psistats.arrays.labels import Names
from psistats.models.data.observations import Observations
from psistats.models.inference.parameters import Parameters
from psistats.rows import Rows, blocks
from psistats.system.memory import OVERHEAD, floats


class Prior(NamedTuple):
    """An independent Gaussian for each entry of X, which for spike-and-slab rows is the slab.

    An entry with no variance is known: its posterior equals its prior, and adds no divergence.
    """

    mean: Any = 0.0  # (N, Q), or what broadcasts to that
    variance: Any = 1.0
    pi: Array | None = None  # (Q,): the probability of the slab

    @property
    def is_by_row(self) -> bool:
        return np.ndim(self.mean) == 2

    @property
    def is_known(self) -> Any:
        """A mask of the known entries, which broadcasts to (N, Q)."""
        return np.equal(self.variance, 0)

    def cut(self, rows: Any) -> "Prior":
        return Prior(self.mean[rows], self.variance[rows], self.pi) if self.is_by_row else self

    def pooled(self, data: Observations) -> "Prior":
        """One prior for any row, with the mean and the variance of all rows' priors together."""
        if not self.is_by_row:
            return self
        centre, spread = data.moments(self.mean)
        return Prior(centre, spread**2 + data.moments(self.variance)[0], self.pi)

    def require_finite_kl(self, rows: Rows) -> None:
        """Raise a ValueError unless the rows' divergence is finite and has a gradient."""
        mean, variance = rows.mean, rows.variance
        require("X.mean", mean, "finite")
        if np.any(is_known := self.is_known):
            for row, column in np.argwhere(is_known & ((mean != self.mean) | (variance != 0)))[:1]:
                raise ValueError(
                    f"X[{row}, {column}] has a prior with no variance, so it must stay fixed at "
                    f"the mean {self.mean[row, column]} and the variance 0"
                )
            variance = np.where(is_known, 1.0, variance)
        require("X.variance", variance, "finite and positive")
        if rows.probability is not None:
            require_uncertain("X.binary_prob", rows.probability)

    def kl_and_grad(self, rows: Rows, drows: Rows) -> Array:
        """(N, Q): each entry's KL(q ‖ p). Its gradients are subtracted from ``drows``."""
        shift, on = rows.mean - self.mean, rows.probability
        variance, width = rows.variance, self.variance  # of the posterior and of the prior
        if np.any(is_known := self.is_known):
            variance, width = np.where(is_known, 1.0, variance), np.where(is_known, 1.0, width)
        slab = ((shift * shift + variance) / width - np.log(variance / width) - 1) / 2
        weight = 1.0 if on is None else on
        drows.mean[...] -= weight / width * shift
        drows.variance[...] -= weight * (0.5 / width - 0.5 / variance)
        if on is None or self.pi is None or drows.probability is None:
            return slab
        when_on, when_off = slab + np.log(on / self.pi), np.log((1 - on) / (1 - self.pi))
        drows.probability[...] -= when_on - when_off
        return on * when_on + (1 - on) * when_off


@dataclass(frozen=True)
class Latent:
    """What is known of the inputs, in Q columns with these ``names``.

    A GPLVM has only a ``prior``, and a regression has only ``measured`` inputs. With ``infer_X``
    a regression has both. Wherever there is a prior, q(X) is among the parameters.
    """

    prior: Prior | None
    measured: Rows | None
    names: Names
    deviations: Array  # (Q,): the standard deviations of the measured inputs, or else of the prior
    is_certain: bool = False  # whether the inputs are data with no variance
    # For inputs that are data, the sum over columns of their mean variance over their spread².
    uncertainty: float = 1.0
    has_independent_rows: ClassVar[bool] = True  # If not, there is no `batch`.

    @classmethod
    def of(
        cls, data: Observations, prior: Prior | None, measured: Rows | None, names: Names, Q: int
    ) -> "Latent":
        if measured is not None:
            is_certain = prior is None and not measured.variance.any()
            spread, variance = data.moments(measured.mean)[1], data.moments(measured.variance)[0]
            shares = np.divide(variance, spread**2, out=np.sign(variance), where=spread**2 > 0)
            return cls(prior, measured, names, spread, is_certain, 1.0 if prior else shares.sum())
        assert prior is not None
        return cls(prior, None, names, np.sqrt(prior.pooled(data).variance) * np.ones(Q))

    def require_valid(self, parameters: Parameters) -> None:
        """Raise a ValueError unless the divergence is finite and has a gradient."""
        if self.prior and parameters.rows:
            self.prior.require_finite_kl(parameters.rows)

    def gradients_needed(self, wanted: frozenset[str]) -> frozenset[str]:
        """Those that `kl_and_grad` must be given, if the ``wanted`` ones are to be complete."""
        return wanted

    def row_variances(self, parameters: Parameters) -> Rows:
        """Roughly the posterior variances of the rows' means, and of their log variances."""
        variance = self.marginals(parameters).variance
        return Rows(variance, np.broadcast_to(1.0, variance.shape))

    def marginals(self, parameters: Parameters) -> Rows:
        """Each row's q(x_n), which is all that the psi-statistics need."""
        rows = parameters.rows or self.measured
        assert rows is not None
        return rows

    def kl_and_grad(
        self, parameters: Parameters, gradients: Parameters, blocks: list[slice]
    ) -> float:
        """KL(q(X) ‖ p(X)), added up in ``blocks``. It subtracts its part from the ``gradients``.

        Their rows come as the gradients for the marginals, and leave as those for the parameters.
        """
        prior, rows, drows = self.prior, parameters.rows, gradients.rows
        if not (prior and rows and drows):
            return 0.0
        return sum(prior.cut(at).kl_and_grad(rows.cut(at), drows.cut(at)).sum() for at in blocks)

    def kl_by_column(self, parameters: Parameters) -> Array:
        """(Q,): each column's part of that divergence."""
        prior, rows, total = self.prior, parameters.rows, np.zeros(len(self.deviations))
        if prior and rows:
            for at in blocks(len(rows.mean), 1 + OVERHEAD // floats(len(total))):
                total += prior.cut(at).kl_and_grad(rows.cut(at), rows.cut(at).zeros()).sum(axis=0)
        return total

    def batch(self, rows: Indices) -> "Latent":
        prior, measured = self.prior, self.measured
        return replace(
            self, prior=prior and prior.cut(rows), measured=measured and measured.cut(rows)
        )


def require_uncertain(name: str, probability: Array) -> None:
    """Refuses a probability of exactly 0 or 1, at which the KL term has no gradient."""
    require(name, probability, "between 0 and 1")
    if probability.size and (probability.min() == 0 or probability.max() == 1):
        raise ValueError(f"{name} holds 0 or 1; it must lie strictly between them")


def with_covariates(rows: Rows, covariates: Array | None) -> Rows:
    """The kernel's inputs (N, Q + C): the rows, and then certain columns that are always on."""
    if covariates is None:
        return rows
    more: Any = (0, covariates.shape[1])
    on = rows.probability
    return type(rows)(
        np.hstack([rows.mean, covariates]),
        np.pad(rows.variance, [(0, 0), *[more] * (rows.variance.ndim - 1)]),
        None if on is None else np.pad(on, [(0, 0), more], constant_values=1.0),
    )
