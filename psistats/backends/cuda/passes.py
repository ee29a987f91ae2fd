"""Launches the primitive. Host arrays stream through in blocks; device arrays stay in place."""

from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.backends.base import Problem, Sensitivities
from psistats.backends.cuda import geometry, programs
from psistats.backends.cuda.geometry import LEFT, RIGHT
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.programs import LANES
from psistats.backends.cuda.schedule import Schedule
from psistats.device import DeviceArray
from psistats.rows import blocks


class Pass:
    """One pass over one problem, inside a session. Results lie where the problem's rows do."""

    def __init__(self, gpu: Gpu, problem: Problem, schedule: Schedule) -> None:
        self._gpu, self._problem, self._schedule = gpu, problem, schedule
        self._columns = geometry.active_columns(problem)
        self._symmetric = problem.left is problem.right
        self._resident = isinstance(problem.rows.mean, DeviceArray)
        self._blocks = blocks(len(problem.rows.mean), schedule.rows)
        self._table = gpu.packed(geometry.table(problem, self._columns))
        self._scratch = gpu.empty(schedule.splits, schedule.groups, schedule.scratch_lines, LANES)

    def forward(self) -> Any:
        gpu, shape = self._gpu, self._problem.shape
        if self._problem.per_row:
            out = gpu.empty(*shape) if self._resident else np.empty(shape)
            for block in self._blocks:
                self._fill(block, out[block])
            return out
        partials = gpu.zeros(self._schedule.groups, *shape)
        for block in self._blocks:
            self._sweep("psi_forward", LEFT, self._inputs(block), values=partials)
        if self._resident:
            total = gpu.zeros(*shape)
            gpu.add_slices(partials, total)
        else:
            total = gpu.fold(partials)
        if self._symmetric:
            gpu.mirror(total)
        return total if self._resident else gpu.download(total)

    def _fill(self, block: slice, out: Any) -> None:
        values = out if self._resident else self._gpu.empty(*out.shape)
        self._sweep("psi_forward", LEFT, self._inputs(block), values=values)
        if self._symmetric:
            self._gpu.mirror(values)
        if not self._resident:
            self._gpu.download(values, out)

    def backward(self, upstream: Any, into: Sensitivities) -> Array:
        gpu, problem, schedule, dims = self._gpu, self._problem, self._schedule, len(self._columns)
        left_points = 0 if problem.left_Z is None else len(problem.left_Z)
        dzs = [gpu.zeros(schedule.groups, count, dims) for count in (left_points, len(problem.Z))]
        dparameters = gpu.zeros(schedule.splits * schedule.groups, 2 * dims + 1)
        upstream = upstream if problem.per_row else gpu.packed(upstream)
        for block in self._blocks:
            given = upstream[block] if problem.per_row else upstream
            self._vjp(block, into, dzs, upstream=gpu.packed(given), dparameters=dparameters)

        for dZ, dz in zip((into.left_Z, into.Z), dzs, strict=True):
            if dZ is not None:
                dZ[:, self._columns] += problem.scale * gpu.download(gpu.fold(dz))
        totals = gpu.download(gpu.fold(dparameters))
        dlog_lengths = np.zeros((2, problem.Z.shape[1]))
        dlog_lengths[:, self._columns] = problem.scale * totals[:-1].reshape(2, dims)
        return np.append(dlog_lengths, totals[-1])

    def _vjp(
        self, block: slice, into: Sensitivities, dzs: list[DeviceArray], **fields: DeviceArray
    ) -> None:
        gpu, splits = self._gpu, self._schedule.splits
        names = "dmean", "dvariance", "dprobability", "dweights"
        targets: dict[str, Any] = {
            name: array[block]
            for name, array in zip(names, (*into.rows, into.weights), strict=True)
            if array is not None
        }
        in_place = self._resident and splits == 1
        partials = {
            name: target if in_place else gpu.zeros(splits, *target.shape)
            for name, target in targets.items()
        }
        # The constant has no points to pull on, and one sweep serves both sides of a symmetry.
        is_constant = self._problem.left is None
        inputs, portion = self._inputs(block), 1.0 if is_constant else 0.5
        for side in (RIGHT,) if is_constant or self._symmetric else (LEFT, RIGHT):
            dz = dzs[RIGHT if self._problem.left_Z is None else side]
            self._sweep("psi_backward", side, inputs, portion=portion, dz=dz, **fields, **partials)
        for name, target in targets.items():
            if not self._resident:
                target += gpu.download(gpu.fold(partials[name]))
            elif not in_place:
                gpu.add_slices(partials[name], target)

    def _inputs(self, block: slice) -> dict[str, DeviceArray]:
        arrays = {**self._problem.rows._asdict(), "weights": self._problem.weights}
        return {
            name: self._gpu.packed(array[block])
            for name, array in arrays.items()
            if array is not None
        }

    def _sweep(self, kernel: str, own: int, inputs: dict[str, DeviceArray], **fields: Any) -> None:
        problem, schedule, dims = self._problem, self._schedule, len(self._columns)
        self._gpu.launch(
            programs.primitive(problem.rows.form, dims),
            kernel,
            (schedule.groups, schedule.splits),
            LANES,
            **geometry.sides(problem, dims, self._table.pointer, own)._asdict(),
            symmetric=self._symmetric,
            scale=problem.scale,
            rows=len(inputs["mean"]),
            columns=problem.Z.shape[1],
            sums=problem.weight_columns,
            per_row=problem.per_row,
            scratch=self._scratch,
            scratch_lines=schedule.scratch_lines,
            **inputs,
            **fields,
        )
