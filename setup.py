"""Builds the native CPU backend: one plain shared library for each instruction set.

The libraries use nothing of Python's, so each takes one command, and none of Python's own flags.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# The target, such as linux-x86_64, win-amd64 or macosx-10.9-universal2. It is the one that this
# Python was built for, which may differ from the machine's.
PLATFORM = sysconfig.get_platform()
SYSTEM, MACHINE = PLATFORM.split("-")[0], PLATFORM.split("-")[-1]
IS_WINDOWS = SYSTEM.startswith("win")
ARCHITECTURES = {"universal2": ["arm64", "x86_64"], "amd64": ["x86_64"]}.get(MACHINE, [MACHINE])

# Fused multiply-adds are spelled out in the source, so that every compiler rounds alike.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-Ikernels/cpu"]
FLAGS += ["-shared", "-fPIC", "-fvisibility=hidden"]
X86_VARIANTS = {"avx2": ["-mavx2", "-mfma"]}
if SYSTEM != "macosx":  # where kernels/cpu/parallel/features.hpp would not choose it
    X86_VARIANTS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx2", "-mfma"]


def compiler(architectures):
    """The start of the command."""
    if IS_WINDOWS:
        # MSVC has no vector extensions, so pyproject.toml brings Zig's Clang. Any flags in the
        # environment are meant for MSVC.
        target = f"{architectures[0].replace('arm64', 'aarch64')}-windows-gnu"
        return [sys.executable, "-m", "ziglang", "c++", "-target", target, "-s"]
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-pthread"]
    if SYSTEM == "macosx":
        oldest = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or PLATFORM.split("-")[1]
        command += [f"-mmacosx-version-min={oldest}"]
        command += [word for each in architectures for word in ("-arch", each)]
    users_flags = " ".join(os.environ.get(name, "") for name in ("CXXFLAGS", "LDFLAGS"))
    return [*command, *shlex.split(users_flags)]


def library(variant, architectures, flags=()):
    extension = Extension(
        f"psistats.backends.libpsi_{variant}",
        sources=["kernels/cpu/psi.cpp"],
        depends=sorted(path.as_posix() for path in Path("kernels/cpu").rglob("*.h*")),
        optional=True,
    )
    extension.command = [*compiler(architectures), *FLAGS, *flags, *extension.sources]
    return extension


class BuildLibraries(build_ext):
    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + (".dll" if IS_WINDOWS else ".so")

    def run(self):
        # A failure must not leave an older build in place, whether in the source or in build/.
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().run()

    def build_extensions(self):
        # All start at once, or else two cores would leave the third variant to run alone.
        with ThreadPoolExecutor(len(self.extensions)) as pool:
            list(pool.map(self.build_extension, self.extensions))

    def build_extension(self, extension):
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as folder:  # for what a linker writes beside it
            built = Path(folder, target.name)
            try:
                subprocess.run([*extension.command, "-o", built], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                self.warn(f"{extension.name} was not built, so psistats will be slower: {error}")
            else:
                shutil.move(built, target)


class PlatformWheel(bdist_wheel):
    def get_tag(self):
        # The libraries are loaded by ctypes, so one wheel serves every Python.
        return "py3", "none", super().get_tag()[2]


libraries = [library("baseline", ARCHITECTURES)]
if "x86_64" in ARCHITECTURES:
    libraries += [library(name, ["x86_64"], flags) for name, flags in X86_VARIANTS.items()]

setup(ext_modules=libraries, cmdclass={"build_ext": BuildLibraries, "bdist_wheel": PlatformWheel})
