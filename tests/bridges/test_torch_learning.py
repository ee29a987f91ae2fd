"""The gradients of `predict` for a GP, against autograd through a grid of certain inputs."""

import itertools
import math

import numpy as np
import pytest

import psistats as ps
from psistats.prediction import by_expansion, by_quadrature, by_statistics
from tests.bridges.cases import ALL
from tests.test_package import ROOT, run_page

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pt = pytest.importorskip("psistats.torch")


def distances(X, Z, lengths):
    return (((X[:, None] - Z) / lengths) ** 2).sum(2)


def rbf(X, Z, lengths):
    return torch.exp(-distances(X, Z, lengths) / 2)


def matern52(X, Z, lengths):
    r = (5 * distances(X, Z, lengths) + 1e-300).sqrt()
    return (1 + r + r**2 / 3) * torch.exp(-r)


# Each is our kernel and the same by hand, from a scalar, a vector (2,) and another scalar.
KERNELS = {
    "rbf": (lambda a, v, b: ps.RBF(a * b, v), lambda X, Z, a, v, b: a * b * rbf(X, Z, v)),
    "sum": (
        lambda a, v, b: ps.RBF(a, v) + ps.RBF(b, 2 * a, [1]) + ps.Linear(v / 9) + ps.Bias(b),
        lambda X, Z, a, v, b: (
            a * rbf(X, Z, v) + b * rbf(X[:, 1:], Z[:, 1:], 2 * a) + X * v / 9 @ Z.T + b
        ),
    ),
    "product": (
        lambda a, v, b: ps.RBF(a, v) * ps.RBF(b, 3 * b) + ps.Linear(a) * ps.Bias(b),
        lambda X, Z, a, v, b: a * b * (rbf(X, Z, v) * rbf(X, Z, 3 * b) + X @ Z.T),
    ),
    "no expansion": (
        lambda a, v, b: ps.RBF(a, v[0], 0) * ps.Linear(b, 1),
        lambda X, Z, a, v, b: a * b * rbf(X[:, :1], Z[:, :1], v[0]) * X[:, 1:] * Z[:, 1],
    ),
    "matern": (
        lambda a, v, b: ps.Matern52(a * b, v),
        lambda X, Z, a, v, b: a * b * matern52(X, Z, v),
    ),
    "constant": (
        lambda a, v, b: ps.Bias(a * b * v[0]),
        lambda X, Z, a, v, b: a * b * v[0] + 0 * X @ Z.T,
    ),
}


class Gp:
    """Random tensors, from which come a `Posterior` and predictions by triangular solves."""

    def __init__(self, kind, kernel="rbf", points=7, outputs=2, noise=0.05, seed=0):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(points, 2))
        values = {
            "a": 1.3,
            "v": rng.uniform(1.5, 2.5, 2),
            "b": 0.7,
            "X": X,
            "Y": np.sin(X @ rng.normal(size=(2, outputs)) / 2),
            "noise": np.full(points, noise) if kind == "by row" else noise,
            "A": rng.normal(size=(2, outputs)),
            "offset": rng.normal(size=outputs),
        }
        if kind in ("whitened", "plain"):
            values["roots"] = 0.2 * rng.normal(size=(outputs, points, points))
        self.kind, (self.ours, self.by_hand) = kind, KERNELS[kernel]
        self.tensors = [
            torch.tensor(each, dtype=float, requires_grad=True) for each in values.values()
        ]

    def posterior(self, tensors=None):
        a, v, b, X, Y, noise, A, offset, *roots = tensors or self.tensors
        if not roots:
            return ps.Posterior.from_data(self.ours(a, v, b), X, Y, noise, mean=(A, offset))
        kern, whitened = self.ours(a, v, b) + ps.White(b / 9), self.kind == "whitened"
        return ps.Posterior.from_variational(
            kern, X, Y, *roots, noise, whitened=whitened, mean=(A, offset)
        )

    def predict(self, points):
        a, v, b, X, Y, noise, A, offset, *roots = self.tensors
        white = b / 9 if roots else 0
        K = self.by_hand(X, X, a, v, b) + torch.eye(len(X)) * (white if roots else noise).expand(
            len(X)
        )
        factor = torch.linalg.cholesky(K)

        def whiten(columns):
            return torch.linalg.solve_triangular(factor, columns, upper=False)

        across = whiten(self.by_hand(X, points, a, v, b))
        prior = torch.vmap(lambda x: self.by_hand(x[None], x[None], a, v, b)[0, 0])(points) + white
        variance = (prior - (across**2).sum(0))[:, None] + (0 if noise.ndim else noise)
        if not roots:
            values = whiten(Y - X @ A - offset)
        else:
            values, root = (Y, *roots) if self.kind == "whitened" else (whiten(Y), whiten(*roots))
            variance = variance + ((across.T @ root) ** 2).sum(2).T
        return across.T @ values + points @ A + offset, variance.expand(-1, Y.shape[1])


