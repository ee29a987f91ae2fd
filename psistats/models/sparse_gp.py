"""What all the models share: parameters, the bound, fitting, prediction and saving."""

import contextlib
import itertools
import os
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paramz
from numpy.typing import ArrayLike
from paramz.transformations import __fixed__

from psistats.arrays import Array, as_count, as_shaped, require
from psistats.cache import make_key
from psistats.covariances.base import Kernel
from psistats.errors import JitterWarning, warn
from psistats.inputs import Gaussian, Inputs, SpikeAndSlab, read_inputs
from psistats.labels import Names, require_columns_in_step
from psistats.machine import one_blas_thread
from psistats.models import archive, encoding
from psistats.models.arguments import read_number, read_points
from psistats.models.bound import Bound, collapse, entries
from psistats.models.changes import Branch, one_change
from psistats.models.fitting import Fit, check_gradient, choose_optimizer
from psistats.models.kernel_parameters import KernelParameters, own_kernel, relevance
from psistats.models.observations import Observations
from psistats.models.parameters import (
    PROBABILITY,
    Group,
    LatentSpace,
    Parameter,
    Positive,
    set_constraints,
    spans,
)
from psistats.models.plots import plot_relevance
from psistats.models.ranks import Ranks
from psistats.models.streaming import Stream, Sums
from psistats.prediction.moments import moments
from psistats.prediction.process import Ensemble, Process, prepare
from psistats.program.arguments import USUAL_GRADIENTS
from psistats.psicomp import PSICOMP
from psistats.rows import Rows

_NOISE_SHARE = 0.01  # of the data's mean square, at the start
# By a parameter's path, the argument of a program that it is. The rest are the kernel's.
_ARGUMENT_OF = {
    "X.mean": "mean",
    "X.variance": "variance",
    "X.binary_prob": "probability",
    "Z": "Z",
    "likelihood.variance": "",
}


class Accepted(NamedTuple):
    """The last state that could be evaluated, to which a refused change goes back."""

    bound: Bound
    values: Array
    gradient: Array
    constraints: dict[Any, Any] | None = None  # as they were when updates were turned off


