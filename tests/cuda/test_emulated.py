"""The unmodified kernels, driven by the real launch logic, on the CPU emulator."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from psistats.backends import Sensitivities, Settings
from psistats.backends.cuda import programs
from psistats.backends.cuda.layouts import LAYOUTS, Variant
from psistats.backends.reference import NumpyBackend
from psistats.errors import BackendError
from psistats.rows import Form
from tests.conformance import PAIRS, REDUCTIONS, random_problem, run, upstream_for
from tests.cuda.emulator import ORDERS, EmulatedBackend
from tests.cuda.suites import ALL_CHECKS, Primitive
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

    @pytest.mark.parametrize(("form", "is_covariance"), LAYOUTS)
    @pytest.mark.parametrize("tier", [1, 2])
    def test_each_move_to_scratch_memory(emulated, form, is_covariance, tier):
        # One column is inactive. At tier 2 psi2 shares its program with the test of many columns.
        columns = LAYOUTS[form, is_covariance].cut_offs[0] + 2 if tier == 1 else 70
        problem = random_problem(form, "cross", "weighted sums", (35 // tier, 18, columns))
        problem = problem._replace(is_covariance=is_covariance)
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
    monkeypatch.setattr(Variant, "scratch_lines", lambda *_: 5)
    with pytest.raises(BackendError, match="'emulator' failed on GPU 0: trap"):
        emulated.forward(random_problem(Form.GAUSSIAN, "psi1", "sum", (3, 2, 2)), Settings())


if "-fsanitize=address" in os.environ.get("PSISTATS_EMULATOR_FLAGS", ""):

    def test_a_write_past_an_allocation_is_noticed():
        script = """from tests.cuda.emulator import EmulatedBackend
import dataclasses
gpu = EmulatedBackend().gpu(None)
with gpu.session():
    too_long = dataclasses.replace(gpu.zeros(1000), shape=(1001,))
    gpu.contract("n->n", gpu.zeros(1001), into=too_long)"""
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert done.returncode != 0
        assert "AddressSanitizer: heap-buffer-overflow" in done.stderr


BARRIERS = ["the tile is staged", "the tile's values and weights are in", "the lines are complete"]
BARRIERS += ["the parts of each line are summed", "the strip's last tile is done with"]
BARRIERS += ["the last partial sums have been read", "the magnitudes are in"]


def test_every_barrier_is_listed():
    source = Variant(Form.GAUSSIAN, 2).program.source()
    found = re.findall(r"__syncwarp\(\);(?:  // ([^,\n]*))?", source)
    assert sorted(found) == sorted([*BARRIERS, "makes the compiler read the stage again"])


@pytest.mark.parametrize("barrier", BARRIERS if ALL_CHECKS else BARRIERS[:1])
@pytest.mark.usefixtures("emulated")
def test_a_missing_barrier_is_noticed(barrier, monkeypatch):
    """Only mixed precision passes every barrier."""
    problem = random_problem(Form.GAUSSIAN, "symmetric", "weighted sums", (64, 19, 2))
    source, mixed = programs.Program.source, Variant(Form.GAUSSIAN, 2, is_mixed=True).program

    def without_barrier(program):
        return source(program).replace(f"__syncwarp();  // {barrier}", "//", program == mixed)

    monkeypatch.setattr("psistats.backends.cuda.startup.first_fault", lambda *_: None)
    settings = Settings(precision="mixed", launch_blocks=1)
    expected = run(EmulatedBackend(), problem, settings)
    monkeypatch.setattr(programs.Program, "source", without_barrier)
    with pytest.raises((AssertionError, BackendError)):
        assert_all_close(run(EmulatedBackend(), problem, settings), expected, 0)
