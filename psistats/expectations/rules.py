"""Quadrature rules for a normal or uniform distribution with mean 0 and unit covariance."""

import functools
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, as_shaped

DEFAULT_TOLERANCE = 1e-5
MOST_NODES = 2**20
MOST_COORDINATES = 2**25  # of all of one row's points
_MOST_GRID_DIMS = 3  # beyond this, Sobol points are more accurate than a grid of as many nodes
_MOST_GRID_NODES = 4096  # for a grid asked for by degree


class Rule(NamedTuple):
    name: str
    size: int  # nodes, before the negligible ones are dropped
    nodes: Array  # (P, dims), with zero mean and unit covariance
    weights: Array  # (P,), summing to 1
    degree: int = 0  # nodes in each dimension, if it is a grid


class RuleSize(NamedTuple):
    """How fine a rule to use. None leaves the number of nodes to the input form."""

    nodes: int | None = None
    degree: int | None = None  # nodes in each dimension of a grid, where a grid is affordable
    seed: int = 0
    is_forced: bool = False  # use quadrature on closed forms too, which shows its error
    tolerance: float = DEFAULT_TOLERANCE  # of mixtures, which serve unless nodes or degree is set
    tightening: int = 0  # the Matérn kernels' tolerance is divided by 3 that many times
    is_scattered: bool = False  # Sobol points, even where a grid is usual


def read_tolerance(value: Any) -> float:
    tolerance = as_shaped("tolerance", value, scalar=()).item()
    if not 1e-8 <= tolerance <= 1e-3:
        raise ValueError(f"tolerance is {value!r}; expected a number from 1e-8 to 1e-3")
    return tolerance


def default_nodes(dims: int, copies: int) -> int:
    """The default is lower if each node will be used in several ``copies``."""
    return (1024 if dims <= _MOST_GRID_DIMS else min(1024 * dims, 16384)) // min(copies, 8)


def standard_rule(dims: int, size: RuleSize | None, copies: int, is_uniform: bool) -> Rule:
    """A tensor grid of Gauss's nodes in few dimensions, and scrambled Sobol points in many.

    Each node will be used in that many ``copies``. With no ``size`` the only node is the mean.
    """
    if size is None or dims == 0:
        return Rule("the mean", 1, np.zeros((1, dims)), np.ones(1))
    nodes, degree = size.nodes or default_nodes(dims, copies), size.degree
    if degree and degree**dims > _MOST_GRID_NODES and dims > 1:
        degree = None
    elif not degree and dims <= _MOST_GRID_DIMS and not size.is_scattered:
        degree = max(2, int(nodes ** (1 / dims) + 1e-9))
    # Sobol points balance at powers of 2.
    count = degree**dims if degree else 1 << (max(nodes, 4 * dims) - 1).bit_length()
    if count > MOST_NODES or count * copies * dims > MOST_COORDINATES:
        raise ValueError(
            f"quadrature would take {count:,} nodes, with {count * copies * dims:,} coordinates "
            f"a row. The limits are {MOST_NODES:,} and {MOST_COORDINATES:,}; lower `nodes`"
        )
    return _grid(dims, degree, is_uniform) if degree else _sobol(dims, count, size.seed, is_uniform)


def sobol_points(dims: int, count: int, seed: int) -> Array:
    """Returns (count, dims) points that are uniform in the open unit cube."""
    from scipy.stats import qmc

    points = qmc.Sobol(dims, seed=seed, bits=30).random_base2((count - 1).bit_length())
    return points[:count] + 2.0**-31


def standard_quantiles(chances: Array, is_uniform: bool) -> Array:
    from scipy.special import ndtri

    return np.sqrt(12) * (chances - 0.5) if is_uniform else ndtri(chances)


@functools.lru_cache(maxsize=16)
def _grid(dims: int, degree: int, is_uniform: bool) -> Rule:
    from scipy.special import roots_hermitenorm, roots_legendre

    line, line_weights = (roots_legendre if is_uniform else roots_hermitenorm)(degree)
    line, family = (np.sqrt(3) * line, "Legendre") if is_uniform else (line, "Hermite")
    index = np.indices((degree,) * dims).reshape(dims, -1).T
    weights = np.prod(line_weights[index] / line_weights.sum(), axis=1)
    matters = weights > 1e-30  # the far corners cannot move a sum
    name = f"a Gauss-{family} grid of {degree} nodes in each of {dims} dimensions"
    return Rule(name, degree**dims, line[index][matters], weights[matters], degree)


@functools.lru_cache(maxsize=16)
def _sobol(dims: int, count: int, seed: int, is_uniform: bool) -> Rule:
    nodes = standard_quantiles(sobol_points(dims, count, seed), is_uniform)
    # Centred and whitened, the rule is exact for quadratics, and so right as the variance vanishes.
    nodes -= nodes.mean(axis=0)
    eigenvalues, vectors = np.linalg.eigh(nodes.T @ nodes / count)
    nodes = nodes @ (vectors / np.sqrt(eigenvalues)) @ vectors.T
    name = f"{count} scrambled Sobol nodes in {dims} dimensions"
    return Rule(name, count, nodes, np.full(count, 1 / count))
