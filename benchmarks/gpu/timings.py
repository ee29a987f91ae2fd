"""Checks and times calls on one GPU backend, and prints a line of JSON for each.

`benchmarks.gpu` runs this. A case that fails does not stop the others.
"""

import argparse
import functools
import importlib.util
import json
import sys
import time
import traceback
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import psistats as ps
from benchmarks.gpu import paths, peers
from benchmarks.gpu.paths import Place
from benchmarks.harness import Data, Side, Workload, check_agreement
from psistats import backends

OURS = "device arrays"  # the case that the others are compared with
_TARGETS = {Workload(1_000_000, 100, 10): 40, Workload(1_000_000, 100, 10, True): 500}  # H100, ms
_ROUNDS, _ENOUGH_SECONDS, _CHECKED_ROWS = 3, 2, 40
_REFERENCE = Place("numpy")

OPTIONS = argparse.ArgumentParser(add_help=False)
OPTIONS.add_argument("--shape", type=int, nargs=3, default=[1_000_000, 100, 10], metavar=(*"NMQ",))
OPTIONS.add_argument("--torch-device", default="cuda", help="where PyTorch's tensors lie")


class Case(NamedTuple):
    workload: Workload
    label: str
    sides: list[Side]  # the fastest counts
    needs: tuple[str, ...] = ()  # modules
    reference: Side = partial(paths.both_calls, _REFERENCE)
    tolerance: float = 1e-9


def _basics(name: str, large: Workload) -> Iterator[Case]:
    for count in large.N, max(1, large.N // 100):
        for slab in False, True:
            for label, place in (OURS, paths.on_device(name)), ("host arrays", Place(name)):
                workload = large._replace(N=count, slab=slab)
                yield Case(workload, label, [partial(paths.both_calls, place)])
    mixed = partial(paths.both_calls, paths.on_device(name), precision="mixed")
    yield Case(large, "mixed precision", [mixed], tolerance=1e-5)
    if name == "pycuda":
        small = workload._replace(slab=False)
        yield Case(small, "GPy's CUDA kernel, on host arrays", [peers.gpys_cuda_kernel], ("GPy",))


def _paths(name: str, large: Workload) -> Iterator[Case]:
    """On a tenth of the rows, as are the peers for spike-and-slab inputs."""
    workload, place = large._replace(N=max(1, large.N // 10)), paths.on_device(name)
    for label, path, *needs in [
        (OURS, paths.both_calls),
        ("RBF + Linear + White", partial(paths.both_calls, plus=ps.Linear() + ps.White())),
        ("RBF + RBF", partial(paths.both_calls, plus=ps.RBF(0.5, 3.0))),
        ("only dZ wanted", partial(paths.both_calls, wanted="dZ")),
        ("cross_psi2 with half the points", paths.cross_psi2),
        ("psi_covariance, values only", paths.covariance),
        ("a model's evaluation", paths.model, "paramz", "scipy"),
        ("FullGaussian", paths.full_gaussian),
    ]:
        yield Case(workload, label, [partial(path, place)], (*needs,), partial(path, _REFERENCE))


def _libraries(name: str, large: Workload, device: str) -> Iterator[Case]:
    def plain(side: Any, *sizes: int, **options: str) -> list[Side]:
        return [partial(side, block_rows=size, **options) for size in sizes]

    tensors = partial(paths.through_torch, name, device=device)
    yield Case(large, OURS, [partial(paths.both_calls, paths.on_device(name))])
    yield Case(large, "CuPy arrays", [partial(paths.both_calls, paths.in_cupy(name))], ("cupy",))
    yield Case(large, "plain CuPy", plain(peers.plain_cupy, 8000, 32000), ("cupy",))
    yield Case(large, "PyTorch tensors", [tensors], ("torch",))
    yield Case(
        large, "plain PyTorch", plain(peers.plain_torch, 8000, 32000, device=device), ("torch",)
    )
    slab = large._replace(N=max(1, large.N // 10), slab=True)
    yield Case(slab, OURS, [partial(paths.both_calls, paths.on_device(name))])
    yield Case(slab, "plain PyTorch", plain(peers.plain_torch, 1000, device=device), ("torch",))


def _obstacle(case: Case, torch_device: str) -> str | None:
    for module in case.needs:
        if not importlib.util.find_spec(module):
            return f"{module} is not installed"
    if "torch" in case.needs and torch_device != "cpu":
        return None if importlib.import_module("torch").cuda.is_available() else "torch has no GPU"
    return None


def _on_host(side: Side) -> Side:
    def fetch(result: Any) -> Any:
        result = result.detach().cpu().numpy() if hasattr(result, "detach") else result
        return result.get() if hasattr(result, "get") else result

    return lambda data: lambda: [fetch(each) for each in side(data)() if each is not None]


@functools.lru_cache(maxsize=1)
def _data(workload: Workload) -> Data:
    return workload.draw(0)


def _milliseconds(side: Side, workload: Workload) -> float:
    """The best of a few calls after the first."""
    run, times = side(_data(workload)), []
    while len(times) < 2 or (len(times) <= _ROUNDS and sum(times) < _ENOUGH_SECONDS):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return 1000 * min(times[1:])


def measure(case: Case) -> dict[str, Any]:
    few = case.workload._replace(N=min(case.workload.N, _CHECKED_ROWS))
    try:
        sides = {"numpy": _on_host(case.reference), "it": _on_host(case.sides[0])}
        check_agreement(sides, few, case.tolerance)
        return {"milliseconds": min(_milliseconds(side, case.workload) for side in case.sides)}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"failed": repr(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("backend", choices=backends.GPU_NAMES)
    parser.add_argument("section", choices=["basics", "paths", "libraries"])
    given = parser.parse_args()
    libraries = partial(_libraries, device=given.torch_device)
    section = {"basics": _basics, "paths": _paths, "libraries": libraries}[given.section]

    ours, has_failed = {}, False
    for case in section(given.backend, Workload(*given.shape)):
        obstacle = _obstacle(case, given.torch_device)
        record = {"not run": obstacle} if obstacle else measure(case)
        if (taken := record.get("milliseconds")) and case.label == OURS:
            ours[case.workload] = taken
            if case.workload in _TARGETS:
                record["target on an H100"] = _TARGETS[case.workload]
        elif taken and case.workload in ours:
            record[f"over {OURS}"] = taken / ours[case.workload]
        has_failed |= "failed" in record
        print(
            json.dumps({"workload": str(case.workload), "case": case.label, **record}), flush=True
        )
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
