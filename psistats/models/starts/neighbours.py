"""Isomap and t-SNE in one or two dimensions, as rough as a start may be.

On 2,000 rows scikit-learn's versions take longer than the fit that follows them.
"""

import numpy as np
from scipy import fft, sparse
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist

from psistats.arrays import Array, Indices

_NEIGHBOURS, _LANDMARKS = 10, 100  # of Isomap
_PERPLEXITY, _HALVINGS = 20, 20
_EXAGGERATIONS = np.geomspace(12, 1, 150)  # Each step of t-SNE multiplies attraction by one.
_SPACING, _LEAST_CELLS, _MOST_CELLS = 0.6, 12, 48  # The cells are along each side of the mesh.


def isomap(points: Array, columns: int) -> Array:
    """(N, columns): classical scaling of the distances along the data, from a few landmarks.

    This is the method of de Silva and Tenenbaum (2003).
    """
    landmarks = np.unique(np.linspace(0, len(points) - 1, _LANDMARKS).astype(int))
    squares = csgraph.dijkstra(_connected_graph(points), directed=False, indices=landmarks) ** 2
    squares -= squares[:, landmarks].mean(axis=1, keepdims=True)
    squares -= squares.mean(axis=0)
    return squares.T @ np.linalg.eigh(squares[:, landmarks])[1][:, :columns]


def tsne(points: Array, columns: int) -> Array:
    """(N, columns): a short run of t-SNE (van der Maaten and Hinton, 2008) from the first columns.

    Places in the plane are complex numbers.
    """
    count, affinities = len(points), _affinities(points)
    places = points[:, :columns] @ np.array([1, 1j])[:columns] * (1e-4 / points[:, 0].std())
    velocity, rate = np.zeros(count, complex), count / max(_EXAGGERATIONS)
    # Each column of this matrix adds an edge's pull to one end and takes it from the other.
    ends, edges = np.c_[affinities.row, affinities.col].ravel(), affinities.nnz
    pulls = np.outer(affinities.data, [-1, 1]).ravel()
    to_ends = sparse.csc_array((pulls, ends, 2 * np.arange(edges + 1)), (count, edges)).tocsr()
    for exaggeration in _EXAGGERATIONS:
        gaps = places[affinities.row] - places[affinities.col]
        gaps *= exaggeration / (1 + gaps.real**2 + gaps.imag**2)
        attraction = (to_ends @ gaps.view(float).reshape(-1, 2)).view(complex)[:, 0]
        velocity = 0.8 * velocity + rate * (attraction + _repulsion(places))
        places = places + velocity
    return np.c_[places.real, places.imag][:, :columns]


def _nearest(distances: Array, most: int) -> tuple[Indices, Indices]:
    """Each row's number (N, 1), and those of its nearest other rows (N, k)."""
    count = min(most, len(distances) - 1)
    np.fill_diagonal(distances, np.inf)
    return np.arange(len(distances))[:, None], np.argpartition(distances, count - 1)[:, :count]


def _connected_graph(points: Array) -> sparse.csr_array:
    """The distances to near neighbours, and across the narrowest gap between any two clusters."""

    def graph() -> sparse.csr_array:
        ends = rows.astype(np.int32), others.astype(np.int32)  # Older SciPy takes no wider type.
        return sparse.csr_array((distances[ends], ends), distances.shape)

    distances = cdist(points, points)
    rows, others = (each.ravel() for each in np.broadcast_arrays(*_nearest(distances, _NEIGHBOURS)))
    clusters, labels = csgraph.connected_components(graph(), directed=False)
    for cluster in range(1, clusters):
        inside, earlier = np.flatnonzero(labels == cluster), np.flatnonzero(labels < cluster)
        gaps = distances[np.ix_(earlier, inside)]
        by_gap = np.argsort(gaps.min(axis=1), kind="stable")
        closest = by_gap[np.unique(labels[earlier[by_gap]], return_index=True)[1]]
        rows = np.r_[rows, earlier[closest]]
        others = np.r_[others, inside[gaps[closest].argmin(axis=1)]]
    return graph()


def _affinities(points: Array) -> sparse.coo_array:
    """The upper triangle of t-SNE's joint probabilities."""
    perplexity, squares = min(_PERPLEXITY, len(points) / 3), cdist(points, points, "sqeuclidean")
    rows, others = _nearest(squares, 2 * _PERPLEXITY)
    excess = squares[rows, others] - squares[rows, others].min(axis=1, keepdims=True)
    excess /= np.maximum(excess.max(axis=1, keepdims=True), 5e-324)
    log_sharpness = np.zeros((len(points), 1))
    for step in 16 / 2.0 ** np.arange(_HALVINGS):  # This is a bisection for each row's perplexity.
        energies = np.exp(log_sharpness) * excess
        totals = (chances := np.exp(-energies)).sum(axis=1, keepdims=True)
        entropies = np.log(totals) + np.sum(chances * energies, axis=1, keepdims=True) / totals
        log_sharpness += step * np.sign(entropies - np.log(perplexity))
    ends = np.repeat(rows, others.shape[1]), others.ravel()
    given = sparse.coo_array(((chances / totals).ravel(), ends), squares.shape)
    return sparse.coo_array(sparse.triu(given + given.T) / (2 * len(points)))


def _repulsion(places: Array) -> Array:
    """(N,): t-SNE's push on each point, as a convolution of their density on a mesh."""
    offsets = places - complex(places.real.min(), places.imag.min())
    extent = offsets.view(float).max()
    cells = fft.next_fast_len(int(np.clip(extent / _SPACING, _LEAST_CELLS, _MOST_CELLS)))
    spacing = extent / (cells - 1.001)
    (across, right), (up, above) = (np.divmod(x / spacing, 1) for x in (offsets.real, offsets.imag))
    side = 2 * cells  # The padding keeps the convolution from wrapping round.
    corners = (across * side + up).astype(int) + np.array([[0], [1], [side], [side + 1]])
    shares = (np.array([1 - right, right])[:, None] * np.array([1 - above, above])).reshape(4, -1)
    density = fft.fft2(np.bincount(corners.ravel(), shares.ravel(), side**2).reshape(side, side))
    steps = fft.fftfreq(side, 1 / (side * spacing))
    closeness = 1 / (1 + steps[:, None] ** 2 + steps**2)
    field = fft.ifft2(density * fft.fft2((steps[:, None] + 1j * steps) * closeness**2))
    total = np.vdot(density, density * fft.fft2(closeness)).real / side**2
    return np.sum(shares * field.ravel()[corners], axis=0) / max(total - len(places), 1)
