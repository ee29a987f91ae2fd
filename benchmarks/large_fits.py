"""Whole fits of large data: minibatches beside L-BFGS and GPyTorch.

    python -m benchmarks.large_fits --output large_fits.json
    python -m benchmarks.large_fits --parts fashion --images train-images-idx3-ubyte.gz

The images are Fashion-MNIST's, by default those of Debian's package dataset-fashion-mnist.
"""

import argparse
import functools
import gzip
import json
from pathlib import Path

import numpy as np

from benchmarks.models import in_new_process, launcher, peak_gigabytes, show, timed
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression

PARTS = ("fashion", "variants", "new_rows", "million", "ranks")
IMAGES = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
TRUE_DIMENSIONS = 3


@functools.cache
def pixels(path):
    """(60,000, 784), from 0 to 1."""
    return (
        np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 784)
        / 255
    )


@functools.cache
def components(path):
    """(60,000, 50): the scores of the first principal components."""
    centred = pixels(path) - pixels(path).mean(axis=0)
    return centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-51:-1]


def usual_model(options):
    return BayesianGPLVM(components(options.images), 10, 50, seed=options.seed)


def for_a_row(model):
    return model.log_likelihood() / len(model.Y)


def race(build, passes):
    """L-BFGS ends the iteration in which the minibatches' time runs out."""
    model, other = build(), build()
    seconds = timed(lambda: model.optimize("minibatch", max_iters=passes))[0]
    run = other.optimize("lbfgsb", callback=lambda progress: progress.seconds >= seconds)
    return {
        "seconds": seconds,
        "minibatch": for_a_row(model),
        "lbfgs": for_a_row(other),
        "lbfgs_evaluations": run.funct_eval,
    }


def fashion(options):
    from benchmarks import gpytorch_gplvm

    build = functools.partial(usual_model, options)
    results = {f"{passes} passes": race(build, passes) for passes in (10, 80)}
    for each in results.values():
        each["gpytorch"] = gpytorch_gplvm.bounds_after(each["seconds"], build)
    return results


def variants(options):
    Y, seed = components(options.images), options.seed
    builders = {
        "784 pixels": lambda: BayesianGPLVM(pixels(options.images), 10, 50, seed=seed),
        "Q=2, M=100": lambda: BayesianGPLVM(Y, 2, 100, seed=seed),
        "Q=5, M=20": lambda: BayesianGPLVM(Y, 5, 20, seed=seed),
        "Q=20, M=100": lambda: BayesianGPLVM(Y, 20, 100, seed=seed),
        "SSGPLVM": lambda: SSGPLVM(Y, 10, 50, seed=seed),
        "regression": lambda: SparseGPRegression(Y[:, :10], Y[:, 10:], num_inducing=50, seed=seed),
    }
    return {name: race(build, 10) for name, build in builders.items()}


def new_rows(options):
    """Seconds for `infer_newX`, by the number of rows."""
    Y = components(options.images)
    model = BayesianGPLVM(Y[:40_000], 10, 50, seed=options.seed)
    model.optimize("minibatch", max_iters=20)
    return {
        str(count): timed(functools.partial(model.infer_newX, Y[-count:]))[0]
        for count in (1000, 4000, 16_000)
    }


def million_worker(options):
    rng = np.random.default_rng(options.seed)
    mixing = rng.normal(size=(TRUE_DIMENSIONS, 12))
    Y = 4 * np.tanh(rng.normal(size=(options.rows, TRUE_DIMENSIONS)) @ mixing / 4)
    Y += 0.1 * rng.normal(size=Y.shape)
    build, model = timed(lambda: BayesianGPLVM(Y, 10, 50, seed=options.seed))
    seconds, run = timed(lambda: model.optimize(max_iters=options.passes))
    relevance = np.sort(model.relevance())[::-1]
    return {
        "build_seconds": build,
        "fit_seconds": seconds,
        "passes": run.iterations,
        "bound": for_a_row(model),
        "dimensions": int(np.sum(relevance > 0.1 * relevance[0])),
        "relevance": relevance.tolist(),
        "peak_gigabytes": peak_gigabytes(),
    }


def ranks_worker(options):
    from mpi4py import MPI

    world, Y = MPI.COMM_WORLD, components(options.images)
    model = BayesianGPLVM(Y[world.rank :: world.size], 10, 50, seed=options.seed, comm=world)
    seconds = timed(lambda: model.optimize("minibatch", max_iters=10))[0]
    figures = {"seconds": seconds, "bound": model.log_likelihood() / len(Y)}
    return figures if world.rank == 0 else None


def million(options):
    """Three true dimensions, sought with ten."""
    return {
        name: in_new_process("million", options, extra=extra, module=__spec__.name)
        for name, extra in {"one pass": ["--passes", "1"], "default": []}.items()
    }


def ranks(options):
    """Ten passes on one and two ranks of one thread each."""
    extra = ["--images", str(options.images)]
    return {
        size: in_new_process(
            "ranks", options, launcher(size), extra, __spec__.name, OMP_NUM_THREADS="1"
        )
        for size in "12"
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--images", type=Path, default=IMAGES)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the part 'million'")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="where to write the figures as JSON")
    parser.add_argument("--worker", choices=("million", "ranks"), help=argparse.SUPPRESS)
    parser.add_argument("--passes", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        if figures := {"million": million_worker, "ranks": ranks_worker}[options.worker](options):
            print(json.dumps(figures))
        return

    results = {}
    for part in (fashion, variants, new_rows, million, ranks):
        if part.__name__ in options.parts:
            results[part.__name__] = part(options)
            show({part.__name__: results[part.__name__]})
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
