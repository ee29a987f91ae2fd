"""Times values plus all gradients on one GPU backend. `benchmarks.gpu` runs this."""

import argparse
import functools
import importlib.util
import time
from collections.abc import Callable, Sequence
from typing import Any

import psistats as ps
from benchmarks.harness import Data, Side, Workload, check_agreement
from psistats import backends
from psistats.backends.cuda.backend import CudaBackend
from psistats.device import DeviceArray

_TARGETS = {False: 80, True: 500}  # ms on an H100 at N=1,000,000, by whether spike-and-slab
_ROUNDS = 3


def _gpu(name: str) -> Any:
    backend = backends.load(name)
    assert isinstance(backend, CudaBackend)
    return backend.gpu(None)


def _ours(name: str, resident: bool, data: Data) -> Callable[[], Sequence[Any]]:
    rows, upstream = data.rows, data.upstream
    if resident:
        with (gpu := _gpu(name)).session():
            rows, upstream = (tuple(map(gpu.packed, arrays)) for arrays in (rows, upstream))
    q = ps.SpikeAndSlab(*rows) if len(rows) == 3 else ps.Gaussian(*rows)
    kern = ps.RBF(data.variance, data.lengthscale)
    psicomp = ps.PSICOMP(name, cache=False, GPU_direct=resident)
    return lambda: (
        *psicomp.psicomputations(kern, data.Z, q),
        *psicomp.psiDerivativecomputations(kern, *upstream, data.Z, q),
    )


@functools.cache
def _gpy_psicomp() -> Any:
    """Its buffers take the shape of its first call."""
    from GPy.kern.src.psi_comp.rbf_psi_gpucomp import PSICOMP_RBF_GPU

    return PSICOMP_RBF_GPU()


def _gpy(data: Data) -> Callable[[], Sequence[Any]]:
    import GPy
    from GPy.core.parameterization.variational import NormalPosterior

    kern = GPy.kern.RBF(data.Z.shape[1], data.variance, data.lengthscale, ARD=True)
    psicomp, q = _gpy_psicomp(), NormalPosterior(*data.rows)
    # The public methods fall back to the CPU on any error, which would then be timed as the GPU.
    return lambda: (
        *psicomp._psicomputations(kern, data.Z, q),
        *psicomp._psiDerivativecomputations(kern, *data.upstream, data.Z, q),
    )


def _milliseconds(side: Side, data: Data) -> float:
    """The best of a few calls after the first. Each has new objects, which no cache knows."""
    times = []
    for _ in range(1 + _ROUNDS):
        run = side(data._replace(Z=data.Z.copy()))
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return 1000 * min(times[1:])


def _fetched(side: Side) -> Side:
    def on_host(data: Data) -> Sequence[Any]:
        return [each.get() if isinstance(each, DeviceArray) else each for each in side(data)()]

    return lambda data: functools.partial(on_host, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=backends.GPU_NAMES)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--no-gpy", action="store_true", help="leave out GPy's CUDA kernel")
    arguments = parser.parse_args()
    name = arguments.backend
    host, resident = (functools.partial(_ours, name, flag) for flag in (False, True))
    print(backends.load(name).describe())

    for slab in False, True:
        reference = functools.partial(_ours, "numpy", False)
        sides = {"numpy": reference, name: host, "device-resident": _fetched(resident)}
        check_agreement(sides, Workload(40, 100, 10, slab))
        for count in arguments.rows:
            data = (workload := Workload(count, 100, 10, slab)).draw(0)
            target = f" (target on an H100: {_TARGETS[slab]} ms)" if count == 1_000_000 else ""
            print(f"{workload}, device-resident: {_milliseconds(resident, data):.2f} ms{target}")
            print(f"{workload}, host arrays: {_milliseconds(host, data):.2f} ms")

    if arguments.no_gpy or name != "pycuda" or not importlib.util.find_spec("GPy"):
        print("GPy's CUDA kernel: not timed; that needs GPy and the pycuda backend")
        return
    data = (workload := Workload(arguments.rows[0], 100, 10)).draw(0)
    with _gpu(name).session():
        check_agreement({name: host, "GPy": _gpy}, workload)
        theirs = _milliseconds(_gpy, data)
    print(f"{workload}, GPy's CUDA kernel on host arrays: {theirs:.1f} ms")
    for label, side in ("host arrays", host), ("device-resident", resident):
        print(f"speed-up, {label}: {theirs / _milliseconds(side, data):.1f}x (target: 50x)")


if __name__ == "__main__":
    main()
