"""Every registered backend that works here, and every instruction set, passes conformance."""

import pytest

import psistats as ps
from psistats import backends
from psistats.backends import native
from psistats.backends.cpu import CpuBackend
from tests.conformance import Conformance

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
