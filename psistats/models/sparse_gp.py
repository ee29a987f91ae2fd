"""What all the models share: parameters, the bound, fitting, prediction and saving."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paramz
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_count, as_shaped, require
from psistats.cache import make_key
from psistats.covariances.base import Kernel
from psistats.errors import JitterWarning, warn
from psistats.inputs import Inputs
from psistats.labels import Names
from psistats.machine import one_blas_thread
from psistats.models import flat, saving
from psistats.models.arguments import read_new_covariates, read_new_inputs, read_number
from psistats.models.bound import Bound
from psistats.models.changes import Branch, one_change
from psistats.models.covariates import with_covariates
from psistats.models.diagnosis import diagnose
from psistats.models.fitting import Fit
from psistats.models.kernel_parameters import KernelParameters, own_kernel, relevance
from psistats.models.objective import Objective, Point
from psistats.models.observations import Observations
from psistats.models.optimizers import AUTO, choose_stages
from psistats.models.outputs import SparseRows
from psistats.models.parameters import (
    Group,
    LatentSpace,
    Parameter,
    as_inputs,
    set_constraints,
)
from psistats.models.plots import plot_relevance
from psistats.models.priors import Prior
from psistats.models.progress import Progress
from psistats.models.ranks import Ranks
from psistats.models.restarts import fit_repeatedly
from psistats.models.whole import check_gradient
from psistats.prediction.moments import moments
from psistats.prediction.process import Ensemble, Process, prepare
from psistats.psicomp import PSICOMP
from psistats.rows import Rows


class Accepted(NamedTuple):
    """The last state that could be evaluated, to which a refused change goes back."""

    bound: Bound
    values: Array
    constraints: dict[Any, Any] | None = None  # as they were when updates were turned off


class SparseGP(Branch, paramz.Model):
    """A sparse Gaussian process whose objective is the collapsed variational bound."""

    _saved_as: ClassVar[str]
    _is_fitting = _has_certain_inputs = False
    _accepted: Accepted | None = None  # None until the first evaluation
    _input_names: Names = None
    _prior: Prior | None = None  # None if the inputs are data
    _deviations: Array  # (Q,): of the inputs, or of the priors on them

    def __init__(
        self,
        data: Observations,
        latent: LatentSpace | None,
        Z: Array,
        kernel: Kernel,
        noise: Array,
        jitter: float | None,
        backend: str | PSICOMP,
        generator: np.random.Generator,
        ranks: Ranks,
    ) -> None:
        super().__init__(type(self).__name__)
        self.preferred_optimizer = AUTO
        self._data, self._ranks = data, ranks
        self._seed = int(generator.integers(2**53))
        self._psicomp = backend if isinstance(backend, PSICOMP) else PSICOMP(backend, cache=False)
        if jitter is not None:
            jitter = read_number("jitter", jitter, "finite and non-negative")
        self._jitter = jitter

        kernel = own_kernel(kernel, Z.shape[1])
        self.Z, self.kern = Parameter("Z", Z), KernelParameters(kernel, Z.shape[1])
        self.likelihood = Group("likelihood", variance=noise)
        own = [] if latent is None else [latent]
        self.link_parameters(*own, self.Z, self.kern, self.likelihood)
        self._own_size = sum(group.size for group in own)  # these come first in the flat array
        flat.constrain_by_default(self)
        ranks.require_same("jitter", self._jitter)
        ranks.require_same("the shape of Z", Z.shape)
        ranks.require_same("the kernel", repr(kernel))

    @property
    def Y(self) -> Array:
        """(N, D): this rank's outputs as they were given: read-only, or a copy if sparse."""
        if isinstance(self._data.Y, SparseRows):
            return self._data.Y.matrix.copy()
        view = self._data.Y.view()
        view.flags.writeable = False
        return view

    @property
    def jitter(self) -> float:
        """What is put on the diagonal of Kuu: as given, or the default at these parameters."""
        return self._evaluated().jitter

    @property
    def added_jitter(self) -> float:
        """What had to be added to ``jitter`` at the present parameters; usually 0."""
        return self._evaluated().added_jitter

    def log_likelihood(self) -> float:
        """The lower bound on the log marginal likelihood of the rows on all ranks."""
        return self._evaluated().value

    def objective_function(self) -> float:
        """Minus `log_likelihood`."""
        return -self.log_likelihood()

    def objective_function_gradients(self) -> Array:
        """Minus ``gradient``, laid out as ``param_array``."""
        self._evaluated()
        return -self.gradient

    def parameters_changed(self) -> None:
        """Evaluate the bound and every ``gradient``, or undo the change and raise.

        paramz calls this after each change.
        """
        try:
            with one_blas_thread(), np.errstate(all="ignore"), self._ranks.together():
                self._check_parameters()
                # The evaluation that ends a fit gives the fixed parameters' gradients too.
                unused = flat.limits_of(self).fixed if self._is_fitting else frozenset()
                bound, slopes = self._problem().evaluate(self._point(), unused)
                if bound.added_jitter and not self._is_fitting:
                    warn(
                        f"Kuu is too near singular for jitter={bound.jitter:g}, so "
                        f"{bound.added_jitter:.3g} was added to it. The result is still a lower "
                        "bound; see model.added_jitter",
                        JitterWarning,
                    )
            flat.write_slopes(self, slopes)
            del slopes  # as large as the values
            self._accepted = Accepted(bound, self._values())
        except BaseException:
            self._undo()
            raise
        if not self.update_model():
            self._keep_constraints()

    def optimize(
        self,
        optimizer: Any = None,
        start: ArrayLike | None = None,
        messages: bool = False,
        max_iters: int | None = None,
        *,
        callback: Callable[[Progress], Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
        **options: Any,
    ) -> Any:
        """Maximise the bound, and return the run, whose ``status`` says how it ended.

        Parameters
        ----------
        optimizer
            "minibatch", with the option ``batch_size``; "lbfgsb", with the options ``gtol`` and
            ``bfgs_factor``; or another of paramz's. The default chooses by the number of rows.
        start
            First values, laid out as ``optimizer_array``.
        messages
            Whether to show progress.
        max_iters
            The most iterations, where a pass of minibatches over the rows counts as one.
        callback
            Called after each iteration with the fields ``model``, ``iteration``, ``bound`` and
            ``seconds`` in one argument. A true result ends the fit.
        checkpoint, checkpoint_every
            Where the model is saved at the start and at the end, and every so many seconds.

        After Ctrl-C or an error, the model and the checkpoint hold the best parameters so far.
        """
        given = optimizer, start, messages, max_iters, callback, checkpoint, checkpoint_every
        run = self._fit(*given, **options)
        self.optimization_runs.append(run)
        self._diagnose(run)
        return run

    def optimize_restarts(
        self,
        num_restarts: int = 10,
        robust: bool = False,
        verbose: bool = True,
        parallel: bool = False,
        num_processes: int | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Fit from here and then from other starts, and return ``optimization_runs``.

        With ``robust``, a run that raises is passed over. With ``parallel``, the runs are shared
        among ``num_processes``. Other arguments go to `optimize`. The model and the ``checkpoint``
        end at the best run. After Ctrl-C or an error they hold the best parameters so far.
        """
        if parallel and self._ranks.size > 1:
            raise ValueError("parallel=True does not work across ranks")
        self._catch_up()
        checkpoint = kwargs.pop("checkpoint", None) if parallel else kwargs.get("checkpoint")
        workers = multiprocessing.Pool(num_processes) if parallel else contextlib.nullcontext()
        try:
            with workers as pool, self._ranks.together():
                best = fit_repeatedly(self, num_restarts, robust, verbose, pool, kwargs)
        finally:
            if checkpoint is not None:
                self.save(checkpoint)
        if best:
            self._diagnose(best)
        return self.optimization_runs

    def predict(
        self,
        X: ArrayLike | Inputs | LatentSpace,
        covariates: ArrayLike | None = None,
        *,
        include_noise: bool = True,
    ) -> tuple[Array, Array]:
        """The mean (N, D) and variance (N, D) of the outputs at N new inputs.

        ``X`` is an array (N, Q) of certain inputs, or uncertain ones: a `psistats.Gaussian`,
        `SpikeAndSlab` or `FullGaussian`, or a model's own ``X``. The columns of a frame are matched
        by name. A model with ``covariates`` needs those of the rows, (N, C), unless ``X`` is its
        own. The noise is that of a row whose ``noise_scale`` is 1.
        """
        if isinstance(X, LatentSpace):
            if covariates is None and X._parent_ is self:
                covariates = self._data.known.covariates
            X = as_inputs(X._rows())
        rows = read_new_inputs(X, self._rows().mean.shape[1], self._input_names)
        rows = with_covariates(rows, read_new_covariates(covariates, len(rows.mean), self._data))
        return moments(Ensemble([self._process()]), rows, self._psicomp, include_noise)[:2]

    def relevance(self, *, standardized: bool = False) -> Array:
        """(Q,): how much each column of ``X`` matters. For an RBF, √variance / lengthscale.

        With ``standardized`` each column is measured in its standard deviations, so that the result
        does not depend on the units.
        """
        units = np.ones(self.Z.shape[1])
        if standardized:
            units[: len(self._deviations)] = self._deviations
        return relevance(self.kern.to_kernel(), units)[: len(self._deviations)]

    def plot_relevance(self, ax: Any = None) -> Any:
        """Draw the standardized `relevance` as bars, and return matplotlib's axes."""
        return plot_relevance(self.relevance(standardized=True), self._input_names, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the data, parameters and constraints to one file, for `psistats.models.load`.

        A file already at ``path`` is replaced only once the new one is complete, and never if it
        is read-only. Changes that have not been evaluated yet are evaluated first.
        """
        with self._ranks.together():
            is_known = self._accepted and np.array_equal(self._accepted.values, self._values())
            if not all(self._ranks.collect(bool(is_known))):
                self.parameters_changed()
            saving.write(self, path)

    def randomize(self, *args: Any, **kwargs: Any) -> None:
        """Draw all free parameters at random, as paramz does. Ranks take rank 0's shared ones."""
        with one_change(self), self._ranks.together():
            super().randomize(*args, **kwargs)
            shared = self.param_array[self._own_size :]
            shared[:] = self._ranks.first(shared)
            self.trigger_update()

    def _fit(
        self,
        optimizer: Any = None,
        start: ArrayLike | None = None,
        messages: bool = False,
        max_iters: int | None = None,
        callback: Callable[[Progress], Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
        **options: Any,
    ) -> Any:
        with one_blas_thread(), self._ranks.together():
            iterations = None if max_iters is None else as_count("max_iters", max_iters)
            every = read_number("checkpoint_every", checkpoint_every, "finite and non-negative")
            stages = choose_stages(self, optimizer or self.preferred_optimizer, iterations, options)
            names = [each.run.opt_name for each in stages]
            self._ranks.require_same(
                "the optimizer, max_iters, the options and the presence of start and checkpoint",
                (names, iterations, options, start is None, checkpoint is None),
            )
            if start is not None:
                start = as_shaped("start", start, P=(self._size_transformed(),))
            self._catch_up()
            return Fit(self, messages, callback, checkpoint, every).run(stages, start)

    def _diagnose(self, run: Any) -> None:
        if run._is_settled:
            with self._ranks.together():
                diagnose(self)

    def _checkgrad(
        self,
        target: Any = None,
        verbose: bool = False,
        step: float = 1e-6,
        tolerance: float = 1e-3,
        df_tolerance: float = 1e-12,
    ) -> bool:
        if self._ranks.size == 1:
            return bool(super()._checkgrad(target, verbose, step, tolerance, df_tolerance))
        with self._ranks.together():
            if verbose:
                raise ValueError("checkgrad(verbose=True) does not work across ranks")
            return check_gradient(self, self if target is None else target, step, tolerance)

    def _process(self) -> Process:
        """The fitted GP, as `psistats.predict` reads it."""
        bound, Z, data = self._evaluated(), self.Z.values.copy(), self._data
        noise, names = self.likelihood.variance.values.squeeze().copy(), self._column_names()

        def build(kernel: Kernel) -> Process:
            trend = np.zeros((Z.shape[1] + 1, len(data.pattern)))
            trend[-1] = data.offset
            weights, factor = map(np.ascontiguousarray, (bound.woodbury_vector, bound.factor))
            cores, which = bound.covariances.cores(data.pattern)
            return Process(kernel, Z, weights, factor, cores, noise, which, trend, names=names)

        state = bound.identity, make_key([Z, noise])
        return prepare(self, state, bound.kernel, Z.shape[1], build)

    def _column_names(self) -> Names:
        """Of all that the kernel sees."""
        if self._data.known.covariates is None:
            return self._input_names
        own, others = self._input_names, self._data.covariate_names
        return own + others if own and others else None

    def _rows(self) -> Rows:
        """This rank's inputs."""
        raise NotImplementedError

    def _fresh_rows(
        self, shared: np.random.Generator, own: np.random.Generator
    ) -> tuple[Rows, Array]:
        """Inputs for a restart, and lengthscales (Q,) that suit them."""
        raise NotImplementedError

    def _problem(self) -> Objective:
        given = self._data, self._prior, self._psicomp, self._jitter, self._ranks
        return Objective(*given, self._has_certain_inputs)

    def _point(self) -> Point:
        noise = self.likelihood.variance.values.copy()
        return Point(self.kern.to_kernel(), self.Z.values, noise, self._rows())

    def _move_to(self, point: Point) -> None:
        flat.write_point(self, point)
        self.trigger_update()

    def _return_to(self, state: Accepted) -> None:
        """The model has those values even if their evaluation fails this time."""
        self._accepted, self.param_array[:] = state, state.values
        self.trigger_update()

    def _generator(self, stream: int, run: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, run, stream])

    def _evaluated(self) -> Bound:
        if self._accepted is None:
            self.parameters_changed()
        assert self._accepted is not None
        return self._accepted.bound

    def _catch_up(self) -> None:
        if not self.update_model():
            self.update_model(True)
        self._evaluated()

    def _values(self) -> Array:
        """Like ``param_array``, which misses what is written straight into a parameter's values."""
        return np.concatenate([parameter.values.ravel() for parameter in self.flattened_parameters])

    def _keep_constraints(self) -> None:
        if self._accepted:
            self._accepted = self._accepted._replace(constraints=dict(self.constraints.items()))

    def _undo(self) -> None:
        """Go back to the last accepted state, whose gradient is still in place."""
        if not (state := self._accepted):
            return
        self.param_array[:] = state.values
        self._spread_values()
        self.traverse(lambda part: setattr(part, "_optimizer_copy_transformed", False))
        if state.constraints is not None:
            set_constraints(self, state.constraints)
        self._accepted = state._replace(constraints=None) if self.update_model() else state

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return self._ranks.together()

    @property
    def optimizer_array(self) -> Array:
        """The free parameters, as the optimiser sees them."""
        return super().optimizer_array

    @optimizer_array.setter
    def optimizer_array(self, values: ArrayLike) -> None:
        # paramz would repeat or drop values to fit.
        checked = as_shaped("optimizer_array", values, P=(self._size_transformed(),))
        paramz.Model.optimizer_array.fset(self, checked)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_accepted": None}

    def _check_parameters(self) -> None:
        require("Z", self.Z.values, "finite")
        require("likelihood.variance", self.likelihood.variance.values, "finite and positive")
        if self._prior:
            self._prior.require_allowed(self._rows())
        if self._ranks.size > 1:
            shared = self.param_array[self._own_size :]
            # Unlike processors may round a transformation differently.
            if not np.allclose(shared, self._ranks.first(shared), 1e-12, 0, equal_nan=True):
                raise ValueError(
                    "Z, the kernel or the noise differs from rank 0's. "
                    "Give every rank the same values, and make each change on all of them"
                )

    def _position_uncertainties(self) -> dict[str, Array]:
        """By name, variances for the parameters that are points in the input space."""
        raise NotImplementedError

    def _saved_arguments(self) -> dict[str, Any]:
        """The constructor's arguments that are neither arrays nor the kernel."""
        noise = self.likelihood.variance.values
        return {
            "noise_variance": noise.squeeze().tolist(),
            "per_column_noise": noise.size > 1,
            "center": bool(self._data.offset.any()),
            "jitter": self._jitter,
        }

    @classmethod
    def _from_saved(cls, prior: Any, **arguments: Any) -> "SparseGP":
        """``prior`` is a `psistats.Gaussian`, or None. `load` calls it on every rank."""
        raise NotImplementedError