def on_a_grid(gps, means, factors, degree=24):
    nodes, weights = np.polynomial.hermite_e.hermegauss(degree)
    nodes = torch.tensor(list(itertools.product(nodes, repeat=2)))
    weights = torch.tensor(np.outer(weights, weights).ravel() / (2 * math.pi))
    offsets = nodes @ factors.mT
    found = [gp.predict((means[:, None] + offsets).reshape(-1, 2)) for gp in gps]
    values, variances = (
        torch.hstack(each).reshape(len(means), len(nodes), -1) for each in zip(*found, strict=True)
    )
    centred = values - (weights @ values)[:, None]
    covariance = centred.mT * weights @ centred + torch.diag_embed(weights @ variances)
    return (
        weights @ values,
        covariance.diagonal(0, 1, 2),
        covariance,
        offsets.mT * weights @ centred,
    )


def inputs(count, scale=0.3):
    rng = np.random.default_rng(5)
    means, factors = rng.normal(size=(count, 2)) / 2, scale * rng.normal(size=(count, 2, 2))
    return [torch.tensor(each, requires_grad=True) for each in (means, factors)]


def gradients(results, tensors):
    rng = np.random.default_rng(1)
    total = sum(
        (each * torch.tensor(rng.normal(size=each.shape))).sum()
        for each in results
        if each is not None
    )
    return torch.autograd.grad(total, tensors, retain_graph=True, materialize_grads=True)


def assert_close(found, expected, tolerance):
    for index, (one, other) in enumerate(zip(found, expected, strict=False)):
        if one is not None:
            error = (one - other).abs().max()
            assert error <= tolerance * max(other.abs().max(), 1e-3), (index, error)


def compare(gps, count, tolerance, asked=ALL, scale=0.3, degree=24, **options):
    given = inputs(count, scale)
    q, tensors = (
        ps.FullGaussian.from_cholesky(*given),
        [*given, *(x for gp in gps for x in gp.tensors)],
    )
    found = pt.predict([gp.posterior() for gp in gps], q, **asked, **options)
    expected = on_a_grid(gps, *given, degree)[: 2 + len(asked)]
    assert_close(found, expected, tolerance)
    assert_close(gradients(found, tensors), gradients(expected, tensors), tolerance)


@pytest.fixture
def taken(monkeypatch):
    """The names of the ways that gradients have gone."""
    names = set()

    def watch(owner, attribute, name):
        function = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *given: (names.add(name), function(*given))[1])

    watch(by_expansion, "native_vjp", "expansion")
    watch(by_statistics._Adjoint, "add", "statistics")
    watch(by_statistics, "_add_contracted", "contracted")
    watch(by_quadrature.Average, "vjp", "quadrature")
    watch(by_quadrature, "certain_vjp", "certain")
    return names


@pytest.mark.parametrize("kind", ["exact", "by row", "whitened", "plain"])
@pytest.mark.parametrize("kernel", ["rbf", "sum", "product", "constant"])
@pytest.mark.parametrize(("backend", "way"), [("cpu", "expansion"), ("numpy", "statistics")])
def test_every_argument_of_a_list_of_gps(kind, kernel, backend, way, taken):
    if backend not in ps.available_backends():
        pytest.skip("the native library is not built")
    gps = [Gp(kind, kernel), Gp("exact", "sum", 19, 1, seed=1), Gp("whitened", "rbf", 5, 3, seed=2)]
    compare(gps, 2, 1e-8, psicomp=ps.PSICOMP(backend))
    assert taken == {way}


