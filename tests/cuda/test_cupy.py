"""The CuPy adapter on the driver double, through stand-ins for CuPy's runtime."""

import configparser
import functools
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from psistats import BackendError
from psistats.backends.cuda import libcuda
from psistats.backends.cuda.backend import CupyBackend
from tests.cuda import double
from tests.cuda.adapters import DOUBLE, Adapter, assert_works, on_a_new_thread

cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
from tests.cuda import cupy_double  # noqa: E402


@pytest.fixture
def backend(register, monkeypatch):
    cupy_double.install(monkeypatch.setattr)
    register(gpu := CupyBackend())
    return gpu


class TestAdapter(Adapter):
    pass


def test_it_names_the_device_and_the_library(backend):
    assert backend.describe() == f"driver double (not a GPU), CuPy {cupy.__version__}"


def test_the_extra_advised_for_an_old_driver_brings_the_headers(monkeypatch):
    monkeypatch.setenv("PSISTATS_DOUBLE_VERSION", "12080")
    with pytest.raises(BackendError, match="pip install") as caught:
        CupyBackend()
    (setup := configparser.ConfigParser()).read(double.ROOT / "setup.cfg", "utf-8")
    extra = re.search(r'"\.\[(.+)\]', str(caught.value))[1]
    assert setup["options.extras_require"][extra].startswith("cupy-cuda12x[ctk]")


@on_a_new_thread
def test_the_callers_stream_and_device_stay_current(backend):
    (stream := cupy.cuda.Stream(non_blocking=True)).use()
    assert_works(backend, device=1)
    assert cupy.cuda.get_current_stream() is stream
    assert cupy.cuda.runtime.getDevice() == 0


@on_a_new_thread
def test_the_caller_can_launch_afterwards(backend):
    assert_works(backend)
    cupy_double.ensure_context()
    assert libcuda.current_context() == libcuda.primary_context(0)


def test_cupys_own_pool_makes_room(backend, monkeypatch):
    with (gpu := backend.gpu(None)).session():
        cupy_double.cached.append(libcuda.allocate(2**23))
        monkeypatch.setenv("PSISTATS_DOUBLE_BYTES", str(DOUBLE.double_used_bytes()))
        assert gpu.empty(2**20).pointer


def test_it_compiles_after_the_main_thread_has_ended():
    script = """import threading, psistats as ps
from tests.cuda import cupy_double
cupy_double.install()

def late():
    threading.main_thread().join()
    print(ps.psi1(ps.RBF(), [[0, 0]], ps.Gaussian([[0, 0]], 0), "cupy"))

threading.Thread(target=late).start()"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[1.]]\n"


def test_pytorchs_cache_makes_room(backend, monkeypatch):
    with (gpu := backend.gpu(None)).session():
        empty_cache = functools.partial(libcuda.free, libcuda.allocate(2**23))
        torch = SimpleNamespace(cuda=SimpleNamespace(empty_cache=empty_cache))
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setenv("PSISTATS_DOUBLE_BYTES", str(DOUBLE.double_used_bytes()))
        assert gpu.empty(2**20).pointer
