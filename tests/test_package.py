"""The package as a whole: its imports, its documents, its examples and what users have stored."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from docutils import nodes
from docutils.core import publish_doctree

import psistats as ps
from psistats import backends
from tests.cases import random_case
from tests.oracles import assert_close

ROOT = Path(__file__).parent.parent
# The two that are left out need Sphinx, and `make docs` checks them.
PAGES = [page for page in sorted(ROOT.glob("docs/*.rst")) if page.stem not in ("api", "index")]
# A module may import from its own line and those below.
LAYERS = [
    "__main__ __init__",
    "tools torch jax sklearn",
    "gpy gpytorch models bridge",
    "integrals",
    "prediction",
    "psicomp",
    "engine",
    "program",
    "expectations results",
    "covariances inputs backends cache plan",
    "rows",
    "arrays system",
    "errors foreign",
]


MODEL_LAYERS = [
    "__init__ embedding",
    "gplvm regression",
    "base",
    "fitting storage",
    "adapter",
    "starts new_rows plots",
    "optimize",
    "dynamics",
    "inference",
    "data",
    "mpi",
]


def imports_within(package):
    """Yields each module's path below the package, and the dotted name of all that it imports."""
    folder = ROOT.joinpath(*package.split("."))
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                own = path.relative_to(folder).with_suffix("").parts
                yield from ((own, prefix + alias.name) for alias in node.names)


@pytest.mark.parametrize(
    ("package", "layers"), [("psistats", LAYERS), ("psistats.models", MODEL_LAYERS)]
)
def test_imports_point_down(package, layers):
    level = {name: depth for depth, line in enumerate(layers) for name in line.split()}
    for own, name in imports_within(package):
        if f"{name}.".startswith(f"{package}."):
            target = name.removeprefix(package).lstrip(".").partition(".")[0]
            assert level.get(target, level["__init__"]) >= level[own[0]], f"{own} imports {name}"


def test_only_the_cuda_backend_knows_cuda():
    for own, name in imports_within("psistats"):
        if own[:2] != ("backends", "cuda"):
            assert not name.startswith("psistats.backends.cuda"), f"{own} imports {name}"


def test_the_modules_of_the_models_import_in_no_circle():
    needs = defaultdict(set)
    for own, name in imports_within("psistats.models"):
        needs[".".join(["psistats.models", *own])] |= {name, name.rpartition(".")[0]}
    assert "psistats.models.base" in list(graphlib.TopologicalSorter(needs).static_order())


def test_the_models_keep_their_libraries_and_their_insides_to_themselves():
    for own, name in imports_within("psistats.models"):
        home = {"paramz": "adapter", "mpi4py": "mpi"}.get(name.partition(".")[0], own[0])
        assert own[0] == home, f"{own} imports {name}"
        assert "cuda" not in name, f"{own} imports {name}"
    used = {name for _, name in imports_within("psistats.sklearn") if ".models" in name}
    assert used == {"psistats.models.embedding", "psistats.models.load"}


def test_starts_and_new_rows_do_not_know_how_the_rows_are_shared():
    for folder in "starts", "new_rows":
        paths = list(ROOT.glob(f"psistats/models/{folder}/*.py"))
        assert paths
        assert [path for path in paths if "ranks" in path.read_text(encoding="utf-8")] == []


def test_a_listing_of_each_folder_fits_on_a_screen_and_models_have_types():
    tops = "psistats", "kernels", "tests", "benchmarks"
    kinds = ".py", ".h", ".hpp", ".cpp", ".cu", ".cuh"
    sources = [path for top in tops for path in (ROOT / top).rglob("*") if path.suffix in kinds]
    [(fullest, count)] = Counter(path.parent for path in sources).most_common(1)
    assert count <= 20, fullest
    for path in (ROOT / "psistats").rglob("*.py"):
        assert not re.search(r"\bmodel: Any\b", path.read_text(encoding="utf-8")), path


