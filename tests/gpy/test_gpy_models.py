"""`predict` on every class in ``GPy.models``: it agrees with the model, or says what to pass."""

import inspect

import GPy
import numpy as np
import pytest

import psistats as ps
from tests.oracles import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
K, MODELS = GPy.kern, GPy.models
RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(12, 2)), RNG.normal(size=(3, 2))
Y = 2 + np.sin(X @ RNG.normal(size=(2, 4))) + 0.1 * RNG.normal(size=(12, 4))
ONE, LABELS, HALVES = Y[:, :1], (Y[:, :1] > 2) * 1.0, np.arange(12) // 6
VIEWS, SPREAD = [Y[:, :2], Y[:, 2:]], np.full(X.shape, 0.1)
TASKS = [X[:6, :1], X[6:, :1]], [ONE[:6], ONE[6:]]
INDEXED = np.c_[X[:, 0], HALVES]
FEW = {"num_inducing": 4}


def gaussians():
    return [GPy.likelihoods.Gaussian(variance=each) for each in (0.1, 0.3)]


def classes_prior():
    return GPy.priors.DGPLVM_Lamda(1.0, np.eye(2)[HALVES], X.shape, np.ones(2))


# Each takes the class. Those that are refused come with a part of the remedy.
AGREE = {
    "GPRegression": lambda build: build(X, Y, normalizer=True),
    "SparseGPRegression": lambda build: build(X, Y, X_variance=SPREAD, **FEW),
    "GPLVM": lambda build: build(Y, 2),
    "BCGPLVM": lambda build: build(Y, 2),
    "SparseGPLVM": lambda build: build(Y, 2, **FEW),
    "BayesianGPLVM": lambda build: build(Y, 2, **FEW),
    "DPBayesianGPLVM": lambda build: build(Y, 2, classes_prior(), **FEW),
    "SSGPLVM": lambda build: build(Y, 2, **FEW),
    "GPOffsetRegression": lambda build: build(INDEXED, ONE),
    "GPVariationalGaussianApproximation": lambda build: build(X, ONE, K.RBF(2), gaussians()[0]),
    "BayesianGPLVMMiniBatch": lambda build: build(Y, 2, **FEW),
    "SparseGPMiniBatch": lambda build: build(X, Y, X[:4].copy(), K.RBF(2), gaussians()[0]),
    "SparseGPRegressionMD": lambda build: build(X, ONE, HALVES, **FEW),
}
AGREE_WITHOUT_NOISE = {
    "GPClassification": lambda build: build(X, LABELS),
    "SparseGPClassification": lambda build: build(X, LABELS, **FEW),
    "SparseGPClassificationUncertainInput": lambda build: build(X, SPREAD, LABELS, **FEW),
    "GPHeteroscedasticRegression": lambda build: build(X, ONE),
    "GPCoregionalizedRegression": lambda build: build(*TASKS),
    "SparseGPCoregionalizedRegression": lambda build: build(*TASKS, num_inducing=3),
    "MultioutputGP": lambda build: build(*TASKS, [K.RBF(1), K.Matern52(1)], gaussians()),
}
REFUSED = {
    "MRD": (lambda build: build(VIEWS, 2, **FEW), "model.bgplvms"),
    "WarpedGP": (lambda build: build(X, ONE), "GPRegression"),
    "InputWarpedGP": (lambda build: build(X, ONE), "GPRegression"),
    "TPRegression": (lambda build: build(X, ONE), "GPRegression"),
    "GPRegressionGrid": (lambda build: build(np.sort(X[:, :1], 0), ONE), "GPRegression"),
    "StateSpace": (lambda build: build(X[:, :1], ONE, K.sde_Matern32(1)), "GPRegression"),
    "GPKroneckerGaussianRegression": (
        lambda build: build(X, X[:4], Y, K.RBF(2), K.RBF(2)),
        "GPRegression",
    ),
    "GPMultioutRegression": (
        lambda build: build(X, Y, 2, num_inducing=(3, 2), init="rand"),
        "sample",
    ),
    "GPMultioutRegressionMD": (
        lambda build: build(X, ONE, HALVES, 2, num_inducing=(3, 2), init="rand"),
        "sample",
    ),
    # GPy 1.16 cannot build these two.
    "IBPLFM": (object.__new__, "sample"),
    "SSMRD": (object.__new__, "model.models"),
    # These fit in their constructors, and keep nothing but their predictions.
    "OneVsAllClassification": (object.__new__, "GPClassification"),
    "OneVsAllSparseClassification": (object.__new__, "SparseGPClassification"),
}
NO_MODELS = {"GradientChecker", "HessianChecker", "SkewChecker"}


