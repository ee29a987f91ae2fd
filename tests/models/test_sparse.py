"""A sparse ``Y`` gives what the dense one gives, and is never made dense as a whole."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from psistats.models import BayesianGPLVM, load
from psistats.models.optimize import row_wise
from psistats.models.starts import components
from psistats.sklearn import GPLVM
from tests.models.problems import KINDS, arrays, assert_close, build

Y = arrays(gaps=0.05)[0].clip(0)
FORMATS = sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_matrix


@pytest.mark.parametrize("optimizer", ["lbfgsb", "minibatch"])
@pytest.mark.parametrize(("kind", "form"), [*zip(KINDS * 2, FORMATS, strict=False)])
def test_it_equals_the_dense_one_through_a_fit_and_a_file(kind, form, optimizer, tmp_path):
    given = form(Y)
    model, dense = (build(kind, Y=each, center=True, seed=0) for each in (given, Y))
    given.data.fill(7)  # the model has its own copy
    for each in dense, model:
        each.optimize(optimizer, max_iters=3, checkpoint=tmp_path / "fit")
    loaded = load(tmp_path / "fit")
    assert_close(loaded.param_array, dense.param_array, 1e-10)
    assert_close(loaded.gradient, dense.gradient, 1e-9)
    np.testing.assert_array_equal(loaded.Y.toarray(), Y)
    if kind != "regression":
        assert_close(model.infer_newX(form(Y[:5])).mean, dense.infer_newX(Y[:5]).mean, 1e-6)
        assert_close(model.impute(form(Y)), dense.impute(Y), 1e-7)


def test_counts_with_repeated_entries_are_added():
    counts = sparse.coo_array(
        (np.arange(1, 7, dtype=np.uint8), ([0, 0, 1, 2, 3, 3], [0] * 5 + [1]))
    )
    ours, dense = (BayesianGPLVM(each, 1, 2, seed=0) for each in (counts, counts.toarray()))
    assert ours.log_likelihood() == dense.log_likelihood()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (sparse.csr_array([[0, 1], [np.inf, 0]]), ValueError, r"Y\[1, 0\] is inf"),
        (sparse.csr_array([[0, 1j]]), TypeError, "complex"),
        (sparse.csr_array(([1.0], [9], [0, 1]), (1, 2)), ValueError, "ind.* < 2"),
    ],
)
def test_a_bad_one_is_named(given, error, message):
    with pytest.raises(error, match=message):
        BayesianGPLVM(given, 1)


@pytest.mark.slow
def test_the_estimator_and_its_model_never_make_it_dense(monkeypatch):
    monkeypatch.setattr(row_wise, "_LEAST_GAIN", np.inf)  # for speed: each row takes one step
    monkeypatch.setattr(components, "_POWER_STEPS", 1)
    rng, (rows, columns) = np.random.default_rng(0), (6000, 4000)
    places = rng.integers(rows, size=100_000), rng.integers(columns, size=100_000)
    Y = sparse.csr_array((np.ones(100_000), places))
    tracemalloc.start()
    try:
        estimator = GPLVM(1, num_inducing=3, init="pca", max_iter=1).fit(Y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sparse.issparse(estimator.model_.Y)
    assert peak < 8 * rows * columns / 2
