"""What one would run on the same GPU without psistats. Each side waits for its results."""

from typing import Any

import numpy as np

from benchmarks.handwritten import in_torch
from benchmarks.harness import Data
from benchmarks.sides import Run


def plain_torch(data: Data, block_rows: int, device: str) -> Run:
    import torch

    with torch.device(device):
        run = in_torch(data, block_rows)

    def finished() -> Any:
        results = run()
        results[-1][-1, -1].item()
        return results

    return finished


def plain_cupy(data: Data, block_rows: int) -> Run:
    """For Gaussian inputs, as in `benchmarks.handwritten`, but differentiated by hand."""
    import cupy as xp

    identity, (left, right) = np.eye(len(data.Z)), np.triu_indices(len(data.Z))
    places = np.zeros(identity.shape, dtype=int)
    places[left, right] = places[right, left] = np.arange(len(left))
    folded = np.bincount(places.ravel(), data.upstream[2].ravel())
    halves, steps = (identity[left] + identity[right]) / 2, identity[left] - identity[right]
    given = data.lengthscale, data.Z, *data.rows, *data.upstream[:2], folded, halves, steps, places
    length, Z, mean, spread, dpsi0, dpsi1, folded, halves, steps, places = map(xp.asarray, given)
    blocks = [slice(start, start + block_rows) for start in range(0, len(mean), block_rows)]
    height = data.variance

    def run() -> Any:
        z, m, s = Z / length, mean / length, spread / length**2
        gaps = steps @ z
        first = _Exponentials(xp, 1, z, 0 * z[:, 0])
        second = _Exponentials(xp, 2, halves @ z, -(gaps**2).sum(1) / 4)
        psi1 = height * xp.concatenate([first.values(m[each], s[each]) for each in blocks])
        pairs = height**2 * sum(second.values(m[each], s[each]).sum(0) for each in blocks)

        drows = [
            first.vjp(m[each], s[each], height * dpsi1[each])
            + second.vjp(m[each], s[each], height**2 * folded)
            for each in blocks
        ]
        dm, ds = xp.concatenate(drows, 1)
        dz = first.dcentres() + halves.T @ second.dcentres()
        dz -= steps.T @ (second.dcolumns[:, 1:2] * gaps) / 2
        dlength = -((dz * z).sum(0) + (dm * m + 2 * ds * s).sum(0)) / length
        gradients = dlength, dz / length, dm / length, ds / length**2
        values = xp.full(len(m), height), psi1, pairs[places]
        dheight = dpsi0.sum() + ((dpsi1 * psi1).sum() + 2 * folded @ pairs) / height
        return *values, dheight.item(), *gradients

    return run


class _Exponentials:
    """E exp(constant - order |x - centre|² / 2), as the exponential of one matrix product."""

    def __init__(self, xp: Any, order: int, centres: Any, constants: Any) -> None:
        self._xp, self._order, self._centres = xp, order, centres
        shared = constants[:, None]
        self._columns = xp.concatenate([xp.ones_like(shared), shared, centres, centres**2], 1)
        self.dcolumns = xp.zeros_like(self._columns)

    def _rows(self, mean: Any, spread: Any) -> tuple[Any, Any]:
        xp, precision = self._xp, self._order / (1 + self._order * spread)
        own = (xp.log(precision / self._order) - precision * mean**2).sum(1)[:, None] / 2
        parts = [own, xp.ones_like(own), precision * mean, -precision / 2]
        return xp.concatenate(parts, 1), precision

    def values(self, mean: Any, spread: Any) -> Any:
        return self._xp.exp(self._rows(mean, spread)[0] @ self._columns.T)

    def vjp(self, mean: Any, spread: Any, upstream: Any) -> Any:
        """The gradients for both, stacked. ``upstream`` is by row and centre, or by centre."""
        (rows, precision), values = self._rows(mean, spread), self.values(mean, spread)
        values, weights = (
            (values, upstream[:, None]) if upstream.ndim == 1 else (values * upstream, 1)
        )
        self.dcolumns += weights * (values.T @ rows)
        drows = values @ (weights * self._columns)
        down, (dlinear, dsquare) = drows[:, :1], self._xp.split(drows[:, 2:], 2, 1)
        dprecision = (down * (1 / precision - mean**2) - dsquare) / 2 + dlinear * mean
        return self._xp.stack([precision * (dlinear - down * mean), -(precision**2) * dprecision])

    def dcentres(self) -> Any:
        dlinear, dsquare = self._xp.split(self.dcolumns[:, 2:], 2, 1)
        return dlinear + 2 * self._centres * dsquare


def gpys_cuda_kernel(data: Data) -> Run:
    import GPy
    import pycuda.autoprimaryctx  # noqa: F401
    from GPy.core.parameterization.variational import NormalPosterior
    from GPy.kern.src.psi_comp import rbf_psi_gpucomp

    kern = GPy.kern.RBF(data.Z.shape[1], data.variance, data.lengthscale, ARD=True)
    psicomp, q = rbf_psi_gpucomp.PSICOMP_RBF_GPU(), NormalPosterior(*data.rows)

    # The public methods fall back to the CPU on any error, which would then be timed as the GPU.
    def run() -> Any:
        Z = data.Z.copy()  # which no cache knows
        return (
            *psicomp._psicomputations(kern, Z, q),
            *psicomp._psiDerivativecomputations(kern, *data.upstream, Z, q),
        )

    return run
