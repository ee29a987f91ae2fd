"""Sparse Gaussian-process models on paramz."""
