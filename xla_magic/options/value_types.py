"""The types of value that a flag can take: how each is typed, passed from Python, and checked."""

from __future__ import annotations

import itertools
import keyword
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.options import words

Namespace = Mapping[str, Any]
_MOST_ITEMS = 10_000


@dataclass(frozen=True)
class Each:
    name: str
    items: tuple[object, ...]
    others: tuple[Each, ...] = ()
    """With them it makes a grid, in which the last changes fastest."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(own.name for own in (self, *self.others))

    @property
    def rows(self) -> tuple[tuple[object, ...], ...]:
        return tuple(itertools.product(*(own.items for own in (self, *self.others))))

    @property
    def owners(self) -> list[str]:
        """The notebook's variables of which an attribute is set."""
        return list(dict.fromkeys(name.partition(".")[0] for name in self.names if "." in name))

    @classmethod
    def of(cls, name: str, items: Any) -> Each:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise UsageError(
                f"--each {name}= takes a list or a range, as in {name}=range(5), "
                f"not {phrases.shortened(repr(items), 40)}."
            )
        first = tuple(itertools.islice(items, _MOST_ITEMS + 1))
        if len(first) > _MOST_ITEMS:
            raise UsageError(f"--each {name}=... has over {_MOST_ITEMS:,} items, each a whole run.")
        return cls(name, first)


class ValueType:
    """Takes one word. `flag` is the flag as typed, for messages."""

    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> Any:
        """From the words that follow the flag on the magic's line."""
        if not raw:
            raise UsageError(f"{flag} needs a value. See %%xla_spawn?")
        return self.from_words(flag, [words.expand(word, namespace) for word in raw])

    def from_words(self, flag: str, values: list[str]) -> Any:
        if len(values) > 1:
            raise UsageError(f"{flag} takes one value, but {values[1]!r} follows {values[0]!r}.")
        return self.from_word(values[0])

    def from_word(self, value: str) -> Any:
        return value

    def from_python(self, value: Any) -> Any:
        """From an argument of spawn(). May raise TypeError or AttributeError."""
        return value

    def merge(self, flag: str, earlier: Any, later: Any) -> Any:
        """For a flag that is given twice."""
        if earlier != later:
            raise UsageError(f"{flag} is given twice. Keep one.")
        return later

    def checked(self, flag: str, value: Any) -> Any:
        return value

    def completions(self, variables: Iterable[str]) -> list[str]:
        return []


class Switch(ValueType):
    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> bool:
        if raw:
            raise UsageError(f"{flag} takes no value, but {raw[0]!r} follows it.")
        return True

    def checked(self, flag: str, value: Any) -> bool:
        return bool(value)


@dataclass(frozen=True)
class Count(ValueType):
    least: int
    words_for_default: tuple[str, ...] = ()

    def from_word(self, value: str) -> int | str | None:
        try:
            return int(value)
        except ValueError:  # `checked` refuses the text, and says what it takes.
            return None if value in self.words_for_default else value

    def checked(self, flag: str, value: Any) -> int:
        if type(value) is not int or value < self.least:
            raise UsageError(f"{flag} takes a whole number, {self.least} or more, not {value!r}.")
        return value


@dataclass(frozen=True)
class Seconds(ValueType):
    least: float

    def checked(self, flag: str, value: Any) -> float:
        seconds = phrases.parse_duration(value) if isinstance(value, str) else value
        if not (isinstance(seconds, int | float) and self.least <= seconds < math.inf):
            raise UsageError(
                f"{flag} takes a number of seconds, such as 30, not {value!r}. "
                "10m and 8.5h are minutes and hours."
            )
        return float(seconds)


class RunName(ValueType):
    def checked(self, flag: str, value: Any) -> str:
        is_text = isinstance(value, str) and 0 < len(value) <= 80 and value.isprintable()
        if not is_text or re.fullmatch(r"[-\d]+", value):
            raise UsageError(
                f"{flag} takes up to 80 characters, and not digits alone, which would read as a "
                f"run's id. It got {phrases.shortened(repr(value), 100)}."
            )
        return str(value)


class OptionalRun(ValueType):
    """A run's id, or nothing for the latest that fits."""

    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> Any:
        return super().parse(flag, raw, namespace) if raw else True

    def from_python(self, value: Any) -> Any:
        return value if isinstance(value, bool | str) else value.id


@dataclass(frozen=True)
class Choice(ValueType):
    allowed: tuple[str, ...]

    def from_word(self, value: str) -> str:
        return value.lower()

    def checked(self, flag: str, value: Any) -> Any:
        if value not in self.allowed:
            raise UsageError(f"{flag} takes {phrases.listed(self.allowed, 'or')}, not {value!r}.")
        return value

    def completions(self, variables: Iterable[str]) -> list[str]:
        return list(self.allowed)


class Hosts(ValueType):
    def from_words(self, flag: str, values: list[str]) -> str:
        return ",".join(_listed(values))

    def from_python(self, value: Any) -> str:
        return value if isinstance(value, str) else ",".join(value)

    def completions(self, variables: Iterable[str]) -> list[str]:
        return ["auto", "local", "ray", "gcloud:"]


