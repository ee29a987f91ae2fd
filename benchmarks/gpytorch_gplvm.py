"""A minibatch GPLVM in GPyTorch, as fast as we could make it.

It starts where our model does, and works in float32. The outputs share the kernel and the inducing
points, a step touches only its batch's rows, and the rates fall over the second half of the time.
"""

import time
from typing import NamedTuple

import gpytorch
import torch
from gpytorch import variational

from psistats.models.adapter.changes import one_change

_VARIANCE_RATE = 0.1


class Setting(NamedTuple):
    batch_size: int
    rate: float  # Adam's, for the kernel, the noise and Z
    mean_rate: float
    natural_rate: float  # for the inducing variables, where Adam does worse
    first_variance: float  # of the latent points


# From a search of about thirty, for short fits and for long ones.
SETTINGS = (
    Setting(500, 0.2, 0.1, 0.3, 0.1),
    Setting(500, 0.2, 0.02, 0.3, 0.03),
    Setting(500, 0.1, 0.01, 0.2, 0.005),
)


class Process(gpytorch.models.ApproximateGP):
    def __init__(self, start):
        outputs = torch.Size(start.Y.shape[1:])
        inducing = variational.NaturalVariationalDistribution(len(start.Z), batch_shape=outputs)
        super().__init__(variational.VariationalStrategy(self, tensor(start.Z), inducing))
        self.kernel = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.RBFKernel(ard_num_dims=start.Z.shape[1])
        )
        self.kernel.outputscale = float(start.kern.variance[0])
        self.kernel.base_kernel.lengthscale = tensor(start.kern.lengthscale)

    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(X.new_zeros(X.shape[:-1]), self.kernel(X))


def tensor(parameter):
    return torch.tensor(parameter.values, dtype=torch.float32)


def fit(model, seconds, setting):
    """Moves one of our models to what GPyTorch finds in that time."""
    torch.manual_seed(0)
    Y = torch.tensor(model.Y - model.Y.mean(axis=0), dtype=torch.float32)
    process = Process(model)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    likelihood.noise = float(model.likelihood.variance[0])
    means, log_variances = (
        torch.nn.Embedding.from_pretrained(first, freeze=False, sparse=True)
        for first in (
            tensor(model.X.mean),
            torch.full(model.X.mean.shape, setting.first_variance).log(),
        )
    )
    elbo = gpytorch.mlls.VariationalELBO(likelihood, process, num_data=len(Y))
    optimizers = [
        torch.optim.Adam([*process.hyperparameters(), *likelihood.parameters()], setting.rate),
        torch.optim.SparseAdam(means.parameters(), setting.mean_rate),
        torch.optim.SparseAdam(log_variances.parameters(), _VARIANCE_RATE),
        gpytorch.optim.NGD(process.variational_parameters(), len(Y), setting.natural_rate),
    ]
    began, batches = time.perf_counter(), []
    while (left := 1 - (time.perf_counter() - began) / seconds) > 0:
        batches = batches or list(torch.randperm(len(Y)).split(setting.batch_size))
        batch = batches.pop()
        mean, log_variance = means(batch), log_variances(batch)
        X = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        (divergence / len(batch) - elbo(process(X), Y[batch].T).sum()).backward()
        for optimizer in optimizers:
            group = optimizer.param_groups[0]
            group["lr"] = group.setdefault("first_lr", group["lr"]) * min(1, 2 * left)
            optimizer.step()
            optimizer.zero_grad()

    with torch.no_grad(), one_change(model):
        model.X.mean[:] = means.weight.numpy()
        model.X.variance[:] = log_variances.weight.exp().numpy()
        model.Z[:] = process.variational_strategy.inducing_points.numpy()
        model.kern.variance[:] = process.kernel.outputscale.item()
        model.kern.lengthscale[:] = process.kernel.base_kernel.lengthscale.numpy()[0]
        model.likelihood.variance[:] = likelihood.noise.item()


def bounds_after(seconds, build, settings=SETTINGS):
    """Our collapsed bound for a row at GPyTorch's parameters, which is never below its own."""
    bounds = {}
    for setting in settings:
        fit(model := build(), seconds, setting)
        bounds[str(setting)] = model.log_likelihood() / len(model.Y)
    return bounds
