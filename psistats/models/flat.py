"""Between a model's named arrays and paramz's flat ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from paramz.transformations import __fixed__

from psistats.arrays import Array, Indices
from psistats.models.limits import Limits
from psistats.models.objective import Point, Slopes
from psistats.models.parameters import PROBABILITY, Positive, set_constraints
from psistats.rows import Rows


def parts(model: Any, flat: Any) -> dict[str, Any]:
    """Views of an array that is laid out as ``param_array``, named as a program's arguments are."""
    own = zip(Rows._fields, model.X.parameters if model._prior else (), strict=False)
    shapes = {name: parameter.shape for name, parameter in own}
    shapes.update(Z=model.Z.shape, theta=(model.kern.size,), noise=model.likelihood.variance.shape)
    pieces = np.split(flat, np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()]))
    return {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces, strict=False)}


def write_point(model: Any, point: Point) -> None:
    """Into ``param_array``, with no evaluation."""
    theta = np.empty(model.kern.size)
    theta[model.kern._places()] = point.kernel.flatten(point.Z.shape[1])[1]
    _write(model, model.param_array, point, theta)


def write_slopes(model: Any, slopes: Slopes) -> None:
    theta = np.bincount(model.kern._places(), slopes.theta)
    _write(model, model.gradient, slopes, theta)


def _write(model: Any, flat: Array, source: Point | Slopes, theta: Any) -> None:
    for name, part in parts(model, flat).items():
        holder = source.rows if name in Rows._fields else source
        part[...] = theta if name == "theta" else getattr(holder, name)


def constrain_by_default(model: Any) -> None:
    masks = {constraint: np.zeros(model.size, bool) for constraint in (Positive(), PROBABILITY)}
    for constraint, mask in masks.items():
        for name, part in parts(model, mask).items():
            part[...] = _default_constraint(name) is constraint
    if model._prior and np.any(is_known := model._prior.is_known):
        masks[__fixed__] = np.zeros(model.size, bool)
        fixed = parts(model, masks[__fixed__])
        fixed["mean"][...] = fixed["variance"][...] = is_known
        masks[Positive()] &= ~masks[__fixed__]
    set_constraints(model, {constraint: np.flatnonzero(mask) for constraint, mask in masks.items()})


def limits_of(model: Any) -> Limits:
    """Its constraints, less the default ones, which every step respects."""
    # An entry that is fixed may also have a transformation.
    held = dict(sorted(model.constraints.items(), key=lambda item: item[0] == __fixed__))
    flat = np.zeros(model.size, np.min_scalar_type(len(held)))
    codes = parts(model, flat)
    for code, (constraint, indices) in enumerate(held.items(), 1):
        flat[indices] = code
        for name, part in codes.items():
            if constraint is _default_constraint(name):
                part[part == code] = 0
    codes["theta"] = codes["theta"][model.kern._places()]
    return Limits({name: part for name, part in codes.items() if part.any()}, list(held))


def _default_constraint(name: str) -> Any:
    return {"mean": None, "Z": None, "probability": PROBABILITY}.get(name, Positive())


def transformed(values: Array, constraints: Mapping[Any, Indices]) -> Array:
    """The ``optimizer_array`` of a model with this ``param_array`` and these constraints."""
    found = values.copy()
    for constraint, indices in constraints.items():
        if constraint != __fixed__:
            found[indices] = constraint.finv(values[indices])
    return np.delete(found, constraints.get(__fixed__, []))


def curvature_guess(model: Any) -> Array:
    """Roughly each free parameter's posterior variance, on the scale on which it is optimised.

    As L-BFGS's first guess at the inverse Hessian, it saves most of a fit's iterations.
    """
    guess, is_plain = np.ones(model.size), np.ones(model.size, dtype=bool)
    guess[model._own_size :] = 1 / model._data.total_rows
    for indices in model.constraints.indices():
        is_plain[indices] = False
    by_name, plain = parts(model, guess), parts(model, is_plain)
    for name, uncertainty in model._position_uncertainties().items():
        np.copyto(by_name[name], uncertainty, where=plain[name])
    return np.delete(guess, model.constraints[__fixed__])