def classes():
    modules = [MODELS, *(each for each in vars(MODELS).values() if inspect.ismodule(each))]
    return {
        name: kind
        for module in modules
        for name, kind in vars(module).items()
        if inspect.isclass(kind)
        and kind.__module__.startswith("GPy.models")
        and (module is MODELS or issubclass(kind, GPy.core.Model))
    }


def built(name, recipe):
    np.random.seed(0)
    return recipe(classes()[name])


def assert_agrees(model, new, include_noise):
    found = ps.predict(model, ps.Gaussian(new, 0.0), include_noise=include_noise)
    mean, variance = model.predict(new) if include_noise else model._raw_predict(new)
    assert np.ptp(mean, axis=0).min() > 1e-3
    assert_close(found.mean, mean, 1e-7)
    assert_close(found.variance, np.broadcast_to(variance, mean.shape), 1e-7)


def test_every_class_is_covered():
    assert set(classes()) == {*AGREE, *AGREE_WITHOUT_NOISE, *REFUSED, *NO_MODELS}


@pytest.mark.parametrize("name", AGREE)
def test_agrees_with_the_fitted_model(name):
    model = built(name, AGREE[name])
    if name != "DPBayesianGPLVM":  # GPy cannot differentiate its prior
        model.optimize(max_iters=3)
    assert_agrees(model, NEW[:, : model._predictive_variable.shape[1]], include_noise=True)


@pytest.mark.parametrize("name", AGREE_WITHOUT_NOISE)
def test_agrees_with_the_latent_function(name):
    model, has_index = built(name, AGREE_WITHOUT_NOISE[name]), "utput" in name or "Core" in name
    new = np.c_[NEW[:, 0], [1, 0, 1]] if has_index else NEW
    with pytest.raises(ValueError, match=f"{name}.*pass include_noise=False"):
        ps.predict(model, ps.Gaussian(new, 0.0))
    assert_agrees(model, new, include_noise=False)
    if has_index:
        options = {"include_noise": False, "input_output_covariance": True}
        across = ps.predict(model, ps.Gaussian(new, [0.1, 0]), **options).input_output_covariance
        assert across[:, 0].all()
        assert not across[:, 1].any()
        with pytest.raises(ValueError, match=f"column 1 of this {name}'s inputs"):
            ps.predict(model, ps.Gaussian(new, 0.1), include_noise=False)


@pytest.mark.parametrize("include_noise", [True, False])
@pytest.mark.parametrize("name", REFUSED)
def test_refuses_by_name_and_says_what_to_pass(name, include_noise):
    recipe, remedy = REFUSED[name]
    with pytest.raises(ValueError, match=f"a {name} at uncertain inputs.*{remedy}"):
        ps.predict(built(name, recipe), ps.Gaussian(NEW, 0.0), include_noise=include_noise)


def test_each_view_of_an_mrd_predicts_as_the_refusal_says():
    model = built("MRD", REFUSED["MRD"][0])
    model.optimize(max_iters=5)
    for index, view in enumerate(model.bgplvms):
        found = ps.predict(view, ps.Gaussian(NEW, 0.0))
        mean, variance = model.predict(NEW, Yindex=index)
        assert_close(found.mean, mean, 1e-7)
        assert_close(found.variance, np.broadcast_to(variance, mean.shape), 1e-7)


@pytest.mark.parametrize("count", [3, len(X)])
def test_white_noise_for_each_row_adds_nothing_at_new_inputs(count):
    noise = np.linspace(0.1, 1, len(X))
    model = MODELS.GPRegression(X, Y, K.RBF(2) + K.WhiteHeteroscedastic(2, len(X), noise))
    q = ps.Gaussian(np.resize(NEW, (count, 2)), 0.0)
    found = ps.predict(model, q, include_noise=False)
    cross, joint = K.RBF(2).K(q.mean, X), K.RBF(2).K(X) + np.diag(noise + 1)
    assert_close(found.mean, cross @ np.linalg.solve(joint, Y), 1e-7)
    expected = 1 - np.sum(cross.T * np.linalg.solve(joint, cross.T), axis=0)
    assert_close(found.variance[:, 0], expected, 1e-7)


def test_a_subclass_is_refused_only_if_it_predicts_something_else():
    class Scaled(MODELS.GPRegression):
        factor = 1.0

        def predict(self, Xnew, *args, **kwargs):
            return super().predict(self.factor * Xnew, *args, **kwargs)

    model = Scaled(X, Y)
    assert_agrees(model, NEW, include_noise=True)
    model.factor = 2.0
    with pytest.raises(ValueError, match="a Scaled at uncertain inputs: it overrides predict"):
        ps.predict(model, ps.Gaussian(NEW, 0.0))
