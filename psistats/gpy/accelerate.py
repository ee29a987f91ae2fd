"""Puts psistats behind every kernel of a GPy model."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from psistats import backends
from psistats.errors import type_name
from psistats.gpy.inputs import is_distribution
from psistats.gpy.unknown_kernel import gpy_kernels
from psistats.program.arguments import ROW_GRADIENTS, USUAL_GRADIENTS
from psistats.psicomp import PSICOMP, usual_gradients
from psistats.system.machine import one_blas_thread, one_openmp_thread

if TYPE_CHECKING:
    from GPy.core import Model

_Target = TypeVar("_Target")


class FitMethod:
    """Stands in for a model's method, and runs it in the context that `_CONTEXTS` names.

    This is an object and not a closure so that it follows the model through copies and pickles,
    which name this class and its attributes.
    """

    def __init__(self, model: "Model", name: str) -> None:
        self.model, self.name = model, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _CONTEXTS[self.name]():
            return getattr(type(self.model), self.name)(self.model, *args, **kwargs)


@contextlib.contextmanager
def _one_library_thread() -> Iterator[None]:
    """Idle BLAS and OpenMP threads would spin on the cores that we need.

    The OpenMP in GPy 1.13 also hangs in the children of ``optimize_restarts``.
    """
    with one_blas_thread(), one_openmp_thread():
        yield


@contextlib.contextmanager
def _no_row_gradients() -> Iterator[None]:
    token = usual_gradients.set(USUAL_GRADIENTS - ROW_GRADIENTS)
    try:
        yield
    finally:
        usual_gradients.reset(token)


_CONTEXTS = {
    "optimize": _one_library_thread,
    "optimize_restarts": _one_library_thread,
    "_update_gradients": _no_row_gradients,
}


def accelerate(gpy_model_or_kernel: _Target, backend: str = "auto") -> _Target:
    """Make a GPy model or kernel compute its psi-statistics with psistats. Returns it.

    Sums and products are taken over whole. A later ``+`` or ``*`` builds a new kernel, which needs
    accelerating in turn. While the model is optimised, BLAS and OpenMP are held to one thread.
    """
    target: Any = gpy_model_or_kernel
    kernels = kernels_of(target)
    if not kernels:
        raise TypeError(
            f"accelerate takes a GPy model or kernel, and found no GPy kernel in this "
            f"{type_name(target)}. psistats' own kernels and models need no accelerating"
        )
    backends.check_name(backend)
    if backend != "auto":
        backends.load(backend)  # fails before anything is changed
    for kernel in kernels:
        install(kernel, PSICOMP(backend))
    root = target._highest_parent_
    if hasattr(root, "optimize") and _has_uncertain_inputs(root):
        for name in ("optimize", "optimize_restarts"):
            setattr(root, name, FitMethod(root, name))
        if _never_moves_inputs(root):
            root._update_gradients = FitMethod(root, "_update_gradients")
    root.trigger_update()
    return gpy_model_or_kernel


def kernels_of(target: Any) -> list[Any]:
    """Every GPy kernel in a model or kernel, parts included."""
    gpy, found = gpy_kernels(), []
    if gpy and hasattr(target, "traverse") and not isinstance(target, type):
        target.traverse(lambda part: found.append(part) if isinstance(part, gpy.Kern) else None)
    return found


def install(kernel: Any, psicomp: Any) -> None:
    """Route all of one GPy kernel's expectations through ``psicomp``."""
    kernel.psicomp = psicomp
    kernel.useGPU = False  # or GPy swaps its own psicomp back in when the kernel is pickled
    if hasattr(kernel, "_exact_psicomp"):
        kernel._exact_psicomp = False  # or a sum combines its parts' statistics itself
    kernel.cache.reset()


def _has_uncertain_inputs(model: "Model") -> bool:
    """At certain inputs BLAS does all the work of a fit, and should keep its threads."""
    return any(map(is_distribution, vars(model).values()))


def _never_moves_inputs(model: "Model") -> bool:
    """Whether it is GPy's sparse GP with uncertain inputs that are data, and not parameters."""
    usual = sys.modules["GPy.core"].SparseGP._update_gradients
    is_usual = getattr(type(model), "_update_gradients", None) is usual
    return is_usual and is_distribution(model.X) and not model.X.has_parent()
