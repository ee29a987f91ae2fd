"""The estimator's defaults beside PCA, UMAP and stock GPy: time, and nearest-neighbour errors."""

import gzip
from pathlib import Path

import numpy as np

from benchmarks.analyses import read_table
from benchmarks.large_fits import IMAGES, pixels
from benchmarks.models import neighbour_errors, timed
from psistats.sklearn import GPLVM
from psistats.system.machine import one_blas_thread

_GPY_SECONDS, _GPY_ITERATIONS = 90, 500
_GPY_MOST_ROWS = 5000  # it holds arrays of N × M × M, which for 60,000 rows take 4.8 GB each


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
        results[name] = {"seconds": min(run[0] for run in runs), "errors": errors, "of": len(Y)}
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
    for rows in 4000, 60_000:
        results[f"Fashion-MNIST, N={rows}"] = compare(images[:rows], kinds[:rows], 2, 1)
    return results
