"""Principal components, which for a given seed do not depend on how the rows are shared out."""

import numpy as np

from psistats.arrays import Array
from psistats.models.data.residuals import Residuals
from psistats.models.starts.filling import Filled

NEGLIGIBLE = 1e-10  # A variance below this share of the largest counts as 0.
_SPARE_DIRECTIONS, _POWER_STEPS = 30, 10  # These tune the subspace iteration for wide data.
_LONGEST_LENGTHSCALE = 100.0  # This is in standard deviations of the latent points.


def principal_components(
    residuals: Residuals, columns: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Scores (N, Q) of unit variance, and each one's variance in the data (Q,), largest first.

    Columns beyond the data's rank are random, and have no variance in the data.
    """
    data, filled = residuals.data, Filled(residuals, generator)
    squares, axes = _leading_axes(filled, columns, generator)
    found = int(np.sum(squares > NEGLIGIBLE * squares[0]))
    scores, variances = np.empty((len(data.Y), columns)), np.zeros(columns)
    variances[:found] = squares[:found] / data.total_rows
    for block, values in filled:
        scores[block, :found] = values @ (axes[:, :found] / np.sqrt(variances[:found]))
    # A uniform number takes one step of the generator, so a process can skip to its own rows.
    bits = np.random.PCG64(generator.integers(2**63)).advance(data.first_row * (columns - found))
    edge = np.sqrt(3)
    scores[:, found:] = np.random.Generator(bits).uniform(-edge, edge, scores[:, found:].shape)
    return scores, variances


def lengthscales(shares: Array) -> Array:
    """Lengthscales for components with these shares of the first's variance. That one gets 1."""
    return np.maximum(shares, _LONGEST_LENGTHSCALE**-2) ** -0.5


def _leading_axes(
    residuals: Filled, columns: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    """The largest eigenvalues (Q,) of the scatter matrix, and their eigenvectors (D, Q)."""
    data, outputs, width = residuals.data, len(residuals.data.means), columns + _SPARE_DIRECTIONS

    def scatter_times(basis: Array) -> Array:
        parts = (values.T @ (values @ basis) for _, values in residuals)
        return data.total(sum(parts, np.zeros(basis.shape)))

    if outputs <= width * _POWER_STEPS:
        scatter = sum((values.T @ values for _, values in residuals), np.zeros((outputs, outputs)))
        squares, axes = np.linalg.eigh(data.total(scatter))
    else:
        basis = generator.standard_normal((outputs, width))
        for _ in range(_POWER_STEPS):
            basis = np.linalg.qr(scatter_times(basis))[0]
        squares, rotation = np.linalg.eigh(basis.T @ scatter_times(basis))
        axes = basis @ rotation
    # Rounding must not choose an axis's sign.
    axes = axes * np.where(generator.standard_normal(outputs) @ axes < 0, -1, 1)
    return data.agreed((squares[::-1][:columns], axes[:, ::-1][:, :columns]))
