"""The GPU backends: one set of CUDA sources and launch logic, with an adapter for each library."""
