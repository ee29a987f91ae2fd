"""The native short cut for a few rows, against the Python that it mirrors."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor

import psistats as ps
from psistats.backends import native
from psistats.backends.moments import DECLINED, DOUBTFUL, RbfEnsemble
from psistats.bridge import batches
from psistats.bridge.operations import HOST, Operands
from psistats.bridge.predictions import Moments
from psistats.prediction import adjoint, by_expansion, moments
from tests.oracles import assert_all_close
from tests.prediction.test_moments import RBFS, several

X = np.random.default_rng(0).normal(size=(20, 2))
SCALED = GaussianProcessRegressor(alpha=0.1, optimizer=None, normalize_y=True).fit(X, 7 * X**2)
GPS = (*(each.gp for each in several(RBFS)), SCALED)
SINGLE = np.array([[0.3, 0.1], [0.1001, 0.2]], np.float32).astype(float)


@pytest.fixture
def statuses(monkeypatch):
    seen, step = [], RbfEnsemble.step
    monkeypatch.setattr(by_expansion, "is_cheapest", lambda *_: True)
    monkeypatch.setattr(
        RbfEnsemble, "step", lambda *given: (found := step(*given), seen.append(found[0]))[0]
    )
    return seen


def both_passes(gps, variance, between=True, unused=()):
    operation = Moments(gps, None, between, True, True, False)
    operands = Operands(mean=X[:3], variance=np.array([variance], float))
    values = batches.values(operation, HOST, operands)
    upstream = [np.cos(9 * each.cumsum()).reshape(each.shape) for each in values[:-1]]
    upstream = [None if index in unused else each for index, each in enumerate(upstream)]
    wanted = {"mean": (3, 2), "variance": operands.variance.shape}
    return *values, *batches.gradients(operation, HOST, operands, [*upstream, values[-1]], wanted)


@pytest.mark.parametrize(
    "variance",
    [
        [0.1, 0.3],
        [0.1, 0],
        [[0.3, 0.1], [0.1001, 0.2]],
        SINGLE,
        [[0, 0], [0, 0.2]],
        [[0.1, 0.2], [0.2, 0.4]],
    ],
)
@pytest.mark.parametrize(("between", "unused"), [(True, ()), (True, (0, 1, 3)), (False, (2,))])
def test_it_gives_what_the_long_way_gives(variance, between, unused, statuses, monkeypatch):
    found = both_passes(GPS, variance, between, unused)
    for module in moments, adjoint:
        monkeypatch.setattr(module, "native_step", lambda *_: None)
    assert_all_close(found, both_passes(GPS, variance, between, unused), 1e-11)
    assert statuses == [native.OK]


@pytest.mark.parametrize(
    ("variance", "message"),
    [
        ([0.1, -1e-300], "it must be finite and non-negative"),
        ([0.1, np.inf], "it must be finite"),
        ([[1, 0.5], [0.4, 1]], "not symmetric"),
        ([[1, 1.001], [1.001, 1]], "not positive semi-definite"),
        ([[0, 1e-3], [1e-3, 1]], "not positive semi-definite"),
        ([[1, np.nan], [np.nan, 1]], "it must be finite"),
    ],
)
def test_bad_inputs_go_back_to_be_named(variance, message, statuses):
    with pytest.raises(ValueError, match=message):
        both_passes(GPS, variance)
    assert statuses == [DECLINED]


def test_doubtful_rows_go_on_without_being_computed_again(statuses, monkeypatch):
    line = np.linspace(-3, 3, 30)[:, None]
    gp, q = ps.Posterior.from_data(ps.RBF(), line, np.sin(line), 1e-10), ps.Gaussian([[0.1]], 1.0)
    with monkeypatch.context() as patch:
        patch.delattr(RbfEnsemble, "moments")
        found = ps.predict(gp, q)
    monkeypatch.setattr(moments, "native_step", lambda *_: None)
    assert_all_close(found[:2], ps.predict(gp, q)[:2], 1e-13)
    assert statuses == [DOUBTFUL]
