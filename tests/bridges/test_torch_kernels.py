"""Kernels and inputs that hold PyTorch's tensors, under each of its transforms."""

import numpy as np
import pytest

import psistats as ps
from psistats.bridge import batches
from psistats.bridge.operations import Expectations, Operands, Place
from tests.bridges import cases
from tests.oracles import assert_all_close

torch = pytest.importorskip("torch", reason="PyTorch is not installed; .ci/run tests this bridge")
import psistats.torch as pt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")


def tensors(count=3, dtype=torch.float64):
    return [torch.tensor(each, dtype=dtype, requires_grad=True) for each in cases.arrays(count)]


def plain(results):
    return [each.detach().numpy() for each in results]


def scalar(function):
    return lambda *given: sum(each.sin().sum() for each in function(*given))


def gradients(function, given):
    return torch.autograd.grad(scalar(function)(*given), given, materialize_grads=True)


@pytest.mark.parametrize(("kernel", "form"), cases.EVERY_PAIR)
def test_statistics_and_gradcheck(kernel, form):
    function, expected = (cases.everything(module, kernel, form) for module in (pt, ps))
    assert_all_close(plain(function(*tensors())), expected(*cases.arrays()), 1e-14)
    assert torch.autograd.gradcheck(function, tensors(), fast_mode=True, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("form", ["gaussian", "one variance", "full", "one covariance"])
@pytest.mark.parametrize("kernel", [ps.RBF, ps.Matern52])
def test_predict_and_gradcheck(kernel, form):
    function, expected = (
        cases.moments(module, cases.dynamics(kernel), form) for module in (pt, ps)
    )
    assert_all_close(plain(function(*tensors()[5:])), expected(*cases.arrays()[5:]), 1e-13)
    assert torch.autograd.gradcheck(function, tensors(2)[5:], atol=1e-7, rtol=1e-5)


def test_predict_leaves_out_what_was_not_asked_for():
    mean, spread = tensors()[5:7]
    found = pt.predict(cases.dynamics(), ps.Gaussian(mean, spread), input_output_covariance=True)
    assert found.output_covariance is None
    assert found.input_output_covariance.shape == (3, 2, 3)


def test_a_refit_does_not_reach_a_pending_gradient():
    given, gps = tensors()[5:], cases.dynamics()
    function = cases.moments(pt, gps, "full")
    expected, pending = gradients(function, given), scalar(function)(*given)
    gps[0].kern.variance = 3.0
    found = torch.autograd.grad(pending, given, materialize_grads=True)
    assert_all_close(plain(found), plain(expected), 0)


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("batched", [(5,), (5, 6, 7, 8), (4, 6), (1,), (3, 5)])
def test_vmap_equals_a_loop_in_values_and_gradients(form, batched):
    function, given = cases.everything(pt, "product", form), tensors()
    axes = tuple(0 if index in batched else None for index in range(len(given)))
    stacked = [
        x if axis is None else torch.stack([x, x / 2]) for x, axis in zip(given, axes, strict=True)
    ]
    members = [
        [x if axis is None else x[i] for x, axis in zip(stacked, axes, strict=True)] for i in (0, 1)
    ]

    def looped(function):
        return [torch.stack(each) for each in zip(*(function(*x) for x in members), strict=True)]

    found, expected = torch.vmap(function, axes)(*stacked), looped(function)
    assert_all_close(plain(found), plain(expected), 1e-13)
    options = {"materialize_grads": True, "retain_graph": True}
    of_both = (
        torch.autograd.grad(scalar(lambda r=r: r)(), given, **options) for r in (found, expected)
    )
    assert_all_close(*map(plain, of_both), 1e-12)
    each_own = torch.func.grad(scalar(function), tuple(range(len(given))))
    assert_all_close(plain(torch.vmap(each_own, axes)(*stacked)), plain(looped(each_own)), 1e-12)


def test_jacrev_and_nested_vmap():
    given, function = tensors(2)[5:], cases.moments(pt, cases.dynamics(), "full")
    found = torch.func.jacrev(function, (0, 3))(*given)
    for by_output, expected in zip(
        found, torch.autograd.functional.jacobian(function, tuple(given)), strict=True
    ):
        assert_all_close(plain(by_output), plain(expected[::3]), 1e-12)
    means, variances, Z = torch.randn(3, 4, 2).double(), torch.rand(5).double(), torch.ones(2, 2)

    def psi2(mean, variance):
        return pt.psicomputations(ps.RBF(), Z, ps.Gaussian(mean, variance)).psi2

    found = torch.vmap(torch.vmap(psi2, (None, 0)), (0, None))(means, variances)
    assert_all_close([found[2, 3].numpy()], [psi2(means[2], variances[3]).numpy()], 1e-14)


def test_vmap_over_inputs_is_one_call_each_way(monkeypatch):
    runs, (a, v, _, Z, *_) = cases.watch_programs(monkeypatch), tensors()
    means = torch.randn(50, 3, 2, dtype=torch.float64, requires_grad=True)
    found = torch.vmap(lambda x: pt.psicomputations(ps.RBF(a, v), Z, ps.Gaussian(x, 0.1)))(means)
    found.psi2.sum().backward()
    assert [run[0] for run in runs] == [150, 150]


def test_only_what_is_needed_is_differentiated(monkeypatch):
    runs, (_, v, _, Z, _, mean, *_) = cases.watch_programs(monkeypatch), tensors()
    pt.psicomputations(ps.RBF(1.0, v), Z.detach(), ps.Gaussian(mean, 0.1)).psi1.sum().backward()
    assert runs[1] == (3, (False, "rows", None), {"theta", "mean"})


@pytest.mark.parametrize("kernel", ["rbf", "matern and linear", "periodic"])
def test_one_variance_takes_matrix_products_and_gets_the_sum_of_the_rows_gradients(kernel):
    rng = np.random.default_rng(0)
    Z, mean, upstream = (
        rng.normal(size=(20, 4)),
        rng.normal(size=(300, 4)),
        rng.normal(size=(20, 20)),
    )
    kern = cases.KERNELS[kernel](1.2, np.array([1.0, 2.0, 1.5, 3.0]), 0.7) + ps.RBF()
    variance = torch.tensor([0.1, 0.2, 0.0, 0.4], dtype=torch.float64, requires_grad=True)
    q = ps.Gaussian(mean, variance.detach())
    assert "matrix products" in ps.PSICOMP().plan(kern, Z, q).method
    psi2 = pt.psicomputations(kern, Z, ps.Gaussian(mean, variance)).psi2
    psi2.backward(torch.tensor(upstream))
    given = kern, np.zeros(300), np.zeros((300, 20)), upstream, Z, q
    by_row = ps.psiDerivativecomputations(*given, "numpy").dS
    assert_all_close([variance.grad.numpy()], [by_row.sum(axis=0)], 1e-11)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_to_one_graph(backend):
    gps, outside = cases.dynamics(), ps.Matern32(1.0, [1.0, 2.0], active_dims=[1, 0])

    def function(a, v, b, Z, weights, mean, spread, on, C):
        q = ps.FullGaussian(mean, C)
        return (
            *pt.psicomputations(ps.Matern52(a, v) + ps.Linear(b), Z, q, weights=weights),
            pt.cross_psi2(outside, Z, ps.RBF(0.5, [a, 2.0]), Z, ps.SpikeAndSlab(mean, spread, on)),
            *pt.predict(gps, q, **cases.ALL),
        )

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for count in (3, 4, 5) if backend == "aot_eager" else (3,):
        given = tensors(count)
        assert_all_close(plain(compiled(*given)), plain(function(*given)), 1e-13)
        assert_all_close(
            plain(gradients(compiled, given)), plain(gradients(function, given)), 1e-12
        )
        gps[0].kern.variance *= 1.01


def test_a_compiled_function_follows_another_gp_and_composes_with_the_transforms():
    def slopes(gps, means):
        def variance(mean):
            return pt.predict(gps, ps.Gaussian(mean[None], 0.1)).variance.sum()

        return torch.vmap(torch.func.grad(variance))(means)

    compiled, means = (
        torch.compile(slopes, fullgraph=True, backend="aot_eager"),
        tensors()[5].detach(),
    )
    for gps in cases.dynamics(), cases.dynamics(noise=0.5):
        assert_all_close(plain([compiled(gps, means)]), plain([slopes(gps, means)]), 1e-13)


def test_a_compiled_jacobian_of_a_rollout_keeps_each_steps_gp_and_options():
    gps, psicomp = (cases.dynamics(noise=noise)[0] for noise in (0.01, 0.5)), ps.PSICOMP("numpy")
    steps = list(zip(gps, (None, psicomp), strict=True))

    def rollout(mean):
        covariance = torch.tensor([[1, 1e-8], [0, -1e-7]])  # forgiven in single precision only
        for gp, psicomp in steps:
            q = ps.FullGaussian(mean, covariance)
            found = pt.predict(gp, q, output_covariance=True, psicomp=psicomp)
            mean, covariance = found.mean, found.output_covariance
        return covariance

    jacobian, mean = torch.func.jacrev(rollout), tensors()[5].detach()
    compiled = torch.compile(jacobian, fullgraph=True, backend="aot_eager")
    assert_all_close(plain([compiled(mean)]), plain([jacobian(mean)]), 1e-13)


def test_a_whole_training_step_compiles_with_dynamic_shapes():
    gps, (_, v, _, Z, *_) = cases.dynamics(), tensors()

    def step(mean, covariance):
        q = ps.FullGaussian(mean, covariance)
        (pt.predict(gps, q).variance.sum() + pt.psi1(ps.RBF(1.0, v), Z, q).sum()).backward()

    found, expected = tensors()[5::3], tensors()[5::3]
    torch.compile(step, backend="aot_eager", dynamic=True)(*found)
    step(*expected)
    assert_all_close(plain(x.grad for x in found), plain(x.grad for x in expected), 1e-13)


def test_opcheck_and_tags():
    _, v, _, Z, weights, mean, spread, *_ = tensors()
    key = repr(((("Linear", None, (2,)),), (True, "rows", "sums"), "auto"))
    given = key, v, Z, None, mean, spread, None, weights
    assert set(torch.library.opcheck(torch.ops.psistats.values, given).values()) == {"SUCCESS"}
    for operator in torch.ops.psistats.values, torch.ops.psistats.gradients:
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.parametrize("kernel", ["rbf", "product"])
def test_results_can_be_edited_in_place(kernel):
    def edited(*given):
        results = [
            *cases.everything(pt, kernel, "full")(*given),
            *cases.moments(pt, cases.dynamics(), "full")(*given[5:]),
        ]
        results[2].diagonal().add_(1e-3)
        return tuple(each.mul_(2) for each in results)

    assert torch.autograd.gradcheck(edited, tensors(), fast_mode=True)


@pytest.mark.parametrize("traced", [False, True])
def test_the_results_have_the_type_of_the_tensors(traced):
    given = [each if traced else each.detach() for each in tensors(dtype=torch.float32)]
    results = [
        *cases.everything(pt, "matern and linear", "full")(*given),
        *cases.moments(pt, cases.dynamics(), "gaussian")(*given[5:]),
    ]
    assert {each.dtype for each in results} == {torch.float32}


def test_layouts_that_users_hold():
    _, v, _, Z, _, mean, *_ = tensors()
    q, points = ps.Gaussian(mean, 0.1), Z.detach().numpy()
    expected = plain([pt.psi1(ps.RBF(1.0, v), Z, q)])
    for lengthscale in v[None], v.detach()[None], list(v):
        found = pt.psi1(ps.RBF(1.0, lengthscale), points[::-1].copy()[::-1], q)
        assert_all_close(plain([found]), expected, 0)
    with pytest.raises(TypeError, match="Z is a masked array"):
        pt.psi1(ps.RBF(), np.ma.masked_less(points, 0), q)
    with pytest.raises(TypeError, match="mean is a masked array"):
        pt.psi1(ps.RBF(), Z, ps.Gaussian(np.ma.masked_less(points, 0), v))
    with pytest.raises(TypeError, match="Z is a sparse or masked tensor"):
        pt.psi1(ps.RBF(), Z.detach().to_sparse(), q)


def test_a_parameter_is_followed_through_its_updates():
    length = torch.nn.Parameter(torch.ones(1, 2, dtype=torch.float64), requires_grad=False)
    kern, q = ps.Matern52(1.0, length), ps.Gaussian([[0.0, 0.0]], 0.1)
    length.mul_(2).requires_grad_()
    found = pt.psi1(kern, [[1.0, 1.0]], q)
    assert_all_close(plain([found]), [ps.psi1(ps.Matern52(1.0, [2, 2]), [[1.0, 1.0]], q)], 0)
    assert torch.autograd.grad(found.sum(), length)[0].min() > 0


@pytest.mark.parametrize("kernel", cases.KERNELS)
def test_the_numpy_functions_take_tensors_only_where_no_gradient_is_lost(kernel):
    given, arrays = tensors(), cases.arrays()
    kern, q = cases.KERNELS[kernel](*given[:3]), ps.Gaussian(*given[5:7])
    with pytest.raises(TypeError, match=r"being traced by torch.*psistats.torch"):
        ps.psi1(kern, arrays[3], q)
    expected = cases.KERNELS[kernel](*arrays[:3]), arrays[3], ps.Gaussian(*arrays[5:7])
    with torch.no_grad():
        assert_all_close(ps.psicomputations(kern, given[3], q), ps.psicomputations(*expected), 0)
        assert type(ps.Gaussian(*given[5:7]).mean) is np.ndarray


def test_what_is_not_supported_is_named():
    a, v, _, Z, _, mean, spread, on, C = tensors()
    gps, q = cases.dynamics(), ps.Gaussian(mean, spread)
    with pytest.raises(NotImplementedError, match="not spike-and-slab"):
        pt.predict(gps, ps.SpikeAndSlab(mean, spread, on)).mean.sum().backward()
    with pytest.raises(ValueError, match="covariance of row 0 is not symmetric"):
        pt.psi1(ps.RBF(), Z, ps.FullGaussian(mean, C + torch.ones(2, 2).triu()))
    with pytest.raises(ValueError, match=r"lengthscale of RBF has shape \(2,\)"):
        pt.psi1(ps.RBF(a, v, 0), Z, q)
    gps[0].kern.variance = a
    with pytest.raises(TypeError, match="variance is being traced by torch"):
        pt.predict(gps, q)


def test_a_gpy_kernel_is_a_constant():
    GPy, (*_, Z, _, mean, spread, _, _) = pytest.importorskip("GPy"), tensors()
    q, kern = ps.Gaussian(mean, spread), GPy.kern.RBF(2, 1.5) + GPy.kern.Bias(2)
    assert_all_close(
        plain([pt.psi1(kern, Z, q)]), plain([pt.psi1(ps.RBF(1.5) + ps.Bias(), Z, q)]), 0
    )
    with pytest.raises(TypeError, match="GPy kernel MLP has no twin"):
        pt.psi1(GPy.kern.MLP(2), Z, q)


def test_the_array_functions_of_a_gpu_give_the_same_on_cpu_tensors():
    class WithTorch(Place):
        xp, adopt, to_host = torch, staticmethod(torch.as_tensor), staticmethod(torch.Tensor.numpy)

    _, v, _, Z, weights, mean, _, _, C = cases.arrays()
    operation = Expectations((("Linear", None, (2,)),), (False, None, "sums"), "auto")
    C[0, 0, 1] += 1e-3  # so that each takes the symmetric part
    given = [v[None], Z[None], None, np.stack([mean, -mean]), C[None, :1], None, weights[None]]
    upstream, wanted = np.ones((2, 3, 3)), {"theta": (1, 2), "variance": (1, 1, 2, 2)}
    found = []
    for place in Place(), WithTorch():
        operands = Operands(*(None if each is None else place.adopt(each) for each in given))
        found.append(batches.values(operation, place, operands))
        found[-1] += batches.gradients(operation, place, operands, [place.adopt(upstream)], wanted)
    assert_all_close(plain(found[1]), found[0], 1e-14)


def test_the_gradient_of_a_prediction_does_not_compute_it_again():
    mean, _, _, C = tensors(1)[5:]
    with ps.profile() as profile:
        pt.predict(cases.dynamics(), ps.FullGaussian(mean, C)).variance.sum().backward()
    assert [(stage, tally.calls) for (_, stage), tally in profile._tallies.items()] == [
        ("moments", 2)
    ]
