"""How Sphinx builds the manual's site. Run `make docs`."""

import inspect
import re
from typing import Any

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


def tidy_signature(
    app: Sphinx, kind: str, name: str, value: Any, options: object, signature: str | None, returns: str | None
) -> tuple[str | None, str | None]:
    """Show a signature as its caller sees it."""
    if kind == "class":
        return constructor_of(value), None
    signature = re.sub(r", _\w+: [^,]+ = None", "", signature) if signature else signature
    # These are all context managers, whose annotation is that of the generator inside.
    returns = returns.replace("~collections.abc.AsyncGenerator", "ContextManager") if returns else returns
    return signature, returns


def constructor_of(cls: type) -> str:
    """Without private parameters, and without types, which the fields below it show."""
    if re.fullmatch(r"\w*Sessions?|Supervisor|Cluster|Batch|Input|Chain|Provider", cls.__name__):
        return ""  # Users are handed these, and do not make them.
    _self, *parameters = inspect.signature(cls.__init__).parameters.values()
    public = [each.replace(annotation=each.empty) for each in parameters if not each.name.startswith("_")]
    return str(inspect.Signature(public)).replace("NOTHING", "...")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-signature", tidy_signature)