@pytest.mark.parametrize("kind", ["exact", "whitened"])
def test_many_rows_are_contracted_and_never_stored(kind, taken):
    gps, (means, factors) = [Gp(kind, "sum"), Gp(kind, "no expansion", seed=1)], inputs(40, 0.2)
    deviations, tensors = factors[:, 0], [means, factors, *gps[0].tensors, *gps[1].tensors]
    found = pt.predict([gp.posterior() for gp in gps], ps.Gaussian(means, deviations**2))[:2]
    expected = on_a_grid(gps, means, deviations.diag_embed(), 16)[:2]
    assert_close(found, expected, 1e-9)
    assert_close(gradients(found, tensors), gradients(expected, tensors), 1e-8)
    assert taken == {"statistics", "contracted"}


@pytest.mark.parametrize("kind", ["exact", "whitened"])
def test_a_mixture_gives_the_gradients_of_the_kernel_that_it_stands_for(kind):
    compare([Gp(kind, "matern")], 2, 1e-5, scale=0.1, degree=60, psicomp=ps.PSICOMP(tolerance=1e-8))


@pytest.mark.parametrize("kind", ["exact", "whitened"])
@pytest.mark.parametrize("kernel", ["rbf", "constant"])
def test_quadrature(kind, kernel, taken, monkeypatch):
    for route in by_expansion, by_statistics:
        monkeypatch.setattr(route, "serves", lambda *given: False)
    compare([Gp(kind, kernel), Gp("exact", kernel, seed=1)], 2, 1e-8)
    assert taken == {"quadrature"}


@pytest.mark.parametrize("kernel", ["sum", "matern"])
def test_certain_inputs_take_one_node(kernel, taken):
    gp, (means, _) = Gp("whitened", kernel), inputs(5)
    found, expected = pt.predict(gp.posterior(), ps.Gaussian(means, 0.0)), gp.predict(means)
    tensors = [means, *gp.tensors]
    assert_close(gradients(found, tensors), gradients(expected, tensors), 1e-10)
    assert taken == {"certain"}


@pytest.mark.parametrize("noise", [1e-6, 1e-10])
def test_low_noise_keeps_the_variance_and_its_gradient(noise):
    gp, given = Gp("exact", points=60, outputs=1, noise=noise), inputs(3, 1e-6)
    found = pt.predict(gp.posterior(), ps.FullGaussian.from_cholesky(*given)).variance
    expected = on_a_grid([gp], *given, 4)[1]
    assert expected.max() < 3 * noise + 1e-9
    assert_close([found.log()], [expected.log()], 1e-5)
    tensors = gp.tensors[:3] + gp.tensors[5:6]
    assert_close(gradients([found.log()], tensors), gradients([expected.log()], tensors), 1e-3)


def test_sums_over_rows_are_the_same_on_any_number_of_threads(taken):
    gps, given = [Gp("whitened", points=70), Gp("exact", points=50)], inputs(20)
    tensors, found = [x for gp in gps for x in gp.tensors], []
    for threads in 1, 3:
        q, psicomp = ps.FullGaussian.from_cholesky(*given), ps.PSICOMP(threads=threads)
        results = pt.predict([gp.posterior() for gp in gps], q, **ALL, psicomp=psicomp)
        found.append(gradients(results, tensors))
    assert_close(*found, 0)
    assert_close(found[0], gradients(on_a_grid(gps, *given), tensors), 1e-7)


def test_constant_gps_may_stand_beside_traced_ones_and_the_noise_may_be_left_out():
    gps, given = [Gp("exact", seed=seed) for seed in range(3)], inputs(2)
    with torch.no_grad():
        constant = gps[1].posterior()
    q, tensors = ps.FullGaussian.from_cholesky(*given), gps[0].tensors + gps[2].tensors
    found = pt.predict(
        [gps[0].posterior(), constant, gps[2].posterior()], q, **ALL, include_noise=False
    )
    mean, variance, covariance, cross = on_a_grid(gps, *given)
    noise = torch.stack([gp.tensors[5] for gp in gps]).repeat_interleave(2)
    expected = mean, variance - noise, covariance - noise.diag(), cross
    assert type(constant.Z) is np.ndarray
    assert_close(gradients(found, tensors), gradients(expected, tensors), 1e-8)


