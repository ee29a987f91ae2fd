"""Data frames: columns go by name, and rows that are out of step are noticed."""

import numpy as np
import pandas as pd
import pytest

from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression, load
from tests.models.problems import arrays, build

GIVEN = arrays(gaps=0.1)
Y = pd.DataFrame(GIVEN[0], columns=list("abcd"), index=range(100, 130))
X, VARIANCE = (pd.DataFrame(array, columns=["u", "v"], index=Y.index) for array in GIVEN[1:3])


def placed(model, rows):
    return model.infer_newX(rows, max_iters=3).mean


@pytest.mark.parametrize(
    "frame",
    [
        Y,
        pd.DataFrame(GIVEN[0]),
        Y.set_axis(pd.MultiIndex.from_product([["p", "q"], [1, 2]]), axis=1),
    ],
    ids=["names", "numbers", "levels"],
)
def test_new_rows_are_read_by_name(frame, tmp_path):
    fitted = BayesianGPLVM(frame, 2, seed=0)
    fitted.save(tmp_path / "model")
    mixed = frame.iloc[:2, [1, 2, 3, 0]]
    for model in (fitted, fitted.copy(), load(tmp_path / "model")):
        for rows in (mixed, [mixed.iloc[0], mixed.iloc[1]]):
            np.testing.assert_array_equal(placed(model, rows), placed(model, GIVEN[0][:2]))
        np.testing.assert_array_equal(placed(model, mixed.iloc[0]), placed(model, GIVEN[0][0]))


def test_columns_that_are_merely_numbered_go_by_position():
    named, numbered = BayesianGPLVM(Y, 2, seed=0), BayesianGPLVM(pd.DataFrame(GIVEN[0]), 2, seed=0)
    expected = placed(named, GIVEN[0][:2])
    np.testing.assert_array_equal(placed(named, pd.DataFrame(GIVEN[0][:2])), expected)
    np.testing.assert_array_equal(placed(numbered, Y[:2]), expected)


@pytest.mark.parametrize(
    ("fitted", "later", "message"),
    [
        (Y, Y.rename(columns={"b": "e"}), "lacks 'b', and has the extra 'e'"),
        (Y, Y[["a", "c"]], "lacks 'b', 'd'"),
        (Y, Y.iloc[0].rename(str.upper), "lacks 'a'"),
        (Y, [Y.iloc[0], Y.iloc[1, ::-1]], "differ in their labels"),
        (Y[["a", "a", "b"]], Y[["b", "a", "a"]], "repeats 'a'"),
        (Y["a"], Y["b"], "lacks 'a', and has the extra 'b'"),
    ],
)
def test_other_columns_are_refused(fitted, later, message):
    with pytest.raises(ValueError, match=message):
        BayesianGPLVM(fitted, 2).infer_newX(later)


def test_one_output_may_come_as_a_column_or_as_a_row():
    model = BayesianGPLVM(Y["a"], 1, seed=0)
    np.testing.assert_array_equal(placed(model, Y["a"][:2]), placed(model, GIVEN[0][:2, :1]))
    np.testing.assert_array_equal(placed(model, Y[["a"]].iloc[0]), placed(model, GIVEN[0][:1, :1]))


@pytest.mark.parametrize("kind", ["gplvm", "regression"])
def test_inputs_are_read_by_name(kind):
    Z = pd.DataFrame(GIVEN[3], columns=["u", "v"]).iloc[:, ::-1]
    plain = build(kind, GIVEN)
    model = build(kind, GIVEN, X=X, Y=Y, X_variance=VARIANCE.iloc[:, ::-1], Z=Z)
    assert model.log_likelihood() == plain.log_likelihood()
    np.testing.assert_array_equal(model.predict(X.iloc[:, ::-1]), plain.predict(GIVEN[1]))
    np.testing.assert_array_equal(model.predict(X.iloc[0, ::-1]), plain.predict(GIVEN[1][:1]))
    model.Z = Z + 1
    np.testing.assert_array_equal(model.Z, GIVEN[3] + 1)
    with pytest.raises(ValueError, match="lacks 'u', 'v'"):
        model.predict(X.add_prefix("other "))


def test_values_for_each_input_are_read_by_name_if_they_have_its_names():
    backwards, own_names = pd.Series({"v": 0.2, "u": 0.7}), pd.Series({"var u": 0.7, "var v": 0.2})
    bounds = {
        SSGPLVM(Y, 2, X=X, X_variance=each, pi=each, binary_prob=each, seed=0).log_likelihood()
        for each in (backwards, own_names, [0.7, 0.2])
    }
    assert len(bounds) == 1


def test_the_same_rows_in_another_order_are_noticed():
    with pytest.raises(ValueError, match=r"X and Y have the same row labels.*X\.loc\[Y\.index\]"):
        SparseGPRegression(X[::-1], Y["a"])
    with pytest.raises(ValueError, match="X_variance and Y have the same row labels"):
        BayesianGPLVM(Y, 2, X_variance=VARIANCE[::-1])
    with pytest.warns(UserWarning, match="X and Y have the same row labels"):
        SparseGPRegression(X.reset_index(drop=True), Y.reset_index(drop=True)[::-1])


def test_other_rows_go_by_position():
    lagged = SparseGPRegression(X[:-1], Y[1:], seed=0)
    plain = SparseGPRegression(GIVEN[1][:-1], GIVEN[0][1:], seed=0)
    assert lagged.log_likelihood() == plain.log_likelihood()
