"""The short cut for a few rows, in which one native call does all of a prediction or its adjoint.

It is the route `by_expansion`, with the algebra around it in ``kernels/cpu/moments/step.hpp``.
That mirrors the check of a covariance in `psistats.inputs`, the outputs' transform and the quick
test of `routes`, and the adding up in `moments`. Whatever is in doubt goes back to those.
"""

from psistats.backends.moments import RbfEnsemble
from psistats.prediction import by_expansion
from psistats.prediction.parts import Request
from psistats.rows import Rows

# This bounds the joint covariances of inputs and outputs in all rows, so one block holds them.
_MOST_ENTRIES = 2**14


def native_step(request: Request, rows: Rows) -> RbfEnsemble | None:
    """Returns the GPs in the native code's form, if the short cut applies."""
    ensemble, count = request.ensemble, len(rows.mean)
    if not 0 < count * (ensemble.outputs + ensemble.columns) ** 2 <= _MOST_ENTRIES:
        return None
    if not rows.variance.flags.c_contiguous:  # as when a model repeats a 0 for certain inputs
        return None
    if request.engine.options.settings.memory_limit or not by_expansion.serves(request, rows):
        return None
    return by_expansion.as_native(ensemble) if by_expansion.is_cheapest(request, rows) else None
