"""What a model maximises: the evidence lower bound,

    E log p(Y | F) - KL(q(u) ‖ p(u)) - KL(q(X) ‖ p(X)).

`sums` or `whitening` adds the psi-statistics up over the rows, `bound` turns those sums into the
first two terms, and `latent` gives the third.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from psistats.arrays import Array, Indices, require
from psistats.arrays.labels import Names
from psistats.covariances.base import Kernel
from psistats.errors import FallbackWarning, MemoryLimitError, ParameterError, warn
from psistats.models.data.condensing import condensed, pays_to_condense
from psistats.models.data.observations import ColumnTotals, Observations
from psistats.models.inference import bound
from psistats.models.inference.inducing import InducingPosterior, WhitenedSums
from psistats.models.inference.jitter import JitterRule, KuuFactor
from psistats.models.inference.kernel import KernelTemplate, relevance
from psistats.models.inference.latent import Latent, with_covariates
from psistats.models.inference.parameters import ALL, Parameters
from psistats.models.inference.precision import Precision
from psistats.models.inference.sums import RowSums, Sums, Task
from psistats.models.inference.whitening import WhiteningSums, rounding_matters
from psistats.prediction.process import Process
from psistats.psicomp import PSICOMP, engine_of
from psistats.rows import Rows
from psistats.system.memory import Memory

# An evaluation raises these at parameters that are merely bad. Any other error is a fault.
BAD_STEP = ParameterError, np.linalg.LinAlgError
_SHARE_OF_TOL, _MOST_ROUNDING = 0.02, 1e-4  # These limit the rounding in a fit that has a tol.
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The collapsed bound at some parameters, which nobody may edit afterwards."""

    objective: "Objective"
    parameters: Parameters
    value: float
    gradients: Parameters | None  # None once they have been dropped to save memory
    posterior: InducingPosterior  # q(u)
    kernel: Kernel  # the model's kernel, or the mixture of RBFs that stood in for it
    trace_term: float
    is_whitened: bool  # whether its sums were those of `whitening`

    def without_gradients(self) -> "Evaluation":
        return replace(self, gradients=None)

    @functools.cached_property
    def process(self) -> Process:
        """The fitted GP, in the form that `psistats.predict` reads."""
        data, Z = self.objective.data, self.parameters.Z
        trend = np.zeros((Z.shape[1] + 1, len(data.pattern)))
        trend[-1] = data.offset
        reductions, which = self.posterior.variance_reductions()
        return Process(
            kernel=self.kernel,
            Z=Z.copy(),
            weights=np.ascontiguousarray(self.posterior.woodbury_vectors.T),
            factor=np.ascontiguousarray(self.posterior.factor.L),
            reductions=reductions,
            noise=self.parameters.noise.squeeze().copy(),
            pattern=which,
            trend=trend,
            names=self.objective.column_names,
        )


class Estimate(NamedTuple):
    """A batch's estimates for the whole data. The gradients for its rows of q(X) are unscaled."""

    value: float
    gradients: Parameters
    sums: WhitenedSums


