"""GPyTorch's and BoTorch's models, against quadrature over their own predictions."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import psistats as ps
from tests.oracles import assert_all_close
from tests.prediction.moments import ALL, integrated

botorch = pytest.importorskip("botorch", reason="BoTorch is not installed; .ci/run tests it")
import gpytorch  # noqa: E402
import torch  # noqa: E402
from botorch import models  # noqa: E402
from botorch.models.transforms import input as inward  # noqa: E402
from botorch.models.transforms import outcome as outward  # noqa: E402
from gpytorch import kernels as K  # noqa: E402
from gpytorch import likelihoods, means, variational  # noqa: E402
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal  # noqa: E402

import psistats.torch as pt  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*no closed-form:psistats.ApproximationWarning"),
    pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning"),
]
RNG = np.random.default_rng(0)
X = torch.tensor(RNG.normal(size=(12, 2)))
Y = torch.sin(X @ torch.tensor(RNG.normal(size=(2, 3))))
Q = ps.Gaussian(RNG.normal(size=(2, 2)), [[0.05, 0.1], [0.2, 0.01]])
THREE = torch.Size([3])
WIDE = X * torch.tensor([10, 0.1]) + torch.tensor([50, -3])
WIDE_Q = ps.FullGaussian([[52, -3.05]], [[9, 0.05], [0.05, 1e-3]])

KERNELS = {
    "rbf": lambda **b: K.ScaleKernel(K.RBFKernel(ard_num_dims=2, **b), **b),
    "matern 5/2": lambda **b: K.ScaleKernel(K.MaternKernel(2.5, ard_num_dims=2, **b)),
    "matern 3/2": lambda **b: K.MaternKernel(1.5, **b),
    "matern 1/2": lambda **b: K.MaternKernel(0.5, **b),
    "rational quadratic": lambda **b: K.ScaleKernel(K.RQKernel(ard_num_dims=2, **b)),
    "periodic": lambda **b: K.PeriodicKernel(ard_num_dims=2, **b).initialize(period_length=4.0),
    "linear": lambda **b: K.LinearKernel(ard_num_dims=2, **b) + K.ConstantKernel(**b),
    "nested": lambda **b: K.ScaleKernel(
        K.ScaleKernel(K.RBFKernel(active_dims=[1], **b)) * K.RBFKernel(active_dims=[0])
        + K.LinearKernel(active_dims=[1], **b),
        **b,
    ),
}
# The grid itself converges slowly over a Matérn's kinks.
TOLERANCES = {
    "matern 5/2": 1e-4,
    "matern 3/2": 2e-4,
    "matern 1/2": 5e-3,
    "rational quadratic": 1e-4,
}


def shaken(model):
    """Moves every parameter off its default, as a fit would."""
    torch.manual_seed(0)
    for name, parameter in model.double().named_parameters():
        parameter.data += (
            (0.03 if "natural" in name else 0.2) * torch.randn_like(parameter).tril()
            if "chol" in name
            else 0.2 * torch.rand_like(parameter) * ("natural_mat" not in name)
        )
    for module in model.modules():
        if hasattr(module, "variational_params_initialized"):
            module.variational_params_initialized.fill_(1)
    return model


class Prior:
    def forward(self, x):
        prior = MultivariateNormal(self.any_mean(x), self.any_kernel(x))
        is_multitask = isinstance(self, Exact) and hasattr(self.likelihood, "num_tasks")
        return MultitaskMultivariateNormal.from_batch_mvn(prior) if is_multitask else prior


class Exact(Prior, gpytorch.models.ExactGP):
    def __init__(self, kernel, mean=None, likelihood=None, inputs=X, targets=Y[:, 0]):
        super().__init__(inputs, targets, likelihood or likelihoods.GaussianLikelihood())
        self.any_mean, self.any_kernel = mean or means.ConstantMean(), kernel


class Sparse(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, kernel, strategy="", q_u="Cholesky", batch=(), Z=X[:6], tasks=0):
        q_u = getattr(variational, f"{q_u}VariationalDistribution")(6, torch.Size(batch))
        strategy = getattr(variational, f"{strategy}VariationalStrategy")(
            self, Z.clone(), q_u, jitter_val=1e-3
        )
        if tasks:
            strategy = variational.IndependentMultitaskVariationalStrategy(strategy, tasks)
        super().__init__(strategy)
        self.any_mean, self.any_kernel = means.LinearMean(2, kernel.batch_shape), kernel


def own_prediction(model, with_noise):
    def predict(points):
        found = []
        for some in torch.tensor(points).split(200):
            with torch.no_grad():
                if hasattr(model, "posterior"):
                    output = model.posterior(some, observation_noise=with_noise)
                else:
                    output = model.eval()(some)
                    output = model.likelihood(output) if with_noise else output
                pair = torch.stack([output.mean, output.variance])
            is_by_row = hasattr(model, "posterior") or hasattr(output, "num_tasks")
            found.append(pair if is_by_row else pair.reshape(2, -1, len(some)).mT)
        return torch.cat(found, 1).numpy()

    return SimpleNamespace(predict=predict)


def check(model, q=Q, tolerance=1e-7, with_noise=True, references=None, degree=30):
    found = ps.predict(model, q, include_noise=with_noise, **ALL)
    assert model.training
    own = [own_prediction(each, with_noise) for each in references or [model]]
    assert_all_close(found, integrated(own, q, degree), tolerance)
    assert_all_close(ps.predict(model, q, include_noise=with_noise, **ALL), found, 0)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_in_a_batch_of_exact_gps(kernel):
    likelihood = likelihoods.GaussianLikelihood(batch_shape=THREE)
    model = Exact(
        KERNELS[kernel](batch_shape=THREE), means.LinearMean(2, THREE), likelihood, X, Y.T
    )
    check(shaken(model), tolerance=TOLERANCES.get(kernel, 1e-7))


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_between_normalize_and_standardize(kernel):
    model = models.SingleTaskGP(
        WIDE,
        100 * Y[:, :1] + 7,
        covar_module=KERNELS[kernel](),
        mean_module=means.LinearMean(2),
        input_transform=inward.Normalize(2),
    )
    model.likelihood.noise = 0.1
    check(shaken(model), WIDE_Q, TOLERANCES.get(kernel, 1e-7))


@pytest.mark.parametrize("strategy", ["", "Unwhitened"])
@pytest.mark.parametrize("q_u", ["Cholesky", "MeanField", "Delta", "Natural"])
def test_variational_models(strategy, q_u):
    model = Sparse(KERNELS["rbf"](), strategy, q_u)
    assert_all_close(
        [ps.predict(shaken(model), Q).variance],
        [ps.predict(model, Q, include_noise=False).variance],
        0,
    )
    model.likelihood = likelihoods.GaussianLikelihood()
    check(shaken(model))


@pytest.mark.parametrize("is_shared", [False, True])
def test_variational_outputs_with_their_own_kernels_or_one(is_shared):
    kernel, Z = (
        KERNELS["rbf"](batch_shape=THREE[is_shared:]),
        X[:6] if is_shared else X[:6].repeat(3, 1, 1),
    )
    model = Sparse(kernel, batch=[3], Z=Z, tasks=3)
    model.likelihood = likelihoods.MultitaskGaussianLikelihood(3)
    check(shaken(model))
    check(model.train(), with_noise=False)


def test_an_exact_gp_with_independent_tasks():
    likelihood = likelihoods.MultitaskGaussianLikelihood(3)
    kernel, mean = KERNELS["rbf"](batch_shape=THREE), means.ConstantMean(batch_shape=THREE)
    check(shaken(Exact(kernel, mean, likelihood, X, Y)))


def test_a_fixed_noise_belongs_to_the_rows_unless_botorch_averages_it():
    noise = torch.linspace(0.01, 0.3, len(X), dtype=float)
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise, learn_additional_noise=True)
    check(shaken(Exact(KERNELS["rbf"](), means.ZeroMean(), likelihood)))
    check(
        shaken(models.SingleTaskGP(X, 5 * Y, noise[:, None] * torch.tensor([1, 2, 3]))), degree=60
    )


def test_botorchs_other_models_and_lists():
    chain = inward.ChainedInputTransform(
        first=inward.InputStandardize(2), then=inward.Normalize(2, indices=[1])
    )
    first = shaken(models.SingleTaskGP(WIDE, 3 * Y + 1, input_transform=chain))
    second = models.SingleTaskVariationalGP(
        WIDE,
        Y[:, :1],
        inducing_points=5,
        covar_module=KERNELS["nested"](),
        input_transform=inward.Normalize(2),
        outcome_transform=outward.Standardize(1),
    )
    check(models.ModelList(first, shaken(second)), WIDE_Q, references=[first, second])
    singles = [shaken(models.SingleTaskGP(X, each)) for each in Y.split(1, 1)]
    check(models.ModelListGP(*singles))
    plain = [shaken(Exact(KERNELS[name]())) for name in ("rbf", "linear")]
    check(gpytorch.models.IndependentModelList(*plain), references=plain)


def test_changes_are_noticed_and_single_precision_is_read():
    model = shaken(Exact(KERNELS["rbf"]()))
    before = ps.predict(model, Q)
    single = copy.deepcopy(model).float()
    assert_all_close(ps.predict(single, Q)[:2], before[:2], 1e-6)
    model.any_kernel.outputscale = 3.0
    check(model)
    model.train().set_train_data(2 * X, Y[:, 0])
    check(model)
    model.train().train_targets = Y[:, 1]
    check(model)


def test_settings_count_as_changes_and_a_frozen_transform_stays_so():
    transform = inward.Normalize(2)
    model = shaken(models.SingleTaskVariationalGP(X, inducing_points=5, input_transform=transform))
    transform.eval()
    before = ps.predict(model, Q).variance
    assert not transform.training
    with gpytorch.settings.variational_cholesky_jitter(double_value=0.1):
        assert np.all(ps.predict(model, Q).variance > before + 0.05)
    ps.predict(model, Q)
    transform.transform_on_eval = False
    check(model, degree=70, tolerance=1e-6)


def test_a_part_may_be_an_attribute_too():
    model = Exact(KERNELS["rbf"]())
    model.base = model.any_kernel.base_kernel
    check(shaken(model))


def test_the_frameworks_differentiate_in_the_inputs():
    kernel = KERNELS["nested"]()
    model = models.SingleTaskGP(
        WIDE, Y[:, :1], covar_module=kernel, input_transform=inward.Normalize(2)
    )

    def variance(mean):
        return pt.predict(model, ps.FullGaussian(mean, WIDE_Q.covariance)).variance.sum()

    mean = torch.tensor(WIDE_Q.mean, requires_grad=True)
    first = torch.func.grad(variance)(mean)
    assert torch.autograd.gradcheck(variance, mean)
    assert_all_close([first.detach()], torch.autograd.grad(variance(mean), mean), 1e-12)
    with pytest.raises(ValueError, match="a linear kernel under Normalize"):
        ps.predict([model, ps.Posterior.from_data(ps.RBF(), X, Y, 0.1)], Q)


class Warped(Exact):
    def forward(self, x):
        return super().forward(self.features(x))


def warped(features, lengthscale=1.0):
    model = Warped(K.RBFKernel().initialize(lengthscale=lengthscale), inputs=X + 8)
    model.features = features
    return model


def classifier():
    model = shaken(Sparse(K.RBFKernel()))
    model.likelihood = likelihoods.BernoulliLikelihood()
    return model


class Own(K.RBFKernel):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Exact(K.RBFKernel() + K.CosineKernel()), "it has a CosineKernel"),
        (lambda: Exact(Own()), "it has a Own"),
        (
            lambda: Exact(
                K.InducingPointKernel(K.RBFKernel(), X[:3], likelihoods.GaussianLikelihood())
            ),
            "InducingPointKernel",
        ),
        (
            lambda: Exact(
                K.MultitaskKernel(K.RBFKernel(), 3),
                means.MultitaskMean(means.ZeroMean(), 3),
                targets=Y,
            ),
            "Multitask",
        ),
        (lambda: Exact(K.RBFKernel(batch_shape=torch.Size([2, 3]))), r"batch shape \(2, 3\)"),
        (lambda: Sparse(K.RBFKernel()), "not set yet"),
        (lambda: shaken(Sparse(K.RBFKernel(), "Ciq")), "CiqVariationalStrategy"),
        (lambda: warped(torch.nn.Tanh()), r"its forward does more .* \(it also has a Tanh\)"),
        (lambda: warped(lambda x: 2 * x, 0.01), "its forward does more"),
        (lambda: warped(lambda x: x.clamp(max=20), 10.0), "its forward does more"),
        (lambda: warped(torch.abs), "its forward does more"),
        (classifier, "BernoulliLikelihood .* pass include_noise=False"),
        (
            lambda: models.SingleTaskGP(X, Y.exp(), outcome_transform=outward.Log()),
            "outcome transform Log",
        ),
        (
            lambda: models.SingleTaskGP(X, Y, input_transform=inward.Warp(2, [0])),
            "input transform Warp",
        ),
        (lambda: models.SingleTaskGP(X.repeat(2, 1, 1), Y.repeat(2, 1, 1)), "is a batch of models"),
        (
            lambda: models.MultiTaskGP(X.sign().relu(), Y[:, :1], 1),
            "a MultiTaskGP has a posterior of its own",
        ),
        (lambda: models.MixedSingleTaskGP(X.sign(), Y[:, :1], [1]), "CategoricalKernel"),
    ],
)
def test_anything_else_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=f"cannot predict a .* at uncertain inputs: .*{message}"):
        ps.predict(make().double(), Q)
