"""Reads a model of GPyTorch or BoTorch, or says why it cannot be read.

The GP is fitted again in float64, from the model's own data and parameters.
"""

import contextlib
import sys
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.cache import make_key
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import Linear, White
from psistats.gpytorch.modules import (
    Member,
    Noise,
    Unreadable,
    as_numpy,
    class_name,
    read_kernel,
    read_mean,
    read_noise,
)
from psistats.gpytorch.transforms import Affine, read_input_transform, read_outcome_transform
from psistats.prediction.posterior import Posterior, arrays_of
from psistats.prediction.process import Process

# BoTorch's classes whose `posterior` is that of the GP itself, between the two transforms.
_PLAIN_POSTERIORS = "GPyTorchModel", "BatchedMultiOutputGPyTorchModel", "ApproximateGPyTorchModel"
_PROBES = 6  # points at which `forward` is checked

_read: weakref.WeakKeyDictionary[Any, tuple[Hashable, list[Process]]] = weakref.WeakKeyDictionary()


def read_model(model: Any, include_noise: bool) -> list[Process] | None:
    """Returns None if this is no model of theirs. It is read again only after it has changed."""
    gpytorch: Any = sys.modules.get("gpytorch")
    if not gpytorch or not (isinstance(model, gpytorch.models.GP) or _is_of_botorch(model)):
        return None
    # The caller may be inside a transform or the compiler. Their state belongs to its thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_read_if_changed, model, include_noise).result()


def _read_if_changed(model: Any, include_noise: bool) -> list[Process]:
    with sys.modules["torch"].no_grad():
        state = _state(model), include_noise
        if (kept := _read.get(model)) is None or kept[0] != state:
            kept = _read[model] = state, _processes(model, include_noise)
    return kept[1]


def _is_of_botorch(model: Any) -> bool:
    module: Any = sys.modules.get("botorch.models.model")
    return bool(module) and isinstance(model, module.Model)


def _state(model: Any) -> Hashable:
    """Hashes its tensors. The training data and a fixed noise are plain attributes."""
    tensor_type, parts = sys.modules["torch"].Tensor, list[Any]()
    for module in model.modules():
        parts += type(module), vars(module).get("_jitter_val"), vars(module).get("nu")
        held = [*module._parameters.values(), *module._buffers.values()]
        held += [*(vars(module).get("_train_inputs") or vars(module).get("train_inputs") or ())]
        held += [vars(module).get(name) for name in ("_train_targets", "noise")]
        parts += [as_numpy(each) for each in held if isinstance(each, tensor_type)]
    return make_key(
        np.ascontiguousarray(each) if type(each) is np.ndarray else each for each in parts
    )


def _processes(model: Any, include_noise: bool) -> list[Process]:
    try:
        fits = [fit for each in _members_of_lists(model) for fit in _read_one(each, include_noise)]
    except Unreadable as error:
        raise ValueError(
            f"cannot predict a {type(model).__name__} at uncertain inputs: {error}"
        ) from None
    # A linear kernel needs its inputs measured from where Normalize put their zero.
    origins = [fit.inputs.offset for fit in fits if _has_linear(fit.kernel)]
    origin = origins[0] if origins and origins[0].any() else None
    if any(not np.array_equal(each, origins[0]) for each in origins):
        raise ValueError(
            f"cannot predict a {type(model).__name__} at uncertain inputs: it has linear kernels "
            "under different input transforms; pass its models one at a time"
        )
    return [_process(fit, origin) for fit in fits]


def _members_of_lists(model: Any) -> Iterator[Any]:
    is_list = class_name(model) == "IndependentModelList"
    if is_list or class_name(model, "botorch") in ("ModelListGP", "ModelList"):
        for member in model.models:
            yield from _members_of_lists(member)
    else:
        yield model


class _Fit(NamedTuple):
    """Outputs that share their kernel, points and noise. Only the kernel is in the user's units."""

    kernel: Kernel
    points: Array  # (M, Q)
    noise: Noise
    inputs: Affine
    jitter: float
    is_whitened: bool
    values: Array  # (M, D): the targets, or the mean of q(u)
    roots: Any  # (D, M, M): those of the covariance of q(u), or None in an exact GP
    trend: Array  # (Q + 1, D)
    outputs: Affine

    def shares_factor_with(self, other: "_Fit") -> bool:
        own, theirs = ([fit.points, *fit.noise, *fit.inputs] for fit in (self, other))
        return repr(self.kernel) == repr(other.kernel) and make_key(own) == make_key(theirs)


