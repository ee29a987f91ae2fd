"""Shows that the sanitized run can fail. `.ci/cuda` names this file in that run alone."""

import subprocess
import sys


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
