"""One step of moment matching, as in control: one row, a full covariance, a GP for each output."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import psistats as ps
from benchmarks.harness import check_agreement, race
from psistats.covariances.mixtures import Mixture

ALL = {"output_covariance": True, "input_output_covariance": True}


class Step(NamedTuple):
    """A workload, whose GPs stay the same while the input is drawn anew."""

    M: int
    D: int
    Q: int = 5
    noise: float = 1e-2
    input_variance: float = 0.05

    def __str__(self) -> str:
        return f"M={self.M}, D={self.D}"

    def draw(self, seed: int) -> tuple["Step", np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        root = rng.normal(size=(self.Q, 2 * self.Q))
        return self, rng.normal(size=self.Q) / 2, self.input_variance * root @ root.T / 2 / self.Q


@cache
def gps_of(step: Step) -> list[ps.Posterior]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(step.M, step.Q))
    kernels = [ps.RBF(rng.uniform(1, 2), rng.uniform(2, 6, step.Q)) for _ in range(step.D)]
    outputs = (np.sin(X @ rng.normal(size=(step.Q, 1)) / 3) for _ in kernels)
    return [
        ps.Posterior.from_data(k, X, Y, step.noise) for k, Y in zip(kernels, outputs, strict=True)
    ]


def ours(data: Any, psicomp: ps.PSICOMP | None = None) -> Callable[[], Any]:
    """The time includes building and checking the input."""
    step, mean, covariance = data
    gps = gps_of(step)
    return lambda: ps.predict(gps, ps.FullGaussian(mean[None], covariance), psicomp=psicomp, **ALL)


def _with_adjoint(data: Any) -> Callable[[], Any]:
    from psistats.prediction.adjoint import moments_vjp
    from psistats.prediction.moments import make_request, moments, read_ensemble

    step, mean, covariance = data

    def run() -> Any:
        rows, saved = ps.FullGaussian(mean[None], covariance)._rows(), np.zeros((1, 1))
        ensemble = read_ensemble(gps_of(step), step.Q, None, True)
        found = moments(ensemble, rows, None, True, True, True, saved)
        return moments_vjp(make_request(ensemble, None, True, True, True), rows, found, saved)

    return run


def textbook(xp: Any, gps: Any, mean: Any, covariance: Any) -> tuple[Any, ...]:
    """The formulas of PILCO, for one triangle of outputs, with explicit inverses."""
    Z, variances, precisions, weights, inverses, noise = gps
    offsets, identity, count = Z - mean, xp.eye(len(mean)), len(variances)
    means, crosses, logs, scaled = [], [], [], []
    for variance, precision, weight in zip(variances, precisions, weights, strict=True):
        widened = covariance * precision + identity
        tilts = offsets @ (precision[:, None] * xp.linalg.inv(widened))
        terms = weight * xp.exp(-0.5 * xp.sum(tilts * offsets, axis=1))
        terms = terms * (variance / xp.sqrt(xp.linalg.det(widened)))
        means.append(terms.sum())
        crosses.append(covariance @ (terms @ tilts))
        scaled.append(offsets * precision)
        logs.append(xp.log(variance) - 0.5 * xp.sum(scaled[-1] * offsets, axis=1))
    entries = {}
    for a, b in itertools.combinations_with_replacement(range(count), 2):
        widened = covariance * (precisions[a] + precisions[b]) + identity
        shrunk = xp.linalg.solve(widened, covariance)
        left, right = scaled[a] @ shrunk, scaled[b] @ shrunk
        down = logs[a] + 0.5 * xp.sum(left * scaled[a], axis=1)
        across = logs[b] + 0.5 * xp.sum(right * scaled[b], axis=1)
        psi2 = xp.exp(down[:, None] + across + left @ scaled[b].T)
        total = weights[a] @ psi2 @ weights[b] - (xp.vdot(inverses[a], psi2) if a == b else 0)
        total = total / xp.sqrt(xp.linalg.det(widened)) - means[a] * means[b]
        entries[a, b] = entries[b, a] = total + (variances[a] + noise if a == b else 0)
    between = xp.array([[entries[a, b] for b in range(count)] for a in range(count)])
    return xp.array(means), between.diagonal(), between, xp.stack(crosses, axis=1)


@cache
def arrays_of(step: Step) -> tuple[Any, ...]:
    gps = gps_of.__wrapped__(step)  # others, since reading the inverse makes later calls check it
    fields = [
        (g.kern.variance, g.kern.lengthscale**-2, g.woodbury_vector[:, 0], g.woodbury_inv)
        for g in gps
    ]
    return gps[0].Z, *map(list, zip(*fields, strict=True)), step.noise


def in_numpy(data: Any) -> Callable[[], Any]:
    return partial(textbook, np, arrays_of(data[0]), *data[1:])


@cache
def _jitted(step: Step, as_constants: bool) -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    gps = jax.tree.map(jax.numpy.asarray, arrays_of(step))
    if as_constants:
        return jax.jit(partial(textbook, jax.numpy, gps))
    return partial(jax.jit(partial(textbook, jax.numpy)), gps)


def in_jax(data: Any, as_constants: bool) -> Callable[[], Any]:
    import jax

    function, given = _jitted(data[0], as_constants), jax.device_put(data[1:])
    return lambda: jax.block_until_ready(function(*given))


def moments() -> dict[str, Any]:
    peers = {
        "JAX, GPs as constants": partial(in_jax, as_constants=True),
        "JAX, GPs as arguments": partial(in_jax, as_constants=False),
        "NumPy": in_numpy,
    }
    results = {}
    for step in Step(300, 4), Step(100, 4), Step(30, 1):
        check_agreement({"psistats": ours, **peers}, step)
        low = step._replace(noise=1e-10, input_variance=1e-4)
        entries = {name: (side, step) for name, side in {"psistats": ours, **peers}.items()}
        entries["psistats, noise 1e-10"] = ours, low
        entries["psistats, noise 1e-10, wide input"] = ours, step._replace(noise=1e-10)
        entries["psistats, with the adjoint"] = _with_adjoint, step
        times: dict[str, Any] = race(entries, 6, 0.3)
        for entry in times.values():
            entry["over psistats"] = entry["median"] / times["psistats"]["median"]
        results[str(step)] = times
    return results


def matern() -> dict[str, Any]:
    """A mixture of T RBFs has T² pairs of them, so it costs up to T² times one RBF."""
    step = Step(100, 1)
    (gp,), kernels = gps_of(step), (ps.RBF, ps.Matern52, ps.Matern32)

    def side(data: Any, fitted: ps.Posterior, tolerance: float) -> Callable[[], Any]:
        q = ps.Gaussian(np.random.default_rng(1).normal(size=(32, step.Q)) / 2, 0.05)
        return partial(ps.predict, fitted, q, psicomp=ps.PSICOMP(tolerance=tolerance))

    entries, terms = {}, {}
    for kernel, tolerance in itertools.product(kernels, (1e-3, 1e-5, 1e-7)):
        name = "RBF" if kernel is ps.RBF else f"{kernel.__name__}, tolerance {tolerance:g}"
        fitted = ps.Posterior.from_data(kernel(1.0, 3.0), gp.Z, np.sin(gp.Z[:, :1]), step.noise)
        entries[name] = partial(side, fitted=fitted, tolerance=tolerance), step
        terms[name] = (
            sum(count for _, count in Mixture(fitted.kern.flatten(step.Q)[0], tolerance).counts)
            or 1
        )
    results = race(entries, 3, 0.2)
    for name, entry in results.items():
        entry |= {"terms": terms[name], "over RBF": entry["median"] / results["RBF"]["median"]}
    return results
