"""Turns a GPy kernel into ours, and our gradients into the layout that GPy unpacks."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.backends.array_functions import scatter
from psistats.covariances.base import MOST_DEPTH, Kernel, Product, Sum, refuse_depth, unchecked_leaf
from psistats.covariances.kernels import (
    RBF,
    Bias,
    Exponential,
    Linear,
    Matern32,
    Matern52,
    RatQuad,
    StdPeriodic,
    White,
)
from psistats.errors import type_name
from psistats.gpy.unknown_kernel import GpyKernel, gpy_kernels
from psistats.results import Layout

# A twin is our class with the same formula as the GPy class of this name.
TWINS: dict[str, Any] = {
    "Add": Sum,
    "Prod": Product,
    "RBF": RBF,
    "ExpQuad": RBF,
    "Matern32": Matern32,
    "Matern52": Matern52,
    "Exponential": Exponential,
    "OU": Exponential,
    "RatQuad": RatQuad,
    "StdPeriodic": StdPeriodic,
    "Linear": Linear,
    "Bias": Bias,
    "White": White,
    "WhiteHeteroscedastic": White,
}
_RENAMED = {"inv_lengthscale": "lengthscale"}
# A subclass or an object that defines any of these may be another function of its inputs.
_COVARIANCE_METHODS = frozenset(
    {"K", "Kdiag", "K_of_r", "_scaled_dist", "_unscaled_dist", "_dot_product", "_slice_X"}
)


def read_kernel(kern: Any, columns: int, are_cut: bool) -> tuple[Kernel, Layout] | None:
    """``are_cut`` says that the inputs hold only the active columns, as GPy passes them."""
    gpy = gpy_kernels()
    if not gpy or not isinstance(kern, gpy.Kern):
        return None
    dims, needed = list(range(columns)), len(kern._all_dims_active)
    if not are_cut:
        if (last := kern._all_dims_active.max()) >= columns:
            raise ValueError(f"the GPy kernel {kern.name!r} reads column {last}, but Q = {columns}")
        dims = [dims[dim] for dim in kern._all_dims_active]
    elif columns < needed or (columns > needed and _twin_name(kern) not in ("Add", "Prod")):
        raise ValueError(
            f"Z and q have Q = {columns} columns; expected {needed}. The GPy kernel "
            f"{kern.name!r} takes them cut to its active dimensions, as GPy passes them"
        )
    layout = GpyLayout(kern)
    return layout.convert(kern, dims, 0, False), layout


class GpyLayout(Layout):
    """Converting a kernel records how its theta and its psi0 differ from those of our twin."""

    def __init__(self, kern: Any) -> None:
        gpy = gpy_kernels()
        family = Linear if isinstance(kern, gpy.Linear) else Sum
        super().__init__(RBF if isinstance(kern, gpy.RBF) else family)
        # For each leaf: its number of our parameters, and what turns their gradient into GPy's.
        self._leaves: list[tuple[int, Callable[[Array, Any], Array] | None]] = []
        self._row_noises: list[tuple[Array, bool]] = []  # and whether it is inside a product
        self._without_twin: list[str] = []

    def convert(self, kern: Any, dims: list[int], depth: int, in_product: bool) -> Kernel:
        name = _twin_name(kern)
        if name in ("Add", "Prod"):
            if depth == MOST_DEPTH:
                refuse_depth()
            combination, in_product = TWINS[name](), in_product or name == "Prod"
            for part in kern.parts:
                own = [dims[dim] for dim in part._all_dims_active.tolist()]
                combination.parts.append(self.convert(part, own, depth + 1, in_product))
            return combination
        twin: Any = TWINS.get(name)
        values = {each.name: np.asarray(each).tolist() for each in kern.parameters} if twin else {}
        is_inverse, size, fix = getattr(kern, "use_invLengthscale", False), kern.size, None
        if is_inverse:
            values = {_RENAMED.get(key, key): each for key, each in values.items()}
            values["lengthscale"] = np.asarray(kern.lengthscale).tolist()
        has_distinct_dims = len(set(dims)) == len(dims)
        is_twin = bool(twin) and list(values) == list(twin.parameter_table) and has_distinct_dims
        # A lone RBF turns a gradient for the lengthscale into one for `inv_l` itself.
        if is_inverse and is_twin != (depth == 0 and self.family is RBF):
            dlength_dinverse = -np.power(values["lengthscale"], 3) / 2
            fix = functools.partial(_scale_lengths, dlength_dinverse ** (1 if is_twin else -1))
        if name == "WhiteHeteroscedastic":  # Its twin is 0, and `psi0` adds the noise.
            noise, values = np.array(values["variance"]), {"variance": [0.0]}
            self._row_noises.append((noise, in_product))
            size, fix = 1, functools.partial(_row_noise_gradient, noise)
        self._leaves.append((size, fix))
        if not is_twin or name == "WhiteHeteroscedastic":
            self._without_twin.append(type(kern).__name__)
        if not is_twin:
            return GpyKernel(kern, dims)
        if 0 in values.get("lengthscale", ()):  # gradients are divided by it
            values["lengthscale"] = [length or 5e-324 for length in values["lengthscale"]]
        return unchecked_leaf(twin, type(kern).__name__, dims, values)

    def without_twin(self) -> list[str]:
        return self._without_twin

    def psi0(self, psi0: Array) -> Array:
        """Adds heteroscedastic noise if, as GPy requires, it has one value for each row."""
        for noise, in_product in self._row_noises:
            if len(noise) == len(psi0):
                if in_product or not isinstance(psi0, np.ndarray):
                    raise TypeError("WhiteHeteroscedastic works only in a sum, and on the host")
                psi0 = psi0 + noise
        return psi0

    def gradients(self, found: Any, kern: Any, q: Any, dpsi0: Array, kind: int) -> Any:
        theta, dgamma = found.theta, found.probability
        if self._row_noises:
            self.psi0(dpsi0)  # for its error
        if self.family is not Sum and len(kern.parameters) != len(self.family.parameter_table):  # type: ignore[attr-defined]
            raise TypeError(
                f"{type_name(kern)} has more parameters than the GPy class that it extends, "
                "which would drop their gradients. Wrap it in a sum: GPy.kern.Add([kernel])"
            )
        if theta is not None and any(fix for _, fix in self._leaves):
            parts = np.split(theta, list(itertools.accumulate(size for size, _ in self._leaves)))
            pairs = zip(self._leaves, parts, strict=False)
            fixed = [fix(part, dpsi0) if fix else part for (_, fix), part in pairs]
            found = found._replace(theta=np.concatenate(fixed))
        # GPy cuts `binary_prob` to the active columns, and forgets to undo it for the gradient.
        if dgamma is not None and kern._sliced_X and hasattr(q, "gamma"):
            columns, width = kern._all_dims_active.tolist(), q.gamma.shape[1]
            if columns != list(range(width)):
                found = found._replace(probability=scatter(columns, width, dgamma))
        return super().gradients(found, kern, q, dpsi0, kind)

    def split(self, theta: Array, kern: Any) -> list[Any]:
        return [theta[:1], theta[1:]] if self.family is RBF else [theta]


def _scale_lengths(factors: Array, dtheta: Array, dpsi0: Array) -> Array:
    return np.append(dtheta[0], dtheta[1:] * factors)


def _row_noise_gradient(noise: Array, dtheta: Array, dpsi0: Array) -> Array:
    return dpsi0 if len(dpsi0) == len(noise) else 0 * noise


def _twin_name(kern: Any) -> str:
    """The name of the GPy class whose covariance ``kern`` has, or "" if we do not know it."""
    kind: Any = type(kern)
    return _twin_name_of_class(kind) if _COVARIANCE_METHODS.isdisjoint(vars(kern)) else ""


@functools.cache
def _twin_name_of_class(kind: type) -> str:
    known = {getattr(gpy_kernels(), name): name for name in TWINS}
    for ancestor in kind.__mro__:
        if ancestor in known:
            return known[ancestor]
        if _COVARIANCE_METHODS & vars(ancestor).keys():
            break
    return ""
