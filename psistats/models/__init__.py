"""Sparse Gaussian-process models on paramz, streamed over rows and shared among MPI ranks."""

try:
    import paramz  # noqa: F401
except ImportError as error:
    raise ImportError("psistats.models needs paramz: pip install paramz") from error

from psistats.errors import FitWarning, JitterWarning
from psistats.models.gplvm import SSGPLVM, BayesianGPLVM
from psistats.models.loading import load
from psistats.models.regression import SparseGPRegression

__all__ = ["SSGPLVM", "BayesianGPLVM", "FitWarning", "JitterWarning", "SparseGPRegression", "load"]
