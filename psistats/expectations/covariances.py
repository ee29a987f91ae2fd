"""Closed forms for Cov[left(x, z_i), right(x, z_j)], by the kinds of the two terms.

No rule subtracts the product of the means from the mean of the product, which would cancel. Under
spike-and-slab inputs they use the law of total covariance over the switch, with γ its probability:

    Cov(f, g) = γ Cov(f, g | slab) + γ (1 - γ) (E[f | slab] - f(0)) (E[g | slab] - g(0))
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from psistats.expectations.graph import N, Node
from psistats.expectations.harmonics import Column, Series, Waves, exp, expm1, sin
from psistats.expectations.operands import PER_ROW, Reduction, lengths
from psistats.expectations.pairs import (
    ONE,
    ClosedForm,
    Rbfs,
    Side,
    linear_covariances,
    paired_factors,
    rbfs_linear,
    series_of,
)
from psistats.expectations.terms import Constant, Disjoint, LinearTerm, PeriodicTerm, Sum, Term
from psistats.expectations.tilt import mixing_weights


class Covariances(ClosedForm):
    """Builds the covariances of one program. ``means`` builds the expectations that they need."""

    is_covariance = True

    def __init__(self, dispatch: Node, means: ClosedForm) -> None:
        super().__init__(dispatch, means.theta, means.rows)
        self.means, self.rules = means, _RULES

    def sums(self, left: Sum, right: Sum, Zs: tuple[Node, Node], reduction: Reduction) -> Node:
        return super().sums(_varying(left), _varying(right), Zs, reduction)


def _varying(terms: Sum) -> Sum:
    return tuple(term for term in terms if type(term) is not Constant)


def _linear_linear(form: Covariances, left: Side, right: Side, reduction: Reduction) -> Node:
    return form.total(linear_covariances(form, left, right, reduction))


def _rbfs_linear(form: Covariances, left: Side, right: Side, reduction: Reduction) -> Node:
    return rbfs_linear(form.means, left, right, reduction, centred=True)


def _by_factors(form: Covariances, left: Side, right: Side, reduction: Reduction) -> Node:
    """Factors on disjoint columns are independent, so they can be joined one at a time."""

    def of_factor(first: Sum, second: Sum) -> tuple[Node, Node]:
        down = form.means.sums(ONE, first, (left.Z, left.Z), PER_ROW)
        across = form.means.sums(ONE, second, (right.Z, right.Z), PER_ROW)
        return form.sums(first, second, (left.Z, right.Z), PER_ROW), down.T * across

    def join(so_far: tuple[Node, Node], factor: tuple[Node, Node]) -> tuple[Node, Node]:
        (covariance, means), (own_covariance, own_means) = so_far, factor
        return covariance * (own_covariance + own_means) + means * own_covariance, means * own_means

    products = (
        [of_factor(*pair) for pair in pairs] for pairs in paired_factors(left.term, right.term)
    )
    return reduction.apply(form.total(functools.reduce(join, each)[0] for each in products))


def _series(form: Covariances, side: Side) -> tuple[Series, Column]:
    """The covariance lacks the constant harmonic, so it needs one more to be as accurate."""
    return series_of(
        form, side._replace(term=replace(side.term, harmonics=side.term.harmonics + 1))
    )


def _with_switch(x: Column, given_slab: Node, jumps: Callable[[], Node]) -> Node:
    """The law of total covariance. ``jumps`` gives the product of its two differences."""
    if not x.probability:
        return given_slab
    on = x.probability.reshape(N, *[1] * (len(given_slab.shape) - 1))
    return on * (given_slab + (on.graph.constant([1.0]) + on * -1.0) * jumps())


def _jump(x: Column, waves: Waves) -> Node:
    """(N, F): the waves' means under the slab, less their values at the spike."""
    return waves.average(x.mean, x.variance) + x.at_spike(waves) * -1.0


