"""The RBF statistics as a function of arrays alone, for the PyTorch and JAX operations."""

from collections.abc import Sequence
from typing import Any

from psistats.covariances.kernels import RBF
from psistats.inputs import Gaussian, SpikeAndSlab
from psistats.program.arguments import SUMMED, Arguments, Gradients, read_arguments, read_upstream
from psistats.psicomp import PSICOMP

NAMES = ("variance", "lengthscale", "Z", "mean", "input_variance", "binary_prob", "weights")
NO_SECOND_DERIVATIVES = (
    "psistats' rbf has first derivatives in reverse mode only: second derivatives and "
    "forward-mode differentiation are not supported"
)
_ALL = frozenset(Gradients._fields)


def full_shapes(arrays: Sequence[Any]) -> list[tuple[int, ...]]:
    """Check the arguments, in the order of `NAMES`, and give their shapes once broadcast."""
    for name, array in zip(NAMES[2:4], arrays[2:4], strict=True):
        if len(array.shape) != 2:
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}; expected a matrix with Q columns"
            )
    points, (count, columns) = arrays[2].shape[0], arrays[3].shape
    per_entry = [(count, columns), (columns,), ()]
    allowed: list[Sequence[tuple[int, ...]]] = [
        [(1,), ()],
        [(columns,), (1,), ()],
        [(points, columns)],
        [(count, columns)],
        per_entry,
        per_entry,
        [(count,)],
    ]
    for name, array, shapes in zip(NAMES, arrays, allowed, strict=True):
        if array is not None and tuple(array.shape) not in shapes:
            expected = " or ".join(map(str, shapes))
            raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {expected}")
    return [shapes[0] for shapes in allowed]


def values(psicomp: PSICOMP, arrays: Sequence[Any]) -> list[Any]:
    """psi0 (N,), psi1 (N, 1, M) and psi2 (1, M, M), for arrays of their `full_shapes`."""
    arguments = _arguments(*arrays)
    return list(psicomp._program(arguments, SUMMED).forward(arguments)[0])


def gradients(psicomp: PSICOMP, arrays: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
    """theta (1 + Q,), then the gradient of each array from Z on that is not None."""
    arguments = _arguments(*arrays)
    statistics, outputs = read_upstream(arguments, *upstream)
    found = psicomp._program(arguments, outputs).backward(arguments, statistics, _ALL)
    return [gradient for gradient in found if gradient is not None]


def by_argument(results: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """What `gradients` gave, as one gradient for each of ``arrays``, in its shape."""
    parts = iter([results[0][:1], results[0][1:], *results[1:]])
    return [None if array is None else next(parts).reshape(array.shape) for array in arrays]


def _arguments(
    variance: Any, lengthscale: Any, Z: Any, mean: Any, spread: Any, on: Any, weights: Any
) -> Arguments:
    q = Gaussian(mean, spread) if on is None else SpikeAndSlab(mean, spread, on)
    return read_arguments(RBF(variance, lengthscale), Z, q, weights)[0]
