"""Arguments for the bridges, and what the direct call gives for them."""

import numpy as np

import psistats as ps
from psistats.program.program import Program
from psistats.rows import Form
from tests.cases import Unmixed, random_case


def arguments(slab):
    """variance, lengthscale, Z, mean, input_variance, then any binary_prob, and weights last."""
    Z, q, _ = random_case(Form.SPIKE_AND_SLAB if slab else Form.GAUSSIAN, 4, 3, 2)
    rows = [array for array in q._rows() if array is not None]
    return [np.array(1.3), np.array([1.1, 2.0]), Z, *rows, np.array([0.5, -1.0, 2.0, 1.0])]


def direct(variance, lengthscale, Z, *rest):
    *rows, weights = rest
    q = ps.Gaussian(*rows) if len(rows) == 2 else ps.SpikeAndSlab(*rows)
    return ps.psicomputations(ps.RBF(variance, lengthscale), Z, q, "numpy", weights=weights)


# Each takes a scalar, a vector (2,) and another scalar.
KERNELS = {
    "rbf": lambda a, v, b: ps.RBF(a * b, v),
    "matern and linear": lambda a, v, b: ps.Matern52(a, v) + ps.Linear(b),
    "rational quadratic": lambda a, v, b: ps.RatQuad(a, v, 10 * b),
    "periodic": lambda a, v, b: ps.StdPeriodic(a, 3 * v[0], b, 0) + ps.RBF(1.0, v[1], [1]),
    "product": lambda a, v, b: ps.RBF(a, v) * ps.Bias(b) + ps.Linear(v[1], slice(1)) + ps.White(b),
    "list of tensors": lambda a, v, b: ps.RBF(v[0], [a, 2 * b]),
    "quadrature": lambda a, v, b: Unmixed(a, v[0] * b, 0),
}
FORMS = {
    "gaussian": lambda mean, spread, on, C: ps.Gaussian(mean, spread),
    "one variance": lambda mean, spread, on, C: ps.Gaussian(mean, spread[0]),
    "spike and slab": lambda mean, spread, on, C: ps.SpikeAndSlab(mean, spread, on[0, 0]),
    "full": lambda mean, spread, on, C: ps.FullGaussian(mean, C),
    "one covariance": lambda mean, spread, on, C: ps.FullGaussian(mean, C[0]),
}
EVERY_PAIR = [
    (kernel, form)
    for kernel in KERNELS
    for form in FORMS
    if kernel in ("rbf", "matern and linear") or not form.startswith("one")
]
ALL = {"output_covariance": True, "input_output_covariance": True}


def arrays(count=3):
    """The kernel's three, Z, the weights, and then the four of the inputs."""
    Z, q, _ = random_case(Form.SPIKE_AND_SLAB, count, 3, 2)
    full = random_case(Form.FULL_GAUSSIAN, count, 3, 2)[1]
    parameters = np.array(1.3), np.array([1.1, 2.0]), np.array(0.7)
    return [*parameters, Z, np.linspace(-1, 2, count), *q._rows(), full.covariance]


def everything(module, kernel, form):
    """A function of `arrays` that calls each of the module's three statistics."""

    def function(a, v, b, Z, weights, *inputs):
        kern, q = KERNELS[kernel](a, v, b), FORMS[form](*inputs)
        return (
            *module.psicomputations(kern, Z, q, weights=weights),
            module.psi1(kern, Z[:2], q),
            module.cross_psi2(kern, Z, ps.RBF(b, a), 2 * Z[1:], q, per_row=True, weights=weights),
        )

    return function


def dynamics(kernel=ps.RBF, noise=1e-2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 2))
    first = ps.Posterior.from_data(kernel(1.0, [1.0, 2.0]), X, np.sin(X), noise)
    trend = np.ones((2, 1)), 0.5
    return [
        first,
        ps.Posterior.from_data(ps.RBF() + ps.Linear(), X, X[:, :1] ** 2, 0.1, mean=trend),
    ]


def moments(module, gps, form):
    """A function of the last four `arrays`."""
    return lambda *inputs: tuple(module.predict(gps, FORMS[form](*inputs), **ALL))


def watch_programs(monkeypatch):
    """The list to which each run of a program adds its rows, outputs and wanted gradients."""
    runs = []

    def watched(method):
        def run(program, arguments, *rest):
            runs.append((len(arguments.mean), program.structure.outputs[:3], *rest[1:2]))
            return method(program, arguments, *rest)

        return run

    for name in "forward", "backward":
        monkeypatch.setattr(Program, name, watched(getattr(Program, name)))
    return runs
