"""Stand-ins for the parts of CuPy that need NVIDIA's runtime, which does not accept the double.

Each call must fit CuPy's own signature. They treat contexts and streams as CuPy 14.2's source does.
"""

import contextlib
import ctypes
import inspect
import re
import threading
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace

import cupy
import numpy as np
from cupy.cuda import runtime

from psistats.backends.cuda import libcuda
from psistats.backends.cuda.libcuda import _ask, _call
from tests.cuda import emulator

_C_TYPES = {"intptr_t": int, "size_t": int, "int": int, "str": str, "tuple": tuple}
_REAL_KERNEL = cupy.RawKernel
cached = []  # pointers that CuPy's pool holds and nobody uses


def checked(real, stand_in):
    """``stand_in``, called by the parameter names that Cython wrote in ``real``'s docstring."""
    written = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", real.__doc__, re.M)[1]
    parameters, types = [], {}
    for text in re.sub(r"(^|, )\*, .*", "", written).split(", "):
        *kind, name = text.partition("=")[0].split() or ["self"]
        if name.startswith("**"):
            parameters.append(inspect.Parameter(name[2:], inspect.Parameter.VAR_KEYWORD))
        elif name != "self":
            default = None if "=" in text else inspect.Parameter.empty
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            )
            types[name] = _C_TYPES.get("".join(kind), object)

    def call(*args, **kwargs):
        given = inspect.Signature(parameters).bind(*args, **kwargs).arguments
        assert all(isinstance(given[name], types[name]) for name in given.keys() & types), given
        return stand_in(**given)

    return call


class _Thread(threading.local):
    def __init__(self):
        self.device, self.established, self.stream, self.entered = 0, set(), None, [None]


_thread = _Thread()


def get_device():
    return _ask("cuCtxGetDevice", ctypes.c_int) if libcuda.current_context() else _thread.device


def set_device(device):
    libcuda.bind(libcuda.primary_context(device))
    _thread.device = device


def ensure_context():
    """What CuPy does before it loads or launches a kernel."""
    if (device := get_device()) not in _thread.established and not libcuda.current_context():
        set_device(device)
    _thread.established.add(device)


@contextlib.contextmanager
def enter_device(device):
    if (before := get_device()) != device:
        set_device(device)
    yield
    set_device(before)


class Stream:
    null = None

    def __init__(self, non_blocking=False):
        pass

    def use(self):
        _thread.stream = self

    def __enter__(self):
        _thread.entered.append(self)
        self.use()

    def __exit__(self, *_):
        _thread.entered.pop()
        _thread.stream = _thread.entered[-1]  # which forgets any `use`


Stream.null = Stream()


def get_current_stream(device_id=-1):
    return _thread.stream or Stream.null


def _memcpy(dst, src, size, kind):
    way = {runtime.memcpyHostToDevice: "HtoD", runtime.memcpyDeviceToHost: "DtoH"}[kind]
    _call(f"cuMemcpy{way}_v2", c_void_p(dst), c_void_p(src), c_size_t(size))


def _memset(ptr, value, size):
    _call("cuMemsetD8_v2", c_void_p(ptr), value, c_size_t(size))


def _free_all_blocks():
    while cached:
        libcuda.free(cached.pop())


def _raw_kernel(code, name, options):
    _REAL_KERNEL(code, name, options)
    function, module = c_void_p(), c_void_p()

    def compile():
        set_device(get_device())  # to ask for its compute capability
        ensure_context()
        _call("cuModuleLoadDataEx", byref(module), bytes(emulator.build(code)), 0, None, None)
        _call("cuModuleGetFunction", byref(function), module, name.encode())

    def launch(grid, block, args, kwargs):
        (job,) = args
        assert job.size == 1  # only such an array is passed by value
        assert kwargs.pop("stream", get_current_stream()) is Stream.null  # where the copies are
        assert not kwargs
        ensure_context()
        size = c_size_t(job.nbytes)
        extra = (c_void_p * 5)(1, job.ctypes.data, 2, ctypes.addressof(size), 0)
        _call("cuLaunchKernel", function, *grid, 1, *block, 1, 1, 0, None, None, extra)

    kernel = checked(
        _REAL_KERNEL.__call__, lambda kwargs=(), **by: launch(**by, kwargs=dict(kwargs))
    )
    kernel.compile = checked(_REAL_KERNEL.compile, compile)
    return kernel


class Array(np.ndarray):
    """The double's kernels can read the host's memory, so a CuPy array may be NumPy's."""

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__

    def get(self):
        return np.array(self)


def _asarray(array):
    # The mark keeps psistats from taking it for a host array before it looks for the interface.
    return array.astype(np.dtype(array.dtype, metadata={"on": "device"})).view(Array)


def install_arrays():
    """NumPy's functions, in place of those of CuPy's that have their names."""
    for name in set(vars(cupy)) & set(np.__all__):
        if callable(getattr(np, name)) and not isinstance(getattr(np, name), type):
            setattr(cupy, name, getattr(np, name))
    cupy.asarray = _asarray


def install(put=setattr):
    pool = SimpleNamespace(
        free_all_blocks=checked(cupy.cuda.MemoryPool.free_all_blocks, _free_all_blocks)
    )
    for owner, name, stand_in in [
        (runtime, "getDevice", get_device),
        (runtime, "setDevice", set_device),
        (runtime, "deviceSynchronize", libcuda.synchronize),
        (runtime, "memset", _memset),
        (runtime, "memcpy", _memcpy),
        (cupy.cuda, "Device", enter_device),
        (cupy.cuda, "get_current_stream", get_current_stream),
        (cupy, "RawKernel", _raw_kernel),
    ]:
        put(owner, name, checked(getattr(owner, name), stand_in))
    put(cupy.cuda, "Stream", Stream)
    put(cupy, "get_default_memory_pool", lambda: pool)
