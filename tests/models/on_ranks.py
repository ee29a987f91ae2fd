"""The program that `test_mpi` starts on each rank, with the name of a job and a folder."""

import pickle
import signal
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

from psistats.models import BayesianGPLVM, load, streaming
from tests.models.problems import KINDS, arrays, build
from tests.models.shards import DATA, shard

COMM = MPI.COMM_WORLD
IS_LAST = COMM.rank == COMM.size - 1


def mine(count):
    return shard(count, COMM.rank, COMM.size)


def state(model):
    own = model.X.parameters if hasattr(model.X, "parameters") else []
    shared = [model.Z, *model.kern.parameters, model.likelihood.variance]
    return {
        "bound": model.log_likelihood(),
        "own": [(parameter.values.copy(), parameter.gradient.copy()) for parameter in own],
        "shared": [(parameter.values.copy(), parameter.gradient.copy()) for parameter in shared],
    }


def agreement(folder):
    results = {}
    for name, given in DATA.items():
        rows = mine(len(given[0]))
        for kind in KINDS:
            results[name, kind] = state(build(kind, given, rows, comm=COMM))
        results[name, "defaults"] = state(BayesianGPLVM(given[0][rows], 6, 3, comm=COMM, seed=3))

    model = build("gplvm", DATA["gaps"], mine(len(DATA["gaps"][0])), comm=COMM)
    model.Z[0].fix()
    extras = {"checkgrad": model.checkgrad(), "text": str(model), "first": model.log_likelihood()}
    model.optimize(max_iters=5)
    extras["early"] = state(model)
    extras["placed"] = model.infer_newX(DATA["gaps"][0][:2]).mean
    model.optimize(max_iters=6, checkpoint=folder / "fit.npz", checkpoint_every=0.1)
    extras["late"] = state(model)
    extras["reloaded"] = state(load(folder / "fit.npz", comm=COMM))
    extras["spread"] = state(load(folder / "serial.npz", comm=COMM))
    model.randomize()
    extras["random"] = state(model)

    tiny = build("spike_and_slab", DATA["two rows"], mine(2), comm=COMM)
    tiny.optimize(max_iters=2, checkpoint=folder / "tiny.npz")
    extras["tiny"] = state(load(folder / "tiny.npz", comm=COMM))
    return results, extras


def errors(folder):
    """Each goes wrong on the last rank alone. What every rank then raises is returned."""
    model, forward = build("gplvm", rows=mine(30), comm=COMM), streaming.Stream._forward
    first, calls = model.log_likelihood(), []

    def fit_with(mishap):
        def failing(stream, call):
            calls.append(call)
            if IS_LAST and len(calls) == 5:
                mishap()
            return forward(stream, call)

        calls.clear()
        streaming.Stream._forward = failing
        model.optimize(max_iters=20)

    def break_down():
        raise RuntimeError("the device fell over")

    Y = arrays()[0][mine(30)]
    attempts = {
        "infinite": lambda: BayesianGPLVM(Y + (np.inf if IS_LAST else 0), 2, comm=COMM),
        "columns": lambda: BayesianGPLVM(Y[:, IS_LAST:], 2, comm=COMM),
        "noise": lambda: BayesianGPLVM(Y, 2, noise_variance=1 + IS_LAST, comm=COMM),
        "backend": lambda: fit_with(break_down),
        "interrupt": lambda: fit_with(lambda: signal.raise_signal(signal.SIGINT)),
        "save": lambda: model.save(folder / "absent" / "model"),
        "optimizer": lambda: model.optimize("scg"),
    }
    raised = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except BaseException as error:
            raised[name] = f"{type(error).__name__}: {error}"
    return raised, model.log_likelihood() - first


def crash(folder):
    model = build("gplvm", rows=mine(30), comm=COMM)
    if IS_LAST:
        raise KeyError("a slip in the user's script")
    model.optimize()


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    result = {"agreement": agreement, "errors": errors, "crash": crash}[job](folder)
    (folder / f"rank{COMM.rank}").write_bytes(pickle.dumps(result))