def _read_one(model: Any, include_noise: bool) -> list[_Fit]:
    with _in_evaluation(model):
        gp = _gp_within(model)
        strategy = _strategy_of(gp)
        points = strategy.inducing_points if strategy else gp.train_inputs[0]
        mean, kernel = _only_child(gp, "means", "Mean"), _only_child(gp, "kernels", "Kernel")
        if kernel is None:
            raise Unreadable("it has no kernel among its attributes")
        values, roots = _variational_values(strategy) if strategy else (gp.train_targets, None)
        prior = gp.forward(probes := _probes(points))
        if hasattr(prior, "num_tasks") and not strategy:
            values = values.mT
        batches = values.shape[:-1], points.shape[:-2], kernel.batch_shape, prior.batch_shape
        count = getattr(getattr(gp, "variational_strategy", None), "num_tasks", 1)
        count = max(count, *(shape[-1] for shape in batches if shape), 1)
        outputs = read_outcome_transform(getattr(model, "outcome_transform", None), count)
        likelihood, columns, fits = getattr(model, "likelihood", None), points.shape[-1], []
        for member in (Member(index, count) for index in range(count)):
            inputs = read_input_transform(getattr(model, "input_transform", None), member, columns)
            has_noise = likelihood is not None and (include_noise or not strategy)
            noise = read_noise(likelihood, member) if has_noise else Noise(0.0, 0.0)
            if class_name(model, "botorch") and np.ndim(noise.of_rows):
                noise = noise._replace(of_new_inputs=noise.of_rows.mean())  # as BoTorch has it
            span = slice(member.output, member.output + 1)
            fit = _Fit(
                kernel=read_kernel(kernel, member, list(range(columns)), inputs.unit),
                points=member.of(points, 2),
                noise=noise,
                inputs=inputs,
                jitter=float(strategy.jitter_val) if strategy else 0.0,
                is_whitened=class_name(strategy) == "VariationalStrategy",
                values=member.of(values, 1)[:, None],
                roots=None if roots is None else member.of(roots, 2)[None],
                trend=read_mean(mean, member, columns)[:, None],
                outputs=Affine(outputs.offset[span], outputs.unit[span]),
            )
            fits.append(fit)
        _require_plain_forward(gp, prior, probes, mean, kernel)
    return [_joined(fits)] if all(map(fits[0].shares_factor_with, fits)) else fits


@contextlib.contextmanager
def _in_evaluation(model: Any) -> Iterator[None]:
    """BoTorch transforms its training inputs only on leaving training mode."""
    switches = _is_of_botorch(model) and model.training
    if switches:
        model.eval()
    try:
        yield
    finally:
        if switches:
            model.train()


def _gp_within(model: Any) -> Any:
    name, models = type(model).__name__, sys.modules["gpytorch"].models
    if _is_of_botorch(model):
        if type(model).posterior.__qualname__.partition(".")[0] not in _PLAIN_POSTERIORS:
            raise Unreadable(
                f"a {name} has a posterior of its own; use SingleTaskGP, "
                "SingleTaskVariationalGP or a ModelListGP of them"
            )
        if getattr(model, "_is_ensemble", False) or model.batch_shape:
            raise Unreadable(f"this {name} is a batch of models; pass one of them")
        model = model if isinstance(model, models.GP) else model.model
    if type(model).__call__ not in (models.ExactGP.__call__, models.ApproximateGP.__call__):
        raise Unreadable(f"a {name} is not called as an ExactGP or an ApproximateGP is")
    if isinstance(model, models.ExactGP) and len(model.train_inputs or ()) != 1:
        raise Unreadable("it must have one tensor of training inputs")
    return model


def _strategy_of(gp: Any) -> Any:
    """The variational strategy of each output, or None in an exact GP."""
    if (strategy := getattr(gp, "variational_strategy", None)) is None:
        return None
    if class_name(strategy) == "IndependentMultitaskVariationalStrategy":
        strategy = strategy.base_variational_strategy
    if class_name(strategy) not in ("VariationalStrategy", "UnwhitenedVariationalStrategy"):
        raise Unreadable(
            f"it has a {type(strategy).__name__}; use VariationalStrategy or "
            "UnwhitenedVariationalStrategy, alone or in IndependentMultitaskVariationalStrategy"
        )
    if not (
        strategy.variational_params_initialized and getattr(strategy, "updated_strategy", True)
    ):
        raise Unreadable("its variational parameters are not set yet; train it, or call it once")
    return strategy


