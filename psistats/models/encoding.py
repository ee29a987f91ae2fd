"""Kernels and constraints as plain values for a saved file, and back again."""

from collections import defaultdict
from typing import Any

import numpy as np
from paramz import transformations

from psistats.arrays import as_count
from psistats.covariances.base import Combination, Kernel, Leaf
from psistats.expectations.rules import RuleSize, read_tolerance
from psistats.models.kernel_parameters import name_leaves
from psistats.models.parameters import Positive, set_constraints, spans
from psistats.psicomp import PSICOMP

# These names are part of the file format, as are those of `Kernel.families`.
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

    def encode_leaf(leaf: Leaf) -> dict[str, Any]:
        values = leaf.parameter_values()
        if leaf.active_dims is not None:
            values["active_dims"] = list(leaf.columns_of(columns))
        return {"type": leaf.family_name, "name": names[leaf], "arguments": values}

    def encode_combination(combination: Combination, parts: list[Any]) -> dict[str, Any]:
        return {"type": combination.family_name, "parts": parts}

    return kernel.walk(encode_leaf, encode_combination)


def decode_kernel(tree: dict[str, Any]) -> Kernel:
    """The inverse of `encode_kernel`."""
    named: dict[str, Kernel] = {}

    def decode(part: dict[str, Any]) -> Kernel:
        if part["type"] not in Kernel.families:
            raise ImportError(f"the model has the kernel {part['type']}; import that class first")
        kind: Any = Kernel.families[part["type"]]
        if "parts" in part:
            return kind(*map(decode, part["parts"]))
        return named.setdefault(part["name"], kind(**part["arguments"]))

    return decode(tree)


def encode_rule(psicomp: PSICOMP) -> dict[str, Any]:
    """Its ``nodes``, ``degree``, ``seed`` and ``tolerance``, less those left at the default."""
    fields, defaults = psicomp._options.rule._asdict(), RuleSize._field_defaults
    return {name: value for name, value in fields.items() if value != defaults[name]}


def decode_rule(fields: dict[str, Any]) -> RuleSize:
    """The inverse of `encode_rule`."""
    read: dict[str, Any] = {
        name: read_tolerance(value) if name == "tolerance" else as_count(name, value)
        for name, value in fields.items()
        if value
    }
    return RuleSize(**read)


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
