"""The models: quality and speed on oil flow, recovered dimensions, and a million rows.

    python -m benchmarks.models --oil oil_flow_train.csv --output models.json
    python -m benchmarks.models --parts million ranks --rows 200000

The oil flow file has a header, then rows of a class label and twelve readings.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

import psistats as ps
from benchmarks.harness import resident
from psistats.models import SSGPLVM, BayesianGPLVM
from psistats.models.mpi.channel import channel_of
from psistats.rows import blocks
from psistats.system.machine import default_threads, one_blas_thread

PARTS = ("oil", "spike", "million", "ranks")
POINTS, COLUMNS, OUTPUTS = 100, 10, 12  # M, Q and D of the large problem
GPY_ITERATIONS = 30
# The network that the estimate for more ranks assumes: 10 Gbit/s Ethernet.
BYTES_PER_SECOND, LATENCY = 1.25e9, 50e-6


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def neighbour_errors(points, labels):
    nearest = KDTree(points).query(points, k=2)[1]
    other = np.where(nearest[:, 0] == np.arange(len(points)), nearest[:, 1], nearest[:, 0])
    return int(np.sum(labels[other] != labels))


def rounding_of_the_bound(model):
    """The range of the bound over twenty perturbations of every parameter by 1e-14 of itself."""
    twin, rng, bounds = model.copy(), np.random.default_rng(0), []
    for _ in range(20):
        twin[:] = model.param_array * (1 + 1e-14 * rng.normal(size=model.size))
        bounds.append(twin.log_likelihood())
    return float(np.ptp(bounds))


def oil(options):
    """A default fit, and the time of one evaluation inside `optimize`, next to GPy's."""
    import GPy

    table = np.loadtxt(options.oil, delimiter=",", skiprows=1)
    labels, Y = table[:, 0], table[:, 1:]
    model = BayesianGPLVM(Y, 10, num_inducing=50, seed=options.seed)
    seconds, run = timed(model.optimize)
    strongest = np.argsort(-model.relevance())[:2]

    np.random.seed(options.seed)
    theirs = GPy.models.BayesianGPLVM(Y - Y.mean(axis=0), 10, num_inducing=50)
    evaluations = []
    theirs.add_observer(theirs, lambda *_, **__: evaluations.append(1))
    gpy_seconds = timed(lambda: theirs.optimize("lbfgsb", max_iters=GPY_ITERATIONS))[0]
    ours, gpy = seconds / run.funct_eval, gpy_seconds / len(evaluations)
    return {
        "nearest_neighbour_errors": neighbour_errors(model.X.mean.values[:, strongest], labels),
        "bound": model.log_likelihood(),
        "bound_rounding": rounding_of_the_bound(model),
        "status": run.status,
        "relevance": np.sort(model.relevance())[::-1].tolist(),
        "fit_seconds": seconds,
        "evaluations": run.funct_eval,
        "ms_per_evaluation": 1e3 * ours,
        "gpy_version": GPy.__version__,
        "gpy_evaluations": len(evaluations),
        "gpy_ms_per_evaluation": 1e3 * gpy,
        "speedup": gpy / ours,
    }


def spike(options):
    """Three sources, each on in about half of the rows, sought with eight latent dimensions."""
    rng = np.random.default_rng(options.seed)
    is_on = rng.random((300, 3)) < 0.5
    sources = is_on * rng.normal(size=is_on.shape)
    mixed = sources @ rng.normal(size=(3, OUTPUTS))
    Y = 4 * np.tanh(mixed / 4) + 0.1 * rng.normal(size=mixed.shape)
    model = SSGPLVM(Y, 8, num_inducing=20, seed=options.seed)
    seconds, run = timed(model.optimize)
    relevance, probability = model.relevance(), model.X.binary_prob.values
    active = np.flatnonzero(relevance > 1e-2 * relevance.max())
    found = (model.X.mean.values * probability)[:, active]
    correlation = np.abs(np.corrcoef(sources.T, found.T)[:3, 3:])
    matched = active[correlation.argmax(axis=1)]
    return {
        "true_dimensions": 3,
        "recovered_dimensions": len(active),
        "relevance": np.sort(relevance)[::-1].tolist(),
        "correlation_with_each_source": correlation.max(axis=1).tolist(),
        "switches_right": float(np.mean((probability[:, matched] > 0.5) == is_on)),
        "status": run.status,
        "fit_seconds": seconds,
    }


def large_model(rows, seed, **arguments):
    rng = np.random.default_rng(seed)
    Y = np.sin(rng.normal(size=(rows, 3)) @ np.random.default_rng(0).normal(size=(3, OUTPUTS)))
    Y += 0.1 * rng.normal(size=Y.shape)
    return Y, *timed(lambda: BayesianGPLVM(Y, COLUMNS, POINTS, seed=0, **arguments))


def evaluation_seconds(model):
    """From an optimiser's vector to the objective and its gradient, transformations included."""
    x = model.optimizer_array + 1e-3
    return timed(lambda: model._objective_grads(x))[0]


