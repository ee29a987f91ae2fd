"""Launches the primitive for one problem, all of whose arrays but the lengths are on the device."""

from typing import Any, NamedTuple

from psistats.arrays.device import DeviceArray
from psistats.backends.base import Problem
from psistats.backends.batch import Expectation
from psistats.backends.cuda import layouts
from psistats.backends.cuda.geometry import LEFT, RIGHT, active_columns
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.programs import LANES
from psistats.backends.cuda.schedule import Grid
from psistats.rows import Rows, blocks


class Gradients(NamedTuple):
    """The arrays that take a result's gradients, with None for each that is not wanted."""

    rows: Rows
    weights: Any
    left_Z: Any
    right_Z: Any
    wants_lengths: bool = True
    wants_scale: bool = True

    @classmethod
    def of(cls, rows: Rows, targets: Expectation) -> "Gradients":
        left, right = targets.left, targets.right
        lengths = any(side and side.lengths is not None for side in (left, right))
        scale = any(side and side.scales is not None for side in (left, right))
        return cls(rows, targets.weights, left and left.Z, right.Z, lengths, scale)

    def sides(self, problem: Problem) -> list[int]:
        """The sides, LEFT or RIGHT, from which a sweep is needed for these gradients."""
        shared = self.rows.mean, self.rows.variance
        needs_both = self.wants_lengths or any(each is not None for each in shared)
        points = enumerate((self.left_Z, self.right_Z))
        sides = [side for side, dZ in points if needs_both or dZ is not None]
        if not (sides or self.wants_scale) and self.weights is self.rows.probability is None:
            return []
        # The constant has no points, and one sweep serves both sides of a symmetry.
        is_one_sided = problem.left is None or problem.left is problem.right
        return [RIGHT] if is_one_sided or not sides else sides


class Pass(NamedTuple):
    """The launches for one problem. Its methods must be called inside a session."""

    gpu: Gpu
    problem: Problem
    table: DeviceArray  # from `geometry.table`
    grid: Grid
    symmetrized: bool  # whether the result's transpose will be added to it

    def forward(self, values: DeviceArray) -> None:
        """Add to ``values``."""
        gpu, per_row, scratch = self.gpu, self.problem.per_row, self._scratch()
        partials = values if per_row else gpu.zeros(self.grid.groups, *values.shape)
        kernel = "psi_plain_forward" if self._is_one_sum() else "psi_forward"
        for block in self._blocks():
            target = values[block] if per_row else partials
            self._sweep(kernel, LEFT, block, scratch=scratch, values=target)
        if not per_row:
            gpu.fold(partials, values)

    def backward(self, upstream: DeviceArray, into: Gradients, dparameters: DeviceArray) -> None:
        """Add to the targets, and to the gradients for the lengths (at unit scale) and scale."""
        problem, sides = self.problem, into.sides(self.problem)
        if not sides:
            return
        gpu, grid = self.gpu, self.grid
        fields: dict[str, Any] = {"scratch": self._scratch()}
        fields["portion"] = 0.5 if problem.left is problem.right else 1 / len(sides)
        if into.wants_lengths or into.wants_scale:
            fields["dparameters"] = gpu.zeros(grid.splits * grid.groups * LANES, dparameters.size)
        for side in sides:
            self._side_vjp(side, upstream, into, **fields)
        if "dparameters" in fields:
            gpu.fold(fields["dparameters"], dparameters)

    def _side_vjp(self, side: int, upstream: DeviceArray, into: Gradients, **fields: Any) -> None:
        dZ = into.left_Z if side == LEFT else into.right_Z
        dz = None if dZ is None else self.gpu.zeros(self.grid.groups, *dZ.shape)
        for block in self._blocks():
            given = upstream[block] if self.problem.per_row else upstream
            self._block_vjp(side, block, into, upstream=given, dz=dz, **fields)
        if dz is not None:
            self.gpu.fold(dz, dZ)

    def _block_vjp(self, side: int, block: slice, into: Gradients, **fields: Any) -> None:
        gpu, splits = self.gpu, self.grid.splits
        by_row = {f"d{name}": array for name, array in into.rows.arrays().items()}
        targets = _cut({**by_row, "dweights": into.weights}, block)
        partials = targets
        if splits > 1:
            partials = {name: gpu.zeros(splits, *each.shape) for name, each in targets.items()}
        is_plain = self._is_one_sum() and into.weights is None
        kernel = "psi_plain_backward" if is_plain else "psi_backward"
        self._sweep(kernel, side, block, **fields, **partials)
        for name, target in targets.items() if splits > 1 else ():
            gpu.fold(partials[name], target)

    def _sweep(self, kernel: str, own: int, block: slice, **fields: Any) -> None:
        problem, grid, counts = self.problem, self.grid, self.problem.shape[1:]
        left_Z = problem.Z if problem.left_Z is None else problem.left_Z
        points = None if problem.left is None else left_Z, problem.Z
        for span in blocks(counts[own], grid.own_points):
            self.gpu.launch(
                layouts.primitive(problem.rows.form, len(active_columns(problem))),
                kernel,
                (grid.groups, grid.splits),
                LANES,
                grid.work,
                span=(span.start, span.stop),
                dimensions=self.table[own * len(self.table) // 2 :],
                own_z=points[own],
                other_z=points[1 - own],
                own_points=counts[own],
                other_points=counts[1 - own],
                own_side=own,
                symmetric=problem.left is problem.right,
                symmetrized=self.symmetrized,
                scale=problem.scale,
                rows=block.stop - block.start,
                columns=problem.Z.shape[1],
                sums=problem.weight_columns,
                per_row=problem.per_row,
                scratch_lines=grid.scratch_lines,
                **_cut({**problem.rows._asdict(), "weights": problem.weights}, block),
                **fields,
            )

    def _is_one_sum(self) -> bool:
        return self.problem.weight_columns == 1 and not self.problem.per_row

    def _blocks(self) -> list[slice]:
        return blocks(len(self.problem.rows.mean), self.grid.rows)

    def _scratch(self) -> DeviceArray:
        return self.gpu.empty(self.grid.splits, self.grid.groups, self.grid.scratch_lines, LANES)


def _cut(arrays: dict[str, Any], block: slice) -> dict[str, DeviceArray]:
    return {name: array[block] for name, array in arrays.items() if array is not None}
