"""Reads each GP of a framework's ``predict`` or ``integrate``, as a constant or as an operand."""

import operator
from typing import Any, NamedTuple

from psistats.arrays.labels import Names
from psistats.bridge.algebra import TracedAlgebra
from psistats.bridge.operations import Operands
from psistats.bridge.packing import pack
from psistats.bridge.reader import Reader
from psistats.covariances.base import Kernel
from psistats.inputs import names_of_inputs
from psistats.prediction.moments import read_each, read_processes
from psistats.prediction.posterior import (
    Posterior,
    arrays_of,
    library_of_gp,
    names_of_gp,
    read_arrays,
)
from psistats.prediction.process import GpArrays


class _Member(NamedTuple):
    gp: Any  # an entry of `Moments.gps`
    columns: int
    names: Names
    vector: Any = None  # its packed arrays, unless it is a constant


def read_operands(
    reader: Reader, gp: Any, q: Any, include_noise: bool
) -> tuple[tuple[Any, ...], Operands]:
    """Returns an operation's ``gps``, and its operands."""
    rows = reader.inputs(q)
    columns = operator.index(rows.mean.shape[1])

    def read(label: str, each: Any, include_noise: bool) -> list[_Member]:
        return _read_members(reader, label, each, columns, include_noise)

    members = read_each(gp, columns, names_of_inputs(q), include_noise, read)
    if vectors := [member.vector for member in members if member.vector is not None]:
        theta = vectors[0] if len(vectors) == 1 else reader.xp.concatenate(vectors)
        rows = Operands(theta, None, None, rows.mean, rows.variance, rows.probability)
    return tuple([member.gp for member in members]), rows


def _read_members(
    reader: Reader, label: str, gp: Any, columns: int, include_noise: bool
) -> list[_Member]:
    """A constant is read as it is now, so that refitting it cannot change a pending gradient."""
    if library_of_gp(gp) == reader.library:
        arrays = arrays_of(gp)
        leaves = gp.kern.leaves() if isinstance(gp.kern, Kernel) else []
        editable = [arrays.Z, arrays.weights, arrays.noise]
        for leaf in leaves:
            editable += [leaf.active_dims, *[getattr(leaf, name) for name in leaf.parameter_table]]

        def make() -> _Member:
            return _packed(type(reader)(arrays.weights), gp)

        return [reader.remembered(gp, editable, [gp.kern, *leaves, arrays.inverses], make)]
    if reader.rereads_gps:
        return [_Member(gp, columns, None)]
    return [
        _Member(each, each.columns, each.names) for each in read_processes(label, gp, include_noise)
    ]


def _packed(reader: Reader, gp: Posterior) -> _Member:
    arrays = read_arrays(TracedAlgebra(reader), arrays_of(gp))
    columns = int(arrays.Z.shape[1])
    outline = reader.kernel(gp.kern, columns, False)
    theta = reader.xp.concatenate([reader.widened(each) for each in reader.theta])
    # PyTorch 2.8 cannot compile _replace.
    whole = GpArrays(theta, *list(arrays)[1:])
    layout, vector = pack(reader.xp, outline, whole)
    return _Member(layout, columns, names_of_gp(gp), vector)
