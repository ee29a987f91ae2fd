"""A periodic kernel in one column as a Fourier series, whose terms have closed expectations:

k(x, z) = sum over f of amplitude[f] wave_f(x) wave_f(z)
    wave_f(x) = cos(frequency[f] x - phase[f])
"""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.expectations.graph import N, Node
from psistats.expectations.operands import InputNodes, look_up, scales
from psistats.expectations.terms import PeriodicTerm


class Waves(NamedTuple):
    """The functions cos(frequency x - phase), which lie along the last axis."""

    frequency: Node
    phase: Node

    def at(self, x: Node) -> Node:
        angle = x * self.frequency + self.phase * -1.0
        return angle.apply(
            angle.shape, np.cos, vjp=lambda g: [g * angle.apply(angle.shape, _minus_sine)]
        )

    def average(self, mean: Node, variance: Node) -> Node:
        """For a Gaussian x, E wave(x) = exp(-variance frequency² / 2) wave(mean)."""
        return exp(variance * (self.frequency * self.frequency * -0.5)) * self.at(mean)

    def sines(self, x: Node) -> Node:
        """Returns sin(frequency x - phase)."""
        return sin(x * self.frequency + self.phase * -1.0)

    def average_derivative(self, mean: Node, variance: Node) -> Node:
        earlier = self.phase + self.phase.graph.constant([-np.pi / 2])
        return self._replace(phase=earlier).average(mean, variance) * self.frequency


class Column(NamedTuple):
    """One column (N, 1) of the inputs, measured from an origin so that an offset costs nothing."""

    origin: Node  # (1, 1)
    mean: Node
    variance: Node
    probability: Node | None

    @classmethod
    def of(cls, rows: InputNodes, column: int, Z: Node) -> "Column":
        origin = Z.take([column]).T.take([0])
        mean, variance = rows.mean.take([column]) + origin * -1.0, rows.variance.take([column])
        return cls(origin, mean, variance, rows.probability and rows.probability.take([column]))

    def points(self, Z: Node, column: int) -> Node:
        """Returns that column of Z, (M, 1), from the same origin."""
        return Z.take([column]) + self.origin * -1.0

    def average(self, waves: Waves) -> Node:
        """Returns E wave(x), (N, F), with the spike counted in."""
        slab = waves.average(self.mean, self.variance)
        if not self.probability:
            return slab
        off = self.probability * -1.0 + slab.graph.constant([1.0])
        return slab * self.probability + self.at_spike(waves) * off

    def at_spike(self, waves: Waves) -> Node:
        return waves.at(self.origin * -1.0)


class Series:
    """The Fourier series of one periodic term. Its H harmonics make F = 2 H + 1 waves."""

    def __init__(self, theta: Node, term: PeriodicTerm, x: Column, Z: Node) -> None:
        self._graph, self._count = theta.graph, term.harmonics
        period, length = look_up(theta, [term.parameters[0][1]]), look_up(theta, [term.length])
        self._fundamental: Node = period.apply(
            (1,), _frequency, vjp=lambda g: [g * self._fundamental / period * -1.0]
        )
        self.waves, size = self.harmonics(term.harmonics), (2 * term.harmonics + 1,)
        amplitudes = length.apply(
            size,
            _amplitudes,
            term.harmonics,
            vjp=lambda g: [(g * length.apply(size, _damplitudes, term.harmonics)).sum_to(length)],
        )
        at_points = self.waves.at(x.points(Z, term.parameters[0][0]))
        # (M, F): k(x, z) is the inner product of z's row with the waves at x.
        self.coefficients = at_points * (amplitudes * scales(theta, [term.scale]))

    def harmonics(self, count: int) -> Waves:
        numbers, phases = map(self._graph.constant, _numbers_and_phases(count))
        return Waves(numbers * self._fundamental, phases)

    def on_circle(self, x: Column) -> tuple[Node, Node]:
        """Returns its values (M, P) at P even steps of a period, and the rows' weights (N, P).

        The weighted sum is exact for any series of twice the harmonics, such as its square.
        """
        count, einsum = self._count, self._graph.einsum
        angles = 2 * np.pi * np.arange(4 * count + 1) / (4 * count + 1)

        def table(harmonics: int) -> tuple[Array, Array]:
            numbers, phases = _numbers_and_phases(harmonics)
            return np.cos(np.outer(numbers, angles) - phases[:, None]), numbers[:, None]

        waves, numbers = table(2 * count)
        inverse = self._graph.constant(waves * np.where(numbers, 2, 1) / len(angles))
        values = einsum("if,fp->ip", self.coefficients, self._graph.constant(table(count)[0]))
        return values, einsum("nf,fp->np", x.average(self.harmonics(2 * count)), inverse)


def products(left: Waves, right: Waves, x: Column) -> Node:
    """Returns E[left wave(x) right wave(x)] for each pair of waves, (N, F, G)."""
    (down,), (across,) = left.frequency.shape, right.frequency.shape
    halves = []
    for sign in 1.0, -1.0:  # cos a cos b = (cos(a + b) + cos(a - b)) / 2
        frequency = left.frequency.reshape(down, 1) + right.frequency * sign
        phase = left.phase.reshape(down, 1) + right.phase * sign
        halves.append(
            x.average(Waves(frequency.reshape(down * across), phase.reshape(down * across)))
        )
    return ((halves[0] + halves[1]) * 0.5).reshape(N, down, across)


def exp(x: Node) -> Node:
    return x.apply(x.shape, np.exp, vjp=lambda g: [g * exp(x)])


def expm1(x: Node) -> Node:
    return x.apply(x.shape, np.expm1, vjp=lambda g: [g * exp(x)])


def sin(x: Node) -> Node:
    return x.apply(x.shape, np.sin, vjp=lambda g: [g * x.apply(x.shape, np.cos)])


def _numbers_and_phases(count: int) -> tuple[Any, Any]:
    """Lists the waves in their order: the constant, the cosines and then the sines."""
    numbers = np.r_[0.0 : count + 1, 1 : count + 1]
    return numbers, np.pi / 2 * (np.arange(len(numbers)) > count)


def _frequency(period: Array) -> Array:
    return 2 * np.pi / period


def _minus_sine(angle: Array) -> Array:
    return -np.sin(angle)


def _bessel(count: int, length: Array) -> tuple[Any, Any]:
    """exp(-c) I_h(c) for h from -1 to count + 1, and c."""
    from scipy.special import ive

    concentration = 0.25 / length / length
    return ive(np.abs(np.arange(-1, count + 2)), concentration), concentration


def _by_wave(by_harmonic: Array) -> Array:
    return np.concatenate([by_harmonic[:1], 2 * by_harmonic[1:], 2 * by_harmonic[1:]])


def _amplitudes(count: int, length: Array) -> Array:
    return _by_wave(_bessel(count, length)[0][1:-1])


def _damplitudes(count: int, length: Array) -> Array:
    values, concentration = _bessel(count, length)
    return _by_wave(np.diff(values, 2)) * -concentration / length
