"""The interface: check the arguments, consult the cache, and run the program."""

import copy
import operator
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psistats import backends
from psistats.arrays import Array, as_count, as_shaped, relative_error
from psistats.arrays.device import devices_of
from psistats.backends import Settings
from psistats.backends.device import DOUBLE, MIXED
from psistats.cache import Cache, CacheInfo, make_key
from psistats.covariances.base import Pair, Sum
from psistats.covariances.mixtures import finer_tolerances
from psistats.engine import Engine
from psistats.errors import BackendError, FallbackWarning, warn
from psistats.expectations.peaks import peaks
from psistats.expectations.rules import DEFAULT_TOLERANCE, RuleSize, read_tolerance
from psistats.inputs import read_inputs
from psistats.plan import Plan
from psistats.program.arguments import (
    PER_ROW,
    ROWS,
    SUMMED,
    SUMS,
    USUAL_GRADIENTS,
    Arguments,
    Outputs,
    Statistics,
    read_arguments,
    read_side,
    read_upstream,
    read_weights,
)
from psistats.program.dispatch import Options
from psistats.program.formulas import Structure
from psistats.program.program import Program, compile_program
from psistats.results import BOX, GAUSSIAN, SLAB, PsiStatistics
from psistats.rows import Boxes
from psistats.system import tracing

_PICKLE_FORMAT = 3
_REFERENCE_TOLERANCE = 1e-10  # of the mixture that `quadrature_error` would like to compare with
_LEAST_REFINEMENT = 3  # That must be this many times finer, or the difference would not show.

# In a cache key the spec and theta stand for the kernel.
_without_kernel = operator.attrgetter(*(name for name in Arguments._fields if name != "kernel"))

