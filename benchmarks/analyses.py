"""What the models' side information is worth: pseudotime, noise, noisy inputs and imputation.

A ``folder`` holds oil_flow_train.csv, oil_flow_test.csv and guo_qpcr.csv. Each has a header, and
then rows of a label and the readings. It also holds the files that docs/benchmarks.rst lists.
"""

from pathlib import Path

import numpy as np
from scipy import stats

import psistats as ps
from benchmarks.models import timed
from psistats.models import BayesianGPLVM, SparseGPRegression

MASKS = range(1, 6)  # seeds. The method's constants were chosen with the seed 0.


def read_table(path: Path):
    table = np.loadtxt(path, str, delimiter=",", skiprows=1)
    return table[:, 0], table[:, 1:].astype(float)


def rms(errors):
    return float(np.sqrt(np.mean(errors**2)))


def hidden(truth, share, seed):
    is_gap = np.random.default_rng(seed).random(truth.shape) < share
    return np.where(is_gap, np.nan, truth), is_gap


def scores(truth, is_gap, mean, variance=None):
    errors = (mean - truth)[is_gap]
    if variance is None:
        return {"rms error": rms(errors)}
    deviations = np.sqrt(variance[is_gap])
    return {
        "rms error": rms(errors),
        "covered by 95% intervals": float(np.mean(np.abs(errors) < 1.96 * deviations)),
        "over 10 sd out": float(np.mean(np.abs(errors) > 10 * deviations)),
        "log density": float(stats.norm.logpdf(errors, 0, deviations).mean()),
    }


def averaged(records):
    return {name: float(np.mean([each[name] for each in records])) for name in records[0]}


def imputation(folder: Path):
    """30% of the entries of new rows are hidden. The figures are means over five masks."""
    from sklearn.datasets import load_digits
    from sklearn.impute import KNNImputer

    oil = [read_table(folder / f"oil_flow_{part}.csv")[1] for part in ("train", "test")]
    others = {"guo": read_table(folder / "guo_qpcr.csv")[1], "digits": load_digits().data}
    shuffled = {name: np.random.default_rng(0).permutation(Y) for name, Y in others.items()}
    splits = {"oil": oil} | {name: np.split(Y, [3 * len(Y) // 4]) for name, Y in shuffled.items()}
    results = {}
    for name, (train, test) in splits.items():
        model = BayesianGPLVM(train, 10, 50, seed=0)
        model.optimize()
        methods = {
            "impute": model.impute,
            "predict(infer_newX)": lambda Y, model=model: model.predict(model.infer_newX(Y)),
            "KNNImputer": lambda Y, train=train: [KNNImputer().fit(train).transform(Y)],
        }
        results[name] = {}
        for method, fill in methods.items():
            records = []
            for Y, is_gap in (hidden(test, 0.3, seed) for seed in MASKS):
                seconds, moments = timed(lambda: fill(Y))  # noqa: B023
                records.append(scores(test, is_gap, *moments) | {"seconds": seconds})
            results[name][method] = averaged(records)
    return results | {"walks": long_gaps(np.load(folder / "walking.npz")["Y"])}


def long_gaps(walks):
    """Seven neighbouring channels are hidden for 60 frames of each walk (16, 150, 43)."""
    walks = (walks - walks.mean(axis=(0, 1))) / walks.std(axis=(0, 1))
    gappy, rng = walks.copy(), np.random.default_rng(1)
    for walk, first in zip(gappy, rng.integers(36, size=len(walks)), strict=True):
        walk[40:100, first : first + 7] = np.nan

    def filled(train, columns, chosen):
        model = BayesianGPLVM(np.vstack(train), columns, 50, seed=0)
        model.optimize(max_iters=300)
        rows = np.vstack(gappy[chosen])
        return scores(np.vstack(walks[chosen]), np.isnan(rows), *model.impute(rows))

    return {
        "after a fit to eight other walks": filled(walks[:8], 10, slice(8, None)),
        "after a fit to that walk": averaged([filled(gappy[[at]], 6, [at]) for at in range(8, 16)]),
    }


def guo(folder: Path):
    """Pseudotime from a prior at each cell's number of divisions, and held-out entries."""
    labels, Y = read_table(folder / "guo_qpcr.csv")
    stage = np.log2([int(label.split()[0]) for label in labels])
    is_told = np.arange(len(Y)) % 2 == 0
    prior = ps.Gaussian(np.c_[stage, 0 * stage], [0.5**2, 1.0])
    mean, variance = prior.mean.copy(), prior.variance.copy()
    mean[~is_told, 0], variance[~is_told, 0] = stage[is_told].mean(), stage[is_told].var()
    results = {}
    for name, given, scored in (
        ("every stage given", prior, slice(None)),
        ("the half whose stage is withheld", ps.Gaussian(mean, variance), ~is_told),
        ("no prior", None, slice(None)),
    ):
        model = BayesianGPLVM(Y, 2, 30, X_prior=given, seed=0)
        model.optimize()
        found = [stats.spearmanr(x[scored], stage[scored])[0] for x in model.X.mean.values.T]
        results[name] = {"rank correlation": float(found[0] if given else np.abs(found).max())}
    results["a perfect order"] = {
        "rank correlation": float(stats.spearmanr(np.sort(stage), range(len(stage)))[0])
    }
    for name, per_column in ("one noise", False), ("per-column noise", True):
        records = []
        for gappy, is_gap in (hidden(Y, 0.1, seed) for seed in MASKS):
            model = BayesianGPLVM(gappy, 5, 30, per_column_noise=per_column, seed=0)
            model.optimize(max_iters=500)
            records.append(scores(Y, is_gap, *model.predict(model.X)))
        results[name] = averaged(records)
    return results


def noisy_inputs():
    """The error of sin 2x + tanh 4x, from 500 inputs with noise of sd 0.3. Means of five draws."""

    def function(x):
        return np.sin(2 * x) + np.tanh(4 * x)

    choices = {
        "ignored": {},
        "X_variance": {"X_variance": 0.09},
        "infer_X": {"X_variance": 0.09, "infer_X": True},
    }
    grid, errors = np.linspace(-2, 2, 200)[:, None], {name: [] for name in choices}
    for rng in map(np.random.default_rng, MASKS):
        true = rng.uniform(-2, 2, (500, 1))
        X, Y = rng.normal(true, 0.3), rng.normal(function(true), 0.1)
        for name, options in choices.items():
            model = SparseGPRegression(X, Y, num_inducing=20, seed=0, **options)
            model.optimize()
            errors[name].append({"rms error": rms(model.predict(grid)[0] - function(grid))})
    return {name: averaged(records) for name, records in errors.items()}


def gaps():
    """One evaluation with 765 columns and Q=10, complete and with 10% of the entries missing."""
    results = {}
    for rows, points in (700, 30), (700, 50), (5000, 50):
        Y = np.random.default_rng(0).normal(size=(rows, 765))
        variance = np.random.default_rng(1).uniform(0.1, 0.5, (rows, 10))
        models = {
            name: BayesianGPLVM(each, 10, points, X_variance=variance, seed=0, **options)
            for name, each, options in (
                ("complete", Y, {}),
                ("per-column noise", Y, {"per_column_noise": True}),
                ("gaps", hidden(Y, 0.1, 2)[0], {}),
            )
        }
        times = [[timed(model.trigger_update)[0] for model in models.values()] for _ in range(10)]
        medians = dict(zip(models, np.median(times, axis=0).tolist(), strict=True))
        medians["ratio"] = medians["gaps"] / medians["complete"]
        results[f"N={rows}, M={points}"] = medians
    return results
