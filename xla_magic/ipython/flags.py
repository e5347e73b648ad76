"""Reads the flags of the magics."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.ipython import words
from xla_magic.options import Each, Options, parse_ranks

_SWITCHES = ("keep", "background", "debug", "spmd")
_NUMBERS = ("nprocs", "retries", "timeout", "grace")
_NAMES = ("out", "gather", "in", "skip")
_PATHS = ("put", "fetch")
_WORDS = ("device", "backend", "display")
SPAWN = (*_NUMBERS, *_NAMES, "env", "each", "ranks", "hosts", *_SWITCHES, *_WORDS, *_PATHS)
_FLAG = re.compile(r"(--?|[–—])([^\W\d][\w-]*)(?:=(.*))?", re.DOTALL)


def group(
    line: str, known: Sequence[str], magic: str
) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """The words before any flag, and then each flag with its words, all still unexpanded."""
    loose: list[str] = []
    groups: list[tuple[str, list[str]]] = []
    for word in words.split(line):
        if "nprocs" in known:
            word = re.sub(r"^-n(?:=|(?=[\d$]))|^-n$", "--nprocs=", word)
        flag = _FLAG.fullmatch(word)
        if not flag:
            (groups[-1][1] if groups else loose).append(word)
        elif flag[1] == "--" and flag[2] in known:
            groups.append((flag[2], [flag[3]] if flag[3] else []))
        else:
            near = phrases.suggestion(flag[2], known).replace("mean ", "mean --")
            raise UsageError(f"Unknown flag {flag[1]}{flag[2]}.{near or f' See {magic}?'}")
    return loose, groups


def parse(line: str, namespace: Mapping[str, Any]) -> Options:
    loose, groups = group(line, SPAWN, "%%xla_spawn")
    if loose:
        hint = f"Did you mean --nprocs {loose[0]}?" if loose[0].isdecimal() else "See %%xla_spawn?"
        raise UsageError(f"{loose[0]!r} belongs to no flag. {hint}")
    found: dict[str, Any] = {}
    for flag, raw in groups:
        if flag in _SWITCHES and raw:
            raise UsageError(f"--{flag} takes no value, but {raw[0]!r} follows it.")
        if flag not in _SWITCHES and not raw:
            raise UsageError(f"--{flag} needs a value. See %%xla_spawn?")
        key = "in_" if flag == "in" else flag
        value: Any = _each(raw, namespace) if flag == "each" else _value(flag, raw, namespace)
        if flag in (*_NAMES, *_PATHS):
            value = tuple(dict.fromkeys([*found.get(key, ()), *value]))
        elif flag == "env":
            value = found.get(key, {}) | value
        elif key in found and found[key] != value:
            raise UsageError(f"--{flag} is given twice. Keep one.")
        found[key] = value
    return Options(**found)


def _value(flag: str, raw: list[str], namespace: Mapping[str, Any]) -> Any:
    values = [words.expand(word, namespace) for word in raw]
    if flag in _SWITCHES:
        return True
    if flag in (*_NAMES, "hosts"):
        names = " ".join(values).replace(",", " ").split()
        return ",".join(names) if flag == "hosts" else names
    if flag in _PATHS:
        return [path for value in values for path in value.split(",") if path]
    if flag == "ranks":
        return parse_ranks(" ".join(values))
    if flag == "env":
        if bad := [value for value in values if "=" not in value]:
            raise UsageError(f"--env takes KEY=VALUE, not {bad[0]!r}. Quote a value with spaces.")
        return dict(value.split("=", 1) for value in values)
    if len(values) > 1:
        raise UsageError(f"--{flag} takes one value, but {values[1]!r} follows {values[0]!r}.")
    if flag in _WORDS:
        return values[0].lower()
    with contextlib.suppress(ValueError):  # Options refuses the text, and says what it takes.
        return int(values[0]) if flag in ("nprocs", "retries") else float(values[0])
    return None if (flag, values[0]) in (("nprocs", "None"), ("nprocs", "auto")) else values[0]


def _each(raw: list[str], namespace: Mapping[str, Any]) -> Each:
    text = " ".join(raw)
    name, equals, source = (_unquoted(text) if len(raw) == 1 else text).partition("=")
    if not equals or not source.strip():
        raise UsageError(f"--each takes NAME=ITERABLE, as in fold=range(5), not {text!r}.")
    source = re.sub(r"^\{([\w.]+)\}$|(?<![\w'\"])\$(\w+)", r"\1\2", _unquoted(source.strip()))
    return Each.of(name.strip(), words.evaluate(source, namespace))


def _unquoted(text: str) -> str:
    is_quoted = text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if is_quoted else text
