"""``optimize`` and ``optimize_restarts``: they connect a model to the optimisers."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_count, as_shaped
from psistats.errors import type_name, warn
from psistats.models.adapter.constraints import Positive, for_optimizers
from psistats.models.adapter.model import ParamzModel
from psistats.models.adapter.runs import ParamzOptimizer, Run, record
from psistats.models.data.arguments import read_number
from psistats.models.optimize.diagnosis import diagnose
from psistats.models.optimize.fit import Fit, Hooks
from psistats.models.optimize.schedule import choose_optimizers, default_batch_size, name_of
from psistats.models.optimize.svi import Svi
from psistats.models.starts.restart import fresh_parameters
from psistats.system.machine import one_blas_thread

Path = str | os.PathLike[str]
_OBJECTIVE_METHODS = (
    *("parameters_changed", "log_likelihood", "objective_function", "objective_function_gradients"),
)


class Progress(NamedTuple):
    """What a fit's ``callback`` is given."""

    model: "Trainable"
    iteration: int  # or pass, counted from 1
    bound: float
    seconds: float


class _Result(NamedTuple):
    run: Run
    is_settled: bool


class Trainable(ParamzModel):
    """A model that can be fitted."""

    _seed: int  # Minibatches and restarts take their random numbers from it.

    def optimize(
        self,
        optimizer: Any = None,
        start: ArrayLike | None = None,
        messages: bool = False,
        max_iters: int | None = None,
        *,
        tol: float | None = None,
        callback: Callable[[Progress], Any] | None = None,
        checkpoint: Path | None = None,
        checkpoint_every: float = 60.0,
        **options: Any,
    ) -> Run:
        """Maximise the bound, and return the run, whose ``status`` says how it ended.

        Parameters
        ----------
        optimizer
            "minibatch", with the option ``batch_size``; "lbfgsb", with the options ``gtol`` and
            ``bfgs_factor``; or another of paramz's. The default chooses by the number of rows.
        start
            First values, laid out as ``optimizer_array``.
        messages
            Whether to show progress.
        max_iters
            The most iterations, where a pass of minibatches over the rows counts as one.
        tol
            The fit has converged once it gains less than this many nats for each observed value
            of Y in 10 iterations, or in 100 minibatches, and no latent dimension is switching off.
        callback
            Called after each iteration with the fields ``model``, ``iteration``, ``bound`` and
            ``seconds`` in one argument. A true result ends the fit. With minibatches it costs an
            evaluation on all rows for each pass.
        checkpoint, checkpoint_every
            Where the model is saved at the start and at the end, and every so many seconds.

        After Ctrl-C or an error, the model and the checkpoint hold the best parameters so far.
        Minibatches compare the start, the end, and the parameters at each callback and checkpoint.
        """
        result = self._fit(
            optimizer,
            start,
            messages,
            max_iters,
            tol,
            callback,
            checkpoint,
            checkpoint_every,
            **options,
        )
        self.optimization_runs.append(result.run)
        self._diagnose(result)
        return result.run

    def optimize_restarts(
        self,
        num_restarts: int = 10,
        robust: bool = False,
        verbose: bool = True,
        parallel: bool = False,
        num_processes: int | None = None,
        **kwargs: Any,
    ) -> list[Run]:
        """Fit from here and then from other starts, and return ``optimization_runs``.

        With ``robust``, a run that raises is passed over. With ``parallel``, the runs are shared
        among ``num_processes``. Other arguments go to `optimize`. The model and the ``checkpoint``
        end at the best run. After Ctrl-C or an error they hold the best parameters so far.
        """
        if parallel and self._ranks.size > 1:
            raise ValueError("parallel=True does not work across ranks")
        self._bring_up_to_date()
        checkpoint = kwargs.pop("checkpoint", None) if parallel else kwargs.get("checkpoint")
        earlier = len(self.optimization_runs)
        draws = [earlier + number if number else None for number in range(num_restarts)]
        try:
            workers = multiprocessing.Pool(num_processes) if parallel else contextlib.nullcontext()
            with workers as pool, self._together():
                twin = self.copy() if pool else self  # A pool pickles it while this one changes.
                jobs = [functools.partial(twin._restart, draw, kwargs) for draw in draws]
                outcomes: Any = [pool.apply_async(job).get if pool else job for job in jobs]
                best = self._keep_best(outcomes, robust, verbose and self._ranks.rank == 0)
        finally:
            if checkpoint is not None:
                self.save(checkpoint)
        if best:
            self._diagnose(best)
        return self.optimization_runs

    def _fit(
        self,
        optimizer: Any = None,
        start: ArrayLike | None = None,
        messages: bool = False,
        max_iters: int | None = None,
        tol: float | None = None,
        callback: Callable[[Progress], Any] | None = None,
        checkpoint: Path | None = None,
        checkpoint_every: float = 60.0,
        **options: Any,
    ) -> _Result:
        with one_blas_thread(), self._together():
            if callback is not None and not callable(callback):
                raise TypeError(f"callback is of type {type_name(callback)}; expected a function")
            iterations = None if max_iters is None else as_count("max_iters", max_iters)
            every = read_number("checkpoint_every", checkpoint_every, "finite and non-negative")
            tol = None if tol is None else read_number("tol", tol, "finite and non-negative")
            self._bring_up_to_date()
            data, stream = self._elbo.data, [self._seed, len(self.optimization_runs)]
            if type(optimizer) is Run:  # The record of one of our fits asks for another like it.
                optimizer, iterations = name_of(optimizer.opt_name), optimizer.max_iters
            optimizers = choose_optimizers(
                optimizer or self.preferred_optimizer,
                iterations,
                options,
                rows=data.total_rows,
                latent_size=int(data.total(self._evaluation().parameters.local_size)),
                batch_size=batch_size_of(self) if self._elbo.latent.has_independent_rows else None,
                generator=np.random.default_rng([*stream, self._ranks.rank]),
                other=ParamzOptimizer,
            )
            if self._ranks.size > 1 and isinstance(optimizers[0], ParamzOptimizer):
                raise ValueError("only the optimizers 'lbfgsb' and 'minibatch' work across ranks")
            names = [each.name for each in optimizers]
            self._ranks.require_same(
                "the optimizer, max_iters, tol, the options, and having start or checkpoint",
                (names, iterations, tol, options, start is None, checkpoint is None),
            )
            self._begin(start, checkpoint)
            # A faster objective is of no use to minibatches, or if a callback needs the model's.
            full = [each for each in optimizers if not (isinstance(each, Svi) or callback)]
            exact_iterations = sum(each.max_iters for each in full)
            fit = self._new_fit(callback, checkpoint, messages, every, tol, exact_iterations)
            last, ending = fit.run(optimizers)
            return _Result(record(fit, last, ending, self.objective_function()), ending.is_settled)

    def _begin(self, start: ArrayLike | None, checkpoint: Path | None) -> None:
        """Moves to the start. A fit that cannot begin leaves the model as it was."""
        before = self._evaluation()
        try:
            with self._together():
                if start is not None:
                    self.optimizer_array = as_shaped("start", start, P=(self._size_transformed(),))
                    if Positive().is_clipped(self.param_array[self.constraints[Positive()]]):
                        raise ValueError(
                            "start overflows: it is laid out as optimizer_array, which holds the "
                            "logarithm of each positive parameter"
                        )
                if checkpoint is not None:  # A path that cannot be written should say so at once.
                    self.save(checkpoint)
        except BaseException:
            if self._evaluation() is not before:
                self._write(before)
            raise

    def _new_fit(
        self,
        callback: Any,
        checkpoint: Path | None,
        messages: bool,
        checkpoint_every: float,
        tol: float | None,
        exact_iterations: int,
    ) -> Fit:
        def constraint_sizes() -> dict[Any, int]:
            return {key: len(places) for key, places in self.constraints.items()}

        def report(iteration: int, seconds: float) -> bool:
            written, constraints = self._evaluation().parameters.flat, constraint_sizes()
            wants_stop = callback(Progress(self, iteration, self.log_likelihood(), seconds))
            has_moved = not np.array_equal(written, self._evaluation().parameters.flat)
            if has_moved or constraints != constraint_sizes():
                warn("the fit ignores its callback's changes to the model", UserWarning)
            return bool(wants_stop)

        save = None if checkpoint is None else functools.partial(self.save, checkpoint)
        first = self._evaluation()
        hooks = Hooks(self._elbo.value_and_grad, self._write, save, callback and report)
        methods = (getattr(getattr(self, name), "__func__", None) for name in _OBJECTIVE_METHODS)
        if list(methods) != [vars(ParamzModel)[name] for name in _OBJECTIVE_METHODS]:
            # The user has changed the objective, so each evaluation must pass through the model.
            first = self._as_reported(first.parameters)
            hooks = hooks._replace(
                evaluate=self._as_reported, write=lambda found: self._move_to(found.parameters)
            )
        elif (
            faster := self._elbo.for_a_fit(first.parameters, exact_iterations, tol)
        ) is not self._elbo:
            hooks = hooks._replace(
                evaluate=faster.value_and_grad, write=lambda found: self._move_to(found.parameters)
            )
        constraints = for_optimizers(self, first.parameters)
        return Fit(first, constraints, hooks, messages, checkpoint_every, tol)

    def _restart(self, draw: int | None, options: dict[str, Any]) -> tuple[_Result, Array]:
        """Fits from the fresh start with this number, if any. It also returns the final values."""
        if draw is not None:
            old, size = self._evaluation().parameters, self._ranks.size
            # Minibatches take the streams of random numbers that are below the number of ranks.
            streams = size + 1 + self._ranks.rank, size
            own, shared = (np.random.default_rng([self._seed, draw, each]) for each in streams)
            self._move_to(fresh_parameters(self._elbo, old, for_optimizers(self, old), own, shared))
        return self._fit(**options), self._evaluation().parameters.flat

    def _keep_best(
        self, outcomes: list[Callable[[], tuple[_Result, Array]]], robust: bool, verbose: bool
    ) -> _Result | None:
        best, best_result = (before := self._evaluation()), None
        try:
            for number, outcome in enumerate(outcomes, 1):
                try:
                    result, values = outcome()
                except Exception:
                    if not robust:
                        raise
                    print(f"Warning - optimization restart {number}/{len(outcomes)} failed")
                    continue
                self.optimization_runs.append(result.run)
                if best_result is None or result.run.f_opt < best_result.run.f_opt:
                    if values is not self._evaluation().parameters.flat:  # A worker found them.
                        self._move_to(before.parameters.with_flat(values))
                    best, best_result = self._evaluation(), result
                if verbose:
                    print(f"Optimization restart {number}/{len(outcomes)}, f = {result.run.f_opt}")
        except BaseException:  # A run that was cut short has left its own best in the model.
            best = max(before, best, self._evaluation(), key=lambda each: each.value)
            raise
        finally:
            self._write(best)
        return best_result

    def _diagnose(self, result: _Result) -> None:
        if result.is_settled:
            with self._together():
                diagnose(self._evaluation())

    def _bring_up_to_date(self) -> None:
        if not self.update_model():
            self.update_model(True)
        self._evaluate_direct_writes()


def batch_size_of(model: Trainable) -> int:
    """The rows of the model's minibatches, unless the user names another number."""
    return default_batch_size(model._evaluation())
