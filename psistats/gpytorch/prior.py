"""Finds a model's mean and kernel, and makes sure that its ``forward`` only applies them."""

import sys
from typing import Any, NamedTuple

import numpy as np

from psistats.gpytorch.modules import Unreadable, as_numpy, class_name

# The trial takes points at these many standard deviations from the data's centre, and then steps of
# these sizes from each. Some step is near the lengthscale, where a changed input shows most.
_ANCHORS = np.array([0, 1, -1, 8, -8, 300, -300])
_STEPS = np.append(0, np.geomspace(1e-4, 1e2, 10))


class Prior(NamedTuple):
    mean: Any  # or None
    kernel: Any
    outputs: int  # that its batch or its tasks have
    has_tasks: bool  # whether its outputs lie along the last axis, and not in a batch


def read_prior(gp: Any, points: Any) -> Prior:
    gpytorch: Any = sys.modules["gpytorch"]
    mean, kernel = _only_child(gp, gpytorch.means.Mean), _only_child(gp, gpytorch.kernels.Kernel)
    if kernel is None:
        raise Unreadable("it has no kernel among its attributes")
    probes = _probes(points)
    found = gp.forward(probes)
    tasks = getattr(found, "num_tasks", 0)
    return Prior(mean, kernel, max([tasks, 1, *found.batch_shape[-1:]]), bool(tasks))


def require_plain_forward(gp: Any, prior: Prior, points: Any) -> None:
    """``forward`` is the user's own code, and only a trial can show what else it does."""
    probes = _probes(points)
    found = gp.forward(probes)
    means, covariances = as_numpy(found.mean), as_numpy(found.covariance_matrix)
    expected_means = 0.0 if prior.mean is None else as_numpy(prior.mean(probes))
    expected = as_numpy(prior.kernel(probes).to_dense())
    if prior.has_tasks:
        # Independent tasks have one block each, and no covariance with one another.
        blocks = np.broadcast_to(expected, (prior.outputs, *expected.shape[-2:]))
        whole = np.einsum(
            "dnm,de->ndme" if found._interleaved else "dnm,de->dnem", blocks, np.eye(prior.outputs)
        )
        means, expected = means.T, whole.reshape(covariances.shape)
    if np.allclose(means, expected_means, 1e-5, 0) and np.allclose(
        covariances, expected, 1e-5, 1e-12
    ):
        return
    others = [each for each in gp.children() if not class_name(each) and each not in prior[:2]]
    raise Unreadable(
        "its forward does more than apply its mean and its kernel to the inputs"
        + (f" (it also has a {type(others[0]).__name__})" if others else "")
    )


def _only_child(gp: Any, kind: type) -> Any:
    """The one attribute of this kind that is not a part of another."""
    found: list[Any] = [child for child in gp.children() if isinstance(child, kind)]
    parts = {id(part) for child in found for part in child.modules() if part is not child}
    found = [child for child in found if id(child) not in parts]
    if len(found) > 1:
        names = ", ".join(type(each).__name__ for each in found)
        raise Unreadable(
            f"it has more than one {kind.__name__} ({names}); join them into one attribute"
        )
    return found[0] if found else None


def _probes(points: Any) -> Any:
    """Returns (..., P, Q), with the batch axes of the ``points``. It has each mirror image too."""
    data = as_numpy(points).reshape(-1, points.shape[-1])
    units = np.where(data.std(axis=0) > 0, data.std(axis=0), 1.0) * np.cos(
        1 + np.arange(data.shape[1])
    )
    probes = data.mean(axis=0) + (_ANCHORS[:, None] + _STEPS).reshape(-1, 1) * units
    probes = np.vstack([probes, -probes[:: len(_STEPS)]])
    return points.new_tensor(probes).expand(*points.shape[:-2], -1, -1)