class SparseGP(Branch, paramz.Model):
    """A sparse Gaussian process whose objective is the collapsed variational bound."""

    _saved_as: ClassVar[str]
    _is_fitting = _has_certain_inputs = False
    _accepted: Accepted | None = None  # None until the first evaluation
    _input_names: Names = None

    def __init__(
        self,
        data: Observations,
        latent: LatentSpace | None,
        Z: Array,
        kernel: Kernel,
        noise_variance: float | None,
        jitter: float | None,
        backend: str | PSICOMP,
        ranks: Ranks,
    ) -> None:
        super().__init__(type(self).__name__)
        self._data, self._ranks = data, ranks
        self._psicomp = backend if isinstance(backend, PSICOMP) else PSICOMP(backend, cache=False)
        if noise_variance is None:
            noise_variance = _NOISE_SHARE * data.mean_square
        if jitter is not None:
            jitter = read_number("jitter", jitter, "finite and non-negative")
        self._jitter = jitter

        kernel = own_kernel(kernel, Z.shape[1])
        self.Z, self.kern = Parameter("Z", Z), KernelParameters(kernel, Z.shape[1])
        noise = read_number("noise_variance", noise_variance, "finite and positive")
        self.likelihood = Group("likelihood", variance=[noise])
        own = [] if latent is None else [latent]
        self.link_parameters(*own, self.Z, self.kern, self.likelihood)
        self._own_size = sum(group.size for group in own)  # these come first in the flat array
        self._constrain_by_default()
        ranks.require_same("jitter", self._jitter)
        ranks.require_same("the shape of Z", Z.shape)
        ranks.require_same("the kernel", repr(kernel))

    @property
    def Y(self) -> Array:
        """(N, D): this rank's outputs as they were given, read-only."""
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
                bound = self._evaluate()
                if bound.added_jitter and not self._is_fitting:
                    warn(
                        f"Kuu is too near singular for jitter={bound.jitter:g}, so "
                        f"{bound.added_jitter:.3g} was added to it. The result is still a lower "
                        "bound; see model.added_jitter",
                        JitterWarning,
                    )
            self._accepted = Accepted(bound, self._values(), self.gradient.copy())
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
        max_iters: int = 1000,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
        **options: Any,
    ) -> Any:
        """Maximise the bound, and return the run, whose ``status`` says how it ended.

        ``optimizer`` is "lbfgsb", which takes the options ``gtol`` and ``bfgs_factor``, or another
        of paramz's. ``start`` is laid out as ``optimizer_array``. The model is saved to
        ``checkpoint`` at the start, every ``checkpoint_every`` seconds and at the end. After
        Ctrl-C or an error, the model and the checkpoint hold the best parameters so far.
        """
        with one_blas_thread(), self._ranks.together():
            iterations = as_count("max_iters", max_iters)
            every = read_number("checkpoint_every", checkpoint_every, "finite and non-negative")
            run = choose_optimizer(optimizer or self.preferred_optimizer, iterations, options)
            self._ranks.require_same(
                "max_iters, the options and the presence of start and checkpoint",
                (iterations, options, start is None, checkpoint is None),
            )
            if start is not None:
                start = as_shaped("start", start, P=(self._size_transformed(),))
            self._catch_up()
            self.optimization_runs.append(Fit(self, messages, checkpoint, every).run(run, start))
        return run

    def optimize_restarts(self, *args: Any, **kwargs: Any) -> Any:
        """Fit from here and from random starts, as paramz does, and return all runs.

        The model and the ``checkpoint`` end at the best run. After Ctrl-C or an error they hold the
        best parameters so far, which may be those from before the call.
        """
        self._catch_up()
        before, done = self._accepted, len(self.optimization_runs)
        try:
            with self._ranks.together():
                return super().optimize_restarts(*args, **kwargs)
        except BaseException:
            if before and before.bound.value > self.log_likelihood():
                self._undo(before)
            best = min(self.optimization_runs[done:], key=lambda run: run.f_opt, default=None)
            if best and best.f_opt < self.objective_function():
                self.optimizer_array = best.x_opt
            raise
        finally:
            if kwargs.get("checkpoint") is not None:
                self.save(kwargs["checkpoint"])

    def predict(
        self, X: ArrayLike | Inputs | LatentSpace, *, include_noise: bool = True
    ) -> tuple[Array, Array]:
        """The mean (N, D) and variance (N, D) of the outputs at N new inputs.

        ``X`` is an array (N, Q) of certain inputs, or uncertain ones: a `psistats.Gaussian`,
        `SpikeAndSlab` or `FullGaussian`, or a model's own ``X``. The columns of a frame are matched
        by name.
        """
        if isinstance(X, LatentSpace):
            X = as_inputs(X._rows())
        columns = self.Z.shape[1]
        if isinstance(X, Inputs):
            rows = read_inputs(X)
            if (given := rows.mean.shape[1]) != columns:
                raise ValueError(f"X has Q = {given} columns; the model takes Q = {columns}")
            require_columns_in_step("X", X._names, "the model", self._input_names)
        else:
            points = read_points("X", X, "N", columns, self._input_names)
            rows = Rows(points, np.broadcast_to(0.0, points.shape))
        return moments(Ensemble([self._process()]), rows, self._psicomp, include_noise)[:2]

    def relevance(self) -> Array:
        """(Q,): how much each input dimension matters. For an RBF, √variance / lengthscale."""
        return relevance(self.kern.to_kernel(), self.Z.shape[1])

    def plot_relevance(self, ax: Any = None) -> Any:
        """Draw `relevance` as bars, and return matplotlib's axes."""
        return plot_relevance(self.relevance(), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the data, parameters and constraints to one file, for `psistats.models.load`.

        A file already at ``path`` is replaced only once the new one is complete, and never if it
        is read-only. Changes that have not been evaluated yet are evaluated first.
        """
        with self._ranks.together():
            is_known = self._accepted and np.array_equal(self._accepted.values, self._values())
            if not all(self._ranks.collect(bool(is_known))):
                self.parameters_changed()
            rows = self._rows()
            own = {"Y": self._data.Y, "X": rows.mean, "X_variance": rows.variance}
            if rows.probability is not None:
                own["binary_prob"] = rows.probability
            shared = {"Z": self.Z.values}
            masks = encoding.encode_constraints(self)
            constraints = list(dict.fromkeys(itertools.chain(*self._ranks.collect(list(masks)))))
            parameters = list(spans(self))
            for number, key in enumerate(constraints):
                path_in_model, parameter, _ = parameters[key[0]]
                arrays = own if path_in_model.startswith("X.") else shared
                arrays[f"constraint{number}"] = masks.get(key, np.zeros(parameter.shape, bool))
            header = {
                "model": self._saved_as,
                "kernel": encoding.encode_kernel(self.kern.to_kernel(), self.Z.shape[1]),
                "arguments": self._saved_arguments(),
                "rule": encoding.encode_rule(self._psicomp),
                "input_names": self._input_names,
                "output_names": self._data.names,
                "constraints": constraints,
            }
            archive.write(path, header, shared, own, self._ranks)

    def randomize(self, *args: Any, **kwargs: Any) -> None:
        """Draw all free parameters at random, as paramz does. Ranks take rank 0's shared ones."""
        with one_change(self), self._ranks.together():
            super().randomize(*args, **kwargs)
            shared = self.param_array[self._own_size :]
            shared[:] = self._ranks.first(shared)
            self.trigger_update()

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
        noise = np.array(self.likelihood.variance.values.item())

        def build(kernel: Kernel) -> Process:
            trend = np.zeros((Z.shape[1] + 1, len(data.pattern)))
            trend[-1] = data.offset
            weights, factor = map(np.ascontiguousarray, (bound.woodbury_vector, bound.factor))
            given = kernel, Z, weights, factor, bound.cores, noise, data.pattern, trend
            return Process(*given, names=self._input_names)

        state = id(bound.cores), make_key([Z, noise])
        return prepare(self, state, bound.kernel, Z.shape[1], build)

    def _rows(self) -> Rows:
        """This rank's inputs."""
        raise NotImplementedError

    def _vjp(self, stream: Stream, bound: Bound) -> tuple[float, Array, Array]:
        """This rank's KL term, and its share of the gradients for the kernel and Z."""
        return 0.0, *stream.vjp(bound.dsums, None)

    def _evaluate(self) -> Bound:
        Z, kernel, data = self.Z.values, self.kern.to_kernel(), self._data
        stream = Stream(
            self._psicomp,
            kernel,
            Z,
            self._rows(),
            data,
            entries(len(Z), data),
            self._has_certain_inputs,
        )
        if self._is_fitting:  # the evaluation that ends a fit gives these gradients too
            stream.unused = self._fixed_arguments()
        bound = collapse(
            Sums(*self._ranks.sum(*stream.sums())),
            stream.kernel.covariance(Z, None),
            self.likelihood.variance.values.item(),
            self._jitter,
            self._data,
        )
        divergence, dtheta, dZ = self._vjp(stream, bound)
        value, dnoise = -divergence, 0.0
        if self._ranks.rank == 0:  # what every rank knows must enter the sum once
            dtheta += stream.Kuu_vjp(bound.dKuu, dZ)
            value, dnoise = value + bound.value, bound.dnoise
        totals = self._ranks.sum(value, dtheta, dZ, dnoise)
        if not all(np.isfinite(total).all() for total in totals):
            raise np.linalg.LinAlgError("the bound or its gradient overflows at these parameters")
        self.kern._set_gradient(totals[1])
        self.Z.gradient, self.likelihood.variance.gradient = totals[2:]
        # Nothing later needs the gradient for psi2, which is as large as the posterior.
        dsums = bound.dsums._replace(psi2=np.empty(0))
        return bound._replace(value=float(totals[0]), dsums=dsums, kernel=stream.kernel)

    def _fixed_arguments(self) -> frozenset[str]:
        """Those of a program that no optimiser can move."""
        is_free = np.ones(self.size, dtype=bool)
        is_free[self.constraints[__fixed__]] = False
        free = (path for path, _, span in spans(self) if is_free[span].any())
        return USUAL_GRADIENTS - {_ARGUMENT_OF.get(path, "theta") for path in free}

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

    def _undo(self, state: Accepted | None = None) -> None:
        """Go back to ``state``, by default the last accepted, with no evaluation to fail."""
        if not (state := state or self._accepted):
            return
        self.param_array[:], self.gradient[:] = state.values, state.gradient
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
        if self._ranks.size > 1:
            shared = self.param_array[self._own_size :]
            # Unlike processors may round a transformation differently.
            if not np.allclose(shared, self._ranks.first(shared), 1e-12, 0, equal_nan=True):
                raise ValueError(
                    "Z, the kernel or the noise differs from rank 0's. "
                    "Give every rank the same values, and make each change on all of them"
                )

    def _constrain_by_default(self) -> None:
        positive, probability = np.zeros((2, self.size), dtype=bool)
        for path, _, span in spans(self):
            probability[span] = path == "X.binary_prob"
            positive[span] = path not in ("X.mean", "X.binary_prob", "Z")
        set_constraints(
            self, {Positive(): np.flatnonzero(positive), PROBABILITY: np.flatnonzero(probability)}
        )

    def _metric(self) -> Array:
        """Roughly each parameter's posterior variance, on the scale on which it is optimised.

        As the optimiser's first guess at the curvature, it saves most of a fit's iterations.
        """
        metric = np.ones(self.size)
        metric[self._own_size :] = 1 / self._data.total_rows
        uncertainties = self._position_uncertainties()
        for path, parameter, span in spans(self):
            if path in uncertainties:
                is_plain = np.ones(parameter.size, dtype=bool)
                for indices in parameter.constraints.indices():
                    is_plain[indices] = False
                guess = np.broadcast_to(uncertainties[path], parameter.shape)
                np.copyto(metric[span], guess.ravel(), where=is_plain)
        return metric

    def _position_uncertainties(self) -> dict[str, Array]:
        """By path, variances for the parameters that are points in the input space."""
        raise NotImplementedError

    def _saved_arguments(self) -> dict[str, Any]:
        """The constructor's arguments that are neither arrays nor the kernel."""
        return {
            "noise_variance": self.likelihood.variance.values.item(),
            "center": bool(self._data.offset.any()),
            "jitter": self._jitter,
        }


def as_inputs(rows: Rows) -> Gaussian | SpikeAndSlab:
    """The public form of some rows, on the same arrays."""
    mean, variance, on = rows
    return Gaussian(mean, variance) if on is None else SpikeAndSlab(mean, variance, on)