class Paths(ValueType):
    def from_words(self, flag: str, values: list[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(path for value in values for path in value.split(",") if path))

    def from_python(self, value: Any) -> tuple[str, ...]:
        paths = [value] if isinstance(value, str | os.PathLike) else value
        return tuple(os.fspath(path) for path in paths)

    def merge(self, flag: str, earlier: Any, later: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*earlier, *later]))

    def checked(self, flag: str, value: Any) -> Any:
        for pattern in value:
            if pattern.startswith(("/", "~")) or ".." in pattern.split("/"):
                raise UsageError(
                    f"{flag} takes paths inside the notebook's directory, not {pattern}."
                )
        return value


class VariableNames(ValueType):
    def from_words(self, flag: str, values: list[str]) -> tuple[str, ...]:
        return _listed(values)

    def from_python(self, value: Any) -> tuple[str, ...]:
        return _listed([value]) if isinstance(value, str) else tuple(map(str, value))

    def merge(self, flag: str, earlier: Any, later: Any) -> tuple[str, ...]:
        return (*earlier, *later)

    def checked(self, flag: str, value: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_identifier(flag, name) for name in value))

    def completions(self, variables: Iterable[str]) -> list[str]:
        return list(variables)


@dataclass(frozen=True)
class Choices(VariableNames):
    allowed: tuple[str, ...]

    def checked(self, flag: str, value: Any) -> tuple[str, ...]:
        for word in (word for word in value if word not in self.allowed):
            known = (
                phrases.suggestion(word, self.allowed) or f" It takes {', '.join(self.allowed)}."
            )
            raise UsageError(f"{flag} does not know {word!r}.{known}")
        return tuple(dict.fromkeys(value))

    def completions(self, variables: Iterable[str]) -> list[str]:
        return list(self.allowed)


class Assignments(ValueType):
    def from_words(self, flag: str, values: list[str]) -> dict[str, str]:
        if bad := [value for value in values if "=" not in value]:
            raise UsageError(f"{flag} takes KEY=VALUE, not {bad[0]!r}. Quote a value with spaces.")
        return dict(value.split("=", 1) for value in values)

    def from_python(self, value: Any) -> dict[str, str]:
        return {str(key): str(text) for key, text in value.items()}

    def merge(self, flag: str, earlier: Any, later: Any) -> dict[str, str]:
        return {**earlier, **later}

    def checked(self, flag: str, value: Any) -> Any:
        for key, text in value.items():
            if not key or "=" in key or "\0" in key + text:
                raise UsageError(f"{flag} cannot set {key!r}: write it as {flag} KEY=VALUE.")
        return value


class Ranks(ValueType):
    def from_words(self, flag: str, values: list[str]) -> tuple[int, ...]:
        return parse_ranks(" ".join(values))

    def from_python(self, value: Any) -> tuple[int, ...]:
        return parse_ranks(
            str(value) if isinstance(value, int | str) else ",".join(map(str, value))
        )


class Items(ValueType):
    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> Each:
        text = " ".join(raw)
        name, equals, source = (_unquoted(text) if len(raw) == 1 else text).partition("=")
        if not equals or not source.strip():
            raise UsageError(f"{flag} takes NAME=ITERABLE, as in fold=range(5), not {text!r}.")
        source = re.sub(r"^\{([\w.]+)\}$|(?<![\w'\"])\$(\w+)", r"\1\2", _unquoted(source.strip()))
        return Each.of(name.strip(), words.evaluate(source, namespace))

    def from_python(self, value: Any) -> Each:
        pairs = list(value.items()) if isinstance(value, Mapping) else [value]
        if not pairs or any(len(pair) != 2 for pair in pairs):
            raise UsageError("each takes names with their items, as in each={'fold': range(5)}.")
        first, *others = (Each.of(*pair) for pair in pairs)
        return Each(first.name, first.items, tuple(others))

    def merge(self, flag: str, earlier: Each, later: Each) -> Each:
        return Each(earlier.name, earlier.items, (*earlier.others, later))

    def checked(self, flag: str, value: Any) -> Each:
        axes = []
        for own in (value, *value.others):
            if not own.items:
                raise UsageError(f"{flag} {own.name}=... has no items, so nothing would run.")
            if value.names.count(own.name) > 1:
                raise UsageError(f"{flag} {own.name}=... is given twice. Keep one.")
            axes.append(
                Each(".".join(_identifier(flag, part) for part in own.name.split(".")), own.items)
            )
        if (count := math.prod(len(own.items) for own in axes)) > _MOST_ITEMS:
            raise UsageError(
                f"{flag} makes a grid of {count:,} items. The most is {_MOST_ITEMS:,}."
            )
        return Each(axes[0].name, axes[0].items, tuple(axes[1:]))


def parse_ranks(text: str) -> tuple[int, ...]:
    """Read "0,2-3" as (0, 2, 3)."""
    found: set[int] = set()
    for part in _listed([text]) or [""]:
        low, dash, high = part.partition("-")
        high = high if dash else low
        if not (low.isdecimal() and high.isdecimal() and int(low) <= int(high) < 1 << 16):
            raise UsageError(f"Ranks are written like 0,2-3, not {text!r}.")
        found.update(range(int(low), int(high) + 1))
    return tuple(sorted(found))


def _listed(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(" ".join(values).replace(",", " ").split())


def _identifier(flag: str, name: str) -> str:
    """Python normalises names in code: the micro sign µ there is the Greek letter μ."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(
            f"{flag} takes variable names, and {name!r} is not one. "
            "Assign the value to a variable and name that."
        )
    return unicodedata.normalize("NFKC", name)


def _unquoted(text: str) -> str:
    is_quoted = text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if is_quoted else text
