"""display() and the last expression, as MIME bundles for the notebook."""

from __future__ import annotations

import ast
import base64
import builtins
import contextlib
import io
import sys
from typing import Any

from xla_magic import phrases
from xla_magic.patching import replace, when_imported
from xla_magic.protocol.events import Shown
from xla_magic.protocol.ranks import LITERAL
from xla_magic.worker import context

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_MOST_TEXT = 20_000
_MOST_RICH = 8 << 20


def install() -> None:
    replace(builtins, display=display)
    for name in ("IPython.core.display_functions", "IPython.core.display", "IPython.display"):
        when_imported(name, lambda module: replace(module, display=display))


class _Handle:
    """Stands for IPython's DisplayHandle. A rank's update shows as a new output."""

    def update(self, value: object, **options: Any) -> None:
        display(value, **options)

    display = update


def display(*values: Any, raw: bool = False, display_id: object = None, **_: Any) -> _Handle | None:
    for value in values:
        shown = _sendable(value) if raw else bundle(value)
        rank = context.find()
        if rank and rank.channel.is_open and shown.keys() != {"text/plain"}:
            rank.channel.send(Shown(shown))
        else:
            print(shown.get("text/plain", ""))
    return _Handle() if display_id else None


def bundle(value: Any) -> dict[str, str]:
    found: dict[str, Any] = {}
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        found["image/png"] = image.getvalue()
    elif not isinstance(value, type):
        for kind, name in {"": "_repr_mimebundle_", **_METHODS}.items():
            with contextlib.suppress(Exception):  # As in IPython, the text form is the fallback.
                made = getattr(type(value), name)(value)
                made = made[0] if isinstance(made, tuple) else made
                found = ({kind: made} if kind else dict(made)) | found
    return _sendable({**found, "text/plain": repr(value)})


def last_value(value: object) -> dict[str, str]:
    """A plain value comes back as itself. Anything else comes back as how it looks."""
    shown = bundle(value)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        same = ast.literal_eval(shown["text/plain"])
        if type(same) is type(value):
            return {LITERAL: shown["text/plain"]}
    return shown


def show_figures() -> None:
    """Show and close the open figures, as the inline backend does at the end of a cell."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    for number in pyplot.get_fignums() if pyplot else ():
        if pyplot and pyplot.get_backend().endswith("worker.matplotlib_backend"):
            figure = pyplot.figure(number)
            pyplot.close(figure)
            if figure.axes:
                display(figure)


def _sendable(found: dict[str, Any]) -> dict[str, str]:
    shown = {"text/plain": phrases.shortened(str(found.get("text/plain", "")), _MOST_TEXT)}
    for kind in _METHODS:
        data = found.get(kind)
        if isinstance(data, bytes):
            data = base64.b64encode(data).decode()
        if isinstance(data, str) and len(data) <= _MOST_RICH:
            shown[kind] = data
    return shown
