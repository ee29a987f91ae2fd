"""A kernel's outline is its structure as a literal, which PyTorch's operators can take as text.

That of a sum or a product is (family name, the parts' outlines). That of a leaf is (family name,
active dimensions, parameter sizes), where a scalar has size 0.
"""

import functools
from typing import Any

import numpy as np

from psistats.covariances.base import Kernel, Leaf, Pair


@functools.lru_cache(maxsize=128)
def template(outlines: tuple[Any, ...], columns: int) -> Kernel:
    """The kernel with 1 for every parameter, checked against the number of columns.

    Two outlines give the `Pair` of a cross term.
    """

    def build(name: str, *fields: Any) -> Kernel:
        family: Any = Kernel.families[name]
        if len(fields) == 1:
            return family(*(build(*part) for part in fields[0]))
        leaf, (dims, sizes) = object.__new__(family), fields
        ones = (np.ones(size) if size else 1.0 for size in sizes)
        Leaf.__init__(leaf, dims, **dict(zip(family.parameter_table, ones, strict=True)))
        return leaf

    kernels = [build(*outline) for outline in outlines]
    kernel = kernels[0] if len(kernels) == 1 else Pair(*kernels)
    kernel.flatten(columns)
    return kernel
