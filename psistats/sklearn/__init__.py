"""The Bayesian GPLVM as a scikit-learn transformer."""

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise ImportError('psistats.sklearn needs: pip install "scikit-learn>=1.6" paramz') from error

from psistats.sklearn.estimator import GPLVM

__all__ = ["GPLVM"]
