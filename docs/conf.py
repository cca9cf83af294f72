"""Sphinx's settings for the manual."""

import inspect
from annotationlib import Format, get_annotations
from pkgutil import resolve_name
from typing import Any

project = "pycox-dha"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
exclude_patterns = ["_build", "jupyter_execute", "**/.ipynb_checkpoints"]
templates_path = ["_templates"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
smartquotes_action = "q"  # Two hyphens start an option, and must not become a dash.


def own_members(name: str) -> list[str]:
    """Name a class's methods and properties that this package defines, and not its hosts."""
    members = inspect.classify_class_attrs(resolve_name(name))
    own = [
        member
        for member in members
        if member.defining_class.__module__.startswith("pycox_dha")
        and member.kind != "data"
        and not member.name.startswith("_")
        and not member.name.endswith("_request")  # scikit-learn writes these into each subclass.
    ]
    return [m.name for m in sorted(own, key=lambda m: (m.kind == "property", m.name))]


def _quote_annotations(app: object, function: object, is_method: bool) -> None:
    """Spare autodoc from evaluating types that are imported only for type checking."""
    if inspect.isfunction(function):
        function.__annotations__ = get_annotations(function, format=Format.STRING)


def setup(app: Any) -> None:
    app.connect("autodoc-before-process-signature", _quote_annotations)


autosummary_context = {"own_members": own_members}
suppress_warnings = ["config.cache"]  # Sphinx cannot cache that function, and need not.
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
default_role = "literal"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False
copybutton_selector = "div:not(.highlight-text, .output) > div.highlight > pre"
