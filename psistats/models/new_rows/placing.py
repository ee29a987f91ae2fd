"""Finds q(x) for each new row, by maximising its own part of the bound while q(u) stays fixed."""

from dataclasses import replace

import numpy as np

from psistats.arrays import Array, Indices
from psistats.errors import MemoryLimitError
from psistats.models.data.observations import Observations
from psistats.models.data.outputs import OutputTable
from psistats.models.inference.kernel import relevance
from psistats.models.inference.latent import Prior
from psistats.models.inference.likelihood import gradient_for_sums
from psistats.models.inference.parameters import Parameters
from psistats.models.inference.sums import RowSums, Sums
from psistats.models.inference.whitening import WhiteningSums
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.models.new_rows.landmarks import LandmarkSearch
from psistats.models.optimize import natural, row_wise
from psistats.rows import Rows, blocks, covariance_of
from psistats.system.memory import floats

_ROUNDING = 4e-15  # This is the error of an entry of psi2, as a share of the largest it can be.


def place(gp: FittedGP, new: NewRows, max_iters: int) -> Rows:
    """The rows' posteriors (N, Q). Each row starts from the landmark that suits it best."""
    search, placed = LandmarkSearch(gp), _at_landmarks(gp, new.prior)
    pending = blocks(len(new.Y), gp.rows_at_once(_bytes_for_a_row(gp)))[::-1]
    while pending:
        block = pending.pop()
        try:
            placed.put(block, _place_block(gp, search, new.cut(block), max_iters))
        except MemoryLimitError:  # Fewer rows have fewer patterns of gaps, so they may fit.
            if (middle := (block.start + block.stop) // 2) == block.start:
                raise
            pending += [slice(middle, block.stop), slice(block.start, middle)]
    return placed


def _place_block(gp: FittedGP, search: LandmarkSearch, new: NewRows, max_iters: int) -> Rows:
    data = Observations(OutputTable("Y_new", new.Y), new.side, gp.offset)
    latent = replace(gp.objective.latent, prior=new.prior)
    objective = replace(gp.objective, data=data, latent=latent)
    reserved = floats(gp.process.points**2 * (max(2, len(data.pattern_sizes)) + 5))
    reserved += len(new.Y) * _bytes_for_a_row(gp)

    def row_sums(rows: Rows, which: Indices | None = None) -> RowSums:
        at = Parameters.of(rows, gp.parameters.Z, gp.parameters.theta, gp.parameters.noise)
        some = objective if which is None else objective.batch(which)
        task = some.task(at, reserved, by_row=True)
        return WhiteningSums(task, gp.posterior.factor) if gp.is_whitened else RowSums(task)

    def evaluate(which: Indices, rows: Rows) -> tuple[Array, Rows]:
        drows = rows.zeros()
        expectations = row_sums(rows, which).row_values(dsums, drows)
        return expectations - new.prior.cut(which).kl_and_grad(rows, drows), drows

    row_sums(_at_landmarks(gp, new.prior))  # This refuses a low memory limit before any is taken.
    first = _at_landmarks(gp, new.prior, search.likeliest(new, 1)[:, 0])
    dsums = _gradient_for_sums(gp, data)
    longest = natural.longest_steps(first, new.prior.variance)
    rounding = _rounding(gp, data, dsums, first)
    return row_wise.maximize_rows(first, evaluate, longest, rounding, max_iters)


def _at_landmarks(gp: FittedGP, prior: Prior, chosen: Indices | None = None) -> Rows:
    """Rows that start at the ``chosen`` landmarks, or all at the first."""
    chosen = np.zeros(len(prior.mean), np.intp) if chosen is None else chosen
    rows = gp.landmarks.cut(np.s_[chosen, : gp.columns])
    # Either the landmark or the new row may have entries that are known.
    narrower = np.minimum(rows.variance, prior.variance)
    return rows._replace(
        mean=np.where(prior.is_known, prior.mean, rows.mean),
        variance=np.where(rows.variance > 0, narrower, prior.variance),
    )


def _gradient_for_sums(gp: FittedGP, new: Observations) -> Sums:
    """New rows have their own patterns of gaps, so the deficits I - S - m mᵀ are summed afresh."""
    reductions, which = gp.process.reductions, gp.process.matrix_of
    assert reductions is not None
    beta, means = gp.posterior.beta, gp.posterior.means
    deficits = np.empty((len(new.pattern_sizes), *reductions.shape[1:]))
    for pattern, deficit in enumerate(deficits):
        columns = new.pattern == pattern
        shares = np.bincount(which[columns], beta[columns])
        deficit[...] = sum(shares[each] * reductions[each] for each in np.flatnonzero(shares))
        deficit -= (beta[columns] * means[columns].T) @ means[columns]
    return gradient_for_sums(gp.posterior, new.pattern, deficits, gp.is_whitened)


def _rounding(gp: FittedGP, new: Observations, dsums: Sums, rows: Rows) -> Array:
    """(N,): the likely error of each row's value, which is mostly that of its psi2."""
    largest = gp.process.kernel.diagonal(gp.process.Z).max()
    weights = np.ones((len(new.Y), 1)) if new.weights is None else new.weights[:]
    of_psi2 = weights @ [np.linalg.norm(largest**2 * each) for each in dsums.psi2]
    if not gp.is_whitened:
        return _ROUNDING * of_psi2
    # Then only the covariance is magnified, and that is about the variance of f over q(x).
    slopes = relevance(gp.process.kernel, np.ones(gp.process.Z.shape[1]))[: gp.columns]
    share = np.minimum(1, covariance_of(rows) @ slopes**2 / largest)
    return _ROUNDING * (
        share * of_psi2 + largest * weights @ np.linalg.norm(dsums.squares, axis=(1, 2))
    )


def _bytes_for_a_row(gp: FittedGP) -> int:
    return row_wise.bytes_for_a_row(gp.process.Z.shape[1]) + floats(4 * gp.process.outputs)