def _variational_values(strategy: Any) -> tuple[Any, Any]:
    """The mean of q(u) and a root of its covariance. The strategy's own copy may be out of date."""
    q_u = strategy._variational_distribution()
    if class_name(q_u) == "Delta":
        return q_u.mean, q_u.mean.diag_embed() * 0
    return q_u.mean, q_u.lazy_covariance_matrix.root_decomposition("cholesky").root.to_dense()


def _only_child(gp: Any, package: str, base: str) -> Any:
    kind = getattr(getattr(sys.modules["gpytorch"], package), base)
    found = [child for child in gp.children() if isinstance(child, kind)]
    if len(found) > 1:
        names = ", ".join(type(each).__name__ for each in found)
        raise Unreadable(
            f"it has several {package} ({names}); give it one, as the only such attribute"
        )
    return found[0] if found else None


def _probes(points: Any) -> Any:
    """Some of the points, and some beyond them."""
    some = points[..., :: -(-points.shape[-2] // _PROBES), :]
    return sys.modules["torch"].cat([some, 1.7 * some - 0.6 * some.flip(-2) + 0.013], -2)


def _require_plain_forward(gp: Any, prior: Any, probes: Any, mean: Any, kernel: Any) -> None:
    """``forward`` is the user's own code, and only a trial can show what else it does."""
    found_mean, found = as_numpy(prior.mean), as_numpy(prior.covariance_matrix)
    if tasks := getattr(prior, "num_tasks", 0):
        count, order = probes.shape[-2], "ndmd->dnm" if prior._interleaved else "dndm->dnm"
        sides = (count, tasks) if prior._interleaved else (tasks, count)
        found_mean, found = found_mean.T, np.einsum(order, whole := found.reshape(sides * 2))
        found = found if np.count_nonzero(found) == np.count_nonzero(whole) else np.nan * found
    expected = 0.0 if mean is None else as_numpy(mean(probes)), as_numpy(kernel(probes).to_dense())
    pairs = zip((found_mean, found), expected, strict=True)
    if not all(np.allclose(one, other, 1e-5, 1e-7 * np.abs(other).max()) for one, other in pairs):
        others = [
            type(each).__name__
            for each in gp.children()
            if not class_name(each) and each not in (mean, kernel)
        ]
        raise Unreadable(
            "its forward does more than apply its mean and its kernel to the inputs"
            + (f" (it also has a {others[0]})" if others else "")
        )


def _joined(fits: list[_Fit]) -> _Fit:
    return fits[0]._replace(
        values=np.hstack([fit.values for fit in fits]),
        roots=None if fits[0].roots is None else np.concatenate([fit.roots for fit in fits]),
        trend=np.hstack([fit.trend for fit in fits]),
        outputs=Affine(*map(np.concatenate, zip(*(fit.outputs for fit in fits), strict=True))),
    )


def _has_linear(kernel: Kernel) -> bool:
    return any(type(leaf) is Linear for leaf in kernel.leaves())


def _process(fit: _Fit, origin: Array | None) -> Process:
    shift = fit.inputs.offset - (0 if origin is None else origin)
    Z, kernel = fit.points * fit.inputs.unit + shift, fit.kernel
    centred = fit.values - (fit.points @ fit.trend[:-1] + fit.trend[-1])
    if fit.roots is None:
        gp = Posterior.from_data(kernel, Z, centred, fit.noise.of_rows)
    else:
        # GPyTorch adds its jitter at the points, and at new inputs only if it whitens.
        jittered, values = kernel + White(fit.jitter), fit.values if fit.is_whitened else centred
        gp = Posterior.from_variational(jittered, Z, values, fit.roots, whitened=fit.is_whitened)
        kernel = jittered if fit.is_whitened else kernel
    slopes = fit.trend[:-1] / fit.inputs.unit[:, None]
    trend = np.vstack([slopes, fit.trend[-1] - shift @ slopes]) * fit.outputs.unit
    trend[-1] += fit.outputs.offset
    arrays = arrays_of(gp)
    return Process(
        kernel=kernel,
        Z=arrays.Z,
        weights=arrays.weights,
        factor=arrays.factor,
        reductions=arrays.reductions,
        noise=np.array(fit.noise.of_new_inputs),
        trend=trend,
        scale=fit.outputs.unit,
        known_inverses=arrays.inverses,
        origin=origin,
    )