# What a call computes without `wanted`. GPy cannot pass that, so its bridge sets this instead.
usual_gradients = ContextVar("psistats_usual_gradients", default=USUAL_GRADIENTS)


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
        Roughly how many quadrature nodes to use, for kernels with no closed form. Naming it also
        selects quadrature in the place of mixtures.
    tolerance
        From 1e-8 to 1e-3. A Matérn or rational quadratic kernel is replaced by a mixture of RBFs
        that differs from it by at most this fraction of its variance.
    GPU_direct
        Whether results stay on the GPU, as arrays with ``__cuda_array_interface__`` and ``get()``.
        The gradients for the kernel's parameters are on the host in any case.
    precision
        "double", or "mixed" to let a GPU compute the covariance within psi2 in float32, with an
        error of up to 1e-6 of that covariance's largest entry. Other backends compute in double.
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
        tolerance: float = DEFAULT_TOLERANCE,
        precision: str = DOUBLE,
    ) -> None:
        if not isinstance(precision, str) or precision not in (DOUBLE, MIXED):
            raise ValueError(f"precision is {precision!r}; expected {DOUBLE!r} or {MIXED!r}")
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
            precision=MIXED if precision == MIXED else None,
        )
        if tolerance is not DEFAULT_TOLERANCE:
            tolerance = read_tolerance(tolerance)
        rule = RuleSize(_optional_count("nodes", nodes), tolerance=tolerance)
        self._start(Engine(Options(backend, settings, rule, bool(GPU_direct))), cache)

    def _start(self, engine: Engine, cache: bool) -> None:
        self._engine, self._cache = engine, Cache() if cache else None

    @property
    def backend(self) -> str:
        """The name that was asked for. `plan` says what "auto" chooses."""
        return self._engine.options.backend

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
        if tracing.listeners and not tracing.current.get():
            return tracing.traced(PSICOMP.psicomputations, self, kern, Z, q, return_psi2_n, weights)
        arguments, layout = read_arguments(kern, Z, q, weights)
        outputs = PER_ROW if return_psi2_n else SUMMED
        key = self._key(arguments, outputs)
        found = key and self._look_up("forward", key)
        if not found:
            found, saved = self._engine.program(arguments, outputs).forward(arguments, bool(key))
            if key and self._cache:
                self._cache.put("forward", key, found, saved)
        psi2 = found.psi2 if return_psi2_n else found.psi2[0]
        return PsiStatistics(layout.psi0(found.psi0), found.psi1[:, 0], psi2)

    def psiDerivativecomputations(
        self,
        kern: Any,
        dL_dpsi0: ArrayLike,
        dL_dpsi1: ArrayLike,
        dL_dpsi2: ArrayLike,
        Z: ArrayLike,
        q: Any,
        weights: ArrayLike | None = None,
        *,
        wanted: Iterable[str] | None = None,
    ) -> Any:
        """The gradients of a scalar L, from those for the statistics.

        ``dL_dpsi0`` is (N,), ``dL_dpsi1`` is (N, M), and ``dL_dpsi2`` is (M, M) or (N, M, M),
        symmetric or not. The result is a named tuple. It starts with ``dvariance, dlengthscale``
        for RBF, ``dvariances`` for Linear, and otherwise ``dtheta``, all parameters in order. Then
        come ``dZ`` (M, Q), ``dmu`` (N, Q) and ``dS``, which is (N, Q), or (N, Q, Q) for a full
        covariance. Spike-and-slab inputs add ``dgamma`` (N, Q). Uniform ones have ``dlow`` and
        ``dhigh`` (N, Q) in the place of ``dmu`` and ``dS``. ``wanted`` names the fields to compute,
        and the others are then None.
        """
        if tracing.listeners and not tracing.current.get():
            given = kern, dL_dpsi0, dL_dpsi1, dL_dpsi2, Z, q, weights
            return tracing.traced(PSICOMP.psiDerivativecomputations, self, *given, wanted=wanted)
        arguments, layout = read_arguments(kern, Z, q, weights)
        upstream, outputs = read_upstream(arguments, dL_dpsi0, dL_dpsi1, dL_dpsi2)
        kind = BOX if arguments.is_uniform else GAUSSIAN if arguments.probability is None else SLAB
        sources = usual_gradients.get()
        if wanted is not None:
            wanted = [wanted] if isinstance(wanted, str) else list(wanted)
            sources = layout.sources(wanted, kind)
        forward_key = self._key(arguments, outputs, upstream)
        key = forward_key and (forward_key, sources, make_key(upstream))
        found = key and self._look_up("backward", key)
        if not found:
            saved = self._cache.saved(forward_key) if self._cache else None
            program = self._engine.program(arguments, outputs)
            found = program.backward(arguments, upstream, sources, saved)
            if key and self._cache:
                self._cache.put("backward", key, found)
        if kind == BOX and found.mean is not None:
            dlow, dhigh = Boxes(*arguments.rows).to_ends(found.mean, found.variance)
            found = found._replace(mean=dlow, variance=dhigh)
        gradients = layout.gradients(found, kern, q, upstream.psi0, kind)
        if wanted is None:
            return gradients
        return gradients._replace(**dict.fromkeys(set(gradients._fields).difference(wanted)))

    def plan(
        self,
        kern: Any,
        Z: ArrayLike,
        q: Any,
        return_psi2_n: bool = False,
        *,
        weights: ArrayLike | None = None,
    ) -> Plan:
        """How `psicomputations` and its gradients would run, found without computing them.

        ``weights`` is (N,). It may also be (N, K), to plan the K sums of a model with missing data.
        """
        given: Any = weights
        has_columns = np.ndim(given) == 2 and not return_psi2_n
        arguments = read_arguments(kern, Z, q, None if has_columns else weights)[0]
        if has_columns:
            shape = len(arguments.mean), max(1, np.shape(given)[1])
            arguments = arguments._replace(psi2_weights=as_shaped("weights", given, NK=shape))
        program = self._engine.program(arguments, PER_ROW if return_psi2_n else SUMMED, warns=False)
        return program.plan(arguments, copies=2 if self._cache else 1)

    def quadrature_error(self, kern: Any, Z: ArrayLike, q: Any) -> QuadratureError:
        """Estimate the error by comparing with an independent rule of eight times the nodes.

        What that rule misses too is estimated from RBFs as narrow as the kernel's peaks. All three
        are 0 for a kernel that has a closed form. A mixture is compared with the finest that is
        within the limits on terms. If that is hardly finer, the mixture's bound is given instead.
        """
        arguments = read_arguments(kern, Z, q)[0]
        if devices_of(arguments):
            raise TypeError("quadrature_error needs Z and q on the host; copy them there")

        def program(given: Arguments, rule: RuleSize) -> Program:
            options = self._engine.in_double().options._replace(rule=rule, direct=False)
            return compile_program(Structure.of(given, SUMMED), options)

        def statistics(given: Arguments, rule: RuleSize) -> Statistics:
            return program(given, rule).forward(given)[0]

        used = self._engine.program(arguments, SUMMED, warns=False)
        nodes, kernel = used.formulas.nodes, arguments.kernel.with_theta(arguments.theta)
        if not (nodes or used.formulas.mixture) or len(arguments.mean) == 0:
            return QuadratureError(0.0, 0.0, 0.0)
        found = statistics(arguments, used.options.rule)
        if mixture := used.formulas.mixture:
            for tolerance in finer_tolerances(_REFERENCE_TOLERANCE, mixture.error):
                finest = program(arguments, RuleSize(tolerance=tolerance))
                other = finest.formulas.mixture
                if other and _LEAST_REFINEMENT * other.error <= mixture.error:
                    reference = finest.forward(arguments)[0]
                    return QuadratureError(*map(relative_error, found, reference))
            return _bounds(found, mixture.error)
        finer = RuleSize(8 * nodes, seed=1, is_forced=True)
        reference = statistics(arguments, finer)
        if narrow := peaks(kernel, arguments.Z, arguments.rows):
            given = Arguments.of(Sum(*narrow), arguments.Z, arguments.rows)
            exact, seen = statistics(given, RuleSize()), statistics(given, finer)
            reference = Statistics._make(map(np.add, reference, map(np.subtract, exact, seen)))
        return QuadratureError(*map(relative_error, found, reference))

    def cache_info(self) -> CacheInfo:
        """``hits``, ``misses``, ``entries``, ``bytes`` and ``max_bytes``; all 0 with no cache."""
        return self._cache.info() if self._cache else CacheInfo(0, 0, 0, 0, 0)

    def cache_clear(self) -> None:
        """Forget all results, and reset the counts."""
        if self._cache:
            self._cache.clear()

    def _key(self, arguments: Arguments, outputs: Outputs, upstream: Any = ()) -> Hashable:
        """What determines the statistics, or None if they are not to be cached."""
        if tracing.listeners and (trace := tracing.current.get()):
            trace.lap("check")
        # A device array could be hashed only by copying it, and may be changed without notice.
        if self._cache is None or self._engine.options.direct or devices_of(arguments + upstream):
            return None
        return make_key((outputs, *_without_kernel(arguments)))

    def _look_up(self, stage: str, key: Hashable) -> Any:
        found = self._cache and self._cache.get(stage, key)
        if trace := tracing.current.get():
            trace.hit = found is not None
            trace.lap("cache")
        return found

    def __repr__(self) -> str:
        return f"{type(self).__name__}(backend={self.backend!r})"

    def __copy__(self) -> "PSICOMP":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._start(self._engine.with_options(), self._cache is not None)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PSICOMP":
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that internal classes can change without breaking old pickles.
        options = self._engine.options
        settings, rule = options.settings._asdict(), options.rule._asdict()
        return {
            "format": _PICKLE_FORMAT,
            "backend": options.backend,
            "settings": {key: value for key, value in settings.items() if value is not None},
            "rule": {key: rule[key] for key in ("nodes", "degree", "seed", "tolerance")},
            "cache": self._cache is not None,
            "direct": options.direct,
            "gpu_only": options.gpu_only,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"this PSICOMP was pickled in format {state['format']} by a newer psistats, and "
                f"this version reads up to format {_PICKLE_FORMAT}. Upgrade psistats"
            )
        settings, rule = Settings(**state["settings"]), RuleSize(**state["rule"])
        options = Options(state["backend"], settings, rule, state["direct"], state["gpu_only"])
        if obstacle := _obstacle(options):
            loss = " without GPU_direct" if options.direct else ""
            message = f"a pickled PSICOMP will use backend 'auto'{loss}, because {obstacle}"
            warn(message, FallbackWarning)
            options = Options("auto", settings, rule)
        self._start(Engine(options), state["cache"])


