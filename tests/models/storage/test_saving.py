"""Saved files: what they keep, and what happens when they are damaged, newer or half written."""

import json
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from paramz.transformations import Logexp

import psistats as ps
from psistats.models import SSGPLVM, load
from psistats.models.storage import archive
from tests.models.dense import plain_bound
from tests.models.problems import KINDS, arrays, assert_close, build, informed
from tests.system.drafts import age_on_windows

# `elaborate("spike_and_slab")`, saved by two ranks in format 1. Never write it again.
VERSION_1 = Path(__file__).parent / "version1.npz"
# `labelled()`, saved in format 2. Never write it again.
VERSION_2 = VERSION_1.with_name("version2.npz")
APPROXIMATE = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")


def elaborate(kind, **options):
    """A model that uses everything that the format holds."""
    twice = ps.RBF(0.8, [1.2], active_dims=slice(1, None))
    kernel = twice * ps.Linear(0.5, active_dims=0) + twice + ps.Bias(0.3) + ps.White(0.1)
    if kind == "spike_and_slab":
        options["pi"] = [0.3, 0.6]
    given = arrays(rows=6, points=3, outputs=3, gaps=0.2)
    model = build(kind, given, kernel=kernel, jitter=1e-7, **options)
    model.Z[1].fix()
    model.kern.bias.variance.constrain_bounded(0.1, 2.0, warning=False)
    model.likelihood.variance.constrain_positive(warning=False)
    model.kern.white.variance.unconstrain_positive()
    if kind != "regression":
        model.X.variance[:, 1].fix()
    return model


def labelled():
    """A model that uses what format 2 added."""
    given = arrays(rows=6, points=3, outputs=3, gaps=0.2)
    Y, X = (
        pd.DataFrame(given[0], columns=["a", "größe", 7]),
        pd.DataFrame(given[1], columns=[*"uv"]),
    )
    known = pd.DataFrame(np.arange(12).reshape(6, 2) % 5, columns=["dose", "age"])
    options = {"X": X, "Y": Y, "covariates": known, "Z": np.c_[given[3], given[3]], "seed": 0}
    kernel = ps.Matern32(1.2, [0.7, 1.1], [0, 1]) + ps.Linear([0.1, 0.2], [2, 3])
    model = informed("gplvm", given, kernel=kernel, backend=ps.PSICOMP_GH(3), **options)
    model.Z[1].fix()
    return model, Y, X, known


