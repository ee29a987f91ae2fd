"""Where fits begin."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist
from sklearn.datasets import make_blobs, make_swiss_roll
from sklearn.manifold import trustworthiness

from psistats.models.starts import neighbours


def test_isomap_unrolls_a_sheet():
    X, angle = make_swiss_roll(900, random_state=1)
    flat = np.c_[(angle * np.hypot(1, angle) + np.arcsinh(angle)) / 2, X[:, 1]]
    found = neighbours.isomap(X, 2)
    assert abs(stats.spearmanr(found[:, 0], angle)[0]) > 0.999
    assert abs(stats.spearmanr(found[:, 1], flat[:, 1])[0]) > 0.95


@pytest.mark.parametrize(("method", "least"), [(neighbours.isomap, 0.85), (neighbours.tsne, 0.97)])
def test_clusters_that_do_not_touch_stay_apart(method, least):
    X = make_blobs(400, 10, centers=12, random_state=0)[0]
    assert trustworthiness(X, method(X, 2)) > least


def test_the_mesh_gives_the_repulsion_of_all_pairs():
    places = np.random.default_rng(0).normal(0, 2, (300, 2))
    gaps = (places @ [1, 1j])[:, None] - places @ [1, 1j]
    total = 2 * np.sum(1 / (1 + pdist(places, "sqeuclidean")))
    expected = np.sum(gaps / (1 + abs(gaps) ** 2) ** 2, axis=1) / total
    error = neighbours._repulsion(places @ [1, 1j]) - expected
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(expected)
