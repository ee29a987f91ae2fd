"""Sums of products of device arrays, with their gradients."""

from typing import NamedTuple

from psistats.backends.cuda.gpu import Gpu
from psistats.device import DeviceArray


class Leaf(NamedTuple):
    value: DeviceArray
    gradient: DeviceArray | None = None  # to add to; None for a constant


class Product(NamedTuple):
    """``scale * numpy.einsum(subscripts, *operands)``."""

    subscripts: str
    operands: tuple["Leaf | Sum", ...]
    scale: float = 1.0


class Sum:
    """A sum of products. It is evaluated at most once, and only if something needs it."""

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], *products: Product) -> None:
        self._gpu, self._shape, self._products = gpu, shape, products
        self._value: DeviceArray | None = None

    @property
    def value(self) -> DeviceArray:
        if self._value is None:
            self._value = self._gpu.zeros(*self._shape)
            self.add_to(self._value)
        return self._value

    def add_to(self, target: DeviceArray) -> None:
        for subscripts, operands, scale in self._products:
            values = (operand.value for operand in operands)
            self._gpu.contract(subscripts, *values, into=target, scale=scale)

    def pull(self, upstream: DeviceArray) -> None:
        """Add the gradients of ``sum(upstream * value)`` to those of the leaves."""
        for product in self._products:
            for index, operand in enumerate(product.operands):
                if isinstance(operand, Sum):
                    self._pull_through(operand, product, index, upstream)
                elif operand.gradient is not None:
                    self._pull_operand(product, index, upstream, operand.gradient)

    def _pull_through(
        self, operand: "Sum", product: Product, index: int, upstream: DeviceArray
    ) -> None:
        gradient = self._gpu.zeros(*operand._shape)
        self._pull_operand(product, index, upstream, gradient)
        operand.pull(gradient)

    def _pull_operand(
        self, product: Product, index: int, upstream: DeviceArray, into: DeviceArray
    ) -> None:
        inputs, output = product.subscripts.split("->")
        axes = inputs.split(",")
        wanted, axes[index] = axes[index], output
        factors = (
            upstream if i == index else each.value for i, each in enumerate(product.operands)
        )
        self._gpu.contract(f"{','.join(axes)}->{wanted}", *factors, into=into, scale=product.scale)
