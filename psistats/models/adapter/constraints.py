"""paramz's constraints: the defaults, and their forms for optimisers, files and pickles."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from paramz import transformations
from paramz.transformations import Logexp, Logistic

from psistats.arrays import Array, Indices
from psistats.models.adapter.changes import Branch, Part, spans_of
from psistats.models.inference.parameters import Parameters
from psistats.models.optimize.constraints import Constraints
from psistats.models.optimize.natural import LEAST_PROBABILITY

FIXED = transformations.__fixed__
_LARGEST_LOG = 700.0


class Positive(Logexp):
    """Optimises the logarithm. Unlike paramz's softplus, that does not depend on the units."""

    def f(self, x: Array) -> Array:
        return np.exp(np.clip(x, -_LARGEST_LOG, _LARGEST_LOG))

    def finv(self, f: Array) -> Array:
        return np.log(np.maximum(f, math.exp(-_LARGEST_LOG)))

    def is_clipped(self, f: Array) -> bool:
        return bool(np.any(np.abs(self.finv(f)) >= _LARGEST_LOG))

    def gradfactor(self, f: Array, df: Array) -> Array:
        return df * f

    def log_jacobian(self, model_param: Array) -> Array:
        return self.finv(model_param)

    def log_jacobian_grad(self, model_param: Array) -> Array:
        return 1 / model_param


_DEFAULTS = {
    **dict.fromkeys(("variance", "theta", "noise", "dynamics"), Positive()),
    "probability": Logistic(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY),
}
# These names are part of the formats of saved files and pickles.
_BY_NAME = {
    "log": Positive,
    "softplus": Logexp,
    "negative_softplus": transformations.NegativeLogexp,
    "exponent": transformations.Exponent,
    "negative_exponent": transformations.NegativeExponent,
    "square": transformations.Square,
    "logistic": Logistic,
}


def set_constraints(part: Part, places: Mapping[Any, Indices]) -> None:
    """Replaces all constraints, from each one's sorted places in the flat array.

    paramz's own way sorts the places several times over, and evaluates the model each time.
    """
    part.constraints.clear()
    part.constraints._properties.update(places)
    part._fixes_, part._optimizer_copy_transformed = None, False
    part._connect_fixes()


def default_constraints(like: Parameters, is_known: Any) -> dict[Any, Indices]:
    """Variances stay positive and probabilities in range. Known entries of q(X) are fixed."""
    masks = {constraint: like.zeros(bool) for constraint in _DEFAULTS.values()}
    for name in _DEFAULTS.keys() & like.by_name:
        masks[_DEFAULTS[name]].by_name[name][...] = True
    if np.any(is_known):
        masks[FIXED] = fixed = like.zeros(bool)
        fixed.by_name["mean"][...] = fixed.by_name["variance"][...] = is_known
        masks[Positive()].flat[fixed.flat & (like.flat == 0)] = False
    return {constraint: np.flatnonzero(mask.flat) for constraint, mask in masks.items()}


def for_optimizers(model: Branch, parameters: Parameters) -> Constraints:
    """The model's constraints, with fixed entries held at these ``parameters``."""
    transformed = dict(model.constraints.items())
    return Constraints(parameters, transformed.pop(FIXED, np.empty(0, int)), transformed, _DEFAULTS)


def to_plain(constraint: Any) -> Any:
    """A constraint as a tuple of its name and any bounds. A user's own class passes as it is."""
    if constraint == FIXED:
        return ("fixed",)
    for name, kind in _BY_NAME.items():
        if type(constraint) is kind:
            return (name, constraint.lower, constraint.upper) if kind is Logistic else (name,)
    return constraint


def from_plain(plain: Any) -> Any:
    """The inverse of `to_plain`."""
    if not isinstance(plain, tuple):
        return plain
    name, *bounds = plain
    return FIXED if name == "fixed" else _BY_NAME[name](*bounds)


def to_masks(model: Branch) -> dict[tuple[Any, ...], Any]:
    """For each (parameter's position, constraint's name, *bounds), a mask over that parameter."""
    masks = {}
    for constraint, places in model.constraints.items():
        flat = np.zeros(model.size, dtype=bool)
        flat[places] = True
        for position, (parameter, span) in enumerate(spans_of(model)):
            if not flat[span].any():
                continue
            if not isinstance(plain := to_plain(constraint), tuple):
                raise ValueError(
                    f"a constraint of type {type(constraint).__name__} cannot be saved; "
                    "unconstrain its parameters first, or pickle the model"
                )
            masks[(position, *plain)] = flat[span].reshape(parameter.shape)
    return masks


def apply_masks(model: Branch, masks: dict[tuple[Any, ...], Any]) -> None:
    """The inverse of `to_masks`."""
    spans = [span for _, span in spans_of(model)]
    flat: dict[Any, Any] = defaultdict(lambda: np.zeros(model.size, dtype=bool))
    for (position, *plain), mask in masks.items():
        flat[from_plain(tuple(plain))][spans[position]] = mask.ravel()
    set_constraints(model, {key: np.flatnonzero(mask) for key, mask in flat.items()})
