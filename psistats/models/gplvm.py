"""The latent variable models: Bayesian GPLVM and its spike-and-slab variant.

The bound is in `inference.objective`, ``optimize`` is in `fitting`, and ``predict`` is in `base`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_count
from psistats.arrays.labels import Names, require_rows_in_step, unless_series
from psistats.covariances.base import Kernel
from psistats.inputs import Gaussian, SpikeAndSlab, as_inputs
from psistats.models.adapter.parts import rows_of
from psistats.models.base import SparseGP, require_same_options
from psistats.models.data import arguments
from psistats.models.data.observations import SideInformation
from psistats.models.dynamics.prior import NO_SITE, TimeLatent, TimePrior, with_time
from psistats.models.dynamics.timeline import Timeline, read_timeline
from psistats.models.inference.latent import Latent, Prior, require_uncertain, with_covariates
from psistats.models.mpi.ranks import Ranks
from psistats.models.new_rows import imputation, mixture, placing
from psistats.models.new_rows import sequences as new_sequences
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.models.plots import plot_latent
from psistats.models.starts import pilots
from psistats.models.starts.first_values import VARIANCE_SHARE, FirstValues
from psistats.models.storage.pickles import register_parts
from psistats.psicomp import PSICOMP, as_psicomp
from psistats.rows import Rows, mean_of
from psistats.system.machine import one_blas_thread

_MAX_ITERS = 1000  # for placing new rows
# The rows of a series repeat each other's errors, so they say less than the bound takes them to.
# A free variance then grows until the map is a polynomial, which fills gaps badly.
_SIGNAL_SHARE_WITH_TIMES = 0.3


class Gplvm(SparseGP):
    """A sparse Gaussian process whose inputs are parameters too."""

    _switches: tuple[Any, Any] = None, None  # `SSGPLVM` leaves its pi and binary_prob here.
    _start_name = "given"  # the winner among the starts of `init`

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
        init: str | None = None,
        times: Any = None,
        sequences: Any = None,
        dynamics: Kernel | None = None,
    ) -> None:
        ranks = Ranks(comm)
        with one_blas_thread(), ranks.together():
            columns = as_count("input_dim", input_dim)
            ranks.require_same("input_dim", columns)
            ranks.require_all_or_none(X=X, X_prior=X_prior, times=times, sequences=sequences)
            _refuse_beside_times(self, times, X_prior, sequences=sequences, dynamics=dynamics)
            require_same_options(ranks, kernel, Z, num_inducing, noise_variance, per_column_noise)
            has_default_kernel = kernel is None
            center = has_default_kernel if center is None else center
            data = arguments.read_data(Y, center, covariates, noise_scale, ranks)
            first = FirstValues.seeded(data, seed)
            is_loaded = isinstance(times, TimePrior)  # `load` passes the prior as it was saved.
            over_time = times
            if times is not None and not is_loaded:
                over_time = TimePrior.read(times, sequences, dynamics, data, columns)
            ranks.require_same("init", init := None if init is None else pilots.read_init(init))
            noise = None
            if init:
                _refuse_beside_init(X=X, Z=Z, X_prior=X_prior)
                build = functools.partial(BayesianGPLVM, num_inducing=num_inducing, backend=backend)
                start = pilots.Race(first, columns, kernel, build).run(init)
                X, Z, kernel, noise = start.rows.mean, start.Z, start.kernel, start.noise
                X_variance = start.rows.variance if X_variance is None else X_variance
                self._start_name = start.name
            prior, rows, names, lengths = _first_latent(
                first, columns, X, X_variance, X_prior, over_time
            )
            pi, binary_prob = self._switches
            if isinstance(self, SSGPLVM):
                prior, rows = _with_spike(prior, rows, names, pi, binary_prob)
                ranks.require_same("pi", np.asarray(prior.pi).tolist())
            latent, marginals = Latent.of(data, prior, None, names, columns), rows
            if over_time:
                name = as_psicomp(backend).backend
                if not is_loaded:
                    rows.variance[data.empty_rows()] = NO_SITE
                    over_time = over_time.suited_to(rows, data, name)
                latent = with_time(latent, over_time.timeline, over_time.dynamics, name)
                marginals = over_time.marginals(rows, name)
            inputs = with_covariates(marginals, data.side.covariates).mean
            require_rows_in_step(
                Y=Y,
                X=X,
                X_variance=unless_series(X_variance),
                binary_prob=unless_series(binary_prob),
                covariates=covariates,
                noise_scale=noise_scale,
                times=None if is_loaded else times,
                sequences=sequences,
            )
            super().__init__(
                first,
                latent,
                rows,
                Z=first.inducing_points(inputs, num_inducing, Z, data.side.column_names(names)),
                kernel=first.kernel(lengths) if kernel is None else kernel,
                noise=first.noise(per_column_noise, noise_variance, noise),
                jitter=jitter,
                backend=backend,
                dynamics=over_time and over_time.parameters,
            )
            if over_time and has_default_kernel:
                rbf = self.kern if covariates is None else self.kern.rbf
                rbf.variance.fix(_SIGNAL_SHARE_WITH_TIMES * first.signal_variance())

    def predict_at(
        self,
        times: Any,
        sequences: Any = None,
        covariates: ArrayLike | None = None,
        *,
        include_noise: bool = True,
    ) -> tuple[Array, Array]:
        """The mean (N, D) and variance (N, D) of the outputs at any ``times`` (N,).

        They may lie between the times that the model was built with, or beyond them. ``sequences``
        gives the label of each, or one for all, and may be left out if there is only one sequence.
        The other arguments are those of `predict`.
        """
        require_rows_in_step(times=times, sequences=sequences, covariates=covariates)
        fitted = self._evaluation()
        rows = self._time_latent("predict_at").at_times(fitted.parameters, times, sequences)
        return self.predict(as_inputs(rows), covariates, include_noise=include_noise)

    def infer_newX(
        self,
        Y_new: ArrayLike,
        covariates: ArrayLike | None = None,
        X_prior: Gaussian | None = None,
        *,
        noise_scale: ArrayLike | None = None,
        max_iters: int = _MAX_ITERS,
        times: Any = None,
        sequences: Any = None,
    ) -> Gaussian | SpikeAndSlab:
        """The latent posterior (N, Q) of new rows ``Y_new`` (N, D), in which NaN means missing.

        ``covariates`` (N, C), ``X_prior`` (N, Q) and ``noise_scale`` (N,) are those of these rows.
        The default prior has the mean and the variance of the training rows' priors together.
        The columns of a frame are matched by name. The model is not changed.

        In a model with times, ``times`` (N,) and ``sequences`` (N,) make the rows into new
        sequences, which are independent of the model's own. Without them each row stands alone.
        """
        with one_blas_thread():
            gp, new = self._with_new_rows(Y_new, covariates, X_prior, noise_scale)
            iterations = as_count("max_iters", max_iters)
            if timeline := self._new_timeline(Y_new, len(new.Y), X_prior, times, sequences):
                return as_inputs(new_sequences.place(gp, new, timeline, iterations))
            return as_inputs(placing.place(gp, new, iterations))

    def impute(
        self,
        Y_new: ArrayLike,
        covariates: ArrayLike | None = None,
        X_prior: Gaussian | None = None,
        *,
        noise_scale: ArrayLike | None = None,
        times: Any = None,
        sequences: Any = None,
    ) -> tuple[Array, Array]:
        """``Y_new`` (N, D) with means in the place of its gaps, and their variances (N, D).

        The variances include the noise, and are 0 where a value was observed. The arguments are
        those of `infer_newX`.
        """
        with one_blas_thread():
            gp, new = self._with_new_rows(Y_new, covariates, X_prior, noise_scale)
            if timeline := self._new_timeline(Y_new, len(new.Y), X_prior, times, sequences):
                return new_sequences.impute(gp, new, timeline, _MAX_ITERS)
            return imputation.impute(gp, new, has_prior=X_prior is not None)

    def plot_latent(
        self, labels: ArrayLike | None = None, dims: Sequence[int] | None = None, ax: Any = None
    ) -> Any:
        """Draw this rank's latent means, coloured by ``labels`` (N,), and return the axes.

        ``dims`` names one or two dimensions; the default is the two of greatest `relevance`. In a
        model with times, a line joins the rows of each sequence.
        """
        strongest = np.argsort(-self.relevance(standardized=True), kind="stable")[:2].tolist()
        points, latent = mean_of(rows_of(self.X)), self._elbo.latent
        timeline = latent.timeline if isinstance(latent, TimeLatent) else None
        return plot_latent(points, strongest if dims is None else dims, labels, ax, timeline)

    def _time_latent(self, asked: str) -> TimeLatent:
        if not isinstance(latent := self._elbo.latent, TimeLatent):
            raise ValueError(f"{asked} needs a model that was built with times")
        return latent

    def _new_timeline(
        self, Y_new: Any, count: int, X_prior: Any, times: Any, sequences: Any
    ) -> Timeline | None:
        _refuse_beside_times(self, times, X_prior, sequences=sequences)
        if times is None:
            return None
        clock = self._time_latent("times=").timeline.clock
        if count > 1:
            require_rows_in_step(Y_new=Y_new, times=times, sequences=sequences)
        return read_timeline(times, sequences, count, Ranks(), clock)

    def _with_new_rows(
        self, Y_new: Any, covariates: Any, X_prior: Any, noise_scale: Any
    ) -> tuple[FittedGP, NewRows]:
        data, latent = self._elbo.data, self._elbo.latent
        assert latent.prior is not None
        with self._together():
            Y = arguments.read_new_outputs(Y_new, data).Y
            if len(Y) > 1:
                require_rows_in_step(Y_new=Y_new, covariates=covariates, noise_scale=noise_scale)
            side = arguments.read_new_side_information(len(Y), data.side, covariates, noise_scale)
            shape, pooled = (len(Y), self.X.shape[1]), latent.prior.pooled(data)
            mean, variance = (np.broadcast_to(x, shape) for x in (pooled.mean, pooled.variance))
            if X_prior is not None:
                mean, variance = arguments.read_prior(X_prior, shape, latent.names)
            return FittedGP(self._evaluation()), NewRows(Y, side, Prior(mean, variance, pooled.pi))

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
        Its first value. The default is 10% of the data's mean square, or what the pilot fits of
        ``init`` or a regression's scan have found.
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
        times 1.5e-8 √N, and less at low noise. GPy's is 1e-8. More is added if Kuu cannot be
        factorised, as ``added_jitter`` shows, and minibatch steps use at least the full default.
    X_prior
        A `psistats.Gaussian` (N, Q), each row's prior. The default is a standard normal. An entry
        with no variance is known, and stays fixed.
    covariates
        (N, C) known inputs, which the kernel sees as further columns after the latent ones.
    per_column_noise
        Whether each output has its own noise variance. ``noise_variance`` may then be (D,).
    noise_scale
        (N,) known factors on the rows' noise variances.
    init
        "auto" races short fits from PCA, Isomap and t-SNE, as the estimator does, and starts from
        the winner. "pca", "isomap" or "tsne" names one. It takes the place of ``X`` and ``Z``.
        A given kernel starts as the winner fitted it, if Y is centred and there are no covariates.
    times
        (N,) numbers, dates or durations, in any order. Each latent dimension then has a
        Gaussian-process prior over time, whose time scale is learnt. ``X`` and ``X_variance`` are
        then noisy measurements of the first latent points, which that prior smooths. The default
        kernel's variance is then fixed, at 0.3 of the data's.
    sequences
        (N,) labels of any kind. Sequences are independent. The default is one for all rows.
    dynamics
        The kernel over time: `psistats.Matern32`, which is the default, or `psistats.Matern52`,
        alone or plus `psistats.White`. Its lengthscale is the first time scale, in the unit of
        ``times`` or in seconds. If it is left at 1, that is chosen from the times.
    """

    _saved_as = "BayesianGPLVM"