def test_import_and_a_small_call_need_only_numpy_and_xxhash():
    script = """
import sys, numpy, xxhash
before = set(sys.modules)
import psistats as ps
ps.PSICOMP().psicomputations(ps.RBF() + ps.Linear(), [[0.0]], ps.Gaussian([[0.0]], 1))
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - {"numpy"} == {"psistats"}


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
@pytest.mark.parametrize("page", [ROOT / "README.rst", *PAGES], ids=lambda page: page.name)
def test_page_parses_links_resolve_and_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_the_recipe_gives_a_backend_that_is_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(backends._BUILT_IN, "mine", "")
    monkeypatch.setitem(backends._started, "mine", run_page(ROOT / "docs/extending.rst")["Mine"]())
    kern, (Z, q, _) = ps.RBF(1.2, [1, 2, 3]) + ps.RBF(active_dims=1) + ps.Linear(), random_case()
    assert ps.checkgrad(kern, Z, q, "mine")
    found, expected = (ps.cross_psi2(kern, Z, kern, -Z[:2], q, name) for name in ("mine", "numpy"))
    assert_close(found, expected, 1e-13)


def run_page(page):
    """Returns the names that its examples define."""
    settings = {"halt_level": 2, "syntax_highlight": "none"}
    tree = publish_doctree(page.read_text(encoding="utf-8"), str(page), settings_overrides=settings)
    for node in tree.findall(lambda node: isinstance(node, nodes.reference | nodes.image)):
        target = node.get("refuri") or node.get("uri") or ""
        assert "://" in target or (page.parent / target).exists(), target
    namespace = {"__name__": "manual"}
    for block in tree.findall(nodes.literal_block):
        if "python" in block["classes"] and "no-test" not in block["classes"]:
            for framework in re.findall(r"^import (torch|jax)$", block.astext(), re.MULTILINE):
                pytest.importorskip(framework)
            exec(compile(block.astext(), str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("name", ["", ".backends", ".models", ".sklearn"])
def test_every_public_name_has_a_docstring_for_the_reference(name):
    module = importlib.import_module(f"psistats{name}")
    assert [each for each in module.__all__ if not getattr(module, each).__doc__] == []


@pytest.mark.parametrize(
    ("command", "needs", "says"),
    [
        ("forecast.py", "matplotlib", r"fed back, the 95% band holds [89]\d%"),
        (
            "sensitivity.py",
            "sklearn",
            r"indices \[0.31 0.44 0\. +\] and total ones \[0.56 0.4[45] 0.24",
        ),
        ("time_series.py", "matplotlib", r"error in the gap: 0\.[01]\d+"),
        ("pseudotime.py --iterations 30", "matplotlib", r"day 0\.8\d+, pseudotime 0\.99"),
        ("digits.py --rows 100", "sklearn", r"Per evaluation: psistats \d+ ms, stock GPy [1-9]"),
        ("gplvm_torch.py --steps 5", "torch", r"step +5 +bound \d+"),
        ("gplvm_jax.py --steps 5", "jax", r"step +5 +bound \d+"),
        ("deep_gp.py --steps 20", "torch", r"Test error 0\.\d+"),
        ("state_space.py --steps 10", "torch", r"Error of the learnt dynamics: 0\.\d+"),
        ("mpc.py --steps 2", "torch", r"Step 2: .* chance of the limit [012]\.\d%"),
        ("pilco.py --rounds 1 --evaluations 3", "torch", r"Round 1: expected cost 0\.\d+"),
    ],
)
def test_example_runs(command, needs, says, tmp_path):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"{needs} is not installed; .ci/run runs this example")
    script, *arguments = command.split()
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert re.search(says, output), output
    bounds = [int(bound) for bound in re.findall(r"bound (\d+)", output)]
    assert bounds[-1] > bounds[0] if bounds else list(tmp_path.glob("*.png"))
