"""Builds the manual, and a reference from the docstrings. It needs no network.

    sphinx-build -W -q docs build/manual

The pages are plain Markdown, so that they also read well in the repository. What Sphinx needs
beyond that, such as a table of contents, is added here while it reads them.
"""

import re
import tomllib
from enum import Enum
from pathlib import Path

from sphinx.util import logging

_HERE = Path(__file__).parent

project = "recovery-evidence"
release = tomllib.loads((_HERE.parent / "pyproject.toml").read_text())["project"]["version"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["examples"]
myst_heading_anchors = 4

default_role = "py:obj"  # in a docstring, single backticks give code, and a link if it is our name
add_module_names = False
autodoc_member_order = "groupwise"
autodoc_typehints = "description"  # beside each argument, where a long type hides nothing
autodoc_typehints_description_target = "documented"
autodoc_default_options = {"members": True}
napoleon_use_ivar = True
napoleon_numpy_docstring = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False

# Users get these from the library and never construct them, so their arguments are private.
_MADE_BY_THE_LIBRARY = re.compile(r"Attempt|Mark|Operation|Gate|Journal|\w+Watcher")


def _hide_private_constructors(app, what, name, value, options, signature, returns):
    if what == "class" and (
        _MADE_BY_THE_LIBRARY.fullmatch(value.__name__) or issubclass(value, Enum)
    ):
        return "", None
    return None


def _hidden_toctree(*lines):
    return "\n".join(["", "```{toctree}", ":hidden:", *lines, "```", ""])


def _add_table_of_contents(app, page, source):
    """The sidebar repeats the lists of index.md. A page that is not listed there is a warning."""
    if page != "index":
        return
    for section in re.split(r"\n##+ ", source[0])[1:]:
        caption = section.partition("\n")[0]
        pages = re.findall(r"^(?:-|\d+\.) \[[^]]+\]\(([\w/-]+)\.md\)", section, re.MULTILINE)
        source[0] += _hidden_toctree(f":caption: {caption}", *pages)


def _show_state_diagrams_as_tables(app, page, source):
    """Drawing a Mermaid diagram takes a script from the network."""

    def table(diagram):
        arrows = re.findall(r"(\w+) --> (\w+): (.*)", diagram[1])
        rows = (f"| `{start}` | `{end}` | {events} |\n" for start, end, events in arrows)
        return "| From | To | Events |\n|---|---|---|\n" + "".join(rows)

    source[0] = re.sub(r"```mermaid\nstateDiagram-v2\n(.*?)```", table, source[0], flags=re.DOTALL)


def _link_the_index_to_the_reference(app, page, source):
    """In api.md, each section is a module, and its table lists that module's names."""
    if page != "reference/api":
        return
    intro, *sections = re.split(r"(?=^## )", source[0], flags=re.MULTILINE)
    source[0] = intro + _hidden_toctree(":glob:", "api/*")
    for section in sections:
        heading, _, table = section.partition("\n")
        module = heading.strip("#` ")
        source[0] += heading + "\n" + re.sub(r"`(.+?)`", rf"{{py:obj}}`\1 <{module}.\1>`", table)


def _resolve_across_modules(app, env, node, text):
    """Link a docstring's `Journal.once` from any module. In api.md, a name must have an entry."""
    if node["refdomain"] != "py":
        return None
    target, python = node["reftarget"], env.get_domain("py")
    if node.get("refdoc") == "reference/api":
        logging.getLogger(__name__).warning(f"{target} is not in the reference", location=node)
    for module in ("recovery_evidence", "recovery_evidence.recording"):
        if target[:1].isupper() and (name := f"{module}.{target}") in python.objects:
            return python.resolve_xref(env, node["refdoc"], app.builder, "obj", name, node, text)
    return None


def setup(app):
    app.connect("missing-reference", _resolve_across_modules)
    app.connect("source-read", _link_the_index_to_the_reference)
    app.connect("source-read", _add_table_of_contents)
    app.connect("source-read", _show_state_diagrams_as_tables)
    app.connect("autodoc-process-signature", _hide_private_constructors)
