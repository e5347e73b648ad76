"""The global names that compiled code uses."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType

_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL")
EXPANDED = re.compile(r"\$(\w+)|\{([^{}]+)\}")


@dataclass(frozen=True)
class CodeNames:
    reads: frozenset[str]
    writes: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=1024)
def names_in_code(outermost: CodeType) -> CodeNames:
    """Nested functions and classes are included."""
    reads, writes, attributes, imports = (set[str]() for _ in range(4))
    waiting = [outermost]
    while waiting:
        code, own = waiting.pop(), set[str]()
        for step in dis.get_instructions(code):
            if step.opname in _READS:
                own.add(step.argval)
            elif step.opname == "STORE_GLOBAL":
                writes.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imports.add(step.argval)
        reads.update(own, named_in_strings(code.co_consts, own, code.co_names))
        if "get_ipython" in own:
            reads.update(_in_shell_escapes(code))
        attributes.update(code.co_names)
        waiting += inner_code(code)
    return CodeNames(*map(frozenset, (reads, writes, attributes, imports)))


def _in_shell_escapes(code: CodeType) -> set[str]:
    """IPython expands `$name` and `{expression}` only if it finds every name in the command."""
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    found = [part for text in texts for pair in EXPANDED.findall(text) for part in pair]
    names = {name for part in found for name in re.findall(r"(?<![\w.])[^\W\d]\w*", part)}
    return names - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def named_in_strings(
    constants: Iterable[object], reads: Collection[str], attributes: Collection[str]
) -> Iterator[str]:
    """As in `'resume' in globals()`, and in pandas' `df.query('a > @limit')`."""
    may_query = "query" in attributes or "eval" in attributes
    for text in (constant for constant in constants if isinstance(constant, str)):
        if "globals" in reads and text.isidentifier() and text not in ("In", "Out", "_"):
            yield text
        if may_query:
            yield from re.findall(r"(?<!\w)@([^\W\d]\w*)", text)