def engine_of(psicomp: PSICOMP) -> Engine:
    """The internal interface of a `PSICOMP`, for the rest of the package."""
    return psicomp._engine


def with_options(psicomp: PSICOMP, **changes: Any) -> PSICOMP:
    """A copy with other `Options`."""
    twin = copy.copy(psicomp)
    twin._engine = twin._engine.with_options(**changes)
    return twin


def psicomputations(
    kern: Any,
    Z: ArrayLike,
    q: Any,
    backend: str | PSICOMP = "auto",
    *,
    return_psi2_n: bool = False,
    weights: ArrayLike | None = None,
) -> PsiStatistics:
    """psi0 (N,), psi1 (N, M) and psi2 (M, M): `PSICOMP.psicomputations`, once and uncached.

    In this and the other functions, a `PSICOMP` as the ``backend`` brings its options.
    """
    return as_psicomp(backend).psicomputations(kern, Z, q, return_psi2_n, weights)


def psiDerivativecomputations(
    kern: Any,
    dL_dpsi0: ArrayLike,
    dL_dpsi1: ArrayLike,
    dL_dpsi2: ArrayLike,
    Z: ArrayLike,
    q: Any,
    backend: str | PSICOMP = "auto",
    *,
    weights: ArrayLike | None = None,
    wanted: Iterable[str] | None = None,
) -> Any:
    """`PSICOMP.psiDerivativecomputations`, with the same shapes, once and uncached."""
    return as_psicomp(backend).psiDerivativecomputations(
        kern, dL_dpsi0, dL_dpsi1, dL_dpsi2, Z, q, weights, wanted=wanted
    )


