"""Text as harmless HTML, with a terminal's colours."""

from __future__ import annotations

import html

from xla_magic.store.screen import Line, Screen, Style

# Mid tones, so that each reads on a light and on a dark page. Black and white follow the page.
_BASIC = ("", "#e5534b", "#2da44e", "#b88217", "#3f86f0", "#b267e6", "#1b9aaa", "")


def escape(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode())


def line(screen_line: Line, screen: Screen) -> str:
    if not screen_line.styles:
        return escape(screen_line.text)
    return "".join(
        f'<span style="{css}">{escape(text)}</span>' if (css := _css(style)) else escape(text)
        for text, style in screen.runs(screen_line)
    )


def _css(style: Style) -> str:
    colour, background = _colour(style.colour), _colour(style.background)
    rules = (
        "font-weight:700" * style.bold,
        colour and f"color:{colour}",
        background and f"background:{background}55",
    )
    return ";".join(filter(None, rules))


def _colour(colour: int | str | None) -> str:
    if not isinstance(colour, int):
        return colour or ""
    if colour < 16:
        return _BASIC[colour % 8]
    if colour >= 232:
        return "#888888"
    levels = ((colour - 16) // 36, (colour - 16) // 6 % 6, (colour - 16) % 6)
    return "#" + "".join(f"{level and 55 + 40 * level:02x}" for level in levels)
