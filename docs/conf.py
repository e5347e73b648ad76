"""Sphinx's settings for `./dev docs`, which builds these pages as a site."""

import re

from IPython.lib.lexers import IPython3Lexer
from sphinx.application import Sphinx

project = html_title = "xla_magic"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
smartquotes = False  # It would turn the two hyphens of a flag into a dash.
highlight_language = "none"  # The blocks in docstrings are mostly lists of flags.
default_role = "code"  # Docstrings quote code with single backticks.
autodoc_member_order = "bysource"
autodoc_typehints = "none"


def setup(app: Sphinx) -> None:
    app.add_lexer("python", IPython3Lexer)  # The blocks are notebook cells, with magics.
    app.connect("source-read", _add_sidebar)


def _add_sidebar(_: Sphinx, name: str, source: list[str]) -> None:
    """Make the sidebar from the index's tables, so that the index stays plain Markdown."""
    if name != "index":
        return
    for section in source[0].split("\n## "):
        caption = section.partition("\n")[0]
        pages = "\n".join(re.findall(r"^\| \[.*?\]\((.*?)\)", section, re.MULTILINE))
        if pages:
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"
