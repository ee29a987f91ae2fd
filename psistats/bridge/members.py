"""Reads each GP of a call to a framework's ``predict``, as a constant or as an operand."""

from typing import Any, NamedTuple

from psistats.arrays.labels import Names
from psistats.bridge.algebra import TracedAlgebra
from psistats.bridge.packing import pack
from psistats.bridge.reader import Reader
from psistats.covariances.base import Kernel
from psistats.prediction.moments import read_processes
from psistats.prediction.posterior import (
    Posterior,
    arrays_of,
    library_of_gp,
    names_of_gp,
    read_arrays,
)


class Member(NamedTuple):
    gp: Any  # an entry of `Moments.gps`
    columns: int
    names: Names
    vector: Any = None  # its packed arrays, unless it is a constant


def read_members(
    reader: Reader, label: str, gp: Any, columns: int, include_noise: bool
) -> list[Member]:
    """A constant is read as it is now, so that refitting it cannot change a pending gradient."""
    if library_of_gp(gp) == reader.library:
        arrays = arrays_of(gp)
        parameters = gp.kern.held_values() if isinstance(gp.kern, Kernel) else []
        sources = [gp.kern, *parameters, *arrays]
        return [reader.remembered(gp, sources, lambda: _packed(type(reader)(arrays.weights), gp))]
    if reader.rereads_gps:
        return [Member(gp, columns, None)]
    return [
        Member(each, each.columns, each.names) for each in read_processes(label, gp, include_noise)
    ]


def _packed(reader: Reader, gp: Posterior) -> Member:
    arrays = read_arrays(TracedAlgebra(reader), arrays_of(gp))
    columns = int(arrays.Z.shape[1])
    outline = reader.kernel(gp.kern, columns, False)
    theta = reader.xp.concatenate([reader.widened(each) for each in reader.theta])
    layout, vector = pack(reader.xp, outline, arrays._replace(theta=theta))
    return Member(layout, columns, names_of_gp(gp), vector)
