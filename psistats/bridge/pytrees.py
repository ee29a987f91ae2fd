"""Makes kernels, inputs and `Posterior` into JAX pytrees.

JAX rebuilds a tree around any leaves at all, so nothing is checked here. It is checked when used.
"""

import functools
from collections.abc import Iterator
from typing import Any

from psistats.covariances.base import Combination, Kernel, Leaf
from psistats.inputs import Inputs
from psistats.prediction.posterior import Posterior, arrays_of, assembled, names_of_gp
from psistats.prediction.process import GpArrays
from psistats.program.arguments import read_kernel

_Flat = tuple[dict[str, Any], Any]  # the children by name, and the hashable rest
# These describe the arrays that an object was made from, and must not set equal structures apart.
_OF_OLD_ARRAYS = "_dtypes", "_checked", "_rounding", "_is_from_tensors"
_GP_FIELDS = {"weights": "woodbury_vector", "noise": "noise_variance"}


def register_pytrees(tree_util: Any) -> None:
    """Registers our own classes. Users may want to register their subclasses in their own way."""

    def register(kind: type) -> None:
        is_gp = issubclass(kind, Posterior)
        flatten, unflatten = (_flatten_gp, _unflatten_gp) if is_gp else (_flatten, _unflatten)

        def with_keys(node: Any) -> tuple[list[Any], Any]:
            children, rest = flatten(node)
            return [(tree_util.GetAttrKey(name), each) for name, each in children.items()], rest

        tree_util.register_pytree_with_keys(kind, with_keys, functools.partial(unflatten, kind))

    for kind in {each for root in (Kernel, Inputs, Posterior) for each in _family(root)}:
        if kind.__module__.startswith("psistats."):
            register(kind)


def _family(root: Any) -> Iterator[type]:
    yield root
    for subclass in root.__subclasses__():
        yield from _family(subclass)


def _array_names(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, Combination):
        return ("parts",)
    return tuple(kind.parameter_table) if issubclass(kind, Leaf) else kind.array_names


def _flatten(node: Any) -> _Flat:
    names = _array_names(type(node))
    rest = {name: value for name, value in vars(node).items() if name not in names + _OF_OLD_ARRAYS}
    return {name: getattr(node, name) for name in names}, _Attributes(rest)


def _unflatten(kind: Any, rest: "_Attributes", children: Any) -> Any:
    node = object.__new__(kind)
    vars(node).update(rest.values, **dict(zip(_array_names(kind), children, strict=True)))
    if isinstance(node, Inputs):
        node.count_as_tensors()
    return node


def _flatten_gp(gp: Posterior) -> _Flat:
    arrays, kern = arrays_of(gp)._asdict(), gp.kern
    if not isinstance(kern, Kernel):
        kern = read_kernel(kern, gp.Z.shape[1], False)[0]
    del arrays["theta"]
    children = {_GP_FIELDS.get(name, name): array for name, array in arrays.items()}
    return {"kern": kern, **children}, _Attributes({"names": names_of_gp(gp)})


def _unflatten_gp(kind: type[Posterior], rest: "_Attributes", children: Any) -> Posterior:
    kern, *arrays = children
    return assembled(kind, kern, GpArrays(None, *arrays), rest.values["names"])


class _Attributes:
    """Lists and slices cannot be hashed, so these compare by their text."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.text = values, repr(sorted(values.items()))

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attributes) and self.text == other.text

    def __repr__(self) -> str:
        return self.text
