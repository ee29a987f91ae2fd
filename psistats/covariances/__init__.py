"""Covariance functions: `base` says what a kernel is, and `kernels` has one class for each."""
