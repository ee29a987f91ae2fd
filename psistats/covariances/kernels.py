"""The kernels that users write. They hold parameters and check them; nodes do the sums."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, Indices, as_array, as_points, require
from psistats.covariances.combination import CombinationNode, ProductNode, SumNode
from psistats.covariances.linear import LinearNode
from psistats.covariances.node import Node
from psistats.covariances.static import BiasNode, StaticNode, WhiteNode
from psistats.covariances.stationary import Matern32Node, Matern52Node, RbfNode, StationaryNode

ActiveDims = int | Sequence[int] | Indices | slice | None


class Kernel(abc.ABC):
    """A covariance function. Combine kernels with ``+`` and ``*``; parameters may be edited."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__ and ("K" in vars(cls) or "Kdiag" in vars(cls)):
            raise TypeError(
                f"{cls.__name__} overrides K or Kdiag, which the psi-statistics would ignore. "
                "Write it as a GPy kernel instead: any of those is integrated as it is"
            )

    def K(self, X: ArrayLike, Z: ArrayLike | None = None) -> Array:
        """The (N, M) covariance of ``X`` (N, Q) with ``Z`` (M, Q), or (N, N) with itself."""
        points = as_points("X", X, "N")
        others = None if Z is None else as_points("Z", Z, "M", points.shape[1])
        with np.errstate(over="ignore"):
            return self._bind(points.shape[1], 0)[0].covariance(points, others)

    def Kdiag(self, X: ArrayLike) -> Array:
        """The (N,) variances at ``X`` (N, Q)."""
        points = as_points("X", X, "N")
        return self._bind(points.shape[1], 0)[0].diagonal(points)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else NotImplemented

    @abc.abstractmethod
    def _bind(self, columns: int, offset: int) -> tuple[Node, int]:
        """The node for Q columns whose parameters start at ``offset``, and where they end."""


class Leaf(Kernel):
    """A kernel with parameters of its own."""

    _parameter_names: ClassVar[tuple[str, ...]]  # in the order of their gradients
    active_dims: ActiveDims = None

    def __repr__(self) -> str:
        fields = [
            f"{name}={np.asarray(getattr(self, name)).tolist()}" for name in self._parameter_names
        ]
        if self.active_dims is not None:
            fields.append(f"active_dims={self.active_dims}")
        return f"{type(self).__name__}({', '.join(fields)})"

    def _dims(self, columns: int, name: str, per_dimension: Array) -> Indices:
        dims = _resolve(self.active_dims, columns)
        if per_dimension.ndim and len(per_dimension) != len(dims):
            raise ValueError(
                f"{name} of {type(self).__name__} has shape {per_dimension.shape}; expected a "
                f"scalar or ({len(dims)},), one for each active dimension"
            )
        return dims


class Stationary(Leaf):
    _parameter_names = ("variance", "lengthscale")
    _node: ClassVar[type[StationaryNode]]

    def __init__(
        self, variance: float = 1.0, lengthscale: ArrayLike = 1.0, active_dims: ActiveDims = None
    ) -> None:
        self.variance = _variance(variance)
        self.lengthscale = _kept(_vector("lengthscale", lengthscale, "finite and positive"))
        self.active_dims = _active_dims(active_dims)

    def _bind(self, columns: int, offset: int) -> tuple[Node, int]:
        length = _vector("lengthscale", self.lengthscale, "finite and positive")
        dims = self._dims(columns, "lengthscale", length)
        node = self._node(
            type(self).__name__, _variance(self.variance), length.ravel(), dims, offset
        )
        return node, offset + 1 + length.size


class RBF(Stationary):
    """``variance * exp(-r² / 2)``, where r is the distance in units of ``lengthscale``.

    ``lengthscale`` is a scalar, which is isotropic, or has one entry for each active dimension.
    ``active_dims`` picks input columns, as a list or a slice; the default is all of them.
    """

    _node = RbfNode


class Matern32(Stationary):
    """``variance * (1 + √3 r) exp(-√3 r)``, with the arguments of `RBF`. It needs quadrature."""

    _node = Matern32Node


