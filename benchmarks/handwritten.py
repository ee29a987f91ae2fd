"""The fastest JAX and PyTorch versions that we could write.

Both use one triangle and take the rows in blocks, recomputing each in the backward pass. The
Gaussian exponent is one matrix product of expanded squares: less stable than ours, but fastest.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.harness import Data
from benchmarks.sides import Run, jax_side, jit_both


def _point_terms(lengthscale: Any, Z: Any) -> tuple[Any, ...]:
    """In units of the lengthscale: Z, and each pair's midpoint and log constant by dimension."""
    left, right = np.triu_indices(len(Z))
    z = Z / lengthscale
    return z, (z[left] + z[right]) / 2, -((z[left] - z[right]) ** 2) / 4


def _expectation(xp: Any, order: int, centre: Any, constant: Any, rows: Any) -> Any:
    """E exp(constant - order (x - centre)² / 2), for all rows and centres."""
    mean, variance, *on = rows
    precision = order / (1 + order * variance)
    log_height = xp.log(precision / order) / 2
    if not on:
        own = (log_height - precision * mean**2 / 2).sum(1)[:, None]
        by_row = xp.concatenate([own, xp.ones_like(own), precision * mean, -precision / 2], 1)
        shared = constant.sum(1)[:, None]
        return xp.exp(
            by_row @ xp.concatenate([xp.ones_like(shared), shared, centre, centre**2], 1).T
        )
    spike, slab_weight = xp.exp(constant - order * centre**2 / 2), on[0] * xp.exp(log_height)
    product = 1
    for q in range(mean.shape[1]):
        exponent = (
            constant[:, q] - precision[:, q, None] / 2 * (mean[:, q, None] - centre[:, q]) ** 2
        )
        factor = slab_weight[:, q, None] * xp.exp(exponent) + (1 - on[0][:, q, None]) * spike[:, q]
        product = product * factor
    return product


def _block(xp: Any, terms: Any, lengthscale: Any, rows: Any) -> tuple[Any, Any]:
    """psi1 and the triangle of psi2, at unit variance."""
    z, midpoint, constant = terms
    rows = (rows[0] / lengthscale, rows[1] / lengthscale**2, *rows[2:])
    return _expectation(xp, 1, z, 0 * z, rows), _expectation(xp, 2, midpoint, constant, rows).sum(0)


def _square(points: int) -> np.ndarray:
    """For each entry of psi2, its place in the triangle."""
    places = np.zeros((points, points), dtype=int)
    places[np.triu_indices(points)] = np.arange(points * (points + 1) // 2)
    return np.maximum(places, places.T)


@cache
def _jitted(block_rows: int) -> tuple[Any, Any]:
    import jax
    import jax.numpy as jnp

    def statistics(variance: Any, lengthscale: Any, Z: Any, *rows: Any) -> Any:
        count, columns = rows[0].shape
        body = jax.checkpoint(partial(_block, jnp, _point_terms(lengthscale, Z), lengthscale))
        shape = (-1, min(block_rows, count), columns)
        psi1, psi2 = jax.lax.map(body, [each.reshape(shape) for each in rows])
        psi2 = variance**2 * psi2.sum(0)[_square(len(Z))]
        return jnp.full(count, variance), variance * psi1.reshape(count, -1), psi2

    return jit_both(statistics)


def in_jax(data: Data, block_rows: int) -> Run:
    return jax_side(data, _jitted(block_rows))


@cache
def _jitted_with_one_variance(block_rows: int) -> tuple[Any, Any]:
    import jax
    import jax.numpy as jnp

    def factors(precision: Any, Z: Any, mean: Any) -> Any:
        x, z = mean * jnp.sqrt(precision), Z * jnp.sqrt(precision)
        return jnp.exp(x @ z.T - (x * x).sum(1)[:, None] / 2 - (z * z).sum(1) / 2)

    def statistics(spread: Any, variance: Any, lengthscale: Any, Z: Any, mean: Any) -> Any:
        first, second = (1 / (lengthscale**2 + order * spread) for order in (1, 2))

        def block(rows: Any) -> Any:
            by_point = factors(second, Z, rows)
            return factors(first, Z, rows), by_point.T @ by_point

        psi1, products = jax.lax.map(block, mean.reshape(-1, block_rows, mean.shape[1]))
        pairs = factors(spread * second / lengthscale**2, Z, Z)
        heights = [jnp.prod(lengthscale * jnp.sqrt(each)) for each in (first, second)]
        psi2 = variance**2 * heights[1] * pairs * products.sum(0)
        return (
            jnp.full(len(mean), variance),
            variance * heights[0] * psi1.reshape(len(mean), -1),
            psi2,
        )

    jax.config.update("jax_enable_x64", True)
    vjp = jax.jit(lambda spread, given, up: jax.vjp(partial(statistics, spread), *given)[1](up))
    return jax.jit(statistics), vjp


def with_one_variance(data: Data, block_rows: int) -> Run:
    """JAX in the matrix-product form, with no gradient for the inputs' variance."""
    compiled, spread = _jitted_with_one_variance(block_rows), data.rows[1][0]
    return jax_side(
        data._replace(rows=data.rows[:1]), tuple(partial(each, spread) for each in compiled)
    )


@cache
def _torch_block(compiled: bool) -> Any:
    import torch

    def block(terms: Any, lengthscale: Any, rows: Any) -> Any:
        return _block(torch, terms, lengthscale, rows)

    return torch.compile(block, dynamic=False) if compiled else block


def in_torch(data: Data, block_rows: int, compiled: bool = False) -> Run:
    import torch

    block, square = _torch_block(compiled), _square(len(data.Z))
    variance, lengthscale, Z, *rows = (
        torch.tensor(each, dtype=torch.float64) for each in (*data[:3], *data.rows)
    )
    dpsi0, dpsi1, dpsi2 = map(torch.tensor, data.upstream)
    blocks = list(zip(*(each.split(block_rows) for each in rows), strict=True))

    def run() -> Any:
        with torch.no_grad():
            terms = _point_terms(lengthscale, Z)
            first, second = zip(*(block(terms, lengthscale, each) for each in blocks), strict=True)
            psi1, psi2 = torch.cat(first), sum(second)[square]
        dvariance = dpsi0.sum() + (dpsi1 * psi1).sum() + 2 * variance * (dpsi2 * psi2).sum()

        length, points = lengthscale.clone().requires_grad_(), Z.clone().requires_grad_()
        terms = _point_terms(length, points)
        cut_terms = [each.detach().requires_grad_() for each in terms]
        folded = variance**2 * (dpsi2 + dpsi2.T - dpsi2.diag().diag())[np.triu_indices(len(Z))]
        drows = []
        for each, upstream in zip(blocks, dpsi1.split(block_rows), strict=True):
            leaves = [array.clone().requires_grad_() for array in each]
            torch.autograd.backward(block(cut_terms, length, leaves), (variance * upstream, folded))
            drows.append([leaf.grad for leaf in leaves])
        torch.autograd.backward(terms, [each.grad for each in cut_terms])
        values = variance.expand(len(psi1)), variance * psi1, variance**2 * psi2
        return (
            *values,
            dvariance,
            length.grad,
            points.grad,
            *map(torch.cat, zip(*drows, strict=True)),
        )

    return run
