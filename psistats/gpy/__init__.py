"""All knowledge of GPy. It never imports GPy: whoever holds one of its objects has done that."""

from psistats import foreign
from psistats.gpy import inputs, kernels, posteriors

foreign.register("kernel", kernels.read_kernel)
foreign.register("inputs", inputs.read_inputs)
foreign.register("posterior", posteriors.read_model)
