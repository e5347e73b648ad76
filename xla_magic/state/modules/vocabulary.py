"""The names and strings in the user's compiled code. They say where to look in libraries."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.state.code.cell_module import to_python
from xla_magic.state.code.facts import inner_code

_STORE, _IMPORT = dis.opmap["STORE_ATTR"], dis.opmap["IMPORT_NAME"]


@dataclass
class Vocabulary:
    names: set[str] = field(default_factory=set)
    """Of globals and attributes."""
    stored: set[str] = field(default_factory=set)
    """The attributes that are assigned, other than those of `self`."""
    strings: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    """As written, with no dots in front."""

    has_definitions: bool = False

    def add(self, other: Vocabulary) -> None:
        for name, words in vars(other).items():
            vars(self)[name] |= words


def of_code(outermost: CodeType) -> Vocabulary:
    found, waiting = Vocabulary(), [outermost]
    while waiting:
        code = waiting.pop()
        strings = set(_strings(code.co_consts))
        found.names.update(code.co_names)
        found.strings |= strings
        found.imports.update(_named_by(_IMPORT, code))
        if code.co_varnames[:1] not in (("self",), ("ctx",)):
            found.stored.update(
                _named_by(_STORE, code), strings if "setattr" in code.co_names else ()
            )
        waiting += inner_code(code)
        found.has_definitions |= code is not outermost and code.co_name[-5:] not in (
            "comp>",
            "expr>",
        )
    return found


def of_notebook(namespace: Mapping[str, Any]) -> Vocabulary:
    found = Vocabulary()
    for text in cell_texts(namespace):
        found.add(_of_text(text))
    return found


def cell_texts(namespace: Mapping[str, Any]) -> list[str]:
    """The cells that have run, or else the script."""
    return namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))]


@functools.cache
def _of_text(text: str) -> Vocabulary:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = of_code(
            compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        )
        is_magic = found.names & {"run_cell_magic", "run_line_magic"}
        for inner in list(found.strings) if is_magic and "xla_spawn" not in found.strings else ():
            with suppress(SyntaxError, ValueError):
                found.add(_of_text(to_python(inner)) if len(inner) < len(text) else Vocabulary())
        return found
    return Vocabulary()


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def _named_by(operation: int, code: CodeType) -> Iterator[str]:
    """As `dis` would give them, in a hundredth of its time."""
    operations, arguments = code.co_code[::2], code.co_code[1::2]
    place = -1
    while (place := operations.find(operation, place + 1)) >= 0:
        is_extended = place and operations[place - 1] == dis.EXTENDED_ARG
        yield code.co_names[arguments[place] + (arguments[place - 1] << 8 if is_extended else 0)]
