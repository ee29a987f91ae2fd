"""What users pass in and get back: array types, errors, paramz's habits and plots."""

import copy
import pickle
import subprocess
import sys

import GPy
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression
from psistats.models.inference.objective import Objective
from tests.models.problems import KINDS, arrays, assert_close, build

WHOLE = np.random.default_rng(0).integers(-9, 9, (12, 3))
GAPPY = np.where(WHOLE > 6, np.nan, WHOLE)
Y = arrays()[0]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (WHOLE, WHOLE * 1.0),
        (WHOLE.tolist(), WHOLE * 1.0),
        (WHOLE[:, 0], WHOLE[:, :1] * 1.0),
        (np.asfortranarray(GAPPY, dtype=np.float32), GAPPY),
        (pd.DataFrame(GAPPY), GAPPY),
        (pd.DataFrame(GAPPY).astype("Int64"), GAPPY),
        (np.ma.masked_greater(WHOLE, 6), GAPPY),
        (list(np.ma.masked_greater(WHOLE, 6)), GAPPY),
        ([list(row) for row in np.ma.masked_greater(WHOLE, 6)], GAPPY),
    ],
    ids=[
        "integers",
        "lists",
        "vector",
        "float32",
        "frame",
        "nullable frame",
        "masked",
        "masked rows",
        "masked entries",
    ],
)
def test_forms_of_y(given, meant):
    model = BayesianGPLVM(given, 2, seed=0)
    np.testing.assert_array_equal(model.Y, meant)
    assert model.log_likelihood() == BayesianGPLVM(meant, 2, seed=0).log_likelihood()


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_are_neither_changed_nor_kept(kind):
    given, kernel = arrays(gaps=0.1), ps.RBF(1.0, [1.0, 2.0])
    model = build(kind, given, kernel=kernel, center=True)
    model.optimize(max_iters=3)
    np.testing.assert_equal(given, arrays(gaps=0.1))
    assert repr(kernel) == "RBF(variance=1.0, lengthscale=[1.0, 2.0])"
    before = model.log_likelihood()
    for array in (*given, kernel.lengthscale):
        array[:] = 0.5
    model.trigger_update()
    assert model.log_likelihood() == before


