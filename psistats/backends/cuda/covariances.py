"""Checks and factors full covariances on the device."""

from typing import Any

from psistats.arrays.device import DeviceArray
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.layouts import factoring_work, triangle
from psistats.backends.cuda.programs import COVARIANCES
from psistats.rows import blocks
from psistats.system.memory import Budget, floats

_MOST_CHECK_BYTES = 2**26


def find_faulty(
    gpu: Gpu,
    covariances: DeviceArray,
    allowances: dict[str, float],
    memory_limit: int | None,
    first: DeviceArray,
) -> None:
    """Lowers the index in ``first`` to that of each matrix that is no covariance."""
    count, order, _ = covariances.shape
    lines, work = order + triangle(order), factoring_work(order)
    rows = Budget(memory_limit).rows(floats(lines), _MOST_CHECK_BYTES)
    fields: dict[str, Any] = {"covariances": covariances, "order": order, "first": first}
    fields |= {"scratch": gpu.empty(lines, min(rows, count)), "scratch_lines": lines, **allowances}
    for block in blocks(count, rows):
        gpu.launch_over(block, COVARIANCES, "psi_check_covariances", work, **fields)


def whiten(gpu: Gpu, covariances: DeviceArray, lengths: DeviceArray) -> list[DeviceArray]:
    """`psistats.backends.array_functions.whiten`, for packed arrays."""
    count, order, _ = covariances.shape
    results = {name: gpu.empty(count, order, order) for name in ("gain", "precision")}
    results |= {name: gpu.empty(count, order) for name in ("width", "height")}
    lines = 5 * order + 4 * triangle(order)
    fields: dict[str, Any] = {"covariances": covariances, "order": order, "lengths": lengths}
    fields |= {"scratch": gpu.empty(lines, count), "scratch_lines": lines, **results}
    gpu.launch_over(slice(count), COVARIANCES, "psi_gain", factoring_work(order), **fields)
    return list(results.values())
