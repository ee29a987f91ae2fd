"""Embeds scikit-learn's digits in two dimensions beside PCA, and times stock GPy on that model."""

import argparse
import time

import GPy
import numpy as np
from matplotlib import colormaps, patheffects
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from psistats.sklearn import GPLVM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, help="default: all 1,797")
parser.add_argument("--plot", default="digits.png")
arguments = parser.parse_args()

images, digits = (each[: arguments.rows] for each in load_digits(return_X_y=True))
print(f"Embedding {len(images):,} images of digits")
began, gplvm = time.perf_counter(), GPLVM(n_components=2, verbose=True, random_state=0)
embeddings = {"PCA": PCA(2).fit_transform(images), "psistats GPLVM": gplvm.fit_transform(images)}
print(f"That took {time.perf_counter() - began:.0f} s")


def seconds_per_evaluation(model):
    values, times = model.optimizer_array.copy(), []
    for step in range(1, 4):
        began = time.perf_counter()
        model.optimizer_array = values + 1e-9 * step  # which evaluates the bound and its gradients
        times.append(time.perf_counter() - began)
    return min(times)


model = gplvm.model_.copy()
stock = GPy.models.BayesianGPLVM(
    images - images.mean(axis=0),
    input_dim=2,
    X=model.X.mean.values,
    X_variance=model.X.variance.values,
    Z=model.Z.values,
    num_inducing=len(model.Z),
    kernel=GPy.kern.RBF(2, model.kern.variance.values, model.kern.lengthscale.values, ARD=True),
)
ours, theirs = map(seconds_per_evaluation, (model, stock))
print(f"Per evaluation: psistats {ours * 1e3:.0f} ms, stock GPy {theirs * 1e3:.0f} ms", end=" ")
print(f"({theirs / ours:.0f}x)")

figure, colours = Figure(figsize=(12, 6), layout="constrained"), colormaps["tab10"](digits)
outline = [patheffects.withStroke(linewidth=3, foreground="white")]
for axes, (name, points) in zip(figure.subplots(1, 2), embeddings.items(), strict=True):
    nearest = NearestNeighbors(n_neighbors=1).fit(points).kneighbors()[1][:, 0]
    title = f"{name}: {np.mean(digits[nearest] != digits):.1%} lie nearest to another digit"
    print(title)
    axes.set(title=title, xlabel="first component", ylabel="second component")
    axes.scatter(*points.T, s=5, c=colours, linewidths=0)
    for digit in range(10):
        centre = np.median(points[digits == digit], axis=0)
        axes.text(*centre, digit, size=18, ha="center", va="center", path_effects=outline)

widths, heights = 2 * 2.45 * np.sqrt(gplvm.embedding_variance_.T)  # each holds 95%
where = {"units": "xy", "offsets": points, "offset_transform": axes.transData}
axes.add_collection(EllipseCollection(widths, heights, 0, facecolors=colours, alpha=0.3, **where))
axes.text(0.99, 0.01, "Each ellipse holds 95% of a posterior", ha="right", transform=axes.transAxes)
figure.savefig(arguments.plot, dpi=110)
print(f"Saved the picture to {arguments.plot}")
