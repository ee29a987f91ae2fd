"""Writes a GP's mean as a sum of R products of functions of one input each, and tabulates those.

A table holds one input's R functions at the nodes of a rule that integrates their products to
rounding. That rule is Gauss-Legendre on panels, which are short only near the GP's points.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from psistats.arrays import Array
from psistats.covariances.base import Combination, Sum
from psistats.covariances.kernels import RBF, Bias, Linear, StdPeriodic, White
from psistats.expectations.terms import MOST_TERMS
from psistats.prediction.process import Process
from psistats.rows import Boxes, Rows

# A mixture is approximate, and its narrow terms make the panels short, so it takes fewer nodes.
_EXACT_RULE, _MIXTURE_RULE = legendre.leggauss(16), legendre.leggauss(6)
_PANEL = 2.0  # lengthscales, at the most
_REACH = 9  # lengthscales or deviations, beyond which a bump counts as 0
_MOST_ENTRIES = 2**25  # of all the tables
_MOST_WORK = 3e11  # multiply-adds, for the products of the tables


class NotSeparableError(Exception):
    """The message says why the mean has no such form, or too large a one."""


class Table(NamedTuple):
    """One input's functions. Their covariance is ``deviations.T @ deviations``."""

    means: Array  # (R,)
    deviations: Array  # (P, R): the values less the means, times the roots of the nodes' weights


class _Factor(NamedTuple):
    column: int
    length: float = math.inf  # which makes it the input itself, as in a linear kernel
    period: float | None = None

    def at(self, x: Array, z: Array) -> Array:
        """(P, M), or (P, 1) for the input itself."""
        if self.length == math.inf:
            return x[:, None]
        gaps = x[:, None] - z
        gaps = gaps if self.period is None else np.sin(gaps * (np.pi / self.period))
        return np.exp(-0.5 * (gaps / self.length) ** 2)


class _Term(NamedTuple):
    scale: Any  # a number, or once it is part of the mean its weights (M or 1, D)
    factors: tuple[_Factor, ...]
    squares: Any = None  # in the mean: its weights squared, before any of them are added together


def tabulate(process: Process, row: Rows) -> tuple[list[Table], Array, Array]:
    """Returns a table for each input, and the products' weights (R, D) and `_Term.squares`."""
    panel_rule = _MIXTURE_RULE if process.mixture_error else _EXACT_RULE
    terms, tables = _terms_of_mean(process), []
    edges = [0, *itertools.accumulate(len(term.scale) for term in terms)]
    room = int(min(_MOST_ENTRIES, _MOST_WORK / max(edges[-1], 1)) / max(edges[-1], 1))
    for column, z in enumerate(process.Z.T):
        own = [[each for each in term.factors if each.column == column] for term in terms]
        x, weights = _rule(row, column, z, set(itertools.chain(*own)), panel_rule, room)
        room -= len(x)
        values = np.ones((len(x), edges[-1]))
        for factors, span in zip(
            own, itertools.starmap(slice, itertools.pairwise(edges)), strict=True
        ):
            for factor in factors:
                values[:, span] *= factor.at(x, z)
        first = values[0].copy()  # Subtracting it leaves a constant function exactly 0.
        values -= first
        means = weights @ values
        tables.append(Table(first + means, (values - means) * np.sqrt(weights)[:, None]))
    none = np.zeros((0, process.outputs))
    scales, squares = [term.scale for term in terms], [term.squares for term in terms]
    return tables, np.vstack([none, *scales]), np.vstack([none, *squares])


def _terms_of_mean(process: Process) -> list[_Term]:
    """Constants are left out. A polynomial's M products are all the same, so they are one."""
    weights, terms = process.weights * (1.0 if process.scale is None else process.scale), []
    for scale, factors, _ in process.kernel.walk(
        lambda leaf: _of_leaf(leaf, process.columns), _joined
    ):
        linear = [each.column for each in factors if each.length == math.inf]
        own = scale * process.Z[:, linear].prod(axis=1, keepdims=True) * weights
        if len(linear) < len(factors):
            terms.append(_Term(own, factors, own**2))
        elif factors:
            terms.append(_Term(own.sum(0)[None], factors, np.sum(own**2, 0)[None]))
    for column, slopes in enumerate(() if process.trend is None else process.trend[:-1]):
        if slopes.any():
            terms.append(_Term(slopes[None], (_Factor(column),), slopes[None] ** 2))
    return terms


