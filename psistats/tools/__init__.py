"""Instruments: the gradient check, the benchmark suite, the profiler and the tuner."""