def constraints_of(model):
    return {(type(key), str(key)): indices.tolist() for key, indices in model.constraints.items()}


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as source:
        members = {member: source.read(member) for member in source.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as target:
        for member, content in members.items():
            target.writestr(member, content)


@pytest.fixture
def saved(tmp_path):
    build("gplvm").save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_is_the_same_model(kind, tmp_path):
    model = elaborate(kind, center=True)
    model.optimize(max_iters=2)
    model.save(str(tmp_path / "model.npz"))
    loaded = load(tmp_path / "model.npz")
    assert type(loaded) is type(model)
    assert str(loaded) == str(model)
    assert constraints_of(loaded) == constraints_of(model)
    np.testing.assert_array_equal(loaded.Y, model.Y)
    np.testing.assert_array_equal(loaded.predict(loaded.X), model.predict(model.X))
    for each in (model, loaded):
        each.optimize(max_iters=2)
    np.testing.assert_array_equal(loaded.param_array, model.param_array)


@APPROXIMATE
@pytest.mark.parametrize(
    "backend",
    [ps.PSICOMP(nodes=9), ps.PSICOMP_GH(3), ps.PSICOMP(tolerance=1e-3)],
    ids=["nodes", "degree", "tolerance"],
)
def test_the_quadrature_rule_is_saved(backend, tmp_path):
    model, path = build("gplvm", kernel=ps.Matern32(), backend=backend), tmp_path / "model"
    model.save(path)
    assert load(path).log_likelihood() == model.log_likelihood()
    plain, finer = ps.PSICOMP(threads=1), ps.PSICOMP(nodes=100)
    assert load(path, plain).log_likelihood() == model.log_likelihood()
    assert "mixture" in plain.plan(ps.Matern32(), model.Z, ps.Gaussian(model.Z, 1)).method
    expected = build("gplvm", kernel=ps.Matern32(), backend=finer).log_likelihood()
    assert load(path, finer).log_likelihood() == expected != model.log_likelihood()


@APPROXIMATE
def test_a_file_of_version_2_opens_whole():
    loaded, (expected, *frames) = load(VERSION_2), labelled()
    assert constraints_of(loaded) == constraints_of(expected)
    assert_close(loaded.log_likelihood(), expected.log_likelihood(), 1e-10)
    Y, X, known = (frame.iloc[:, ::-1] for frame in frames)
    assert_close(loaded.predict(X, known), expected.predict(*map(np.array, frames[1:])), 1e-9)
    placed = expected.infer_newX(*map(np.array, frames[::2]), max_iters=2)
    assert_close(loaded.infer_newX(Y, known, max_iters=2).mean, placed.mean, 1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_side_information_is_saved_and_copied(kind, tmp_path):
    model = informed(kind, arrays(gaps=0.1))
    model.optimize(max_iters=2, checkpoint=tmp_path / "model")
    twins = [load(tmp_path / "model"), model.copy(), pickle.loads(pickle.dumps(model))]
    for each in (model, *twins):
        each.optimize(max_iters=2)
        np.testing.assert_array_equal(each.param_array, model.param_array)
        assert_close(each.predict(each.X), model.predict(model.X), 1e-12)
        assert_close(each.relevance(standardized=True), model.relevance(standardized=True), 0)


def test_a_file_of_version_1_opens_whole():
    loaded, expected = load(VERSION_1), elaborate("spike_and_slab")
    assert type(loaded) is SSGPLVM
    assert loaded.jitter == 1e-7
    assert repr(loaded.kern.to_kernel()) == repr(expected.kern.to_kernel()).replace(
        "slice(1, None, None)", "[1]"
    )
    assert constraints_of(loaded) == constraints_of(expected)
    np.testing.assert_allclose(loaded.Y, expected.Y, rtol=1e-13)
    assert_close(loaded.param_array, expected.param_array, 1e-13)
    assert_close(loaded.log_likelihood(), plain_bound(expected, np.array([0.3, 0.6])), 1e-10)


def test_numpy_can_read_the_file(saved):
    with np.load(saved, allow_pickle=False) as file:
        assert json.loads(file["header.json"])["version"] == 3
        np.testing.assert_array_equal(file["shard0/Y"], arrays()[0])


def test_a_newer_file_asks_for_an_upgrade(saved):
    rewrite(saved, "header.json", lambda text: json.dumps({**json.loads(text), "version": 4}))
    with pytest.raises(ValueError, match=r"format 4 by a newer psistats.*Upgrade"):
        load(saved)


def test_damage_is_never_misread(saved):
    intact, expected, refusals = saved.read_bytes(), load(saved), []
    for place in range(0, len(intact), 37):
        flipped = intact[:place] + bytes([intact[place] ^ 0x10]) + intact[place + 1 :]
        for content in (intact[:place], flipped):
            saved.write_bytes(content)
            try:
                loaded = load(saved)
            except ValueError as error:
                refusals.append(str(error))
            else:  # a date, say, was hit
                assert loaded.log_likelihood() == expected.log_likelihood()
    assert len(refusals) > len(intact) // 37
    assert all(f"{saved} is damaged" in message for message in refusals)


def test_pickles_are_refused(saved, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    rewrite(saved, "Z.npy", lambda _: (tmp_path / "objects.npy").read_bytes())
    with pytest.raises(ValueError, match=r"is damaged.*allow_pickle"):
        load(saved)
    saved.write_bytes(pickle.dumps(build("gplvm")))
    with pytest.raises(ValueError, match="is not a saved psistats model"):
        load(saved)


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    before, add = saved.read_bytes(), archive._add

    def fill_the_disk(file, name, array):
        if name.endswith("X_variance"):
            raise OSError("No space left on device")
        add(file, name, array)

    monkeypatch.setattr(archive, "_add", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        build("regression").save(saved)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


def test_a_read_only_file_is_not_replaced(saved):
    before = saved.read_bytes()
    saved.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        build("regression").save(saved)
    assert saved.read_bytes() == before
    saved.chmod(0o600)
    mode = saved.stat().st_mode
    build("regression").save(saved)
    assert saved.read_bytes() != before
    assert saved.stat().st_mode == mode


@pytest.mark.skipif(sys.platform != "win32", reason="other systems replace an open file")
def test_windows_waits_a_moment_for_an_open_file_and_then_names_the_cause(saved):
    before = saved.read_bytes()
    with saved.open("rb") as reader:
        with pytest.raises(PermissionError, match="because it is open"):
            build("regression").save(saved)
        assert reader.read() == before
        assert os.listdir(saved.parent) == [saved.name]
        model = build("regression")
        threading.Timer(0.5, reader.close).start()
        model.save(saved)
    assert type(load(saved)) is type(model)


def test_a_loaded_model_can_be_saved_over_its_own_file(saved):
    model = load(saved)
    model.likelihood.variance = 0.375
    model.save(saved)
    assert load(saved).likelihood.variance == pytest.approx(0.375)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes among files")
def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        build("regression").save(tmp_path / "pipe")


def test_the_next_save_clears_up_after_a_killed_one_but_not_a_running_one(saved):
    script = """
import os, sys
from psistats.models import load
model = load(sys.argv[1])
os.fsync = lambda _: print(flush=True) or input()
model.save(sys.argv[1])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, saved], **pipes) as writer:
        writer.stdout.readline()
        age_on_windows(saved.parent)
        build("regression").save(saved)
        assert len(os.listdir(saved.parent)) == 2
        writer.kill()
    build("regression").save(saved)
    assert os.listdir(saved.parent) == [saved.name]


def test_a_constraint_of_the_users_own_is_not_dropped(tmp_path):
    class Mine(Logexp):
        pass

    model = build("gplvm")
    model.kern.variance.constrain(Mine(), warning=False)
    with pytest.raises(ValueError, match="type Mine cannot be saved"):
        model.save(tmp_path / "model")
