"""The unmodified kernels, driven by the real launch logic, on the CPU emulator."""

import re

import numpy as np
import pytest

from psistats.backends import Sensitivities, Settings
from psistats.backends.cuda import programs
from psistats.backends.cuda.layouts import LAYOUTS, primitive
from psistats.backends.reference import NumpyBackend
from psistats.errors import BackendError
from psistats.rows import Form
from tests.conformance import PAIRS, REDUCTIONS, random_problem, run, upstream_for
from tests.cuda.emulator import ORDERS, EmulatedBackend
from tests.cuda.suites import ALL_CHECKS, FORMS, Primitive
from tests.oracles import assert_all_close


class TestShuffled(Primitive):
    @pytest.fixture
    def backend(self, emulated):
        return emulated


if ALL_CHECKS:

    class TestReordered(Primitive):
        @pytest.fixture(params=["forward", "reverse"])
        def backend(self, request, emulated, monkeypatch):
            monkeypatch.setattr(emulated.gpu(None).driver, "order", ORDERS[request.param])
            return emulated

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("tier", [1, 2])
    def test_each_move_to_scratch_memory(emulated, form, tier):
        # Tier 2 shares its program with the conformance test of many columns.
        shape = (35, 34, LAYOUTS[form].cut_offs[0] + 2) if tier == 1 else (2, 33, 70)
        problem = random_problem(form, "cross", "weighted sums", shape)
        assert_all_close(run(emulated, problem), run(NumpyBackend(), problem), 1e-12)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("limit", [None, 40_000])
def test_allocations_stay_within_the_footprint(emulated, pair, reduction, limit):
    problem = random_problem(Form.SPIKE_AND_SLAB, pair, reduction, (200, 6, 2))
    settings, driver = Settings(memory_limit=limit), emulated.gpu(None).driver
    dweights = np.zeros((200, problem.weight_columns))
    into = Sensitivities(problem.rows.zeros(), np.zeros(problem.Z.shape), dweights)
    for backward in (False, True):
        driver.peak = before = driver.used
        if backward:
            emulated.backward(problem, upstream_for(problem), into, settings)
        else:
            emulated.forward(problem, settings)
        planned = emulated.footprint(problem, backward, settings).device_bytes
        assert 0.8 * planned <= driver.peak - before <= planned <= (limit or planned)
        assert driver.used == before


def test_too_little_scratch_memory_traps(emulated, monkeypatch):
    emulated.verify()
    monkeypatch.setattr("psistats.backends.cuda.schedule.scratch_lines", lambda *_: 5)
    with pytest.raises(BackendError, match="'emulator' failed on GPU 0: trap"):
        emulated.forward(random_problem(Form.GAUSSIAN, "psi1", "sum", (3, 2, 2)), Settings())


BARRIERS = ["the pairs are staged for their values", "the pairs are staged for their gradients"]
BARRIERS += ["the dimensions are staged", "the other points are staged", "the own point is staged"]
BARRIERS += ["the values are in", "the point's gradients are in"]


def test_every_barrier_is_listed():
    found = re.findall(r"__syncwarp\(\);(?:  // ([^,\n]*))?", primitive(Form.GAUSSIAN, 2).source())
    assert sorted(found) == sorted([*BARRIERS, "makes the compiler read the stage again"])


@pytest.mark.parametrize("barrier", BARRIERS if ALL_CHECKS else BARRIERS[:1])
@pytest.mark.usefixtures("emulated")
def test_a_missing_barrier_is_noticed(barrier, monkeypatch):
    problem = random_problem(Form.GAUSSIAN, "symmetric", "sum", (67, 13, 2))
    expected, source = run(NumpyBackend(), problem), programs.Program.source
    monkeypatch.setattr("psistats.backends.cuda.startup.first_fault", lambda *_: None)
    monkeypatch.setattr(
        programs.Program,
        "source",
        lambda program: source(program).replace(f"__syncwarp();  // {barrier}", "//"),
    )
    found = run(EmulatedBackend(), problem)
    with pytest.raises(AssertionError):
        assert_all_close(found, expected, 1e-12)
