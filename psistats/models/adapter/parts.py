"""The parts of a model that users hold: ``X``, ``Z``, ``kern``, ``likelihood`` and their arrays."""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import paramz
from paramz.transformations import Logexp

from psistats.arrays import Array, Indices, as_array, labels
from psistats.covariances.base import Combination, Kernel, Product, Sum
from psistats.models.adapter.changes import Branch, Part
from psistats.models.adapter.constraints import Positive, from_plain, set_constraints, to_plain
from psistats.models.inference.kernel import KernelTemplate, values_of
from psistats.rows import Rows

# The attributes that paramz gives a model. It sets the ones that are spelt out only when needed.
PARAMZ_ATTRIBUTES = frozenset(vars(paramz.Model("model"))) | {
    *["_parent_", "_parent_index_", "_fixes_", "_fail_count", "_gradient_array_", "_cache_version"]
}
_FOLLOWS = "the X of a model with times follows from its sites; change or fix model.sites instead"


class Parameter(Part, paramz.Param):
    """An array that tells its model when it changes."""

    def __setitem__(self, key: Any, value: Any) -> None:
        names = self._highest_parent_._column_names(self.name) if self.ndim == 2 else None
        if names and (given := labels.names_of(value)):
            # A series may also be meant for a column, with labels that name rows.
            is_row = not labels.is_series(value) or set(given) == set(names)
            if is_row and len(given) == len(names):
                array = as_array(self.name, value)
                value = labels.match(self.name, array, given, names, strict=self.name == "Z")
        super().__setitem__(key, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parameter":
        twin = from_state(to_state(self))
        if self._original_ is self:
            twin.gradient = self.gradient
        return twin

    def trigger_update(self, trigger_parent: bool = True) -> None:
        if not self._update_on:
            self.notify_observers()
        super().trigger_update(trigger_parent)

    def notify_observers(self, which: Any = None, min_priority: Any = None) -> None:
        # paramz 0.10 would forget a value that is assigned while updates are off.
        if not self._update_on and hasattr(self._parent_, "_sync_from_child"):
            self._parent_._sync_from_child(self)
        super().notify_observers(which, min_priority)

    def unconstrain_positive(self) -> None:
        self.unconstrain(Positive(), Logexp())

    def _raveled_index(self, slice_index: Any = None) -> Indices:
        # paramz finds these with one Python call for each entry, which is too slow for millions.
        every = np.arange(self._realsize_).reshape(self._realshape_)
        return every[self._current_slice_ if slice_index is None else slice_index].ravel()

    @property
    def _description_str(self) -> list[str]:
        return [f"{self.values.item():.6g}" if self.size == 1 else str(self.shape)]


class Group(Branch):
    """Named parameters, or further groups of them."""

    def __init__(self, name: str, *parts: Part) -> None:
        super().__init__(name)
        self.link_parameters(*parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return from_state(copy.deepcopy(to_state(self), memo))


class LatentSpace(Group):
    """The posterior over latent points: ``mean``, ``variance`` and perhaps ``binary_prob``."""

    @classmethod
    def of(cls, rows: Rows, title: str = "X") -> "LatentSpace":
        arrays = zip(("mean", "variance", "binary_prob"), rows.arrays().values(), strict=False)
        return cls(title, *(Parameter(name, array) for name, array in arrays))

    @property
    def shape(self) -> tuple[int, int]:
        """(N, Q)."""
        return self.mean.shape


class _Derived:
    """It follows from the model's parameters, and is none itself."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(_FOLLOWS)

    __setitem__ = constrain = unconstrain = constrain_fixed = fix = randomize = _refuse


class _Marginal(_Derived, Parameter):
    def notify_observers(self, which: Any = None, min_priority: Any = None) -> None:
        pass


class Marginals(_Derived, LatentSpace):
    """The ``X`` of a model with times. It is linked to no model, which refills it instead."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__("X", *(_Marginal(name, np.zeros(shape)) for name in ("mean", "variance")))
        for parameter in self.parameters:
            parameter.gradient = np.nan  # Only the sites have one.

    def refill(self, rows: Rows) -> None:
        for parameter, array in zip(self.parameters, rows.arrays().values(), strict=True):
            parameter.flags.writeable = True
            parameter.view(np.ndarray)[...] = array
            parameter.flags.writeable = False
        self.param_array[:] = np.append(rows.mean, rows.variance)


OF_MARGINALS = _Marginal, Marginals  # Their copies and pickles are plain parts.


def dynamics_group(parameters: Array) -> Group:
    names = "lengthscale", "white_variance"
    return Group("dynamics", *map(Parameter, names, parameters))


class KernelParameters(Group):
    """``kern.lengthscale`` for a lone kernel, ``kern.rbf.lengthscale`` in a sum or a product.

    A kernel object that is used twice has one set of parameters.
    """

    def __init__(self, kernel: Kernel, *parts: Part, name: str = "kern") -> None:
        template = KernelTemplate(kernel)
        by_leaf = {
            key: [Parameter(*each) for each in values_of(leaf).items()]
            for key, leaf in template.leaves.items()
        }
        if not parts and isinstance(kernel, Combination):
            parts = tuple(Group(key, *own) for key, own in by_leaf.items())
        super().__init__(name, *(parts or by_leaf.popitem()[1]))
        self._template = template

    def to_kernel(self) -> Kernel:
        """A new psistats kernel with the present values."""
        return self._template.at(values_in(self))


def values_in(branch: Branch) -> Array:
    """Like ``param_array``, which misses what is written straight into a parameter's values."""
    return np.concatenate([parameter.values.ravel() for parameter in branch.flattened_parameters])


def rows_of(latent: LatentSpace) -> Rows:
    return Rows(*(parameter.values for parameter in latent.parameters))


def to_state(part: Parameter | Group) -> dict[str, Any]:
    """What a copy or a pickle holds: plain values, a kernel's leaves, and the part's own parts."""
    if isinstance(part, Parameter):
        places = part._raveled_index()  # It may be a slice of a larger parameter.
        held = part.constraints.items() if len(places) == part.size else ()
        own = {to_plain(key): np.flatnonzero(np.isin(places, at)) for key, at in held}
        return {"name": part.name, "values": part.values.copy(), "constraints": own}
    state: dict[str, Any] = {"name": part.name, "parts": list(part.parameters)}
    state["attributes"] = users_attributes(vars(part))
    if isinstance(part, KernelParameters):
        state["kernel"] = _as_tree(part.to_kernel())
    return {**state, "is_latent": isinstance(part, LatentSpace)}


def from_state(state: dict[str, Any]) -> Any:
    """The inverse of `to_state`. The part belongs to no model."""
    if "values" in state:
        parameter = Parameter(state["name"], state["values"])
        constraints = {from_plain(key): at for key, at in state["constraints"].items()}
        set_constraints(parameter, constraints)
        return parameter
    if "kernel" in state:
        group: Group = KernelParameters(
            _kernel_from(state["kernel"]), *state["parts"], name=state["name"]
        )
    else:
        group = (LatentSpace if state["is_latent"] else Group)(state["name"], *state["parts"])
    group.__dict__.update(state["attributes"])
    return group


def users_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a group that are neither paramz's nor ours."""
    known = PARAMZ_ATTRIBUTES | attributes["_added_names_"] | {"_template"}
    return {name: value for name, value in attributes.items() if name not in known}


def _as_tree(kernel: Kernel) -> Any:
    """A leaf as it is, and a sum or a product as its sign and its parts."""
    if isinstance(kernel, Combination):
        return kernel.sign, list(map(_as_tree, kernel.parts))
    return kernel


def _kernel_from(tree: Any) -> Kernel:
    if isinstance(tree, Kernel):
        return tree
    sign, parts = tree
    return (Sum if sign == Sum.sign else Product)(*map(_kernel_from, parts))
