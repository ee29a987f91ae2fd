"""Builds the native CPU backend: one plain shared library for each instruction set."""

import copy
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Fused multiply-adds are spelled out in the source, so that every compiler rounds alike.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread"]
VARIANTS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS["avx2"] = ["-mavx2", "-mfma"]
    VARIANTS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx2", "-mfma"]


class BuildLibraries(build_ext):
    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + ".so"

    def get_export_symbols(self, extension):
        return []

    def build_extensions(self):
        # All start at once, or else two cores would leave the third variant to run alone.
        with ThreadPoolExecutor(len(self.extensions)) as pool:
            list(pool.map(self.build_apart, self.extensions))

    def build_apart(self, extension):
        # The variants share a source file, and must not share its object file.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        try:
            builder.build_extension(extension)
        except Exception as error:
            self.warn(f"{extension.name} was not built, so psistats will be slower: {error}")


class PlatformWheel(bdist_wheel):
    def get_tag(self):
        # The libraries are loaded by ctypes, so one wheel serves every Python.
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            f"psistats.backends.libpsi_{name}",
            sources=["kernels/cpu/psi.cpp"],
            include_dirs=["kernels/cpu"],
            depends=sorted(str(path) for path in Path("kernels/cpu").rglob("*.h*")),
            language="c++",
            extra_compile_args=[*FLAGS, "-fvisibility=hidden", *flags],
            extra_link_args=["-pthread"],
            optional=True,
        )
        for name, flags in VARIANTS.items()
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": PlatformWheel},
)
