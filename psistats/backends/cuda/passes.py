"""Launches the primitive for one problem, all of whose arrays but the lengths are on the device."""

from typing import Any, NamedTuple

from psistats.arrays.device import DeviceArray
from psistats.backends.base import Problem
from psistats.backends.batch import Expectation
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.grids import Grid
from psistats.backends.cuda.programs import ARRAYS, LANES
from psistats.rows import Rows, blocks


class Gradients(NamedTuple):
    """The arrays that take a result's gradients, with None for each that is not wanted."""

    rows: Rows
    weights: Any
    left_Z: Any
    right_Z: Any
    wants_parameters: bool = True

    @classmethod
    def of(cls, rows: Rows, targets: Expectation) -> "Gradients":
        left, right = targets.left, targets.right
        parameters = [
            each for side in (left, right) if side for each in (side.lengths, side.scales)
        ]
        is_wanted = any(each is not None for each in parameters)
        return cls(rows, targets.weights, left and left.Z, right.Z, is_wanted)

    @property
    def is_wanted(self) -> bool:
        arrays = *self.rows, self.weights, self.left_Z, self.right_Z
        return self.wants_parameters or any(each is not None for each in arrays)


class Pass(NamedTuple):
    """The launches for one problem. `run` must be called inside a session."""

    gpu: Gpu
    problem: Problem
    dimensions: DeviceArray  # from `geometry.table`
    grid: Grid
    symmetrized: bool  # whether the result's transpose will be added to it

    def run(self, upstream: DeviceArray | None, targets: dict[str, Any]) -> None:
        """Adds to the ``targets`` that are not None. They are named as in the struct `Sweep`.

        Without ``upstream`` the only target is "values".
        """
        problem, grid = self.problem, self.grid
        for block in blocks(len(problem.rows.mean), grid.rows):
            given = upstream[block] if upstream and problem.per_row else upstream
            # These are the ways in which the grid divides each target's sum.
            divided = {"values": (block, 1) if problem.per_row else (slice(None), grid.groups)}
            divided |= dict.fromkeys(_BY_WARP, (slice(None), grid.groups * grid.splits))
            parts = {}
            for name, array in targets.items():
                rows, count = divided.get(name, (block, grid.splits))
                if array is not None:
                    parts[name] = array[rows], count
            self._run_block(block, given, parts)

    def _run_block(
        self, block: slice, upstream: DeviceArray | None, parts: dict[str, tuple[DeviceArray, int]]
    ) -> None:
        """``parts`` has each target, and the number of partial sums that add up to it."""
        gpu, variants = self.gpu, self.grid.variants
        # Two names for one array share their partial sums, so that the array has one writer.
        shared = {each.pointer: (each, count) for each, count in parts.values() if count > 1}
        marks = (block.stop - block.start) * (len(variants) > 1)
        shapes = [(count, each.size) for each, count in shared.values()]
        deferred, largest, *sums = gpu.several_zeros([(marks,), (variants[0].is_mixed,), *shapes])
        partials = dict(zip(shared, sums, strict=True))
        fields: dict[str, Any] = {
            name: partials.get(each.pointer, each) for name, (each, _) in parts.items()
        }
        fields["dz"] = [fields.pop("left_dz", None), fields.pop("right_dz", None)]
        if upstream and variants[0].is_mixed:
            every = slice(upstream.size)
            gpu.launch_over(every, ARRAYS, "psi_largest", values=upstream, largest=largest)
        fields |= {"upstream": upstream, "largest_upstream": largest}
        self._sweep(block, deferred, fields)
        gpu.fold([(partials[pointer], each) for pointer, (each, _) in shared.items()])

    def _sweep(self, block: slice, deferred: DeviceArray, fields: dict[str, Any]) -> None:
        gpu, problem, grid = self.gpu, self.problem, self.grid
        is_plain = problem.weight_columns == 1 and not (problem.per_row or "dweights" in fields)
        kernel = "psi_" + "plain_" * is_plain + ("backward" if fields["upstream"] else "forward")
        _, left, right = problem.shape
        dims = 0 if problem.left is None else grid.variants[0].dims  # The constant has no gaps.
        fields |= self._inputs(block) | {"gaps": gpu.empty(grid.left_points, right, 2, dims)}
        fields["scratch"] = gpu.empty(grid.splits, grid.groups, grid.scratch_lines, LANES)
        for points in blocks(left, grid.left_points):
            fields["span"] = points.start, points.stop
            # The first sweep marks the rows that it defers, and a second takes only those.
            for variant, marks in zip(grid.variants, ("deferred", "only"), strict=False):
                if dims:
                    pairs = (points.stop - points.start) * right
                    gpu.launch_for(pairs, variant.program, "psi_tabulate_gaps", 4 * dims, **fields)
                shape = grid.groups, grid.splits
                given = fields | {marks: deferred}
                gpu.launch(variant.program, kernel, shape, LANES, grid.work, **given)

    def _inputs(self, block: slice) -> dict[str, Any]:
        problem = self.problem
        left_Z = problem.Z if problem.left_Z is None else problem.left_Z
        by_row = {**problem.rows._asdict(), "weights": problem.weights}
        return {name: array[block] for name, array in by_row.items() if array is not None} | {
            "dimensions": self.dimensions,
            "z": [None if problem.left is None else left_Z, problem.Z],
            "points": problem.shape[1:],
            "symmetric": problem.left is problem.right,
            "symmetrized": self.symmetrized,
            "by_strips": self.grid.by_strips,
            "scale": problem.scale,
            "rows": block.stop - block.start,
            "columns": problem.Z.shape[1],
            "sums": problem.weight_columns,
            "per_row": problem.per_row,
            "scratch_lines": self.grid.scratch_lines,
        }


_BY_WARP = "left_dz", "right_dz", "dparameters"
