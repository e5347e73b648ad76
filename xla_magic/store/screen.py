"""A small terminal: colours, carriage returns and cursor movement, in bounded memory.

What it shows depends only on the bytes, not on how they were split.
"""

from __future__ import annotations

import codecs
import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

WIDTH = 2000
"""A longer line is cut, and ends in an ellipsis."""
_CONTROL = r"\x00-\x08\x0b-\x1f\x7f-\x9f"
_ANY_CONTROL = re.compile(f"[{_CONTROL}]")
_TOKEN = re.compile(
    rf"([^\n{_CONTROL}]+)|\x1b\[([0-?]{{0,40}})([@-~])|\x1b\][^\x07\x1b\n]{{0,400}}(?:\x07|\x1b\\)|(.)",
    re.DOTALL,
)
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,40}|\][^\x07\x1b\n]{0,400}\x1b?)?\Z")
_MOST_STYLES = 1000


class Style(NamedTuple):
    bold: bool = False
    colour: int | str | None = None
    """One of the 256 terminal colours, or #rrggbb."""
    background: int | str | None = None


class Line(NamedTuple):
    text: str
    styles: str = ""
    """One character for each of the text's, which indexes the palette. May stop short."""
    time: float = 0
    """When its first text came."""
    number: int = 0


class Screen:
    def __init__(self, height: int = 200) -> None:
        self._lines: collections.deque[Line] = collections.deque([Line("")], height)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._up = self._column = self._style = 0
        self._count, self._moment = 1, 0.0
        self.palette = [Style()]
        self.size = 0
        """Bytes so far."""
        self.is_partial = False
        """Whether it was fed only the end of a log."""

    @property
    def lines(self) -> list[Line]:
        lines = list(self._lines)
        return lines if lines[-1].text else lines[:-1]

    @property
    def is_whole(self) -> bool:
        """Whether it holds all that was written."""
        is_cut = any(len(line.text) > WIDTH for line in self._lines)
        return not (self.is_partial or is_cut or self._count > len(self._lines))

    def set_times(self, times: Sequence[float]) -> None:
        """Of the last lines of a log that was read from its file."""
        count = len(self.lines)
        known = [*[0.0] * count, *times][-count:] if count else []
        for index, moment in enumerate(known):
            self._lines[index] = self._lines[index]._replace(time=moment)

    def feed(self, data: bytes, moment: float = 0) -> None:
        self._moment = moment
        self.size += len(data)
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(len(text) - 410, 0))
        end = unfinished.start() if unfinished else len(text)
        text, self._held = text[:end], text[end:]
        if self._up or self._style or _ANY_CONTROL.search(text):
            self._interpret(text)
            return
        first, *rest = text.split("\n")
        self._write(first)
        if rest:
            self._count += len(rest)
            last = rest[-(self._lines.maxlen or 0) :]
            numbered = enumerate(last, self._count - len(last))
            self._lines.extend(Line(_cut(piece), "", moment, number) for number, piece in numbered)
            self._column = min(len(rest[-1]), WIDTH + 1)

    def runs(self, line: Line) -> Iterator[tuple[str, Style]]:
        for same in re.finditer(r"(.)\1*", line.styles.ljust(len(line.text), "\0"), re.DOTALL):
            yield line.text[same.start() : same.end()], self.palette[ord(same[1])]

    def _interpret(self, text: str) -> None:
        for plain, arguments, command, control in _TOKEN.findall(text):
            if plain:
                self._write(plain)
            elif command:
                self._obey(
                    command,
                    [int(digits or 0) for digits in re.findall(r"(\d*)(?:[;:]|$)", arguments)],
                )
            elif control == "\n":
                self._column = 0
                if self._up:
                    self._up -= 1
                else:
                    self._lines.append(Line("", "", self._moment, self._count))
                    self._count += 1
            elif control == "\r":
                self._column = 0
            elif control == "\b":
                self._column = max(self._column - 1, 0)
            elif control and control != "\a":
                self._write("\N{REPLACEMENT CHARACTER}")

    def _write(self, text: str) -> None:
        start = self._column
        if not text or start > WIDTH:
            return
        text = _cut(text, WIDTH - start)
        self._column = end = start + len(text)
        old, styles, moment, number = self._lines[-1 - self._up]
        if styles or self._style:
            styles = styles[:start].ljust(start, "\0") + chr(self._style) * len(text) + styles[end:]
        self._lines[-1 - self._up] = Line(
            old[:start].ljust(start) + text + old[end:],
            styles.rstrip("\0"),
            moment if old else self._moment,
            number,
        )

    def _obey(self, command: str, numbers: list[int]) -> None:
        step = numbers[0] or 1
        if command == "m":
            self._restyle(numbers[:-1] if len(numbers) > 1 else numbers)
        elif command in "ABEF":
            up = self._up + (step if command in "AF" else -step)
            self._up = max(min(up, len(self._lines) - 1), 0)
            self._column = 0 if command in "EF" else self._column
        elif command in "CDG":
            column = {"C": self._column + step, "D": self._column - step, "G": step - 1}[command]
            self._column = max(min(column, WIDTH), 0)
        elif command == "K":
            text, styles, moment, number = self._lines[-1 - self._up]
            keep = self._column if numbers[0] == 0 else 0
            self._lines[-1 - self._up] = Line(
                text[:keep], styles[:keep].rstrip("\0"), moment, number
            )

    def _restyle(self, numbers: list[int]) -> None:
        bold, *colours = self.palette[self._style]
        codes = iter(numbers)
        for code in codes:
            if code == 0:
                bold, colours = False, [None, None]
            elif code in (1, 22):
                bold = code == 1
            elif code in (38, 48):
                colours[code == 48] = _extended(codes)
            elif 30 <= code <= 49 or 90 <= code <= 107:
                base = 8 if code >= 90 else 0
                colours[code // 10 in (4, 10)] = base + code % 10 if code % 10 < 8 else None
        style = Style(bold, *colours)
        if style not in self.palette and len(self.palette) < _MOST_STYLES:
            self.palette.append(style)
        self._style = self.palette.index(style) if style in self.palette else 0


def plain_lines(data: bytes, height: int = 200) -> list[str]:
    screen = Screen(height)
    screen.feed(data)
    return [line.text for line in screen.lines]


def _cut(text: str, room: int = WIDTH) -> str:
    return text if len(text) <= room else f"{text[:room]}…"


def _extended(codes: Iterator[int]) -> int | str:
    if next(codes, 5) == 5:
        return next(codes, 0) % 256
    return "#" + "".join(f"{next(codes, 0) % 256:02x}" for _ in range(3))
