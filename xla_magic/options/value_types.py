"""The kinds of value that a flag can take. Each is a function that checks one.

Such a function is given the flag as it is typed, and either the argument of spawn() or the `Words`
from a magic's line. It gives the form that Options holds, and must take that form again. So
`names` makes ("a", "b") of `out="a,b"`, of `out=["a", "b"]` and of `--out a b`. For a value of the
wrong type, it may raise TypeError or AttributeError.
"""

from __future__ import annotations

import itertools
import keyword
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from xla_magic import phrases
from xla_magic.backends import registry
from xla_magic.checks import mistakes
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import DeviceName

DisplayName = Literal["auto", "widget", "html", "text", "none"]
KNOWN: dict[str, tuple[str, ...]] = {
    "--device": get_args(DeviceName),
    "--backend": registry.FLAG_VALUES,
    "--hosts": ("auto", "local", "ray", "gcloud:"),
    "--track": ("tensorboard", "wandb"),
    "--ignore": mistakes.NAMES,
    "--display": get_args(DisplayName),
}
"""The words that Tab offers after a flag. `choice` and `choices` take no others."""
_MOST_ITEMS = 10_000
_USUAL_STEPS = 3


class Words(list[Any]):
    """All that follows a flag on a magic's line. A flag that stands alone has the value True."""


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


def switch(flag: str, value: Any) -> bool:
    if isinstance(value, Words):
        raise UsageError(f"{flag} takes no value, but {value[0]!r} follows it.")
    return bool(value)


def count(flag: str, value: Any, least: int = 0) -> int:
    number = _single(flag, value)
    if isinstance(value, Words) and re.fullmatch(r"\s*[-+]?\d+(_\d+)*\s*", number):
        number = int(number)
    if type(number) is not int or number < least:
        raise UsageError(f"{flag} takes a whole number, {least} or more, not {number!r}.")
    return number


def rank_count(flag: str, value: Any) -> int | None:
    return None if _single(flag, value) in ("None", "auto") else count(flag, value, 1)


def steps(flag: str, value: Any) -> int:
    """Take a count, or nothing for the usual one. Options holds 0 without the flag."""
    if isinstance(value, bool):
        return _USUAL_STEPS if value else 0
    return count(flag, value, 1 if isinstance(value, Words) else 0)


def seconds(flag: str, value: Any, least: float = 0.001) -> float:
    value = _single(flag, value)
    number = phrases.parse_duration(value) if isinstance(value, str) else value
    if not (isinstance(number, int | float) and least <= number < math.inf):
        raise UsageError(
            f"{flag} takes a number of seconds, such as 30, not {value!r}. 10m and 8.5h are "
            "minutes and hours. 1h30 is unclear: give each number its unit, as in 1h30m."
        )
    return float(number)


def run_name(flag: str, value: Any) -> str:
    name = _single(flag, value)
    is_text = isinstance(name, str) and 0 < len(name) <= 80 and name.isprintable()
    if not is_text or re.fullmatch(r"[-\d]+", name):
        raise UsageError(
            f"{flag} takes up to 80 characters, and not digits alone, which would read as a "
            f"run's id. It got {phrases.shortened(repr(name), 100)}."
        )
    return str(name)


def run(flag: str, value: Any) -> Any:
    """Take a run or its id, or nothing for the latest run that fits."""
    value = _single(flag, value)
    return value if isinstance(value, bool | str) else value.id


def choice(flag: str, value: Any) -> str:
    word = str(_single(flag, value)).lower()
    if word not in KNOWN[flag]:
        raise UsageError(f"{flag} takes {phrases.listed(KNOWN[flag], 'or')}, not {word!r}.")
    return word


def choices(flag: str, value: Any) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(_listed(value)))
    for word in chosen:
        if word not in KNOWN[flag]:
            hint = phrases.suggestion(word, KNOWN[flag]) or f" It takes {', '.join(KNOWN[flag])}."
            raise UsageError(f"{flag} does not know {word!r}.{hint}")
    return chosen


def hosts(flag: str, value: Any) -> str:
    return value if isinstance(value, str) else ",".join(_listed(value))


def ranks(flag: str, value: Any) -> tuple[int, ...]:
    """Read "0,2-3" as (0, 2, 3)."""
    parts = _listed(str(value) if isinstance(value, int) else value)
    numbers: set[int] = set()
    for part in parts or [""]:
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        if not span or not int(span[1]) <= int(span[2] or part) < 1 << 16:
            raise UsageError(f"{flag} is written like 0,2-3, not {','.join(parts)!r}.")
        numbers.update(range(int(span[1]), int(span[2] or part) + 1))
    return tuple(sorted(numbers))


def paths(flag: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, Words):
        value = filter(None, ",".join(value).split(","))
    elif isinstance(value, str | os.PathLike):
        value = [value]
    unique = tuple(dict.fromkeys(map(os.fspath, value)))
    for path in unique:
        if path.startswith(("/", "~")) or ".." in path.split("/"):
            raise UsageError(f"{flag} takes paths inside the notebook's directory, not {path}.")
    return unique


def names(flag: str, value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_identifier(flag, name) for name in _listed(value)))


def assignments(flag: str, value: Any) -> dict[str, str]:
    if isinstance(value, Words):
        if bad := [word for word in value if "=" not in word]:
            raise UsageError(f"{flag} takes KEY=VALUE, not {bad[0]!r}. Quote a value with spaces.")
        value = dict(word.split("=", 1) for word in value)
    variables = {str(key): str(text) for key, text in value.items()}
    for key, text in variables.items():
        if not key or "=" in key or "\0" in key + text:
            raise UsageError(f"{flag} cannot set {key!r}: write it as {flag} KEY=VALUE.")
    return variables


def grid(flag: str, value: Any) -> Each:
    """Take names with their items: as a dict, as one pair, or as the pairs of a magic's line."""
    if isinstance(value, Each):
        return value
    if not isinstance(value, Words):
        value = list(value.items()) if isinstance(value, Mapping) else [value]
    if not value or any(len(pair) != 2 for pair in value):
        raise UsageError("each takes names with their items, as in each={'fold': range(5)}.")
    first, *others = axes = [_axis(*pair) for pair in value]
    each = Each(first.name, first.items, tuple(others))
    for name in each.names:
        if each.names.count(name) > 1:
            raise UsageError(f"{flag} {name}=... is given twice. Keep one.")
    size = math.prod(len(axis.items) for axis in axes)
    if size > _MOST_ITEMS:
        raise UsageError(f"{flag} makes a grid of {size:,} items. The most is {_MOST_ITEMS:,}.")
    return each


REPEATABLE = (choices, paths, names, assignments, grid)
"""The kinds whose flag may be given again, to add more values."""


def _axis(name: str, items: Any) -> Each:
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
    return Each(".".join(_identifier("--each", part) for part in name.split(".")), first)


def _single(flag: str, value: Any) -> Any:
    if not isinstance(value, Words):
        return value
    if len(value) > 1:
        raise UsageError(f"{flag} takes one value, but {value[1]!r} follows {value[0]!r}.")
    return value[0]


def _listed(value: Any) -> list[str]:
    text = value if isinstance(value, str) else " ".join(map(str, value))
    return text.replace(",", " ").split()


def _identifier(flag: str, name: str) -> str:
    """Check a name, and normalise it as Python does: in code, the micro sign µ is the Greek μ."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(
            f"{flag} takes variable names, and {name!r} is not one. "
            "Assign the value to a variable and name that."
        )
    return unicodedata.normalize("NFKC", name)
