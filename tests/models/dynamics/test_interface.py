"""Times and labels as users hold them, refusals, and storing a model with times."""

import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import psistats as ps
from psistats.models import BayesianGPLVM, load
from tests.models.dynamics import series
from tests.models.problems import arrays, assert_close, build

STEPS = np.random.default_rng(0).integers(0, 40, 30)
LABELS = np.arange(30) % 3
DAYS = np.datetime64("2024-03-20") + STEPS
FORMS = {
    "tiny unit": 1e-12 * STEPS,
    "large whole numbers": 2**62 + STEPS,
    "column": STEPS[:, None].astype(np.uint8),
    "dates": DAYS,
    "zoned": pd.Series(pd.DatetimeIndex(DAYS).tz_localize("UTC").tz_convert("Europe/Oslo")),
    "date objects": DAYS.tolist(),
    "durations": pd.to_timedelta(STEPS, "ms"),
    "duration objects": [datetime.timedelta(hours=int(step)) for step in STEPS],
}


def model_at(times, sequences=LABELS):
    return series.small(times=times, sequences=sequences, dynamics=None)


@pytest.mark.parametrize("form", FORMS)
def test_the_form_and_the_unit_of_times_do_not_matter(form, tmp_path):
    plain, model = model_at(STEPS), model_at(FORMS[form])
    assert model.log_likelihood() == pytest.approx(plain.log_likelihood(), rel=1e-12)
    model.save(tmp_path / "model.npz")
    for each in model, load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_close(each.predict_at(FORMS[form][:4], 1), plain.predict_at(STEPS[:4], 1), 1e-10)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_fit_does_not_depend_on_the_unit(unit):
    plain, model = model_at(STEPS), model_at(unit * STEPS)
    for each in plain, model:
        each.optimize(max_iters=10)
    assert_close(model.dynamics.lengthscale / unit, plain.dynamics.lengthscale, 1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Categorical.from_codes(LABELS, ["walk", "run", "jump"]),
        [("subject", label) for label in LABELS],
        [["1", 1, 2.5][label] for label in LABELS],
        pd.Series(DAYS[0] + LABELS),
        pd.Series(pd.to_timedelta(LABELS, "D")),
    ],
    ids=["categories", "tuples", "mixed", "dates", "durations"],
)
def test_labels_may_be_of_any_kind(labels, tmp_path):
    model_at(STEPS, labels).save(tmp_path / "model.npz")
    actual = load(tmp_path / "model.npz").predict_at([2.5], [labels[1]])
    assert_close(actual, model_at(STEPS).predict_at([2.5], 1), 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamics": ps.RBF()}, "dynamics is RBF"),
        ({"dynamics": ps.Matern32() + ps.Bias()}, r"Matern32 \+ Bias"),
        ({"dynamics": ps.Matern32(1, [1.0, 2.0, 3.0])}, "lengthscale of dynamics"),
        ({"dynamics": "matern"}, "expected a psistats kernel"),
        ({"times": None}, "sequences needs times"),
        ({"times": STEPS[1:]}, "one for each row"),
        ({"times": np.where(STEPS[3] == STEPS, np.nan, STEPS)}, "times.*finite"),
        ({"times": np.where(STEPS[3] == STEPS, np.datetime64("NaT", "D"), DAYS)}, "is NaT"),
        ({"times": DAYS.astype(str)}, "to_datetime"),
        ({"sequences": [None, *LABELS[1:]]}, "every row needs a label"),
        ({"sequences": LABELS.tolist()[1:]}, "29 labels"),
        ({"X_prior": ps.Gaussian(np.zeros((30, 2)), 1.0)}, "cannot go with X_prior"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        series.small(**options)


def test_unsupported_uses_are_refused_and_change_nothing():
    model, plain = series.small(), build("gplvm")
    before = model.param_array.copy()
    refusals = {
        "SSGPLVM takes no times": lambda: build("spike_and_slab", times=STEPS),
        "minibatches would cut": lambda: model.optimize("minibatch"),
        "3 sequences": lambda: model.predict_at([1.0]),
        "no sequence 'c'": lambda: model.predict_at([1.0], "c"),
        "times holds dates": lambda: model.predict_at(DAYS, "a"),
        "built with times": lambda: plain.predict_at([1.0]),
        "times= needs": lambda: plain.impute(plain.Y, times=STEPS),
        "model.sites": model.X.fix,
        "change or fix": lambda: setattr(model.X, "variance", 0.5),
        "with times follows": lambda: setattr(model, "X", np.zeros((30, 2))),
        "Where times coincide": lambda: series.small(X_variance=1e-12),
        "to_timestamp": lambda: model_at(pd.period_range("2020", periods=30, freq="D")),
        "instead": model.X.mean.fix,
        "follows from its sites": lambda: model.X.mean.__setitem__(0, 1.0),
        "dynamics.lengthscale": lambda: model.dynamics.lengthscale.__setitem__(0, -1.0),
    }
    for message, use in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message):
            use()
    assert np.array_equal(model.param_array, before)


@pytest.mark.parametrize("options", [{}, {"covariates": STEPS % 2}, {"init": "pca"}], ids=str)
def test_only_the_default_kernel_has_a_fixed_variance(options):
    model = BayesianGPLVM(arrays()[0], 2, 5, times=STEPS, seed=0, **options)
    assert getattr(model.kern, "rbf", model.kern).variance.is_fixed
    assert not series.small().kern.variance.is_fixed


def test_one_row_and_one_moment_can_be_fitted():
    for Y in arrays()[0][:1], arrays()[0]:
        model = BayesianGPLVM(Y, 2, 3, times=np.zeros(len(Y)), center=False, seed=0)
        model.optimize(max_iters=5)
        assert np.ptp(model.X.mean.values, axis=0).max() < 1e-9
        assert np.isfinite(model.predict_at([0, 1])).all()


def test_a_stored_model_goes_on_as_the_original_does(tmp_path):
    model = series.small(series.with_empty_rows(), dynamics=ps.Matern52(2, 3) + ps.White(0.1))
    model.dynamics.lengthscale[[0]].fix()
    model.optimize(max_iters=3)
    model.save(tmp_path / "model.npz")
    others = load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for each in model, *others:
        each.optimize(max_iters=3)
        assert each.dynamics.lengthscale[0] == 3
        assert_close(each.X.mean.values, model.X.mean.values, 1e-9)
    assert_close(pickle.loads(pickle.dumps(model.X.mean)), model.X.mean.values, 0)


def test_restarts_keep_the_best_fit_and_give_empty_rows_no_site():
    model = series.small(series.with_empty_rows())
    runs = model.optimize_restarts(3, max_iters=5, verbose=False)
    assert model.log_likelihood() == pytest.approx(-min(run.f_opt for run in runs))
    assert np.all(model.sites.variance.values[[4, 11, 12]] > 1e20)


def test_randomize_keeps_the_time_scales_and_the_variances_positive():
    model = series.small(series.with_empty_rows())
    model.unfix()
    model.randomize()
    assert model.dynamics.lengthscale.values.tolist() == [1.5, 1.5]
    assert np.array_equal(model.X[:4], model.X.mean.values[:2].ravel())


def test_plot_latent_joins_each_sequence_in_order_of_time():
    model, (times, labels) = series.small(), series.awkward_times()
    lines = model.plot_latent(dims=(0, 1), ax=Figure().subplots()).lines
    for line, label in zip(lines, dict.fromkeys(labels), strict=True):
        rows = np.flatnonzero(labels == label)
        assert_close(line.get_xydata(), model.X.mean.values[rows[np.argsort(times[rows])]], 1e-12)
