"""Sphinx's settings. The pages link to one another by file name, so that they also work unbuilt."""

import inspect
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

import psistats
import psistats.models

project, release = "psistats", psistats.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_mock_imports = ["jax", "torch"]
autodoc_typehints = "none"  # the docstrings give shapes, which say more
html_show_copyright = False
html_theme_options = {"page_width": "1100px", "body_max_width": "auto"}


def move_readme(app, path, page, content):
    content[0] = content[0].replace("image:: docs/", "image:: ")


def resolve_links(app, tree):
    """A link to a page becomes a cross-reference, and one to any other file a download."""
    for link in list(tree.findall(nodes.reference)):
        if not (target := link.get("refuri")) or "://" in target:
            continue
        text, own = nodes.inline("", link.astext()), {"refdoc": app.env.docname}
        if target.endswith(".rst"):
            kind = {"refdomain": "std", "reftype": "doc", "refexplicit": True, "refwarn": True}
            new = addnodes.pending_xref("", text, reftarget=Path(target).stem, **kind, **own)
        else:
            path = "../" + target.removeprefix("../")
            new = addnodes.download_reference("", text, reftarget=path, **own)
        link.replace_self(new)


def show_constructor(app, what, name, thing, *_):
    """paramz's metaclass hides the models' signatures."""
    if what == "class" and type(thing) is type(psistats.models.BayesianGPLVM):
        _, *given = inspect.signature(thing.__init__).parameters.values()
        return str(inspect.Signature([each.replace(annotation=each.empty) for each in given])), None
    return None


def setup(app):
    app.connect("autodoc-process-signature", show_constructor)
    app.connect("include-read", move_readme)
    app.connect("doctree-read", resolve_links, priority=1)
