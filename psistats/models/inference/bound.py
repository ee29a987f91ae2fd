"""The part of the bound that the inducing variables enter, from the sums of psi-statistics:

    E log p(Y | F) - KL(q(u) ‖ p(u))

`collapsed` takes the best q(u) for those sums (Titsias and Lawrence, 2010). `Uncollapsed` takes a
given one, which makes this a sum over rows that a minibatch can estimate (Hensman et al., 2013).
"""

from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.models.data.observations import ColumnTotals, Observations
from psistats.models.inference.inducing import InducingPosterior, WhitenedSums, patterns_at_once
from psistats.models.inference.jitter import EPSILON, KuuFactor
from psistats.models.inference.likelihood import gradient_for_sums, variational_expectations
from psistats.models.inference.sums import Sums
from psistats.rows import diagonal
from psistats.system.memory import floats

_MARGIN = 100  # A jitter outweighs rounding once it costs the bound this many times as much.


class Collapsed(NamedTuple):
    value: float
    dsums: Sums
    dKuu: Array  # (M, M)
    dnoise: Array  # (D,)
    posterior: InducingPosterior
    trace_term: float  # Σ β (psi0 - tr A) / 2, the cost of what the inducing points do not explain

    def repeated(self, times: float) -> "Collapsed":
        """The same for outputs that each occur so many ``times``. It overwrites its own arrays."""
        if times != 1:
            for array in *self.dsums.arrays(), self.dKuu, self.dnoise:
                array *= times
        return self._replace(value=times * self.value, trace_term=times * self.trace_term)


def working_bytes(points: int, data: Observations, is_collapsed: bool) -> int:
    """The most memory that either form needs for M ``points``, beside the sums."""
    patterns = len(data.pattern_sizes)
    held = min(patterns, patterns_at_once(points)) if is_collapsed else patterns
    return floats(points**2 * (10 + 8 * held) + 12 * points * len(data.pattern))


def collapsed(sums: Sums, factor: KuuFactor, noise: Array, data: Observations) -> Collapsed:
    """The value at the best q(u), and its gradients. It overwrites ``sums.psi2`` to save memory.

    In the terms of `inducing` and `likelihood`, each output adds

        -½ [n log(2π / β) + Σ log s + β (Σ y² / s + psi0 - tr A - cᵀm) + log det(I + β A)].
    """
    beta = np.broadcast_to(1 / noise, data.pattern.shape)
    # This is the rounding error of A, ε max diag(L⁻¹ diag(psi2) L⁻ᵀ). Once β times that rivals the
    # I of I + β A, the value is noise and mostly too high.
    rounding = EPSILON * np.max(diagonal(sums.psi2) @ factor.inverse_T**2, axis=1)
    if sums.squares is not None:  # Those round too, by more than a tiny jitter would cost.
        cost = factor.jitter.total * data.totals.weights[data.example_columns]
        rounding += np.maximum(EPSILON * sums.psi0 - cost / _MARGIN, 0)
    if np.max(beta * rounding[data.pattern]) > 1:
        raise np.linalg.LinAlgError("Kuu is too near singular")

    whitened, pattern_beta = WhitenedSums.of(sums, factor, data), np.bincount(data.pattern, beta)
    unexplained = sums.psi0 - diagonal(whitened.A).sum(axis=1)  # (K,): psi0 - tr A
    whitened_dKuu = np.zeros(factor.L.shape)  # It comes to Σ (I - S - m mᵀ - β A) over the outputs.
    for patterns, _ in data.pattern_groups(patterns_at_once(len(factor.L))):
        whitened_dKuu -= np.tensordot(pattern_beta[patterns], whitened.A[patterns], 1)
    posterior = InducingPosterior(factor, whitened, noise, data)

    deficits = sums.psi2  # Nothing can fail now, so no other jitter will need psi2 again.
    for patterns, summed, weighted in posterior.deficits():
        whitened_dKuu += summed
        deficits[patterns] = weighted
    # At the best q(u), the squared errors are these plus tr(I - S - m mᵀ) / β. That trace cancels
    # against the same one in the KL term, which leaves only its log determinant. The gradient for
    # the noise is taken with q(u) held fixed, so it needs the trace back.
    errors = data.totals.squares + (unexplained[data.pattern] - posterior.explained)
    expectation, dlog_noise = variational_expectations(data.totals, beta, errors)
    dKuu, through_jitter = factor.gradients(whitened_dKuu)
    return Collapsed(
        value=expectation - float(posterior.log_det) / 2,
        dsums=gradient_for_sums(posterior, data.pattern, deficits, sums.squares is not None),
        dKuu=dKuu,
        dnoise=beta * (dlog_noise + posterior.deficit_traces() / 2) + through_jitter,
        posterior=posterior,
        trace_term=float(pattern_beta @ unexplained / 2),
    )


class Uncollapsed:
    """The value at a given q(u), which is held whitened so that it stays apt as the kernel moves.

    Its gradient for the sums, ``dsums``, is known before the sums are. So one pass over the rows
    gives both those and the gradients for the parameters.
    """

    def __init__(self, posterior: InducingPosterior) -> None:
        self._posterior = posterior
        self._deficits = np.concatenate([weighted for _, _, weighted in posterior.deficits()])
        self.dsums = gradient_for_sums(posterior, posterior.pattern, self._deficits.copy())

    def value(self, sums: WhitenedSums, psi0: Array, totals: ColumnTotals) -> tuple[float, Array]:
        """The value for rows with these sums, and its gradient (D,) for the noise variances."""
        posterior = self._posterior
        errors = totals.squares + psi0[posterior.pattern]
        errors -= 2 * np.einsum("dm,dm->d", posterior.means, sums.c) + posterior.deficit_traces(
            sums.A
        )
        expectation, dlog_noise = variational_expectations(totals, posterior.beta, errors)
        return expectation - posterior.kl(), posterior.beta * dlog_noise

    def dKuu(self, sums: WhitenedSums) -> Array:
        """The gradient for Kuu, which enters only through the factor that whitens the sums.

        Mirroring the lower triangle is the reverse mode of the Cholesky factor (Murray, 2016).
        """
        posterior = self._posterior
        of_psi2 = np.tensordot(self._deficits, sums.A, ([0, 1], [0, 1]))
        lower = np.tril(of_psi2 + (posterior.beta[:, None] * posterior.means).T @ sums.c)
        return posterior.factor.gradients(-lower - np.tril(lower, -1).T)[0]
