"""A fitted Gaussian process as arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_array, require_points, require_shape, tensors
from psistats.arrays.labels import Names, names_of, require_columns_in_step
from psistats.cache import make_key
from psistats.covariances.base import Kernel
from psistats.errors import type_name
from psistats.prediction.algebra import Algebra, algebra_for
from psistats.prediction.process import GpArrays, Process, is_stale, prepare

_SINGULAR_POINTS = (
    "the covariance of Z is singular; add the jitter of the fit, as kern + White(jitter)"
)


class Posterior:
    """A fitted GP, exact or sparse, as arrays.

    At a certain input x its mean is ``k(x, Z) @ woodbury_vector``, and its variance is
    ``k(x, x) - k(x, Z) @ woodbury_inv @ k(Z, x)``. ``Z`` (M, Q) holds the inducing or training
    inputs, and ``woodbury_vector`` is (M, D). ``woodbury_inv`` is (M, M), or (M, M, D) if it
    differs by output. ``noise_variance`` is a scalar or (D,). ``kern`` may be ours or GPy's.

    At low noise an explicit inverse loses the variance to rounding. `from_data` and
    `from_variational` keep a Cholesky factor as well, and do not.

    It keeps copies of its arguments. An edit of its own attributes changes the formulas above, and
    refits nothing. A factor that no longer belongs to ``kern`` and ``Z`` is dropped with a warning.

    If PyTorch or JAX is tracing any argument, the framework does the algebra, and the ``predict``
    of `psistats.torch` or `psistats.jax` is differentiable in every argument.
    """

    # Pickles of version 1 lack these.
    _names: Names = None
    _trend: Any = None
    # The factor, reductions and inverses of a `Process`. Pickles hold them as this plain tuple.
    _factors: tuple[Any, Any, Any] = None, None, None
    _library: str | None = None  # the framework whose arrays it was made with, if any

    def __init__(
        self,
        kern: Any,
        Z: ArrayLike,
        woodbury_vector: ArrayLike,
        woodbury_inv: ArrayLike,
        noise_variance: ArrayLike = 0.0,
    ) -> None:
        algebra = algebra_for(kern, Z, woodbury_vector, woodbury_inv, noise_variance)
        arrays = _checked(algebra, Z, woodbury_vector, woodbury_inv, noise_variance)
        self.Z, self.woodbury_vector, self.woodbury_inv, self.noise_variance = map(
            algebra.copy, arrays
        )
        self.kern, self._names = algebra.copy_kernel(kern, self.Z.shape[1]), names_of(Z)
        self._note_library()

    def _note_library(self) -> None:
        if held := tensors.tensors_in(self.woodbury_vector):
            self._library = tensors.library_of(held[0])

    @property
    def woodbury_inv(self) -> Array:
        """(M, M) or (M, M, D). If you edit it, predictions no longer use the Cholesky factor.

        Where it is a tensor, you get a copy, so assign to it.
        """
        # It is made on demand, for once it is handed out each call must look for edits.
        if "woodbury_inv" not in vars(self):
            _, _, inverses = self._factors
            if not isinstance(inverses, np.ndarray):
                return _unstacked(inverses) * 1
            self.woodbury_inv = _unstacked(inverses).copy()
        return vars(self)["woodbury_inv"]

    @woodbury_inv.setter
    def woodbury_inv(self, value: Any) -> None:
        vars(self)["woodbury_inv"] = value

    @woodbury_inv.deleter
    def woodbury_inv(self) -> None:
        del vars(self)["woodbury_inv"]

    @classmethod
    def from_data(
        cls, kern: Any, X: ArrayLike, Y: ArrayLike, noise_variance: ArrayLike, *, mean: Any = None
    ) -> "Posterior":
        """The exact GP given inputs ``X`` (M, Q) and outputs ``Y`` (M, D).

        ``noise_variance`` is a scalar, or (M,) for a noise that belongs to each training point and
        so adds nothing at new inputs. ``mean`` is ``(A, b)``, for the prior mean ``x @ A + b``:
        ``A`` is (Q, D) or None, and ``b`` is (D,) or a scalar.
        """
        algebra = algebra_for(kern, X, Y, noise_variance, mean)
        points, outputs, noise = _read_data(algebra, X, Y, noise_variance)
        trend = _read_mean(algebra, mean, points.shape[1], outputs.shape[1])
        covariance = algebra.covariance(kern, points) + noise * algebra.identity(len(points))
        factor = algebra.cholesky(covariance, lambda: _singular_data(algebra, noise))
        whitened = algebra.solve(factor, _less_trend(outputs, points, trend))
        arrays = GpArrays(
            Z=points,
            weights=algebra.solve(factor, whitened, transposed=True),
            noise=0.0 if noise.ndim else noise,
            trend=trend,
            factor=factor,
            inverses=algebra.unwhiten(factor, None),
        )
        return _fitted(cls, kern, arrays, names_of(X))

    @classmethod
    def from_variational(
        cls,
        kern: Any,
        Z: ArrayLike,
        q_mu: ArrayLike,
        q_sqrt: ArrayLike,
        noise_variance: ArrayLike = 0.0,
        *,
        whitened: bool = True,
        mean: Any = None,
    ) -> "Posterior":
        """The sparse GP whose values at ``Z`` (M, Q), less ``mean``, are Gaussian.

        They have the mean ``q_mu`` (M, D) and the covariance ``q_sqrt @ q_sqrt.T``, where
        ``q_sqrt`` is (M, M) or (D, M, M). If ``whitened``, they are first divided by the lower
        Cholesky factor of ``kern.K(Z)``. ``mean`` is as in `from_data`.
        """
        algebra = algebra_for(kern, Z, q_mu, q_sqrt, noise_variance, mean)
        points = algebra.require("Z", require_points("Z", algebra.array("Z", Z), "M"), "finite")
        values = _read_outputs(algebra, "q_mu", q_mu, len(points))
        count, outputs = values.shape
        shapes = {"MM": (count, count), "DMM": (outputs, count, count)}
        roots = require_shape("q_sqrt", algebra.array("q_sqrt", q_sqrt), **shapes)
        roots = algebra.require("q_sqrt", roots, "finite").reshape(-1, count, count)
        trend = _read_mean(algebra, mean, points.shape[1], outputs)
        factor = algebra.cholesky(algebra.covariance(kern, points), lambda: _SINGULAR_POINTS)
        if not whitened:
            values, roots = algebra.solve(factor, values), algebra.solve_each(factor, roots)
        reductions = algebra.identity(count) - algebra.outer(roots)  # I - S
        arrays = GpArrays(
            Z=points,
            weights=algebra.solve(factor, values, transposed=True),
            noise=noise_variance,
            trend=trend,
            factor=factor,
            reductions=reductions,
            inverses=algebra.unwhiten(factor, reductions),
        )
        return _fitted(cls, kern, arrays, names_of(Z))

    def with_data(
        self, X: ArrayLike, Y: ArrayLike, noise_variance: ArrayLike | None = None
    ) -> "Posterior":
        """A new exact GP that has the rows ``X`` (P, Q) and ``Y`` (P, D) too.

        This GP must come from `from_data`, and stays as it is. Its Cholesky factor is extended, at
        a cost of M² for each new row. ``noise_variance`` is that of the new rows, a scalar or (P,).
        It may be left out if this GP was given one noise for all its rows.
        """
        given = X, Y, noise_variance, *arrays_of(self)
        algebra = algebra_for(self.kern, *given, library=self._library)
        if len(shape := tuple(getattr(X, "shape", ()))) == 1:
            raise ValueError(
                f"X has shape {shape}; expected (P, Q). For one row pass X[None] and Y[None]"
            )
        old = self._exact_arrays(algebra)
        if noise_variance is None:
            noise_variance = _shared_noise(algebra, self.kern, old)
        points, outputs, noise = _read_data(algebra, X, Y, noise_variance)
        require_shape("X", points, PQ=(len(points), old.Z.shape[1]))
        require_shape("Y", outputs, PD=(len(points), old.weights.shape[1]))
        require_columns_in_step("X", names_of(X), "the GP", self._names)
        xp, identity = algebra.xp, algebra.identity(len(points))

        # The factor gains the rows [across.T, corner], and its inverse gains those of `whitener`.
        between = algebra.covariance(self.kern, old.Z, points)
        across = algebra.solve(old.factor, between)
        left = algebra.covariance(self.kern, points) + noise * identity - across.T @ across
        corner = algebra.cholesky(left, lambda: _singular_data(algebra, noise))
        gains = algebra.solve(old.factor, across, transposed=True)
        whitener = algebra.solve(corner, xp.concatenate([-gains.T, identity], 1))
        surprise = _less_trend(outputs, points, old.trend) - between.T @ old.weights
        change = whitener.T @ algebra.solve(corner, surprise)
        new_rows = xp.concatenate([across.T, corner], 1)
        arrays = old._replace(
            Z=xp.concatenate([old.Z, points]),
            weights=algebra.padded(old.weights, len(points), 0) + change,
            factor=xp.concatenate([algebra.padded(old.factor, 0, len(points)), new_rows]),
            inverses=(
                algebra.padded(old.inverses[0], len(points), len(points))
                + algebra.outer(whitener.T)
            )[None],
        )
        return _fitted(type(self), self.kern, arrays, self._names)

    def _exact_arrays(self, algebra: Algebra) -> GpArrays:
        arrays = read_arrays(algebra, arrays_of(self))
        has_factor = arrays.factor is not None
        if has_factor and algebra.xp is np:
            has_factor = self._process().factor is not None
        if not has_factor or arrays.reductions is not None:
            raise ValueError(
                "with_data needs an exact GP with its Cholesky factor, and this one is sparse, was "
                "built from arrays or was edited; build it with Posterior.from_data"
            )
        return arrays

    def _process(self) -> Process:
        """`predict` reads the GP through this method, which notices edits of the attributes."""
        if self._library and tensors.is_traced(self.woodbury_vector):
            raise TypeError(
                f"this Posterior is being traced by {self._library}, and its gradient would be "
                f"lost here. Use psistats.{self._library}, or call this without gradients"
            )
        Z, weights = as_array("Z", self.Z), as_array("woodbury_vector", self.woodbury_vector)
        noise, exposed = as_array("noise_variance", self.noise_variance), None
        if "woodbury_inv" in vars(self):
            exposed = make_key([as_array("woodbury_inv", self.woodbury_inv)])
        state = Z.shape, weights.shape, Z.tobytes(), weights.tobytes(), noise.tobytes(), exposed
        return prepare(self, state, self.kern, Z.shape[-1], self._build)

    def _build(self, kernel: Kernel) -> Process:
        given = arrays_of(self)
        arrays = read_arrays(Algebra(), given)
        arrays = arrays._replace(
            Z=arrays.Z.copy(), weights=arrays.weights.copy(), noise=arrays.noise.copy()
        )
        is_single = tensors.has_float32(given.factor)
        return process_of(kernel, arrays, self.kern.K, is_single, self._names)


def arrays_of(gp: Posterior) -> GpArrays:
    """Its arrays as they are now, unchecked, and without theta."""
    factor, reductions, inverses = gp._factors
    if "woodbury_inv" in gp.__dict__:
        edited = gp.Z, gp.woodbury_vector, gp.woodbury_inv, gp.noise_variance
        algebra = algebra_for(None, *edited)
        _, _, inverse, _ = _checked(algebra, *edited)
        given = inverse[None] if inverse.ndim == 2 else inverse.swapaxes(1, 2).swapaxes(0, 1)
        given = algebra.symmetric(given)
        if algebra.xp is not np or not np.array_equal(given, inverses):
            factor, reductions, inverses = None, None, given
    return GpArrays(
        None, gp.Z, gp.woodbury_vector, gp.noise_variance, gp._trend, factor, reductions, inverses
    )


def names_of_gp(gp: Posterior) -> Names:
    """The names of its input columns, if it was made from a frame."""
    return gp._names


def library_of_gp(gp: Any) -> str | None:
    """Returns "torch" or "jax" for a `Posterior` that holds their arrays, and else None."""
    return gp._library if isinstance(gp, Posterior) else None


def assembled(kind: type[Posterior], kern: Any, arrays: GpArrays, names: Names) -> Posterior:
    """The inverse of `arrays_of`. It neither checks nor copies, so the arrays may be anything."""
    gp = object.__new__(kind)
    gp.kern, gp.Z, gp.woodbury_vector = kern, arrays.Z, arrays.weights
    gp.noise_variance, gp._trend, gp._names = arrays.noise, arrays.trend, names
    gp._factors = arrays.factor, arrays.reductions, arrays.inverses
    gp._note_library()
    return gp


def read_arrays(algebra: Algebra, given: GpArrays) -> GpArrays:
    """Converts and checks the result of `arrays_of`, which a user may have edited."""
    points = require_points("Z", algebra.array("Z", given.Z), "M")
    weights = _read_outputs(algebra, "woodbury_vector", given.weights, len(points))
    (count, outputs), matrices = weights.shape, {}
    for name in "trend", "factor", "reductions", "inverses":
        if getattr(given, name) is not None:
            matrices[name] = algebra.array(name, getattr(given, name))
    shapes = {"MM": (count, count), "MMD": (count, count, outputs)}
    require_shape("woodbury_inv", _unstacked(matrices["inverses"]), **shapes)
    if "trend" in matrices:
        require_shape("mean", matrices["trend"], QD=(points.shape[1] + 1, outputs))
    noise = _read_noise(algebra, given.noise, D=(outputs,))
    return GpArrays(None, algebra.require("Z", points, "finite"), weights, noise, **matrices)


def process_of(
    kernel: Kernel, arrays: GpArrays, K: Callable[[Any], Array], is_single: bool, names: Names
) -> Process:
    """``K`` is as in `is_stale`. ``is_single`` says that the factor was computed in float32."""
    factor, reductions = arrays.factor, arrays.reductions
    if factor is None or is_stale(
        factor.astype(np.float32) if is_single else factor, K, arrays.Z, "build the Posterior again"
    ):
        factor, reductions = None, arrays.inverses
    extras = {"trend": arrays.trend, "names": names, "known_inverses": arrays.inverses}
    return Process(kernel, arrays.Z, arrays.weights, factor, reductions, arrays.noise, **extras)


def _fitted(kind: type[Posterior], kern: Any, arrays: GpArrays, names: Names) -> Posterior:
    gp = kind(kern, arrays.Z, arrays.weights, _unstacked(arrays.inverses), arrays.noise)
    gp._trend, gp._names = arrays.trend, names
    gp._factors = arrays.factor, arrays.reductions, arrays.inverses
    del gp.woodbury_inv
    return gp


def _unstacked(inverses: Any) -> Any:
    return inverses[0] if len(inverses) == 1 else inverses.swapaxes(0, 1).swapaxes(1, 2)


def _checked(algebra: Algebra, Z: Any, vector: Any, inverse: Any, noise: Any) -> list[Any]:
    points = algebra.require("Z", require_points("Z", algebra.array("Z", Z), "M"), "finite")
    weights = _read_outputs(algebra, "woodbury_vector", vector, len(points))
    count, outputs = weights.shape
    inverse = algebra.array("woodbury_inv", inverse)
    require_shape("woodbury_inv", inverse, MM=(count, count), MMD=(count, count, outputs))
    algebra.require("woodbury_inv", inverse, "finite")
    return [points, weights, inverse, _read_noise(algebra, noise, D=(outputs,))]


def _read_noise(algebra: Algebra, value: Any, **vector: tuple[int]) -> Any:
    noise = algebra.array("noise_variance", value)
    require_shape("noise_variance", noise, scalar=(), **vector)
    return algebra.require("noise_variance", noise, "finite and non-negative")


def _read_data(algebra: Algebra, X: Any, Y: Any, noise_variance: Any) -> tuple[Any, Any, Any]:
    points = algebra.require("X", require_points("X", algebra.array("X", X), "M"), "finite")
    outputs = _read_outputs(algebra, "Y", Y, len(points))
    return points, outputs, _read_noise(algebra, noise_variance, M=(len(points),))


def _read_outputs(algebra: Algebra, name: str, value: Any, points: int) -> Any:
    array = algebra.array(name, value)
    if array.ndim != 2 or len(array) != points or array.shape[1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; expected (M, D) with M = {points}. "
            f"For one output pass {name}[:, None]"
        )
    return algebra.require(name, array, "finite")


def _read_mean(algebra: Algebra, mean: Any, columns: int, outputs: int) -> Any:
    """Returns the trend (Q + 1, D), which is A with b as a last row, or None."""
    if mean is None:
        return None
    if not isinstance(mean, (tuple, list)) or len(mean) != 2:
        raise TypeError(
            f"mean is of type {type_name(mean)}; expected a pair (A, b), for x @ A + b. "
            "For a constant pass (None, b)"
        )
    b = require_shape("b of mean", algebra.array("b of mean", mean[1]), scalar=(), D=(outputs,))
    trend = algebra.xp.broadcast_to(b, (1, outputs))
    A = algebra.zeros(columns, outputs) if mean[0] is None else algebra.array("A of mean", mean[0])
    require_shape("A of mean", A, QD=(columns, outputs))
    return algebra.require("mean", algebra.xp.concatenate([A, trend]), "finite")


def _less_trend(outputs: Any, points: Any, trend: Any) -> Any:
    return outputs if trend is None else outputs - (points @ trend[:-1] + trend[-1])


def _singular_data(algebra: Algebra, noise: Any) -> str:
    least = algebra.values(noise).min()
    return f"the covariance of X is singular at noise_variance={least}; raise the noise"


def _shared_noise(algebra: Algebra, kern: Any, old: GpArrays) -> Any:
    """The GP's noise at new inputs, once its factor has shown that all its rows have that noise."""
    variances = (old.factor**2).sum(1)
    excess = variances - algebra.variances(kern, old.Z) - old.noise.reshape(-1, 1)
    return algebra.insist(
        abs(excess) <= 1000 * algebra.xp.finfo(variances.dtype).eps * variances,
        "this GP's rows do not all have its noise_variance; pass the new rows' noise_variance",
        old.noise.reshape(-1)[0],
    )
