import pytest
from tests.conformance import Conformance
from tests.cuda.emulator import *
B=EmulatedBackend()
class TestE(Conformance):
    @pytest.fixture
    def backend(self): return B