def psi1(kern: Any, Z: ArrayLike, q: Any, backend: str | PSICOMP = "auto") -> Array:
    """psi1 (N, M) alone, for inducing points ``Z`` (M, Q). It costs nothing of psi2's M²."""
    arguments, _ = read_arguments(kern, Z, q)
    return _once(backend, arguments, Outputs(psi0=False, psi1=ROWS, psi2=None)).psi1[:, 0]


def cross_psi2(
    kern_a: Any,
    Z_a: ArrayLike,
    kern_b: Any,
    Z_b: ArrayLike,
    q: Any,
    backend: str | PSICOMP = "auto",
    *,
    per_row: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """``E kern_a(Z_a, x) kern_b(x, Z_b)``, (Ma, Mb), for ``Z_a`` (Ma, Q) and ``Z_b`` (Mb, Q).

    It is summed over the rows of ``q`` with ``weights`` (N,), or with ``per_row`` is the terms of
    that sum, (N, Ma, Mb). GPy kernels take all Q columns here, as they share them.
    """
    rows = read_inputs(q, device_ok=True)
    count, columns = rows.mean.shape
    kernel_a, _, points_a = read_side("Z_a", kern_a, Z_a, q, columns, are_cut=False)
    kernel_b, _, points_b = read_side("Z_b", kern_b, Z_b, q, columns, are_cut=False)
    by_row = None if weights is None else read_weights(weights, count)
    pair = Pair(kernel_a, kernel_b)
    arguments = Arguments.of(pair, points_a, rows, psi2_weights=by_row, other_Z=points_b)
    psi2 = _once(backend, arguments, Outputs(False, psi1=None, psi2=ROWS if per_row else SUMS)).psi2
    return psi2 if per_row else psi2[0]


def psi_covariance(
    kern: Any,
    Z: ArrayLike,
    q: Any,
    backend: str | PSICOMP = "auto",
    *,
    per_row: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """The covariance (M, M) of ``kern(Z, x)``, for inducing points ``Z`` (M, Q).

    For one row that is psi2 - psi1ᵀ psi1, but it is formed directly, so it keeps its digits however
    small the inputs' variances are. It is summed over the rows of ``q`` with ``weights`` (N,), or
    with ``per_row`` is the terms of that sum, (N, M, M).
    """
    arguments, _ = read_arguments(kern, Z, q, weights)
    outputs = Outputs(psi0=False, psi1=None, psi2=ROWS if per_row else SUMS, covariance=True)
    covariance = _once(backend, arguments, outputs).psi2
    return covariance if per_row else covariance[0]


def as_psicomp(backend: str | PSICOMP) -> PSICOMP:
    """The given `PSICOMP`, or one with no cache for the backend of that name."""
    return backend if isinstance(backend, PSICOMP) else PSICOMP(backend, cache=False)


def _once(backend: str | PSICOMP, arguments: Arguments, outputs: Outputs) -> Statistics:
    program = engine_of(as_psicomp(backend)).program(arguments, outputs)
    return program.forward(arguments)[0]


def _bounds(found: Statistics, error: float) -> QuadratureError:
    """Bounds the errors, given that the mixture is within ``error`` times the kernel's variance."""
    largest = error * found.psi0.max()
    bounds = largest, largest, 2 * error * found.psi0 @ found.psi0
    moved = (value + bound for value, bound in zip(found, bounds, strict=True))
    return QuadratureError(*map(relative_error, moved, found))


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


def _optional_count(name: str, value: Any) -> int | None:
    return None if value is None else as_count(name, value)
