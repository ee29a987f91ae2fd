"""The package's own errors and warnings, and where in the user's code they point."""

import sys
import warnings
from types import FrameType

_LIBRARIES = {"psistats", "GPy", "paramz", "decorator", "scipy", "contextlib", "torch", "jax"}


class BackendError(RuntimeError):
    """A backend cannot do what was asked. The message gives the reason and the remedy."""


class FallbackWarning(RuntimeWarning):
    """Something slower is standing in for what was wanted."""


class ApproximationWarning(RuntimeWarning):
    """Quadrature is used, a mixture misses its tolerance, or a prediction may be inaccurate."""


class JitterWarning(RuntimeWarning):
    """Kuu needed more on its diagonal than a model's ``jitter``."""


class FitWarning(RuntimeWarning):
    """A fit explains nothing, is ruled by outliers, or has too few inducing points."""


class ParameterError(ValueError):
    """A model's parameter is outside its range. A fit takes that for a step that was too long."""


class MemoryLimitError(MemoryError):
    """No blocking of the work fits ``memory_limit``."""

    def __init__(self, limit: int, least: int) -> None:
        super().__init__(limit, least)
        self.limit, self.least = limit, least

    def __str__(self) -> str:
        return (
            f"memory_limit={self.limit} cannot be met: "
            f"the least that works for this problem is memory_limit={self.least}"
        )


def type_name(value: object) -> str:
    """Names the value's type with its package, since many libraries have an ``RBF`` too."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{kind.__name__} (from {package})"


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame of the user's own code, and how many calls up it is."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the user's code."""
    warnings.warn(message, category, stacklevel=user_frame()[1])
