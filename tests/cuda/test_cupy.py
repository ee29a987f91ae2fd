"""The CuPy adapter without a GPU: each call must fit CuPy's own signature, and is then emulated.

CuPy's runtime does not accept the driver double, so none of CuPy's host code runs here.
"""

import contextlib
import ctypes
import inspect
import re
from types import SimpleNamespace

import pytest

from psistats.backends.base import NoGpuError
from psistats.backends.cuda.backend import CupyBackend
from psistats.backends.reference import NumpyBackend
from psistats.rows import Form
from tests.conformance import random_problem, run
from tests.cuda.emulator import EmulatedDriver
from tests.oracles import assert_all_close

cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
_C_TYPES = {"intptr_t": int, "size_t": int, "int": int, "str": str, "tuple": tuple}


def checked(real, stand_in):
    """``stand_in``, called by the parameter names that Cython wrote in ``real``'s docstring."""
    parameters, types = [], {}
    for text in re.match(r"[\w.]+\(([^*\n]*?)(?:, \*.*)?\)(?: ->.*)?$", real.__doc__, re.M)[
        1
    ].split(", "):
        *kind, name = text.partition("=")[0].split() or ["self"]
        if name != "self":
            default = None if "=" in text else inspect.Parameter.empty
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            )
            types[name] = _C_TYPES.get("".join(kind), object)

    def call(*args, **kwargs):
        given = inspect.Signature(parameters).bind(*args, **kwargs).arguments
        assert all(isinstance(value, types[name]) for name, value in given.items()), given
        return stand_in(**given)

    return call


@pytest.fixture
def emulated_cupy(emulated, monkeypatch):
    driver, runtime, real_kernel = EmulatedDriver(0), cupy.cuda.runtime, cupy.RawKernel
    starts = set()

    def alloc(size):
        pointer, memory = driver.allocate(size)
        starts.add(range(pointer, pointer + size))
        return SimpleNamespace(ptr=pointer, memory=memory)

    def memcpy(dst, src, size, kind):
        device = {runtime.memcpyHostToDevice: dst, runtime.memcpyDeviceToHost: src}[kind]
        assert any(device in allocation for allocation in starts)
        ctypes.memmove(dst, src, size)

    def raw_kernel(code, name, options):
        real_kernel(code, name, options)
        (built,) = driver.compile(code, [name])

        def launch(grid, block, args):
            (job,) = args
            assert job.size == 1  # only such an array is passed by value
            driver.launch(built, grid, *block, job)

        kernel = checked(real_kernel.__call__, launch)
        kernel.compile = checked(real_kernel.compile, lambda: None)
        return kernel

    for owner, name, stand_in in [
        (runtime, "getDeviceCount", lambda: 1),
        (
            runtime,
            "getDeviceProperties",
            lambda device: {"name": b"none", "multiProcessorCount": 1},
        ),
        (runtime, "deviceSynchronize", driver.synchronize),
        (runtime, "memset", lambda ptr, value, size: ctypes.memset(ptr, value, size)),
        (runtime, "memcpy", memcpy),
        (cupy.cuda, "alloc", alloc),
        (cupy.cuda, "Device", lambda device: driver.activate()),
        (cupy, "RawKernel", raw_kernel),
    ]:
        monkeypatch.setattr(owner, name, checked(getattr(owner, name), stand_in))
    assert hasattr(cupy.cuda.Stream.null, "__enter__")
    monkeypatch.setattr(cupy.cuda, "Stream", SimpleNamespace(null=contextlib.nullcontext()))


@pytest.mark.usefixtures("emulated_cupy")
def test_the_adapter_fits_cupys_signatures():
    backend, problem = CupyBackend(), random_problem(Form.GAUSSIAN, "cross", "rows", (40, 3, 2))
    assert_all_close(run(backend, problem), run(NumpyBackend(), problem), 1e-12)
    assert backend.describe() == f"none, CuPy {cupy.__version__}"


def test_no_driver_is_a_clear_error(monkeypatch):
    def refuse():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", refuse)
    with pytest.raises(NoGpuError, match=r"'cupy' finds no GPU \(cudaErrorInsuff.*nvidia-smi"):
        CupyBackend()
