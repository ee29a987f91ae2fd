"""What is left of the outputs once their means and a linear fit to some inputs are taken out."""

from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array
from psistats.models.observations import Observations, column_means
from psistats.models.outputs import less, row_blocks
from psistats.models.ranks import Ranks


class Residuals:
    """Of each column's least-squares fit to ``regressors`` (N, R), over its observed rows."""

    def __init__(self, data: Observations, regressors: Array | None, ranks: Ranks) -> None:
        self._data, self._ranks, self._means = data, ranks, column_means(data.Y, ranks)
        self.shape, self._design = data.Y.shape, None
        if regressors is not None:
            centre, spread = ranks.moments(regressors)
            standard = (regressors - centre) / np.where(spread > 0, spread, 1.0)
            self._design = np.column_stack([np.ones(len(standard)), standard])
            self._coefficients = self._fit(self._design)

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        """Blocks of rows, with 0 in the gaps."""
        for block in row_blocks(self._data.Y):
            values = less(self._means, self._data.Y, block)
            if self._design is not None:
                values -= self._design[block] @ self._coefficients
            values[np.isnan(values)] = 0
            yield block, values

    def mean_squares(self) -> Array:
        """(D,), over all ranks."""
        parts = (np.einsum("nd,nd->d", values, values) for _, values in self)
        return self._ranks.sum(sum(parts, np.zeros(self.shape[1])))[0] / self._data.totals.counts

    def _fit(self, design: Array) -> Array:
        data, width = self._data, design.shape[1]
        examples = data.examples
        grams, products = np.zeros((len(examples), width, width)), np.zeros((width, self.shape[1]))
        for block in row_blocks(data.Y):
            values = less(self._means, data.Y, block)
            for gram, is_missing in zip(grams, np.isnan(values[:, examples]).T, strict=True):
                seen = design[block][~is_missing]
                gram += seen.T @ seen
            products += design[block].T @ np.nan_to_num(values)
        grams, products = self._ranks.sum(grams, products)
        # Indicators of all the levels of a factor add up to the constant.
        for pattern, inverse in enumerate(np.linalg.pinv(grams, 1e-10, hermitian=True)):
            products[:, data.pattern == pattern] = inverse @ products[:, data.pattern == pattern]
        return products
