"""The interface: check the arguments, consult the cache, plan and dispatch."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from psistats import backends, execute, resident, tracing
from psistats.arrays import as_count
from psistats.backends import Settings
from psistats.cache import Cache, CacheInfo, make_key
from psistats.call import Call, read_call, read_layout, read_statistics, read_upstream
from psistats.covariances.combination import SumNode
from psistats.covariances.job import Gradients, Statistics
from psistats.covariances.node import UNKNOWN
from psistats.covariances.peaks import peaks
from psistats.covariances.quadrature import Quadrature
from psistats.covariances.rules import RuleSize
from psistats.covariances.stationary import RbfNode
from psistats.errors import ApproximationWarning, BackendError, FallbackWarning, warn
from psistats.plan import Options, Plan, Strategy, choose, make_plan
from psistats.results import PsiStatistics

_PICKLE_FORMAT = 1
_Result = TypeVar("_Result")


class QuadratureError(NamedTuple):
    """For each statistic, the estimated largest error as a fraction of its largest entry."""

    psi0: float
    psi1: float
    psi2: float


class PSICOMP:
    """Computes psi-statistics and their gradients. It is also a ``psicomp`` for GPy's kernels.

    Parameters
    ----------
    backend
        "auto", or a name from `available_backends`. A named backend works or raises.
    threads
        For the ``cpu`` backend. The default is every core that the process may use.
    memory_limit
        Bytes of working memory beyond inputs and outputs. The default is 256 MiB on the host
        and 512 MiB on a GPU.
    cache
        Whether to remember recent results. Every caller gets its own copy. Calls that take or
        return device arrays are never cached.
    device
        Which GPU a GPU backend uses.
    nodes
        Roughly how many quadrature nodes to use, for kernels with no closed form.
    GPU_direct
        Whether results stay on the GPU, as arrays with ``__cuda_array_interface__`` and ``get()``.
        The gradients for the kernel's parameters are on the host in any case.
    """

    def __init__(
        self,
        backend: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
        cache: bool = True,
        *,
        device: int | None = None,
        nodes: int | None = None,
        GPU_direct: bool = False,
    ) -> None:
        backends.check_name(backend)
        if GPU_direct and backend not in ("auto", *backends.GPU_NAMES):
            raise ValueError(
                f"GPU_direct needs a GPU backend or 'auto', and backend is {backend!r}"
            )
        if device is not None and (not isinstance(device, int | np.integer) or device < 0):
            raise ValueError(f"device is {device!r}; expected the number of a GPU, from 0")
        settings = Settings(
            threads=_optional_count("threads", threads),
            memory_limit=_optional_count("memory_limit", memory_limit),
            device=None if device is None else int(device),
        )
        rule = RuleSize(_optional_count("nodes", nodes))
        self._start(Options(backend, settings, rule, bool(GPU_direct)), cache)

    def _start(self, options: Options, cache: bool) -> None:
        self._options = options
        self._cache = Cache() if cache else None
        self._warnings_given: set[str] = set()

    @property
    def backend(self) -> str:
        """The name that was asked for. `plan` says what "auto" chooses."""
        return self._options.backend

    def psicomputations(
        self,
        kern: Any,
        Z: ArrayLike,
        q: Any,
        return_psi2_n: bool = False,
        weights: ArrayLike | None = None,
    ) -> PsiStatistics:
        """psi0 (N,), psi1 (N, M) and psi2 (M, M), for inducing points ``Z`` (M, Q).

        ``kern`` and ``q`` may be ours or GPy's. ``weights`` (N,) weights the rows in psi2. With
        ``return_psi2_n`` psi2 is (N, M, M): the terms of that sum, weights included.
        """
        return tracing.traced(self._values, kern, Z, q, bool(return_psi2_n), weights)

    def psiDerivativecomputations(
        self,
        kern: Any,
        dL_dpsi0: ArrayLike,
        dL_dpsi1: ArrayLike,
        dL_dpsi2: ArrayLike,
        Z: ArrayLike,
        q: Any,
        weights: ArrayLike | None = None,
    ) -> Any:
        """The gradients of a scalar L, from those for the statistics.

        ``dL_dpsi0`` is (N,), ``dL_dpsi1`` is (N, M), and ``dL_dpsi2`` is (M, M) or (N, M, M),
        symmetric or not. The result is a named tuple. It starts with ``dvariance, dlengthscale``
        for RBF, ``dvariances`` for Linear, and otherwise ``dtheta``, all parameters in order. Then
        come ``dZ`` (M, Q), ``dmu`` (N, Q) and ``dS``, which is (N, Q), or (N, Q, Q) for a full
        covariance. Spike-and-slab inputs add ``dgamma`` (N, Q).
        """
        upstream = (dL_dpsi0, dL_dpsi1, dL_dpsi2)
        return tracing.traced(self._gradients, kern, upstream, Z, q, weights)

    def plan(self, kern: Any, Z: ArrayLike, q: Any, return_psi2_n: bool = False) -> Plan:
        """How `psicomputations` and its gradients would run, found without computing them."""
        call = read_call(kern, Z, q, per_row=bool(return_psi2_n))
        return make_plan(call, choose(call, self._options), self._cache is not None)

    def quadrature_error(self, kern: Any, Z: ArrayLike, q: Any) -> QuadratureError:
        """Estimate the error by comparing with an independent rule of eight times the nodes.

        What that rule misses too is estimated from RBFs as narrow as the kernel's peaks. All three
        are 0 for a kernel that has a closed form.
        """
        call = read_call(kern, Z, q)
        if call.devices:
            raise TypeError("quadrature_error needs Z and q on the host; copy them there")
        strategy = choose(call, self._options)
        if not isinstance(strategy.integrator, Quadrature) or len(call.rows.mean) == 0:
            return QuadratureError(0.0, 0.0, 0.0)
        finer = RuleSize(8 * strategy.integrator.rule.size, seed=1)
        fine = choose(call, self._options._replace(rule=finer))
        found, reference = execute.forward(call, strategy), execute.forward(call, fine)
        missed: Any = [0.0] * 3
        narrow = peaks(call.kernel, call.Z, call.rows)
        if narrow:
            dims = call.kernel.dims
            parts = [RbfNode("RBF", height, each[dims], dims, 0) for height, each in narrow]
            call = call._replace(kernel=SumNode(parts))
            rule = Quadrature(call.kernel, call.rows.form, finer, "")
            seen = execute.forward(call, fine._replace(integrator=rule))
            exact = execute.forward(call, choose(call, self._options))
            missed = [a - b for a, b in zip(exact, seen, strict=True)]
        triples = zip(found, reference, missed, strict=True)
        return QuadratureError(*(relative_error(a, b + c) for a, b, c in triples))

    def cache_info(self) -> CacheInfo:
        """``hits``, ``misses``, ``entries``, ``bytes`` and ``max_bytes``; all 0 with no cache."""
        return self._cache.info() if self._cache else CacheInfo(0, 0, 0, 0, 0)

    def cache_clear(self) -> None:
        """Forget all results, and reset the counts."""
        if self._cache:
            self._cache.clear()

    def _values(self, kern: Any, Z: Any, q: Any, per_row: bool, weights: Any) -> PsiStatistics:
        call = read_call(kern, Z, q, weights, per_row)

        def compute(strategy: Strategy) -> PsiStatistics:
            psi0, psi1, psi2 = _run_forward(call, strategy)
            return PsiStatistics(psi0, psi1[:, 0], psi2 if per_row else psi2[0])

        return self._cached("forward", call, (), compute)

    def _gradients(self, kern: Any, given: tuple[Any, ...], Z: Any, q: Any, weights: Any) -> Any:
        call, upstream = read_upstream(read_call(kern, Z, q, weights), *given)
        layout = read_layout(kern, q, call)
        return self._cached(
            "backward",
            call,
            (layout, *upstream),
            lambda strategy: layout.arrange(_run_backward(call, strategy, upstream)),
        )

    def _forward(self, call: Call) -> Statistics:
        """For the package's own models and bridges: any reductions, traced but never cached."""
        return tracing.traced(
            self._compute, "forward", call, lambda strategy: _run_forward(call, strategy)
        )

    def _backward(self, call: Call, upstream: Statistics, with_weights: bool = False) -> Any:
        """The `Gradients` that go with `_forward`."""
        call, upstream = read_statistics(call, upstream)
        return tracing.traced(
            self._compute,
            "backward",
            call,
            lambda strategy: _run_backward(call, strategy, upstream, with_weights),
        )

    def _cached(
        self, stage: str, call: Call, extras: tuple[Any, ...], compute: Callable[[Strategy], Any]
    ) -> Any:
        trace = tracing.current.get()
        if trace:
            trace.lap("check")
        # A device array could be hashed only by copying it, and may be changed without notice.
        if self._cache is None or call.devices or self._options.direct:
            return self._compute(stage, call, compute)
        key = make_key((stage, *call.fingerprint(), *extras))
        if UNKNOWN in key:
            return self._compute(stage, call, compute)
        result = self._cache.get(stage, key)
        if trace:
            trace.call, trace.hit = call, result is not None
            trace.lap("cache")
        if result is None:
            result = self._compute(stage, call, compute)
            self._cache.put(stage, key, result)
        return result

    def _compute(self, stage: str, call: Call, compute: Callable[[Strategy], _Result]) -> _Result:
        strategy = choose(call, self._options)
        warning = strategy.integrator.warning
        if warning and warning not in self._warnings_given:
            warn(warning, ApproximationWarning)
            self._warnings_given.add(warning)
        result = compute(strategy)
        if trace := tracing.current.get():
            trace.lap(stage)
            trace.call, trace.options, trace.strategy = call, self._options, strategy
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}(backend={self.backend!r})"

    def __copy__(self) -> "PSICOMP":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._start(self._options, self._cache is not None)
        twin._warnings_given = set(self._warnings_given)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PSICOMP":
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that internal classes can change without breaking old pickles.
        backend, settings, rule, direct, gpu_only = self._options
        return {
            "format": _PICKLE_FORMAT,
            "backend": backend,
            "settings": {
                key: value for key, value in settings._asdict().items() if value is not None
            },
            "rule": rule._asdict(),
            "cache": self._cache is not None,
            "direct": direct,
            "gpu_only": gpu_only,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"this PSICOMP was pickled in format {state['format']} by a newer psistats, and "
                f"this version reads up to format {_PICKLE_FORMAT}. Upgrade psistats"
            )
        settings, rule = Settings(**state["settings"]), RuleSize(**state["rule"])
        gpu_choices = state.get("direct", False), state.get("gpu_only", False)
        options = Options(state["backend"], settings, rule, *gpu_choices)
        if obstacle := _obstacle(options):
            loss = " without GPU_direct" if options.direct else ""
            warn(
                f"a pickled PSICOMP will use backend 'auto'{loss}, because {obstacle}",
                FallbackWarning,
            )
            options = Options("auto", settings, rule)
        self._start(options, state["cache"])


