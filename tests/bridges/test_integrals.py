"""Integrals and uniform inputs in both frameworks, against differences of NumPy's values."""

import numpy as np
import pytest

import psistats as ps
from tests.bridges.cases import ALL, KERNELS

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed-form:psistats.ApproximationWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 2))
ARRAYS = [
    np.array(1.3),
    np.array([1.1, 2.0]),
    np.array(0.7),
    X,
    np.sin(X),
    X[:2] / 2,
    np.abs(X[2:4]),
]
FORMS = {
    "uniform": lambda mean, size: ps.Uniform(mean, mean + size),
    "gaussian": lambda mean, size: ps.Gaussian(mean, size[0] / 9),
    "full": lambda mean, size: ps.FullGaussian.from_cholesky(mean, size / 3),
}
CASES = [(kernel, form) for kernel in KERNELS for form in FORMS if kernel != "list of tensors"]


def total(module, kernel, form, a, v, b, Z, Y, mean, size):
    kern, q = KERNELS[kernel](a, v, b), FORMS[form](mean, size)
    gps = [
        ps.Posterior.from_data(kern, Z, Y, b / 5, mean=(Y[:2], a)),
        ps.Posterior.from_variational(kern + ps.White(0.1), Z, Y, Z @ Z.T / 9),
    ]
    results = [*module.integrate(gps, q)]
    if form == "uniform" and kernel in ("product", "quadrature"):
        results += *module.predict(gps, q, **ALL), *module.psicomputations(kern, Z, q)
        results += [module.psi_covariance(kern, Z, q)]
    return sum((each**2).sum() for each in results)


def assert_matches_differences(gradients, kernel, form):
    for index, (array, gradient) in enumerate(zip(ARRAYS, gradients, strict=True)):
        step = 1e-5 * RNG.normal(size=array.shape)
        up, down = (
            total(ps, kernel, form, *ARRAYS[:index], array + each, *ARRAYS[index + 1 :])
            for each in (step, -step)
        )
        assert np.vdot(gradient, step) == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-11), index


@pytest.mark.parametrize(("kernel", "form"), CASES)
def test_torch(kernel, form):
    torch, pt = pytest.importorskip("torch"), pytest.importorskip("psistats.torch")
    tensors = [torch.tensor(each, requires_grad=True) for each in ARRAYS]
    found = torch.autograd.grad(total(pt, kernel, form, *tensors), tensors)
    assert_matches_differences(found, kernel, form)


def test_torch_compiles_and_maps_an_acquisition_function():
    torch, pt = pytest.importorskip("torch"), pytest.importorskip("psistats.torch")
    gp, centres = ps.Posterior.from_data(ps.RBF(), X, X[:, :1], 0.1), torch.tensor(X)

    def bound(centre, radius=0.2):
        found = pt.integrate(gp, ps.Uniform(centre[None] - radius, centre[None] + radius))
        return (found.mean + found.variance.sqrt()).sum()

    slopes = torch.vmap(torch.func.grad(bound))
    found = torch.compile(slopes, fullgraph=True, backend="aot_eager")(centres)
    torch.testing.assert_close(
        found, torch.stack([torch.func.grad(bound)(each) for each in centres])
    )
    with pytest.raises(ValueError, match=r"high - low is -0.4 at \[0, 0\]"):
        bound(centres[0].requires_grad_(), -0.2)


@pytest.mark.parametrize("form", FORMS)
def test_jax(form):
    jax, pj = pytest.importorskip("jax"), pytest.importorskip("psistats.jax")
    jax.config.update("jax_enable_x64", True)
    found = jax.jit(jax.grad(lambda arrays: total(pj, "product", form, *arrays)))(ARRAYS)
    assert_matches_differences(found, "product", form)
    gp, q = ps.Posterior.from_data(ps.RBF(), X, X, 0.1), FORMS[form](*ARRAYS[-2:])
    np.testing.assert_allclose(jax.jit(pj.integrate)(gp, q), ps.integrate(gp, q), rtol=1e-12)