def test_a_variance_of_zero_has_its_gradient():
    gp = Gp("exact", "sum")
    gp.tensors[2].data.zero_()
    compare([gp], 1, 1e-8)


def test_a_gp_from_arrays_and_added_data():
    gp, given = Gp("exact", "sum", 9), inputs(2)
    a, v, b, X, Y, noise, A, offset = gp.tensors
    q, kern = ps.FullGaussian.from_cholesky(*given), gp.ours(a, v, b)
    expected = gradients(on_a_grid([gp], *given), gp.tensors)
    grown = ps.Posterior.from_data(kern, X[:5], Y[:5], noise, mean=(A, offset))
    grown = grown.with_data(X[5:6], Y[5:6]).with_data(X[6:], Y[6:])
    assert_close(gradients(pt.predict(grown, q, **ALL), gp.tensors), expected, 1e-8)

    A.data.zero_(), offset.data.zero_()
    inverse = torch.linalg.inv(kern.K(X) + noise * torch.eye(9, dtype=float))
    found = pt.predict(ps.Posterior(kern, X, inverse @ Y, inverse, noise), q, **ALL)
    tensors = gp.tensors[:6]
    assert_close(gradients(found, tensors), gradients(on_a_grid([gp], *given), tensors), 1e-8)


def test_the_factorisation_is_differentiated_once_and_the_gp_keeps_its_copies(monkeypatch):
    gp, (mean, factor) = Gp("exact"), inputs(1)
    calls, vjp = [], ps.RBF.covariance_vjp
    monkeypatch.setattr(ps.RBF, "covariance_vjp", lambda *given: (calls.append(1), vjp(*given))[1])
    posterior, q = gp.posterior(), ps.FullGaussian.from_cholesky(mean, factor)
    first = pt.predict(posterior, q).mean
    for _ in range(3):
        found = pt.predict(posterior, q, output_covariance=True)
        q = ps.FullGaussian(found.mean, found.output_covariance)
    found.variance.sum().backward()
    assert len(calls) == 1
    with torch.no_grad():
        for tensor in gp.tensors:
            tensor *= 2
        q = ps.FullGaussian.from_cholesky(mean, factor)
        np.testing.assert_allclose(ps.predict(posterior, q).mean, first, rtol=1e-13)
    pt.predict(posterior, q)
    posterior.woodbury_vector.data *= 0
    A, offset = (each / 2 for each in gp.tensors[6:])
    assert_close([pt.predict(posterior, q).mean], [mean @ A + offset], 1e-14)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernel_matrix(kernel):
    gp, (points, _) = Gp("exact", kernel), inputs(3)
    a, v, b, X = tensors = gp.tensors[:4]
    kern, square = gp.ours(a, v, b), gp.by_hand(X, X, a, v, b)
    found = kern.K(X), kern.K(X, points), kern.Kdiag(X)
    expected = square, gp.by_hand(X, points, a, v, b), square.diagonal()
    assert_close(found, expected, 1e-14)
    assert_close(
        gradients(found, [*tensors, points]), gradients(expected, [*tensors, points]), 1e-12
    )
    assert type(ps.RBF().K(X.detach())) is np.ndarray


def test_transforms_and_the_compiler():
    gp, given = Gp("whitened"), [each.detach() for each in inputs(2)]

    def loss(*tensors):
        q = ps.FullGaussian.from_cholesky(*given)
        return pt.predict(gp.posterior(tensors), q).variance.log().sum()

    def step(posterior, mean):
        return pt.predict(posterior, ps.Gaussian(mean, 0.1)).variance.sum()

    expected = torch.autograd.grad(loss(*gp.tensors), gp.tensors)
    every = tuple(range(len(expected)))
    assert_close(torch.func.grad(loss, every)(*gp.tensors), expected, 1e-12)
    stacked = [torch.stack([2 * each, each]) for each in gp.tensors]
    by_member = torch.vmap(torch.func.grad(loss, every))(*stacked)
    assert_close([each[1] for each in by_member], expected, 1e-11)

    whole = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(whole(*gp.tensors), gp.tensors), expected, 1e-12)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for stance in "default", "fail_on_recompile":
        with torch.compiler.set_stance(stance):
            found = compiled(gp.posterior(), given[0])
        expected = step(gp.posterior(), given[0])
        assert_close(gradients([found], gp.tensors), gradients([expected], gp.tensors), 1e-12)