def psicomputations(
    kern: Any,
    Z: ArrayLike,
    q: Any,
    backend: str = "auto",
    *,
    return_psi2_n: bool = False,
    weights: ArrayLike | None = None,
) -> PsiStatistics:
    """psi0 (N,), psi1 (N, M) and psi2 (M, M): `PSICOMP.psicomputations`, once and uncached."""
    return PSICOMP(backend, cache=False).psicomputations(kern, Z, q, return_psi2_n, weights)


def psiDerivativecomputations(
    kern: Any,
    dL_dpsi0: ArrayLike,
    dL_dpsi1: ArrayLike,
    dL_dpsi2: ArrayLike,
    Z: ArrayLike,
    q: Any,
    backend: str = "auto",
    *,
    weights: ArrayLike | None = None,
) -> Any:
    """`PSICOMP.psiDerivativecomputations`, with the same shapes, once and uncached."""
    return PSICOMP(backend, cache=False).psiDerivativecomputations(
        kern, dL_dpsi0, dL_dpsi1, dL_dpsi2, Z, q, weights
    )


def relative_error(value: ArrayLike, reference: ArrayLike) -> float:
    """The largest difference, as a fraction of the reference's largest entry. NaN stays NaN."""
    difference = np.max(np.abs(np.subtract(value, reference)), initial=0.0)
    return float(difference / (np.max(np.abs(reference), initial=0.0) or 1.0))


def _obstacle(options: Options) -> str | None:
    """Why the backend that was asked for does not work here, if it does not."""
    if options.backend != "auto":
        return backends.why_not(options.backend, options.settings.device)
    if options.direct or options.gpu_only:
        try:
            backends.load_gpu(options.settings.device)
        except BackendError as error:
            return str(error)
    return None


def _run_forward(call: Call, strategy: Strategy) -> Statistics:
    run = resident.forward if call.devices or strategy.direct else execute.forward
    return run(call, strategy)


def _run_backward(
    call: Call, strategy: Strategy, upstream: Statistics, with_weights: bool = False
) -> Gradients:
    run = resident.backward if call.devices or strategy.direct else execute.backward
    return run(call, strategy, upstream, with_weights)


def _optional_count(name: str, value: Any) -> int | None:
    return None if value is None else as_count(name, value)
