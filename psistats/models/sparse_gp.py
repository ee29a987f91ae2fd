"""What all the models share: parameters, the bound, fitting, prediction and saving."""

import itertools
import os
from typing import Any, ClassVar

import numpy as np
import paramz
from numpy.typing import ArrayLike

from psistats import prediction
from psistats.arrays import Array, as_count, as_shaped, require
from psistats.call import bind
from psistats.covariances.kernels import Kernel
from psistats.errors import warn
from psistats.inputs import Gaussian, Inputs, SpikeAndSlab
from psistats.machine import one_blas_thread
from psistats.models import archive, encoding
from psistats.models.arguments import read_number, read_points
from psistats.models.bound import Bound, collapse
from psistats.models.fitting import Fit, check_gradient, choose_optimizer
from psistats.models.kernel_parameters import KernelParameters, relevance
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
from psistats.models.streaming import Stream, Sums, kernel_blocks
from psistats.psicomp import PSICOMP
from psistats.rows import Rows

_NOISE_SHARE = 0.01  # of the data's mean square, at the start


class JitterWarning(RuntimeWarning):
    """Kuu needed more on its diagonal than the model's ``jitter``."""


class SparseGP(paramz.Model):
    """A sparse Gaussian process whose objective is the collapsed variational bound."""

    _saved_as: ClassVar[str]
    _is_fitting = False
    _bound: Bound | None = None  # None if the present parameters could not be evaluated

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
        """Evaluate the bound and every ``gradient``. paramz calls this after each change."""
        self._bound = None
        with one_blas_thread(), np.errstate(all="ignore"), self._ranks.together():
            self._check_parameters()
            bound = self._evaluate()
        self._bound = bound
        if bound.added_jitter and not self._is_fitting:
            warn(
                f"Kuu is too near singular for jitter={self.jitter:g}, so {bound.added_jitter:.3g} "
                "was added to it. The result is still a lower bound; see model.added_jitter",
                JitterWarning,
            )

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
            if not self.update_model():
                self.update_model(True)
            if start is not None:
                self.optimizer_array = as_shaped("start", start, P=(self._size_transformed(),))
            self.optimization_runs.append(Fit(self, messages, checkpoint, every).run(run))
        return run

    def predict(
        self, X: ArrayLike | Inputs | LatentSpace, *, include_noise: bool = True
    ) -> tuple[Array, Array]:
        """The mean (N, D) and variance (N, D) of the outputs at N new inputs.

        ``X`` is an array (N, Q) of certain inputs, or uncertain ones: a `psistats.Gaussian`,
        `SpikeAndSlab` or `FullGaussian`, or a model's own ``X``.
        """
        if isinstance(X, LatentSpace):
            X = as_inputs(X._rows())
        if isinstance(X, Inputs):
            moments = prediction.predict(
                self._posterior(), X, include_noise=False, psicomp=self._psicomp
            )
            mean, variance = moments.mean, moments.variance
        else:
            mean, variance = self._predict_certain(read_points("X", X, "N", self.Z.shape[1]))
        noise = self.likelihood.variance.values if include_noise else 0.0
        return mean + self._data.offset, variance + noise

    def relevance(self) -> Array:
        """(Q,): how much each input dimension matters. For an RBF, √variance / lengthscale."""
        return relevance(self.kern.to_kernel(), self.Z.shape[1])

    def plot_relevance(self, ax: Any = None) -> Any:
        """Draw `relevance` as bars, and return matplotlib's axes."""
        return plot_relevance(self.relevance(), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the data, parameters and constraints to one file, for `psistats.models.load`.

        A file already at ``path`` is replaced only once the new one is complete.
        """
        with self._ranks.together():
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
                "nodes": self._psicomp._options.rule[0],
                "constraints": constraints,
            }
            archive.write(path, header, shared, own, self._ranks)

    def randomize(self, *args: Any, **kwargs: Any) -> None:
        """Draw all free parameters at random, as paramz does. Ranks take rank 0's shared ones."""
        updates = self.update_model()
        self.update_model(False)
        with self._ranks.together():
            super().randomize(*args, **kwargs)
            shared = self.param_array[self._own_size :]
            shared[:] = self._ranks.first(shared)
        self.update_model(updates)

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

    def _rows(self) -> Rows:
        """This rank's inputs."""
        raise NotImplementedError

    def _stream(self, kernel: Kernel, Z: Array) -> Stream:
        return Stream(self._psicomp, kernel, Z, self._rows(), self._data)

    def _pull(self, stream: Stream, bound: Bound) -> tuple[float, Array, Array]:
        """This rank's KL term, and its share of the gradients for the kernel and Z."""
        return 0.0, *stream.pull(bound.dsums, None)

    def _evaluate(self) -> Bound:
        Z = self.Z.values
        stream = self._stream(self.kern.to_kernel(), Z)
        kernel = stream.call.kernel
        bound = collapse(
            Sums(*self._ranks.sum(*stream.sums())),
            kernel.covariance(Z, None),
            self.likelihood.variance.values.item(),
            self._jitter,
            self._data,
        )
        divergence, dtheta, dZ = self._pull(stream, bound)
        value, dnoise = -divergence, 0.0
        if self._ranks.rank == 0:  # what every rank knows must enter the sum once
            kernel.pull_covariance(bound.dKuu, Z, None, dtheta, dZ, dZ)
            value, dnoise = value + bound.value, bound.dnoise
        totals = self._ranks.sum(value, dtheta, dZ, dnoise)
        if not all(np.isfinite(total).all() for total in totals):
            raise np.linalg.LinAlgError("the bound or its gradient overflows at these parameters")
        self.kern._set_gradient(totals[1])
        self.Z.gradient, self.likelihood.variance.gradient = totals[2:]
        return bound._replace(value=float(totals[0]))

    def _evaluated(self) -> Bound:
        if self._bound is None:
            self.parameters_changed()
        assert self._bound is not None
        return self._bound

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
        set_constraints(self, {Positive(): positive, PROBABILITY: probability})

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

    def _posterior(self) -> prediction.Posterior:
        bound = self._evaluated()
        inverse = bound.woodbury_inv
        inverse = inverse[0] if len(inverse) == 1 else inverse[self._data.pattern].T
        kernel = self.kern.to_kernel()
        return prediction.Posterior(kernel, self.Z.values, bound.woodbury_vector, inverse)

    def _predict_certain(self, X: Array) -> tuple[Array, Array]:
        bound, Z = self._evaluated(), self.Z.values
        kernel = bind(self.kern.to_kernel(), Z.shape[1])[0]
        mean, variance = np.empty((2, len(X), len(self._data.pattern)))
        for block in kernel_blocks(len(X), len(Z) * len(bound.woodbury_inv)):
            values = kernel.covariance(X[block], Z)
            mean[block] = values @ bound.woodbury_vector
            explained = np.einsum("knm,nm->nk", values @ bound.woodbury_inv, values)
            variance[block] = kernel.diagonal(X[block])[:, None] - explained[:, self._data.pattern]
        return mean, np.maximum(variance, 0)  # rounding can leave a true 0 slightly below it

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
