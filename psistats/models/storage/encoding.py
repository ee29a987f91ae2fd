"""Kernels and quadrature rules as plain values for a saved file's header, and back again."""

from typing import Any

from psistats.arrays import as_count
from psistats.covariances.base import Combination, Kernel, Leaf
from psistats.expectations.rules import RuleSize, read_tolerance
from psistats.models.inference.kernel import name_leaves
from psistats.psicomp import PSICOMP, engine_of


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
    fields, defaults = engine_of(psicomp).options.rule._asdict(), RuleSize._field_defaults
    return {name: value for name, value in fields.items() if value != defaults[name]}


def decode_rule(fields: dict[str, Any]) -> RuleSize:
    """The inverse of `encode_rule`."""
    read: dict[str, Any] = {
        name: read_tolerance(value) if name == "tolerance" else as_count(name, value)
        for name, value in fields.items()
        if value
    }
    return RuleSize(**read)
