"""Pictures of a fitted model. matplotlib is imported only when one is drawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array
from psistats.arrays.labels import Names
from psistats.models.dynamics.timeline import Timeline

_MOST_CLASSES = 20  # Numeric labels with more values than this get a colour bar.
_MARKERS = "o^sDv"


def plot_latent(
    points: Array, dims: Sequence[int], labels: ArrayLike | None, ax: Any, timeline: Timeline | None
) -> Any:
    """Scatter two columns of ``points`` (N, Q), or one against the row number or the time."""
    count, columns = points.shape
    if len(dims) not in (1, 2) or not all(dim in range(columns) for dim in dims):
        raise ValueError(f"dims is {dims!r}; expected one or two numbers from 0 to {columns - 1}")
    if labels is not None and np.shape(labels) != (count,):
        raise ValueError(f"labels has shape {np.shape(labels)}; expected (N,) = ({count},)")
    ax = _axes(ax)
    along = timeline.times + timeline.clock.first_number if timeline else np.arange(count)
    x, y = points[:, list(dims)].T if len(dims) == 2 else (along, points[:, dims[0]])
    for path in timeline.paths() if timeline else ():
        ax.plot(x[path], y[path], color="0.6", linewidth=0.8, zorder=0)
    names = [
        timeline.clock.title if timeline else "row",
        *(f"latent dimension {dim}" for dim in dims),
    ]
    ax.set(xlabel=names[-2], ylabel=names[-1])
    style = {"s": np.clip(2e4 / max(count, 1), 1, 30), "linewidths": 0, "alpha": 0.8}
    if labels is None:
        ax.scatter(x, y, **style)
        return ax
    values = np.asarray(labels)
    classes, members = np.unique(
        values.astype(str) if values.dtype == object else values, return_inverse=True
    )
    if len(classes) > _MOST_CLASSES and values.dtype.kind in "iuf":
        ax.figure.colorbar(ax.scatter(x, y, c=values, **style), ax=ax)
        return ax
    for index, name in enumerate(classes):
        marker = _MARKERS[(index + index // 10) % len(_MARKERS)]  # Colours repeat after ten.
        chosen = members == index
        ax.scatter(x[chosen], y[chosen], marker=marker, label=str(name), **style)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def plot_relevance(relevance: Array, names: Names, ax: Any) -> Any:
    """One bar for each of ``relevance`` (Q,)."""
    ax = _axes(ax)
    dims, shown = np.arange(len(relevance)), slice(None, None, 1 + len(relevance) // 25)
    ax.bar(dims, relevance)
    ax.set(xlabel="input dimension", ylabel="relevance", xticks=dims[shown])
    if names:
        ax.set_xticklabels(names[shown], rotation=90)
    return ax


def plot_shares(shares: Array, names: list[str], ax: Any) -> Any:
    """One bar for each of the D ``names``, first at the top, stacked from ``shares`` (Q, D)."""
    ax, places = _axes(ax), -np.arange(len(names))
    for index, (own, end) in enumerate(zip(shares, shares.cumsum(axis=0), strict=True)):
        ax.barh(places, own, left=end - own, label=f"component {index}")
    ax.set(xlabel="share of the feature's variance", xlim=(0, 1))
    ax.set_yticks(places, names)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    return pyplot.subplots(layout="constrained")[1]
