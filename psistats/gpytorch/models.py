"""Reads a model of GPyTorch or BoTorch, or says why it cannot be read.

The GP is fitted again in float64, from the model's own data and parameters.
"""

import contextlib
import sys
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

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
from psistats.gpytorch.prior import Prior, read_prior, require_plain_forward
from psistats.gpytorch.transforms import Affine, read_input_transform, read_outcome_transform
from psistats.prediction.posterior import Posterior, arrays_of
from psistats.prediction.process import Process

Module: TypeAlias = Any  # PyTorch's, which is not imported for the sake of a type.
# BoTorch's classes whose `posterior` is that of the GP itself, between the two transforms.
_PLAIN_POSTERIORS = "GPyTorchModel", "BatchedMultiOutputGPyTorchModel", "ApproximateGPyTorchModel"
_SETTINGS = bool, int, float, str

_read: weakref.WeakKeyDictionary[Any, tuple[Hashable, list[Process]]] = weakref.WeakKeyDictionary()


def read_model(model: Module, include_noise: bool) -> list[Process] | None:
    """Returns None if this is no model of theirs. It is read again only after it has changed."""
    gpytorch: Any = sys.modules.get("gpytorch")
    if not gpytorch or not (isinstance(model, gpytorch.models.GP) or _is_of_botorch(model)):
        return None
    # The caller may be inside a transform or the compiler. Their state belongs to its thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_read_if_changed, model, include_noise).result()


def _read_if_changed(model: Module, include_noise: bool) -> list[Process]:
    with sys.modules["torch"].no_grad():
        state = _state(model), include_noise
        if (kept := _read.get(model)) is None or kept[0] != state:
            kept = _read[model] = state, _processes(model, include_noise)
    return kept[1]


def _is_of_botorch(model: Module) -> bool:
    module: Any = sys.modules.get("botorch.models.model")
    return bool(module) and isinstance(model, module.Model)


def _state(model: Module) -> Hashable:
    """Hashes its tensors and settings. The training data and a fixed noise are plain attributes."""
    tensor_type, parts = sys.modules["torch"].Tensor, list[Any]()
    for module in model.modules():
        own = vars(module)
        parts += type(module), getattr(module, "jitter_val", None) if "_jitter_val" in own else None
        parts += [
            value for name, value in own.items() if type(value) in _SETTINGS and name != "training"
        ]
        held = [*module._parameters.values(), *module._buffers.values()]
        held += [*(own.get("_train_inputs") or own.get("train_inputs") or ())]
        held += own.get("_train_targets"), own.get("noise")
        parts += [as_numpy(each) for each in held if isinstance(each, tensor_type)]
    return make_key(parts)


def _processes(model: Module, include_noise: bool) -> list[Process]:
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


def _members_of_lists(model: Module) -> Iterator[Any]:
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


def _read_one(model: Module, include_noise: bool) -> list[_Fit]:
    with _in_evaluation(model):
        gp = _gp_within(model)
        strategy = _strategy_of(gp)
        points = strategy.inducing_points if strategy else gp.train_inputs[0]
        prior, columns = read_prior(gp, points), points.shape[-1]
        values, roots = _variational_values(strategy) if strategy else (gp.train_targets, None)
        values = values.mT if prior.has_tasks and not strategy else values
        count = _count_outputs(gp, prior, values)
        outputs = read_outcome_transform(getattr(model, "outcome_transform", None), count)

        def fit_of(member: Member) -> _Fit:
            inputs = read_input_transform(getattr(model, "input_transform", None), member, columns)
            return _Fit(
                kernel=read_kernel(prior.kernel, member, list(range(columns)), inputs.unit),
                points=member.of(points, 2),
                noise=_noise_of(model, member, is_exact=not strategy, is_wanted=include_noise),
                inputs=inputs,
                jitter=float(strategy.jitter_val) if strategy else 0.0,
                is_whitened=class_name(strategy) == "VariationalStrategy",
                values=member.of(values, 1)[:, None],
                roots=None if roots is None else member.of(roots, 2)[None],
                trend=read_mean(prior.mean, member, columns)[:, None],
                outputs=Affine(outputs.offset[[member.output]], outputs.unit[[member.output]]),
            )

        fits = [fit_of(Member(index, count)) for index in range(count)]
        require_plain_forward(gp, prior, points)
    return [_joined(fits)] if all(map(fits[0].shares_factor_with, fits)) else fits


def _count_outputs(gp: Any, prior: Prior, values: Any) -> int:
    """The prior or the values may have the batch axis, and the other is then shared."""
    tasks = getattr(getattr(gp, "variational_strategy", None), "num_tasks", 1)
    return max(prior.outputs, tasks, *values.shape[-2:-1])


def _noise_of(model: Module, member: Member, is_exact: bool, is_wanted: bool) -> Noise:
    if not is_exact and not (is_wanted and hasattr(model, "likelihood")):
        return Noise(0.0, 0.0)
    remedy = "use a GaussianLikelihood" if is_exact else "pass include_noise=False"
    noise = read_noise(model.likelihood, member, remedy)
    if _is_of_botorch(model) and np.ndim(noise.of_rows):
        return noise._replace(of_new_inputs=noise.of_rows.mean())
    return noise


@contextlib.contextmanager
def _in_evaluation(model: Module) -> Iterator[None]:
    """BoTorch transforms its training inputs only on leaving training mode."""
    if not (_is_of_botorch(model) and model.training):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train()
        for module, mode in modes:  # The user may have frozen a transform.
            module.training = mode


def _gp_within(model: Module) -> Any:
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
