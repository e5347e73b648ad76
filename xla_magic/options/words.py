"""Splits a magic's line into words, the ways people type them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magic.errors import UsageError

_CLOSING = {"(": ")", "[": "]", "{": "}", "'": "'", '"': '"'}
_PART = re.compile(r"""'([^']*)'|"([^"]*)"|((?:\{[^{}]*\}|[^'"])+)""")
_REFERENCE = re.compile(r"\$\$|\{\{|\}\}|\$?\{([^{}]+)\}|\$([^\W\d]\w*(?:\.[^\W\d]\w*)*)")


def split(line: str) -> list[str]:
    """Words end at spaces outside quotes and brackets, and a comment ends the line."""
    return list(_split(line))


def _split(line: str) -> Iterator[str]:
    word, awaited = "", list[str]()
    for character in line:
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif character in _CLOSING and not (awaited and awaited[-1] in "'\""):
            awaited.append(_CLOSING[character])
        elif not awaited and character == "#" and not word:
            return
        elif not awaited and character.isspace():
            yield from [word] if word else []
            word = ""
            continue
        word += character
    if awaited:
        raise UsageError(f"The magic's line lacks a closing {awaited[-1]} in: {word}")
    yield from [word] if word else []


def expand(word: str, namespace: Mapping[str, Any]) -> str:
    """Drop the quotes, and fill in $name and {expression} outside single quotes.

    What is filled in stays one word, whatever it holds.
    """

    def fill(found: re.Match[str]) -> str:
        source = found[1] or found[2]
        if not source:
            return found[0][0]
        if found[0][0] == "$" and source not in namespace and source in os.environ:
            return os.environ[source]
        value = evaluate(source, namespace)
        return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)

    return "".join(
        single or _REFERENCE.sub(fill, double or bare)
        for single, double, bare in _PART.findall(word)
    )


def evaluate(source: str, namespace: Mapping[str, Any]) -> Any:
    try:
        return eval(source.strip(), dict(namespace))
    except Exception as error:  # It is the user's expression.
        raise UsageError(
            f"`{source}` in the magic's line could not be evaluated: {type(error).__name__}: "
            f"{error}. To keep text as it is, put it in single quotes."
        ) from None
