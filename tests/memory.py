"""Measures the memory that a call takes."""

import tracemalloc


def traced(function):
    """The result or the MemoryError, and the most bytes that were taken on the way."""
    tracemalloc.start()
    try:
        try:
            result = function()
        except MemoryError as error:
            result = error
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
