"""Every registered backend that works here, and every instruction set, passes conformance."""

import pytest

import psistats as ps
from psistats import backends
from psistats.backends import Form, Settings, native
from psistats.backends.cpu import CpuBackend
from tests.conformance import Conformance, random_problem

NAMES = [name for name in ps.available_backends() if name != "cpu"]
VARIANTS = native.supported_variants() if "cpu" in ps.available_backends() else []


class TestRegistered(Conformance):
    @pytest.fixture(params=NAMES)
    def backend(self, request):
        return backends.load(request.param)


class TestNative(Conformance):
    @pytest.fixture(params=VARIANTS)
    def backend(self, request):
        return CpuBackend(request.param)


class InBlocks(CpuBackend):
    """Naming a block size keeps a few rows, as most of these tests have, off their own pass."""

    def _call(self, packing, arrays, settings):
        super()._call(packing, arrays, self._blocked(settings))

    def _plan(self, packing, arrays, settings):
        return super()._plan(packing, arrays, self._blocked(settings))

    def _blocked(self, settings):
        return settings._replace(block_rows=settings.block_rows or 32)


class TestNativeInBlocks(Conformance):
    @pytest.fixture(params=VARIANTS)
    def backend(self, request):
        return InBlocks(request.param)

    @pytest.fixture
    def form(self):
        return Form.GAUSSIAN

    def test_each_class_takes_its_own_pass(self, backend, form):
        problem = random_problem(form, "symmetric", "sum", (2, 3, 2))
        assert backend.footprint(problem, False, Settings()).block_rows > 1
        assert CpuBackend(backend.variant).footprint(problem, False, Settings()).block_rows == 1
