"""Speed and memory, measured side by side with peers. See docs/benchmarks.rst."""
