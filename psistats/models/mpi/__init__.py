"""Shares the rows of a model among MPI ranks."""
