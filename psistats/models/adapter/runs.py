"""paramz's own optimisers, and the record of a fit, which has the form of one."""

import datetime
from typing import Any

from paramz.optimization import Optimizer as Run
from paramz.optimization import get_optimizer

from psistats.models.optimize.fit import Ending, Fit, Optimizer
from psistats.models.optimize.full_batch import Loss, ending_of

__all__ = ["ParamzOptimizer", "Run", "record"]


class ParamzOptimizer:
    """One of paramz's, by name or as an object. Each gain in the bound counts as an iteration."""

    unit = "iterations"

    def __init__(self, choice: Any, max_iters: int, options: dict[str, Any]) -> None:
        try:
            is_given = isinstance(choice, Run)
            self.run = choice if is_given else get_optimizer(choice)(max_iters=max_iters, **options)
        except KeyError:
            raise ValueError(
                f"optimizer is {choice!r}; expected 'lbfgsb', 'minibatch', or another of paramz's "
                "such as 'scg'"
            ) from None
        self.name, self.max_iters = self.run.opt_name, self.run.max_iters

    def maximize(self, fit: Fit) -> Ending:
        loss = Loss(fit, on_gain=fit.end_exact_iteration)
        x = fit.constraints.to_free(fit.best.parameters)
        self.run.run(x, f_fp=loss, f=lambda x: loss(x)[0], fp=lambda x: loss(x)[1])
        ending = ending_of(str(self.run.status), fit)
        # These optimisers may take a failed evaluation for convergence.
        return ending._replace(status="Stopped") if fit.failures else ending


def record(fit: Fit, last: Optimizer, ending: Ending, loss: float) -> Run:
    """What ``optimize`` returns, for a fit whose ``last`` optimiser had this ending."""
    run = last.run if isinstance(last, ParamzOptimizer) else Run(max_iters=last.max_iters)
    run.opt_name, run.status = last.name, ending.status
    run.x_opt, run.f_opt = fit.constraints.to_free(fit.best.parameters), loss
    run.iterations, run.funct_eval, run.failures = fit.iterations, fit.evaluations, fit.failures
    run.time = str(datetime.timedelta(seconds=fit.seconds))
    return run
