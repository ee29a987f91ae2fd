"""A fitted GP in the form that predictions use, which is prepared once and then remembered."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from psistats.arrays import Array, Indices
from psistats.arrays.labels import Names
from psistats.covariances.base import Kernel, Spec
from psistats.covariances.mixtures import has_mixtures
from psistats.errors import ApproximationWarning, warn
from psistats.program.arguments import read_kernel
from psistats.rows import Rows
from psistats.system.locks import LOCK

_prepared: weakref.WeakKeyDictionary[Any, tuple[Any, "Process"]] = weakref.WeakKeyDictionary()
_serials = itertools.count()


class MixtureError(NamedTuple):
    """The largest changes (D,) in m(x) and v(x) that were seen when RBFs replaced the kernel."""

    mean: Array
    variance: Array


class _Joined(NamedTuple):
    """What an `Ensemble` derives from its processes. It must not refer to them, or to itself."""

    serials: list[int]
    noise: Array
    scale: Array | None
    trend: Array | None
    has_slope: bool
    cache: dict[type, Any]  # for `by_expansion`


class GpArrays(NamedTuple):
    """The arrays of a `Process`, their shapes or their gradients, with None for each that it lacks.

    The gradients treat the factor, the reductions and the inverses as independent arguments. With
    no factor, that for the reductions is counted with the inverses.
    """

    theta: Any = None
    Z: Any = None
    weights: Any = None
    noise: Any = None
    trend: Any = None
    factor: Any = None
    reductions: Any = None
    inverses: Any = None


@dataclass(eq=False)
class Process:
    """A GP whose output d is ``scale[d] (f_d(x) + noise) + [x, 1] @ trend[:, d]``.

    With L the ``factor`` and a = L⁻¹ k(Z, x), the function f_d has, at a certain input x,

        the mean      m(x) = k(x, Z) @ weights[:, d]
        the variance  v(x) = k(x, x) - aᵀ reductions[matrix_of[d]] a.

    In an exact GP, L Lᵀ = k(Z, Z) + noise I, and the reduction is I. In a sparse GP, L Lᵀ =
    k(Z, Z), and the reduction is I - S, where S is the posterior covariance of L⁻¹ f(Z). If only
    GPy's ``woodbury_inv`` is known, L is I and the reduction is that matrix. Its rounding error
    grows as the condition number of k(Z, Z), and that of a solve with L only as the square root.
    """

    kernel: Kernel  # a copy that nobody edits
    Z: Array  # (M, Q): the inducing or training inputs
    weights: Array  # (M, D): GPy's woodbury_vector
    factor: Array | None  # (M, M), lower triangular; None is the identity
    reductions: Array | None  # (K, M, M), symmetric; None is the identity
    noise: Array  # () or (D,): its variance
    pattern: Indices | None = None  # (D,): `matrix_of`, unless K is 1 or D
    trend: Array | None = None  # (Q + 1, D)
    scale: Array | None = None  # (D,)
    names: Names = None  # of the input columns
    known_inverses: Array | None = None  # `inverses`, if the caller has them already
    index_columns: tuple[int, ...] = ()  # input columns that select an output, and must be certain
    origin: Array | None = None  # (Q,): if given, x in all of the above is the input less this
    title: str = "model"  # what errors call it
    # If its kernel stands in for another, this turns a gradient for its theta into the other's.
    theta_vjp: Callable[[Array], Array] = np.asarray

    def __post_init__(self) -> None:
        self.points, self.outputs = self.weights.shape
        self.matrices = 1 if self.reductions is None else len(self.reductions)
        self.columns = self.Z.shape[1]
        self.spec, self.theta = self.kernel.flatten(self.columns)
        default = np.arange(self.outputs) % self.matrices
        self.matrix_of = np.asarray(default if self.pattern is None else self.pattern, np.int64)
        squared_scale = np.ones(self.outputs) if self.scale is None else self.scale**2
        self.output_noise = self.noise * squared_scale
        self.has_mixtures = has_mixtures(self.spec)
        self.mixtures: dict[float, Process] = {}  # its approximations by RBFs, by tolerance
        self.mixture_error: MixtureError | None = None  # set if it is such an approximation
        self.serial, self.last_joined = next(_serials), cast(_Joined | None, None)
        self.native_cache: dict[type, Any] = {}  # for `by_expansion`

    def _process(self) -> "Process":
        """`predict` reads our own GPs through this method, so it accepts a `Process` too."""
        return self

    @functools.cached_property
    def inverses(self) -> Array:
        """(K, M, M): L⁻ᵀ reductions L⁻¹, so that v(x) = k(x, x) - k(x, Z) inverse k(Z, x)."""
        if self.factor is None:
            return np.eye(self.points)[None] if self.reductions is None else self.reductions
        if self.known_inverses is not None:
            return self.known_inverses
        return unwhiten(self.factor, self.reductions)

    @functools.cached_property
    def rounding_factors(self) -> Array:
        """(M,): the largest diagonal of the `inverses` and (L Lᵀ)⁻¹, which magnifies rounding."""
        largest = np.abs(self.inverses.diagonal(0, 1, 2)).max(axis=0)
        if self.factor is None or self.reductions is None:
            return largest
        return np.maximum(largest, np.sum(self.whiten(np.eye(self.points)) ** 2, axis=0))

    def whiten(self, columns: Array, transposed: bool = False) -> Array:
        """Returns L⁻¹ columns, or L⁻ᵀ columns."""
        return columns if self.factor is None else solve(self.factor, columns, transposed)

    def sum_by_matrix(self, by_output: Array) -> Array:
        """Adds up the columns of (N, D) whose outputs share a reduction, which gives (N, K)."""
        return by_output @ np.eye(self.matrices)[self.matrix_of]


Member = tuple[Process, slice]  # a process, and where its outputs lie among the ensemble's


class Ensemble:
    """Independent processes on the same Q columns, whose D outputs lie side by side."""

    def __init__(self, processes: list[Process]) -> None:
        self.processes, self.columns = processes, processes[0].columns
        # Joining the arrays would be much of a small call, so the first process keeps the result.
        serials = [each.serial for each in processes]
        if (joined := processes[0].last_joined) is None or joined.serials != serials:
            origins = (each.origin for each in processes)
            if len({None if each is None else each.tobytes() for each in origins}) > 1:
                raise ValueError(
                    "a BoTorch model with a linear kernel under Normalize can share a list only "
                    "with others of the same offset; predict it alone, or in a ModelListGP"
                )
            noise = np.concatenate([each.output_noise for each in processes])
            self.outputs = len(noise)
            scale = self._joined([each.scale for each in processes], 1.0)
            trend = self._joined([each.trend for each in processes], 0.0, self.columns + 1)
            has_slope = trend is not None and bool(trend[:-1].any())
            joined = processes[0].last_joined = _Joined(serials, noise, scale, trend, has_slope, {})
        _, self.noise, self.scale, self.trend, self.has_slope, self.cache = joined
        self.outputs = len(self.noise)

    def require_certain_indices(self, rows: Rows) -> None:
        for process in self.processes:
            for column in process.index_columns:
                if rows.variance[..., column].any():
                    raise ValueError(
                        f"column {column} of this {process.title}'s inputs numbers its outputs; "
                        "pass a q with no variance in that column"
                    )

    def local(self, rows: Rows) -> Rows:
        """Returns the inputs as its processes measure them."""
        if (origin := self.processes[0].origin) is None:
            return rows
        if rows.probability is not None:
            raise ValueError(
                "a linear kernel under Normalize needs Gaussian inputs, not spike-and-slab"
            )
        return rows._replace(mean=rows.mean - origin)

    @functools.cached_property
    def members(self) -> list[Member]:
        edges = [0, *itertools.accumulate(each.outputs for each in self.processes)]
        spans = itertools.starmap(slice, itertools.pairwise(edges))
        return list(zip(self.processes, spans, strict=True))

    def _joined(self, parts: list[Array | None], absent: float, *rows: int) -> Array | None:
        if all(part is None for part in parts):
            return None
        joined = np.full((*rows, self.outputs), absent)
        for (_, span), part in zip(self.members, parts, strict=True):
            joined[..., span] = absent if part is None else part
        return joined


def prepare(
    owner: Any, state: Hashable, kern: Any, columns: int, build: Callable[[Kernel], Process]
) -> Process:
    """Returns ``build(kernel)``, cached for ``owner`` until ``state`` or ``kern`` changes."""
    kernel = kern if isinstance(kern, Kernel) else read_kernel(kern, columns, False)[0]
    key, kept = (state, kernel.contents(columns)), _prepared.get(owner)
    if kept and kept[0] == key:
        return kept[1]
    spec, theta = kernel.flatten(columns)
    process = build(kernel.with_theta(theta))
    if not _may_hold_owner(spec):
        _prepared[owner] = key, process
    return process


def _may_hold_owner(spec: Spec) -> bool:
    """A GPy kernel may refer to its model, which the cache would then keep alive for ever."""
    return spec.identity is not None or any(map(_may_hold_owner, spec.parts))


def is_stale(factor: Array, K: Callable[[Any], Array], Z: Any, remedy: str) -> bool:
    """Whether the factor is not that of ``K(Z)`` plus a noise. If so there is a warning.

    ``K`` is the function of the library that made the factor, so that it rounds in the same way.
    Both matrices are applied to one vector, which costs only M² operations.
    """
    # A GPy kernel keeps state while it is evaluated, and remembers its results by an array's id.
    with LOCK:
        covariance = K(np.array(Z))
    variances = np.einsum("ij,ij->i", factor, factor, dtype=float)
    deviations, noise = np.sqrt(variances), variances - np.diagonal(covariance)
    probe = np.cos(np.arange(len(factor))) / deviations
    residual = factor @ (probe @ factor) - covariance @ probe - noise * probe
    # scikit-learn may have worked in single precision.
    rounding = np.finfo(factor.dtype).eps ** 0.6
    is_close = np.abs(residual) <= rounding * deviations * np.sqrt(len(factor))
    if np.all(is_close & (noise >= -rounding * variances)):
        return False
    warn(
        "the kernel or the points of this GP have changed since it was fitted, and its weights and "
        f"inverse still belong to the old ones; {remedy}",
        ApproximationWarning,
    )
    return True


def solve(factor: Array, columns: Array, transposed: bool = False) -> Array:
    """Returns L⁻¹ columns, or L⁻ᵀ columns, for the lower triangular ``factor`` L."""
    from scipy.linalg import solve_triangular

    if not len(factor):  # Older versions of SciPy refuse that.
        return np.zeros(columns.shape)
    return solve_triangular(factor, columns, trans=int(transposed), lower=True, check_finite=False)


def unwhiten(factor: Array, reductions: Array | None) -> Array:
    """Returns L⁻ᵀ reductions L⁻¹, of shape (K, M, M)."""
    whitener = solve(factor, np.eye(len(factor)))
    if reductions is None:
        return np.ascontiguousarray(whitener.T @ whitener)[None]
    inverses = np.empty(reductions.shape)
    for inverse, reduction in zip(inverses, reductions, strict=True):
        inverse[:] = symmetric(whitener.T @ reduction @ whitener)
    return inverses


def symmetric(matrices: Array) -> Array:
    """Returns (A + Aᵀ) / 2 for each matrix A, in C order."""
    return np.ascontiguousarray((matrices + matrices.swapaxes(-1, -2)) / 2)


def stacked(woodbury_inv: Array) -> Array:
    """Turns GPy's layout, (M, M) or (M, M, K), into a symmetric copy (K, M, M)."""
    return symmetric(np.moveaxis(np.atleast_3d(woodbury_inv), 2, 0))
