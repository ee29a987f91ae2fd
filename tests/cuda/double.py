"""Runs a command in which psistats and the real PyCUDA talk to a double of the CUDA driver.

    python -m tests.cuda.double COMMAND...

PyCUDA's "nvcc" is then this file too. It builds for the emulator; test_compilers.py covers nvcc.
"""

import ctypes
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda import emulator

ROOT = Path(__file__).parents[2]


def environment(directory):
    """Builds the double in ``directory``, and returns the variables that put it to use."""
    package = Path(importlib.util.find_spec("pycuda").origin).parent
    wanted = subprocess.check_output(["nm", "-Du", next(package.glob("_driver*.so"))], text=True)
    stubs = directory / "stubs.cpp"  # whatever else PyCUDA links to answers "not supported"
    stubs.write_text(
        "".join(
            f'extern "C" __attribute__((weak)) int {name}() {{ return 801; }}\n'
            for name in re.findall(r"\bcu[A-Z]\w+", wanted)
        )
    )
    steps = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True)
    headers = re.search(r'INCLUDES="-I(.+?)"', steps.stderr.decode())[1]
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    command += [f"-I{headers}", emulator.EQUIPMENT / "libcuda.cpp", stubs]
    subprocess.run([*command, "-o", directory / "libcuda.so.1"], check=True)
    nvcc = directory / "nvcc"
    nvcc.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {__spec__.name} nvcc "$@"\n')
    nvcc.chmod(0o755)

    def first_on(variable, path):
        return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))

    return os.environ | {
        "LD_LIBRARY_PATH": first_on("LD_LIBRARY_PATH", directory),
        "PATH": first_on("PATH", directory),
        "PYTHONPATH": first_on("PYTHONPATH", ROOT),
        "PSISTATS_EMULATOR_STORE": str(emulator.store()),
        "PSISTATS_DOUBLE": str(directory / "libcuda.so.1"),
        "PYCUDA_DISABLE_CACHE": "1",  # it must not keep these builds for a real GPU
    }


def load():
    """The double, for the tests that need it. They are skipped if it is not in use."""
    if "PSISTATS_DOUBLE" not in os.environ:
        import pytest  # not above, where it would slow each call of the stand-in for nvcc

        pytest.skip("run it with `python -m tests.cuda.double pytest ...`", allow_module_level=True)
    return ctypes.CDLL(os.environ["PSISTATS_DOUBLE"])


def stand_in_for_nvcc(arguments):
    source = Path(arguments[-1])
    source.with_suffix(".cubin").write_bytes(bytes(emulator.build(source.read_text())) + b"\0")


if __name__ == "__main__":
    if sys.argv[1] == "nvcc":
        stand_in_for_nvcc(sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as name:
            sys.exit(subprocess.call(sys.argv[1:], env=environment(Path(name))))
