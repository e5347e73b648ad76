"""Writes small values as Python expressions that give them back exactly."""

import argparse
import dataclasses
import enum
import json
import keyword
import math
import pathlib
import textwrap
import types
from collections.abc import Callable
from typing import Any

from xla_magic.export.source_text import INDENT
from xla_magic.integrations.integration import is_a

MOST_CHARACTERS = 2000
_WIDTH = 72
_LONGEST_WAY = 200
"""This bounds how deeply a literal is nested."""


class Unwritable(Exception):
    """A value has no text, or it needs something that the script does not have yet."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def listed(opening: str, items: list[str], closing: str) -> str:
    """Put items in brackets: on one line if that is short, else on one each or as many as fit."""
    line = ", ".join(items)
    if len(opening + line) <= _WIDTH and "\n" not in line:
        return f"{opening}{line}{closing}"
    if all(len(item) <= 12 and " " not in item for item in items):
        body = textwrap.fill(f"{line},", _WIDTH, break_on_hyphens=False)
    else:
        body = ",\n".join(items) + ","
    return f"{opening}\n{textwrap.indent(body, INDENT)}\n{closing.lstrip(',')}"


class Literal:
    """Writes one value.

    Args:
        refer: Gives the script's name for an object, if it has one or can get one.
        module: Gives the script's name for a module.
    """

    def __init__(self, refer: Callable[[object], str | None], module: Callable[[str], str]) -> None:
        self._refer = refer
        self._module = module
        self._size = 0
        self.parts: dict[int, tuple[object, str]] = {}
        """The objects in it that can change, by id, each with the way to it from the whole."""

    def write(self, value: Any, way: str = "") -> str:
        """Raise Unwritable if it is large, or has no literal. `way` leads here from the whole."""
        if type(value) in (str, bytes) and len(value) > MOST_CHARACTERS:
            raise Unwritable
        text = self._refer(value) or self._atom(value)
        self._size += len(text or "") + 2
        if self._size > MOST_CHARACTERS or len(way) > _LONGEST_WAY or id(value) in self.parts:
            raise Unwritable
        if text:
            return text
        if type(value) is not tuple:
            self.parts[id(value)] = value, way
        return self._container(value, way)

    def _atom(self, value: Any) -> str | None:
        kind = type(value)
        if kind is str:
            return quoted(value)
        if kind is float and not math.isnan(value):  # As a key, a NaN equals only itself.
            return repr(value) if math.isfinite(value) else f'{self.write(float)}("{value}")'
        if kind is range:
            return self.write(range) + repr(value).removeprefix("range")
        if kind in (bool, bytes, type(None)) or (kind is int and abs(value) < 1 << 512):
            return repr(value)
        if kind is pathlib.PosixPath:
            return f"{self._module('pathlib')}.Path({self.write(str(value))})"
        if is_a(kind, "torch", "device"):
            return f'{self._module("torch")}.device("{value}")'
        if is_a(kind, "torch", "dtype"):
            return self._module("torch") + str(value).removeprefix("torch")
        if kind.__module__ == "numpy" and kind.__name__ in ("int32", "int64", "float32", "float64"):
            return f"{self.write(kind)}({self.write(value.item())})"
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return f"{self.write(kind)}[{quoted(value.name)}]"
        return None

    def _container(self, value: Any, way: str) -> str:
        kind = type(value)
        if kind in (list, tuple):
            items = [self.write(part, f"{way}[{index}]") for index, part in enumerate(value)]
            if kind is list:
                return listed("[", items, "]")
            return listed("(", items, ",)" if len(items) == 1 else ")")
        if kind in (dict, set):
            known = len(self.parts)
            items = [self.write(key, way) for key in value]
            if len(self.parts) > known:  # Such a key could not be looked up again.
                raise Unwritable
            if kind is dict:
                pairs = zip(items, value.values(), strict=True)
                items = [f"{key}: {self.write(part, f'{way}[{key}]')}" for key, part in pairs]
            return listed("{", items, "}") if items or kind is dict else f"{self.write(set)}()"
        if not _is_plain_record(value):
            raise Unwritable
        fields = vars(value).items()
        items = [f"{name}={self.write(part, f'{way}.{name}')}" for name, part in fields]
        return listed(f"{self.write(kind)}(", items, ")")


def _is_plain_record(value: Any) -> bool:
    """Say whether its constructor only stores its keyword arguments, as a dataclass's does."""
    kind = type(value)
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return all(key.isidentifier() and not keyword.iskeyword(key) for key in vars(value))
    if not dataclasses.is_dataclass(kind) or hasattr(kind, "__post_init__"):
        return False
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    made = getattr(kind.__init__, "__code__", None)
    is_generated = made and made.co_filename == "<string>" and not isinstance(value, dict | list)
    return bool(is_generated) and list(getattr(value, "__dict__", [None])) == names
