"""Starting values. For a given seed they do not depend on how the rows are shared among ranks."""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.observations import Observations
from psistats.models.ranks import Ranks
from psistats.models.residuals import Residuals

_NOISE_SHARE = 0.1  # of the signal
_SPARE_DIRECTIONS, _POWER_STEPS = 30, 10  # of the subspace iteration for wide data
_NEGLIGIBLE = 1e-10  # a component's variance, relative to the largest


def shared_generator(seed: int | np.random.Generator | None, ranks: Ranks) -> np.random.Generator:
    """A generator that gives the same numbers on every rank, from rank 0's seed."""
    return np.random.default_rng(ranks.first(np.random.default_rng(seed).integers(2**63)))


def row_range(count: int, ranks: Ranks) -> tuple[int, int]:
    """Where this rank's ``count`` rows start among all rows, and how many those are."""
    counts = ranks.collect(count)
    return sum(counts[: ranks.rank]), sum(counts)


def pick_rows(array: Array, chosen: Indices, ranks: Ranks) -> Array:
    """The rows with the ``chosen`` overall numbers, whichever ranks hold them."""
    local = chosen - row_range(len(array), ranks)[0]
    is_here = (local >= 0) & (local < len(array))
    picked = np.zeros((len(chosen), array.shape[1]))
    picked[is_here] = array[local[is_here]]
    return ranks.sum(picked)[0]


def moments(X: Array, ranks: Ranks) -> tuple[Array, Array]:
    """The mean (Q,) and standard deviation (Q,) of all rows; the latter is 1 where it is 0."""
    centre, spread = ranks.moments(X)
    return centre, np.where(spread > 0, spread, 1.0)


def signal(data: Observations, ranks: Ranks) -> Array:
    """(D,): the mean squares that the latent points and the noise have to explain."""
    squares = Residuals(data, data.known.covariates, ranks).mean_squares()
    return np.where(squares > _NEGLIGIBLE * squares.max(), squares, data.mean_square)


def noise_variance(data: Observations, per_column: bool, ranks: Ranks) -> Array:
    """(D,) or (1,). A row of typical noise scale gets a share of the signal."""
    is_plain = not per_column and data.known.covariates is None
    sizes = np.array([data.mean_square]) if is_plain else signal(data, ranks)
    sizes = sizes if per_column else sizes.mean(keepdims=True)
    return _NOISE_SHARE * sizes / data.typical_noise_scale


def principal_components(
    residuals: Residuals, columns: int, generator: np.random.Generator, ranks: Ranks
) -> tuple[Array, Array]:
    """Scores (N, Q) of unit variance, and each one's variance in the data (Q,), largest first.

    Columns beyond the data's rank are random, and have no variance in the data.
    """
    first_row, count = row_range(residuals.shape[0], ranks)
    variances, axes = _leading_axes(residuals, columns, generator, ranks)
    found = int(np.sum(variances > _NEGLIGIBLE * variances[0]))
    scores, shares = np.empty((residuals.shape[0], columns)), np.zeros(columns)
    shares[:found] = variances[:found] / count
    for block, values in residuals:
        scores[block, :found] = values @ (axes[:, :found] / np.sqrt(shares[:found]))
    # A uniform number takes one step of the generator, so a rank can skip to its own rows.
    bits = np.random.PCG64(generator.integers(2**63)).advance(first_row * (columns - found))
    reach = np.sqrt(3)
    scores[:, found:] = np.random.Generator(bits).uniform(-reach, reach, scores[:, found:].shape)
    return scores, shares


def _leading_axes(
    residuals: Residuals, columns: int, generator: np.random.Generator, ranks: Ranks
) -> tuple[Array, Array]:
    def scatter_times(basis: Array) -> Array:
        parts = (values.T @ (values @ basis) for _, values in residuals)
        return ranks.sum(sum(parts, np.zeros(basis.shape)))[0]

    outputs, width = residuals.shape[1], columns + _SPARE_DIRECTIONS
    if outputs <= width * _POWER_STEPS:
        scatter = sum((values.T @ values for _, values in residuals), np.zeros((outputs, outputs)))
        variances, axes = np.linalg.eigh(ranks.sum(scatter)[0])
    else:
        basis = generator.standard_normal((outputs, width))
        for _ in range(_POWER_STEPS):
            basis = np.linalg.qr(scatter_times(basis))[0]
        variances, turn = np.linalg.eigh(basis.T @ scatter_times(basis))
        axes = basis @ turn
    # Rounding must not choose an axis's sign.
    axes = axes * np.where(generator.standard_normal(outputs) @ axes < 0, -1, 1)
    return ranks.first((variances[::-1][:columns], axes[:, ::-1][:, :columns]))


def inducing_points(X: Array, points: int, generator: np.random.Generator, ranks: Ranks) -> Array:
    """(M, Q): distinct rows of X. Where there are too few, random points about them."""
    count = row_range(len(X), ranks)[1]
    candidates = pick_rows(X, generator.choice(count, min(count, 4 * points), replace=False), ranks)
    Z = candidates[np.sort(np.unique(candidates, axis=0, return_index=True)[1])[:points]]
    if len(Z) == points:
        return Z
    centre, spread = moments(X, ranks)
    extra = generator.standard_normal((points - len(Z), X.shape[1]))
    return np.concatenate([Z, centre + spread * extra])
