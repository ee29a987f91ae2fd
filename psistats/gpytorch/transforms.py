"""Reads the transforms that BoTorch puts around a model's inputs and outputs."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.gpytorch.modules import Member, Unreadable, as_numpy, class_name


class Affine(NamedTuple):
    """The user's value is ``offset + unit * x``, where x is the value that the GP sees."""

    offset: Array
    unit: Array


def read_input_transform(transform: Any, member: Member, columns: int) -> Affine:
    offset, unit = np.zeros(columns), np.ones(columns)
    name = class_name(transform, "botorch")
    if name == "ChainedInputTransform":
        for step in transform.values():
            inner = read_input_transform(step, member, columns)
            offset, unit = offset + unit * inner.offset, unit * inner.unit
    elif name in ("Normalize", "InputStandardize", "AffineInputTransform"):
        if transform.transform_on_eval:
            chosen = (
                transform.indices.tolist()
                if getattr(transform, "indices", None) is not None
                else slice(None)
            )
            offset[chosen] = member.of(transform.offset, min(2, transform.offset.ndim)).ravel()
            unit[chosen] = member.of(
                transform.coefficient, min(2, transform.coefficient.ndim)
            ).ravel()
        if transform.reverse:
            offset, unit = -offset / unit, 1 / unit
    elif transform is not None:
        raise Unreadable(
            f"it has the input transform {type(transform).__name__}; use Normalize, "
            "InputStandardize or AffineInputTransform"
        )
    return Affine(offset, unit)


def read_outcome_transform(transform: Any, outputs: int) -> Affine:
    offset, unit = np.zeros(outputs), np.ones(outputs)
    name = class_name(transform, "botorch")
    if name == "ChainedOutcomeTransform":
        for step in transform.values():
            inner = read_outcome_transform(step, outputs)
            offset, unit = offset + unit * inner.offset, unit * inner.unit
    elif name == "Standardize":
        offset[:], unit[:] = as_numpy(transform.means).ravel(), as_numpy(transform.stdvs).ravel()
    elif transform is not None:
        raise Unreadable(
            f"it has the outcome transform {type(transform).__name__}; use Standardize"
        )
    return Affine(offset, unit)
