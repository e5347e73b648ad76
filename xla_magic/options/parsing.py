"""Makes Options from a magic's line, typed the ways people do, or from the arguments of spawn()."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.options import value_types as takes
from xla_magic.options.flags import CHECKS, FLAGS, Options

Namespace = Mapping[str, Any]
_FLAG = re.compile(r"(--?|[–—])([^\W\d][\w-]*)(?:=(.*))?", re.DOTALL)
_CLOSING = {"(": ")", "[": "]", "{": "}", "'": "'", '"': '"'}
_PART = re.compile(r"""'([^']*)'|"([^"]*)"|((?:\{[^{}]*\}|[^'"])+)""")
_REFERENCE = re.compile(r"\$\$|\{\{|\}\}|\$?\{([^{}]+)\}|\$([^\W\d]\w*(?:\.[^\W\d]\w*)*)")


def from_line(line: str, namespace: Namespace) -> Options:
    loose, groups = group(line, FLAGS, "%%xla_spawn")
    if loose:
        hint = f"Did you mean --nprocs {loose[0]}?" if loose[0].isdecimal() else "See %%xla_spawn?"
        raise UsageError(f"{loose[0]!r} belongs to no flag. {hint}")
    values: dict[str, Any] = {}
    for name, raw in groups:
        if not raw and CHECKS[name] not in (takes.switch, takes.steps, takes.run):
            raise UsageError(f"--{name} needs a value. See %%xla_spawn?")
        if name == "each":
            words = takes.Words([_name_and_items(" ".join(raw), namespace)])
        else:
            words = takes.Words(expand(word, namespace) for word in raw)
        option = FLAGS[name]
        if option in values and CHECKS[name] in takes.REPEATABLE:
            values[option] += words
        elif values.setdefault(option, words) != words:
            raise UsageError(f"--{name} is given twice. Keep one.")
    return from_arguments({option: words or True for option, words in values.items()})


def from_arguments(given: Mapping[str, Any]) -> Options:
    values = {}
    for name, value in given.items():
        if name not in FLAGS and name not in FLAGS.values():
            near = phrases.suggestion(name, FLAGS.values())
            raise UsageError(f"spawn() has no option {name}.{near}")
        if value is not None:
            values[FLAGS.get(name, name)] = value
    return Options(**values)


def group(
    line: str, known: Collection[str], magic: str
) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Split a line into the words before any flag, and each flag with its words, unexpanded."""
    loose: list[str] = []
    groups: list[tuple[str, list[str]]] = []
    for word in split(line):
        if "nprocs" in known:
            word = re.sub(r"^-n(?:=|(?=[\d$])|$)", "--nprocs=", word)
        match = _FLAG.fullmatch(word)
        if not match:
            (groups[-1][1] if groups else loose).append(word)
            continue
        dashes, name, value = match.groups()
        if dashes != "--" or name not in known:
            near = phrases.suggestion(name, known, prefix="--")
            raise UsageError(f"Unknown flag {dashes}{name}.{near or f' See {magic}?'}")
        groups.append((name, [value] if value else []))
    return loose, groups


def split(line: str) -> list[str]:
    """Split a line at the spaces outside quotes and brackets. A comment ends the line."""
    words = [""]
    awaited: list[str] = []
    for character in line:
        is_quoted = awaited and awaited[-1] in "'\""
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif character in _CLOSING and not is_quoted:
            awaited.append(_CLOSING[character])
        elif not awaited and character == "#" and not words[-1]:
            break
        elif not awaited and character.isspace():
            words.append("")
            continue
        words[-1] += character
    if awaited:
        raise UsageError(f"The magic's line lacks a closing {awaited[-1]} in: {words[-1]}")
    return [word for word in words if word]


def expand(word: str, namespace: Namespace) -> str:
    """Drop the quotes, and fill in $name and {expression} outside single quotes.

    What is filled in stays one word, whatever it holds.
    """

    def fill(match: re.Match[str]) -> str:
        source = match[1] or match[2]
        if not source:
            return match[0][0]  # $$, {{ and }} stand for one such character.
        if match[0][0] == "$" and source not in namespace and source in os.environ:
            return os.environ[source]
        value = _evaluate(source, namespace)
        return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)

    return "".join(
        single or _REFERENCE.sub(fill, double or bare)
        for single, double, bare in _PART.findall(word)
    )


def _name_and_items(text: str, namespace: Namespace) -> tuple[str, Any]:
    """Read the value of --each. Its items are Python, in which $name and {name} are just names."""
    name, _, source = _unquoted(text).partition("=")
    if not source.strip():
        raise UsageError(f"--each takes NAME=ITERABLE, as in fold=range(5), not {text!r}.")
    source = re.sub(r"^\{([\w.]+)\}$|(?<![\w'\"])\$(\w+)", r"\1\2", _unquoted(source.strip()))
    return name.strip(), _evaluate(source, namespace)


def _unquoted(text: str) -> str:
    is_quoted = text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if is_quoted else text


def _evaluate(source: str, namespace: Namespace) -> Any:
    try:
        return eval(source.strip(), dict(namespace))
    except Exception as error:  # It is the user's expression.
        raise UsageError(
            f"`{source}` in the magic's line could not be evaluated: {type(error).__name__}: "
            f"{error}. To keep text as it is, put it in single quotes."
        ) from None
