"""A kernel is a tree that flattens to a hashable structure and a parameter vector."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from psistats import foreign
from psistats.arrays import Array, Indices, all_meet, as_array, as_points, require, tensors

MOST_LEAVES, MOST_DEPTH = 4096, 64

ActiveDims = int | Sequence[int] | Indices | slice | None
_Result = TypeVar("_Result")


class Spec(NamedTuple):
    """The structure of a kernel on Q columns. Kernels with equal specs share one program.

    The values of the parameters are apart from it, in one vector that is called theta.
    """

    family: type["Kernel"]
    name: str
    dims: tuple[int, ...] = ()  # the columns that a leaf reads
    edges: tuple[int, ...] = ()  # where each of its parameters starts in theta, and the last ends
    parts: tuple["Spec", ...] = ()
    identity: Hashable = None  # whatever else decides a leaf's values
    order: int = 0  # see `Leaf.order`

    @property
    def slots(self) -> list[range]:
        """The indices of each parameter in theta."""
        return list(itertools.starmap(range, itertools.pairwise(self.edges)))

    @property
    def columns(self) -> frozenset[int]:
        return frozenset(self.dims).union(*(part.columns for part in self.parts))

    @property
    def label(self) -> str:
        """The kernel's name in messages and tuning files."""
        labels = [f"({part.label})" if part.parts else part.label for part in self.parts]
        return f" {self.name} ".join(labels) or self.name


class Parameter(NamedTuple):
    condition: str  # a key of `psistats.arrays.RANGES`
    per_dimension: bool = False  # whether it may have an entry for each active dimension


class Kernel:
    """A covariance function. Combine kernels with ``+`` and ``*``; parameters may be edited.

    Its own methods take points with all Q columns. Each ``_vjp`` method differentiates
    ``sum(upstream * value)``: it adds to ``dX`` and ``dZ``, and returns the gradient for theta.
    """

    families: ClassVar[dict[str, type["Kernel"]]] = {}  # by the name that saved files use
    # The nearest class that defines the formula. Closed forms are looked up by exactly this class,
    # so a subclass inherits one only as long as it keeps the formula.
    family: ClassVar[type["Kernel"]]
    family_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "K" in vars(cls) or "Kdiag" in vars(cls):
            raise TypeError(
                f"{cls.__name__} overrides K or Kdiag, which the psi-statistics would ignore. "
                "Write it as a GPy kernel instead: any of those is integrated as it is"
            )
        if "covariance" in vars(cls) or "profile" in vars(cls):
            module = "" if cls.__module__.startswith("psistats.") else f"{cls.__module__}."
            cls.family, cls.family_name = cls, module + cls.__qualname__
            cls.families[cls.family_name] = cls

    def K(self, X: ArrayLike, Z: ArrayLike | None = None) -> Array:
        """The (N, M) covariance of ``X`` (N, Q) with ``Z`` (M, Q), or (N, N) with itself.

        If PyTorch or JAX is tracing a point or a parameter, it is a differentiable array of theirs.
        """
        if library := tensors.framework_for(X, Z, *self.held_values()):
            return foreign.framework(library).covariance(self, X, Z)
        points = as_points("X", X, "N")
        others = None if Z is None else as_points("Z", Z, "M", points.shape[1])
        with np.errstate(over="ignore"):
            return self.with_theta(self.flatten(points.shape[1])[1]).covariance(points, others)

    def Kdiag(self, X: ArrayLike) -> Array:
        """The (N,) variances at ``X`` (N, Q). It takes tensors as `K` does."""
        if library := tensors.framework_for(X, *self.held_values()):
            return foreign.framework(library).covariance(self, X, is_diagonal=True)
        points = as_points("X", X, "N")
        return self.with_theta(self.flatten(points.shape[1])[1]).diagonal(points)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else NotImplemented

    def walk(
        self,
        at_leaf: Callable[["Leaf"], _Result],
        at_combination: Callable[["Combination", list[_Result]], _Result],
    ) -> _Result:
        """Folds the tree, in the order of theta. A leaf that is used twice is visited twice."""
        return _walk(self, at_leaf, at_combination, 0, itertools.count(1))

    def leaves(self) -> list["Leaf"]:
        return self.walk(lambda leaf: [leaf], lambda _, parts: [x for part in parts for x in part])

    def held_values(self) -> list[Any]:
        """Each parameter as its leaf holds it, in the order of theta."""
        return [getattr(leaf, name) for leaf in self.leaves() for name in leaf.parameter_table]

    def holding(self, values: list[Any]) -> "Kernel":
        """A copy with other `held_values`, which are neither checked nor converted."""
        remaining = iter(values)

        def twin_of(leaf: Leaf) -> Kernel:
            twin = object.__new__(type(leaf))
            # PyTorch 2.8 cannot compile vars, and the kernels that it can compile hold no more.
            for name in ["active_dims", "_dtypes"] if tensors.is_compiling() else vars(leaf):
                setattr(twin, name, getattr(leaf, name))
            for name in leaf.parameter_table:
                setattr(twin, name, next(remaining))
            return twin

        return self.walk(twin_of, lambda old, new: type(old)(*new))

    def flatten(self, columns: int) -> tuple[Spec, Array]:
        """Returns the structure on Q columns, and the checked parameters as the vector theta."""
        theta: list[float] = []
        spec = self.walk(lambda leaf: leaf.spec(columns, theta), _combination_spec)
        return spec, np.array(theta)

    def contents(self, columns: int) -> Any:
        """A snapshot that equals an earlier one only if the kernel has not been edited since."""
        spec, theta = self.flatten(columns)
        return spec, theta.tobytes()

    def with_theta(self, theta: Array) -> "Kernel":
        """A copy with other parameters, which are not checked. It shares no leaf."""
        values = iter(theta.tolist())
        return self.walk(lambda leaf: leaf.refilled(values), lambda old, new: type(old)(*new))

    def sensitivities(self, x: Array) -> list[tuple["Leaf", float]]:
        """Returns each leaf with d k(x, x) / d leaf(x, x), at the point ``x`` (1, Q)."""
        raise NotImplementedError

    def rescale(self, variance: float, lengths: Array, mean_squares: Array) -> None:
        """Sets its parameters for a fresh fit, as far as it knows how.

        It aims for this ``variance`` and these lengthscales (Q,), at inputs with such mean squares.
        """

    def covariance(self, X: Array, Z: Array | None) -> Array:
        """Returns k(X, Z), (N, M). ``Z=None`` means k(X, X), and only that includes white noise."""
        raise NotImplementedError

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        """If ``Z`` is None, ``dZ`` is ``dX``."""
        raise NotImplementedError

    def add_slopes(self, factors: Array, X: Array, Z: Array, slopes: Array) -> None:
        """Adds dk(x, z) / dx, times the ``factors`` (N, M), to ``slopes`` (Q, N, M)."""
        unused = np.zeros(Z[:1].shape)
        for m, z in enumerate(Z):
            self.covariance_vjp(factors[:, m, None], X, z[None], slopes[:, :, m].T, unused)

    def diagonal(self, X: Array) -> Array:
        """Returns k(x, x) for each point, (N,)."""
        raise NotImplementedError

    def diagonal_vjp(self, upstream: Array, X: Array, dX: Array) -> Array:
        raise NotImplementedError


