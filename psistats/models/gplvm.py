"""The latent variable models: Bayesian GPLVM and its spike-and-slab variant."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_array, as_count, require
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF
from psistats.inputs import Gaussian, SpikeAndSlab
from psistats.labels import is_series, match, require_rows_in_step
from psistats.machine import one_blas_thread
from psistats.models import arguments, new_rows, start
from psistats.models.observations import Observations
from psistats.models.outputs import read_outputs
from psistats.models.parameters import LatentSpace, arrays_of, centres
from psistats.models.plots import plot_latent
from psistats.models.priors import Prior
from psistats.models.ranks import Ranks
from psistats.models.sparse_gp import SparseGP, as_inputs
from psistats.psicomp import PSICOMP
from psistats.rows import Rows

_START_VARIANCE = 0.1
_RESTART_SCATTER = 0.3  # of the latent means, whose variance is 1
_LONGEST_START = 100.0  # a lengthscale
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
        noise_variance: float | None = None,
        backend: str | PSICOMP = "auto",
        comm: Any = None,
        seed: int | np.random.Generator | None = None,
        *,
        center: bool | None = None,
        jitter: float | None = None,
    ) -> None:
        ranks = Ranks(comm)
        with ranks.together():
            columns = as_count("input_dim", input_dim)
            ranks.require_same("input_dim", columns)
            ranks.require_same("whether X and kernel are given", (X is None, kernel is None))
            data = arguments.read_data(Y, kernel is None if center is None else center, ranks)
            generator = start.shared_generator(seed, ranks)
            if X is None:
                mean, lengthscale = _pca_start(data, columns, generator, ranks)
            else:
                mean, self._input_names = arguments.read_means(X, columns, data, ranks)
                lengthscale = start.moments(mean, ranks)[1]
            names = self._input_names
            given = _START_VARIANCE if X_variance is None else X_variance
            variance = arguments.read_per_entry(
                "X_variance", given, mean.shape, "finite and positive", names
            )
            points = arguments.read_inducing(Z, num_inducing, mean, names, generator, ranks)
            kernel = RBF(data.mean_square, lengthscale) if kernel is None else kernel
            require_rows_in_step(Y, X=X, X_variance=X_variance, binary_prob=self._switches[1])
            self.X = LatentSpace(self._first_rows(mean, variance, ranks))
            super().__init__(
                data, self.X, points, kernel, noise_variance, jitter, backend, generator, ranks
            )

    def infer_newX(self, Y_new: ArrayLike, *, max_iters: int = 1000) -> Gaussian | SpikeAndSlab:
        """The latent posterior (N, Q) of new rows ``Y_new`` (N, D), in which NaN means missing.

        The columns of a frame are matched by name. The model is not changed.
        Pass the result to `predict` to fill in the gaps.
        """
        with one_blas_thread():
            with self._ranks.together():
                outputs, iterations = self._read_new(Y_new), as_count("max_iters", max_iters)
                landmarks = self._landmarks()
            fitted = new_rows.Fitted(self._problem(), self._point(), self._evaluated())
            placed = fitted.place(outputs, landmarks, lambda X: self.predict(X)[0], iterations)
        return as_inputs(placed)

    def plot_latent(
        self, labels: ArrayLike | None = None, dims: Sequence[int] | None = None, ax: Any = None
    ) -> Any:
        """Draw this rank's latent means, coloured by ``labels`` (N,), and return the axes.

        ``dims`` names one or two dimensions; the default is the two of greatest `relevance`.
        """
        strongest = np.argsort(-self.relevance(), kind="stable")[:2].tolist()
        return plot_latent(centres(self._rows()), strongest if dims is None else dims, labels, ax)

    def _first_rows(self, mean: Array, variance: Array, ranks: Ranks) -> Rows:
        return Rows(mean, variance)

    def _rows(self) -> Rows:
        return self.X._rows()

    def _fresh_rows(
        self, shared: np.random.Generator, own: np.random.Generator
    ) -> tuple[Rows, Array]:
        mean, lengthscale = _pca_start(self._data, self.Z.shape[1], shared, self._ranks)
        mean += _RESTART_SCATTER * own.standard_normal(mean.shape)
        on = None if self._rows().probability is None else np.full(mean.shape, 0.5)
        return Rows(mean, np.full(mean.shape, _START_VARIANCE), on), lengthscale

    def _position_uncertainties(self) -> dict[str, Array]:
        variance = self.X.variance.values
        typical = self._ranks.sum(variance.sum(axis=0))[0] / self._data.total_rows
        return {"mean": variance, "Z": typical}

    def _check_parameters(self) -> None:
        super()._check_parameters()
        mean, variance, probability = self._rows()
        require("X.mean", mean, "finite")
        require("X.variance", variance, "finite and positive")
        if probability is not None:
            arguments.require_uncertain("X.binary_prob", probability)

    def _read_new(self, Y_new: ArrayLike) -> Array:
        columns, names = self.Y.shape[1], self._data.names
        outputs, given = read_outputs("Y_new", Y_new, columns, names)
        if outputs.shape[1] == columns or not is_series(Y_new):
            outputs = match("Y_new", outputs, given, names)
        if outputs.shape[1] != columns:
            raise ValueError(f"Y_new has shape {outputs.shape}; expected (N, D), D = {columns}")
        return outputs

    def _landmarks(self) -> Rows:
        """Some of the training rows, evenly spaced over all ranks."""
        total = int(self._data.total_rows)
        chosen = np.arange(min(total, _LANDMARKS)) * total // min(total, _LANDMARKS)
        arrays = arrays_of(self._rows())
        return Rows(*(start.pick_rows(array, chosen, self._ranks) for array in arrays))

    def _saved_arguments(self) -> dict[str, Any]:
        return {"input_dim": self.Z.shape[1], **super()._saved_arguments()}


class BayesianGPLVM(Gplvm):
    """The Bayesian Gaussian-process latent variable model of Titsias and Lawrence (2010).

    Parameters
    ----------
    Y
        (N, D) outputs. NaN means missing. With ``comm``, this rank's rows.
    input_dim
        Q, the number of latent dimensions.
    num_inducing
        M, where ``Z`` is not given.
    kernel
        Any psistats kernel; it is copied. The default is an ARD RBF on the scale of the data.
    X, X_variance
        The first latent means (N, Q), by default from PCA, and variances: a scalar, (Q,) or (N, Q).
    Z
        (M, Q) first inducing points. The default is a random choice of the latent means.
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
    """

    _saved_as = "BayesianGPLVM"


class SSGPLVM(Gplvm):
    """The spike-and-slab GPLVM, in which each row switches each latent dimension on or off.

    ``pi``, a scalar or (Q,), is the prior probability that a dimension is on. ``binary_prob``, a
    scalar, (Q,) or (N, Q), is the first posterior probability. The other arguments are those of
    `BayesianGPLVM`.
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

    def _first_rows(self, mean: Array, variance: Array, ranks: Ranks) -> Rows:
        pi, first = self._switches
        del self._switches
        names = self._input_names
        pi = arguments.read_per_entry("pi", pi, mean.shape[1:], "between 0 and 1", names)
        arguments.require_uncertain("pi", pi)
        ranks.require_same("pi", pi.tolist())
        self._prior = Prior(pi)
        probability = arguments.read_per_entry(
            "binary_prob", first, mean.shape, "between 0 and 1", names
        )
        return Rows(mean, variance, probability)

    def _saved_arguments(self) -> dict[str, Any]:
        return {"pi": as_array("pi", self._prior.pi).tolist(), **super()._saved_arguments()}


def _pca_start(
    data: Observations, columns: int, generator: np.random.Generator, ranks: Ranks
) -> tuple[Array, Array]:
    """Latent means (N, Q), and lengthscales (Q,) that are longer for weaker components."""
    scores, variances = start.principal_components(data.Y, columns, generator, ranks)
    shares = variances / variances[0] if variances[0] else np.ones(columns)
    return scores, np.maximum(shares, _LONGEST_START**-2) ** -0.5
