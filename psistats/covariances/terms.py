"""A kernel multiplied out, into terms of the form scale × RBF × linear kernels."""

import math
from collections.abc import Sequence

import numpy as np

from psistats.arrays import Array
from psistats.covariances.combination import product_of_others
from psistats.covariances.linear import LinearNode
from psistats.covariances.node import Node, Scaled
from psistats.covariances.static import StaticNode, WhiteNode
from psistats.covariances.stationary import RbfNode
from psistats.rows import Form


class NoClosedFormError(Exception):
    """Its message names the term that has none."""


class Envelope:
    """A product of unit-variance RBFs, which is one RBF whose precisions add."""

    def __init__(self, rbfs: Sequence[RbfNode], lengths: Array) -> None:
        self.rbfs = rbfs
        self.lengths = lengths  # (Q,), infinite in the columns that it ignores

    @classmethod
    def of(cls, rbfs: Sequence[RbfNode], columns: int) -> "Envelope":
        if len(rbfs) == 1:
            return cls(rbfs, rbfs[0].lengths(columns))
        lengths = np.abs([rbf.lengths(columns) for rbf in rbfs])
        joint = lengths.min(axis=0)
        seen = ~np.isinf(joint)
        joint[seen] /= np.linalg.norm(joint[seen] / lengths[:, seen], axis=0)
        return cls(rbfs, joint)

    @property
    def columns(self) -> set[int]:
        return set(np.flatnonzero(~np.isinf(self.lengths)).tolist())

    def within(self, columns: set[int]) -> "Envelope | None":
        """The factor that depends on these columns, or None if there is none."""
        kept = sorted(columns & self.columns)
        lengths = np.full_like(self.lengths, np.inf)
        lengths[kept] = self.lengths[kept]
        return Envelope(self.rbfs, lengths) if kept else None

    def pull(self, dlog_lengths: Array, dtheta: Array) -> None:
        """Add the gradient for the logarithms of ``lengths``, (Q,)."""
        for rbf in self.rbfs:
            gradient = dlog_lengths[rbf.dims]
            if len(self.rbfs) > 1:
                share = (self.lengths[rbf.dims] / rbf.lengthscale) ** 2
                gradient = np.where(gradient == 0, 0.0, gradient * share)
            rbf.pull_log_lengths(gradient, dtheta)


class Term:
    """The linear kernels share no column with each other or with the envelope."""

    def __init__(
        self, scalars: Sequence[Scaled], envelope: Envelope | None, linears: Sequence[LinearNode]
    ) -> None:
        self.scalars, self.envelope, self.linears = scalars, envelope, linears
        self.scale = math.prod([leaf.variance for leaf in scalars])

    @property
    def is_noise(self) -> bool:
        """White noise in a product makes it 0 away from the diagonal."""
        return any(isinstance(leaf, WhiteNode) for leaf in self.scalars)

    def pull_scale(self, gradient: float, dtheta: Array) -> None:
        variances = [leaf.variance for leaf in self.scalars]
        for index, leaf in enumerate(self.scalars):
            dtheta[leaf.offset] += gradient * product_of_others(variances, index)


ONE = Term((), None, ())


def expand(kernel: Node, columns: int, form: Form) -> list[Term]:
    """The terms whose sum is ``kernel``. Raises `NoClosedFormError` if it has no such form."""
    return [_term(leaves, columns, form) for leaves in kernel.monomials()]


def _term(leaves: Sequence[Node], columns: int, form: Form) -> Term:
    rbfs: list[RbfNode] = []
    linears: list[LinearNode] = []
    scalars: list[Scaled] = []
    for leaf in leaves:
        if type(leaf) is RbfNode:
            rbfs.append(leaf)
            scalars.append(leaf)
        elif type(leaf) is LinearNode:
            linears.append(leaf)
        elif isinstance(leaf, StaticNode):
            scalars.append(leaf)
        else:
            raise NoClosedFormError(leaf.label)
    if linears and len(rbfs) + len(linears) > 1:
        label = " * ".join(leaf.label for leaf in leaves)
        if form == Form.FULL_GAUSSIAN:
            raise NoClosedFormError(f"{label} under correlated inputs")
        used = [*{q for rbf in rbfs for q in rbf.dims}, *(q for leaf in linears for q in leaf.dims)]
        if len(set(used)) < len(used):
            raise NoClosedFormError(f"{label} on shared dimensions")
    return Term(scalars, Envelope.of(rbfs, columns) if rbfs else None, linears)