def _of_leaf(leaf: Any, columns: int) -> list[_Term]:
    if leaf.family not in (RBF, StdPeriodic, Linear, Bias, White):
        raise NotSeparableError(f"{leaf.title} is no product of functions of one input each")
    dims = leaf.columns_of(columns)

    def each_of(name: str) -> list[float]:
        return np.broadcast_to(getattr(leaf, name), len(dims)).tolist()

    if leaf.family is Linear:
        pairs = zip(each_of("variances"), dims, strict=True)
        return [_Term(variance, (_Factor(column),)) for variance, column in pairs]
    if not dims:
        return [] if leaf.family is White else [_Term(leaf.variance, ())]
    periods = each_of("period") if leaf.family is StdPeriodic else [None] * len(dims)
    return [_Term(leaf.variance, tuple(map(_Factor, dims, each_of("lengthscale"), periods)))]


def _joined(kernel: Combination, parts: list[list[_Term]]) -> list[_Term]:
    if isinstance(kernel, Sum):
        return list(itertools.chain(*parts))
    if math.prod(map(len, parts)) > MOST_TERMS:
        raise NotSeparableError(f"the kernel multiplies out to more than {MOST_TERMS} terms")
    return [
        _Term(math.prod(each.scale for each in choice), sum((each.factors for each in choice), ()))
        for choice in itertools.product(*parts)
    ]


def _rule(
    row: Rows, column: int, z: Array, factors: set[_Factor], panel_rule: Any, room: int
) -> tuple[Array, Array]:
    """Returns nodes and their weights, which add up to 1."""
    mean, deviation = row.mean[0, column], math.sqrt(row.variance[0, column])
    x, weights = np.array([mean]), np.ones(1)
    if deviation and factors:
        # Panels are placed about the mean, so that a narrow input keeps its width.
        is_box = isinstance(row, Boxes)
        edges = deviation * (
            math.sqrt(3) * np.array([-1, 1])
            if is_box
            else np.linspace(-_REACH, _REACH, 1 + 96 // len(panel_rule[0]))
        )
        breaks = np.concatenate([_breaks(each, z - mean, edges[-1], room) for each in factors])
        edges = np.union1d(edges, breaks[np.abs(breaks) < edges[-1]])
        if len(edges) * len(panel_rule[0]) > room:
            raise NotSeparableError(f"the inputs span too many lengthscales for {len(z)} points")
        halves = np.diff(edges)[:, None] / 2
        offsets, weights = (
            (edges[:-1, None] + halves * (1 + panel_rule[0])).ravel(),
            (halves * panel_rule[1]).ravel(),
        )
        weights *= 1.0 if is_box else np.exp(-0.5 * (offsets / deviation) ** 2)
        x, weights = mean + offsets, weights / weights.sum()
    if row.probability is None:
        return x, weights
    on = row.probability[0, column]
    return np.append(x, 0.0), np.append(on * weights, 1 - on)


def _breaks(factor: _Factor, z: Array, half_width: float, most: int) -> Any:
    """The ends of the panels that it needs. Their widths are powers of 2, so that they nest."""
    length = (
        factor.length
        if factor.period is None
        else factor.period / np.pi * min(factor.length, 1) / 2
    )
    if _PANEL * length >= 2 * half_width:
        return np.zeros(0)
    width = 2.0 ** math.floor(math.log2(_PANEL * length))
    if factor.period is not None:
        count = int(min(half_width / width, most))
        return width * np.arange(-count, count + 1)
    count = math.ceil(_REACH * length / width) + 1
    return width * np.unique(np.round(z / width)[:, None] + np.arange(-count, count + 1))