class Leaf(Kernel, tensors.Holder):
    """A kernel with parameters of its own."""

    parameter_table: ClassVar[dict[str, Parameter]]  # in the order of their gradients
    is_white_noise: ClassVar[bool] = False
    active_dims: ActiveDims = None
    _foreign_name: str | None = None  # another library's name for it; its values go unchecked

    def __init__(self, active_dims: ActiveDims = None, **values: Any) -> None:
        is_held = tensors.must_hold(self, *values.values())
        for name, value in values.items():
            read = value if is_held else self._read(name, value)
            setattr(self, name, read if is_held or type(read) is float else np.array(read))
        self.active_dims = read_dims(active_dims)

    def __repr__(self) -> str:
        fields = [f"{name}={value}" for name, value in self.parameter_values().items()]
        if self.active_dims is not None:
            fields.append(f"active_dims={self.active_dims}")
        return f"{type(self).__name__}({', '.join(fields)})"

    @property
    def is_nonlinear(self) -> bool:
        """If not, k(x, z) is affine in x: it has no peak, and Q + 1 inducing points are exact."""
        return True

    @property
    def title(self) -> str:
        return self._foreign_name or type(self).__name__

    def parameter_values(self) -> dict[str, Any]:
        """Returns the parameters by name, each as a float or a list of them."""
        values = {name: getattr(self, name) for name in self.parameter_table}
        return {name: tensors.as_lists(value) for name, value in values.items()}

    def columns_of(self, columns: int) -> tuple[int, ...]:
        """Returns the indices of the columns that it reads, when the inputs have that many."""
        dims: Any = self.active_dims
        if dims is None:
            return _resolve(None, columns)
        if isinstance(dims, slice):
            return _resolve(tuple(range(columns)[dims]), columns)
        return _resolve(tuple(read_dims(dims)), columns)

    def flatten(self, columns: int) -> tuple[Spec, Array]:
        theta: list[float] = []
        return self.spec(columns, theta), np.array(theta)

    def contents(self, columns: int) -> Any:
        """Plain attributes need no checks here, as they had them if they are the same as before."""
        snapshot: list[Any] = [type(self), columns]
        for value in vars(self).values():
            if type(value) is np.ndarray:
                snapshot += value.tobytes(), value.shape, value.dtype
            elif value is None or type(value) is float:
                snapshot.append(value)
            else:
                return super().contents(columns)
        return snapshot

    def spec(self, columns: int, theta: list[float]) -> Spec:
        """Appends its parameters to ``theta``."""
        dims, edges = self.columns_of(columns), [len(theta)]
        for name in self.parameter_table:
            value = self._read(name, getattr(self, name))
            if type(value) is float:
                theta.append(value)
            elif len(value) == len(dims):
                theta += value
            else:
                raise ValueError(
                    f"{name} of {self.title} has shape ({len(value)},); expected a "
                    f"scalar or ({len(dims)},), one for each active dimension"
                )
            edges.append(len(theta))
        return Spec._make(
            (self.family, self.title, dims, tuple(edges), (), None, self.order(theta))
        )

    def order(self, theta: list[float]) -> int:
        """An integer that sets the length of its series. Its parameters are last in ``theta``."""
        return 0

    def refilled(self, theta: Iterator[float]) -> "Leaf":
        """A copy whose parameters come next in ``theta``."""
        twin = copy.copy(self)
        for name, parameter in self.parameter_table.items():
            size = parameter.per_dimension and _vector_size(np.shape(getattr(self, name)))
            setattr(twin, name, np.fromiter(theta, float, size) if size else next(theta))
        return twin

    def sensitivities(self, x: Array) -> list[tuple["Leaf", float]]:
        return [(self, 1.0)]

    def correlation_length(self) -> Any:
        """The distance over which it changes much, in each active dimension or in all."""
        return math.inf

    def squared_relevance(self, units: Array) -> Any:
        """The prior variance of f's derivative along each active dimension, or a proxy for it.

        This default takes differences at the point ``units`` (Q,), which also sets their scale.
        """
        dims = list(self.columns_of(len(units)))
        steps = 1e-4 * np.where(units > 0, units, 1.0)
        ends = ([units - move, units + move] for move in np.diag(steps)[dims])
        changes = [
            [-1, 1] @ self.covariance(np.array(end), np.array(end)) @ [-1, 1] for end in ends
        ]
        return np.maximum(changes, 0) / (2 * steps[dims]) ** 2

    def _read(self, name: str, value: Any) -> Any:
        """Checks a parameter, and returns it as a float or a list of them."""
        if self._foreign_name or (type(value) is float and 0 < value < math.inf):
            return value.tolist() if type(value) is np.ndarray else value
        condition, per_dimension = self.parameter_table[name]
        array = as_array(name, value)
        if array.ndim == 2 and len(array) == 1:  # as GPyTorch keeps a lengthscale
            array = array.reshape(_vector_size(array.shape) or ())
        if array.size == 0 or (array.ndim > 1 if per_dimension else array.size > 1):
            expected = "a scalar or a vector (Q,)" if per_dimension else "a scalar"
            raise ValueError(f"{name} has shape {array.shape}; expected {expected}")
        entries = array.tolist() if per_dimension and array.ndim else None
        if not entries or not all_meet(entries, condition):
            require(name, array, condition)
        return entries or array.item()