def altered(row, column, value):
    changed = Y.copy()
    changed[row, column] = value
    return changed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"Y": altered(3, 1, -np.inf)}, r"Y\[3, 1\] is -inf"),
        ({"Y": altered(slice(None), 2, np.nan)}, "column 2 of Y is all NaN"),
        ({"Y": Y[:0]}, "Y has no rows"),
        ({"Y": Y[None]}, r"Y has shape \(1, 30, 4\)"),
        ({"Y": Y * 1e80}, "fourth powers do not fit"),
        ({"Y": [Y, Y]}, "list of matrices.*MRD"),
        ({"Y": [Y.tolist(), Y[:, :2].tolist()]}, "list of matrices.*MRD"),
        ({"Y": Y * 1e200}, "the squares of Y overflow"),
        ({"Y": pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]})}, "Y holds text"),
        ({"input_dim": 0}, "input_dim is 0"),
        ({"num_inducing": 2.5}, "num_inducing is 2.5"),
        ({"X": np.zeros((29, 2))}, "X has 29 rows and Y has 30"),
        ({"X": np.full((30, 2), np.nan)}, r"X\[0, 0\] is nan"),
        ({"X_variance": 0}, "X_variance is 0.0"),
        ({"Z": np.zeros((4, 3))}, r"Z has shape \(4, 3\)"),
        ({"Z": np.zeros((0, 2))}, "M >= 1"),
        ({"noise_variance": -1}, "noise_variance is -1.0"),
        ({"jitter": -1}, "jitter is -1.0"),
        ({"kernel": ps.RBF(1, [1, 2, 3])}, "lengthscale of RBF has shape"),
        ({"kernel": "rbf"}, "kernel is of type str"),
        ({"kernel": GPy.kern.RBF(2) + GPy.kern.MLP(2)}, "GPy kernel MLP has no twin"),
        ({"kernel": GPy.kern.WhiteHeteroscedastic(2, 9)}, "WhiteHeteroscedastic has no twin"),
        ({"backend": "abacus"}, "backend is 'abacus'"),
        ({"comm": 2}, "expected an mpi4py Intracomm"),
        ({"pi": 1}, "pi holds 0 or 1"),
        ({"binary_prob": [0, 0.5]}, "binary_prob holds 0 or 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SSGPLVM(**{"Y": Y, "input_dim": 2, **arguments})


class Table:
    """Like an AnnData, each of its rows is another of its kind."""

    def __len__(self):
        return 3

    def __getitem__(self, row):
        return range(3)[row] * 0 or Table()


@pytest.mark.parametrize("given", [Table(), {"a": [1.0]}, (row for row in Y)], ids=type)
def test_what_is_no_array_is_refused_by_its_type(given):
    model = build("gplvm")
    for attempt in (
        lambda: BayesianGPLVM(given, 2),
        lambda: BayesianGPLVM(Y, 2, X_variance=given),
        lambda: SparseGPRegression(given, Y),
        lambda: SparseGPRegression(Y, Y, Z=given),
        lambda: model.infer_newX(given),
        lambda: model.predict(given),
    ):
        with pytest.raises(TypeError, match=f"is of type {type(given).__name__}"):
            attempt()


def test_bad_arguments_to_methods_are_named():
    model = build("gplvm")
    with pytest.raises(ValueError, match=r"Y_new has shape \(2, 3\).*D = 4"):
        model.infer_newX(np.zeros((2, 3)))
    with pytest.raises(ValueError, match=r"X has shape \(2, 3\)"):
        model.predict(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="optimizer is 'newton'"):
        model.optimize("newton")
    with pytest.raises(TypeError, match="gtol and bfgs_factor, not max_f_eval"):
        model.optimize(max_f_eval=10)
    with pytest.raises(ValueError, match=r"start has shape \(3,\)"):
        model.optimize(start=[1, 2, 3])
    with pytest.raises(ValueError, match=r"labels has shape \(2,\)"):
        model.plot_latent([1, 2])
    with pytest.raises(ValueError, match="dims is"):
        model.plot_latent(dims=[0, 2])


@pytest.mark.parametrize(
    "data",
    [Y[:3], Y[:1], np.ones((8, 3)), np.tile(Y[:2], (5, 1)), np.tile(Y[:6], 100)],
    ids=["three rows", "one row", "constant", "repeated rows", "wide"],
)
def test_more_inducing_points_and_dimensions_than_the_data_can_fill(data):
    model = BayesianGPLVM(data, 5, num_inducing=12, seed=0)
    assert len(np.unique(model.Z.values, axis=0)) == 12
    before = model.log_likelihood()
    model.optimize(max_iters=10)
    assert before < model.log_likelihood() < np.inf


@pytest.mark.parametrize("outputs", [6, 400])
def test_the_start_is_pca(outputs):
    data = arrays(rows=50, outputs=outputs)[0] + 7
    scores = np.linalg.svd(data - data.mean(axis=0), full_matrices=False)[0][:, :2] * 50**0.5
    assert_close(np.abs(BayesianGPLVM(data, 2).X.mean.values), np.abs(scores), 1e-8)


def test_the_seed_decides_the_start():
    first, again, other = (BayesianGPLVM(Y, 6, seed=seed).param_array for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.any(first != other)


def test_parameters_are_named_and_printed():
    model = build("spike_and_slab", kernel=ps.RBF() + ps.RBF(2.5) + ps.Linear())
    assert model.kern.rbf_1.variance[0] == 2.5
    for text in ("SSGPLVM", "X.binary_prob", "kern.linear.variances", "likelihood.variance", "+ve"):
        assert text in str(model)


@pytest.mark.parametrize("updates", [True, False])
def test_assignments_reach_the_bound(updates):
    model = build("gplvm")
    model.update_model(updates)
    model.kern.lengthscale = [2.0, 3.0]
    model.likelihood.variance = 0.5
    model.Z[0] += 1
    model.update_model(True)
    Z = arrays()[3]
    Z[0] += 1
    direct = build("gplvm", kernel=ps.RBF(1.3, [2.0, 3.0]), noise_variance=0.5, Z=Z)
    assert model.log_likelihood() == direct.log_likelihood()
    np.testing.assert_array_equal(model.gradient, direct.gradient)


def test_checkgrad_reports_each_entry_and_leaves_the_model_as_it_was(capsys):
    """The next test spoils this same model."""
    model = build("spike_and_slab", arrays(rows=6))
    before = model.param_array.copy()
    assert model.checkgrad()
    assert model.X.binary_prob.checkgrad(verbose=True)
    assert capsys.readouterr().out.count("agrees") == 12
    np.testing.assert_array_equal(model.param_array, before)


@pytest.mark.parametrize("name", ["mean", "variance", "probability", "Z", "theta", "noise"])
def test_checkgrad_notices_a_gradient_that_is_a_tenth_off(name, monkeypatch):
    model, evaluate = build("spike_and_slab", arrays(rows=6)), Objective.value_and_grad

    def spoilt(*arguments):
        found = evaluate(*arguments)
        found.gradients.by_name[name] *= 1.1
        return found

    monkeypatch.setattr(Objective, "value_and_grad", spoilt)
    assert not model.checkgrad()
    assert not model.checkgrad(verbose=True)


@pytest.mark.parametrize("seed", range(12))
def test_checkgrad_passes_right_gradients_whatever_the_units_and_the_rounding(seed):
    rng = np.random.default_rng(seed)
    t, unit = rng.uniform(-2, 2, (150, 1)), 10.0 ** rng.integers(-8, 9)
    data = unit * (np.sin(t * [1, 2, 3]) + 0.01 * rng.normal(size=(150, 3)))
    assert SparseGPRegression(1e9 + 1e5 * t, data, num_inducing=25, seed=seed).checkgrad()
    assert BayesianGPLVM(data, 1, 25, noise_variance=1e-4 * unit**2, seed=seed).checkgrad()


@pytest.mark.parametrize(
    "duplicate",
    [lambda model: model.copy(), copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "deepcopy", "pickle"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_duplicate_is_the_same_model_with_a_life_of_its_own(kind, duplicate):
    model = build(kind, arrays(gaps=0.1), kernel=ps.RBF() + ps.Bias())
    model.kern.bias.fix()
    model.optimize(max_iters=2)
    twin, before = duplicate(model), model.param_array.copy()
    assert twin.log_likelihood() == model.log_likelihood()
    twin.kern.rbf.variance = 2.0
    twin.optimize(max_iters=3)
    np.testing.assert_array_equal(model.param_array, before)
    model.kern.rbf.variance = 2.0
    model.optimize(max_iters=3)
    np.testing.assert_array_equal(twin.param_array, model.param_array)


def test_relevance_is_the_root_mean_square_slope_of_the_prior():
    kernel = ps.RBF(2.0, [1.0, 4.0]) * ps.Bias(3.0) + ps.Linear(0.5, active_dims=[1])
    ends = [np.array([-step, step]) for step in 1e-4 * np.eye(2)]
    slopes = [[-1, 1] @ kernel.K(pair) @ [-1, 1] / 2e-4**2 for pair in ends]
    assert_close(build("gplvm", kernel=kernel).relevance(), np.sqrt(slopes), 1e-6)


def test_plots_show_the_strongest_dimensions():
    model = BayesianGPLVM(Y, 3, kernel=ps.RBF(1.0, [2.0, 4.0, 1.0]), seed=0)
    left, right = Figure().subplots(1, 2)
    labels = np.array(["a", "b"] * 15)
    assert model.plot_latent(labels, ax=left) is left
    assert_close(left.collections[1].get_offsets(), model.X.mean.values[1::2, [2, 0]], 0)
    assert [text.get_text() for text in left.get_legend().get_texts()] == ["a", "b"]
    assert [bar.get_height() for bar in model.plot_relevance(right).patches] == [1 / 2, 1 / 4, 1]


def test_one_latent_dimension_is_plotted_against_the_row():
    model, figure = BayesianGPLVM(Y, 1, seed=0), Figure()
    ax = model.plot_latent(np.linspace(0, 1, 30), ax=figure.subplots())
    assert_close(ax.collections[0].get_offsets(), np.c_[:30, model.X.mean.values], 0)
    assert len(figure.axes) == 2  # with the colour bar


def test_regression_inputs_cannot_be_edited_behind_its_back():
    model = SparseGPRegression(Y[:, :2], Y[:, 2])
    with pytest.raises(ValueError, match="read-only"):
        model.X.mean[0] = 0


def test_a_fit_needs_neither_gpy_nor_the_extras():
    script = """
import sys
sys.modules.update(GPy=None, matplotlib=None, mpi4py=None)
from psistats.models import BayesianGPLVM
model = BayesianGPLVM([[1, 2], [3, 5], [4, 4]], 1)
model.optimize(max_iters=2)
model.plot_latent()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith("pip install matplotlib")
