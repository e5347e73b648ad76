"""Notices what a pickle takes along in a form that means something else in a rank."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Mapping

from xla_magic import phrases
from xla_magic.serialization.graph import kinds, parts
from xla_magic.serialization.modules.vocabulary import Vocabulary
from xla_magic.serialization.pickling import Pickler

_ADDRESS = re.compile(rb"\x8a(?:\x05(.{5})|\x06(.{6}))", re.DOTALL)
"""How a pickle spells an integer that is as large as an address."""
_MOST_NUMBERS = 200
_SETS_UP = {"add", "append", "clear", "configure", "extend", "insert", "remove", "set", "update"}


def warning(
    pickler: Pickler, spans: Mapping[str, tuple[int, int]], pickled: Callable[[], Collection[int]]
) -> str:
    """`spans` are the places of the variables in the stream."""
    stream, problems = pickler.buffers().segments[0], []
    for name, (start, end) in spans.items():
        found = itertools.islice(_ADDRESS.finditer(stream, start, end), _MOST_NUMBERS)
        numbers = (int.from_bytes(match[1] or match[2], "little") for match in found)
        if any(number % 8 == 0 and number in pickled() for number in numbers):
            problems.append(f"`{name}` holds the id() of objects, which have other ids in a rank")
    for file in (file for file, is_shared in pickler.files if not is_shared):
        called = f" {file.name}" if isinstance(file.name, str) else ""
        problems.append(f"the open file{called} is a copy in each rank, so writes to it are lost")
    if not problems:
        return ""
    them = "it" if len(problems) == 1 else "them"
    return (
        f"Not all can be carried: {phrases.listed(problems[:5], 'and')}. Create {them} in the cell."
    )


def may_be_set_up(value: object, words: Vocabulary) -> bool:
    """Whether the user's code could have changed this object of a library's."""
    if kinds.of(value) is not kinds.Kind.PLAIN:
        return False
    is_called = any(hasattr(type(value), name) for name in _SETS_UP & words.names)
    return is_called or not words.stored.isdisjoint(parts.read(value).attributes)
