"""Sparse Gaussian-process models on paramz, streamed over rows and shared among MPI ranks."""

from psistats.errors import FitWarning, JitterWarning
from psistats.models.base import load
from psistats.models.gplvm import SSGPLVM, BayesianGPLVM
from psistats.models.regression import SparseGPRegression

__all__ = ["SSGPLVM", "BayesianGPLVM", "FitWarning", "JitterWarning", "SparseGPRegression", "load"]
