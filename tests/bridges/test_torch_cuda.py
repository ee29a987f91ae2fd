"""The PyTorch operation, on CUDA tensors. These need a GPU."""

import pytest

import psistats as ps
from tests.bridges.test_torch import both_forms, loss, plain, rbf, statistics, tensors, torch
from tests.oracles import assert_all_close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@both_forms
def test_matches_the_cpu_and_passes_gradcheck(slab):
    given, on_host = tensors(slab, device="cuda"), tensors(slab)
    results = (*statistics(*given), *torch.autograd.grad(loss(*given), given))
    expected = (*statistics(*on_host), *torch.autograd.grad(loss(*on_host), on_host))
    assert all(each.is_cuda for each in results)
    assert_all_close(plain(results), plain(expected), 1e-12)
    assert torch.autograd.gradcheck(statistics, given)


def test_rows_never_touch_the_host():
    mean = torch.randn(100_000, 4, dtype=torch.float64, device="cuda", requires_grad=True)
    with ps.profile() as profile:
        rbf(1.0, 1.0, mean[:8].detach(), mean, 0.1)[2].sum().backward()
    assert 0 < sum(tally.transfer_bytes for tally in profile._tallies.values()) < 100_000


def test_waits_for_the_current_stream():
    mean = torch.zeros(1000, 2, dtype=torch.float64, device="cuda")
    Z, spread = torch.ones_like(mean[:3]), torch.zeros_like(mean)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        mean += 1
        assert (rbf(1.0, 1.0, Z, mean, spread)[1] == 1).all()
