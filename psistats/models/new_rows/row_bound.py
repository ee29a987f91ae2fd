"""Each new row's own part of the bound, while q(u) stays fixed."""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.data.observations import LazyRows, Observations
from psistats.models.data.outputs import row_blocks
from psistats.models.inference.latent import with_covariates
from psistats.models.inference.likelihood import gradient_for_sums
from psistats.models.inference.sums import Sums, put_row_gradients
from psistats.models.inference.whitening import Patterns
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.program.arguments import ROW_GRADIENTS, Arguments, Outputs, Results, Statistics
from psistats.program.loop import Consumer
from psistats.psicomp import engine_of
from psistats.rows import Rows
from psistats.system.memory import OVERHEAD, Memory, floats

_WANTED = ROW_GRADIENTS | {"psi2_weights"}


class RowBound:
    """The bound is linear in each row's statistics, so Y is read only once, for the coefficients.

    ``reserved`` is the caller's own bytes. ``like`` is any q(X) for these rows.
    """

    def __init__(
        self, gp: FittedGP, new: NewRows, data: Observations, like: Rows, reserved: int
    ) -> None:
        self._gp, self._new, points = gp, new, gp.process.points
        self._kernel = gp.objective.template.at(gp.parameters.theta)
        engine = engine_of(gp.objective.psicomp).in_double()  # No error is estimated for a row.
        needs_gpu = engine.options.direct or engine.options.gpu_only
        self._engine = engine.with_options(direct=False, gpu_only=needs_gpu)
        self._outputs = Outputs(covariance=gp.is_whitened)
        self.weights = np.ones((len(data.Y), 1)) if data.weights is None else data.weights[:]
        patterns = self.weights.shape[1]
        matrices = points**2 * ((1 + gp.is_whitened) * patterns + 6)
        held = floats(matrices + points * (len(data.Y) + 2 * data.Y.shape[1])) + 4 * OVERHEAD
        self._memory = Memory(reserved + held, floats(7 * points + 2 * patterns))
        if engine.budget.limit:  # Planning refuses a limit that is too low, before memory is taken.
            arguments = self._arguments(np.arange(len(data.Y)), like)
            program = self._engine.program(arguments, self._outputs)
            program.plan(arguments, caller=self._memory, wanted=_WANTED)
        self.dsums = _gradient_for_sums(gp, data)
        self._dpsi0 = self.weights @ self.dsums.psi0
        self._dpsi1 = np.empty((len(data.Y), points))
        for block in row_blocks(data.Y):
            self._dpsi1[block] = data.values[block] @ self.dsums.Y_psi1

    def __call__(self, which: Indices, rows: Rows) -> tuple[Array, Rows]:
        """The values (n,), up to constants, and gradients of the rows with these numbers."""
        values, drows = self.expected_log_likelihood(which, rows)
        return values - self._new.prior.cut(which).kl_and_grad(rows, drows).sum(axis=1), drows

    def expected_log_likelihood(self, which: Indices, rows: Rows) -> tuple[Array, Rows]:
        """The same without the KL divergence."""
        arguments, drows, values = self._arguments(which, rows), rows.zeros(), np.zeros(len(which))
        program = self._engine.program(arguments, self._outputs)
        unweighted = arguments._replace(psi2_weights=None)
        first_two = self._engine.program(unweighted, Outputs(psi2=None), warns=False)

        def dpsi1(block: slice) -> Array:
            found = first_two.forward(unweighted.cut(block))[0]
            value, gradient = self._psi1_terms(which[block], found.psi1[:, 0])
            values[block] += value + self._dpsi0[which[block]] * found.psi0
            return gradient[:, None]

        def take(block: slice, results: Results) -> None:
            # A sum is linear in its weights, so a row's part is its weights times their gradient.
            dweights = results.gradients.psi2_weights
            values[block] += np.einsum("nk,nk->n", dweights, self.weights[which[block]])
            put_row_gradients(results.gradients, drows, block)

        by_block = LazyRows(dpsi1, (len(which), self._gp.process.points))
        upstream = Statistics(self._dpsi0[which], by_block, self.dsums.psi2)
        program.backward(arguments, upstream, _WANTED, consumer=Consumer(take, self._memory))
        return values, drows

    def _arguments(self, which: Indices, rows: Rows) -> Arguments:
        inputs = with_covariates(rows, self._new.side.cut(which).covariates)
        return Arguments.of(self._kernel, self._gp.process.Z, inputs, None, self.weights[which])

    def _psi1_terms(self, which: Indices, psi1: Array) -> tuple[Array, Array]:
        """What psi1 (n, M) adds to these rows' values (n,), and the gradient (n, M) for it."""
        linear, factor = self._dpsi1[which], self._gp.posterior.factor
        if not self._gp.is_whitened:
            return np.einsum("nm,nm->n", psi1, linear), linear
        features = psi1 @ factor.inverse_T
        quadratic = Patterns(self.weights[which]).times(features, self.dsums.squares)
        values = np.einsum("nm,nm->n", features, linear + quadratic)
        return values, (linear + 2 * quadratic) @ factor.inverse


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
