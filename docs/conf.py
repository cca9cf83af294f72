"""Sphinx's settings for the manual."""

import inspect
from pkgutil import resolve_name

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


def own_members(name: str) -> list[str]:
    """Name the methods, then the properties, that this package and not a host gives a class."""
    methods, properties = [], []
    for key, member in inspect.getmembers(resolve_name(name)):
        function = member.fget if isinstance(member, property) else member
        is_own = inspect.isfunction(function) and function.__module__.startswith("pycox_dha")
        if is_own and not key.startswith("_"):
            (methods if function is member else properties).append(key)
    return methods + properties


autosummary_context = {"own_members": own_members}
suppress_warnings = ["config.cache"]  # Sphinx cannot cache that function, and need not.
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
default_role = "literal"
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # Keeps the underscore of names such as `gamma_`.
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
