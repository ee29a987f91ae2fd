"""Fast, accurate psi-statistics of Gaussian processes, and their gradients.

The names in ``__all__`` are the public interface, with those that `psistats.models`,
`psistats.sklearn`, `psistats.torch`, `psistats.jax` and `psistats.backends` export. Other modules
are internal.
"""

from psistats import gpytorch as _gpytorch  # noqa: F401  It registers its reader.
from psistats.backends import available_backends
from psistats.covariances.kernels import (
    RBF,
    Bias,
    Linear,
    Matern32,
    Matern52,
    RatQuad,
    StdPeriodic,
    White,
)
from psistats.errors import ApproximationWarning, BackendError, FallbackWarning
from psistats.gpy.accelerate import accelerate
from psistats.gpy.constructors import (
    PSICOMP_GH,
    PSICOMP_RBF,
    PSICOMP_RBF_GPU,
    PSICOMP_SSRBF_GPU,
    PSICOMP_Linear,
)
from psistats.inputs import FullGaussian, Gaussian, SpikeAndSlab, Uniform
from psistats.integrals import integrate, sobol_indices
from psistats.prediction import Posterior, predict
from psistats.psicomp import (
    PSICOMP,
    cross_psi2,
    psi1,
    psi_covariance,
    psicomputations,
    psiDerivativecomputations,
)
from psistats.tools.choices import TuningChoices
from psistats.tools.gradcheck import checkgrad
from psistats.tools.profiler import profile
from psistats.tools.suite import make_suite
from psistats.tools.tuner import tune

__version__ = "0.3.0"

__all__ = [
    "PSICOMP",
    "PSICOMP_GH",
    "PSICOMP_RBF",
    "PSICOMP_RBF_GPU",
    "PSICOMP_SSRBF_GPU",
    "RBF",
    "ApproximationWarning",
    "BackendError",
    "Bias",
    "FallbackWarning",
    "FullGaussian",
    "Gaussian",
    "Linear",
    "Matern32",
    "Matern52",
    "PSICOMP_Linear",
    "Posterior",
    "RatQuad",
    "SpikeAndSlab",
    "StdPeriodic",
    "TuningChoices",
    "Uniform",
    "White",
    "accelerate",
    "available_backends",
    "checkgrad",
    "cross_psi2",
    "integrate",
    "make_suite",
    "predict",
    "profile",
    "psi1",
    "psiDerivativecomputations",
    "psi_covariance",
    "psicomputations",
    "sobol_indices",
    "tune",
]
