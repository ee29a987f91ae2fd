"""Finds q(x) for each new row, by maximising its own part of the bound while q(u) stays fixed."""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.errors import MemoryLimitError
from psistats.models.data.observations import Observations
from psistats.models.data.outputs import OutputTable
from psistats.models.inference.kernel import relevance
from psistats.models.inference.latent import Prior
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.models.new_rows.landmarks import LandmarkSearch
from psistats.models.new_rows.row_bound import RowBound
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
    reserved = len(new.Y) * _bytes_for_a_row(gp)
    bound = RowBound(gp, new, data, _at_landmarks(gp, new.prior), reserved)
    first = _at_landmarks(gp, new.prior, search.likeliest(new, 1)[:, 0])
    longest = natural.longest_steps(first, new.prior.variance)
    return row_wise.maximize_rows(first, bound, longest, _rounding(gp, bound, first), max_iters)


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


def _rounding(gp: FittedGP, bound: RowBound, rows: Rows) -> Array:
    """(N,): the likely error of each row's value, which is mostly that of its psi2."""
    largest = gp.process.kernel.diagonal(gp.process.Z).max()
    weights, dsums = bound.weights, bound.dsums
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
