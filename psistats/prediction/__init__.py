"""Prediction at uncertain inputs. Pickles name `Posterior` and `Prediction` here."""

from psistats.prediction.moments import Prediction, predict
from psistats.prediction.posterior import Posterior

__all__ = ["Posterior", "Prediction", "predict"]
