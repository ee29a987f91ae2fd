"""The scikit-learn estimator."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse, stats
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris, load_wine, make_swiss_roll
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import psistats as ps
from psistats.models import BayesianGPLVM, FitWarning
from psistats.models.optimize import schedule
from psistats.models.starts import pilots
from psistats.sklearn import GPLVM
from tests.models.problems import arrays, assert_close

Y = arrays(rows=60, outputs=6)[0]
# `quick().fit(Y[:12])`, pickled by version 0.2.0. Never write it again.
PICKLE = Path(__file__).parent / "fixtures" / "estimator_v1.pickle"


def quick(n_components=2, **options):
    usual = {"num_inducing": 8, "init": "pca", "max_iter": 10, "random_state": 0}
    return GPLVM(n_components, **{**usual, **options})


@pytest.fixture
def short_pilots(monkeypatch):
    monkeypatch.setattr(pilots, "_LAP", 2)


@estimator_checks.parametrize_with_checks([quick(max_iter=3)])
def test_scikit_learns_checks(estimator, check, short_pilots):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize(
    "name",
    [
        "dataframe_column_names_consistency",
        "get_feature_names_out_error",
        "transformer_get_feature_names_out_pandas",
        "set_output_transform_pandas",
    ],
)
def test_scikit_learns_checks_of_frames(name, short_pilots):
    getattr(estimator_checks, f"check_{name}")("GPLVM", quick(max_iter=3))


def neighbour_errors(points, labels):
    return np.mean(
        labels[NearestNeighbors(n_neighbors=1).fit(points).kneighbors()[1][:, 0]] != labels
    )


def test_digits_are_far_better_apart_than_by_pca():
    X, labels = (each[:400] for each in load_digits(return_X_y=True))
    fitted = GPLVM(max_iter=50, random_state=0).fit(X)
    assert fitted.init_ != "pca"
    assert neighbour_errors(fitted.embedding_, labels) < 0.06
    assert neighbour_errors(PCA(2).fit_transform(X), labels) > 0.3


def test_the_start_with_the_highest_bound_is_taken(monkeypatch):
    race, bounds = pilots._winner, {}

    def watching(entries):
        winner = race(entries)
        bounds.update((each.name, each.pilot.log_likelihood()) for each in entries)
        return winner

    monkeypatch.setattr(pilots, "_winner", watching)
    X, along = make_swiss_roll(300, noise=0.05, random_state=0)
    fitted = GPLVM(1, max_iter=20, random_state=0).fit(X[:, ::2])
    assert list(bounds) == ["pca", "isomap", "tsne"]
    assert fitted.init_ == max(bounds, key=bounds.get) != "pca"
    assert abs(stats.spearmanr(fitted.embedding_[:, 0], along)[0]) > 0.99


def test_components_come_in_order_of_relevance_as_plain_arrays():
    rng = np.random.default_rng(0)
    weak, strong = rng.normal(size=(2, 80))
    X = np.c_[0.3 * weak, 3 * strong] @ rng.normal(size=(2, 8)) + rng.normal(0, 0.03, (80, 8))
    fitted = quick(3, init=np.c_[rng.normal(size=80), weak, strong], max_iter=100).fit(X)
    assert fitted.order_.tolist() == [2, 1, 0]
    assert np.all(np.diff(fitted.relevance_) < 0)
    assert np.all(np.diff(fitted.embedding_variance_.mean(axis=0)) > 0)
    assert abs(np.corrcoef(fitted.embedding_[:, 0], strong)[0, 1]) > 0.99
    results = fitted.transform(X), fitted.inverse_transform(fitted.embedding_)
    np.testing.assert_array_equal(results[0], fitted.embedding_)
    assert np.std(results[1] - X) < 0.04
    for array in *results, fitted.embedding_, fitted.embedding_variance_, fitted.relevance_:
        assert type(array) is np.ndarray


@pytest.mark.parametrize("dataset", [load_iris, load_wine])
def test_more_components_than_the_data_has_are_switched_off(dataset):
    X = StandardScaler().fit_transform(dataset().data)
    fitted = GPLVM(12, max_iter=60, random_state=0).fit(X)
    assert np.sum(fitted.relevance_ > 0.01 * fitted.relevance_[0]) <= 6
    assert np.std(fitted.inverse_transform(fitted.embedding_) - X) < 0.6  # a collapsed fit gives 1


def test_a_default_fit_converges_and_tol_none_goes_on():
    X = StandardScaler().fit_transform(load_wine().data)
    early, late = (GPLVM(random_state=0, **each).fit(X) for each in ({}, {"tol": None}))
    assert early.model_.optimization_runs[-1].status.startswith("Converged")
    assert early.n_iter_ < late.n_iter_ / 2
    assert early.score(X) / X.shape[1] == pytest.approx(late.score(X) / X.shape[1], abs=0.02)


def test_the_score_is_a_close_lower_bound_on_an_integral():
    rng = np.random.default_rng(0)
    t = rng.normal(size=(110, 1))
    X = np.c_[t, np.tanh(t), np.sin(t / 2)] + rng.normal(0, 0.1, (110, 3))
    fitted, new, grid = quick(1, max_iter=50).fit(X[:100]), X[100:], np.linspace(-5, 5, 2001)
    new[0, 1] = np.nan
    mean, variance = fitted.model_.predict(grid[:, None])
    densities = np.exp(np.nansum(stats.norm.logpdf(new[:, None], mean, variance**0.5), axis=2))
    exact = np.log(densities @ stats.norm.pdf(grid) * (grid[1] - grid[0])).mean()
    assert exact - 0.15 < fitted.score(new) < exact


def test_each_rows_score_finds_the_outliers_and_ignores_the_other_rows():
    fitted, new = quick(max_iter=50, num_inducing=20).fit(Y[:50]), Y[50:].copy()
    new[3] = [2, -2, 2, -2, 2, -2]
    scores = fitted.score_samples(new)
    assert scores[3] < np.delete(scores, 3).min() - 10
    assert_close(fitted.score_samples(new[:2]), scores[:2], 1e-6)
    assert fitted.score(new) == scores.mean()
    assert fitted.score(new, sample_weight=np.eye(10)[3]) == scores[3]


def test_without_whitening_distances_follow_the_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 2)) * [5, 0.5] @ stats.ortho_group.rvs(8, random_state=0)[:2]
    X += rng.normal(0, 0.05, X.shape)
    white, scaled = (quick(whiten=each, max_iter=60).fit(X) for each in (True, False))
    agreements = [np.corrcoef(pdist(X), pdist(each.embedding_))[0, 1] for each in (white, scaled)]
    assert agreements[0] < 0.8 < 0.99 < agreements[1]
    assert_close(scaled.embedding_, white.embedding_ * white.relevance_, 1e-12)
    assert_close(scaled.embedding_variance_, white.embedding_variance_ * white.relevance_**2, 1e-12)
    np.testing.assert_array_equal(scaled.transform(X), scaled.embedding_)
    assert np.std(scaled.inverse_transform(scaled.embedding_) - X) < 0.06


def in_batches():
    """Two clusters along a curve, and a batch effect that is larger than either."""
    rng = np.random.default_rng(0)
    along, batch = rng.normal(rng.choice([-1, 1], 120), 0.2), rng.integers(2, size=120)
    X = np.sin(along[:, None] + np.arange(8)) + np.outer(batch, 3 * np.cos(3 * np.arange(8)))
    return X + rng.normal(0, 0.05, X.shape), along, batch


@pytest.mark.parametrize("kernel", [None, ps.RBF(active_dims=0) + ps.Linear(active_dims=[1, 2])])
def test_covariates_are_kept_out_of_the_embedding(kernel):
    X, along, batch = in_batches()
    given = pd.get_dummies(batch)
    fitted = GPLVM(1, kernel=kernel, random_state=0).fit(X, covariates=given)
    for side in along < 0, along > 0:
        assert abs(np.corrcoef(fitted.embedding_[side, 0], along[side])[0, 1]) > 0.97
    assert_close(fitted.transform(X, covariates=given[[1, 0]]), fitted.embedding_, 1e-9)
    assert np.std(fitted.inverse_transform(fitted.embedding_, given) - X) < 0.06
    assert fitted.score(X, covariates=given[[1, 0]]) > 5 > fitted.score(X, covariates=~given)
    with pytest.raises(ValueError, match="has covariates; pass those"):
        fitted.transform(X)


def test_a_pipeline_and_a_search_route_the_covariates(short_pilots):
    X, _, batch = in_batches()
    alone = quick(1).fit(StandardScaler().fit_transform(X), covariates=batch)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), quick(1), StandardScaler(with_std=False))
        found = pipeline.fit_transform(X, covariates=batch)
        assert_close(found, alone.embedding_ - alone.embedding_.mean(), 1e-9)
        assert_close(pipeline.transform(X, covariates=batch), found, 1e-9)
        scaled = StandardScaler().fit_transform(X)
        assert pipeline[:2].score(X, covariates=batch) == alone.score(scaled, covariates=batch)
        search = GridSearchCV(quick(1), {"max_iter": [1, 20]}, cv=2, error_score="raise")
        assert search.fit(X, covariates=batch).best_params_ == {"max_iter": 20}


def test_samples_lie_where_the_training_rows_do():
    X, along, batch = in_batches()
    fitted = GPLVM(1, random_state=0).fit(X, covariates=batch)
    drawn = fitted.sample(2000, random_state=0)
    distances, nearest = NearestNeighbors(n_neighbors=1).fit(X).kneighbors(drawn)
    assert np.quantile(distances, 0.98) < 0.5  # The noise alone gives 0.2, and the gap 1 or more.
    assert np.mean(along[nearest] > 0) == pytest.approx(np.mean(along > 0), abs=0.04)
    assert batch[nearest].mean() == pytest.approx(batch.mean(), abs=0.04)
    np.testing.assert_array_equal(fitted.sample(2000, 0), drawn)
    chosen = fitted.sample(50, covariates=np.ones(50))
    assert batch[NearestNeighbors(n_neighbors=1).fit(X).kneighbors(chosen)[1]].all()


def test_interleaved_batches_are_all_sampled(monkeypatch, short_pilots):
    monkeypatch.setattr("psistats.models.new_rows.fitted._LANDMARKS", 30)
    batch = np.arange(60) % 2
    drawn = quick().fit(Y + 10 * batch[:, None], covariates=batch).sample(300, 0)
    assert 0.25 < np.mean(drawn.mean(axis=1) > 5) < 0.75


@pytest.mark.parametrize(("convert", "label"), [(np.asarray, "7"), (pd.DataFrame, "'sex'")])
@pytest.mark.filterwarnings("ignore:the features")
def test_a_warning_calls_a_column_what_the_user_does(convert, label):
    X = np.c_[np.full(60, np.nan), Y, np.arange(60) % 2 * 3]
    with pytest.warns(FitWarning, match=f"column {label} of X has collapsed.*in covariates"):
        GPLVM(3, per_column_noise=True, random_state=0).fit(
            convert(pd.DataFrame(X, columns=[*"abcdefg", "sex"]))
        )


def test_a_search_over_a_pipeline_finds_the_dimension():
    pipeline = make_pipeline(StandardScaler(), quick(max_iter=40, num_inducing=12))
    search = GridSearchCV(pipeline, {"gplvm__n_components": [1, 2]}, cv=2)
    data = arrays(rows=60, outputs=6, seed=2)[0]
    frame = pd.DataFrame(data, index=np.arange(60)[::-1], columns=[*"abcdef"])
    result = search.fit(frame).best_estimator_.set_output(transform="pandas").transform(frame)
    assert list(result.columns) == ["gplvm0", "gplvm1"]
    assert result.index.equals(frame.index)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(np.float32),
        np.asfortranarray,
        np.ma.masked_invalid,
        lambda X: list(np.ma.masked_equal(np.nan_to_num(X, nan=99), 99)),
        lambda X: pd.DataFrame(X).convert_dtypes(),
        lambda X: pd.DataFrame(X).convert_dtypes().astype(object),
        lambda X: pd.DataFrame(X).convert_dtypes().to_numpy(),
        lambda X: np.where(np.isnan(X), None, X).tolist(),
        sparse.coo_array,
    ],
    ids=["float32", "F", "masked", "masked rows", "nullable", "objects", "NA", "None", "sparse"],
)
def test_data_as_users_hold_it(convert, short_pilots):
    X = arrays(rows=40, gaps=0.1)[0].clip(0).astype(np.float32).astype(float)
    plain, fitted = (quick(init="auto", max_iter=3).fit(each) for each in (X, convert(X)))
    assert_close(fitted.embedding_, plain.embedding_, 1e-4)
    assert fitted.score(convert(X)) == pytest.approx(plain.score(X), rel=1e-6)


def test_a_table_from_a_filtered_frame_loses_its_stored_index(short_pilots):
    pyarrow = pytest.importorskip("pyarrow", reason=".ci/run installs it")
    frame = pd.DataFrame(Y, columns=[*"abcdef"])[Y[:, 0] > -0.5]
    plain = quick().fit(frame)
    for table in map(pyarrow.Table.from_pandas, (frame, frame.rename_axis("id"))):
        assert table.num_columns == 7
        np.testing.assert_array_equal(quick().fit(table).embedding_, plain.embedding_)
        np.testing.assert_array_equal(BayesianGPLVM(table, 1).Y, frame)
        np.testing.assert_array_equal(ps.Gaussian(table, 1.0).mean, frame)
    with pytest.raises(TypeError, match="dates or times in 'day'"):
        quick().fit(pyarrow.table({"a": Y[:, 0], "day": np.arange(60).astype("datetime64[D]")}))


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_a_feature_with_no_values_is_left_out(convert, short_pilots):
    gappy, whole = (np.insert(Y, 2, value, axis=1) for value in (np.nan, 7.0))
    with pytest.warns(UserWarning, match=r"features \[2\] of X are all NaN"):
        fitted, plain = pickle.loads(pickle.dumps(quick().fit(convert(gappy)))), quick().fit(Y)
    assert_close(fitted.transform(convert(whole)), plain.embedding_, 1e-4)
    assert fitted.score(whole) == pytest.approx(plain.score(Y), rel=1e-6)
    expected = np.insert(plain.inverse_transform(plain.embedding_), 2, np.nan, axis=1)
    np.testing.assert_allclose(fitted.inverse_transform(plain.embedding_), expected, atol=1e-6)


def test_a_search_survives_a_fold_in_which_a_feature_has_no_values(short_pilots):
    rare = np.c_[Y, np.where(np.arange(60) < 3, 1.0 * np.arange(60), np.nan)]
    with pytest.warns(UserWarning, match="all NaN"):
        search = GridSearchCV(quick(), {"n_components": [1, 2]}, cv=2).fit(rare)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()


@pytest.mark.parametrize("power", [-216, -96, 96, 216])
def test_the_start_does_not_depend_on_extreme_units(power, short_pilots):
    plain, scaled = (quick(init="tsne", max_iter=3).fit(Y * unit) for unit in (1, 2.0**power))
    assert_close(scaled.embedding_, plain.embedding_, 1e-6)


def test_a_warning_advises_only_what_the_estimator_has():
    noise = np.random.default_rng(0).normal(size=(60, 30))
    with pytest.warns(FitWarning, match="explains nothing.* X .*another init or random_state$"):
        quick(1, max_iter=200).fit(noise)


def test_the_data_may_change_after_a_fit():
    X = Y.astype(np.float32)
    fitted = quick().fit(X)
    X[:] = 0
    assert_close(pickle.loads(pickle.dumps(fitted)).transform(Y), fitted.embedding_, 1e-4)


@pytest.mark.parametrize("init", ["auto", "isomap", "tsne"])
@pytest.mark.parametrize(
    "X", [Y[:2], Y[:, :1], np.tile(Y[:3], (12, 1)), np.r_[Y[:20], Y[20:] + 1e3], 1e-12 * Y]
)
def test_awkward_data_gives_a_finite_embedding(X, init, short_pilots):
    points = GPLVM(3, init=init, max_iter=3, random_state=0).fit_transform(X)
    assert points.shape == (len(X), 3)
    assert np.isfinite(points).all()


def test_many_rows_take_a_sample_and_minibatches(monkeypatch):
    monkeypatch.setattr(schedule, "_ROWS_FOR_BATCHES", 60)
    monkeypatch.setattr(pilots, "_ROWS", 40)
    kernel = ps.RBF() + ps.Bias()
    fitted = clone(quick(kernel=kernel, num_inducing=20, per_column_noise=True, max_iter=100))
    fitted.set_params(tol=None).fit(Y)
    assert (fitted.model_.optimization_runs[0].opt_name, fitted.n_iter_) == ("Minibatches", 100)
    assert (fitted.model_.likelihood.variance.size, len(fitted.model_.kern.parameters)) == (6, 2)
    assert np.std(fitted.inverse_transform(fitted.embedding_) - Y) < 0.4 * Y.std()


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"n_components": 0}, Y, "n_components"),
        ({"num_inducing": "many"}, Y, "num_inducing"),
        ({"max_iter": -1}, Y, "max_iter"),
        ({"tol": -1}, Y, "tol"),
        ({"whiten": "no"}, Y, "whiten is 'no'"),
        ({"init": "umap"}, Y, "init is 'umap'; expected 'auto', 'pca'"),
        ({"init": Y}, Y, "init has shape"),
        ({}, 0 * Y, "every feature of X is constant"),
        ({}, np.full((60, 4), 0.1), "every feature of X is constant"),
        ({"init": Y[:, :2]}, np.resize([0.3, 0.1 + 0.2, np.nan], (60, 4)), "is constant"),
        ({}, np.nan * Y, "every feature of X is constant or all NaN"),
        ({"per_column_noise": True}, np.c_[np.nan * Y, Y, Y[:, 0] * 0], "column 12 of X is const"),
        ({}, 1e80 * Y, r"vary by 1e\+80, so their fourth"),
        ({}, 1e-100 * Y, "vary by 1e-100, so their fourth"),
        ({}, [Y, Y[:, :2]], "list of matrices.*MRD"),
        ({}, np.full((60, 2), "NaT", "datetime64[s]"), "X holds dates"),
        ({}, pd.DataFrame({"a": pd.to_timedelta([1, None, 3])}), "X holds durations"),
        ({}, pd.DataFrame({"a": pd.to_datetime([1, None, 3]), "b": 1.0}), "X holds Timestamp"),
        ({}, pd.DataFrame(Y[:, :2], columns=["a", "__index_level_0__"]), "holds row labels"),
    ],
)
def test_bad_input_is_named(options, X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GPLVM(**options).fit(X)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickle_of_version_1_opens_whole():
    stored = pickle.loads(PICKLE.read_bytes())
    assert stored.get_params() == quick().get_params()
    assert_close(stored.transform(Y[:12]), stored.embedding_, 1e-4)


def test_a_pickle_of_version_2_opens_whole_and_a_newer_one_is_refused():
    # It is `quick().fit(data)`, with a feature that is left out. Never write it again.
    stored = pickle.loads(PICKLE.with_name("estimator_v2.pickle").read_bytes())
    data = np.insert(Y[:12], 1, np.nan, axis=1)
    assert_close(stored.transform(data), stored.embedding_, 1e-4)
    assert np.isnan(stored.inverse_transform(stored.embedding_)).sum(axis=0).tolist()[:2] == [0, 12]
    with pytest.raises(ValueError, match="newer psistats"):
        GPLVM().__setstate__({**stored.__getstate__(), "_format": 3})


def test_the_result_goes_into_an_h5ad_file(tmp_path):
    anndata = pytest.importorskip("anndata", reason=".ci/run installs it")
    cells, fitted = anndata.AnnData(sparse.csr_matrix(Y.clip(0), dtype=np.float32)), quick()
    with pytest.raises(TypeError, match=r"Pass its \.X"):
        fitted.fit(cells)
    cells.obsm["X_gplvm"] = fitted.fit_transform(cells.X)
    cells.obsm["gplvm_variance"] = fitted.embedding_variance_
    cells.uns["gplvm_relevance"] = fitted.relevance_
    cells.write_h5ad(tmp_path / "cells.h5ad")
    on_disk = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r").X
    for attempt in quick().fit, lambda Y: BayesianGPLVM(Y, 2):
        with pytest.raises(TypeError, match=r"pass its \.to_memory\(\)"):
            attempt(on_disk)
    stored = anndata.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_array_equal(stored.obsm["X_gplvm"], fitted.embedding_)
    np.testing.assert_array_equal(stored.obsm["gplvm_variance"], fitted.embedding_variance_)
