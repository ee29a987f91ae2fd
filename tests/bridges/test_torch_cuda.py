"""The PyTorch operation on CUDA tensors, and on CPU tensors that pass for them on the emulator."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import psistats as ps
from psistats.arrays.device import DeviceArray
from tests.bridges.test_torch import both_forms, loss, plain, rbf, statistics, tensors, torch
from tests.cuda.conftest import emulated, register  # noqa: F401
from tests.oracles import assert_all_close

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def interface_of(tensor):
    """As PyTorch's own, this refuses a tensor that requires a gradient."""
    if tensor.requires_grad:
        raise RuntimeError("can't get __cuda_array_interface__ on a variable that requires grad")
    return {**tensor.numpy().__array_interface__, "version": 2}


def as_tensor(given, *arguments, original=torch.as_tensor, **options):
    """Reads the emulator's memory in place, as PyTorch does a GPU's."""
    if isinstance(given, DeviceArray):
        memory = (ctypes.c_double * given.size).from_address(given.pointer)
        memory.owner, given = given, np.ctypeslib.as_array(memory).reshape(given.shape)
    return original(given, *arguments, **options)


@pytest.fixture(params=["emulator", pytest.param("GPU", marks=needs_gpu)])
def device(request, monkeypatch):
    """The device of the tensors that take the path of CUDA tensors."""
    if request.param == "GPU":
        return "cuda"
    request.getfixturevalue("register")(request.getfixturevalue("emulated"))
    monkeypatch.setattr("psistats.torch._GPU", "cpu")
    monkeypatch.setattr(torch.Tensor, "__cuda_array_interface__", property(interface_of))
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=int))
    return "cpu"


def results(given):
    return *statistics(*given), *torch.autograd.grad(loss(*given), given)


@pytest.fixture
def expected(slab):
    """List it before ``device``."""
    return plain(results(tensors(slab)))


@both_forms
def test_matches_the_cpu_and_passes_gradcheck(slab, expected, device):
    given = tensors(slab, device=device)
    assert {each.device.type for each in results(given)} == {device}
    assert_all_close(plain(results(given)), expected, 1e-12)
    assert torch.autograd.gradcheck(statistics, given)


@both_forms
def test_results_may_be_edited_in_place(slab, device):
    given = tensors(slab, device=device)
    unedited = torch.autograd.grad(sum(each.sum() for each in statistics(*given)), given)
    psi0, psi1, psi2 = statistics(*given)
    psi0 += 1
    psi1 += 1
    psi2 += 1e-6
    found = torch.autograd.grad(psi0.sum() + psi1.sum() + psi2.sum(), given)
    assert_all_close(plain(found), plain(unedited), 0)


def test_a_direct_call_takes_tensors_that_require_gradients(device):
    mean = torch.zeros(3, 2, dtype=torch.float64, device=device, requires_grad=True)
    with torch.no_grad(), ps.profile() as profile:
        assert (ps.psi1(ps.RBF(), [[0, 0]], ps.Gaussian(mean, 0.0)) == 1).all()
    assert transferred(profile) > 0


def transferred(profile):
    return sum(tally.transfer_bytes for tally in profile._tallies.values())


def test_rows_never_touch_the_host(device):
    mean = torch.randn(3000, 2, dtype=torch.float64, device=device, requires_grad=True)
    with ps.profile() as profile:
        rbf(1.0, 1.0, mean[:3].detach(), mean, 0.1)[2].sum().backward()
    assert 0 < transferred(profile) < 3000


@needs_gpu
def test_waits_for_the_current_stream():
    mean = torch.zeros(1000, 2, dtype=torch.float64, device="cuda")
    Z, spread = torch.ones_like(mean[:3]), torch.zeros_like(mean)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        mean += 1
        assert (rbf(1.0, 1.0, Z, mean, spread)[1] == 1).all()
