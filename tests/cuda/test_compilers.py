"""The sources compile to machine code with both of NVIDIA's compilers, which needs no GPU."""

import itertools
import re
import shutil
import subprocess

import pytest

from psistats.backends.cuda import programs
from psistats.backends.cuda.driver import COMPILER_OPTIONS
from psistats.backends.cuda.layouts import LAYOUTS, Variant
from psistats.backends.cuda.programs import ARRAYS, COVARIANCES, KERNELS
from psistats.backends.device import MOST_MIXED_COLUMNS
from psistats.rows import Form
from tests.cuda.suites import ALL_CHECKS, FORMS

EXACT = [Variant(form, 0, is_covariance) for form, is_covariance in LAYOUTS]
MIXED = [Variant(form, 0, is_mixed=True) for form, most in MOST_MIXED_COLUMNS.items() if most]
USUAL = [ARRAYS, COVARIANCES, Variant(Form.GAUSSIAN, 10).program]
CUT_OFFS = [each._replace(dims=dims).program for each in EXACT for dims in each.layout.cut_offs]
NVCC_CASES, NVRTC_CASES = ([(program, 90) for program in USUAL] for _ in range(2))
if ALL_CHECKS:  # the two share their back end, so each takes a part of the rest
    SMALL = [ARRAYS, COVARIANCES, *(each._replace(dims=2).program for each in EXACT + MIXED)]
    NVRTC_CASES += zip(SMALL, itertools.cycle([75, 80, 120]))
    NVRTC_CASES += [(Variant(form, 300).program, 90) for form in FORMS]
    NVCC_CASES += [(program, 90) for program in dict.fromkeys(CUT_OFFS)]
    NVCC_CASES += [(Variant(Form.GAUSSIAN, 0).program, 90)]


def each_of(cases):
    ids = [f"{each.file}{[v for _, v in each.macros]}-sm_{number}" for each, number in cases]
    return pytest.mark.parametrize(("program", "architecture"), cases, ids=ids)


@pytest.fixture
def nvcc(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not on the PATH")

    def compile_to_cubin(source, architecture=90):
        if isinstance(source, str):
            (tmp_path / "source.cu").write_text(source)
            source = tmp_path / "source.cu"
        command = ["nvcc", *COMPILER_OPTIONS, "--cubin", f"-arch=sm_{architecture}", "-Xptxas=-v"]
        command += [f"-I{programs.source_directory()}", source, "-o", tmp_path / "out.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return (tmp_path / "out.cubin").read_bytes(), done.stderr

    return compile_to_cubin


def check(program, architecture, cubin, log):
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.{name}".encode() in cubin for name in KERNELS[program.file])
    if program in USUAL + CUT_OFFS and architecture == 90:
        local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
        assert len(local) >= len(KERNELS[program.file])
        assert set(local) == {("0", "0", "0")}, log
        assert "warning" not in log


@each_of(NVCC_CASES)
def test_nvcc(nvcc, program, architecture):
    check(program, architecture, *nvcc(program.source(), architecture))


@each_of(NVRTC_CASES)
def test_nvrtc_as_cupy_calls_it(program, architecture):
    cupy = pytest.importorskip("cupy", minversion="14", reason="CuPy is not installed")
    pytest.importorskip("nvidia.cu13", reason="NVRTC's wheel is not installed")
    options = cupy._core.core.assemble_cupy_compiler_options(COMPILER_OPTIONS)
    options += ("-ftz=true", f"-arch=sm_{architecture}", "--device-as-default-execution-space")
    compiler = cupy.cuda.compiler._NVRTCProgram(program.source(), program.file, method="cubin")
    cubin, _ = compiler.compile((*options, "--ptxas-options=-v"))
    check(program, architecture, cubin, cupy.cuda.nvrtc.getProgramLog(compiler.ptr))


def test_each_file_compiles_on_its_own(nvcc):
    files = sorted(programs.source_directory().glob("*.cu"))
    assert [file.name for file in files] == sorted(KERNELS)
    for file in files:
        cubin, _ = nvcc(file)
        assert set(re.findall(rb"\.text\.(psi_\w+)", cubin)) == set(
            map(str.encode, KERNELS[file.name])
        )


def test_the_signature_table_matches_the_sources(nvcc):
    lines = ["#include <cstddef>", "#include <type_traits>", '#include "sweep/arguments.cuh"']
    lines += ['#include "arrays.cu"', '#include "covariances.cu"']
    kinds = {"u": "is_pointer_v", "i": "is_integral_v", "f": "is_floating_point_v"}
    for name in {"Dimension"}.union(*(jobs.values() for jobs in KERNELS.values())):
        layout = programs.struct(name)
        lines.append(f"static_assert(sizeof(psi::{name}) == {layout.itemsize});")
        for field, (kind, offset) in layout.fields.items():
            entry = f"std::remove_all_extents_t<decltype(psi::{name}::{field})>"
            entry = "decltype(psi::Span::end)" if field == "span" else entry
            lines.append(f"static_assert(offsetof(psi::{name}, {field}) == {offset});")
            lines.append(f"static_assert(std::{kinds[kind.base.kind]}<{entry}>);")
    assert nvcc("\n".join(lines))[0].startswith(b"\x7fELF")


def test_forms_and_sizes_get_their_own_programs():
    sources = {
        each._replace(dims=dims).program.source() for each in EXACT + MIXED for dims in (1, 2)
    }
    assert len(sources) == 16
    assert not any("#include" in source for source in sources)
