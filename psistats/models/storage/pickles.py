"""The state of a pickled model: plain values, its PSICOMP and its parts, under a version number."""

import copyreg
from collections.abc import Callable
from typing import Any

from psistats.models.adapter import parts
from psistats.models.data.observations import Observations, SideInformation
from psistats.models.data.outputs import OutputTable, SparseRows, can_borrow
from psistats.models.dynamics.kernel import Dynamics
from psistats.models.dynamics.prior import TimeLatent, with_time
from psistats.models.dynamics.timeline import Clock, Timeline
from psistats.models.inference.jitter import JitterRule
from psistats.models.inference.kernel import KernelTemplate
from psistats.models.inference.latent import Latent, Prior
from psistats.models.inference.objective import Objective
from psistats.rows import Rows

VERSION = 3
KEY = "_psistats"  # The state lies under this key, beside the model's other attributes.


def require_readable(version: int) -> None:
    if version > VERSION:
        raise ValueError(
            f"this model was pickled in format {version} by a newer psistats, and this version "
            f"reads up to format {VERSION}. Upgrade psistats"
        )


def register_parts(restore: Callable[[int, dict[str, Any]], Any]) -> None:
    """Makes a part's pickle call ``restore``, so that it need not name the part's own class."""
    for kind in (
        parts.Parameter,
        parts.Group,
        parts.LatentSpace,
        parts.KernelParameters,
        *parts.OF_MARGINALS,
    ):
        copyreg.pickle(kind, lambda part: (restore, (VERSION, parts.to_state(part))))


def to_state(objective: Objective) -> dict[str, Any]:
    data, latent = objective.data, objective.latent
    return {
        "version": VERSION,
        "Y": data.Y.matrix if isinstance(data.Y, SparseRows) else data.Y,
        "offset": data.offset,
        "output_names": data.names,
        "side": data.side._asdict(),
        "ranks": data.ranks if data.ranks.size > 1 else None,  # Only a copy can hold these.
        "prior": latent.prior and latent.prior._asdict(),
        "measured": latent.measured and latent.measured.arrays(),
        "input_names": latent.names,
        "columns": len(latent.deviations),
        "psicomp": objective.psicomp,
        "jitter": objective.jitter._asdict(),
        "time": _time_state(latent) if isinstance(latent, TimeLatent) else None,
    }


def _time_state(latent: TimeLatent) -> dict[str, Any]:
    timeline = latent.timeline
    return {
        "times": timeline.times,
        "sequences": timeline.sequences,
        "labels": timeline.labels,
        "clock": tuple(timeline.clock),
        "dynamics": tuple(latent.dynamics),
    }


def from_state(state: dict[str, Any], template: KernelTemplate) -> Objective:
    """The inverse of `to_state`."""
    Y = SparseRows("Y", state["Y"]) if hasattr(state["Y"], "toarray") else state["Y"]
    table = OutputTable("Y", Y, state["output_names"], can_borrow(Y))
    data = Observations(table, SideInformation(**state["side"]), state["offset"], state["ranks"])
    prior, measured, columns = state["prior"], state["measured"], state["columns"]
    latent = Latent.of(
        data, prior and Prior(**prior), measured and Rows(**measured), state["input_names"], columns
    )
    if time := state.get("time"):
        timeline = Timeline(time["times"], time["sequences"], time["labels"], Clock(*time["clock"]))
        latent = with_time(latent, timeline, Dynamics(*time["dynamics"]), state["psicomp"].backend)
    return Objective(data, latent, template, state["psicomp"], JitterRule(**state["jitter"]))
