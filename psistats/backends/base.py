"""What a backend computes: expectations of products of RBFs, forward and backward."""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends.batch import Batch, Expectation
from psistats.errors import BackendError
from psistats.rows import Form, Rows

DEFAULT_MEMORY_LIMIT = 256 * 2**20

Order = tuple[tuple[int, ...], ...]  # of a contraction, as numpy.einsum_path gives it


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

    @property
    def weight_columns(self) -> int:
        return 1 if self.weights is None else self.weights.shape[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the result, and of the upstream gradient."""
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


class Footprint(NamedTuple):
    """The working memory of one pass, as planned and at the very least."""

    block_rows: int
    threads: int
    host_bytes: int
    least_host_bytes: int
    device_bytes: int = 0
    least_device_bytes: int = 0

    def plus(self, size: int, on_device: bool) -> "Footprint":
        """With that many bytes more, both as planned and at the least."""
        names = [name for name in self._fields if ("device" if on_device else "host") in name]
        return self._replace(**{name: getattr(self, name) + size for name in names})

    @classmethod
    def largest(cls, footprints: Iterable["Footprint"]) -> "Footprint":
        """Field by field, for passes that run one after another."""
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

    def forward_many(
        self, batch: Batch, arrays: Sequence[Array], settings: Settings
    ) -> list[Array]:
        """A new array for each of the expectations that ``batch.fill(arrays)`` gives."""
        rows, expectations = batch.fill(arrays)
        totals = []
        settings = self._less_copies(rows, expectations, settings)[0]
        for expectation in expectations:
            total: Any = None
            for _, _, problem in self._problems(rows, expectation):
                value = self.forward(problem, settings)
                if problem.shape != expectation.shape(len(rows.mean)):
                    value = np.ascontiguousarray(value[_corner(expectation)])
                if _is_mirrored(expectation, problem):
                    value = value + value.swapaxes(1, 2)
                total = value if total is None else total + value
            totals.append(total)
        return totals

    def backward_many(
        self,
        batch: Batch,
        arrays: Sequence[Array],
        upstreams: Sequence[Array],
        into: Sequence[Array | None],
        settings: Settings,
    ) -> None:
        """Add the gradients of the sum of ``sum(upstream * value)`` to ``into``.

        That is laid out as ``arrays``, with None for each gradient that is not wanted. The gradient
        for lengths is for their logarithms.
        """
        (rows, expectations), (drows, all_targets) = batch.fill(arrays), batch.fill(into)
        settings = self._less_copies(rows, expectations, settings)[0]
        drows = Rows._make(
            np.zeros(array.shape) if target is None and array is not None else target
            for array, target in zip(rows, drows, strict=True)
        )
        for expectation, given, targets in zip(expectations, upstreams, all_targets, strict=True):
            for *terms, problem in self._problems(rows, expectation):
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
        self,
        batch: Batch,
        arrays: Sequence[Array],
        upstreams: Sequence[Array],
        into: Sequence[Array | None],
        settings: Settings,
    ) -> list[Array]:
        """`backward_many`, which also returns what `forward_many` would."""
        self.backward_many(batch, arrays, upstreams, into, settings)
        return self.forward_many(batch, arrays, settings)

    def methods(self, batch: Batch, arrays: Sequence[Array], settings: Settings) -> list[str]:
        """For `plan`: how it would compute the batch, if it has more than one way."""
        return []

    def footprint_many(
        self, batch: Batch, arrays: Sequence[Array], backward: bool, settings: Settings
    ) -> Footprint:
        """The memory that a pass would use. Of the weights it may read only the shapes."""
        rows, expectations = batch.fill(arrays)
        settings, copies = self._less_copies(rows, expectations, settings)
        largest = Footprint.largest(
            self.footprint(problem, backward, settings)
            for expectation in expectations
            for _, _, problem in self._problems(rows, expectation)
        )
        return largest.plus(copies, on_device=False)

    def _less_copies(
        self, rows: Rows, expectations: Sequence[Expectation], settings: Settings
    ) -> tuple[Settings, int]:
        """The settings for each problem, and the bytes that joining their results takes."""
        copies = 0
        for expectation in expectations:
            (_, _, first), *others = itertools.islice(self._problems(rows, expectation), 2)
            if others or first.Z is not expectation.right.Z:
                copies = max(copies, 3 * 8 * math.prod(first.shape))
        limit = settings.memory_limit and max(1, settings.memory_limit - copies)
        return settings._replace(memory_limit=limit), copies

    def _problems(self, rows: Rows, expectation: Expectation) -> Iterator[tuple[int, int, Problem]]:
        """Each pair of terms, with their numbers. Of a symmetric sum only one order is taken."""
        left, right, weights, per_row = expectation
        Z, left_Z = right.Z, None if not left or left.Z is right.Z else left.Z
        if left_Z is not None and not self.takes_left_Z:
            Z, left_Z = np.concatenate([left_Z, Z]), None
        lengths = list(right.lengths)
        left_lengths = lengths if left is right else list(left.lengths) if left else [None]
        for t, u in itertools.product(range(len(left_lengths)), range(len(lengths))):
            if left is not right or t <= u:
                scale = float(right.scales[u] * (left.scales[t] if left else 1))
                yield (
                    t,
                    u,
                    Problem(left_lengths[t], lengths[u], scale, Z, rows, weights, per_row, left_Z),
                )

    def verify(self, device: int | None = None) -> None:  # noqa: B027, for most have none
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
    """Where the result lies in that for stacked points."""
    _, left_points, points = expectation.shape(0)
    return np.s_[:, :left_points, -points:]


def add_parameters(given: Expectation, terms: list[int], found: Array, into: Expectation) -> None:
    """Add what `Backend.backward` returns for a pair of terms to the two sums' gradients."""
    scales = given.left.scales[terms[0]] if given.left else 1.0, given.right.scales[terms[1]]
    for side, dsum in enumerate(into[:2]):
        if dsum and dsum.scales is not None:
            dsum.scales[terms[side]] += found[-1] * scales[1 - side]
        if dsum and dsum.lengths is not None:
            dsum.lengths[terms[side]] += found[:-1].reshape(2, -1)[side]


def _add_points(given: Expectation, found: Sensitivities, into: Expectation) -> None:
    """Add one problem's gradients for the points, which may be stacked, to the two sums'."""
    dleft_Z = found.left_Z
    if given.left and len(found.Z) > len(given.right.Z):
        dleft_Z = found.Z[: len(given.left.Z)]
    for dsum, dZ in zip(into[:2], (dleft_Z, found.Z[-len(given.right.Z) :]), strict=True):
        if dsum and dsum.Z is not None and dZ is not None:
            dsum.Z[...] += dZ
