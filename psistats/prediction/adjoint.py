"""The gradients of a prediction's moments, for its Gaussian inputs and for the GPs themselves."""

import numpy as np

from psistats.arrays import Array, as_array
from psistats.inputs import symmetric_where_close
from psistats.prediction import by_expansion, by_quadrature
from psistats.prediction.moments import Prediction
from psistats.prediction.parts import GpGradients, Request, Upstream, are_certain, block_rows, times
from psistats.prediction.process import Ensemble, symmetric
from psistats.prediction.routes import EXPANDED, best_vjp
from psistats.prediction.steps import native_step
from psistats.rows import Rows, blocks, diagonal


def moments_vjp(
    request: Request,
    rows: Rows,
    upstream: Prediction,
    saved: Array | None = None,
    into: GpGradients = (),
    wants_variance: bool = True,
) -> Rows:
    """Returns the gradients for the rows, from those for a `Prediction`'s fields (or None).

    The request must ask for both covariances. The gradients for the GPs are
    added ``into`` their arrays. ``saved`` comes from `moments`, and must
    hold cov(x, f) if such a GP has a trend.
    """
    ensemble, into = request.ensemble, into or [None] * len(request.ensemble.processes)
    rows = ensemble.local(rows)
    is_expanded = saved is not None and set(saved[:, 0].tolist()) == {EXPANDED}
    if saved is not None and is_expanded and (gps := native_step(request, rows)):
        if any(into):
            given = _upstream_of_block(ensemble, upstream, slice(0, len(saved)))
            _noise_and_trend_vjp(request, rows, given, saved[:, 1:], into)
        arrays = [each if each is None else as_array("upstream", each) for each in upstream]
        return by_expansion.native_vjp(gps.step_vjp, request, rows, arrays, into)
    if rows.variance.ndim == 3:
        rows = Rows(rows.mean, symmetric_where_close(rows.variance))
    total = rows.zeros()
    for block in blocks(len(rows.mean), block_rows(request)):
        some, drows = rows.cut(block), total.cut(block)
        given = _upstream_of_block(request.ensemble, upstream, block)
        if saved is not None and any(into):
            _noise_and_trend_vjp(request, some, given, saved[block, 1:], into)
        _output_transform_vjp(request.ensemble, given, drows)
        if not wants_variance and are_certain(some):
            found = by_quadrature.certain_vjp(request, some, given, into)
        else:
            shortcuts = {0} if saved is None else set(saved[block, 0].tolist())
            shortcut = int(shortcuts.pop()) if len(shortcuts) == 1 else 0
            found = best_vjp(request, some, given, into, shortcut)
        drows.mean[...] += found.mean
        drows.variance[...] += found.variance
    return total


def _upstream_of_block(ensemble: Ensemble, upstream: Prediction, block: slice) -> Upstream:
    """Copies a block, with zeros for None. The variance counts as the covariance's diagonal."""

    def copied(array: Array | None, *shape: int) -> Array:
        return (
            np.zeros((block.stop - block.start, *shape))
            if array is None
            else array[block].astype(float, "C")
        )

    outputs = ensemble.outputs
    dcovariance = copied(upstream.output_covariance, outputs, outputs)
    if upstream.variance is not None:
        diagonal(dcovariance)[...] += upstream.variance[block]
    dcross = copied(upstream.input_output_covariance, ensemble.columns, outputs)
    return Upstream(copied(upstream.mean, outputs), symmetric(dcovariance), dcross)


def _noise_and_trend_vjp(
    request: Request, rows: Rows, upstream: Upstream, cross: Array, into: GpGradients
) -> None:
    """``cross`` (N, Q D) is the outputs' covariance with the input, trend included."""
    dnoise = upstream.covariance.diagonal(0, 1, 2).sum(axis=0)
    if cross.size:
        through_cross = times(rows.variance, upstream.cross)
        through_covariance = 2 * cross.reshape(upstream.cross.shape) @ upstream.covariance
        dslope = rows.mean.T @ upstream.mean + np.sum(through_cross + through_covariance, axis=0)
        dtrend = np.vstack([dslope, upstream.mean.sum(axis=0)])
    for (_, span), own in zip(request.ensemble.members, into, strict=True):
        if own and np.ndim(request.noise):  # which is the scalar 0 if it is left out
            own.noise[...] += dnoise[span] if own.noise.ndim else dnoise[span].sum()
        if own and own.trend is not None:
            own.trend[...] += dtrend[:, span]


def _output_transform_vjp(ensemble: Ensemble, upstream: Upstream, into: Rows) -> None:
    """Turns the gradients for the outputs ``scale f + x A + b`` into those for f, in place.

    The term x A also depends on the inputs directly, and that gradient is written ``into`` them.
    """
    if ensemble.trend is not None:
        A = ensemble.trend[:-1]
        moved = A @ upstream.covariance
        square = symmetric((moved + upstream.cross) @ A.T)
        into.mean[...] = upstream.mean @ A.T
        into.variance[...] = square if into.variance.ndim == 3 else diagonal(square)
        upstream.cross[...] += 2 * moved
    if (scale := ensemble.scale) is not None:
        upstream.mean[...] *= scale
        upstream.covariance[...] *= np.outer(scale, scale)
        upstream.cross[...] *= scale