class Matern52(Stationary):
    """``variance * (1 + √5 r + 5 r²/3) exp(-√5 r)``, otherwise like `Matern32`."""

    _node = Matern52Node


class Linear(Leaf):
    """``sum(variances * x * z)``. ``variances`` is a scalar or one for each active dimension."""

    _parameter_names = ("variances",)

    def __init__(self, variances: ArrayLike = 1.0, active_dims: ActiveDims = None) -> None:
        self.variances = _kept(_vector("variances", variances, "finite and non-negative"))
        self.active_dims = _active_dims(active_dims)

    def _bind(self, columns: int, offset: int) -> tuple[Node, int]:
        variances = _vector("variances", self.variances, "finite and non-negative")
        dims = self._dims(columns, "variances", variances)
        return LinearNode.at("Linear", variances.ravel(), dims, offset), offset + variances.size


class Static(Leaf):
    _parameter_names = ("variance",)
    _node: ClassVar[type[StaticNode]]

    def __init__(self, variance: float = 1.0) -> None:
        self.variance = _variance(variance)

    def _bind(self, columns: int, offset: int) -> tuple[Node, int]:
        return self._node(type(self).__name__, _variance(self.variance), offset), offset + 1


class Bias(Static):
    """The constant ``variance``."""

    _node = BiasNode


class White(Static):
    """Noise of the given ``variance``, independent at every point. It adds to psi0 alone."""

    _node = WhiteNode


class Combination(Kernel):
    """Its ``parts`` are shared, not copied, and their gradients follow one another in order."""

    _node: ClassVar[type[CombinationNode]]

    def __init__(self, *parts: Kernel) -> None:
        self.parts: list[Kernel] = []
        for part in parts:
            self.parts += part.parts if isinstance(part, type(self)) else [part]

    def __repr__(self) -> str:
        shown = (f"({part})" if isinstance(part, Sum) else repr(part) for part in self.parts)
        return f" {self._node.sign} ".join(shown)

    def _bind(self, columns: int, offset: int) -> tuple[Node, int]:
        nodes = []
        for part in self.parts:
            node, offset = part._bind(columns, offset)
            nodes.append(node)
        return self._node(nodes), offset


class Sum(Combination):
    _node = SumNode


class Product(Combination):
    _node = ProductNode


def leaves(kernel: Kernel) -> list[Leaf]:
    """The leaves in the order of their gradients. One that is used twice is listed twice."""
    if isinstance(kernel, Combination):
        return [leaf for part in kernel.parts for leaf in leaves(part)]
    assert isinstance(kernel, Leaf)
    return [kernel]


def _variance(value: Any) -> float:
    if type(value) is float and 0 <= value < np.inf:
        return value
    array = as_array("variance", value)
    if array.size != 1:
        raise ValueError(f"variance has shape {array.shape}; expected a scalar")
    require("variance", array, "finite and non-negative")
    return array.item()


def _vector(name: str, value: Any, condition: str) -> Array:
    array = as_array(name, value)
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; expected a scalar or a vector (Q,)")
    require(name, array, condition)
    return array


def _kept(array: Array) -> Any:
    return array.copy() if array.ndim else array.item()


def _active_dims(value: ActiveDims) -> ActiveDims:
    if value is None or isinstance(value, slice):
        return value
    dims = np.atleast_1d(np.asarray(value))
    if dims.ndim != 1 or dims.size == 0 or dims.dtype.kind not in "iu":
        raise ValueError(f"active_dims is {value!r}; expected a slice or a list of column numbers")
    return dims.tolist()


def _resolve(value: ActiveDims, columns: int) -> Indices:
    every = np.arange(columns)
    if value is None:
        return every
    chosen: Any = _active_dims(value)
    try:
        dims = np.atleast_1d(every[chosen])
    except IndexError:
        raise ValueError(f"active_dims is {value!r}, but the inputs have Q = {columns}") from None
    if not 0 < len(dims) == len(set(dims.tolist())):
        raise ValueError(
            f"active_dims is {value!r}; expected one or more distinct columns out of Q = {columns}"
        )
    return dims
