"""What all the models share: their construction, prediction, saving and pickling."""

import os
from dataclasses import replace
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from psistats.arrays import Array
from psistats.inputs import Inputs, as_inputs
from psistats.models.adapter import parts
from psistats.models.adapter.constraints import (
    apply_masks,
    default_constraints,
    set_constraints,
    to_masks,
)
from psistats.models.adapter.parts import Group, KernelParameters, LatentSpace, Parameter
from psistats.models.data import arguments
from psistats.models.data.outputs import SparseRows
from psistats.models.fitting import Trainable
from psistats.models.inference.jitter import JitterRule
from psistats.models.inference.kernel import KernelTemplate, own_kernel
from psistats.models.inference.latent import Latent, with_covariates
from psistats.models.inference.objective import Objective
from psistats.models.mpi.ranks import Ranks
from psistats.models.optimize.schedule import AUTO
from psistats.models.plots import plot_relevance
from psistats.models.starts.first_values import FirstValues
from psistats.models.storage import archive, old_pickles, pickles, saved
from psistats.prediction.moments import moments
from psistats.prediction.process import Ensemble, Process
from psistats.psicomp import PSICOMP, as_psicomp, engine_of
from psistats.rows import Rows

# A pickle holds a model's other attributes as they are: those that paramz shows, and a user's own.
_SHOWN = {"optimization_runs", "sampling_runs", "preferred_optimizer"}
_REBUILT = parts.PARAMZ_ATTRIBUTES - _SHOWN | {
    *("_elbo", "_ranks", "_shapes", "_seed", "_accepted", "_kept_constraints", "_ready"),
    *("X", "Z", "kern", "likelihood"),
}


