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
    """The value of --each: a variable's name, and the items that it is set to in turn."""

    name: str
    items: tuple[object, ...]
    others: tuple[Each, ...] = ()
    """Further variables. All make a grid, in which the last changes fastest."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in (self, *self.others))

    @property
    def rows(self) -> tuple[tuple[object, ...], ...]:
        return tuple(itertools.product(*(axis.items for axis in (self, *self.others))))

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
        if not first:
            raise UsageError(f"--each {name}=... has no items, so nothing would run.")
        return cls(".".join(_identifier("--each", part) for part in name.split(".")), first)


class ValueType:
    """By default, a flag takes one word. In each method, `flag` is the flag as it is typed.

    `parse` turns the magic's words into a value such as spawn() is given. `checked` then takes
    either, and gives the form that Options holds. Tab completion offers the `known` words.
    """

    known: tuple[str, ...] = ()

    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> Any:
        if not raw:
            raise UsageError(f"{flag} needs a value. See %%xla_spawn?")
        return self.from_words(flag, [words.expand(word, namespace) for word in raw])

    def from_words(self, flag: str, values: list[str]) -> Any:
        if len(values) > 1:
            raise UsageError(f"{flag} takes one value, but {values[1]!r} follows {values[0]!r}.")
        return values[0]

    def merge(self, flag: str, earlier: Any, later: Any) -> Any:
        """Combine the parsed values of a flag that is given twice."""
        if earlier != later:
            raise UsageError(f"{flag} is given twice. Keep one.")
        return later

    def checked(self, flag: str, value: Any) -> Any:
        """Give the final value. One of the wrong type may raise TypeError or AttributeError."""
        raise NotImplementedError

    def completions(self, variables: Iterable[str]) -> list[str]:
        return list(self.known)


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

    def from_words(self, flag: str, values: list[str]) -> int | str | None:
        value = super().from_words(flag, values)
        try:
            return int(value)
        except ValueError:  # `checked` refuses the text, and says what it takes.
            return None if value in self.words_for_default else value

    def checked(self, flag: str, value: Any) -> int:
        if type(value) is not int or value < self.least:
            raise UsageError(f"{flag} takes a whole number, {self.least} or more, not {value!r}.")
        return value


@dataclass(frozen=True)
class OptionalCount(ValueType):
    """Takes a count, or nothing for the `usual` one. Options holds 0 without the flag."""

    usual: int

    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> int:
        if not raw:
            return self.usual
        return Count(1).checked(flag, Count(1).parse(flag, raw, namespace))

    def checked(self, flag: str, value: Any) -> int:
        if isinstance(value, bool):
            return self.usual if value else 0
        return Count(0).checked(flag, value)


@dataclass(frozen=True)
class Seconds(ValueType):
    least: float

    def checked(self, flag: str, value: Any) -> float:
        seconds = phrases.parse_duration(value) if isinstance(value, str) else value
        if not (isinstance(seconds, int | float) and self.least <= seconds < math.inf):
            raise UsageError(
                f"{flag} takes a number of seconds, such as 30, not {value!r}. "
                "10m and 8.5h are minutes and hours. 1h30 is unclear: give each number its unit, "
                "as in 1h30m."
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
    """Takes a run or its id, or nothing for the latest run that fits."""

    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> Any:
        return super().parse(flag, raw, namespace) if raw else True

    def checked(self, flag: str, value: Any) -> Any:
        return value if isinstance(value, bool | str) else value.id


@dataclass(frozen=True)
class Choice(ValueType):
    known: tuple[str, ...]

    def from_words(self, flag: str, values: list[str]) -> Any:
        return super().from_words(flag, values).lower()

    def checked(self, flag: str, value: Any) -> Any:
        if value not in self.known:
            raise UsageError(f"{flag} takes {phrases.listed(self.known, 'or')}, not {value!r}.")
        return value


class Hosts(ValueType):
    known = ("auto", "local", "ray", "gcloud:")

    def from_words(self, flag: str, values: list[str]) -> tuple[str, ...]:
        return _listed(*values)

    def checked(self, flag: str, value: Any) -> str:
        return value if isinstance(value, str) else ",".join(value)


class Ranks(ValueType):
    def from_words(self, flag: str, values: list[str]) -> tuple[int, ...]:
        return parse_ranks(" ".join(values))

    def checked(self, flag: str, value: Any) -> tuple[int, ...]:
        text = str(value) if isinstance(value, int | str) else ",".join(map(str, value))
        return parse_ranks(text)


class _Repeatable(ValueType):
    def from_words(self, flag: str, values: list[str]) -> tuple[str, ...]:
        return _listed(*values)

    def merge(self, flag: str, earlier: Any, later: Any) -> Any:
        return earlier + later


class Paths(_Repeatable):
    def from_words(self, flag: str, values: list[str]) -> tuple[str, ...]:
        return tuple(filter(None, ",".join(values).split(",")))

    def checked(self, flag: str, value: Any) -> tuple[str, ...]:
        given = [value] if isinstance(value, str | os.PathLike) else value
        paths = tuple(dict.fromkeys(os.fspath(path) for path in given))
        for path in paths:
            if path.startswith(("/", "~")) or ".." in path.split("/"):
                raise UsageError(f"{flag} takes paths inside the notebook's directory, not {path}.")
        return paths


class VariableNames(_Repeatable):
    def checked(self, flag: str, value: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_identifier(flag, name) for name in _names(value)))

    def completions(self, variables: Iterable[str]) -> list[str]:
        return list(variables)


@dataclass(frozen=True)
class Choices(_Repeatable):
    known: tuple[str, ...]

    def checked(self, flag: str, value: Any) -> tuple[str, ...]:
        chosen = tuple(dict.fromkeys(_names(value)))
        for word in chosen:
            if word not in self.known:
                near = phrases.suggestion(word, self.known)
                hint = near or f" It takes {', '.join(self.known)}."
                raise UsageError(f"{flag} does not know {word!r}.{hint}")
        return chosen


class Assignments(ValueType):
    def from_words(self, flag: str, values: list[str]) -> dict[str, str]:
        if bad := [value for value in values if "=" not in value]:
            raise UsageError(f"{flag} takes KEY=VALUE, not {bad[0]!r}. Quote a value with spaces.")
        return dict(value.split("=", 1) for value in values)

    def merge(self, flag: str, earlier: Any, later: Any) -> Any:
        return earlier | later

    def checked(self, flag: str, value: Any) -> dict[str, str]:
        variables = {str(key): str(text) for key, text in value.items()}
        for key, text in variables.items():
            if not key or "=" in key or "\0" in key + text:
                raise UsageError(f"{flag} cannot set {key!r}: write it as {flag} KEY=VALUE.")
        return variables


class Items(ValueType):
    def parse(self, flag: str, raw: Sequence[str], namespace: Namespace) -> Each:
        text = " ".join(raw)
        name, equals, source = (_unquoted(text) if len(raw) == 1 else text).partition("=")
        if not equals or not source.strip():
            raise UsageError(f"{flag} takes NAME=ITERABLE, as in fold=range(5), not {text!r}.")
        source = re.sub(r"^\{([\w.]+)\}$|(?<![\w'\"])\$(\w+)", r"\1\2", _unquoted(source.strip()))
        return Each.of(name.strip(), words.evaluate(source, namespace))

    def merge(self, flag: str, earlier: Each, later: Each) -> Each:
        return Each(earlier.name, earlier.items, (*earlier.others, later))

    def checked(self, flag: str, value: Any) -> Each:
        each = value if isinstance(value, Each) else _grid(value)
        for name in each.names:
            if each.names.count(name) > 1:
                raise UsageError(f"{flag} {name}=... is given twice. Keep one.")
        size = math.prod(len(axis.items) for axis in (each, *each.others))
        if size > _MOST_ITEMS:
            raise UsageError(f"{flag} makes a grid of {size:,} items. The most is {_MOST_ITEMS:,}.")
        return each


def _grid(value: Any) -> Each:
    pairs = list(value.items()) if isinstance(value, Mapping) else [value]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise UsageError("each takes names with their items, as in each={'fold': range(5)}.")
    first, *others = (Each.of(*pair) for pair in pairs)
    return Each(first.name, first.items, tuple(others))


def parse_ranks(text: str) -> tuple[int, ...]:
    """Read "0,2-3" as (0, 2, 3)."""
    ranks: set[int] = set()
    for part in _listed(text) or [""]:
        low, dash, high = part.partition("-")
        high = high if dash else low
        if not (low.isdecimal() and high.isdecimal() and int(low) <= int(high) < 1 << 16):
            raise UsageError(f"Ranks are written like 0,2-3, not {text!r}.")
        ranks.update(range(int(low), int(high) + 1))
    return tuple(sorted(ranks))


def _listed(*texts: str) -> tuple[str, ...]:
    return tuple(" ".join(texts).replace(",", " ").split())


def _names(value: Any) -> Iterable[str]:
    return _listed(value) if isinstance(value, str) else map(str, value)


def _identifier(flag: str, name: str) -> str:
    """Check a name, and normalise it as Python does: in code, the micro sign µ is the Greek μ."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(
            f"{flag} takes variable names, and {name!r} is not one. "
            "Assign the value to a variable and name that."
        )
    return unicodedata.normalize("NFKC", name)


def _unquoted(text: str) -> str:
    is_quoted = text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if is_quoted else text
