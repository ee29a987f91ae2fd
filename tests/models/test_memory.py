"""A model holds ``memory_limit``, or refuses with the least that would do."""

import re

import numpy as np
import pytest

import psistats as ps
from tests.memory import traced
from tests.models.problems import arrays, assert_close, build, side_information

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
WIDE = arrays(rows=40, points=16, outputs=200, gaps=0.1)
TALL = arrays(rows=2000, points=6, outputs=2)
CASES = {
    "many patterns": ("gplvm", WIDE, {}),
    "a sum": ("spike_and_slab", WIDE, {"kernel": ps.RBF() + ps.Linear() + ps.White()}),
    "many rows": ("gplvm", TALL, {}),
    "side information": ("gplvm", WIDE, side_information("gplvm", WIDE)[1]),
    "certain inputs": (
        "regression",
        arrays(rows=1500, points=30),
        {"kernel": ps.Matern32(), "X_variance": 0.0},
    ),
}


def least_of(error):
    return int(re.search(r"the least that works .* is memory_limit=(\d+)", str(error))[1])


def limited(case, limit):
    kind, given, options = CASES[case]
    # NumPy's memory can be traced, and the native backend's cannot.
    return build(kind, given, backend=ps.PSICOMP("numpy", memory_limit=limit), **options)


@pytest.mark.parametrize("case", CASES)
def test_an_evaluation_holds_the_least_limit_that_it_accepts(case):
    free = limited(case, None)
    least = least_of(traced(lambda: limited(case, 1))[0])
    assert least_of(traced(lambda: limited(case, least - 1))[0]) == least
    model = limited(case, least + 200_000)
    peak = traced(model.trigger_update)[1]
    assert peak < least + 200_000 + 4 * model.param_array.nbytes
    assert_close(model.log_likelihood(), free.log_likelihood(), 1e-9)
    assert_close(model.gradient, free.gradient, 1e-6)


def test_a_limit_is_refused_before_the_memory_is_taken():
    given = arrays(rows=20, points=100, outputs=100, gaps=0.3)
    error, peak = traced(lambda: build("gplvm", given, backend=ps.PSICOMP(memory_limit=10**6)))
    assert peak < 10**6 < 8 * 100**3 < least_of(error)
    build("gplvm", given, backend=ps.PSICOMP(memory_limit=least_of(error)))


@pytest.mark.parametrize("is_uncertain", [False, True])
def test_a_prediction_holds_the_limit(is_uncertain):
    limit, points = 3 * 10**6, np.tile(WIDE[1], (10 if is_uncertain else 60, 1))
    inputs = ps.Gaussian(points, 0.1) if is_uncertain else points
    model = limited("many patterns", limit)
    moments, peak = traced(lambda: model.predict(inputs))
    assert peak < limit + 2 * moments[0].nbytes
    assert_close(moments, limited("many patterns", None).predict(inputs), 1e-9)


@pytest.mark.parametrize(
    "infer",
    [lambda model, Y: model.infer_newX(Y, max_iters=1).mean, lambda model, Y: model.impute(Y)],
    ids=["infer_newX", "impute"],
)
def test_new_rows_stay_within_the_limit_or_are_refused(infer):
    model = build("gplvm", arrays(rows=600, points=16, outputs=200), backend=(own := ps.PSICOMP()))
    rows = WIDE[0][:8]  # with more patterns than the model has

    def place(limit):
        own.__init__(memory_limit=limit)  # A model could not be built with so low a limit.
        return traced(lambda: infer(model, rows))

    expected, error = place(None)[0], place(1000)[0]
    for limit in (least_of(error), 3 * least_of(error)):
        place(limit)  # which compiles what this blocking needs
        placed, peak = place(limit)
        assert peak < limit
        assert_close(placed, expected, 1e-8)
    assert isinstance(place(least_of(error) - 1)[0], MemoryError)
