"""Shares the memory limit between a program's own arrays and its backend, by blocks of rows."""

from typing import NamedTuple

from psistats.backends import Footprint
from psistats.program.arguments import Arguments
from psistats.program.dispatch import Dispatch
from psistats.program.formulas import Formulas
from psistats.program.tape import Demand
from psistats.system.memory import DEVICE_OVERHEAD, OVERHEAD, Budget


class Blocking(NamedTuple):
    rows: int
    dispatch: Dispatch  # with the backend's share of the limit
    footprint: Footprint  # the backend's and our own together
    least: int = 0  # the limit that these blocks need


def fit_blocks(
    demand: Demand, formulas: Formulas, arguments: Arguments, dispatch: Dispatch, on_device: bool
) -> Blocking:
    """The largest blocks within the limit, if there is one. Raises if none will do."""
    count, settings = len(arguments.mean), dispatch.settings
    limit = settings.memory_limit

    def arrange(rows: int) -> Blocking:
        own = demand.bytes(rows, count) + (DEVICE_OVERHEAD if on_device else OVERHEAD)
        batches = formulas.batches(arguments.cut(slice(rows)))
        rest = settings._replace(memory_limit=limit and max(1, limit - own))
        theirs = Footprint.largest(
            dispatch.backend_for(batch).footprint_many(batch, arrays, backward, rest)
            for batch, arrays in batches
            for backward in (False, True)
        )
        least = own + max(theirs.least_host_bytes, theirs.least_device_bytes)
        return Blocking(rows, dispatch._replace(settings=rest), theirs.plus(own, on_device), least)

    best = arrange(demand.default_rows(count))
    smallest = min(best, arrange(1), key=lambda blocking: blocking.least)
    Budget(limit).require(smallest.least)
    # Half of what is spare is left to the backend.
    own_share = demand.bytes(smallest.rows, count) + ((limit or 0) - smallest.least) // 2
    while limit and (best.least > limit or demand.bytes(best.rows, count) > own_share):
        best = arrange((best.rows + 1) // 2)
    footprint = best.footprint._replace(
        least_host_bytes=smallest.footprint.least_host_bytes,
        least_device_bytes=smallest.footprint.least_device_bytes,
    )
    return best._replace(footprint=footprint)
