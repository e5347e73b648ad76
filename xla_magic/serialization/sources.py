"""The text of earlier cells, which exists only in the kernel's memory, for tracebacks and pdb."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from xla_magic.protocol.ranks import Source


def defining(definitions: Iterable[object]) -> dict[str, Source]:
    """The cells that define these functions and classes, by file name."""
    cells = [name for name, entry in list(linecache.cache.items()) if _is_cell(name, entry)]
    files = set()
    for definition in definitions:
        if isinstance(definition, FunctionType):
            files.add(definition.__code__.co_filename)
        elif isinstance(definition, type) and definition.__module__ == "__main__":
            pattern = re.compile(rf"^\s*class {re.escape(definition.__name__)}\b", re.MULTILINE)
            files.update([name for name in cells if pattern.search(_text(name))][-1:])
    return {name: Source(_label(name), _text(name)) for name in cells if name in files}


def _is_cell(name: str, entry: tuple[object, ...]) -> bool:
    """A cell has lines and no file. IPython 7 gives it a time of change all the same."""
    return len(entry) == 4 and not any(map(os.path.exists, (name, str(entry[3]))))


def _text(name: str) -> str:
    return "".join(linecache.getlines(name))


def _label(name: str) -> str:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    number = _number(shell, name) if shell else None
    return f"cell In[{number}]" if number else "an earlier cell"


def _number(shell: Any, name: str) -> object:
    if hasattr(shell.compile, "_filename_map"):
        return shell.compile._filename_map.get(name)
    # IPython 7 has only its history, which ends with the running cell.
    text = _text(name).strip()
    for back, cell in enumerate(reversed(shell.history_manager.input_hist_parsed)):
        if cell.strip() == text:
            return shell.execution_count - back
    return None
