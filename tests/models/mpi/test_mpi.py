"""Models whose rows are shared among real MPI ranks, all on this machine."""

import functools
import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from psistats.models import load
from tests.models.problems import KINDS, arrays, assert_close, build

ROOT, SECONDS = Path(__file__).parents[3], 120
# There are more ranks than cores, so one that waits must sleep rather than spin.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "10",
}
sizes = pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])


def launch(size, *arguments, folder=ROOT):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if not mpiexec or not importlib.util.find_spec("mpi4py"):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("this Python has no mpi4py, or no mpiexec beside it: pip install mpi4py mpich")
    command = [mpiexec, "-n", str(size), sys.executable, *arguments]
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, **ENVIRONMENT},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=SECONDS)[0]
        finally:
            process.terminate()  # which, unlike a kill, mpiexec passes on to its ranks
    return process.returncode, output


def results_of(job, size, folder):
    status, output = launch(size, "-m", "tests.models.mpi.on_ranks", job, folder)
    assert status == 0, output
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(size)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By number of ranks: the folder, then each rank's evaluations and its other results."""

    @functools.cache
    def run(size):
        folder = tmp_path_factory.mktemp("ranks")
        build("spike_and_slab").save(folder / "serial.npz")
        return folder, *zip(*results_of("agreement", size, folder), strict=True)

    return run


def assert_same_state(states, expected, tolerance=1e-10):
    """Ranks have identical shared parameters and gradients, and together are one process."""
    for state in states:
        np.testing.assert_equal(state["shared"], states[0]["shared"])
        assert state["bound"] == states[0]["bound"]
    assert_close(states[0]["bound"], expected["bound"], tolerance)
    shares = zip(*(state["own"] for state in states), strict=True)
    actual = [np.concatenate(share, axis=1) for share in shares] + states[0]["shared"]
    for pair, wanted in zip(actual, expected["own"] + expected["shared"], strict=True):
        assert_close(pair[0], wanted[0], tolerance)
        assert_close(pair[1], wanted[1], tolerance)


@sizes
def test_ranks_agree_with_one_process(runs, size):
    (alone,), evaluations = runs(1)[1], runs(size)[1]
    assert len(alone) == 22
    assert alone["complete", "gplvm"]["own"][0][0].shape == (41, 2)
    for case, expected in alone.items():
        assert_same_state([rank[case] for rank in evaluations], expected)


@sizes
def test_a_distributed_fit_follows_the_path_of_one_process(runs, size):
    (alone,), extras = runs(1)[2], runs(size)[2]
    assert_same_state([rank["early"] for rank in extras], alone["early"], 1e-8)
    assert_same_state([rank["tiny"] for rank in extras], alone["tiny"], 1e-8)
    assert_same_state([rank["whitened"] for rank in extras], alone["whitened"], 1e-5)
    assert_same_state([rank["raced"] for rank in extras], alone["raced"], 1e-5)
    assert_same_state([rank["named"] for rank in extras], alone["named"])
    assert_same_state([rank["informed"] for rank in extras], alone["informed"], 1e-8)
    for rank in extras:
        assert_close(rank["imputed"], alone["imputed"], 1e-6)
        assert rank["gain"] > 0
        assert_close(rank["named rows"], alone["named rows"], 1e-6)
        assert rank["checkgrad"]
        assert "kern.lengthscale" in rank["text"]
        assert rank["late"]["bound"] > rank["early"]["bound"] > rank["first"]
        assert_close(rank["placed"], alone["placed"], 1e-4)
        for stage in ("late", "random"):
            np.testing.assert_equal(rank[stage]["shared"], extras[0][stage]["shared"])


@sizes
def test_a_file_opens_on_any_number_of_ranks(runs, size):
    folder, _, extras = runs(size)
    for rank in extras:
        np.testing.assert_equal(rank["reloaded"], rank["late"])
    assert_same_state([rank["spread"] for rank in extras], runs(1)[2][0]["spread"])
    whole = load(folder / "fit.npz")
    assert_close(whole.log_likelihood(), extras[0]["late"]["bound"], 1e-10)
    assert whole.constraints["fixed"].size == 2


