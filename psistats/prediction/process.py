"""A fitted GP in the form that predictions use, which is prepared once and then remembered."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.arrays.labels import Names
from psistats.covariances.base import Kernel, Spec
from psistats.covariances.mixtures import has_mixtures
from psistats.errors import ApproximationWarning, warn
from psistats.program.arguments import read_kernel
from psistats.system.locks import LOCK

_prepared: weakref.WeakKeyDictionary[Any, tuple[Hashable, "Process"]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Process:
    """Output d is ``scale[d] f(x) + [x, 1] @ trend[:, d]``, where f has, at a certain input,

        the mean      k(x, Z) @ weights[:, d]
        the variance  k(x, x) - aᵀ cores[pattern[d]] a,  with  factor a = k(Z, x).

    Solving with the factor loses only the square root of what an explicit inverse would.
    """

    kernel: Kernel  # a copy that nobody edits
    Z: Array  # (M, Q)
    weights: Array  # (M, D)
    factor: Array | None  # (M, M), lower triangular; None is the identity
    cores: Array | None  # (K, M, M), symmetric; None is the identity
    noise: Array  # () or (D,), before the scale
    pattern: Indices | None = None  # (D,); by default one matrix for all outputs, or one for each
    trend: Array | None = None  # (Q + 1, D)
    scale: Array | None = None  # (D,)
    names: Names = None
    known_inverses: Array | None = None  # `inverses`, if they are at hand
    index_columns: tuple[int, ...] = ()  # which number the outputs, and so must be certain
    title: str = "model"  # for errors

    def __post_init__(self) -> None:
        self.points, self.outputs = self.weights.shape
        self.matrices = 1 if self.cores is None else len(self.cores)
        self.spec = self.kernel.flatten(self.Z.shape[1])[0]
        default = np.arange(self.outputs) % self.matrices
        self.matrix_of = np.asarray(default if self.pattern is None else self.pattern, np.int64)
        gain = np.ones(self.outputs) if self.scale is None else self.scale**2
        self.output_noise = self.noise * gain
        self.has_mixtures = has_mixtures(self.spec)
        self.stand_ins: dict[float, Process] = {}  # by tolerance
        self.departure: Array | None = None  # (2, D): of a stand-in's mean and variance, at most
        self.memo: dict[Any, Any] = {}  # the native route's

    def _process(self) -> "Process":
        """It may stand wherever a GP does."""
        return self

    @functools.cached_property
    def inverses(self) -> Array:
        """(K, M, M): the cores with the factor multiplied in."""
        if self.factor is None:
            return np.eye(self.points)[None] if self.cores is None else self.cores
        if self.known_inverses is not None:
            return self.known_inverses
        return unwhiten(self.factor, self.cores)

    @functools.cached_property
    def sizes(self) -> Array:
        """(M,): how much the explicit inverses magnify the rounding at each point."""
        sizes = np.abs(self.inverses.diagonal(0, 1, 2)).max(axis=0)
        if self.factor is None or self.cores is None:
            return sizes
        return np.maximum(sizes, np.sum(self.whiten(np.eye(self.points)) ** 2, axis=0))

    def whiten(self, columns: Array, transposed: bool = False) -> Array:
        """``factor⁻¹ columns``, or the same with its transpose."""
        return columns if self.factor is None else solve(self.factor, columns, transposed)


Member = tuple[Process, slice]  # with the place of its outputs


class Ensemble:
    """Independent processes on the same Q columns, whose D outputs lie side by side."""

    def __init__(self, processes: list[Process]) -> None:
        self.processes, self.columns = processes, processes[0].Z.shape[1]
        if len(processes) == 1:  # a step of a small model would notice the joining
            (only,) = processes
            self.outputs, self.noise = only.outputs, only.output_noise
            self.scale, self.trend = only.scale, only.trend
            return
        self.noise = np.concatenate([each.output_noise for each in processes])
        self.outputs = len(self.noise)
        self.scale = self._joined([each.scale for each in processes], 1.0)
        self.trend = self._joined([each.trend for each in processes], 0.0, self.columns + 1)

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
    """``build(kernel)``, or what it gave for this owner while ``state`` and ``kern`` were the same.

    ``state`` may hold the ids of objects that the process keeps alive.
    """
    kernel = read_kernel(kern, columns, False)[0]
    spec, theta = kernel.flatten(columns)
    key, kept = (state, spec, theta.tobytes()), _prepared.get(owner)
    if kept and kept[0] == key:
        return kept[1]
    process = build(kernel.with_theta(theta))
    if not _may_hold_owner(spec):
        _prepared[owner] = key, process
    return process


def _may_hold_owner(spec: Spec) -> bool:
    """Another library's own kernel object may, and neither would then ever be freed."""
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
    """``factor⁻¹ columns`` for a lower triangle, or the same with its transpose."""
    from scipy.linalg import solve_triangular

    return solve_triangular(factor, columns, trans=int(transposed), lower=True, check_finite=False)


def unwhiten(factor: Array, cores: Array | None) -> Array:
    """(K, M, M): ``factor⁻ᵀ cores factor⁻¹``."""
    whitener = solve(factor, np.eye(len(factor)))
    if cores is None:
        return np.ascontiguousarray(whitener.T @ whitener)[None]
    inverses = np.empty(cores.shape)
    for inverse, core in zip(inverses, cores, strict=True):
        inverse[:] = symmetric(whitener.T @ core @ whitener)
    return inverses


def symmetric(matrices: Array) -> Array:
    """The symmetric part of each, in C order."""
    return np.ascontiguousarray((matrices + matrices.swapaxes(-1, -2)) / 2)


def stacked(woodbury_inv: Array) -> Array:
    """A symmetric copy (K, M, M), from (M, M) or (M, M, K)."""
    return symmetric(np.moveaxis(np.atleast_3d(woodbury_inv), 2, 0))
