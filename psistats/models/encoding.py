"""Kernels and constraints as plain values for a saved file, and back again."""

from collections import defaultdict
from typing import Any

import numpy as np
from paramz import transformations

from psistats.call import bind
from psistats.covariances import kernels
from psistats.covariances.kernels import Combination, Kernel
from psistats.models.kernel_parameters import name_leaves
from psistats.models.parameters import Positive, set_constraints, spans

# These names are part of the file format.
_KERNELS: dict[str, Any] = {
    name: getattr(kernels, name)
    for name in ("RBF", "Matern32", "Matern52", "Linear", "Bias", "White", "Sum", "Product")
}
_TRANSFORMATIONS = {
    "log": Positive,
    "softplus": transformations.Logexp,
    "negative_softplus": transformations.NegativeLogexp,
    "exponent": transformations.Exponent,
    "negative_exponent": transformations.NegativeExponent,
    "square": transformations.Square,
    "logistic": transformations.Logistic,
}


def encode_kernel(kernel: Kernel, columns: int) -> dict[str, Any]:
    """A tree of dictionaries. Leaves of the same name are one object."""
    names = {leaf: name for name, leaf in name_leaves(kernel).items()}

    def encode(part: Any) -> dict[str, Any]:
        kind = next(name for name, known in _KERNELS.items() if isinstance(part, known))
        if isinstance(part, Combination):
            return {"type": kind, "parts": [encode(inner) for inner in part.parts]}
        values = {name: np.asarray(getattr(part, name)).tolist() for name in part._parameter_names}
        if part.active_dims is not None:
            values["active_dims"] = bind(part, columns)[0].dims.tolist()
        return {"type": kind, "name": names[part], "arguments": values}

    return encode(kernel)


def decode_kernel(tree: dict[str, Any]) -> Kernel:
    """The inverse of `encode_kernel`."""
    named: dict[str, Kernel] = {}

    def decode(part: dict[str, Any]) -> Kernel:
        kind = _KERNELS[part["type"]]
        if "parts" in part:
            return kind(*map(decode, part["parts"]))
        return named.setdefault(part["name"], kind(**part["arguments"]))

    return decode(tree)


def encode_constraints(model: Any) -> dict[tuple[Any, ...], Any]:
    """For each (parameter's place, kind, *bounds), a mask in the shape of the parameter."""
    masks = {}
    for constraint, indices in model.constraints.items():
        flat = np.zeros(model.size, dtype=bool)
        flat[indices] = True
        for place, (_, parameter, span) in enumerate(spans(model)):
            if flat[span].any():
                masks[(place, *_describe(constraint))] = flat[span].reshape(parameter.shape)
    return masks


def apply_constraints(model: Any, masks: dict[tuple[Any, ...], Any]) -> None:
    """The inverse of `encode_constraints`."""
    places = [span for _, _, span in spans(model)]
    flat: dict[Any, Any] = defaultdict(lambda: np.zeros(model.size, dtype=bool))
    for (place, kind, *bounds), mask in masks.items():
        is_fixed = kind == "fixed"
        constraint = transformations.__fixed__ if is_fixed else _TRANSFORMATIONS[kind](*bounds)
        flat[constraint][places[place]] = mask.ravel()
    set_constraints(model, {key: np.flatnonzero(mask) for key, mask in flat.items()})


def _describe(constraint: Any) -> tuple[Any, ...]:
    if constraint == transformations.__fixed__:
        return ("fixed",)
    for kind, known in _TRANSFORMATIONS.items():
        if type(constraint) is known:
            return (kind, constraint.lower, constraint.upper) if kind == "logistic" else (kind,)
    raise ValueError(
        f"a constraint of type {type(constraint).__name__} cannot be saved; "
        "unconstrain its parameters first, or pickle the model"
    )