def test_minibatches_across_ranks(tmp_path):
    first, *others = results_of("minibatches", 3, tmp_path)
    for kind in KINDS:
        alone = build(kind, arrays(rows=400, points=8, gaps=0.1), seed=0)
        start = alone.log_likelihood()
        alone.optimize("minibatch", max_iters=15, batch_size=100)
        bound = first[kind]["bound"]
        assert bound - start == pytest.approx(alone.log_likelihood() - start, rel=0.05)
        assert_close(load(tmp_path / kind).log_likelihood(), bound, 1e-10)
        for rank in others:
            np.testing.assert_equal(*rank[kind, "twins"])  # the same seed gives the same fit
            np.testing.assert_equal(rank[kind]["shared"], first[kind]["shared"])
    values, kept = first["restarts"]
    assert kept == min(values) < max(values)
    for rank in (first, *others):
        assert (rank["stopped"], rank["restarts"]) == (2, first["restarts"])
        assert rank["interrupted"] > 0


@pytest.mark.slow
def test_ranks_hold_whole_sequences(tmp_path):
    (alone,), ranks = (results_of("with_times", size, tmp_path) for size in (1, 3))
    for rank in ranks:
        for name in "bound", "scales", "spread":
            assert_close(rank[name], alone[name], 1e-8)
        assert "sequence 'all' has rows on more than one rank" in rank["refusal"]
    assert_close(ranks[-1]["predicted"], alone["predicted"], 1e-8)
    assert_close(load(tmp_path / "times3.npz").log_likelihood(), alone["bound"], 1e-8)


def test_an_error_on_one_rank_is_raised_on_all(tmp_path):
    (raised, gain), other = results_of("errors", 2, tmp_path)
    assert (raised, gain) == other
    assert gain > 0  # the broken fits left their best
    expected = {
        "infinite": "ValueError: on rank 1: Y[0, 0] is inf",
        "columns": "is 4 on rank 0 and 3 on rank 1",
        "given": "are given must be the same on every rank, but is [] on rank 0 and ['Z'] on",
        "noise": "on rank 1: Z, the kernel or the noise differs",
        "refused": "ParameterError: on rank 1: X.variance[0, 0] is 0.0",
        "unequal": "ValueError: on rank 1: Z, the kernel or the noise differs",
        "shape": "ValueError: on rank 1: could not broadcast",
        "start": "LinAlgError: on rank 0",
        "backend": "RuntimeError: on rank 1: the device fell over",
        "interrupt": "KeyboardInterrupt: on rank 1",
        "save": "FileNotFoundError: on rank 0: cannot save",
        "optimizer": "only the optimizers 'lbfgsb' and 'minibatch' work across ranks",
    }
    for name, message in expected.items():
        assert message in raised[name]


def test_no_array_crosses_ranks_inside_a_pickle_and_ranks_may_end_apart(tmp_path):
    first, second = results_of("large", 2, tmp_path)
    assert first == second
    np.testing.assert_array_equal(load(tmp_path / "fit").Y, arrays(rows=1200)[0])


@pytest.mark.parametrize("how", ["raise", "exit", "finalize"])
def test_a_rank_that_ends_early_ends_the_job(how, tmp_path):
    status, output = launch(2, "-m", "tests.models.mpi.on_ranks", "end_early", tmp_path, how)
    assert status != 0
    assert ("rank 1 has exited" in output) == (how != "raise")
    assert "a slip in the user's script" in output or how == "finalize"


def test_the_example_resumes_from_its_checkpoint(tmp_path):
    bounds = []
    for _ in range(2):
        status, output = launch(
            2, ROOT / "examples/mpi_gplvm.py", "--iterations=2", folder=tmp_path
        )
        assert status == 0, output
        bounds.append(load(tmp_path / "mpi_gplvm.npz").log_likelihood())
    assert bounds[1] > bounds[0]