def _periodic_periodic(form: Covariances, left: Side, right: Side, reduction: Reduction) -> Node:
    """For the frequencies f and g, with w = 1 - exp(-f g S) and the waves taken at the mean,

    Cov = exp(-(f - g)² S / 2) w ((2 - w) sin sin' + w cos cos') / 2.
    """
    (series, x), (other, _) = _series(form, left), _series(form, right)
    down, across = series.waves, other.waves

    def outer(first: Node, second: Node) -> Node:
        return form.graph.einsum("nf,ng->nfg", first, second)

    # Each side measures x from the first of its own points, and here both have the same points.
    f, g = down.frequency.reshape(*down.frequency.shape, 1), across.frequency
    S = x.variance.reshape(N, 1, 1)
    w, beat = expm1(S * (f * g * -1.0)) * -1.0, f + g * -1.0
    sines = outer(down.sines(x.mean), across.sines(x.mean))
    mixed = sines * 2.0 + w * (outer(down.at(x.mean), across.at(x.mean)) + sines * -1.0)
    given_slab = exp(S * (beat * beat * -0.5)) * w * mixed * 0.5
    waves = _with_switch(x, given_slab, lambda: outer(_jump(x, down), _jump(x, across)))
    return reduction.contract("if,jg,nfg->ij", series.coefficients, other.coefficients, waves)


def _periodic_linear(form: Covariances, left: Side, right: Side, reduction: Reduction) -> Node:
    """By Stein's lemma, Cov(x, wave) = variance E wave'."""
    (series, x), columns = _series(form, left), list(left.term.columns)
    given_slab = series.waves.average_derivative(x.mean, x.variance) * x.variance
    waves = _with_switch(
        x, given_slab, lambda: _jump(x, series.waves) * form.rows.mean.take(columns)
    )
    linear = form.coefficients(right, columns).reshape(right.Z.shape[0])
    return reduction.contract("if,j,nf->ij", series.coefficients, linear, waves)


def _periodic_rbfs(form: Covariances, left: Side, right: Side, reduction: Reduction) -> Node:
    series, x = _series(form, left)
    (column,) = left.term.columns
    by_term = (
        _waves_rbf(form, series.waves, x, column, term, right.Z) for term in right.term.terms
    )
    return reduction.contract("if,njf->ij", series.coefficients, form.total(by_term))


def _waves_rbf(
    form: Covariances, waves: Waves, x: Column, column: int, term: Term, Z: Node
) -> Node:
    """(N, M, F). The RBF tilts the slab, and Cov = psi1 × the change in the wave's mean.

    The tilt shifts the mean and narrows the variance. Each of the two changes is found directly.
    """
    (points, size), rows, rbf = Z.shape, form.rows, Side(Rbfs(terms=(term,)), Z)
    psi1 = form.means.rbfs(None, rbf, PER_ROW, rows._replace(probability=None)).T
    length = lengths(form.theta, [term], size).reshape(size).take([column])
    of_mean, of_z = mixing_weights(x.variance, length)
    half_shift = (of_z * (x.points(Z, column).T + x.mean * -1.0) * 0.5).reshape(N, points, 1)
    mean, rate = x.mean.reshape(N, 1, 1), waves.frequency * waves.frequency * -0.5
    by_shift = waves.sines(mean + half_shift) * sin(half_shift * waves.frequency) * -2.0
    by_narrowing = expm1((of_z * x.variance).reshape(N, 1, 1) * rate) * waves.at(mean) * -1.0
    damping = exp((of_mean * x.variance).reshape(N, 1, 1) * rate)

    def jumps() -> Node:
        never_on = rows._replace(probability=form.graph.constant([0.0]).broadcast(N, size))
        of_rbf = psi1 + form.means.rbfs(None, rbf, PER_ROW, never_on).T * -1.0
        return of_rbf * _jump(x, waves).reshape(N, 1, *waves.frequency.shape)

    return _with_switch(x, psi1 * damping * (by_shift + by_narrowing), jumps)


_RULES: dict[tuple[type, type], Callable[[Any, Side, Side, Reduction], Node]] = {
    (Rbfs, Rbfs): ClosedForm.rbfs,
    (Rbfs, LinearTerm): _rbfs_linear,
    (LinearTerm, LinearTerm): _linear_linear,
    (PeriodicTerm, PeriodicTerm): _periodic_periodic,
    (PeriodicTerm, LinearTerm): _periodic_linear,
    (PeriodicTerm, Rbfs): _periodic_rbfs,
    (Disjoint, Term): _by_factors,
}
