"""Splits a magic's line into words, the ways people type them."""

import os
import re
from collections.abc import Mapping
from typing import Any

from xla_magic.errors import UsageError

_CLOSING = {"(": ")", "[": "]", "{": "}", "'": "'", '"': '"'}
_PART = re.compile(r"""'([^']*)'|"([^"]*)"|((?:\{[^{}]*\}|[^'"])+)""")
_REFERENCE = re.compile(r"\$\$|\{\{|\}\}|\$?\{([^{}]+)\}|\$([^\W\d]\w*(?:\.[^\W\d]\w*)*)")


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


def expand(word: str, namespace: Mapping[str, Any]) -> str:
    """Drop the quotes, and fill in $name and {expression} outside single quotes.

    What is filled in stays one word, whatever it holds.
    """

    def fill(match: re.Match[str]) -> str:
        source = match[1] or match[2]
        if not source:
            return match[0][0]  # $$, {{ and }} stand for one such character.
        if match[0][0] == "$" and source not in namespace and source in os.environ:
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
