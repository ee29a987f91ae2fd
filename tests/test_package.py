"""The package as a whole: its imports, its documents, its examples and what users have stored."""

import ast
import importlib.util
import re
import subprocess
import sys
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
    "gpy models bridge",
    "prediction",
    "psicomp",
    "program",
    "expectations results",
    "covariances inputs backends cache plan",
    "rows labels",
    "arrays machine tracing",
    "device tensors frames",
    "errors files foreign locks",
]


def test_imports_point_down():
    level = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
    for path in (ROOT / "psistats").rglob("*.py"):
        own = path.relative_to(ROOT / "psistats").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *inner in ((prefix + alias.name).split(".") for alias in node.names):
                    if package == "psistats":
                        target = inner[0] if inner and inner[0] in level else "__init__"
                        assert level[target] >= level[own], f"{path} imports {target}"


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
        ("pseudotime.py --iterations 30", "matplotlib", r"day 0\.8\d+, pseudotime 0\.99"),
        ("digits.py --rows 100", "sklearn", r"Per evaluation: psistats \d+ ms, stock GPy [1-9]"),
        ("gplvm_torch.py --steps 5", "torch", r"step +5 +bound \d+"),
        ("gplvm_jax.py --steps 5", "jax", r"step +5 +bound \d+"),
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
