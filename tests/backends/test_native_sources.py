"""The layout of the CPU backend's sources. These tests need no built library."""

import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "kernels" / "cpu"
# A file may include from its own folder and from the lines below it.
LAYERS = [
    "psi.cpp",
    "methods moments covariance smoothing",
    "inputs",
    "layout",
    "parallel",
    "api.h",
]


def test_includes_are_written_from_the_top_folder_and_point_one_way():
    depth = {name: line for line, names in enumerate(LAYERS) for name in names.split()}
    files = [path.relative_to(SOURCES) for path in SOURCES.rglob("*.[ch]*")]
    assert {file.parts[0] for file in files} == set(depth)
    for file in files:
        text = (SOURCES / file).read_text(encoding="utf-8")
        for included in map(Path, re.findall(r'#include "(.+)"', text)):
            assert included in files, f"{file} includes {included}, which is no path from the top"
            source, target = file.parts[0], included.parts[0]
            assert source == target or depth[source] < depth[target], f"{file} includes {included}"
