"""The PyTorch operation `rbf`, on CPU tensors."""

import numpy as np
import pytest

from psistats.bridge import batches
from tests.bridges.cases import arguments, direct
from tests.oracles import assert_all_close

torch = pytest.importorskip("torch", reason="PyTorch is not installed; .ci/run tests this bridge")
from psistats.torch import rbf  # noqa: E402

both_forms = pytest.mark.parametrize("slab", [False, True], ids=["gaussian", "spike and slab"])


def tensors(slab, dtype=torch.float64, device="cpu"):
    return [
        torch.tensor(each, dtype=dtype, device=device, requires_grad=True)
        for each in arguments(slab)
    ]


def statistics(*given):
    return rbf(*given[:-1], weights=given[-1])


def loss(*given):
    psi0, psi1, psi2 = statistics(*given)
    return psi0.sum() + psi1.sin().sum() + psi2.tril().square().sum()


def plain(results):
    return [each.detach().cpu().numpy() for each in results]


@both_forms
def test_values_and_gradcheck(slab):
    assert_all_close(plain(statistics(*tensors(slab))), direct(*arguments(slab)), 1e-13)
    assert torch.autograd.gradcheck(statistics, tensors(slab))


def test_shared_and_plain_arguments():
    variance, _, Z, mean, *_ = tensors(False)
    scalar, by_column = variance.detach().requires_grad_(), mean[0].detach().abs().requires_grad_()
    assert torch.autograd.gradcheck(lambda a, b: rbf(1.0, a, Z, mean, b, 0.5), (scalar, by_column))
    assert rbf(1, [1, 2], Z, mean[:0], 0.1)[1].shape == (0, 3)


@both_forms
def test_compiles_to_one_graph(slab):
    given = tensors(slab)
    compiled = torch.autograd.grad(torch.compile(loss, fullgraph=True)(*given), given)
    assert_all_close(plain(compiled), plain(torch.autograd.grad(loss(*given), given)), 1e-12)


def test_float32_is_computed_in_float64():
    given = tensors(True, torch.float32)
    results = statistics(*given)
    expected = [each.astype(np.float32) for each in direct(*plain(given))]
    assert {each.dtype for each in (*results, *torch.autograd.grad(loss(*given), given))} == {
        torch.float32
    }
    assert_all_close(plain(results), expected, 0)


def test_inputs_are_not_copied_and_are_all_that_is_saved(monkeypatch):
    given, saved, seen, values = tensors(True), [], [], batches.values
    monkeypatch.setattr(batches, "values", lambda *all_: seen.extend(all_[2]) or values(*all_))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        statistics(*given)
    addresses = [each.data_ptr() for each in given[2:]]
    assert [each.data_ptr() for each in saved[1:]] == addresses
    assert [each.ctypes.data for each in seen[1:] if each is not None] == addresses


@pytest.mark.parametrize(
    "second_derivative",
    [
        lambda f, x: torch.autograd.grad(
            torch.autograd.grad(f(x), x, create_graph=True)[0].sum(), x
        ),
        torch.autograd.functional.hessian,
        lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),)),
        lambda f, x: torch.func.jvp(
            lambda y: torch.func.jvp(lambda z: z * f(y), (x,), (x,)), (x,), (x,)
        ),
        lambda f, x: torch.func.hessian(f)(x),
        lambda f, x: torch.func.jacrev(torch.func.grad(f))(x),
    ],
)
def test_second_and_forward_derivatives_raise(second_derivative):
    variance, lengthscale, *rest = tensors(False)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        second_derivative(lambda x: statistics(variance, x, *rest)[1].sum(), lengthscale)


def test_bad_arguments_are_named():
    variance, lengthscale, Z, mean, spread, _ = tensors(False)
    with pytest.raises(ValueError, match=r"input_variance has shape \(4,\)"):
        rbf(variance, lengthscale, Z, mean, spread[:, 0])
    with pytest.raises(ValueError, match=r"lengthscale\[0\] is -1.1"):
        rbf(variance, -lengthscale, Z, mean, spread)
    with pytest.raises(TypeError, match="Z holds complex"):
        rbf(variance, lengthscale, Z + 0j, mean, spread)
