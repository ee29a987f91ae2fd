"""Callers ask only for what they use, and in one pass where they know the upstream gradient."""

import copy
import pickle

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats.backends.cpu import CpuBackend
from psistats.models import BayesianGPLVM, SparseGPRegression
from psistats.program.arguments import read_arguments, read_upstream
from psistats.psicomp import engine_of
from psistats.rows import Form
from tests.cases import random_case
from tests.oracles import assert_all_close, assert_close

pytestmark = pytest.mark.skipif("cpu" not in ps.available_backends(), reason="it was not built")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
Y = np.sin(X) + 0.1 * RNG.normal(size=X.shape)
LONE = ps.RBF(1.3, [1, 2, 3])
SUM = ps.RBF() + ps.RBF(0.5, 2.0, [0, 2]) + ps.Linear(0.3, 1) + ps.Bias() + ps.White()
PRODUCT = np.prod([ps.RBF(active_dims=q) + ps.Bias() + ps.RBF(0.5, 2, q) for q in range(3)])


@pytest.fixture
def passes(monkeypatch):
    """Each call of the backend: its kind, and the gradients that it is asked for."""
    seen = []
    for name in "forward", "backward", "single_pass":

        def recording(self, batch, *rest, name=name, own=getattr(CpuBackend, f"{name}_many")):  # noqa: B008
            places = {**batch.rows._asdict(), **batch.expectations[0].right._asdict()}
            into = rest[2] if name != "forward" else [None] * len(rest[0])
            seen.append(
                (
                    name,
                    {key for key, at in places.items() if at is not None and into[at] is not None},
                )
            )
            return own(self, batch, *rest)

        monkeypatch.setattr(CpuBackend, f"{name}_many", recording)
    return seen


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
@pytest.mark.parametrize(
    ("kern", "is_fused", "limit"),
    [
        (LONE, True, None),
        (LONE, True, 150_000),
        (SUM, True, None),
        (SUM, True, 150_000),
        (PRODUCT, False, None),
        (ps.Matern32(active_dims=0), False, None),
    ],
    ids=["lone", "lone in blocks", "sum", "sum in blocks", "product", "quadrature"],
)
def test_a_single_pass_gives_what_two_give(passes, kern, is_fused, form, per_row, limit):
    Z, q, upstream = random_case(form, 45, per_row=per_row)
    arguments = read_arguments(kern, Z, q)[0]
    given, outputs = read_upstream(arguments, *upstream)
    program = engine_of(ps.PSICOMP(memory_limit=limit, nodes=20)).program(arguments, outputs)
    results = program.single_pass(arguments, given)
    gradients, values = results.gradients, results.statistics
    if is_fused and not limit and (form == Form.GAUSSIAN or not per_row):
        assert "single_pass" in dict(passes)
        assert "backward" not in dict(passes)
        assert "forward" not in dict(passes) or len(kern.leaves()) > 1
    expected = *program.backward(arguments, given), *program.forward(arguments)[0]
    pairs = [
        pair for pair in zip((*gradients, *values), expected, strict=True) if pair[1] is not None
    ]
    assert_all_close(*zip(*pairs, strict=True), 1e-13)


def test_new_rows_are_placed_by_one_pass_a_step_for_the_rows_alone(passes):
    model = BayesianGPLVM(Y, 2, num_inducing=5, seed=0)
    passes.clear()
    model.infer_newX(Y[:12], max_iters=3)
    assert [each for each in passes if each[0] != "forward"] == [
        ("backward", {"mean", "variance"})
    ] * 4


def test_regression_never_asks_for_its_inputs_gradients(passes):
    SparseGPRegression(X, Y, X_variance=0.1, num_inducing=5)
    assert dict(passes)["backward"] == {"scales", "lengths", "Z"}


@pytest.mark.parametrize(
    ("path", "skipped"),
    [("Z", {"Z"}), ("X.variance", {"variance"}), ("kern", {"scales", "lengths"})],
)
def test_a_fit_skips_what_is_fixed_and_still_ends_with_every_gradient(passes, path, skipped):
    model, every = (
        BayesianGPLVM(Y, 2, num_inducing=5, seed=0),
        {"mean", "variance", "scales", "lengths", "Z"},
    )
    part = model.X.variance if path == "X.variance" else getattr(model, path)
    part.fix()
    model.optimize(max_iters=3)
    *_, during, last = (wanted for name, wanted in passes if name == "backward")
    assert (during, last) == (every - skipped, every)
    gradient = model.gradient.copy()
    model.parameters_changed()
    assert_close(gradient, model.gradient, 0)


@pytest.mark.parametrize("plus", [None, GPy.kern.Bias], ids=["lone", "sum"])
def test_gpys_regression_skips_its_inputs_gradients_which_users_still_get(passes, plus):
    kernel = GPy.kern.RBF(2) + plus(2) if plus else GPy.kern.RBF(2)
    stock = GPy.models.SparseGPRegression(
        X, Y, kernel, X[:5].copy(), X_variance=np.full(X.shape, 0.1)
    )
    model = ps.accelerate(stock.copy())
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        passes.clear()
        each.optimizer_array = stock.optimizer_array = stock.optimizer_array - 0.1
        assert [wanted for name, wanted in passes if name == "backward"] == [
            {"scales", "lengths", "Z"}
        ]
        assert_close(each.gradient, stock.gradient, 1e-7)
    model.optimizer_array = stock.optimizer_array
    upstream = [stock.grad_dict[f"dL_dpsi{order}"] for order in range(3)]
    found, expected = (
        each.kern.gradients_qX_expectations(*upstream, each.Z, each.X) for each in (model, stock)
    )
    assert_all_close(found, expected, 1e-9)


def test_gpys_latent_models_keep_their_inputs_gradients(passes):
    ps.accelerate(GPy.models.BayesianGPLVM(Y, 2, num_inducing=5))
    assert [wanted >= {"mean", "variance"} for name, wanted in passes if name == "backward"] == [
        True
    ]
