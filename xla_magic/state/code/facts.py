"""The one set of facts about a piece of the user's code: what it reads, sets, imports and says.

They come from compiled code, so they exist for any function, with or without its source. They do
not say in which order things happen. For that, `names` follows the flow of a cell.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.state.code.cell_module import to_python

_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL")


@dataclass
class Facts:
    """The functions of this module cache them, so change only those that you have made."""

    reads: set[str] = field(default_factory=set)
    """The globals that it may read."""
    writes: set[str] = field(default_factory=set)
    """The globals that its functions may set."""
    names: set[str] = field(default_factory=set)
    """The names of all the globals and attributes in it."""
    stored: set[str] = field(default_factory=set)
    """The attributes that it assigns, other than those of `self`."""
    strings: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    """The modules as they are written, with no dots in front."""
    has_definitions: bool = False

    def add(self, other: Facts) -> None:
        for name, fact in vars(other).items():
            vars(self)[name] |= fact


@functools.lru_cache(maxsize=1024)
def of_code(outermost: CodeType) -> Facts:
    """Give the facts of compiled code, and of all functions and classes within it."""
    facts = Facts()
    for code in all_code(outermost):
        strings = set(_strings(code.co_consts))
        reads = set(named_by(code, *_READS))
        facts.reads.update(reads, named_in_strings(code.co_consts, reads, code.co_names))
        if "get_ipython" in reads:
            local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            facts.reads |= set(named_in_commands(strings)) - local
        facts.writes.update(named_by(code, "STORE_GLOBAL"))
        facts.names.update(code.co_names)
        facts.strings |= strings
        facts.imports.update(named_by(code, "IMPORT_NAME"))
        if code.co_varnames[:1] not in (("self",), ("ctx",)):
            facts.stored.update(named_by(code, "STORE_ATTR"))
            if "setattr" in code.co_names:
                facts.stored |= strings
        is_comprehension = code.co_name.endswith(("comp>", "expr>"))
        facts.has_definitions |= code is not outermost and not is_comprehension
    return facts


@functools.cache
def of_text(text: str | bytes) -> Facts:
    """Give the facts of a cell or a module. What is not valid Python has none."""
    facts = Facts()
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        facts.add(of_code(compiled(text)))
    is_magic = facts.names & {"run_cell_magic", "run_line_magic"}
    if is_magic and "xla_spawn" not in facts.strings:  # The body of %%time is a string here.
        for body in [string for string in facts.strings if len(string) < len(text)]:
            with suppress(SyntaxError, ValueError):
                facts.add(of_text(to_python(body)))
    return facts


def cell_texts(namespace: Mapping[str, Any]) -> list[str]:
    """Give the cells that have run, or the script if this is no notebook."""
    return namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))]


def compiled(source: str | bytes | ast.Module, flags: int = 0) -> CodeType:
    """Compile it as IPython would, but in silence: Python has already shown its warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(source, "", "exec", flags, dont_inherit=True)
    return code


def parsed(source: str | bytes) -> ast.Module:
    """Parse it in silence too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def all_code(outermost: CodeType) -> list[CodeType]:
    """List this code and that of all functions and classes within it."""
    codes = [outermost]
    for code in codes:
        codes.extend(inner_code(code))
    return codes


def named_in_strings(
    constants: Iterable[object], reads: Collection[str], attributes: Collection[str]
) -> Iterator[str]:
    """Find the variables in `'resume' in globals()`, and in pandas' `df.query('a > @limit')`."""
    may_query = "query" in attributes or "eval" in attributes
    for text in (constant for constant in constants if isinstance(constant, str)):
        if "globals" in reads and text.isidentifier() and text not in ("In", "Out", "_"):
            yield text
        if may_query:
            yield from re.findall(r"(?<!\w)@([^\W\d]\w*)", text)


def named_in_commands(texts: Iterable[str]) -> Iterator[str]:
    """Find the variables in a magic's or a shell command's `$name` and `{expression}`."""
    for text in texts:
        for plain, braced in re.findall(r"\$(\w+)|\{([^{}]+)\}", text):
            yield from re.findall(r"(?<![\w.])[^\W\d]\w*", plain or braced)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def named_by(code: CodeType, *kinds: str) -> Iterator[str]:
    """Give the names that these kinds of instruction use. `dis` takes a hundred times as long."""
    operations = code.co_code[::2]
    arguments = code.co_code[1::2]
    for kind in filter(dis.opmap.__contains__, kinds):
        place = -1
        while (place := operations.find(dis.opmap[kind], place + 1)) >= 0:
            index = arguments[place]
            if place and operations[place - 1] == dis.EXTENDED_ARG:
                index += arguments[place - 1] << 8
            if kind == "LOAD_GLOBAL" and sys.version_info >= (3, 11):
                index >>= 1  # The lowest bit is a flag.
            yield code.co_names[index]
