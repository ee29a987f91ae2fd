"""What crosses to the emulated device, and what is launched there."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

import psistats as ps
from psistats.backends import Settings
from psistats.backends.cuda import gpu as gpus
from psistats.backends.cuda.grids import BOTH, GRADIENTS, VALUES
from psistats.backends.cuda.schedule import Schedule
from psistats.backends.reference import NumpyBackend
from psistats.program.arguments import SUMMED, read_arguments, read_upstream
from psistats.program.loop import Consumer
from psistats.psicomp import engine_of
from psistats.rows import Form, Rows
from psistats.system.memory import Memory
from tests.cases import evaluate, random_case
from tests.conformance import (
    PAIRS,
    as_batch,
    random_expectations,
    random_problem,
    run,
)
from tests.cuda.suites import FORMS, REFERENCE, evaluate_on, on_host, put_case
from tests.models import problems
from tests.oracles import assert_all_close, assert_close

MANY_TERMS = ps.RBF(1.1, [0.9, 1.2]) + ps.RBF(0.6, 2.0) + ps.Linear(0.4) + ps.White(0.3)


@pytest.fixture
def seen(emulated, register, monkeypatch):
    """The arrays that go up, the sizes that come down, and the launches, with None for a wait."""
    register(emulated)
    run(emulated, random_problem(Form.FULL_GAUSSIAN, "psi1", "sum", (1, 1, 2)))  # its self-check
    gpu, seen = emulated.gpu(None), SimpleNamespace(up=[], down=[], launches=[])

    def watch(name, note):
        original = getattr(gpu.driver, name)
        monkeypatch.setattr(gpu.driver, name, lambda *given: (note(*given), original(*given))[1])

    def note_launch(kernel, grid, threads, job):
        seen.launches.append((kernel.__name__.removeprefix("emulate_psi_"), job[0]))

    watch("upload", lambda _, source: seen.up.append(source.copy()))
    watch("download", lambda target, _: seen.down.append(target.size))
    watch("launch", note_launch)
    watch("synchronize", lambda: seen.launches.append(None))
    return seen


def jobs(seen, ending):
    return [job for name, job in filter(None, seen.launches) if name.endswith(ending)]


def uploads_of(seen, array):
    """How often it has gone up, alone or joined to others."""
    return sum(each.tobytes().count(array.tobytes()) for each in seen.up)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("consumed", [False, True])
def test_Z_and_its_gradient_cross_once_for_all_terms_and_blocks(emulated, seen, form, consumed):
    Z, q, upstream = case = random_case(form, 9, 7, 2)
    arguments = read_arguments(MANY_TERMS, Z, put_case(emulated, *case)[1])[0]
    seen.up.clear()
    given, parts = read_upstream(arguments, *upstream)[0], []
    consumer = Consumer(lambda _, results: parts.append(results.gradients.Z), Memory())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("psistats.program.tape.Demand.default_rows", lambda *_: 4)
        program = engine_of(ps.PSICOMP()).program(arguments, SUMMED)
        dZ = program.backward(arguments, given, consumer=consumer if consumed else None).Z
    assert {int(job["rows"]) for job in jobs(seen, "backward")} == {4, 1}
    assert uploads_of(seen, Z) == seen.down.count(Z.size) == 1
    expected = REFERENCE.psiDerivativecomputations(MANY_TERMS, *upstream, Z, q).dZ
    assert_close(sum(parts) if consumed else dZ, expected, 1e-12)


def test_Z_on_the_device_never_leaves_it(emulated, seen):
    case = random_case(count=9, points=7, columns=2)
    there = put_case(emulated, *case)
    seen.up.clear()
    found = evaluate_on(ps.PSICOMP(GPU_direct=True), MANY_TERMS, *there)
    assert uploads_of(seen, case[0]) == seen.down.count(case[0].size) == 0
    assert_all_close(on_host(found), evaluate(REFERENCE, MANY_TERMS, *case), 1e-12)


def test_host_rows_go_up_once_for_a_whole_batch(emulated, seen):
    rows, expectations = random_expectations(Form.FULL_GAUSSIAN, 22)
    batch, arrays = as_batch(rows, expectations)
    upstreams = [np.ones(each.shape(22)) for each in expectations]
    found, expected = ([np.zeros(array.shape) for array in arrays] for _ in range(2))
    emulated.backward_many(batch, arrays, upstreams, found, Settings(block_rows=11))
    inputs = rows.variance[:11], rows.variance[11:], *(side.Z for side in expectations[4][:2])
    assert [uploads_of(seen, each) for each in inputs] == [1] * 4
    assert len(seen.down) == 3  # for each block of rows, and for all the rest
    NumpyBackend().backward_many(batch, arrays, upstreams, expected, Settings())
    assert_all_close(found, expected, 1e-12)
    seen.up.clear()
    found = emulated.forward_many(batch, arrays, Settings(block_rows=11))
    assert [uploads_of(seen, each) for each in inputs] == [1] * 4
    assert_all_close(found, NumpyBackend().forward_many(batch, arrays, Settings()), 1e-12)


@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        ("nothing", []),
        ("left Z", ["dz"]),
        ("right Z", ["dz"]),
        ("weights", ["dweights"]),
        ("probability", ["dprobability"]),
        ("scales", ["dparameters"]),
        ("mean", ["dmean"]),
    ],
)
def test_only_what_is_wanted_is_computed_and_fetched(emulated, seen, wanted, written):
    rows, expectations = random_expectations(Form.SPIKE_AND_SLAB, 5)
    left, right, weights, _ = cross = expectations[4]
    named = {"left Z": left.Z, "right Z": right.Z, "weights": weights, "scales": left.scales}
    chosen = (named | rows._asdict()).get(wanted)
    batch, arrays = as_batch(rows, [cross])
    results = [[np.zeros(each.shape) if each is chosen else None for each in arrays] for _ in "ab"]
    for backend, into in zip((emulated, NumpyBackend()), results, strict=True):
        backend.backward_many(batch, arrays, [np.ones(cross.shape(5))], into, Settings())
    sweeps = jobs(seen, "backward")
    assert len(sweeps) == 6 * len(written)  # pairs of terms
    outputs = "dmean", "dvariance", "dprobability", "dweights", "dz", "dparameters"
    assert all([name for name in outputs if job[name].any()] == written for job in sweeps)
    assert len(seen.down) == len(written)
    assert_all_close(*([each for each in into if each is not None] for into in results), 1e-12)


def test_one_sum_over_rows_takes_the_plain_kernels(seen):
    evaluate(ps.PSICOMP("emulator"), ps.RBF(), *random_case(columns=2))
    for name in "forward", "backward":
        assert [job["per_row"] for job in jobs(seen, f"plain_{name}")] == [0]
        assert sorted(job["per_row"] for job in jobs(seen, name)) == [0, 1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("pair", PAIRS)
def test_a_sweep_is_cut_by_rows_and_points_with_waits_between(
    emulated, seen, monkeypatch, form, pair
):
    monkeypatch.setattr(gpus, "WORK_PER_PROCESSOR", 20_000)
    problem = random_problem(form, pair, "weighted sums", (70, 30, 2))
    found = run(emulated, problem, Settings(launch_blocks=2))
    assert_all_close(found, run(NumpyBackend(), problem), 1e-12)
    assert all(job["rows"] <= 32 and np.diff(job["span"]) < 30 for job in jobs(seen, "ward"))
    names = "".join("|" if each is None else "s" * ("ward" in each[0]) for each in seen.launches)
    assert re.search(r"s\|+s", names)
    assert "sss" not in names


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wanted", [VALUES, GRADIENTS, BOTH])
@pytest.mark.parametrize(
    ("count", "points"), [(10**6, 100), (10**8, 20), (10**5, 1000), (1000, 10_000)]
)
def test_no_launch_of_a_large_problem_is_long(form, wanted, count, points):
    problem = random_problem(form, "symmetric", "sum", (1, points, 10))
    rows = (
        np.broadcast_to(each, (count, *each.shape[1:])) for each in problem.rows[: 2 + form % 2]
    )
    schedule = Schedule([[problem._replace(rows=Rows(*rows))]], wanted, Settings(), 20)
    ((grid,),) = schedule.grids
    assert 9 * grid.rows * grid.left_points * points < grid.work <= 20 * gpus.WORK_PER_PROCESSOR
    assert grid.warps >= 8 * 20  # and yet it fills the device


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("pair", PAIRS[1:])
@pytest.mark.parametrize("is_covariance", [False, True])
def test_with_no_room_for_all_points_the_splits_share_out_strips(
    emulated, seen, form, pair, is_covariance
):
    problem = random_problem(form, pair, "weighted sums", (5, 130, 2))._replace(
        is_covariance=is_covariance
    )
    least = emulated.footprint(problem, True, Settings()).least_device_bytes
    found = run(emulated, problem, Settings(memory_limit=least + 300_000))
    assert jobs(seen, "backward")[-1]["by_strips"]
    assert_all_close(found, run(NumpyBackend(), problem), 1e-12)


def test_array_kernels_are_cut_too(emulated, seen, monkeypatch):
    case = random_case(Form.FULL_GAUSSIAN, 300, 2, 2)
    there = put_case(emulated, *case, "strided")
    monkeypatch.setattr(gpus, "WORK_PER_PROCESSOR", 16 * 128 * 4)
    found = evaluate_on(ps.PSICOMP(), ps.RBF() + ps.Linear(), *there)
    assert_all_close(found, evaluate(REFERENCE, ps.RBF() + ps.Linear(), *case), 1e-12)
    for name in "contract", "convert", "check_range", "check_covariances", "gain":
        spans = np.array([job["span"] for job in jobs(seen, name)])
        assert spans[:, 0].any()
        assert np.diff(spans).max() <= 512
    assert max(math.prod(job["sizes"][4:]) for job in jobs(seen, "contract")) <= 4


def test_ctrl_c_gets_in_between_launches(emulated, seen, monkeypatch):
    problem = random_problem(Form.GAUSSIAN, "symmetric", "sum", (320, 9, 2))
    driver, used = emulated.gpu(None).driver, emulated.gpu(None).driver.used

    def wait():
        if jobs(seen, "forward"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(gpus, "WORK_PER_PROCESSOR", 100_000)
        patch.setattr(driver, "synchronize", wait)
        with pytest.raises(KeyboardInterrupt):
            emulated.forward(problem, Settings())
    assert [job["rows"] for job in jobs(seen, "forward")] == [32]
    assert driver.used == used
    assert_all_close(run(emulated, problem), run(NumpyBackend(), problem), 1e-12)


def test_one_launch_adds_up_several_partial_sums(emulated, seen):
    rng, gpu = np.random.default_rng(0), emulated.gpu(None)
    parts = [rng.integers(-99, 99, shape) for shape in [(1, 3), (32, 200), (33, 1), (6336, 3)]]
    with gpu.session():
        totals = [gpu.packed(np.ones(each.shape[1])) for each in parts]
        gpu.fold(list(zip(map(gpu.packed, parts), totals, strict=True)))
    assert_all_close(on_host(totals), [1 + each.sum(axis=0) for each in parts], 0)
    assert len(jobs(seen, "fold")) == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_single_pass_gives_values_and_gradients_from_the_same_sweeps(emulated, seen, form):
    rows, expectations = random_expectations(form, 37)
    (batch, arrays), rng = as_batch(rows, expectations), np.random.default_rng(0)
    upstreams = [rng.normal(size=each.shape(37)) for each in expectations]

    def results(backend):
        into = [np.zeros(array.shape) for array in arrays]
        return backend.single_pass_many(batch, arrays, upstreams, into, Settings()) + into

    assert_all_close(results(emulated), results(NumpyBackend()), 1e-12)
    assert not jobs(seen, "forward")
    assert all(job["values"] for job in jobs(seen, "backward"))


@pytest.mark.parametrize("kind", problems.KINDS)
def test_a_minibatch_step_makes_few_launches_and_waits(seen, kind):
    def counts(batches):
        model = problems.build(kind, problems.arrays(80, 5), backend="emulator", seed=0)
        seen.launches.clear(), seen.down.clear()
        model.optimize(max_iters=1, batch_size=80 // batches)
        waits = seen.launches.count(None)
        return np.array([len(seen.launches) - waits, waits + len(seen.down)])

    launches, waits = counts(2) - counts(1)
    assert 0 < launches <= 10
    assert 0 < waits <= 4
