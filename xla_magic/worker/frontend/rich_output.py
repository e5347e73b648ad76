"""display() and the last expression, as MIME bundles for the notebook."""

import ast
import base64
import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Any

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol import places
from xla_magic.protocol.events import Shown
from xla_magic.protocol.ranks import LITERAL
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
_MOST_TEXT = 20_000
_MOST_RICH = 8 << 20


class RichOutput(Hook):
    @staticmethod
    def install(patcher: Patcher) -> None:
        for patch in catalog.BUILTIN_DISPLAY, catalog.IPYTHON_DISPLAY, catalog.IPYTHON_OLD_DISPLAY:
            patcher.replace(patch, display)

    def cell_ended(self) -> None:
        with _only_warn(self._rank, "A figure"):
            show_figures()


class _Handle:
    """Stands for IPython's DisplayHandle. A rank's update shows as a new output."""

    def update(self, value: object, **options: Any) -> None:
        display(value, **options)

    display = update


def display(*values: Any, raw: bool = False, display_id: object = None, **_: Any) -> _Handle | None:
    for value in values:
        shown = _sendable(value) if raw else bundle(value)
        rank = context.find_unforked()
        if rank and shown.keys() != {"text/plain"}:
            rank.channel.send(Shown(shown))
        else:
            print(shown.get("text/plain", ""))
    return _Handle() if display_id else None


def bundle(value: Any) -> dict[str, str]:
    forms: dict[str, Any] = {}
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        forms["image/png"] = image.getvalue()
    elif not isinstance(value, type):
        for kind, method in _METHODS.items():
            if data := _ask(value, method):
                forms[kind] = data
        with suppress(TypeError, ValueError):
            forms.update(_ask(value, "_repr_mimebundle_") or {})
    return _sendable({**forms, "text/plain": repr(value)})


def _ask(value: Any, method: str) -> Any:
    """Give what a method such as `_repr_html_` makes, without its metadata, or else None."""
    with suppress(Exception):  # As in IPython, the text form is the fallback.
        if hasattr(type(value), method):
            data = getattr(type(value), method)(value)
            return (data[0] if isinstance(data, tuple) else data) or None
    return None


def last_value(rank: RankContext, value: object) -> dict[str, str]:
    """A plain value comes back as itself. Anything else comes back as how it looks."""
    shown = {}
    with _only_warn(rank, "The cell's last expression"):
        shown = bundle(value)
    with contextlib.suppress(KeyError, *_NOT_A_LITERAL):
        same = ast.literal_eval(shown["text/plain"])
        if type(same) is type(value):
            return {LITERAL: shown["text/plain"]}
    return shown


def show_figures() -> None:
    """Show and close the open figures, as the inline backend does at the end of a cell."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    # Asking for the backend would choose one, so that waits until there is a figure.
    if not pyplot or not pyplot.get_fignums():
        return
    if pyplot.get_backend().endswith("worker.frontend.matplotlib_backend"):
        for number in pyplot.get_fignums():
            figure = pyplot.figure(number)
            pyplot.close(figure)
            if figure.axes:
                display(figure)


@contextlib.contextmanager
def _only_warn(rank: RankContext, what: str) -> Iterator[None]:
    """In an ordinary cell too, the variables are set although their display fails."""
    try:
        yield
    except (Exception, SystemExit) as error:
        (raised,) = rank.cells.raised([error])
        if any(frame.file == "torch/_tensor_str.py" for frame in raised.stack):
            raise  # A lazy tensor is computed as it is shown, so it is the cell that has failed.
        place = places.innermost_own(raised.stack)
        where = f" ({place.where()}: {place.text})" if place else ""
        reason = phrases.shortened(f"{raised.type}: {raised.text}", 200)
        rank.warn(f"{what} could not be shown{where}. {reason}")


def _sendable(forms: dict[str, Any]) -> dict[str, str]:
    shown = {"text/plain": phrases.shortened(str(forms.get("text/plain", "")), _MOST_TEXT)}
    for kind in _METHODS:
        data = forms.get(kind)
        if isinstance(data, bytes):
            data = base64.b64encode(data).decode()
        if isinstance(data, str) and len(data) <= _MOST_RICH:
            shown[kind] = data
    return shown
