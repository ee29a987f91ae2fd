"""The calls of psistats that are timed on a GPU. On ``numpy`` each is its own reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import psistats as ps
from benchmarks.harness import Data
from benchmarks.sides import Run
from psistats import backends


class Place(NamedTuple):
    """A backend, and where its arrays lie."""

    backend: str
    put: Callable[[np.ndarray], Any] | None = None  # onto the device

    def arrays(self, given: tuple[np.ndarray, ...]) -> tuple[Any, ...]:
        return tuple(map(self.put, given)) if self.put else given


def on_device(backend: str) -> Place:
    """With psistats's own device arrays, which need no other library."""

    def put(array: np.ndarray) -> Any:
        with (gpu := backends.load(backend).gpu(None)).session():
            return gpu.packed(array)

    return Place(backend, put)


def in_cupy(backend: str) -> Place:
    def put(array: np.ndarray) -> Any:
        import cupy

        return cupy.asarray(array)

    return Place(backend, put)


def _inputs(place: Place, data: Data) -> Any:
    kind = ps.SpikeAndSlab if len(data.rows) == 3 else ps.Gaussian
    return (ps.FullGaussian if data.rows[1].ndim == 3 else kind)(*place.arrays(data.rows))


def both_calls(
    place: Place, data: Data, plus: Any = None, wanted: Any = None, precision: str = "double"
) -> Run:
    kern, q = ps.RBF(data.variance, data.lengthscale), _inputs(place, data)
    kern, upstream = kern + plus if plus else kern, place.arrays(data.upstream)
    psicomp = ps.PSICOMP(
        place.backend, cache=False, GPU_direct=bool(place.put), precision=precision
    )
    return lambda: (
        *psicomp.psicomputations(kern, data.Z, q),
        *psicomp.psiDerivativecomputations(kern, *upstream, data.Z, q, wanted=wanted),
    )


def full_gaussian(place: Place, data: Data) -> Run:
    mean, variance = data.rows
    covariance = variance[:, None] * np.eye(mean.shape[1]) + 0.05
    return both_calls(place, data._replace(rows=(mean, covariance)))


def cross_psi2(place: Place, data: Data) -> Run:
    sides = ps.RBF(data.variance, data.lengthscale), data.Z, ps.RBF(0.5, 3.0), -data.Z[::2]
    q = _inputs(place, data)
    return lambda: [ps.cross_psi2(*sides, q, place.backend)]


def covariance(place: Place, data: Data) -> Run:
    kern, q = ps.RBF(data.variance, data.lengthscale), _inputs(place, data)
    return lambda: [ps.psi_covariance(kern, data.Z, q, place.backend)]


def model(place: Place, data: Data) -> Run:
    """One evaluation of a Bayesian GPLVM with M outputs."""
    from psistats.models import BayesianGPLVM

    (mean, variance), kern = data.rows, ps.RBF(data.variance, data.lengthscale)
    options = {"X": mean, "X_variance": variance, "Z": data.Z, "backend": place.backend}
    gplvm = BayesianGPLVM(data.upstream[1], mean.shape[1], kernel=kern, **options)

    def run() -> Any:
        gplvm.trigger_update()
        return gplvm.log_likelihood(), gplvm.gradient

    return run


def through_torch(backend: str, data: Data, device: str) -> Run:
    import torch

    from psistats.torch import rbf

    options = {"dtype": torch.float64, "device": device}
    given = [torch.tensor(each, requires_grad=True, **options) for each in (*data[:3], *data.rows)]
    upstream = [torch.tensor(each, **options) for each in data.upstream]

    def run() -> Any:
        values = rbf(*given, backend=backend)
        dvariance, *gradients = torch.autograd.grad(values, given, upstream)
        return *values, dvariance.item(), *gradients

    return run
