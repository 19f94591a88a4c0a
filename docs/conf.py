"""How Sphinx builds the manual's site. Run `make docs`."""

import re

from sphinx.application import Sphinx

project = "creche"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["examples"]

html_theme = "furo"
html_title = "creche"
html_show_copyright = False

myst_heading_anchors = 4  # The same anchors as a Git host makes.
default_role = "code"  # Docstrings mark code as Markdown does.

autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "BaseException, object, tuple",
}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
maximum_signature_line_length = 90
add_module_names = False
toc_object_entries_show_parents = "hide"


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Make the sidebar from index.md, so that the pages are listed once, and in plain Markdown.

    Each heading there is a group, and each list item that begins with a link is a page.
    """
    if name != "index":
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        pages = re.findall(r"^- \[.+?\]\(([\w/-]+)\.(?:md|rst)\)", section, re.MULTILINE)
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
