"""The estimator's defaults beside PCA, UMAP and stock GPy: time, and nearest-neighbour errors."""

import gzip
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.analyses import averaged, hidden, read_table
from benchmarks.large_fits import IMAGES, components, pixels
from benchmarks.models import neighbour_errors, timed
from psistats.models import BayesianGPLVM
from psistats.sklearn import GPLVM
from psistats.system.machine import one_blas_thread

_GPY_SECONDS, _GPY_ITERATIONS = 30, 500
_GPY_MOST_ROWS = 5000  # it holds arrays of N × M × M, which for 60,000 rows take 4.8 GB each


def read_rnamix(folder: Path):
    """Log-normalised counts (636, 2000), each sample's mixture, and its protocol."""
    file = np.load(folder / "rnamix.npz")
    return np.log1p(1e4 * file["counts"] / file["total"][:, None]), file["y"], file["batch"]


def in_gpy(Y, columns, points):
    """From its own start, on one BLAS thread, which is faster. The strongest dimensions first."""
    import GPy

    np.random.seed(0)
    centred = Y - Y.mean(axis=0)
    with one_blas_thread():
        model = GPy.models.BayesianGPLVM(centred / centred.std(), columns, num_inducing=points)
        model.likelihood.variance = 0.1
        each = timed(lambda: model._objective_grads(model.optimizer_array + 1e-9))[0]
        model.optimize(max_iters=min(_GPY_ITERATIONS, int(_GPY_SECONDS / each)))
    return model.X.mean.values[:, np.argsort(model.kern.lengthscale.values)]


def compare(Y, labels, columns, seeds):
    """Each method runs once for each seed, and GPy once. Errors are in the first two components."""
    from sklearn.decomposition import PCA
    from umap import UMAP

    fitted = [GPLVM(columns, random_state=seed) for seed in range(seeds)]
    methods = {
        "psistats": [each.fit_transform for each in fitted],
        "PCA": [PCA(2).fit_transform] * seeds,
        # A seed would hold UMAP to one thread.
        "UMAP": [UMAP(compatibility_layout=True).fit_transform] * seeds,
        "UMAP, newer layout": [UMAP(compatibility_layout=False).fit_transform] * seeds,
    }
    if len(Y) <= _GPY_MOST_ROWS:
        methods["GPy"] = [lambda Y: in_gpy(Y, columns, len(fitted[0].model_.Z))]
    results = {}
    for name, embedders in methods.items():
        runs = [timed(lambda embed=embed: embed(Y)) for embed in embedders]
        errors = [neighbour_errors(points[:, :2], labels) for _, points in runs]
        seconds = np.median([run[0] for run in runs])
        results[name] = {"seconds": seconds, "errors": errors, "of": len(Y)}
    results["psistats"]["starts"] = [each.init_ for each in fitted]
    return results


def embeddings(folder: Path | None):
    from sklearn.datasets import load_digits
    from umap import UMAP

    path = IMAGES.with_name("train-labels-idx1-ubyte.gz")
    images = pixels(IMAGES)
    kinds = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=8)
    for rows in 500, 5000:  # UMAP compiles other code for many rows; neither is timed
        for is_older in True, False:
            UMAP(compatibility_layout=is_older).fit(images[:rows])
    results = {"digits": compare(*load_digits(return_X_y=True), 2, 3)}
    if folder:
        results["Guo, Q=10"] = compare(*read_table(folder / "guo_qpcr.csv")[::-1], 10, 5)
        results["oil flow"] = compare(*read_table(folder / "oil_flow_train.csv")[::-1], 2, 3)
        results["rnamix, Q=10"] = compare(*read_rnamix(folder)[:2], 10, 3)
        for name in "vehicle", "vowel", "sonar":
            Y, labels = (np.load(folder / f"{name}.npz")[key] for key in "Xy")
            results[name] = compare((Y - Y.mean(axis=0)) / Y.std(axis=0), labels, 2, 3)
    for rows in 4000, 60_000:
        results[f"Fashion-MNIST, N={rows}"] = compare(images[:rows], kinds[:rows], 2, 1)
    return results


def fitted_states(folder: Path | None):
    """Milliseconds for an evaluation within L-BFGS, or for a step, once the picture has settled."""
    from sklearn.datasets import load_digits

    digits = load_digits().data
    tables = {"digits, Q=2": (digits, 2), "digits with gaps, Q=2": (hidden(digits, 0.1, 0)[0], 2)}
    tables |= {"rnamix, Q=10": (read_rnamix(folder)[0], 10)} if folder else {}
    results = {}
    for name, (Y, columns) in tables.items():
        model = GPLVM(columns, random_state=0).fit(Y).model_
        runs = [timed(partial(model.copy().optimize, max_iters=50)) for _ in range(3)]
        each = [1e3 * time / run.funct_eval for time, run in runs]
        results[name] = {"evaluation": np.median(each)}
    model = BayesianGPLVM(components(IMAGES), 10, 50, seed=0)
    times = [timed(partial(model.optimize, "minibatch", max_iters=10))[0] for _ in range(3)]
    step = np.mean(times[1:]) * 1e3 / 600
    results["Fashion-MNIST on 50 components, Q=10, M=50"] = {"step": step}
    return results


def batches(folder: Path):
    """Ten components of rnamix, whose labels are mixtures and whose batches are protocols."""
    from harmonypy import run_harmony
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.neighbors import NearestNeighbors

    Y, labels, protocol = read_rnamix(folder)
    scores, is_first = PCA(10, random_state=0).fit_transform(Y), protocol == protocol[0]

    def judged(points):
        neighbours = NearestNeighbors(n_neighbors=30).fit(points).kneighbors()[1]
        folds, scaled = StratifiedKFold(shuffle=True, random_state=0), points / points.std(axis=0)
        found = cross_val_score(LogisticRegression(), scaled, protocol, cv=folds)
        return {"errors": np.mean(labels[neighbours] != labels[:, None]), "protocol": found.mean()}

    def ours(whiten, covariates=None):
        return lambda seed: GPLVM(10, whiten=whiten, random_state=seed).fit_transform(
            Y, covariates=covariates
        )

    methods = {
        "PCA": lambda seed: scores,
        "Harmony": lambda seed: np.asarray(
            run_harmony(scores, {"of": protocol}, "of", verbose=False, random_state=seed).Z_corr
        ),
        "psistats": ours(True),
        "whiten=False": ours(False),
        "whiten=False, with covariates": ours(False, is_first),
    }
    return {
        name: averaged([judged(embed(seed)) for seed in range(5)])
        for name, embed in methods.items()
    }
