"""Counts the instructions in the CUDA kernels' loops. It needs nvcc and nvdisasm, and no GPU.

python -m benchmarks.machine_code [Q]
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from psistats.backends.cuda.driver import COMPILER_OPTIONS
from psistats.backends.cuda.layouts import primitive
from psistats.rows import Form

KINDS = {
    "float64": ("DADD", "DMUL", "DFMA", "DSETP"),
    "global loads": ("LDG", "LD"),
    "global stores": ("STG", "ST", "RED", "REDG", "ATOMG"),
    "shared loads": ("LDS",),
}
# Each exponential has one of these, so they count the pairs that a turn of a loop takes.
_EXPONENTIAL = re.compile(r"DSETP.*, -1023,")


def compile_and_list(source: str) -> tuple[str, str]:
    """The assembler's log, and the machine code for sm_90."""
    with tempfile.TemporaryDirectory() as directory:
        file, cubin = Path(directory, "source.cu"), Path(directory, "out.cubin")
        file.write_text(source)
        command = ["nvcc", *COMPILER_OPTIONS, "--cubin", "-arch=sm_90", "-Xptxas=-v"]
        done = subprocess.run([*command, file, "-o", cubin], capture_output=True, check=True)
        return done.stderr.decode(), subprocess.check_output(["nvdisasm", "-c", cubin], text=True)


def loops_of(listing: str, kernel: str) -> tuple[list[str], list[range]]:
    """A kernel's instructions, and those from each label to the last branch back to it."""
    instructions: list[str] = []
    labels, ends = {}, {}
    for line in listing.split(f"\n.text.{kernel}:")[1].split("\n.text.")[0].splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@!?\w+ )?(.*)", line):
            instructions.append(instruction[1])
            target = re.match(r"BRA.*\((\.L_\w+)\)", instruction[1])
            if target and target[1] in labels:
                ends[labels[target[1]]] = len(instructions)
    return instructions, [range(*loop) for loop in ends.items()]


def count(instructions: list[str], times: int = 1) -> list[str]:
    names = Counter(re.split(r"\W", each)[0] for each in instructions)
    totals = len(instructions), *(sum(names[name] for name in kind) for kind in KINDS.values())
    return [f"{total / times:g}" for total in totals]


def report(form: Form, dims: int) -> None:
    log, listing = compile_and_list(primitive(form, dims).source())
    exponentials = dims if form == Form.SPIKE_AND_SLAB else 1
    for direction in "forward", "backward":
        kernel = f"psi_plain_{direction}"
        instructions, loops = loops_of(listing, kernel)
        found = {
            loop: sum(bool(_EXPONENTIAL.match(instructions[at])) for at in loop) for loop in loops
        }
        innermost = (loop for loop in loops if not any(each.start in loop[1:] for each in loops))
        pair = max(innermost, key=found.__getitem__)
        tile = min((loop for loop in loops if pair.start in loop[1:]), key=len)
        usage = re.search(rf"'{kernel}'.*?(\d+) bytes spill stores.*?Used (.*?)\n", log, re.DOTALL)
        assert usage
        print(f"{form.name.lower()}, {direction}: {usage[2]}, {usage[1]} bytes spilled")
        rows = {
            "": ["instructions", *KINDS],
            "a pair": count(instructions[pair.start : pair.stop], found[pair] // exponentials),
            "a tile": count([instructions[at] for at in tile if at not in pair]),
        }
        for name, cells in rows.items():
            print(f"{name:>8}", *(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    for each in Form:
        report(each, int(sys.argv[1]) if sys.argv[1:] else 10)
