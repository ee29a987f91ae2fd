"""Presents the parameters through paramz. No other folder imports that library."""

try:
    import paramz  # noqa: F401
except ImportError as error:
    raise ImportError("psistats.models needs paramz: pip install paramz") from error
