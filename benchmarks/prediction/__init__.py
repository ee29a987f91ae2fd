"""Benchmarks of what is computed from a fitted GP."""
