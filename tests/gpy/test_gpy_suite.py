"""GPy's own tests that reach a psicomp, run with the native backend in place."""

import os
import re
import subprocess
import sys
from pathlib import Path

import GPy
import pytest

MODULES = ["gp", "inference", "kernel", "minibatch", "model", "pickle", "util", "sparse_linalg"]
SELECTION = (
    "(PsiStatistics or bgplvm or uncertain or mrd or ssgplvm or multiout_regression or "
    "model_updates or no_plot_inducing or missing_data or model_concat or big_model) "
    "and not TestSparseGPMinibatch"
)
PLUGIN = """
import numpy as np
import psistats as ps
from GPy.kern.src import linear, psi_comp, rbf
from psistats.system import tracing

rbf.PSICOMP_RBF = lambda: ps.PSICOMP_RBF(backend="cpu")
linear.PSICOMP_Linear = lambda: ps.PSICOMP_Linear(backend="cpu")
psi_comp.PSICOMP_GH = lambda *args: ps.PSICOMP_GH(*args, backend="cpu")

class Counter(tracing.Listener):
    calls = 0
    def call_ended(self, trace):
        self.calls += 1

counter = Counter()
tracing.listeners.append(counter)

def pytest_runtest_setup():
    np.random.seed(0)

def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{counter.calls} calls to psistats")
"""


@pytest.mark.slow
def test_gpys_psi_tests_pass(tmp_path):
    folder = Path(GPy.__file__).parent / "testing"
    files = [str(path) for name in MODULES if (path := folder / f"test_{name}.py").exists()]
    (tmp_path / "swap_psicomp.py").write_text(PLUGIN)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "swap_psicomp",
        "-p",
        "no:cacheprovider",
        "--show-capture=no",
        "--tb=short",
    ]
    command += ["-o", "filterwarnings="]  # ours would apply, as GPy lies inside the checkout
    result = subprocess.run(
        [*command, *files, "-k", SELECTION],
        cwd=tmp_path,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "Agg"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= (31 if len(files) == 8 else 26)
    assert int(re.search(r"(\d+) calls to psistats", result.stdout)[1]) > 1000
