"""All knowledge of GPyTorch and BoTorch. It imports neither: whoever holds a model has done that."""

from psistats import foreign
from psistats.gpytorch import models

foreign.register("posterior", models.read_model)
