"""Prediction at uncertain inputs. Pickles name `Posterior` and `Prediction` here.

At a certain input x a GP f has a mean m(x) and a variance v(x), which `process` defines. For a
random x, the laws of total expectation and total variance give

    E f = E m(x)        cov(f) = cov(m(x)) + diag(E v(x))        cov(x, f) = cov(x, m(x))

Three routes compute these, in the common form of `parts`: `by_statistics` from psi-statistics,
`by_expansion` from a better conditioned form of them, and `by_quadrature` from m and v at nodes.
`routes` chooses one for each row, and `moments` is the entry point, which adds the parts up.
Our models build a `process.Process` themselves. `Posterior` builds one for any other GP.
"""

from psistats.prediction.moments import Prediction, predict
from psistats.prediction.posterior import Posterior

__all__ = ["Posterior", "Prediction", "predict"]