class SparseGP(Trainable):
    """A sparse Gaussian process whose objective is the collapsed variational bound.

    ``rows`` is the first q(X), or None if the inputs are data. With the first parameters of
    ``dynamics`` it holds the sites of a prior over time.
    """

    _saved_as: ClassVar[str]
    _by_saved_name: ClassVar[dict[str, type["SparseGP"]]] = {}

    def __init_subclass__(cls) -> None:
        if "_saved_as" in vars(cls):
            cls._by_saved_name[cls._saved_as] = cls

    def __init__(
        self,
        first: FirstValues,
        latent: Latent,
        rows: Rows | None,
        *,
        Z: Array,
        kernel: Any,
        noise: Array,
        jitter: float | None,
        backend: str | PSICOMP,
        dynamics: Array | None = None,
    ) -> None:
        psicomp = as_psicomp(backend)
        rule = (
            jitter if isinstance(jitter, JitterRule) else JitterRule(jitter)
        )  # `load` has a rule.
        if rule.given is not None:
            rule = rule._replace(
                given=arguments.read_number("jitter", rule.given, "finite and non-negative")
            )
        kernel = own_kernel(kernel, Z.shape[1])
        for what, value in (
            ("jitter", rule.given),
            ("Z's shape", Z.shape),
            ("the kernel", repr(kernel)),
            ("the precision", engine_of(psicomp).options.settings.precision),
        ):
            first.data.ranks.require_same(what, value)
        likelihood = Group("likelihood", Parameter("variance", noise))
        shared = [Parameter("Z", Z), KernelParameters(kernel), likelihood]
        elbo = Objective(first.data, latent, KernelTemplate(kernel), psicomp, rule)
        shared += [] if dynamics is None else [parts.dynamics_group(dynamics)]
        own = [LatentSpace.of(rows, "X" if dynamics is None else "sites")] if rows else []
        super().__init__(type(self).__name__, elbo, [*own, *shared])
        self.preferred_optimizer, self._seed = AUTO, int(first.generator.integers(2**53))
        is_known = latent.prior is not None and latent.prior.is_known
        if dynamics is not None:  # The best site for a row with no values is none at all.
            is_known = first.data.empty_rows()[:, None]
        set_constraints(self, default_constraints(self._present_parameters(), is_known))

    @property
    def Y(self) -> Array:
        """(N, D): this rank's outputs as they were given: read-only, or a copy if sparse."""
        if isinstance(Y := self._elbo.data.Y, SparseRows):
            return Y.matrix.copy()
        view = Y.view()
        view.flags.writeable = False
        return view

    @property
    def jitter(self) -> float:
        """What is put on the diagonal of Kuu: as given, or the default at these parameters."""
        return self._evaluation().posterior.factor.jitter.base

    @property
    def added_jitter(self) -> float:
        """What had to be added to ``jitter`` at the present parameters; usually 0."""
        return self._evaluation().posterior.factor.jitter.added

    def predict(
        self,
        X: ArrayLike | Inputs | LatentSpace,
        covariates: ArrayLike | None = None,
        *,
        include_noise: bool = True,
    ) -> tuple[Array, Array]:
        """The mean (N, D) and variance (N, D) of the outputs at N new inputs.

        ``X`` is an array (N, Q) of certain inputs, or uncertain ones: a `psistats.Gaussian`,
        `SpikeAndSlab`, `FullGaussian` or `Uniform`, or a model's own ``X``. The columns of a frame
        are matched by name.

        A model with ``covariates`` needs those of the rows, (N, C), unless ``X`` is its
        own. The noise is that of a row whose ``noise_scale`` is 1.
        """
        elbo, trained = self._elbo, self._elbo.data.side
        if isinstance(X, LatentSpace):
            covariates = trained.covariates if covariates is None and X is self.X else covariates
            X = as_inputs(parts.rows_of(X))
        rows = arguments.read_new_inputs(X, len(elbo.latent.deviations), elbo.latent.names)
        side = arguments.read_new_side_information(len(rows.mean), trained, covariates)
        inputs = with_covariates(rows, side.covariates)
        found = moments(Ensemble([self._process()]), inputs, elbo.psicomp, include_noise)
        return found.mean, found.variance

    def relevance(self, *, standardized: bool = False) -> Array:
        """(Q,): how much each column of ``X`` matters. For an RBF, √variance / lengthscale.

        With ``standardized`` each column is measured in its standard deviations, so that the result
        does not depend on the units.
        """
        return self._elbo.relevance(self._present_parameters(), standardized)

    def plot_relevance(self, ax: Any = None) -> Any:
        """Draw the standardized `relevance` as bars, and return matplotlib's axes."""
        return plot_relevance(self.relevance(standardized=True), self._elbo.latent.names, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the data, parameters and constraints to one file, for `psistats.models.load`.

        A file already at ``path`` is replaced only once the new one is complete, and never if it
        is read-only. Changes that have not been evaluated yet are evaluated first.
        """
        with self._together():
            self._evaluate_direct_writes()
            saved.write(path, self._saved_as, self._evaluation(), to_masks(self), self._seed)

    @classmethod
    def _from_saved(cls, prior: Any, **arguments: Any) -> "SparseGP":
        """Builds the model from its file. ``prior`` is a `psistats.Gaussian`, or None."""
        raise NotImplementedError

    def _process(self) -> Process:
        """The fitted GP. `psistats.predict` reads a model through this method."""
        return self._evaluation().process

    def __getstate__(self) -> dict[str, Any]:
        own = {
            **pickles.to_state(self._elbo),
            "name": self.name,
            "seed": self._seed,
            "updates": self.update_model(),
            "parts": list(self.parameters),  # Each holds its own constraints.
        }
        rebuilt = _REBUILT | ({"sites", "dynamics"} if "dynamics" in self._shapes else set())
        return {key: value for key, value in vars(self).items() if key not in rebuilt} | {
            pickles.KEY: own
        }

    def __setstate__(self, given: dict[str, Any]) -> None:
        attributes = dict(given) if pickles.KEY in given else old_pickles.upgrade(given)
        state = attributes.pop(pickles.KEY)
        pickles.require_readable(state.get("version", 0))
        kern = next(part for part in state["parts"] if isinstance(part, KernelParameters))
        elbo = pickles.from_state(state, KernelTemplate(kern.to_kernel()))
        for part in state["parts"]:
            if part.has_parent():  # It is one of paramz's own, which a subclass has linked.
                part._disconnect_parent()
        self._in_init_ = True  # Until this is unset, paramz evaluates nothing.
        Trainable.__init__(self, state["name"], elbo, state["parts"])
        if "constraints" in state:
            set_constraints(self, state["constraints"])
        self.__dict__.update(attributes, _seed=state["seed"], _in_init_=False)
        self.initialize_parameter()
        if not state["updates"]:
            self.update_model(False)

    @classmethod
    def _restore_part(cls, version: int, state: dict[str, Any]) -> Any:
        """Pickles rebuild each part through this method, so that they name only public classes."""
        pickles.require_readable(version)
        return parts.from_state(state)


def require_same_options(
    ranks: Ranks, kernel: Any, Z: Any, num_inducing: int, noise_variance: Any, per_column: bool
) -> None:
    """These arguments decide which sums the first values need, so all ranks must agree on them."""
    ranks.require_all_or_none(kernel=kernel, Z=Z, noise_variance=noise_variance)
    ranks.require_same("num_inducing", num_inducing if Z is None else None)
    ranks.require_same("per_column_noise", bool(per_column))


def load(path: str | os.PathLike[str], backend: str | PSICOMP = "auto", comm: Any = None) -> Any:
    """The model that ``save`` wrote to ``path``. Nothing in the file is run as code.

    With ``comm``, every rank reads its share of the rows: the share that it saved if there are as
    many ranks as then, and otherwise an even one. The saved quadrature rule and tolerance are
    used, unless ``backend`` is a `psistats.PSICOMP` that sets its own.
    """
    ranks = Ranks(comm)
    with ranks.together():
        stored = saved.read(path, backend, ranks)
        with archive.blame(path):
            kind = SparseGP._by_saved_name[stored.kind]
    model = kind._from_saved(stored.prior, **stored.arguments, comm=comm)
    with ranks.together(), archive.blame(path):
        apply_masks(model, stored.masks)
    model._elbo, model._seed = stored.named(model._elbo), stored.seed
    model._accepted = replace(model._evaluation(), objective=model._elbo)
    return model
