"""Exact psi-statistics, for kernels that multiply out into RBF and linear terms."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends import Problem, Sensitivities
from psistats.covariances.combination import product_of_others
from psistats.covariances.factors import Factor, Independent
from psistats.covariances.job import (
    PER_ROW,
    Gradients,
    Integrator,
    Job,
    Memory,
    Reduction,
    Statistics,
)
from psistats.covariances.moments import Moments
from psistats.covariances.pairing import pair_up
from psistats.covariances.terms import ONE, Term
from psistats.rows import Form


def closed_form(terms: Sequence[Term]) -> Integrator:
    """The integrator for a sum of terms."""
    first = terms[0]
    if len(terms) == 1 and first.envelope and not first.linears and not first.is_noise:
        return LoneRbf(first)
    return SumOfTerms(terms)


class LoneRbf(Integrator):
    """One RBF, or a product of RBFs and constants: the backend's results are the statistics."""

    primitive_only = True

    def __init__(self, term: Term) -> None:
        assert term.envelope
        self.term, self.scale, self.envelope = term, term.scale, term.envelope

    def forward(self, job: Job) -> Statistics:
        return Statistics(np.full(len(job.rows.mean), self.scale), *self.psi1_and_psi2(job))

    def psi1_and_psi2(self, job: Job) -> tuple[Array, Array]:
        first, second = self.problems(job)
        return job.backend.forward(first, job.settings), job.backend.forward(second, job.settings)

    def backward(self, job: Job, upstream: Statistics, into: Gradients) -> None:
        backend, settings, columns = job.backend, job.settings, job.Z.shape[1]
        first, second = self.problems(job)
        of_first = backend.backward(
            first, upstream.psi1, Sensitivities(into.rows, into.Z), settings
        )
        targets = Sensitivities(into.rows, into.Z, into.weights)
        of_second = backend.backward(second, upstream.psi2, targets, settings)
        dlog_lengths = of_first[columns:-1] + of_second[:columns] + of_second[columns:-1]
        self.envelope.pull(dlog_lengths, into.theta)
        dscale = upstream.psi0.sum() + of_first[-1] + 2 * self.scale * of_second[-1]
        self.term.pull_scale(dscale, into.theta)

    def memory(self, job: Job) -> Memory:
        return Memory(0, 0)

    def problems(self, job: Job) -> list[Problem]:
        lengths, scale = self.envelope.lengths, self.scale
        return [
            Problem(None, lengths, scale, job.Z, job.rows, *job.first),
            Problem(lengths, lengths, scale * scale, job.Z, job.rows, *job.second),
        ]


class _Pair(NamedTuple):
    left: Term
    right: Term
    factor: Factor
    multiple: float = 1.0

    def value(self, job: Job, reduction: Reduction) -> Array:
        return self.factor.value(job, reduction, self.multiple * self.left.scale * self.right.scale)

    def pull(self, job: Job, reduction: Reduction, upstream: Array, into: Gradients) -> None:
        scale = self.multiple * self.left.scale * self.right.scale
        dscale = self.multiple * self.factor.pull(
            job, reduction, scale, self.factor.fold(upstream), into
        )
        self.left.pull_scale(dscale * self.right.scale, into.theta)
        self.right.pull_scale(dscale * self.left.scale, into.theta)


class SumOfTerms(Integrator):
    """psi2 is built as H + Hᵀ, where H holds each cross term once and half of each square."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms
        self.signals = signals = [term for term in terms if not term.is_noise]
        self.first = [_Pair(ONE, term, factor) for term in signals for factor in pair_up(ONE, term)]
        self.second = [
            _Pair(left, right, factor, 0.5 if left is right else 1.0)
            for left, right in itertools.combinations_with_replacement(signals, 2)
            for factor in pair_up(left, right)
        ]

    def forward(self, job: Job) -> Statistics:
        psi0 = np.zeros(len(job.rows.mean))
        for term in self.terms:
            psi0 += term.scale * math.prod(
                Moments(job.rows, linear.dims).squares() @ linear.variances
                for linear in term.linears
            )
        half = _total(self.second, job, job.second, len(job.Z))
        return Statistics(psi0, _total(self.first, job, job.first, 1), half + half.swapaxes(1, 2))

    def backward(self, job: Job, upstream: Statistics, into: Gradients) -> None:
        for term in self.terms:
            _pull_psi0(term, job, upstream.psi0, into)
        for pair in self.first:
            pair.pull(job, job.first, upstream.psi1, into)
        dhalf = upstream.psi2 + upstream.psi2.swapaxes(1, 2)
        for pair in self.second:
            pair.pull(job, job.second, dhalf, into)

    def memory(self, job: Job) -> Memory:
        points, columns = job.Z.shape
        sums, features = job.second.sums, self._features(job)
        parts = max(
            (
                len(pair.factor.parts)
                for pair in self.second
                if isinstance(pair.factor, Independent)
            ),
            default=0,
        )
        per_row = 4 * points + 6 * features + 12 * job.rows.variance[0].size * bool(features)
        if features:
            per_row += job.first.sums * columns
        if job.second.per_row or parts:
            per_row += (5 + parts) * points**2 + 6 * points * columns * bool(features)
        fixed = points * (5 * sums * points + 4 * job.first.sums + 6 * features + 8 * columns)
        return Memory(fixed + 4 * sums * columns**2, per_row)

    def problems(self, job: Job) -> list[Problem]:
        envelopes = [term.envelope for term in self.signals if term.envelope]
        if not envelopes:
            return []
        lengths = np.minimum.reduce([envelope.lengths for envelope in envelopes])
        widest = max(job.first.sums, job.second.sums, self._features(job))
        weighted = Reduction(np.empty((len(job.rows.mean), widest)))
        cases: list[tuple[Array | None, Reduction]] = [(None, weighted), (None, PER_ROW)]
        for left in (lengths, lengths.copy()) if len(self.signals) > 1 else (lengths,):
            cases += [(left, job.second), (left, PER_ROW)]
        return [Problem(left, lengths, 1.0, job.Z, job.rows, *each) for left, each in cases]

    def _features(self, job: Job) -> int:
        """The most row weights that a linear term needs."""
        columns = job.Z.shape[1]
        basis = columns + 1 if job.rows.form == Form.FULL_GAUSSIAN else 2
        return job.second.sums * columns * basis * any(term.linears for term in self.terms)


def _total(pairs: Sequence[_Pair], job: Job, reduction: Reduction, left_points: int) -> Array:
    shape = (len(job.rows.mean) if reduction.per_row else reduction.sums, left_points, len(job.Z))
    values = (pair.value(job, reduction) for pair in pairs)
    total = next(values, np.zeros(()))
    if total.shape != shape or not total.flags.c_contiguous:
        total = np.broadcast_to(total, shape).copy()
    for value in values:
        total += value
    return total


def _pull_psi0(term: Term, job: Job, upstream: Array, into: Gradients) -> None:
    moments = [Moments(job.rows, linear.dims) for linear in term.linears]
    squares = [each.squares() for each in moments]
    values = [each @ linear.variances for each, linear in zip(squares, term.linears, strict=True)]
    term.pull_scale(float(np.sum(upstream * math.prod(values))), into.theta)
    for index, linear in enumerate(term.linears):
        dvalue = term.scale * upstream * product_of_others(values, index)
        linear.pull_variances(dvalue @ squares[index], into.theta)
        moments[index].pull_squares(dvalue[:, None] * linear.variances, into.rows)
