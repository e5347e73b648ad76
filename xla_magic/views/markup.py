"""The card's markup, with its styles inline, and the script that adds to it.

An export that sanitizes prints the source of any tag but div, span, pre, code, b, i, table, tr and
td, and drops all styles. An untrusted notebook keeps plain inline styles only. So the card uses
just those tags, and reads as text without its styles.

The script adds dashboard.css, the tabs of the logs (keeper.js), and the test of whether a live
card is still being redrawn (feed.js).
"""

import functools
import html
import itertools
import json
import re
from importlib import resources

from xla_magic import phrases
from xla_magic.store.screen import Line

BLUE = "#3f86f0"
GREEN = "#2da44e"
RED = "#e5534b"
AMBER = "#c48a12"
GREY = "#8b949e"
PALETTE = (BLUE, "#e8772e", GREEN, "#b267e6", RED, "#1b9aaa", AMBER, "#d6589f", GREY, "#7a8f2a")
STATES = {
    "starting": ("◌", GREY),
    "running": ("▶\N{VARIATION SELECTOR-15}", BLUE),
    "waiting": ("‖", AMBER),
    "paused": ("‖", AMBER),
    "stopping": ("■", AMBER),
    "slow": ("!", AMBER),
    "done": ("✓", GREEN),
    "succeeded": ("✓", GREEN),
    "failed": ("✕", RED),
    "stopped": ("■", GREY),
}
"""The glyph and the colour of each state."""
_LINE = "1px solid rgba(128,128,128,.2)"
_WASH = "rgba(128,128,128,.06)"
_MONO = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px"
_CELL = "padding:3px 0 3px 16px;text-align:left;white-space:nowrap;border:0;max-width:none"
_CUT = "max-width:0;overflow:hidden;text-overflow:ellipsis"
_STYLES = {
    "card": f"border:{_LINE};border-radius:10px;overflow:hidden;margin:4px 0;font-size:13px;"
    "line-height:19px;font-family:system-ui,sans-serif;width:100%;box-sizing:border-box",
    "line": "display:flex;flex-wrap:wrap;align-items:baseline;column-gap:12px",
    "head": "padding:11px 16px;row-gap:4px",
    "pill": "display:inline-block;padding:1px 10px;border-radius:11px;font-size:12px;"
    "font-weight:600;white-space:nowrap",
    "name": "font-size:15px",
    "right": "margin-left:auto;opacity:.75",
    "faint": "opacity:.66",
    "part": f"padding:10px 16px;border-top:{_LINE}",
    "foot": f"padding:6px 16px;border-top:{_LINE};font-size:12px;opacity:.66;"
    "justify-content:space-between",
    "notice": f"padding:8px 16px;border-top:{_LINE};white-space:pre-wrap;overflow-wrap:anywhere",
    "note": "background-color:rgba(63,134,240,.09)",
    "warning": "background-color:rgba(196,138,18,.14)",
    "code": f"{_MONO};background-color:transparent;padding:0;color:inherit",
    "score": "margin-right:28px;max-width:100%;overflow-wrap:anywhere",
    "big": "font-size:22px;line-height:30px;font-weight:600",
    "wide": f"overflow-x:auto;border-top:{_LINE};margin-top:-1px;padding:5px 0 6px",
    "table": "width:100%;margin:0;border:0;border-collapse:collapse;table-layout:auto;"
    "font-size:13px",
    "row": "background-color:transparent",
    "is-failed": "background-color:rgba(229,83,75,.12)",
    "title": f"{_CELL};font-size:11px;opacity:.62",
    "cell": _CELL,
    "last": f"width:100%;min-width:120px;padding-right:16px;{_CUT};{_MONO}",
    "slow": "padding:0 6px;border-radius:8px;font-size:11px;background-color:rgba(196,138,18,.28)",
    "track": "display:inline-block;width:84px;height:6px;margin:0 8px 1px 0;border-radius:3px;"
    "overflow:hidden;background-color:rgba(128,128,128,.2)",
    "fill": "display:block;height:6px",
    "tile": "display:inline-block;width:44px;margin:1px;font-size:11px;border-radius:4px;"
    "text-align:center",
    "charts": "display:flex;flex-wrap:wrap;gap:12px 28px",
    "figure": "flex:1 1 300px;min-width:0;max-width:560px",
    "plot": "font-size:0",  # An untrusted notebook drops the svg tag, but keeps its labels.
    "across": "width:100%",
    "small": "font-size:11px;line-height:16px",
    "plain": "display:none",
    "hidden": "display:none",
    "now": "display:none",
    "scroll": f"max-height:188px;overflow-y:auto;background-color:{_WASH}",
    "end": "display:flex;flex-direction:column-reverse",
    "pane": "flex:none",
    "heading": f"padding:6px 16px;border-top:{_LINE};font-size:12px;font-weight:600",
    "log": f"margin:0;padding:8px 16px;{_MONO};line-height:18px;white-space:pre-wrap;"
    "overflow-wrap:anywhere;background-color:transparent",
}
# Each part puts a function into `watchers`, which is given every node that gets new content.
_SCRIPT = """window.xlaMagicCards ??= (() => {
const watchers = [];
document.head.append(Object.assign(document.createElement("style"), {textContent: %s}));
%s
function takeIn(root) {
  if (root.querySelector(".xm-card, [data-logs]")) watchers.forEach(watch => watch(root));
}
new MutationObserver(changes => {
  const additions = changes.filter(change => change.addedNodes.length);
  new Set(additions.map(change => change.target)).forEach(takeIn);
}).observe(document.body, {childList: true, subtree: true});
takeIn(document);
return true;
})();"""


