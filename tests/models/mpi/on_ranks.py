"""The program that `test_mpi` starts on each rank, with the name of a job and a folder."""

import atexit
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from mpi4py import MPI
from scipy import sparse

import psistats as ps
from psistats.models import BayesianGPLVM, SparseGPRegression, load
from psistats.models.inference.sums import RowSums
from tests.models.mpi.shards import DATA, shard
from tests.models.problems import KINDS, arrays, build, informed

COMM = MPI.COMM_WORLD
IS_LAST = COMM.rank == COMM.size - 1


def mine(count):
    return shard(count, COMM.rank, COMM.size)


def state(model):
    own = model.X.parameters if hasattr(model.X, "parameters") else []
    shared = [model.Z, *model.kern.flattened_parameters, model.likelihood.variance]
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
            results[name, kind, "informed"] = state(informed(kind, given, rows, comm=COMM))
        results[name, "defaults"] = state(BayesianGPLVM(given[0][rows], 6, 3, comm=COMM, seed=3))
    Y, X = (each[mine(41)] for each in DATA["gaps"][:2])
    results["scanned"] = state(SparseGPRegression(X, Y, comm=COMM, seed=3))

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
    extras["raced"] = state(BayesianGPLVM(Y, 1, 5, comm=COMM, seed=3, init="pca"))

    sharp = {"kernel": ps.RBF(1e3, [8.0, 12.0]), "noise_variance": 1e-3, "X_variance": 1e-5}
    model = BayesianGPLVM(DATA["gaps"][0][mine(41)], 2, 12, comm=COMM, seed=0, **sharp)
    assert model._evaluation().is_whitened
    extras["whitened"] = state(model)

    tiny = build("spike_and_slab", DATA["two rows"], mine(2), comm=COMM)
    tiny.copy().optimize("minibatch", max_iters=3, batch_size=1)
    tiny.optimize(max_iters=2, checkpoint=folder / "tiny.npz")
    extras["tiny"] = state(load(folder / "tiny.npz", comm=COMM))

    frame = pd.DataFrame(DATA["gaps"][0], columns=list("abcd"))
    share = frame.iloc[mine(len(frame)), :: -1 if COMM.rank else 1]
    named = BayesianGPLVM(
        share if COMM.rank < 2 else frame.to_numpy()[mine(41)], 2, comm=COMM, seed=0
    )
    extras["named"] = state(named)
    extras["named rows"] = named.infer_newX(frame.iloc[:2, ::-1], max_iters=2).mean

    Y, X, variance = (each[mine(41)] for each in DATA["gaps"][:3])
    known = {"covariates": X[:, :1], "X_prior": ps.Gaussian(X * [0, 1], variance)}
    Y = sparse.csr_array(Y) if IS_LAST else Y
    model = BayesianGPLVM(Y, 2, comm=COMM, seed=0, per_column_noise=True, **known)
    model.optimize(max_iters=3, checkpoint=folder / "informed.npz")
    model = load(folder / "informed.npz", comm=COMM)
    extras["informed"], extras["imputed"] = state(model), model.impute(DATA["gaps"][0][:9], [1] * 9)
    model.optimize("minibatch", max_iters=20, batch_size=20)
    extras["gain"] = model.log_likelihood() - extras["informed"]["bound"]
    return results, extras


def minibatches(folder):
    given, found = arrays(rows=400, points=8, gaps=0.1), {}
    for kind in KINDS:
        model, *twins = (build(kind, given, mine(400), comm=COMM, seed=0) for _ in range(3))
        model.optimize("minibatch", max_iters=15, batch_size=100, checkpoint=folder / kind)
        for twin in twins:
            twin.optimize("minibatch", max_iters=3, batch_size=100)
        found[kind], found[kind, "twins"] = state(model), [state(twin) for twin in twins]

    stop = (lambda progress: progress.iteration == 2) if IS_LAST else None
    found["stopped"] = model.optimize("minibatch", callback=stop).iterations
    model = build("gplvm", given, mine(400), comm=COMM, seed=0)
    runs = model.optimize_restarts(2, verbose=False, max_iters=5)
    found["restarts"] = [run.f_opt for run in runs], model.objective_function()

    def interrupt(progress):
        if IS_LAST and progress.iteration == 2:
            signal.raise_signal(signal.SIGINT)

    model = build("gplvm", given, mine(400), comm=COMM, seed=0)
    first = model.log_likelihood()
    try:
        model.optimize("minibatch", batch_size=100, callback=interrupt)
    except KeyboardInterrupt:
        found["interrupted"] = model.log_likelihood() - first
    return found


