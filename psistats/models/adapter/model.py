"""A paramz model around an `Objective`: each change is evaluated, and then accepted or undone."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paramz
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_shaped
from psistats.arrays.labels import Names
from psistats.errors import JitterWarning, warn
from psistats.models.adapter.changes import Branch, Part, one_change
from psistats.models.adapter.constraints import for_optimizers, set_constraints
from psistats.models.adapter.parts import LatentSpace, Marginals, rows_of, values_in
from psistats.models.dynamics.prior import TimeLatent
from psistats.models.inference.objective import Evaluation, Objective
from psistats.models.inference.parameters import Parameters
from psistats.models.optimize.gradient_check import GradientCheck
from psistats.system.machine import one_blas_thread


class ParamzModel(Branch, paramz.Model):
    """A model whose ``parts`` hold the `Parameters` of the objective ``elbo``, in their order."""

    _accepted: Evaluation | None = None  # the last evaluation, to which a refused change goes back
    _kept_constraints: dict[Any, Any] | None = None  # as they were when updates were turned off
    _ready: Evaluation | None = None  # an evaluation of the next change that is at hand already

    def __init__(self, name: str, elbo: Objective, parts: Sequence[Part]) -> None:
        super().__init__(name)
        self._elbo, self._ranks = elbo, elbo.data.ranks
        rows = rows_of(parts[0]) if isinstance(parts[0], LatentSpace) else None
        # Users may rename the parts, and link further ones after them.
        has_times = isinstance(elbo.latent, TimeLatent)
        roles = ["X"] * bool(rows) + ["Z", "kern", "likelihood"]
        if rows and has_times:
            roles = ["sites", *roles[1:], "dynamics"]
            self.__dict__["X"] = Marginals(rows.mean.shape)
        self.__dict__.update(zip(roles, parts, strict=False))
        self.link_parameters(*parts)
        of_rows = {name: array.shape for name, array in rows.arrays().items()} if rows else {}
        sizes = {"theta": (self.kern.size,), "noise": (self.likelihood.size,)}
        self._shapes = {**of_rows, "Z": self.Z.shape, **sizes}
        if has_times:
            self._shapes["dynamics"] = len(self.dynamics.parameters), self.X.shape[1]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "X" and isinstance(self.__dict__.get("X"), Marginals):
            self.X[...] = value  # This refuses.
        super().__setattr__(name, value)

    def log_likelihood(self) -> float:
        """The lower bound on the log marginal likelihood of the rows on all ranks."""
        return self._evaluation().value

    def objective_function(self) -> float:
        """Minus `log_likelihood`."""
        return -self.log_likelihood()

    def objective_function_gradients(self) -> Array:
        """Minus ``gradient``, laid out as ``param_array``."""
        self._evaluation()
        return -self.gradient

    def parameters_changed(self) -> None:
        """Evaluate the bound and every ``gradient``, or undo the change and raise.

        paramz calls this after each change.
        """
        try:
            ready, self._ready = self._ready, None
            evaluation = ready or self._evaluate()
            assert evaluation.gradients is not None
            self.param_array[:] = evaluation.parameters.flat  # It may lack a write to `values`.
            self.gradient[:] = evaluation.gradients.flat
            self._accepted, self._kept_constraints = evaluation.without_gradients(), None
            if isinstance(X := getattr(self, "X", None), Marginals):
                X.refill(self._elbo.latent.marginals(evaluation.parameters))
        except BaseException:
            self._undo_changes()
            raise
        if not self.update_model():
            self._keep_constraints()

    def randomize(self, *args: Any, **kwargs: Any) -> None:
        """Draw all free parameters at random, as paramz does. Ranks take rank 0's shared ones.

        Time scales are kept, since a draw would know nothing of their unit.
        """
        with one_change(self), self._together():
            before = self._present_parameters().dynamics
            super().randomize(*args, **kwargs)
            drawn = Parameters(self.param_array, self._shapes)
            if drawn.dynamics is not None and before is not None:
                drawn.dynamics[0] = before[0]
            drawn.shared[:] = self._ranks.first(drawn.shared)
            self.trigger_update()

    @property
    def optimizer_array(self) -> Array:
        """The free parameters, as the optimiser sees them."""
        return super().optimizer_array

    @optimizer_array.setter
    def optimizer_array(self, values: ArrayLike) -> None:
        # paramz would repeat or drop values to fit.
        checked = as_shaped("optimizer_array", values, P=(self._size_transformed(),))
        paramz.Model.optimizer_array.fset(self, checked)

    def _present_parameters(self) -> Parameters:
        """A copy of the values as they are now, whether or not they have been evaluated."""
        return Parameters(values_in(self), self._shapes)

    def _evaluation(self) -> Evaluation:
        """The last accepted evaluation. It has no gradients, which are in ``gradient``."""
        if self._accepted is None:
            self.parameters_changed()
        assert self._accepted is not None
        return self._accepted

    def _evaluate_direct_writes(self) -> None:
        """Evaluates what paramz was not told of: writes to ``values`` or to ``param_array``."""
        accepted, present = self._evaluation().parameters.flat, self._present_parameters()
        if len(accepted) == len(present.flat):
            np.copyto(present.flat, self.param_array, where=self.param_array != accepted)
        else:
            self._accepted = None  # A parameter has been linked since.
        if not all(self._ranks.collect(np.array_equal(accepted, present.flat))):
            self.param_array[:] = present.flat
            self._spread_values()
            self.parameters_changed()

    def _evaluate(self) -> Evaluation:
        parameters = self._present_parameters()
        with one_blas_thread(), self._together():
            if self._ranks.size > 1:  # Unlike processors may round a transformation differently.
                theirs = self._ranks.first(parameters.shared)
                if not np.allclose(parameters.shared, theirs, 1e-12, 0, equal_nan=True):
                    raise ValueError(
                        "Z, the kernel or the noise differs from rank 0's. "
                        "Give every rank the same values, and make each change on all of them"
                    )
            evaluation = self._elbo.value_and_grad(parameters)
            if (jitter := evaluation.posterior.factor.jitter).added:
                warn(
                    f"Kuu is too near singular for jitter={jitter.base:g}, so {jitter.added:.3g} "
                    "was added to it. The result is still a lower bound; see model.added_jitter",
                    JitterWarning,
                )
        return evaluation

    def _write(self, evaluation: Evaluation) -> None:
        """Puts an evaluation into the model, and repeats it only if its gradients were dropped.

        The model keeps the new parameters even if that fails.
        """
        self._accepted = evaluation.without_gradients()
        self._ready = evaluation if evaluation.gradients else None
        self._move_to(evaluation.parameters)

    def _move_to(self, parameters: Parameters) -> None:
        self.param_array[:] = parameters.flat
        self.trigger_update()

    def _as_reported(self, parameters: Parameters, wanted: Any = None) -> Evaluation:
        """Evaluates through the public methods, to which a subclass may have added terms."""
        self._move_to(parameters)
        gradients = parameters.with_flat(-self.objective_function_gradients())
        return replace(self._evaluation(), value=-self.objective_function(), gradients=gradients)

    def _checkgrad(
        self,
        target: Part | None = None,
        verbose: bool = False,
        step: float = 1e-6,
        tolerance: float = 1e-3,
        df_tolerance: float = 0.0,
    ) -> bool:
        """paramz's ``checkgrad`` calls this. With ``verbose`` each entry is checked on its own."""
        if verbose and self._ranks.size > 1:
            raise ValueError("checkgrad(verbose=True) does not work across ranks")
        if not self.update_model():
            raise ValueError("checkgrad needs updates on; call update_model(True) first")
        chosen = self._raveled_index_for_transformed(self if target is None else target)
        start = self._as_reported(self._present_parameters())
        check = GradientCheck(self._as_reported, start, for_optimizers(self, start.parameters))
        try:
            if not verbose:
                return check.agrees(chosen, step, tolerance)
            names, agree = self.parameter_names_flat(), True
            print(f"{'analytic':>14} {'numeric':>14}  verdict  name")
            for index in chosen:
                found = check.entry(index, step, tolerance)
                verdict, agree = "agrees" if found.agrees else "DIFFERS", agree and found.agrees
                numbers = f"{-found.analytic:14.6g} {-found.numeric:14.6g}"
                print(f"{numbers}  {verdict:7}  {names[index]}")
            return agree
        finally:
            self._move_to(start.parameters)

    def _keep_constraints(self) -> None:
        self._kept_constraints = dict(self.constraints.items())

    def _undo_changes(self) -> None:
        """Goes back to the last accepted evaluation, whose gradient is still in place."""
        if not self._accepted:
            return
        self.param_array[:] = self._accepted.parameters.flat
        self._spread_values()
        self.traverse(lambda part: setattr(part, "_optimizer_copy_transformed", False))
        if self._kept_constraints is not None:
            set_constraints(self, self._kept_constraints)
        if self.update_model():
            self._kept_constraints = None

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return self._ranks.together()

    def _column_names(self, parameter: str) -> Names:
        return self._elbo.column_names if parameter == "Z" else self._elbo.latent.names
