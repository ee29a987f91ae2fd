"""The kernels whose psi-statistics need no array of N rows on the host: a lone RBF or Linear.

Rows, weights, statistics and their gradients are packed device arrays. Z and theta, and their
gradients, are on the host. Everything here runs inside a session of the GPU.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats import tracing
from psistats.backends.cuda.expressions import Leaf, Product, Sum
from psistats.backends.cuda.gpu import SUM_BYTES, Gpu
from psistats.backends.cuda.schedule import DEFAULT_DEVICE_LIMIT
from psistats.covariances.closed_form import LoneRbf, SumOfTerms
from psistats.covariances.job import Gradients, Integrator, Job, Statistics
from psistats.covariances.linear import LinearNode
from psistats.device import DeviceArray
from psistats.errors import MemoryLimitError
from psistats.rows import Rows, blocks


def on_device(integrator: Integrator, gpu: Gpu) -> "DeviceRbf | DeviceLinear | None":
    """The counterpart of ``integrator``, if it has one."""
    if isinstance(integrator, LoneRbf):
        return DeviceRbf(integrator, gpu)
    if isinstance(integrator, SumOfTerms) and len(integrator.terms) == 1:
        term = integrator.terms[0]
        if len(term.linears) == 1 and not term.scalars:
            return DeviceLinear(term.linears[0], gpu)
    return None


class DeviceRbf:
    """The backend takes device arrays as they are, which leaves only psi0."""

    def __init__(self, rbf: LoneRbf, gpu: Gpu) -> None:
        self._rbf, self._gpu = rbf, gpu

    def forward(self, job: Job, shapes: tuple[tuple[int, ...], ...]) -> tuple[Any, ...]:
        psi0 = self._gpu.zeros(*shapes[0])
        self._gpu.contract("->n", into=psi0, scale=self._rbf.scale)
        return psi0, *self._rbf.psi1_and_psi2(job)

    def backward(self, job: Job, upstream: Any, into: Gradients) -> None:
        total = self._gpu.zeros(1)  # psi0 is the same in every row, so only the sum matters
        self._gpu.contract("n->k", upstream.psi0, into=total)
        self._rbf.backward(job, upstream._replace(psi0=self._gpu.download(total)), into)


class DeviceLinear:
    """Products of the inputs' moments, over all columns, with variance 0 in the inactive ones."""

    def __init__(self, linear: LinearNode, gpu: Gpu) -> None:
        self._linear, self._gpu = linear, gpu

    def forward(self, job: Job, shapes: tuple[tuple[int, ...], ...]) -> tuple[Any, ...]:
        totals = Statistics._make(self._gpu.zeros(*shape) for shape in shapes)
        Z, variances = map(Leaf, self._parameters(job))
        for block in self._blocks(job):
            sums = self._statistics(job.cut(block), Z, variances, None)
            for statistic, target in zip(sums, _cut(job, totals, block), strict=True):
                statistic.add_to(target)
        self._gpu.mirror(totals[2])  # type: ignore[arg-type]
        return totals

    def backward(self, job: Job, upstream: Any, into: Gradients) -> None:
        gpu = self._gpu
        Z, variances = (Leaf(each, gpu.zeros(*each.shape)) for each in self._parameters(job))
        for block in self._blocks(job):
            sums = self._statistics(job.cut(block), Z, variances, into.rows.cut(block))
            for statistic, given in zip(sums, _cut(job, upstream, block), strict=True):
                statistic.pull(given)
        assert Z.gradient is not None
        assert variances.gradient is not None
        into.Z[:] += gpu.download(Z.gradient)
        self._linear.pull_variances(gpu.download(variances.gradient)[self._linear.dims], into.theta)

    def _parameters(self, job: Job) -> Iterator[Any]:
        variances = np.zeros(job.Z.shape[1])
        variances[self._linear.dims] = self._linear.variances
        return map(self._gpu.packed, (job.Z, variances))

    def _blocks(self, job: Job) -> list[slice]:
        (points, columns), sums = job.Z.shape, job.first.sums + job.second.sums
        fixed = SUM_BYTES + 8 * columns * (4 * points + 2 + 2 * sums * (points + columns + 1))
        per_row = 8 * (6 * columns + 2 * points * job.second.per_row + 2)
        limit = job.settings.memory_limit or max(DEFAULT_DEVICE_LIMIT, fixed + per_row)
        if limit < fixed + per_row:
            raise MemoryLimitError(limit, fixed + per_row)
        count = len(job.rows.mean)
        rows = min(count, (limit - fixed) // per_row)
        if trace := tracing.current.get():
            trace.device_bytes = max(trace.device_bytes, fixed + rows * per_row)
        return blocks(count, rows)

    def _statistics(self, job: Job, Z: Leaf, variances: Leaf, drows: Rows | None) -> Iterator[Sum]:
        count, (points, columns) = len(job.rows.mean), job.Z.shape
        sizes = {"n": count, "i": points, "j": points, "q": columns, "r": columns, "u": 1}

        def einsum(*terms: tuple[Any, ...]) -> Sum:
            shape = tuple(sizes[axis] for axis in terms[0][0].partition("->")[2])
            return Sum(self._gpu, shape, *(Product(term[0], term[1:]) for term in terms))

        mean, spread = self._moments(job.rows, drows)
        slopes = einsum(("iq,q->iq", Z, variances))
        yield einsum(("nq,nq,q->n", mean, mean, variances), ("nq,q->n", spread, variances))

        weights, sizes["k"] = self._weights(job.first, count), job.first.sums
        if job.first.per_row:
            yield einsum(("nk,nq,jq->nuj", weights, mean, slopes))
        else:
            yield einsum(("kq,jq->kuj", einsum(("nk,nq->kq", weights, mean)), slopes))

        weights, sizes["k"] = self._weights(job.second, count), job.second.sums
        if job.second.per_row:
            psi1, weight = einsum(("nq,jq->nj", mean, slopes)), Leaf(weights.value[:, 0])
            yield einsum(
                ("n,ni,nj->nij", weight, psi1, psi1),
                ("n,nq,iq,jq->nij", weight, spread, slopes, slopes),
            )
        else:
            outer = einsum(("nk,nq,nr->kqr", weights, mean, mean))
            diagonal = einsum(("nk,nq->kq", weights, spread))
            half = einsum(("kqr,jr->kqj", outer, slopes), ("kq,jq->kqj", diagonal, slopes))
            yield einsum(("iq,kqj->kij", slopes, half))

    def _weights(self, reduction: Any, count: int) -> Leaf:
        if reduction.weights is None:
            return Leaf(self._gpu.packed(np.ones(1)).broadcast_to((count, 1)))
        return Leaf(reduction.weights)

    def _moments(self, rows: Any, drows: Any) -> tuple[Leaf | Sum, Leaf | Sum]:
        """The mean and the variance of each entry."""
        mean, variance, on = map(Leaf, rows, drows or [None] * 3)
        if rows.probability is None:
            return mean, variance
        gpu, shape = self._gpu, rows.mean.shape
        off = Sum(gpu, shape, Product("->nq", ()), Product("nq->nq", (on,), -1.0))
        switching = Product("nq,nq,nq,nq->nq", (on, off, mean, mean))
        return (
            Sum(gpu, shape, Product("nq,nq->nq", (on, mean))),
            Sum(gpu, shape, Product("nq,nq->nq", (on, variance)), switching),
        )


def _cut(job: Job, statistics: Any, block: slice) -> list[DeviceArray]:
    keeps_rows = True, job.first.per_row, job.second.per_row
    return [each[block] if cut else each for each, cut in zip(statistics, keeps_rows, strict=True)]