def with_times(folder):
    """Each rank holds whole sequences, and its first time is not that of the others."""
    Y, times, sequences = arrays(rows=36, gaps=0.1)[0], np.arange(36) ** 1.1, np.arange(36) // 6
    own = sequences * COMM.size // 6 == COMM.rank
    told = {"times": times[own], "sequences": sequences[own], "comm": COMM, "seed": 0}
    model = BayesianGPLVM(Y[own], 2, 5, **told)
    model.optimize(max_iters=5, checkpoint=folder / f"times{COMM.size}.npz")
    found = {"bound": model.log_likelihood(), "scales": model.dynamics.lengthscale.values.copy()}
    found["predicted"] = model.predict_at(50.0, 5) if IS_LAST else None
    found["spread"] = load(folder / "times1.npz", comm=COMM).log_likelihood()
    try:
        BayesianGPLVM(Y[own], 2, 5, **{**told, "sequences": "all"})
    except ValueError as error:
        found["refusal"] = str(error)
    return found


def errors(folder):
    """Each goes wrong on the last rank alone. What every rank then raises is returned."""
    model, forward = build("gplvm", rows=mine(30), comm=COMM), RowSums.forward
    first, calls = model.log_likelihood(), []

    def fit_with(mishap):
        def failing(stream):
            calls.append(stream)
            if IS_LAST and len(calls) == 5:
                mishap()
            return forward(stream)

        calls.clear()
        RowSums.forward = failing
        model.optimize(max_iters=20)

    def break_down():
        raise RuntimeError("the device fell over")

    def leaving_all_as_it_was(change):
        before = state(model)
        try:
            change()
        finally:
            np.testing.assert_equal(state(model), before)

    def assign(parameter, value):
        return lambda: leaving_all_as_it_was(lambda: parameter.__setitem__(0, value))

    Y = arrays()[0][mine(30)]
    attempts = {
        "infinite": lambda: BayesianGPLVM(Y + (np.inf if IS_LAST else 0), 2, comm=COMM),
        "columns": lambda: BayesianGPLVM(Y[:, IS_LAST:], 2, comm=COMM),
        "given": lambda: BayesianGPLVM(Y, 2, Z=np.eye(2) if IS_LAST else None, comm=COMM),
        "noise": lambda: BayesianGPLVM(Y, 2, noise_variance=1 + IS_LAST, comm=COMM),
        "refused": assign(model.X.variance, 0.0 if IS_LAST else 0.3),
        "unequal": assign(model.Z, float(IS_LAST)),
        "shape": assign(model.X.mean, np.zeros(2 + IS_LAST)),
        "start": lambda: leaving_all_as_it_was(
            lambda: model.optimize(start=np.full(model.size, 1e5))
        ),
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


def large(folder):
    """Stands in for MPI-3, with 4 kB in the place of the 2 GiB that one pickle may have."""

    def dumps(*args):
        if len(pickled := pickle.dumps(*args)) > 4000:
            COMM.Abort(1)
        return pickled

    MPI.pickle.__init__(dumps, pickle.loads)
    given = arrays(rows=1200)
    build("regression", given, mine(1200), comm=COMM).save(folder / "fit")
    bound = BayesianGPLVM(np.tile(given[0][mine(8)], 75), 3, comm=COMM, seed=0).log_likelihood()
    end_apart()
    return bound


def end_early(folder, how):
    model = build("gplvm", rows=mine(30), comm=COMM)
    if IS_LAST and how == "raise":
        raise KeyError("a slip in the user's script")
    if IS_LAST and how == "finalize":
        MPI.Finalize()
    if IS_LAST:
        sys.exit("a slip in the user's script")
    if how == "raise":
        COMM.Barrier()
    model.optimize()


def end_apart():
    """Ranks that have finished with their models may end when and how they like."""
    for _ in range(2):
        comm = COMM.Dup()
        build("gplvm", rows=mine(30), comm=comm)
        comm.Free()
    build("gplvm", rows=mine(30), comm=COMM)
    if not IS_LAST:
        build("gplvm").optimize(max_iters=20)
        atexit.register(MPI.Finalize)


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    result = globals()[job](folder, *sys.argv[3:])
    (folder / f"rank{COMM.rank}").write_bytes(pickle.dumps(result))
