"""A fresh start for a restart: the first values of a new model, scattered at random."""

import numpy as np
from numpy.random import Generator

from psistats.models.inference.latent import with_covariates
from psistats.models.inference.objective import Objective
from psistats.models.inference.parameters import Parameters
from psistats.models.optimize.constraints import Constraints
from psistats.models.starts.first_values import FirstValues
from psistats.models.starts.scan import range_of_lengths

_MEAN_SCATTER = 0.3  # Latent means are scattered by this many of their prior's deviations.
_KERNEL_SCATTER = 0.5  # This is the deviation of the logarithm of each kernel parameter.


def fresh_parameters(
    objective: Objective, old: Parameters, allowed: Constraints, own: Generator, shared: Generator
) -> Parameters:
    """New values among those ``allowed``. ``own`` draws the rows, and ``shared`` the rest."""
    data, latent, new = objective.data, objective.latent, old.copy()
    first, rows = FirstValues(data, shared), latent.marginals(old)
    if latent.measured:
        rows, lengths = latent.measured, data.moments(latent.measured.mean, if_constant=1.0)[1]
    elif prior := latent.prior:
        on = None if rows.probability is None else np.full(rows.mean.shape, 0.5)
        rows, lengths = first.latent_points(prior, rows.mean.shape[1])
        draws = own.standard_normal(rows.mean.shape)
        rows.mean[...] += _MEAN_SCATTER * np.sqrt(prior.variance) * draws
        rows = rows._replace(probability=on)
    if new.rows and old.rows:
        new.rows.put(..., rows := allowed.project_rows(old.rows, rows))
    inputs = with_covariates(rows, data.side.covariates).mean
    new.Z[:] = allowed.project("Z", old.Z, first.inducing_points(inputs, len(old.Z)))

    centre, spread = data.moments(inputs, if_constant=1.0)
    places = objective.template.places
    kernel = objective.template.kernel.with_theta(old.theta[places])
    lengths = np.append(lengths, spread[len(lengths) :])
    shrinking = 1.0
    if latent.measured:  # Finer structure needs a shorter lengthscale, and leaves less noise.
        lengths *= (factor := np.exp(shared.uniform(*np.log(range_of_lengths(*old.Z.shape)))))
        shrinking = min(1.0, factor)
    new.noise[:] = allowed.project("noise", old.noise, shrinking * first.noise(len(old.noise) > 1))
    kernel.rescale(data.mean_square, lengths, centre**2 + spread**2)
    scatter = shared.lognormal(0, _KERNEL_SCATTER, len(places))
    new.theta[places] = kernel.flatten(len(spread))[1] * scatter
    new.theta[:] = allowed.project("theta", old.theta, new.theta)
    return new