register_parts(BayesianGPLVM._restore_part)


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


def start_name(model: Gplvm) -> str:
    """The start that won the race for a model that has just been built, or "given"."""
    return model._start_name


def draw_inputs(model: Gplvm, count: int, generator: np.random.Generator) -> Array:
    """(count, Q + C): latent points from where the training rows lie, with their covariates."""
    return mixture.Mixture(FittedGP(model._evaluation())).draw(count, generator)


def training_inputs(model: Gplvm) -> Rows:
    """The training rows' latent points (N, Q + C), with their covariates."""
    return with_covariates(rows_of(model.X), model._elbo.data.side.covariates)


def side_of_new_rows(model: Gplvm, count: int, covariates: Any) -> SideInformation:
    """The covariates of so many new rows as an array, with its columns in the model's order."""
    return arguments.read_new_side_information(count, model._elbo.data.side, covariates)


def _refuse_beside_init(**arguments: Any) -> None:
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(f"init lays out the latent space itself, so it cannot go with {name}")


def _refuse_beside_times(model: Gplvm, times: Any, X_prior: Any, **needing_times: Any) -> None:
    if times is None:
        for name in (name for name, value in needing_times.items() if value is not None):
            raise ValueError(
                f"{name} needs times; for rows in even steps pass times=numpy.arange(N)"
            )
    elif X_prior is not None:
        raise ValueError("times gives the latent points their prior, so it cannot go with X_prior")
    elif isinstance(model, SSGPLVM):
        raise ValueError("SSGPLVM takes no times, since its switches have no prior over time")