@dataclass(frozen=True)
class Objective:
    """The bound as a function of the `Parameters`. All ranks call its methods together.

    Under MPI, ``ranks.together()`` raises one rank's error on all. Otherwise it does nothing.
    """

    data: Observations
    latent: Latent
    template: KernelTemplate
    psicomp: PSICOMP
    jitter: JitterRule
    precision: Precision = field(default_factory=Precision)
    repeats: float = 1.0  # how many of the model's outputs each column of the data stands for
    rounding: float = 1e-7  # the error that is allowed, in nats for each observed value

    def value_and_grad(self, parameters: Parameters, wanted: frozenset[str] = ALL) -> Evaluation:
        """The bound on all rows, at the best q(u). Gradients not ``wanted`` may be incomplete."""
        data, gradients = self.data, parameters.zeros()
        with data.ranks.together(), np.errstate(all="ignore"):
            data.require_unchanged()
            task = self.task(parameters, bound.working_bytes(len(parameters.Z), data, True))
            stream, found = self._collapse(task, parameters.noise)
            shared = stream.backward(
                found.dsums, gradients.rows, self.latent.gradients_needed(wanted)
            )
            value = -self.latent.kl_and_grad(parameters, gradients, stream.blocks)
            dnoise = 0 * found.dnoise
            if data.ranks.rank == 0:  # Every rank has these terms, and they must be counted once.
                stream.add_Kuu_gradients(found.dKuu, shared)
                value, dnoise = value + found.value, found.dnoise
            total, dtheta, dZ, dnoise = self._finite_sums(value, shared.theta, shared.Z, dnoise)
            if gradients.dynamics is not None:
                (gradients.dynamics[...],) = self._finite_sums(gradients.dynamics)
        self._fill_shared(gradients, dtheta, dZ, dnoise)
        return Evaluation(
            self,
            parameters,
            float(total),
            gradients,
            found.posterior,
            stream.kernel,
            found.trace_term,
            is_whitened=isinstance(stream, WhiteningSums),
        )

    def estimate(
        self, parameters: Parameters, q_sums: WhitenedSums, scale: float, wanted: frozenset[str]
    ) -> Estimate:
        """The bound at the q(u) that is best for ``q_sums``, from one pass over a `batch`.

        The whole data has ``scale`` times as many rows as the batch.
        """
        data, gradients = self.data, parameters.zeros()
        with data.ranks.together():
            stream, factor = self._for_a_step(parameters)
            spare = q_sums._replace(A=q_sums.A.copy())
            terms = bound.Uncollapsed(InducingPosterior(factor, spare, parameters.noise, data))
            if self.precision.is_due() and self.precision.must_redo(stream, terms.dsums):
                stream = self._for_a_step(parameters)[0]
            own, shared = stream.single_pass(terms.dsums, gradients.rows, wanted)
            sums = WhitenedSums.of(own, factor, data)
            for array in sums.A, sums.c, shared.theta, shared.Z:
                array *= scale
            stream.add_Kuu_gradients(terms.dKuu(sums), shared)
            kl = self.latent.kl_and_grad(parameters, gradients, stream.blocks)
            by_rows = (scale * part for part in (kl, own.psi0, *data.local_totals()[0]))
            dtheta, dZ, A, c, total_kl, psi0, *totals = self._finite_sums(
                shared.theta, shared.Z, sums.A, sums.c, *by_rows
            )
        value, dnoise = terms.value(WhitenedSums(A, c), psi0, ColumnTotals(*totals))
        self._fill_shared(gradients, dtheta, dZ, dnoise)
        return Estimate(value - float(total_kl), gradients, WhitenedSums(A, c))

    def whitened_sums(self, parameters: Parameters) -> WhitenedSums:
        """An estimate of the whole data's sums from this `batch`, for the first q(u) of a fit."""
        stream, factor = self._for_a_step(parameters)
        sums = WhitenedSums.of(stream.forward(), factor, self.data)
        scale = self.data.total_rows / self.data.total(len(self.data.Y))
        return WhitenedSums(*self._finite_sums(scale * sums.A, scale * sums.c))

    def batch(self, rows: Indices) -> "Objective":
        """The objective on some of this process's rows. It takes a `Parameters.batch`."""
        return replace(self, data=self.data.batch(rows), latent=self.latent.batch(rows))

    def for_a_fit(self, like: Parameters, evaluations: int, tol: float | None) -> "Objective":
        """This objective, or a faster one for so many evaluations that has no true q(u).

        Its bound is the same but for rounding, which may reach a small share of ``tol``.
        """
        faster, data = self, self.data
        if evaluations and tol and (rounding := _SHARE_OF_TOL * tol) > self.rounding:
            faster = replace(faster, rounding=min(rounding, _MOST_ROUNDING))
        may_condense = len(like.noise) == 1 and not engine_of(self.psicomp).budget.limit
        if may_condense and pays_to_condense(data, len(like.Z), evaluations):
            narrow = condensed(data)
            faster = replace(faster, data=narrow, repeats=data.Y.shape[1] / narrow.Y.shape[1])
        return faster

    def filling_rows(self, parameters: Parameters, most_share: float) -> int:
        """The rows of a batch that fills every rank's GPU, if it has one, up to a share of all."""
        task = self.task(parameters, 0)
        return int(self.data.total(RowSums(task).filling_rows(int(most_share * len(self.data.Y)))))

    def inputs(self, parameters: Parameters) -> Rows:
        """What the kernel is given, (N, Q + C): the marginals of q(X), and the covariates."""
        return with_covariates(self.latent.marginals(parameters), self.data.side.covariates)

    @property
    def column_names(self) -> Names:
        """The names of the columns of `inputs` and of Z, if all of them have names."""
        return self.data.side.column_names(self.latent.names)

    def relevance(self, parameters: Parameters, standardized: bool) -> Array:
        """(Q,): how much each column of X matters."""
        columns, units = len(self.latent.deviations), np.ones(parameters.Z.shape[1])
        if standardized:
            units[:columns] = self.latent.deviations
        return relevance(self.template.at(parameters.theta), units)[:columns]

    def task(self, parameters: Parameters, reserved: int) -> Task:
        """The sums to take at these parameters. It raises a `ParameterError` for bad ones."""
        kernel, Z = self.template.at(parameters.theta), parameters.Z
        try:
            require("Z", Z, "finite")
            require("likelihood.variance", parameters.noise, "finite and positive")
            kernel.flatten(Z.shape[1])
            self.latent.require_valid(parameters)
        except ValueError as error:
            raise ParameterError(str(error)) from None
        engine = self.precision.applied(engine_of(self.psicomp))
        inputs, is_certain = self.inputs(parameters), self.latent.is_certain
        return Task(engine, kernel, Z, inputs, self.data, is_certain, Memory(reserved))

    def _collapse(self, task: Task, noise: Array) -> tuple[RowSums, bound.Collapsed]:
        """The bound with the least jitter that works, and the stream whose sums it took."""
        data, plain = self.data, RowSums(task)
        Kuu, totals_of = _require_finite(plain.Kuu()), functools.lru_cache(1)(self._totals)
        for jitter in self.jitter.to_try(Kuu, noise, data, self.latent.uncertainty):
            if not (factor := self._unless_singular(KuuFactor, Kuu, jitter)):
                continue
            stream: RowSums | None = plain
            may_whiten = self.jitter.version > 1
            if may_whiten and data.total(rounding_matters(factor, noise, data, self.rounding)):
                factor = data.agreed(factor)  # All processes must whiten alike.
                stream = self._whitening(task, factor)
            if stream is None:
                old_rule = self.jitter._replace(version=1)
                return replace(self, jitter=old_rule)._collapse(task, noise)
            sums = totals_of(stream)
            found = self._unless_singular(bound.collapsed, sums, factor, noise, data)
            found = found and found.repeated(self.repeats)
            if self.precision.must_redo(stream, found and found.dsums):
                return self._collapse(task._replace(engine=task.engine.in_double()), noise)
            if found:
                return stream, found
        raise np.linalg.LinAlgError(
            f"the Cholesky factorisation fails with any reasonable jitter, at a noise variance of "
            f"{noise.min():.3g} and a kernel variance of {Kuu.diagonal().mean():.3g}"
        )

    def _unless_singular(self, function: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """The function's result, or None if a factorisation fails in any process."""
        result = None
        with contextlib.suppress(np.linalg.LinAlgError):
            result = function(*arguments)
        return None if self.data.total(result is None) else result

    def _whitening(self, task: Task, factor: KuuFactor) -> WhiteningSums | None:
        """None, with a warning, if the memory limit leaves no room for it in some process."""
        stream = None
        try:
            stream = WhiteningSums(task, factor)
        except MemoryLimitError as error:
            warn(f"the bound is computed in a less accurate form, because {error}", FallbackWarning)
        return None if self.data.total(stream is None) else stream

    def _totals(self, stream: RowSums) -> Sums:
        return Sums(*map(_require_finite, self.data.ranks.sum(*stream.forward().arrays())))

    def _for_a_step(self, parameters: Parameters) -> tuple[RowSums, KuuFactor]:
        reserved = bound.working_bytes(len(parameters.Z), self.data, False)
        stream = RowSums(self.task(parameters, reserved)._replace(keeps_data=False))
        Kuu = stream.Kuu()
        return stream, KuuFactor(Kuu, self.jitter.for_a_step(Kuu, self.data))

    def _fill_shared(self, gradients: Parameters, dtheta: Array, dZ: Array, dnoise: Array) -> None:
        """Adds up the gradients for each use of a kernel's leaf, and of a shared noise variance."""
        gradients.theta[:], gradients.Z[:] = np.bincount(self.template.places, dtheta), dZ
        gradients.noise[:] = dnoise.reshape(len(gradients.noise), -1).sum(axis=1)

    def _finite_sums(self, *parts: Any) -> list[Array]:
        totals = self.data.ranks.sum(*parts)
        if not all(np.isfinite(total).all() for total in totals):
            raise np.linalg.LinAlgError("the bound or its gradient overflows at these parameters")
        return totals


def _require_finite(array: Array) -> Array:
    if not np.isfinite([array.min(), array.max()]).all():
        raise np.linalg.LinAlgError("the psi-statistics or Kuu overflow at these parameters")
    return array
