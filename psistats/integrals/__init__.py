"""The integral of a fitted GP over its inputs, and the decomposition of its variance.

Pickles name `Integral` and `SobolIndices` here.
"""

from psistats.integrals.integral import Integral, integrate
from psistats.integrals.sobol import SobolIndices, sobol_indices

__all__ = ["Integral", "SobolIndices", "integrate", "sobol_indices"]