class Combination(Kernel):
    """A sum or a product. Its ``parts`` are not copied, and lie in theta in their order."""

    sign: ClassVar[str]

    def __init__(self, *parts: Kernel) -> None:
        self.parts: list[Kernel] = []
        for part in parts:
            self.parts += part.parts if isinstance(part, type(self)) else [part]
            # Longer lists could fill the memory. Nested parts are shared, so `walk` counts those.
            if len(self.parts) > MOST_LEAVES:
                _refuse_leaves()

    def __repr__(self) -> str:
        def join(kernel: Combination, texts: list[str]) -> str:
            pairs = zip(kernel.parts, texts, strict=True)
            shown = (f"({text})" if isinstance(part, Sum) else text for part, text in pairs)
            return f" {kernel.sign} ".join(shown)

        return self.walk(repr, join)

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        shares = self._chain_rule(upstream, lambda part: part.covariance(X, Z))
        return np.concatenate([part.covariance_vjp(share, X, Z, dX, dZ) for part, share in shares])

    def add_slopes(self, factors: Array, X: Array, Z: Array, slopes: Array) -> None:
        for part, share in self._chain_rule(factors, lambda part: part.covariance(X, Z)):
            part.add_slopes(share, X, Z, slopes)

    def diagonal_vjp(self, upstream: Array, X: Array, dX: Array) -> Array:
        shares = self._chain_rule(upstream, lambda part: part.diagonal(X))
        return np.concatenate([part.diagonal_vjp(share, X, dX) for part, share in shares])

    def sensitivities(self, x: Array) -> list[tuple[Leaf, float]]:
        shares = self._chain_rule(1.0, lambda part: part.diagonal(x).item())
        return [
            (leaf, share * own) for part, share in shares for leaf, own in part.sensitivities(x)
        ]

    def _chain_rule(self, upstream: Any, value: Callable[[Kernel], Any]) -> Iterator[Any]:
        """Yields each part with the gradient for its value, by the sum or the product rule."""
        raise NotImplementedError


