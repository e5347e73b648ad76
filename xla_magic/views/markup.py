"""Text as harmless HTML, with a terminal's colours."""

from __future__ import annotations

import html
import re

from xla_magic.store.screen import Line, Screen, Style

# Mid tones, so that each reads on a light and on a dark page. Black and white follow the page.
_BASIC = ("", "#e5534b", "#2da44e", "#b88217", "#3f86f0", "#b267e6", "#1b9aaa", "")


def escape(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode())


def line(screen_line: Line, screen: Screen) -> str:
    if not screen_line.styles:
        return escape(screen_line.text)
    parts = []
    for same in re.finditer(
        r"(.)\1*", screen_line.styles.ljust(len(screen_line.text), "\0"), re.DOTALL
    ):
        text = escape(screen_line.text[same.start() : same.end()])
        css = _css(screen.palette[ord(same[1])])
        parts.append(f'<span style="{css}">{text}</span>' if css else text)
    return "".join(parts)


def _css(style: Style) -> str:
    rules = ["font-weight:700"] if style.bold else []
    if colour := _colour(style.colour):
        rules.append(f"color:{colour}")
    if background := _colour(style.background):
        rules.append(f"background:{background}55")
    return ";".join(rules)


def _colour(colour: int | str | None) -> str:
    if not isinstance(colour, int):
        return colour or ""
    if colour < 16:
        return _BASIC[colour % 8]
    if colour >= 232:
        return "#888888"
    levels = ((colour - 16) // 36, (colour - 16) // 6 % 6, (colour - 16) % 6)
    return "#" + "".join(f"{level and 55 + 40 * level:02x}" for level in levels)
