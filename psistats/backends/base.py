"""What a backend computes: one expectation of two RBFs, forward and backward."""

import abc
from collections.abc import Mapping
from typing import NamedTuple

from psistats.arrays import Array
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

    @property
    def weight_columns(self) -> int:
        return 1 if self.weights is None else self.weights.shape[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the result, and of the upstream gradient."""
        points = self.Z.shape[0]
        slices = self.rows.mean.shape[0] if self.per_row else self.weight_columns
        return slices, 1 if self.left is None else points, points


class Sensitivities(NamedTuple):
    """The arrays that a backward pass adds its gradients to."""

    rows: Rows
    Z: Array
    weights: Array | None = None  # None skips this gradient


class Settings(NamedTuple):
    """How to run. A backend ignores what does not apply to it; None leaves the choice to it."""

    threads: int | None = None
    memory_limit: int | None = None  # bytes of working memory
    block_rows: int | None = None
    device: int | None = None
    launch_threads: int | None = None  # CUDA threads a block; the built-in kernels use one warp
    launch_blocks: int | None = None  # the most in a grid
    orders: Mapping[str, Order] | None = None  # by einsum subscripts


class Footprint(NamedTuple):
    """The working memory of one pass, as planned and at the very least."""

    block_rows: int
    threads: int
    host_bytes: int
    least_host_bytes: int
    device_bytes: int = 0
    least_device_bytes: int = 0


class NoGpuError(BackendError):
    """A GPU backend's library, driver or device is absent, as on most machines."""


class Backend(abc.ABC):
    """Computes `Problem`. It keeps no state between calls, and any thread may call it.

    The constructor takes no arguments, and raises `BackendError` if the backend cannot work here.
    Only the built-in GPU backends are ever given device arrays: packed ones, for all that has N
    rows and for the upstream gradient. Their result is then a device array too.
    """

    name: str
    forms: frozenset[Form] = frozenset(Form)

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

    def verify(self, device: int | None = None) -> None:  # noqa: B027, for most have none
        """Do any starting up that the constructor put off. Raises `BackendError` if it fails."""

    def describe(self) -> str:
        """One line on what the backend runs on."""
        return self.name

    def alternatives(self) -> dict[str, list[int]]:
        """The values worth timing, for each field of `Settings` that affects speed."""
        return {}