def bare_seconds(model):
    """The two public psi calls on the same rows, in blocks so that psi1 stays small."""
    psicomp, kernel, Z = ps.PSICOMP(cache=False), model.kern.to_kernel(), model.Z.values
    mean, variance, size = model.X.mean.values, model.X.variance.values, 2**15
    inputs = [ps.Gaussian(mean[cut], variance[cut]) for cut in blocks(len(mean), size)]
    dpsi0, dpsi1, dpsi2 = np.ones(size), np.ones((size, len(Z))), np.ones((len(Z), len(Z)))

    def calls():
        for q in inputs:
            count = len(q.mean)
            psicomp.psicomputations(kernel, Z, q)
            psicomp.psiDerivativecomputations(kernel, dpsi0[:count], dpsi1[:count], dpsi2, Z, q)

    with one_blas_thread():
        return timed(calls)[0]


def peak_gigabytes():
    """Not from `resource`, whose peak a new process inherits from its parent."""
    return resident("VmHWM") / 1e9


def million_worker(options):
    _Y, build, model = large_model(options.rows, options.seed)  # a user would keep Y too
    evaluation, peak, bare = evaluation_seconds(model), peak_gigabytes(), bare_seconds(model)
    return {
        "rows": options.rows,
        "threads": default_threads(),
        "peak_gigabytes": peak,
        "build_seconds": build,
        "evaluation_seconds": evaluation,
        "bare_psi_seconds": bare,
        "ratio": evaluation / bare,
    }


class Counting:
    """A communicator that notes the size of every buffer that it is given."""

    def __init__(self, comm, sizes):
        self.comm, self.sizes = comm, sizes

    def __getattr__(self, name):
        found = getattr(self.comm, name)

        def call(*arguments):
            self.sizes += [getattr(last, "nbytes", 0) for last in arguments[-1:]]
            return found(*arguments)

        return call if callable(found) else found


def ranks_worker(options):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    sizes, channel = [], channel_of(world)
    channel.comm = Counting(channel.comm, sizes)
    model = large_model(options.rows // world.size, options.seed + world.rank, comm=world)[2]
    sizes.clear()
    seconds = world.allreduce(evaluation_seconds(model), MPI.MAX)
    figures = {
        "evaluation_seconds": seconds,
        "peak_gigabytes_per_rank": world.allreduce(peak_gigabytes(), MPI.MAX),
        "exchanges": len(sizes),
        "bytes_exchanged": sum(sizes),
    }
    return figures if world.rank == 0 else None


def launcher(ranks):
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec", "-n", ranks


def in_new_process(worker, options, launch=(), extra=(), module=__spec__.name, **environment):
    """A process of its own has a peak memory of its own."""
    command = [*launch, sys.executable, "-m", module, "--worker", worker, *extra]
    command += ["--rows", str(options.rows), "--seed", str(options.seed)]
    output = subprocess.check_output(command, env={**os.environ, **environment}, timeout=1800)
    return json.loads(output.splitlines()[-1])


def million(options):
    """Memory and time of the large problem in one process, on all cores."""
    return in_new_process("million", options)


def ranks(options):
    """One and two ranks of one thread each. More are estimated from the bytes that two exchange."""
    one, two = (
        in_new_process("ranks", options, launcher(size), OMP_NUM_THREADS="1") for size in "12"
    )
    hop = two["exchanges"] * LATENCY + two["bytes_exchanged"] / BYTES_PER_SECOND
    return {
        "rows": options.rows,
        "measured": {"1": one, "2": two},
        "measured_speedup": one["evaluation_seconds"] / two["evaluation_seconds"],
        "estimate_not_measured": {
            "assumes": "two ranks' work split evenly, and tree exchanges at 10 Gbit/s and 50 µs",
            "evaluation_seconds": {
                str(size): 2 * two["evaluation_seconds"] / size + np.log2(size) * hop
                for size in (8, 32, 128)
            },
        },
    }


def show(figures, indent=""):
    for name, value in figures.items():
        if isinstance(value, dict):
            print(f"{indent}{name}")
            show(value, indent + "  ")
        else:
            items = value if isinstance(value, list) else [value]
            text = " ".join(
                f"{item:.4g}" if isinstance(item, float) else str(item) for item in items
            )
            print(f"{indent}{name:<30} {text}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--oil", type=Path, help="the CSV file that the part 'oil' needs")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the large problem")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="where to write the figures as JSON")
    parser.add_argument("--worker", choices=("million", "ranks"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        if figures := {"million": million_worker, "ranks": ranks_worker}[options.worker](options):
            print(json.dumps(figures))
        return
    if "oil" in options.parts and options.oil is None:
        parser.error("the part 'oil' needs --oil; give it, or choose other --parts")

    results = {}
    for part in (oil, spike, million, ranks):
        if part.__name__ in options.parts:
            results[part.__name__] = part(options)
            show({part.__name__: results[part.__name__]})
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
