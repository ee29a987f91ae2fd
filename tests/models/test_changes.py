"""A refused change leaves a model as it was, and a copy of a part has a life of its own."""

import contextlib
import copy
import pickle
from operator import attrgetter, setitem

import numpy as np
import pytest

import psistats as ps
from psistats.models import load
from tests.models.problems import KINDS, assert_close, build


def constraints_of(part):
    return {str(key): places.copy() for key, places in part.constraints.items()}


def state(model):
    return {
        "bound": model.log_likelihood(),
        "flat": [array.copy() for array in (model.param_array, model.optimizer_array)],
        "values": [parameter.values.copy() for parameter in model.flattened_parameters],
        "gradient": model.gradient.copy(),
        "constraints": constraints_of(model),
        "updates": [model.update_model(), model.Z.update_model()],
    }


def several_at_once(model):
    model.update_model(False)
    model.Z[1] += 1
    model.kern.variance.unfix()
    model.X.variance[0].fix(0.0)
    model.update_model(True)


def minus_infinity(size):
    return np.full(size, -np.inf)


REFUSED = {
    "entry": lambda m: setitem(m.X.variance, (0, 0), 0),
    "slice": lambda m: setitem(m.X.binary_prob[2], 0, 1),
    "attribute": lambda m: setattr(m.kern, "lengthscale", [2, -1]),
    "in place": lambda m: m.Z.__iadd__(np.nan),
    "half a list": lambda m: setitem(m.Z, 0, [5.0, "five"]),
    "fixed group": lambda m: setitem(m.likelihood, slice(None), -1),
    "flat": lambda m: setitem(m, slice(None), -1),
    "flat, in a fixed group": lambda m: setitem(m, slice(-1, None), -1),
    "pattern": lambda m: setitem(m, ".*variance", -1),
    "optimizer_array": lambda m: setattr(m, "optimizer_array", m.optimizer_array * np.nan),
    "fix": lambda m: m.kern.lengthscale.fix(0),
    "fix a pattern": lambda m: m["Z|likelihood.variance"].fix(-1),
    "constrain": lambda m: m.X.variance.constrain_negative(warning=False),
    "constrain a group": lambda m: m.X.constrain_negative(warning=False),
    "constrain all": lambda m: m.constrain_bounded(-3, -2, warning=False),
    "constrain a pattern": lambda m: m["Z|X.variance"].constrain_negative(warning=False),
    "randomize": lambda m: m.randomize(minus_infinity),
    "randomize wrongly": lambda m: m.randomize(scale=-1),
    "randomize a group": lambda m: m.X.randomize(minus_infinity),
    "randomize a parameter": lambda m: m.Z.randomize(minus_infinity),
    "several": several_at_once,
    "start": lambda m: m.optimize(start=m.optimizer_array + 1e5),
    "restarts": lambda m: m.optimize_restarts(2, start=m.optimizer_array + 1e5),
}


@pytest.mark.parametrize("change", REFUSED.values(), ids=REFUSED)
def test_a_refused_change_leaves_the_model_as_it_was(change):
    model = build("spike_and_slab")
    model.likelihood.fix()
    model.kern.fix()
    model.kern.lengthscale.unfix()  # which is not followed by an evaluation
    before = state(model)
    with pytest.raises(ValueError, match=r"must be|strictly between|overflow|five|scale < 0"):
        change(model)
    np.testing.assert_equal(state(model), before)
    model.trigger_update()
    np.testing.assert_equal(state(model), before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_that_cannot_begin_loses_nothing(kind, tmp_path):
    model = build(kind)
    model.optimize(max_iters=3)
    before = state(model)
    with pytest.raises(np.linalg.LinAlgError):
        model.optimize(start=np.full(model.size, 1e5))
    with pytest.raises(FileNotFoundError):
        model.optimize(start=np.zeros(model.size), checkpoint=tmp_path / "absent" / "fit")
    np.testing.assert_equal(state(model), before)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_restarts_end_at_the_best_run(is_interrupted, tmp_path):
    model, path = build("gplvm"), tmp_path / "fit"
    model.optimize(max_iters=20)
    fitted = model.log_likelihood()

    def interrupt(_):
        if is_interrupted and len(model.optimization_runs) == 3:
            interrupted.append(True)
            raise KeyboardInterrupt

    interrupted = []
    with contextlib.suppress(KeyboardInterrupt):
        model.optimize_restarts(3, verbose=False, max_iters=1, checkpoint=path, callback=interrupt)
    assert bool(interrupted) == is_interrupted
    assert load(path).log_likelihood() == model.log_likelihood() > fitted


def test_a_backend_that_stays_broken_leaves_the_best_in_the_checkpoint(monkeypatch, tmp_path):
    model, seen = build("gplvm"), []

    def broken(*_):
        raise ps.BackendError("the device fell over")

    def watch(progress):
        seen.append(progress.bound)
        if len(seen) == 5:
            monkeypatch.setattr(np.linalg, "cholesky", broken)

    with pytest.raises(ps.BackendError):
        model.optimize(checkpoint=tmp_path / "fit", callback=watch)
    monkeypatch.undo()
    assert load(tmp_path / "fit").log_likelihood() == model.log_likelihood() == max(seen)


@pytest.mark.parametrize("updates", [True, False])
def test_save_evaluates_what_has_not_been(updates, tmp_path):
    model, path = build("gplvm"), tmp_path / "model"
    model.save(path)
    before = model.log_likelihood()
    model.update_model(updates)
    (model.X.variance.values if updates else model.X.variance)[0, 0] = 0
    with pytest.raises(ValueError, match=r"X.variance\[0, 0\] is 0"):
        model.save(path)
    assert load(path).log_likelihood() == before
    model[:] = expected = model.param_array + 0.01
    model.save(path)
    np.testing.assert_array_equal(load(path).param_array, expected)


DUPLICATES = {
    "method": lambda part: part.copy(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda part: pickle.loads(pickle.dumps(part)),
}


@pytest.mark.parametrize("duplicate", DUPLICATES.values(), ids=DUPLICATES)
@pytest.mark.parametrize("path", ["kern", "kern.rbf", "kern.rbf.variance", "X", "likelihood", "Z"])
def test_a_part_can_be_copied_alone(path, duplicate):
    model = build("spike_and_slab", kernel=ps.RBF(1.5) + ps.Bias())
    model.Z[1].fix()
    model.kern.rbf.lengthscale.fix()
    before, part = state(model), attrgetter(path)(model)
    twin = duplicate(part)
    assert type(twin) is type(part)
    assert not twin.has_parent()
    np.testing.assert_array_equal(twin.param_array, part.param_array)
    np.testing.assert_equal(constraints_of(twin), constraints_of(part))
    twin.flattened_parameters[0][:] = 0.25
    assert twin.param_array.flat[0] == 0.25
    twin.fix()
    np.testing.assert_equal(state(model), before)
    part.flattened_parameters[0][:] = 0.25
    assert model.log_likelihood() != before["bound"]


@pytest.mark.parametrize("name", ["deepcopy", "pickle"])
def test_parts_that_are_copied_with_their_model_stay_its_parts(name):
    model = build("gplvm")
    model.Z[1].fix()
    kern, twin, Z, row = DUPLICATES[name]([model.kern, model, model.Z, model.Z[1]])
    assert row.is_fixed
    assert_close(row, model.Z[1], 0)
    for each_kern, each_Z in ((kern, Z), (model.kern, model.Z)):
        each_kern.variance = 2.0
        each_Z[0] = 0.0
    np.testing.assert_equal(state(twin), state(model))
    assert repr(kern.to_kernel()) == repr(model.kern.to_kernel())
