"""Counts the instructions that the CUDA sweeps run. It needs nvcc and nvdisasm, and no GPU.

python -m benchmarks.machine_code [Q [M]]

The compiler's line table puts each instruction in a stage of the sweep, and each stage runs a known
number of times. A count is for one row and one distinct pair of a symmetric problem with one sum.
Lanes that idle in an instruction count as if they ran it.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from psistats.backends.cuda.driver import COMPILER_OPTIONS
from psistats.backends.cuda.layouts import Variant
from psistats.backends.device import MOST_MIXED_COLUMNS
from psistats.rows import Form

# Conversions and the first steps of divisions and roots take the float64 units too.
FLOAT64 = r"D(ADD|MUL|FMA|SETP|MNMX)|(F2F|I2F|F2I)\S*\.F64|MUFU\S*64"
VARIANTS = {
    "Gaussian": Variant(Form.GAUSSIAN, 0),
    "Gaussian, covariance": Variant(Form.GAUSSIAN, 0, is_covariance=True),
    "Gaussian, mixed": Variant(Form.GAUSSIAN, 0, is_mixed=True),
    "Gaussian, mixed covariance": Variant(Form.GAUSSIAN, 0, is_covariance=True, is_mixed=True),
    "spike-and-slab": Variant(Form.SPIKE_AND_SLAB, 0),
    "spike-and-slab, covariance": Variant(Form.SPIKE_AND_SLAB, 0, is_covariance=True),
    "spike-and-slab, mixed": Variant(Form.SPIKE_AND_SLAB, 0, is_mixed=True),
    "full": Variant(Form.FULL_GAUSSIAN, 0),
    "full, covariance": Variant(Form.FULL_GAUSSIAN, 0, is_covariance=True),
}
_UNROLLED = "Gaussian", "SpikeAndSlab"  # The others have loops within a stage, of unknown length.
_OF_TILES = "visit_pairs", "visit_tile"
# The names of these empty kernels reveal the strip's width and the pairs in flight.
_SHAPES = """
template <bool, int, int> __global__ void shape() {}
template <bool kBackward> constexpr int kWidest = psi::widest_strip<Form, kBackward>();
#define SHAPE(b) template __global__ void \\
    shape<b, kWidest<b>, psi::Sweeper<Form, b, true, kWidest<b>>::kInFlight>();
SHAPE(false) SHAPE(true)
"""


class Instruction(NamedTuple):
    text: str
    functions: frozenset[str]  # all that it was inlined through


def compile_and_list(source: str) -> tuple[str, str]:
    """The assembler's log, and the machine code for sm_90 with its line table."""
    with tempfile.TemporaryDirectory() as directory:
        file, cubin = Path(directory, "source.cu"), Path(directory, "out.cubin")
        file.write_text(source)
        command = ["nvcc", *COMPILER_OPTIONS, "--cubin", "-arch=sm_90", "-lineinfo", "-Xptxas=-v"]
        done = subprocess.run([*command, file, "-o", cubin], capture_output=True, check=True)
        listing = subprocess.check_output(["nvdisasm", "-c", "-gi", cubin], text=True)
        return done.stderr.decode(), listing


def instructions(source: str, listing: str, kernel: str) -> Iterator[Instruction]:
    """The kernel's own, without the subroutines for rare cases of division and roots."""
    function_at, name = {}, ""
    for number, line in enumerate(source.splitlines(), 1):
        definition = re.match(r"\s*(?:static )?PSI_INLINE .*?(\w+)\(", line)
        function_at[str(number)] = name = definition[1] if definition else name
    body = re.split(r"\n\.text\.|\n\$__internal", listing.split(f"\n.text.{kernel}:")[1])[0]
    functions: frozenset[str] = frozenset()
    for table, text in re.findall(r"((?:\s*//##.*\n)*)\s*/\*\w+\*/\s+(?:@!?\w+ )?(.*)", body):
        lines = re.findall(r'source\.cu", line (\d+)', table)
        functions = frozenset(map(function_at.__getitem__, lines)) or functions
        yield Instruction(text, functions)


def runs_of_stages(points: int, strip: int, in_flight: int) -> dict[str, int]:
    """How often each stage runs for a row. An instruction belongs to the first that it lies in."""
    ends = range((points - 1) % strip + 1, points + 1, strip)
    turns = 0
    for end in ends:
        first = max(0, end - strip)
        for left in range(end):
            turns += -(-(end - first) // in_flight) - max(0, left - first) // in_flight
    runs = {"visit_pairs": turns, "visit_tile": sum(ends), "largest": 1}
    runs |= dict.fromkeys(["prepare_right", "finish_right"], 0)  # They serve unequal kernels.
    runs |= dict.fromkeys(["prepare_left", "finish_left", "load_right", "store_right"], points)
    return runs | {"suits_single_precision": points, "finish_strip": len(ends), "": 1}


def count(code: list[Instruction], runs: dict[str, int], pattern: str) -> Counter[str]:
    """By stage, how many instructions that match the pattern run for a row."""
    found: Counter[str] = Counter()
    for each in code:
        if re.match(pattern, each.text):
            stage = next(name for name in runs if name in each.functions or not name)
            found[stage] += runs[stage]
    return found


def report(title: str, variant: Variant, points: int) -> None:
    source, pairs = variant.program.source() + _SHAPES, points * (points + 1) / 2
    log, listing = compile_and_list(source)
    print(title)
    for name in "values", "gradients", "single pass":
        is_backward = name != "values"
        kernel = "psi_plain_backward" if is_backward else "psi_plain_forward"
        strip, in_flight = re.findall(rf"shapeILb{is_backward:d}ELi(\d+)ELi(\d+)E", log)[0]
        usage = rf"(?s)'{kernel}'.*?(\d+) bytes spill s.*?(\d+) reg.*?(\d+) bytes smem"
        spilled, registers, shared = re.findall(usage, log)[0]
        runs = runs_of_stages(points, int(strip), int(in_flight))
        code = instructions(source, listing, kernel)
        ran = [each for each in code if name != "gradients" or "add_tile" not in each.functions]
        float64 = count(ran, runs, FLOAT64)
        of_tiles = [count(ran, runs, kind) for kind in (FLOAT64, "", "LDS|STS")]
        cells = [f"{sum(each[stage] for stage in _OF_TILES) / pairs:.1f}" for each in of_tiles]
        whole = f"{float64.total() / pairs:.1f}" if variant.layout.name in _UNROLLED else "-"
        _print_row(name, whole, *cells, strip, registers, shared, spilled)


def _print_row(name: str, *cells: str) -> None:
    print(f"  {name:<12}", *(f"{cell:>12}" for cell in cells))


if __name__ == "__main__":
    dims, points = [*map(int, sys.argv[1:]), *(10, 100)[len(sys.argv) - 1 :]]
    _print_row("", "float64,", *["in tiles:"] * 3)
    headings = "in all", "float64", "instructions", "shared", "strip", "registers", "shared bytes"
    _print_row("", *headings, "spilled")
    for label, each in VARIANTS.items():
        if not each.is_mixed or dims <= MOST_MIXED_COLUMNS[each.form]:
            report(label, each._replace(dims=dims), points)
