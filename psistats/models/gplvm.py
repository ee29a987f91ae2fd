"""The latent variable models: Bayesian GPLVM and its spike-and-slab variant."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_array, as_count
from psistats.covariances.base import Kernel
from psistats.inputs import Gaussian, SpikeAndSlab
from psistats.labels import is_series, match, require_rows_in_step, unless_series
from psistats.machine import one_blas_thread
from psistats.models import arguments, imputation, latent_start, start
from psistats.models.covariates import with_covariates
from psistats.models.landmarks import Landmarks
from psistats.models.new_rows import Fitted, NewRows, room_of
from psistats.models.observations import Known
from psistats.models.outputs import read_outputs
from psistats.models.parameters import LatentSpace, arrays_of, as_inputs, centres
from psistats.models.plots import plot_latent
from psistats.models.priors import Prior, require_uncertain
from psistats.models.ranks import Ranks
from psistats.models.sparse_gp import SparseGP
from psistats.psicomp import PSICOMP
from psistats.rows import Rows

_RESTART_SCATTER = 0.3  # of the latent means, over the prior's standard deviation
_LANDMARKS = 2000  # training rows that a new row may start from


class Gplvm(SparseGP):
    """A sparse Gaussian process whose inputs are parameters too."""

    _prior: Prior = Prior()
    _switches: tuple[Any, Any] = None, None  # `pi` and `binary_prob`, until they are read

    def __init__(
        self,
        Y: ArrayLike,
        input_dim: int,
        num_inducing: int = 10,
        kernel: Kernel | None = None,
        X: ArrayLike | None = None,
        X_variance: ArrayLike | None = None,
        Z: ArrayLike | None = None,
        noise_variance: ArrayLike | None = None,
        backend: str | PSICOMP = "auto",
        comm: Any = None,
        seed: int | np.random.Generator | None = None,
        *,
        center: bool | None = None,
        jitter: float | None = None,
        X_prior: Gaussian | None = None,
        covariates: ArrayLike | None = None,
        per_column_noise: bool = False,
        noise_scale: ArrayLike | None = None,
    ) -> None:
        ranks = Ranks(comm)
        with ranks.together():
            columns = as_count("input_dim", input_dim)
            ranks.require_same("input_dim", columns)
            are_absent = [each is None for each in (X, kernel, X_prior)]
            ranks.require_same("whether X, kernel and X_prior are given", are_absent)
            center = kernel is None if center is None else center
            self._data = data = arguments.read_data(Y, center, covariates, noise_scale, ranks)
            generator = start.shared_generator(seed, ranks)
            mean, variance, lengths = self._first_inputs(
                X, X_variance, X_prior, columns, generator, ranks
            )
            rows = self._first_rows(mean, variance, ranks)
            inputs, names = with_covariates(rows, data.known.covariates), self._column_names()
            points = arguments.read_inducing(Z, num_inducing, inputs.mean, names, generator, ranks)
            kernel = latent_start.default_kernel(data, lengths, ranks) if kernel is None else kernel
            noise = arguments.read_noise(noise_variance, per_column_noise, data, ranks)
            require_rows_in_step(
                Y=Y,
                X=X,
                X_variance=unless_series(X_variance),
                binary_prob=unless_series(self._switches[1]),
                covariates=covariates,
                noise_scale=noise_scale,
            )
            self._covariate_spread = start.moments(inputs.mean[:, columns:], ranks)[1]
            self.X = LatentSpace(rows)
            super().__init__(data, self.X, points, kernel, noise, jitter, backend, generator, ranks)

    def infer_newX(
        self,
        Y_new: ArrayLike,
        covariates: ArrayLike | None = None,
        X_prior: Gaussian | None = None,
        *,
        noise_scale: ArrayLike | None = None,
        max_iters: int = 1000,
    ) -> Gaussian | SpikeAndSlab:
        """The latent posterior (N, Q) of new rows ``Y_new`` (N, D), in which NaN means missing.

        ``covariates`` (N, C), ``X_prior`` (N, Q) and ``noise_scale`` (N,) are those of these rows.
        The default prior has the mean and the variance of the training rows' priors together.
        The columns of a frame are matched by name. The model is not changed.
        """
        with one_blas_thread():
            with self._ranks.together():
                new = self._read_new(Y_new, covariates, X_prior, noise_scale)
                fitted, iterations = self._fitted(), as_count("max_iters", max_iters)
            return as_inputs(fitted.place(new, iterations))

    def impute(
        self,
        Y_new: ArrayLike,
        covariates: ArrayLike | None = None,
        X_prior: Gaussian | None = None,
        *,
        noise_scale: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """``Y_new`` (N, D) with means in the place of its gaps, and their variances (N, D).

        The variances include the noise, and are 0 where a value was observed. The arguments are
        those of `infer_newX`.
        """
        with one_blas_thread():
            with self._ranks.together():
                new = self._read_new(Y_new, covariates, X_prior, noise_scale)
                fitted = self._fitted()
            return imputation.impute(fitted, new, X_prior is not None)

    def plot_latent(
        self, labels: ArrayLike | None = None, dims: Sequence[int] | None = None, ax: Any = None
    ) -> Any:
        """Draw this rank's latent means, coloured by ``labels`` (N,), and return the axes.

        ``dims`` names one or two dimensions; the default is the two of greatest `relevance`.
        """
        strongest = np.argsort(-self.relevance(standardized=True), kind="stable")[:2].tolist()
        return plot_latent(centres(self._rows()), strongest if dims is None else dims, labels, ax)

    def _first_inputs(
        self,
        X: Any,
        X_variance: Any,
        X_prior: Any,
        columns: int,
        generator: np.random.Generator,
        ranks: Ranks,
    ) -> tuple[Array, Array, Array]:
        """Means and variances (N, Q), and lengthscales (Q,). It also takes in the prior."""
        data, shape = self._data, (len(self._data.Y), columns)
        if X is not None:
            mean, self._input_names = arguments.read_means(X, columns, data, ranks)
        if X_prior is not None:
            self._prior = arguments.read_prior(X_prior, shape, self._input_names)
        self._pooled = self._prior.pooled(ranks)
        self._deviations = np.sqrt(self._pooled.variance) * np.ones(columns)
        if X is None:
            given = data, self._prior, columns, generator, ranks
            mean, variance, lengths = latent_start.from_data(*given)
        else:
            variance = np.full(shape, latent_start.VARIANCE_SHARE) * self._prior.variance
            lengths = start.moments(mean, ranks)[1]
        if X_variance is not None:
            variance = self._read_variance(X_variance, shape)
        return mean, variance, lengths

    def _first_rows(self, mean: Array, variance: Array, ranks: Ranks) -> Rows:
        return Rows(mean, variance)

    def _rows(self) -> Rows:
        return self.X._rows()

    def _fresh_rows(
        self, shared: np.random.Generator, own: np.random.Generator
    ) -> tuple[Rows, Array]:
        given = self._data, self._prior, self.X.shape[1], shared, self._ranks
        mean, variance, lengths = latent_start.from_data(*given)
        mean += _RESTART_SCATTER * np.sqrt(self._prior.variance) * own.standard_normal(mean.shape)
        on = None if self._rows().probability is None else np.full(mean.shape, 0.5)
        return Rows(mean, variance, on), lengths

    def _position_uncertainties(self) -> dict[str, Array]:
        variance, rows = self.X.variance.values, self._data.total_rows
        typical = self._ranks.sum(variance.sum(axis=0))[0] / rows
        # A column that is known has no uncertainty to go by.
        typical = np.where(typical > 0, typical, np.maximum(self._deviations**2, 1e-300) / rows)
        return {"mean": variance, "Z": np.append(typical, self._covariate_spread**2 / rows)}

    def _read_variance(self, value: ArrayLike, shape: tuple[int, ...]) -> Array:
        is_known = self._prior.is_known
        condition = "finite and non-negative" if np.any(is_known) else "finite and positive"
        given = arguments.read_per_entry("X_variance", value, shape, condition, self._input_names)
        return np.where(is_known, 0.0, given)

    def _read_new(self, Y_new: Any, covariates: Any, X_prior: Any, noise_scale: Any) -> NewRows:
        columns, names = len(self._data.pattern), self._data.names
        outputs, given = read_outputs("Y_new", Y_new, columns, names)
        if outputs.shape[1] == columns or not is_series(Y_new):
            outputs = match("Y_new", outputs, given, names)
        if outputs.shape[1] != columns:
            raise ValueError(f"Y_new has shape {outputs.shape}; expected (N, D), D = {columns}")
        if (count := len(outputs)) > 1:
            require_rows_in_step(Y_new=Y_new, covariates=covariates, noise_scale=noise_scale)
        known = Known(
            arguments.read_new_covariates(covariates, count, self._data),
            arguments.read_noise_scale(noise_scale, count),
        )
        shape = count, self.X.shape[1]
        if X_prior is None:
            prior = Prior(*(np.broadcast_to(each, shape) for each in self._pooled[:2]))
        else:
            prior = arguments.read_prior(X_prior, shape, self._input_names)
        return NewRows(outputs, known, prior._replace(pi=self._prior.pi))

    def _fitted(self) -> Fitted:
        """With some of the training rows as landmarks, evenly spaced over all ranks."""
        total = int(self._data.total_rows)
        chosen = np.arange(min(total, _LANDMARKS)) * total // min(total, _LANDMARKS)
        arrays = arrays_of(with_covariates(self._rows(), self._data.known.covariates))
        rows = Rows(*(start.pick_rows(array, chosen, self._ranks) for array in arrays))
        process, room = self._process(), room_of(self._psicomp)
        landmarks = Landmarks(rows, self.X.shape[1], process, self._data.offset, room)
        return Fitted(self._problem(), self._point(), process, landmarks)

    def _saved_arguments(self) -> dict[str, Any]:
        return {"input_dim": self.X.shape[1], **super()._saved_arguments()}

    @classmethod
    def _from_saved(cls, prior: Any, **arguments: Any) -> SparseGP:
        return cls(X_prior=prior, **arguments)


class BayesianGPLVM(Gplvm):
    """The Bayesian Gaussian-process latent variable model of Titsias and Lawrence (2010).

    Parameters
    ----------
    Y
        (N, D) outputs, dense or sparse. NaN means missing. With ``comm``, this rank's rows.
    input_dim
        Q, the number of latent dimensions.
    num_inducing
        M, where ``Z`` is not given.
    kernel
        Any psistats kernel; it is copied. The default is an ARD RBF on the scale of the data, with
        a linear term for any covariates.
    X, X_variance
        The first latent means (N, Q), and variances: a scalar, (Q,) or (N, Q). They come by default
        from ``X_prior`` where that tells the rows apart, and otherwise from PCA.
    Z
        (M, Q + C) first inducing points. The default is a random choice of the rows' inputs.
    noise_variance
        Its first value. The default is 10% of the data's mean square.
    backend
        A backend's name, or a `psistats.PSICOMP`, which also sets threads, memory and the device.
    comm
        An mpi4py communicator whose ranks each hold some of the rows.
    seed
        For the random choices of the start, of minibatches and of restarts.
    center
        Whether each column's mean is taken out of ``Y`` and added back to predictions. By default
        it is with the default kernel, while a given kernel is the whole prior, as in GPy.
    jitter
        Added to the diagonal of Kuu. The default follows the kernel: it is that diagonal's mean
        times 1.5e-8 √N. GPy's is 1e-8.
    X_prior
        A `psistats.Gaussian` (N, Q), each row's prior. The default is a standard normal. An entry
        with no variance is known, and stays fixed.
    covariates
        (N, C) known inputs, which the kernel sees as further columns after the latent ones.
    per_column_noise
        Whether each output has its own noise variance. ``noise_variance`` may then be (D,).
    noise_scale
        (N,) known factors on the rows' noise variances.
    """

    _saved_as = "BayesianGPLVM"


class SSGPLVM(Gplvm):
    """The spike-and-slab GPLVM, in which each row switches each latent dimension on or off.

    ``pi``, a scalar or (Q,), is the prior probability that a dimension is on. ``binary_prob``, a
    scalar, (Q,) or (N, Q), is the first posterior probability. ``X_prior`` is the slab's prior. The
    other arguments are those of `BayesianGPLVM`.
    """

    _saved_as = "SSGPLVM"

    def __init__(
        self,
        Y: ArrayLike,
        input_dim: int,
        *args: Any,
        pi: ArrayLike = 0.5,
        binary_prob: ArrayLike = 0.5,
        **kwargs: Any,
    ) -> None:
        self._switches = pi, binary_prob
        super().__init__(Y, input_dim, *args, **kwargs)
        del self._switches

    def _first_rows(self, mean: Array, variance: Array, ranks: Ranks) -> Rows:
        pi, first = self._switches
        names = self._input_names
        pi = arguments.read_per_entry("pi", pi, mean.shape[1:], "between 0 and 1", names)
        require_uncertain("pi", pi)
        ranks.require_same("pi", pi.tolist())
        self._prior = self._prior._replace(pi=pi)
        probability = arguments.read_per_entry(
            "binary_prob", first, mean.shape, "between 0 and 1", names
        )
        return Rows(mean, variance, probability)

    def _saved_arguments(self) -> dict[str, Any]:
        return {"pi": as_array("pi", self._prior.pi).tolist(), **super()._saved_arguments()}
