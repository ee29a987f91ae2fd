"""Checks and factors full covariances on the device."""

from typing import Any

from psistats.arrays.device import DeviceArray
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.layouts import factoring_work, triangle
from psistats.backends.cuda.programs import COVARIANCES
from psistats.rows import blocks

_MOST_CHECK_BYTES = 2**26


def find_faulty(
    gpu: Gpu,
    covariances: DeviceArray,
    allowances: tuple[float, ...],
    memory_limit: int | None,
    first: DeviceArray,
) -> None:
    """A search for `Gpu.first_faults`: the rows that the allowances do not excuse."""
    count, order, _ = covariances.shape
    lines = order + triangle(order)
    rows = max(1, min(memory_limit or _MOST_CHECK_BYTES, _MOST_CHECK_BYTES) // (8 * lines))
    fields: dict[str, Any] = dict(
        zip(("rounding", "single_rounding", "residue"), allowances, strict=True)
    )
    fields |= {"scratch": gpu.empty(lines, min(rows, count)), "scratch_lines": lines}
    fields |= {"covariances": covariances, "order": order, "first": first}
    for block in blocks(count, rows):
        gpu.launch_over(
            block, COVARIANCES, "psi_check_covariances", factoring_work(order), **fields
        )


def whiten(gpu: Gpu, covariances: DeviceArray, lengths: DeviceArray) -> list[DeviceArray]:
    """`psistats.backends.array_functions.whiten`, for packed arrays."""
    count, order, _ = covariances.shape
    results = {name: gpu.empty(count, order, order) for name in ("gain", "precision")}
    results |= {name: gpu.empty(count, order) for name in ("width", "height")}
    lines = 5 * order + 4 * triangle(order)
    gpu.launch_over(
        slice(count),
        COVARIANCES,
        "psi_gain",
        factoring_work(order),
        covariances=covariances,
        lengths=lengths,
        order=order,
        scratch=gpu.empty(lines, count),
        scratch_lines=lines,
        **results,
    )
    return list(results.values())
