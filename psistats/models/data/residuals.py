"""What is left of the outputs once their means and a linear fit to some inputs are taken out."""

from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.data.observations import Observations
from psistats.models.data.outputs import centred, row_blocks


class Residuals:
    """The residuals of each column's least-squares fit to ``regressors`` (N, R) and a constant."""

    def __init__(self, data: Observations, regressors: Array | None = None) -> None:
        self.data, self._design = data, None
        if regressors is not None:
            centre, spread = data.moments(regressors, if_constant=1.0)
            self._design = np.column_stack([np.ones(len(data.Y)), (regressors - centre) / spread])
            self._coefficients = self._fit(self._design)

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        """Yields each block of rows with its residuals, which are 0 in the gaps."""
        for block in row_blocks(self.data.Y):
            values = centred(self.data.Y, block, self.data.means)
            if self._design is not None:
                values -= self._design[block] @ self._coefficients
            values[np.isnan(values)] = 0
            yield block, values

    def pick(self, chosen: Indices) -> Array:
        """(n, D): the rows with the ``chosen`` numbers in the whole data, with NaN in the gaps."""
        values = self.data.pick(self.data.Y, chosen) - self.data.means
        if self._design is not None:
            values -= self.data.pick(self._design, chosen) @ self._coefficients
        return values

    def mean_squares(self) -> Array:
        """(D,): each column's mean squared residual."""
        parts = (np.einsum("nd,nd->d", values, values) for _, values in self)
        return self.data.total(sum(parts, np.zeros(self.data.Y.shape[1]))) / self.data.totals.counts

    def _fit(self, design: Array) -> Array:
        data, width, examples = self.data, design.shape[1], self.data.example_columns
        grams = np.zeros((len(examples), width, width))
        products = np.zeros((width, len(data.means)))
        for block in row_blocks(data.Y):
            values = centred(data.Y, block, data.means)
            for gram, is_missing in zip(grams, np.isnan(values[:, examples]).T, strict=True):
                seen = design[block][~is_missing]
                gram += seen.T @ seen
            products += design[block].T @ np.nan_to_num(values)
        grams, products = data.total(grams), data.total(products)
        # The design may be singular: indicators of all the levels of a factor add up to 1.
        for pattern, inverse in enumerate(np.linalg.pinv(grams, 1e-10, hermitian=True)):
            products[:, data.pattern == pattern] = inverse @ products[:, data.pattern == pattern]
        return products
