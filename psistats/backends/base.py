"""What a backend computes: expectations of products of RBFs, forward and backward."""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends.batch import Arrays, Batch, Expectation, Targets
from psistats.errors import BackendError
from psistats.rows import Form, Rows
from psistats.system.memory import floats

Order = tuple[tuple[int, ...], ...]  # of a contraction, as numpy.einsum_path gives it
Terms = tuple[int, int]  # the number of a term in the left sum, and of one in the right


class Problem(NamedTuple):
    """``scale * weights[n, k] * E[k_left(x_n, z_i) k_right(x_n, z_j)]``, for unit-variance RBFs.

    The result is summed over n to (K, I, M), or kept as (N, I, M) if ``per_row``, where K must be
    1. I is M, or 1 if ``left`` is None, which stands for the constant 1 and so gives psi1.

    A lengthscale is infinite in a column that its kernel ignores; a column that both ignore is
    never read. Lengthscales stand in for precisions, which overflow at values that fits visit.
    """

    left: Array | None  # (Q,) lengthscales
    right: Array  # (Q,); the very same object as `left` makes the result symmetric
    scale: float
    Z: Array  # (M, Q)
    rows: Rows  # N >= 1
    weights: Array | None = None  # (N, K); None is one column of ones
    per_row: bool = False
    left_Z: Array | None = None  # (I, Q) in place of Z, only if the backend `takes_left_Z`
    # Each row's E[k_left] E[k_right] is subtracted. Only if the backend `takes_covariance`.
    is_covariance: bool = False

    @property
    def weight_columns(self) -> int:
        return 1 if self.weights is None else self.weights.shape[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the result, and of the upstream gradient."""
        points = self.Z.shape[0]
        slices = self.rows.mean.shape[0] if self.per_row else self.weight_columns
        left_points = points if self.left_Z is None else len(self.left_Z)
        return slices, 1 if self.left is None else left_points, points


class Sensitivities(NamedTuple):
    """The arrays that a backward pass adds its gradients to."""

    rows: Rows
    Z: Array
    weights: Array | None = None  # None skips this gradient
    left_Z: Array | None = None  # if the problem has one


class Settings(NamedTuple):
    """How to run. A backend ignores what does not apply to it; None leaves the choice to it."""

    threads: int | None = None
    memory_limit: int | None = None  # bytes of working memory
    block_rows: int | None = None
    device: int | None = None
    launch_threads: int | None = None  # CUDA threads a block; the built-in kernels use one warp
    launch_blocks: int | None = None  # the most in a grid
    orders: Mapping[str, Order] | None = None  # by einsum subscripts
    method: str | None = None  # one of the backend's `alternatives`, used wherever it applies
    pools_variance: bool | None = None  # rows share a variance, and only its summed gradient counts
    precision: str | None = None  # "mixed" allows an error of 1e-6 of the largest covariance


class Footprint(NamedTuple):
    """The working memory of one pass, as planned and at the very least."""

    block_rows: int
    threads: int
    host_bytes: int
    least_host_bytes: int
    device_bytes: int = 0
    least_device_bytes: int = 0

    def plus(self, size: int, on_device: bool) -> "Footprint":
        """Adds ``size`` bytes, both to what is planned and to the least."""
        side = "device_bytes" if on_device else "host_bytes"
        return self._replace(**{key: getattr(self, key) + size for key in (side, f"least_{side}")})

    @classmethod
    def largest(cls, footprints: Iterable["Footprint"]) -> "Footprint":
        """The maximum of each field, which is what passes need that run one after another."""
        return cls(*map(max, zip(cls(0, 1, 0, 0), cls(0, 1, 0, 0), *footprints, strict=True)))


class NoGpuError(BackendError):
    """A GPU backend's library, driver or device is absent, as on most machines."""


class BusyGpuError(BackendError):
    """A GPU is full or taken, so starting it may work later."""


class Backend(abc.ABC):
    """Computes `Problem`. It keeps no state between calls, and any thread may call it.

    The program computes only through the ``_many`` methods. By default they take an expectation
    apart into problems; a backend that can share work between those overrides them.

    The constructor takes no arguments, and raises `BackendError` if the backend cannot work here.
    Only the built-in GPU backends are ever given device arrays: packed ones, for all that has N
    rows, for Z and for the upstream gradient. Their result is then a device array too.
    """

    name: str
    forms: frozenset[Form] = frozenset(Form)
    takes_left_Z = False  # or else two sets of points come stacked, at up to four times the cost
    takes_covariance = False  # or else the best backend on the host computes those problems

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass with arithmetic of its own may never have heard of covariances.
        if "takes_covariance" not in vars(cls) and {"forward", "forward_many"} & vars(cls).keys():
            cls.takes_covariance = False

    @abc.abstractmethod
    def forward(self, problem: Problem, settings: Settings) -> Array:
        """A new array of ``problem.shape``."""

    @abc.abstractmethod
    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        """Add the gradients of ``sum(upstream * forward(problem))`` to ``into``.

        Returns (2 Q + 1,): the gradients for the logarithms of ``left`` and of ``right``, then for
        ``scale``. Of a symmetric problem's two lengthscale gradients only the sum is defined.
        """

    @abc.abstractmethod
    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        """The memory that a pass would use, found without computing or raising for the limit."""

    def forward_many(self, batch: Batch, arrays: Arrays, settings: Settings) -> list[Array]:
        """A new array for each of the expectations that ``batch.fill(arrays)`` gives."""
        rows, expectations = batch.fill(arrays)
        totals = []
        settings, _ = self._reserve_copies(rows, expectations, settings)
        for expectation in expectations:
            total: Any = None
            for _, problem in self._problems(rows, expectation, batch.is_covariance):
                value = self.forward(problem, settings)
                if problem.shape != expectation.shape(len(rows.mean)):
                    value = np.ascontiguousarray(value[_corner(expectation)])
                if _is_mirrored(expectation, problem):
                    value = value + value.swapaxes(1, 2)
                total = value if total is None else total + value
            totals.append(total)
        return totals

    def backward_many(
        self, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets, settings: Settings
    ) -> None:
        """Add the gradients of the sum of ``sum(upstream * value)`` to ``into``.

        That is laid out as ``arrays``, with None for each gradient that is not wanted. The gradient
        for lengths is for their logarithms.
        """
        (rows, expectations), (drows, all_targets) = batch.fill(arrays), batch.fill(into)
        settings, _ = self._reserve_copies(rows, expectations, settings)
        drows = Rows._make(
            np.zeros(array.shape) if target is None and array is not None else target
            for array, target in zip(rows, drows, strict=True)
        )
        for expectation, given, targets in zip(expectations, upstreams, all_targets, strict=True):
            for terms, problem in self._problems(rows, expectation, batch.is_covariance):
                upstream, dZ = given, np.zeros(problem.Z.shape)
                dleft_Z = None if problem.left_Z is None else np.zeros(problem.left_Z.shape)
                if problem.shape != given.shape:
                    upstream = np.zeros(problem.shape)
                    upstream[_corner(expectation)] = given
                if _is_mirrored(expectation, problem):
                    upstream = given + given.swapaxes(1, 2)
                sensitivities = Sensitivities(drows, dZ, targets.weights, dleft_Z)
                parameters = self.backward(problem, upstream, sensitivities, settings)
                add_parameters(expectation, terms, parameters, targets)
                _add_points(expectation, sensitivities, targets)

    def single_pass_many(
        self, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets, settings: Settings
    ) -> list[Array]:
        """`backward_many`, which also returns what `forward_many` would."""
        self.backward_many(batch, arrays, upstreams, into, settings)
        return self.forward_many(batch, arrays, settings)

    def methods(self, batch: Batch, arrays: Arrays, settings: Settings) -> list[str]:
        """The names of the methods that it would use, if it has a choice. `plan` shows them."""
        return []

    def footprint_many(
        self, batch: Batch, arrays: Arrays, backward: bool, settings: Settings
    ) -> Footprint:
        """The memory that a pass would use. Of the weights it may read only the shapes."""
        rows, expectations = batch.fill(arrays)
        settings, copies = self._reserve_copies(rows, expectations, settings)
        largest = Footprint.largest(
            self.footprint(problem, backward, settings)
            for expectation in expectations
            for _, problem in self._problems(rows, expectation, batch.is_covariance)
        )
        return largest.plus(copies, on_device=False)

    def _reserve_copies(
        self, rows: Rows, expectations: Sequence[Expectation], settings: Settings
    ) -> tuple[Settings, int]:
        """Takes the bytes for adding up the problems' results off the limit, and returns them."""
        copies = 0
        for expectation in expectations:
            (_, first), *others = itertools.islice(self._problems(rows, expectation), 2)
            if others or first.Z is not expectation.right.Z:
                copies = max(copies, 3 * floats(math.prod(first.shape)))
        limit = settings.memory_limit and max(1, settings.memory_limit - copies)
        return settings._replace(memory_limit=limit), copies

    def _problems(
        self, rows: Rows, expectation: Expectation, is_covariance: bool = False
    ) -> Iterator[tuple[Terms, Problem]]:
        """One problem for each pair of terms. A symmetric sum gives each pair in only one order."""
        left, right = expectation.left, expectation.right
        weights, per_row = expectation.weights, expectation.per_row
        Z, left_Z = right.Z, None if not left or left.Z is right.Z else left.Z
        if left_Z is not None and not self.takes_left_Z:
            Z, left_Z = np.concatenate([left_Z, Z]), None
        lengths = list(right.lengths)
        left_lengths = lengths if left is right else list(left.lengths) if left else [None]
        for t, u in itertools.product(range(len(left_lengths)), range(len(lengths))):
            if left is not right or t <= u:
                scale = float(right.scales[u] * (left.scales[t] if left else 1))
                sides = left_lengths[t], lengths[u]
                problem = Problem(*sides, scale, Z, rows, weights, per_row, left_Z, is_covariance)
                yield (t, u), problem

    def verify(self, device: int | None = None) -> None:  # noqa: B027, as it is optional
        """Do any starting up that the constructor put off. Raises `BackendError` if it fails."""

    def describe(self) -> str:
        """One line on what the backend runs on."""
        return self.name

    def alternatives(self) -> dict[str, list[Any]]:
        """The values worth timing, for each field of `Settings` that affects speed."""
        return {}


def _is_mirrored(expectation: Expectation, problem: Problem) -> bool:
    """Whether the problem also stands for its two terms swapped."""
    return expectation.left is expectation.right and problem.left is not problem.right


def _corner(expectation: Expectation) -> tuple[slice, ...]:
    """The part of the result for stacked points that pairs the left points with the right."""
    _, left_points, points = expectation.shape(0)
    return np.s_[:, :left_points, -points:]


def add_parameters(given: Expectation, terms: Terms, found: Array, into: Expectation) -> None:
    """Add what `Backend.backward` returns for a pair of terms to the two sums' gradients."""
    scales = given.left.scales[terms[0]] if given.left else 1.0, given.right.scales[terms[1]]
    for side, dsum in enumerate((into.left, into.right)):
        if dsum and dsum.scales is not None:
            dsum.scales[terms[side]] += found[-1] * scales[1 - side]
        if dsum and dsum.lengths is not None:
            dsum.lengths[terms[side]] += found[:-1].reshape(2, -1)[side]


def _add_points(given: Expectation, found: Sensitivities, into: Expectation) -> None:
    """Add one problem's gradients for the points, which may be stacked, to the two sums'."""
    dleft_Z = found.left_Z
    if given.left and len(found.Z) > len(given.right.Z):
        dleft_Z = found.Z[: len(given.left.Z)]
    for dsum, dZ in (into.left, dleft_Z), (into.right, found.Z[-len(given.right.Z) :]):
        if dsum and dsum.Z is not None and dZ is not None:
            dsum.Z[...] += dZ
