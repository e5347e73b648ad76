"""Writes small values as Python expressions that give them back exactly."""

import argparse
import dataclasses
import enum
import json
import keyword
import math
import pathlib
import sys
import textwrap
import types
from collections.abc import Callable, Iterable
from typing import Any

from xla_magic.export.source_text import INDENT

MOST_CHARACTERS = 2000
_WIDTH = 72
_MOST_DEPTH = 20


class Unprintable(Exception):
    """The value belongs in the side file."""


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


@dataclasses.dataclass
class Literal:
    """Writes one value.

    Args:
        refer: Gives the script's name for an object, if it has one or can get one.
        module: Gives the script's name for a module.
        is_taken: Says whether an object is in the side file, so that a literal would be a copy.
    """

    refer: Callable[[object], str | None]
    module: Callable[[str], str]
    is_taken: Callable[[object], bool]

    def __post_init__(self) -> None:
        self.parts: dict[int, tuple[object, str]] = {}
        """The objects in it that can change, by id, each with the way to it from the whole."""
        self._size = 0

    def write(self, value: Any, way: str = "", depth: int = 0) -> str:
        """Raise Unprintable if it is large, or has no literal. `way` leads here from the whole."""
        if type(value) in (str, bytes) and len(value) > MOST_CHARACTERS:
            raise Unprintable
        text = self.refer(value) or self._atom(value)
        self._size += len(text or "") + 2
        if self._size > MOST_CHARACTERS or depth > _MOST_DEPTH:
            raise Unprintable
        if text:
            return text
        if type(value) not in (tuple, frozenset):
            if id(value) in self.parts or self.is_taken(value):
                raise Unprintable
            self.parts[id(value)] = value, way
        return self._container(value, way, depth + 1)

    def _atom(self, value: Any) -> str | None:
        kind = type(value)
        torch = sys.modules.get("torch")
        numpy = sys.modules.get("numpy")
        if kind is str:
            return quoted(value)
        if kind is float and math.isnan(value):  # As a key, it equals only itself.
            raise Unprintable
        if kind is float:
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if kind in (bool, bytes, range, type(None)) or (kind is int and abs(value) < 1 << 512):
            return repr(value)
        if kind is pathlib.PosixPath:
            return f"{self.module('pathlib')}.Path({self.write(str(value))})"
        if torch and kind is torch.device:
            return f'{self.module("torch")}.device("{value}")'
        if torch and kind is torch.dtype:
            return self.module("torch") + str(value).removeprefix("torch")
        if numpy and kind in (numpy.int32, numpy.int64, numpy.float32, numpy.float64):
            return f"{self.module('numpy')}.{kind.__name__}({self.write(value.item())})"
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return f"{self.write(kind)}[{quoted(value.name)}]"
        return None

    def _container(self, value: Any, way: str, depth: int) -> str:
        kind = type(value)

        def fields(named: Iterable[tuple[str, object]]) -> list[str]:
            return [f"{name}={self.write(part, f'{way}.{name}', depth)}" for name, part in named]

        if kind in (list, tuple):
            items = [self.write(part, f"{way}[{n}]", depth) for n, part in enumerate(value)]
            if kind is list:
                return listed("[", items, "]")
            return listed("(", items, ",)" if len(items) == 1 else ")")
        if kind is dict:
            keys = [self._key(key, depth) for key in value]
            values = zip(keys, value.values(), strict=True)
            items = [f"{key}: {self.write(part, f'{way}[{key}]', depth)}" for key, part in values]
            return listed("{", items, "}")
        if kind is set:
            return (
                listed("{", [self._key(part, depth) for part in value], "}") if value else "set()"
            )
        if kind in (types.SimpleNamespace, argparse.Namespace) and _are_names(vars(value)):
            opening = f"{self.module(kind.__module__)}.{kind.__name__}("
            return listed(opening, fields(vars(value).items()), ")")
        if _is_plain_record(value):
            return listed(f"{self.write(kind)}(", fields(vars(value).items()), ")")
        raise Unprintable

    def _key(self, key: object, depth: int) -> str:
        known = len(self.parts)
        text = self.write(key, "", depth)
        if len(self.parts) > known:  # It could not be looked up again.
            raise Unprintable
        return text


def _are_names(keys: Iterable[str]) -> bool:
    return all(key.isidentifier() and not keyword.iskeyword(key) for key in keys)


def _is_plain_record(value: Any) -> bool:
    """Say whether it is of a dataclass whose constructor only stores its arguments."""
    kind = type(value)
    if not dataclasses.is_dataclass(kind) or hasattr(kind, "__post_init__"):
        return False
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    made = getattr(kind.__init__, "__code__", None)
    is_generated = made and made.co_filename == "<string>" and not isinstance(value, dict | list)
    return bool(is_generated) and list(getattr(value, "__dict__", [None])) == names
