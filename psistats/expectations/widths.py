"""Chooses how fine an approximation must be, from the kernel's width, the inputs and Z."""

import math

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.base import Kernel, Leaf
from psistats.covariances.kernels import Stationary
from psistats.expectations.placement import PLACEMENTS
from psistats.expectations.rules import RuleSize, default_nodes
from psistats.rows import Rows, diagonal

_STEPS = 2.0 ** np.arange(-7, 4.6, 0.25)  # in deviations of the widest input
_RESOLVED_SPACING = 0.4  # in lengthscales
_MOST_COMPARED = 32
_PROBES = 3  # inducing points, as a kernel need not be equally wide everywhere
_ERROR = 1e-12  # of the grid for an RBF of that width
_RESOLVED_ERROR = 1e-3  # the same, for a grid that at least sees every peak
_DEGREES = 6, 8, 11, 16, 22, 32, 45, 64, 90, 128, 256, 512  # few, as each is a program


def tightened(kernel: Kernel, Z: Array, rule: RuleSize) -> RuleSize:
    """Returns the rule with a lower tolerance for mixtures, if the points are close together.

    The variance that the points leave unexplained falls as spacing ** roughness. If the mixture's
    error did not fall with it, the optimiser would exploit that error.
    """
    share, some = 1.0, Z[:: -(-len(Z) // _MOST_COMPARED)]
    for leaf in kernel.leaves() if isinstance(Z, np.ndarray) else ():
        # Only stationary kernels have mixtures. A user's own formula takes quadrature instead.
        if isinstance(leaf, Stationary) and leaf.roughness:
            with np.errstate(all="ignore"):
                squares = leaf.squared_distances(some, Z)
            nearest = np.sort(squares.min(axis=1, where=squares > 0, initial=np.inf))
            spacing = math.sqrt(nearest[len(nearest) // 2]) / _RESOLVED_SPACING
            share = min(share, spacing**leaf.roughness) if spacing < 1 else share
    # The steps are coarse, because each one needs a program to be compiled.
    return rule._replace(tightening=min(math.floor(-math.log(share or 1e-99, 3)), 20))


def narrowest_rule(kernel: Kernel, theta: Array, Z: Array, rows: Rows, rule: RuleSize) -> RuleSize:
    """A grid with fewer nodes than the default ``rule``, if the inputs are narrow enough."""
    if rule.nodes or rule.degree or not isinstance(rows.variance, np.ndarray) or not len(rows.mean):
        return rule
    dims = len({column for leaf in kernel.leaves() for column in leaf.columns_of(Z.shape[1])})
    most = min(default_nodes(dims, PLACEMENTS[rows.form].copies(dims)), 4096)
    if not isinstance(Z, np.ndarray) or _DEGREES[0] ** dims > most:
        return rule
    square = _squared_ratio(
        kernel.with_theta(theta), Z, np.abs(diagonal(rows.variance)).max(axis=0)
    )
    # The error falls by a factor of 1 + 1 / square for each node.
    needed = -math.log(_ERROR) / math.log1p(1 / square) if square else 0
    degree = next((each for each in _DEGREES if needed <= each and each**dims <= most), None)
    return rule._replace(degree=degree)


def unresolved_rows(kernel: Kernel, Z: Array, rows: Rows, degree: int) -> Indices:
    """Finds the rows so wide that the kernel's peaks may fall between the nodes of this grid."""
    variances = np.abs(diagonal(rows.variance))
    widest = variances.max(axis=0)
    shares = (variances / np.where(widest > 0, widest, 1)).max(axis=1)
    squares = shares * _squared_ratio(kernel, Z, widest)
    return np.flatnonzero((squares / (1 + squares)) ** degree > _RESOLVED_ERROR)


def _squared_ratio(kernel: Kernel, Z: Array, variances: Array) -> float:
    """Returns (input deviation / kernel width)². It sums over the leaves, as a product needs."""
    leaves = (leaf for leaf in kernel.leaves() if leaf.is_nonlinear)
    return sum(_ratio(leaf, Z, np.sqrt(variances)) ** 2 for leaf in leaves)


def _ratio(leaf: Leaf, Z: Array, deviations: Array) -> float:
    """The widest input's deviation over the leaf's width: a lengthscale, if the leaf is an RBF."""
    if not (columns := list(leaf.columns_of(Z.shape[1]))):
        return 0.0
    probes = Z[:: -(-len(Z) // _PROBES)]
    steps = np.r_[0, _STEPS, -_STEPS][:, None, None] * np.diag(deviations)[columns]
    points = probes[:, None, None] + steps
    with np.errstate(all="ignore"):
        values = leaf.covariance(points.reshape(-1, Z.shape[1]), probes)
        values = values.reshape(*points.shape[:3], -1)
        change = np.abs(values - values[:, :1]).diagonal(0, 0, 3)[1:]  # by step, column and probe
        is_wide = ~(change <= -np.expm1(-0.5) * change.max(axis=0))
    reached = np.r_[_STEPS, _STEPS][is_wide.any(axis=(1, 2))]
    return _STEPS[1] / _STEPS[0] / reached.min(initial=np.inf)  # from the step before
