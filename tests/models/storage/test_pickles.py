"""Pickles of every version open with the same bound, and new ones name only public classes."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import paramz
import pytest

import psistats as ps
import psistats.models
from psistats.models.storage import pickles
from tests.models.problems import KINDS, arrays, assert_close, build, informed

FIXTURES = Path(__file__).parents[2] / "fixtures"  # `write_models.py` shows what they hold.


def stored(version):
    return pickle.loads((FIXTURES / f"models_v{version}.pickle").read_bytes())


@pytest.mark.parametrize(("version", "count"), [(1, 4), (2, 8), (3, 8)])
def test_stored_models_open_whole_and_go_on_fitting(version, count, tmp_path):
    models = stored(version)["models"]
    assert len(models) == count
    assert models[0][0].labels == list("abcdefghijkl")
    assert "0.1,20.0" in str(models[1][0])
    for model, then in models:
        np.testing.assert_array_equal(model.param_array, then["values"])
        assert_close(model.optimizer_array, then["free"], 1e-12)  # which shows the constraints
        assert_close(model.log_likelihood(), then["bound"], 1e-10)
        assert_close(model.gradient, then["gradient"], 1e-7)
        assert_close(model.predict(model.X), then["prediction"], 1e-7)
        first, *others = model.optimization_runs
        assert [(first.opt_name, first.f_opt, first.x_opt.size)] == then["runs"]
        for run in others:
            assert_close(run.x_opt, then["free"], 1e-12)

        model.optimize(max_iters=2)
        model.optimize("minibatch", max_iters=1)
        assert model.log_likelihood() > then["bound"]
        model.save(tmp_path / "model")
        for twin in pickle.loads(pickle.dumps(model)), psistats.models.load(tmp_path / "model"):
            assert_close(twin.log_likelihood(), model.log_likelihood(), 1e-12)


@pytest.mark.parametrize("version", [2, 3])
def test_stored_models_keep_their_column_names_and_stored_parts_open(version):
    content = stored(version)
    model, frame = content["models"][4][0], pd.DataFrame([[1.0, 2.0]], columns=["x1", "x0"])
    assert_close(model.predict(frame, frame), model.predict([[2, 1]], [[2, 1]]), 0)
    first, second = (each for each, _ in content["models"][:2])
    for text, expected in zip(content["parts"], (second.kern, first.X, first.Z), strict=True):
        part = pickle.loads(text)
        assert type(part) is type(expected)
        assert_close(part.optimizer_array, expected.copy().optimizer_array, 0)
    assert repr(pickle.loads(content["parts"][0]).to_kernel()) == repr(second.kern.to_kernel())


def test_an_old_part_opens_before_anything_is_imported():
    script = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()).shape)"
    shape = subprocess.check_output([sys.executable, "-c", script], input=stored(2)["parts"][1])
    assert shape.strip() == b"(12, 2)"


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_names_only_public_classes(kind):
    model, named = informed(kind, kernel=ps.RBF() * ps.Bias() + ps.Linear()), set()
    model.optimize(max_iters=1), model.optimize("minibatch", max_iters=1)

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module.partition(".")[0], name))
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps([model, model.kern, model.Z]))).load()
    ours = {name for package, name in named if package == "psistats"}
    assert type(model).__name__ in ours
    assert ours <= {*ps.__all__, *psistats.models.__all__}


def test_a_newer_pickle_asks_for_an_upgrade(monkeypatch):
    model = build("gplvm")
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", pickles.VERSION + 1)
        texts = pickle.dumps(model), pickle.dumps(model.kern)
    for text in texts:
        with pytest.raises(ValueError, match=r"format 4 by a newer psistats.*Upgrade"):
            pickle.loads(text)


def test_a_pickle_keeps_updates_off_and_changes_that_wait():
    model = build("gplvm")
    model.update_model(False)
    model.Z += 1
    twin = pickle.loads(pickle.dumps(model))
    assert not twin.update_model()
    model.update_model(True)
    assert twin.log_likelihood() == model.log_likelihood()


class Extended(psistats.models.BayesianGPLVM):
    """A user's subclass with a parameter of its own, which edits its state in the usual way."""

    def __init__(self, Y):
        super().__init__(Y, 2, 4, seed=0)
        self.w, self.log = paramz.Param("w", np.ones(2)), sys.stderr
        self.link_parameter(self.w)
        self.w.constrain_bounded(0.0, 2.0, warning=False)

    def __getstate__(self):
        state = super().__getstate__()
        state.pop("log", None)
        return {**state, "tag": 7}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_what_users_have_added_or_renamed_is_kept(duplicate):
    model = Extended(arrays()[0])
    model.likelihood.name, model.kern.name, model.kern.note = "Gaussian_noise", "rbf", "mine"
    twin = duplicate(model)
    assert (twin.tag, twin.kern.note, hasattr(twin, "log")) == (7, "mine", False)
    assert str(twin) == str(model)
    assert twin.w is twin.parameters[-1]
    assert twin.Gaussian_noise is twin.likelihood
    for each in model, twin:
        each.optimize(max_iters=2)
    assert twin.log_likelihood() == model.log_likelihood()


def test_a_parameter_may_be_linked_to_a_model_that_is_built():
    model = build("gplvm")
    first = model.log_likelihood()
    model.link_parameter(paramz.Param("w", np.ones(2)))
    model.optimize(max_iters=2)
    assert model.log_likelihood() > first


@pytest.mark.parametrize("version", [1, 2])
def test_old_pickles_of_protocol_0_open_with_their_aliases_and_lone_parameters(version):
    model, noise, lone, bound = pickle.loads((FIXTURES / f"aliases_v{version}.pickle").read_bytes())
    assert_close(model.log_likelihood(), bound, 1e-10)
    assert model.alias is model.kern.variance
    assert (model.kern.name, noise.values.shape, lone.is_fixed) == ("rbf", (1,), True)
    assert pickle.loads(pickle.dumps(model)).alias.values == model.kern.variance.values


def test_a_stored_model_with_times_keeps_its_bound_and_its_forecasts():
    pickled, bound, forecast = pickle.loads((FIXTURES / "series_v3.pickle").read_bytes())
    for model in pickled, psistats.models.load(FIXTURES / "series_v3.npz"):
        assert model.log_likelihood() == pytest.approx(bound, rel=1e-9)
        found = model.predict_at(np.array(["2020-03-10"], "datetime64[D]"), "b")
        assert_close(np.array(found), np.array(forecast), 1e-8)