def _first_latent(
    first: FirstValues, columns: int, X: Any, X_variance: Any, X_prior: Any, time: TimePrior | None
) -> tuple[Prior, Rows, Names, Array]:
    """The prior, the first Gaussian q(X), its columns' names, and suitable lengthscales (Q,)."""
    data, shape = first.data, (len(first.data.Y), columns)
    mean, names = (None, None) if X is None else arguments.read_means(X, columns, data)
    prior = Prior() if X_prior is None else Prior(*arguments.read_prior(X_prior, shape, names))
    prior = time.of_one_row() if time else prior
    if mean is None:
        rows, lengths = first.latent_points(prior, columns)
    else:
        rows = Rows(mean, np.full(shape, VARIANCE_SHARE) * prior.variance)
        lengths = data.moments(mean, if_constant=1.0)[1]
    if X_variance is not None:
        condition = "finite and non-negative" if np.any(prior.is_known) else "finite and positive"
        given = arguments.read_per_entry("X_variance", X_variance, shape, condition, names)
        rows = rows._replace(variance=np.where(prior.is_known, 0.0, given))
    return prior, rows, names, lengths


def _with_spike(prior: Prior, rows: Rows, names: Names, pi: Any, first: Any) -> tuple[Prior, Rows]:
    """Adds the slab's prior probability ``pi``, and its ``first`` posterior probability."""
    shape = rows.mean.shape
    pi = arguments.read_per_entry("pi", pi, shape[1:], "between 0 and 1", names)
    require_uncertain("pi", pi)
    probability = arguments.read_per_entry("binary_prob", first, shape, "between 0 and 1", names)
    return prior._replace(pi=pi), rows._replace(probability=probability)