def escape(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode())


def with_code(words: str) -> str:
    """Escape a text, and set what it has between backticks as code."""
    return re.sub(r"`([^`\n]+)`", tag("code", "code", r"\1"), escape(words))


def tone(state: str) -> str:
    return STATES[state][1]


def state(name: str, word: str = "") -> str:
    glyph, colour = STATES.get(name, ("·", GREY))
    return f"{span('', glyph, f'color:{colour}')} {word or name}"


def tag(name: str, kinds: str, content: str = "", style: str = "", **attributes: str) -> str:
    """Write an element. `kinds` are keys of the styles, and become classes. `content` is HTML."""
    return f"<{name}{_attributes(kinds, style, **attributes)}>{content}</{name}>"


@functools.lru_cache(maxsize=1024)
def _attributes(kinds: str, style: str, **others: str) -> str:
    classes = " ".join(f"xm-{kind}" for kind in kinds.split())
    rules = phrases.joined(";", *(_STYLES.get(kind, "") for kind in kinds.split()), style)
    values = {"class": classes, "style": rules, **others}
    return "".join(f' {key.replace("_", "-")}="{value}"' for key, value in values.items() if value)


div = functools.partial(tag, "div")
span = functools.partial(tag, "span")


def root(html: str) -> str:
    return f'<div class="xm tex2jax_ignore mathjax_ignore">{html}</div>'


def card(*parts: str) -> str:
    return root(div("card", "".join(parts)))


@functools.cache
def script() -> dict[str, str]:
    """Give the output that goes ahead of a card. A trusted notebook runs it again when opened."""
    css = re.sub(r"/\*.*?\*/|\n\s*", "", _read("dashboard.css"), flags=re.DOTALL)
    parts = re.sub(r"^\s*(//.*\n)?", "", _read("feed.js") + _read("keeper.js"), flags=re.MULTILINE)
    return {"application/javascript": _SCRIPT % (json.dumps(css), parts), "text/plain": ""}


def with_script(card: dict[str, str]) -> list[dict[str, str]]:
    """Give the outputs for a card that will not change. Only one with tabs needs the script."""
    return [script(), card] if "data-tabs=" in card["text/html"] else [card]


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def timely(now: str, then: str) -> str:
    """Write what is true only at this moment, and what is true whenever the card is read.

    The first is shown in place of the second while feed.js sees new frames arrive.
    """
    return span("then", then) + span("now", now) if now else then


def line(screen_line: Line) -> str:
    """Write a line of a log as harmless HTML, with its terminal colours."""
    rest = screen_line.text
    if not screen_line.styles:
        return escape(rest)
    parts = ""
    for style, same in itertools.groupby(screen_line.styles):
        length = len(list(same))
        parts += span("", escape(rest[:length]), style) if style else escape(rest[:length])
        rest = rest[length:]
    return parts + escape(rest)
