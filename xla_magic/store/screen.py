"""A small terminal: colours, carriage returns and cursor movement, in bounded memory.

What it shows depends only on the bytes, not on how they were split. The style of a character is
kept as CSS, such as "font-weight:700;color:#e5534b".
"""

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
_ARGUMENT = re.compile(r"(\d*)(?:[;:]|$)")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,40}|\][^\x07\x1b\n]{0,400}\x1b?)?\Z")
# Mid tones, so that each reads on a light and on a dark page. Black and white follow the page.
_BASIC = ("", "#e5534b", "#2da44e", "#b88217", "#3f86f0", "#b267e6", "#1b9aaa", "")
_PLAIN = {"font-weight:{}": "", "color:{}": "", "background:{}55": ""}


class Line(NamedTuple):
    text: str
    styles: tuple[str, ...] = ()
    """The style of each character. It stops short where the rest is plain."""
    time: float = 0
    """When its first text came."""
    number: int = 0


class Screen:
    def __init__(self, height: int = 200) -> None:
        self._lines: collections.deque[Line] = collections.deque([Line("")], height)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._up = self._column = 0
        """The cursor's place. Its row is counted upwards from the last line."""
        self._rules = dict(_PLAIN)
        self._style = ""
        self._count = 1
        self._moment = 0.0
        self.size = 0
        """How many bytes it has been fed."""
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
        """Give the last lines their times, for a log that was read from its file."""
        for index, moment in zip(reversed(range(len(self.lines))), reversed(times), strict=False):
            self._lines[index] = self._lines[index]._replace(time=moment)

    def feed(self, data: bytes, moment: float = 0) -> None:
        self._moment = moment
        self.size += len(data)
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(len(text) - 410, 0))
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        text = text[:end]
        if self._up or self._style or _ANY_CONTROL.search(text):
            self._interpret(text)
            return
        # Most output is plain, and only its last lines need to be looked at.
        first, *rest = text.split("\n")
        self._write(first)
        if rest:
            self._count += len(rest)
            last = rest[-(self._lines.maxlen or 0) :]
            numbered = enumerate(last, self._count - len(last))
            self._lines.extend(Line(_cut(piece), (), moment, number) for number, piece in numbered)
            self._column = min(len(rest[-1]), WIDTH + 1)

    def _interpret(self, text: str) -> None:
        for plain, arguments, command, control in _TOKEN.findall(text):
            if plain:
                self._write(plain)
            elif command:
                self._obey(command, [int(part or 0) for part in _ARGUMENT.findall(arguments)])
            elif control == "\n":
                self._column = 0
                if self._up:
                    self._up -= 1
                else:
                    self._lines.append(Line("", (), self._moment, self._count))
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
            before = (styles + ("",) * start)[:start]
            styles = before + (self._style,) * len(text) + styles[end:]
        if not old:
            moment = self._moment
        text = old[:start].ljust(start) + text + old[end:]
        self._lines[-1 - self._up] = Line(text, styles, moment, number)

    def _obey(self, command: str, numbers: list[int]) -> None:
        """Carry out an ANSI command: m styles, K erases, and the others move the cursor."""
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
            self._lines[-1 - self._up] = Line(text[:keep], styles[:keep], moment, number)

    def _restyle(self, numbers: list[int]) -> None:
        codes = iter(numbers)
        for code in codes:
            if code == 0:
                self._rules = dict(_PLAIN)
            elif code in (1, 22):
                self._rules["font-weight:{}"] = "700" if code == 1 else ""
            elif code // 10 in (3, 9):
                self._rules["color:{}"] = _colour(code, codes)
            elif code // 10 in (4, 10):
                self._rules["background:{}55"] = _colour(code, codes)
        self._style = ";".join(rule.format(value) for rule, value in self._rules.items() if value)


def plain_lines(data: bytes) -> list[str]:
    screen = Screen(data.count(b"\n") + 1)
    screen.feed(data)
    return [line.text for line in screen.lines]


def _cut(text: str, room: int = WIDTH) -> str:
    return text if len(text) <= room else f"{text[:room]}…"


def _colour(code: int, following: Iterator[int]) -> str:
    """Read the colour that a code sets. 38 and 48 take theirs from the numbers that follow."""
    if code not in (38, 48):
        return _BASIC[code % 10] if code % 10 < 8 else ""
    if next(following, 5) != 5:
        return "#" + "".join(f"{next(following, 0) % 256:02x}" for _ in range(3))
    index = next(following, 0) % 256  # There are 16 basic colours, a cube of 216, and 24 greys.
    if index < 16:
        return _BASIC[index % 8]
    if index >= 232:
        return "#888888"
    levels = ((index - 16) // 36, (index - 16) // 6 % 6, (index - 16) % 6)
    return "#" + "".join(f"{(0, 95, 135, 175, 215, 255)[level]:02x}" for level in levels)
