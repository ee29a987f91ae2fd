"""Covariance functions, and how their expectations lower to a backend's primitive.

`kernels` holds what users write and `foreign` reads GPy's kernels. Both give a tree of `node.Node`,
which `closed_form` integrates exactly where it can, and `quadrature` where it cannot.
"""
