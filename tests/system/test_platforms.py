"""What differs between operating systems."""

import pkgutil

import numpy as np
import pytest

from psistats import BackendError
from psistats.backends.cuda import libcuda
from psistats.backends.cuda.backend import PycudaBackend
from psistats.system.machine import total_memory


def test_the_size_of_the_memory_is_known():
    assert np.ones(10**7).nbytes < total_memory() < 2**48


@pytest.mark.parametrize(
    "message",
    [
        "libcuda.so.1: cannot open shared object file: No such file or directory",
        "DLL load failed while importing _driver: The specified module could not be found.",
    ],
)
@pytest.mark.parametrize(("has_driver", "cause"), [(False, "finds no GPU"), (True, "Reinstall")])
def test_a_missing_cuda_driver_is_told_from_a_broken_library(
    monkeypatch, message, has_driver, cause
):
    def fail(_):
        raise ImportError(message)

    monkeypatch.setattr(pkgutil, "resolve_name", fail)
    monkeypatch.setattr(libcuda, "is_installed", lambda: has_driver)
    with pytest.raises(BackendError, match=cause):
        PycudaBackend()
