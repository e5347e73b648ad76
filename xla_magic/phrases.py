"""How ranks, sizes, times and lists are written for people."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable


def spans(numbers: Iterable[int]) -> str:
    """Write 0, 1, 2, 5 as "0-2,5"."""
    found: list[list[int]] = []
    for number in sorted(set(numbers)):
        if found and found[-1][1] == number - 1:
            found[-1][1] = number
        else:
            found.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in found)


def ranks(numbers: Iterable[int]) -> str:
    unique = set(numbers)
    return f"{'rank' if len(unique) == 1 else 'ranks'} {spans(unique)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], joint: str = "and") -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} {joint} {last}" if first else last


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if amount < 1024:
            return f"{amount:.0f} {unit}"
        amount /= 1024
    return f"{amount:,.1f} GiB"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def nearby(path: str) -> str:
    """The path from the current directory, if it lies within it."""
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:
        return path


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence to append that offers the nearest known word, or nothing."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{near[0]}?" if near else ""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def parse_duration(text: str) -> float | None:
    """Seconds, from text such as 30, 90s, 10m, 8.5h or 1h30m."""
    number = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
    parts = (rf"(?:({number}) ?{unit} ?)?" for unit in ("h", "m(?:in)?", "s?"))
    found = re.fullmatch("".join(parts), text.strip().lower()) if len(text) < 40 else None
    if not found or not any(found.groups()):
        return None
    return sum(
        float(own or 0) * unit for own, unit in zip(found.groups(), (3600, 60, 1), strict=True)
    )


def short_duration(seconds: float) -> str:
    return f"{seconds * 1000:.{int(seconds < 0.01)}f} ms" if seconds < 1 else duration(seconds)


def told_apart(texts: list[str], limit: int) -> list[str]:
    """Shortened. Where that makes two alike, their common start gives way."""
    cut = [shortened(text, limit) for text in texts]
    for number, text in enumerate(texts):
        alike = {other for other in texts[:200] if other[: limit - 1] == text[: limit - 1]}
        if len(alike) > 1 and len(text) > limit:
            start = max(len(os.path.commonprefix([*alike])) - limit // 3, 0)  # noqa: RUF071
            cut[number] = shortened(f"…{text[start:]}", limit)
    return cut
