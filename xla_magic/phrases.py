"""How ranks, sizes, times and lists are written for people."""

import difflib
import os
import re
import signal
from collections.abc import Iterable


def spans(numbers: Iterable[int]) -> str:
    """Write 0, 1, 2, 5 as "0-2,5"."""
    ranges: list[list[int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ranges)


def ranks(numbers: Iterable[int]) -> str:
    unique = set(numbers)
    return f"{'rank' if len(unique) == 1 else 'ranks'} {spans(unique)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], joint: str = "and") -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} {joint} {last}" if first else last


def joined(separator: str, *parts: str) -> str:
    """Join the parts that are not empty."""
    return separator.join(filter(None, parts))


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
    """Shorten a path that lies within the current directory."""
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:
        return path


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Give a sentence to append that offers the nearest known word, if one is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{near[0]}?" if near else ""


def parse_duration(text: str) -> float | None:
    """Read text such as 30, 90s, 10m, 8.5h or 1h30m as seconds. Other text, as 1h30, gives None."""
    number = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
    parts = (rf"(?:({number}) ?{unit} ?)?" for unit in ("h", "m(?:in)?", "s"))
    text = re.sub(rf"^({number})$", r"\1s", text.strip().lower())
    match = re.fullmatch("".join(parts), text) if len(text) < 40 else None
    if not match or not any(match.groups()):
        return None
    hours, minutes, seconds = map(float, match.groups("0"))
    return hours * 3600 + minutes * 60 + seconds


def short_duration(seconds: float) -> str:
    decimals = 1 if seconds < 0.01 else 0
    return f"{seconds * 1000:.{decimals}f} ms" if seconds < 1 else duration(seconds)


def told_apart(texts: list[str], limit: int) -> list[str]:
    """Shorten the texts. Where that would make two alike, drop their common start instead."""
    cut = [shortened(text, limit) for text in texts]
    for number, text in enumerate(texts):
        alike = {other for other in texts[:200] if other[: limit - 1] == text[: limit - 1]}
        if len(alike) > 1 and len(text) > limit:
            start = max(len(os.path.commonprefix([*alike])) - limit // 3, 0)  # noqa: RUF071
            cut[number] = shortened(f"…{text[start:]}", limit)
    return cut


def signal_name(number: int) -> str:
    """Write "SIGKILL", or "signal 35" for one that has no name."""
    names = {known.value: known.name for known in signal.Signals}
    return names.get(number, f"signal {number}")