class Sum(Combination):
    sign = "+"

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return np.asarray(sum(part.covariance(X, Z) for part in self.parts))

    def diagonal(self, X: Array) -> Array:
        return np.asarray(sum(part.diagonal(X) for part in self.parts))

    def _chain_rule(self, upstream: Any, value: Callable[[Kernel], Any]) -> Iterator[Any]:
        return ((part, upstream) for part in self.parts)

    def rescale(self, variance: float, lengths: Array, mean_squares: Array) -> None:
        for part in self.parts:
            part.rescale(variance / len(self.parts), lengths, mean_squares)


class Product(Combination):
    sign = "*"

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return np.asarray(math.prod(part.covariance(X, Z) for part in self.parts))

    def diagonal(self, X: Array) -> Array:
        return np.asarray(math.prod(part.diagonal(X) for part in self.parts))

    def _chain_rule(self, upstream: Any, value: Callable[[Kernel], Any]) -> Iterator[Any]:
        values = [value(part) for part in self.parts]
        for index, part in enumerate(self.parts):  # not by dividing, as a value may be 0
            yield part, upstream * math.prod(values[:index] + values[index + 1 :])

    def rescale(self, variance: float, lengths: Array, mean_squares: Array) -> None:
        for part in self.parts:
            part.rescale(variance ** (1 / len(self.parts)), lengths, mean_squares)


class Pair(Sum):
    """The two kernels of a cross term, held apart so that one theta serves both."""

    sign = "with"


def unchecked_leaf(family: type[Leaf], title: str, dims: list[int], values: dict[str, Any]) -> Leaf:
    """Makes a leaf from a list for each parameter. A fit's trial steps may hold any values."""
    leaf = object.__new__(family)
    leaf.active_dims, leaf._foreign_name = dims, title
    for name, entries in values.items():
        setattr(leaf, name, entries[0] if len(entries) == 1 else entries)
    return leaf


def refuse_depth() -> NoReturn:
    raise ValueError(f"the kernel is nested more than {MOST_DEPTH} deep, which is the limit")


def _refuse_leaves() -> NoReturn:
    raise ValueError(f"the kernel has more than {MOST_LEAVES} parts, which is the limit")


def _walk(kernel: Any, at_leaf: Any, at_combination: Any, depth: int, seen: Iterator[int]) -> Any:
    if isinstance(kernel, Leaf):
        if next(seen) > MOST_LEAVES:
            _refuse_leaves()
        return at_leaf(kernel)
    if depth == MOST_DEPTH:
        refuse_depth()
    parts = [_walk(part, at_leaf, at_combination, depth + 1, seen) for part in kernel.parts]
    return at_combination(kernel, parts)


def _combination_spec(kernel: Combination, parts: list[Spec]) -> Spec:
    return Spec(kernel.family, kernel.sign, parts=tuple(parts))


def _vector_size(shape: tuple[int, ...]) -> int:
    """The length of a parameter of this shape, or 0 if it is a scalar."""
    return 0 if shape in ((), (1, 1)) else shape[-1]


def read_dims(value: Any) -> Any:
    """Returns ``active_dims`` as None, a slice or a list of numbers."""
    if value is None or isinstance(value, slice):
        return value
    # Plain integers avoid NumPy, which torch.compile could not follow.
    plain = list(value) if isinstance(value, (list, tuple, range)) else [value]
    if plain and all(type(dim) is int for dim in plain):
        return plain
    dims = np.atleast_1d(np.asarray(value))
    if dims.ndim != 1 or dims.size == 0 or dims.dtype.kind not in "iu":
        raise ValueError(f"active_dims is {value!r}; expected a slice or a list of column numbers")
    return dims.tolist()


@functools.lru_cache(maxsize=1024)
def _resolve(dims: tuple[int, ...] | None, columns: int) -> tuple[int, ...]:
    if dims is None:
        return tuple(range(columns))
    if not all(-columns <= dim < columns for dim in dims):
        raise ValueError(f"active_dims is {list(dims)}, but the inputs have Q = {columns}")
    if not 0 < len(dims) == len({dim % columns for dim in dims}):
        raise ValueError(
            f"active_dims is {list(dims)}; expected one or more distinct columns of Q = {columns}"
        )
    return tuple(dim % columns for dim in dims)
