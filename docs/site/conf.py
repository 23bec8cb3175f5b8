"""Sphinx's settings. `build.py` gathers the pages."""

import inspect

from sphinx.util.typing import stringify_annotation

project = html_title = "relrecall"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
smartquotes = False  # a token or a flag must be shown as it is typed
myst_heading_anchors = 3

default_role = "literal"  # docstrings put code in single backticks
add_module_names = False
autodoc_default_options = {
    "members": True,
    "show-inheritance": True,
    "exclude-members": "set_fit_request, set_score_request",  # scikit-learn adds these to every estimator
}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # most are private aliases; each argument's help says what it takes
autodoc_inherit_docstrings = False  # or every result would repeat `Result`
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def setup(app):
    app.connect("autodoc-process-docstring", keep_first_colon, priority=400)  # before napoleon
    app.connect("autodoc-process-signature", show_what_is_returned)


def keep_first_colon(app, kind, name, documented, options, lines):
    """Napoleon takes what stands before a property's first colon for its type, so give it an empty one."""
    if kind == "property" and lines:
        lines[0] = f": {lines[0]}"


def show_what_is_returned(app, kind, name, documented, options, signature, returned):
    if kind in ("function", "method") and (annotation := inspect.get_annotations(documented).get("return")):
        return signature, stringify_annotation(annotation, "smart")
    return None