def test_single_precision_parameters_are_factorised_in_double():
    X = torch.linspace(-2, 2, 40)[:, None]
    lengthscale = torch.nn.Parameter(torch.ones(1))
    gp = ps.Posterior.from_data(ps.RBF(1.0, lengthscale), X, X.sin(), 1e-9)
    found = pt.predict(gp, ps.Gaussian(X[:3], 1e-12)).variance
    exact = ps.Posterior.from_data(ps.RBF(), X, X.sin(), 1e-9)
    assert found.dtype == torch.float32
    np.testing.assert_allclose(
        found.detach(), ps.predict(exact, ps.Gaussian(X[:3], 1e-12))[1], 1e-3
    )


def test_bad_arguments_are_named_at_once_or_when_they_can_be_read():
    a, v, _, X, Y, noise, *_ = Gp("exact").tensors
    kern, q = ps.RBF(a, v), ps.Gaussian(X.detach(), 0.1)
    for arguments, message in [
        ((X, Y[:, 0], noise), r"Y has shape \(7,\)"),
        ((X, Y * torch.nan, noise), r"Y\[0, 0\] is nan"),
        ((X, Y, -noise), "noise_variance is -0.05"),
        ((0 * X, Y, 0.0), "singular at noise_variance=0.0"),
        ((X[:, :1], Y, noise), r"lengthscale of RBF has shape \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            ps.Posterior.from_data(kern, *arguments)

    def variance(noise):
        return pt.predict(ps.Posterior.from_data(ps.RBF(), 0 * X, Y, noise), q).variance.sum()

    for bad in 0 * noise, torch.full((7,), 0.1).index_fill(0, torch.tensor(6), -1e-3):
        with pytest.raises(ValueError, match="Its covariance is singular"):
            torch.func.grad(variance)(bad)
    gp = ps.Posterior.from_data(kern, X, Y, noise)
    with pytest.raises(TypeError, match="being traced by torch"):
        ps.predict(gp, q)
    with pytest.raises(ValueError, match="q has Q = 1 columns; the GP takes Q = 2"):
        pt.predict(gp, ps.Gaussian(X[:, :1], 0.1))


def test_a_psicomp_sets_the_tolerance_of_every_function():
    a, v, _, Z, *_ = Gp("exact").tensors
    q, fine = ps.Gaussian(Z.detach() + 0.1, 0.0), ps.PSICOMP(tolerance=1e-8)
    exact = matern52(Z + 0.1, Z, v) * a
    for backend, low, high in (fine, 0, 2e-8), ("auto", 2e-8, 2e-5):
        kern = ps.Matern52(a, v)
        for psi1 in pt.psi1(kern, Z, q, backend), pt.psicomputations(kern, Z, q, backend).psi1:
            assert low <= (psi1 - exact).abs().max() < high
    compiled = torch.compile(lambda: pt.psi1(kern, Z, q, fine), fullgraph=True, backend="eager")
    assert (compiled() - exact).abs().max() < 2e-8


def test_the_manuals_recipe_for_jacobians_and_hessians(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, gp = run_page(ROOT / "docs/learning.rst"), Gp("exact")
    given = 1.0, [1.0, 1.0], 1.0, page["X"], page["targets"], 0.01, np.zeros((2, 2)), 0.0
    gp.tensors = [torch.as_tensor(each, dtype=float).detach() for each in given]

    def moments(x):
        return torch.cat(on_a_grid([gp], x[None, :2], x[2:].reshape(1, 2, 2))[:2], 1)[0]

    jacobian, x = torch.func.jacrev(moments), page["x"]
    assert_close([page["jacobian"](x)], [jacobian(x)], 1e-10)
    assert_close([page["hessians"](x)], [torch.func.jacrev(jacobian)(x)], 1e-8)
