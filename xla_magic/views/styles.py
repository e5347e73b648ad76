"""The card's markup, with its styles inline.

An export that sanitizes prints the source of any tag but div, span, pre, code, b, i, table, tr and
td, and drops all styles. An untrusted notebook keeps plain inline styles only. So the card uses
just those tags, and reads as text without its styles.
"""

from __future__ import annotations

BLUE, GREEN, RED, AMBER, GREY = "#3f86f0", "#2da44e", "#e5534b", "#c48a12", "#8b949e"
PALETTE = (BLUE, "#e8772e", GREEN, "#b267e6", RED, "#1b9aaa", AMBER, "#d6589f", GREY, "#7a8f2a")
TONES = {"running": BLUE, "done": GREEN, "succeeded": GREEN, "failed": RED}
TONES |= dict.fromkeys(("waiting", "paused", "stopping", "late"), AMBER)
_LINE, _WASH = "1px solid rgba(128,128,128,.24)", "rgba(128,128,128,.07)"
_MONO = "font-family:Menlo,Consolas,monospace;font-size:12px"
_CELL = "padding:3px 4px 3px 14px;text-align:left;white-space:nowrap;border:0;max-width:none"
_STYLES = {
    "card": f"border:{_LINE};border-radius:8px;overflow:hidden;margin:2px 0;font-size:13px;"
    "line-height:19px;font-family:system-ui,sans-serif;width:100%;box-sizing:border-box",
    "head": f"padding:9px 14px;background-color:{_WASH}",
    "pill": "padding:2px 11px 2px 8px;margin-right:8px;border-radius:11px;font-weight:600",
    "right": "float:right;opacity:.75",
    "faint": "opacity:.66",
    "part": f"padding:7px 14px;border-top:{_LINE}",
    "foot": f"padding:5px 14px;border-top:{_LINE};font-size:11px;opacity:.7",
    "notice": f"padding:7px 14px;border-top:{_LINE};white-space:pre-wrap",
    "note": "background-color:rgba(63,134,240,.09)",
    "warning": "background-color:rgba(196,138,18,.14)",
    "code": f"{_MONO};background-color:transparent;padding:0",
    "wide": f"overflow-x:auto;border-top:{_LINE};padding-bottom:5px",
    "table": "width:100%;margin:0;border:0;border-collapse:collapse;table-layout:auto;"
    "font-size:13px",
    "row": "background-color:transparent",
    "is-failed": "background-color:rgba(229,83,75,.13)",
    "title": f"{_CELL};font-size:11px;opacity:.62",
    "cell": _CELL,
    "last": f"width:100%;max-width:0;min-width:90px;overflow:hidden;text-overflow:ellipsis;{_MONO}",
    "slow": "padding:0 6px;border-radius:8px;font-size:11px;background-color:rgba(196,138,18,.28)",
    "track": "display:inline-block;width:90px;height:6px;margin:0 6px 1px 0;border-radius:3px;"
    "overflow:hidden;background-color:rgba(128,128,128,.24)",
    "fill": "display:block;height:6px",
    "tile": "display:inline-block;width:44px;margin:1px;font-size:11px",
    "figure": "display:inline-block;vertical-align:top;width:330px;margin:2px 14px 6px 0",
    "small": "font-size:11px;line-height:16px",
    "plain": "display:none",
    "scroll": f"max-height:209px;overflow-y:auto;border-top:{_LINE};background-color:{_WASH}",
    "end": "display:flex;flex-direction:column-reverse",
    "log": f"margin:0;padding:8px 14px;{_MONO};line-height:18px;white-space:pre-wrap;flex:none;"
    "overflow-wrap:anywhere;background-color:transparent",
}


def tag(name: str, kinds: str, content: str = "", style: str = "", attributes: str = "") -> str:
    """`kinds` are keys of the styles, and become classes. `content` is HTML."""
    names = kinds.split()
    rules = ";".join(filter(None, [*(_STYLES.get(own, "") for own in names), style]))
    classes = " ".join(f"xm-{own}" for own in names)
    opening = [name, classes and f'class="{classes}"', rules and f'style="{rules}"', attributes]
    return f"<{' '.join(filter(None, opening))}>{content}</{name}>"


def div(kinds: str, content: str = "", style: str = "", attributes: str = "") -> str:
    return tag("div", kinds, content, style, attributes)


def span(kinds: str, content: str = "", style: str = "", attributes: str = "") -> str:
    return tag("span", kinds, content, style, attributes)


def card(*parts: str, kinds: str = "") -> str:
    inner = div(f"card {kinds}", "".join(parts))
    return f'<div class="xm tex2jax_ignore mathjax_ignore">{inner}</div>'


def table(columns: list[tuple[str, list[str]]], states: list[str], key: str = "") -> str:
    """Of those columns that have anything in them. The last one takes up the slack."""
    kept = [(name, cells) for name, cells in columns if any(cells)]
    rows = [tag("tr", "row", "".join(tag("td", "title", f"{name} ") for name, _ in kept))]
    for state, *cells in zip(states, *(cells for _, cells in kept), strict=True):
        kinds = ["cell"] * (len(cells) - 1) + ["cell last"]
        row = "".join(tag("td", kind, cell) for kind, cell in zip(kinds, cells, strict=True))
        rows.append(tag("tr", f"row is-{state}", row))
    whole = tag("table", "table", "".join(rows))
    return div("wide", whole, attributes=f'data-keep="{key}"' * bool(key)) if states else ""
