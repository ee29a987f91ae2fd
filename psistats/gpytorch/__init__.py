"""All knowledge of GPyTorch and BoTorch. It imports neither: whoever holds a model has."""

from psistats import foreign
from psistats.gpytorch import models

foreign.register("posterior", models.read_model)
