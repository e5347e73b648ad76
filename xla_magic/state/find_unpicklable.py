"""Finds what a pickle cannot carry: a part that fails, or that means something else in a rank."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds, parts
from xla_magic.state.modules.vocabulary import Vocabulary
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.rank_dependent_objects import is_refused

_MOST_TRIES = 20_000
_ADDRESS = re.compile(rb"\x8a(?:\x05(.{5})|\x06(.{6}))", re.DOTALL)
"""How a pickle spells an integer that is as large as an address."""
_MOST_NUMBERS = 200
_SETS_UP = {"add", "append", "clear", "configure", "extend", "insert", "remove", "set", "update"}


def find(name: str, value: object, pickler: Callable[[], Pickler]) -> tuple[str, object]:
    """The path of the innermost part that fails, such as `config.hooks['lock']`, and that part."""
    seen = {id(value): value}
    tries = itertools.count()
    while not is_refused(value):
        for step, part in _parts(value):
            if id(part) in seen or next(tries) > _MOST_TRIES:
                continue
            seen[id(part)] = part
            if _fails(part, pickler(), seen):
                name, value = step.replace("\0", name), part
                break
        else:
            break
    return name, value


def describe(path: str, part: object, error: BaseException) -> str:
    reason = phrases.shortened(str(error), 200)
    return f"`{path}` ({type(part).__name__}) cannot be pickled: {reason}"


def _fails(part: object, pickler: Pickler, seen: dict[int, object]) -> bool:
    # A part that merely points back at its parent is not the culprit.
    pickler.persistent_id = lambda met: 0 if met is not part and id(met) in seen else None
    try:
        pickler.dump(part)
    except Exception:  # A __reduce__ may raise anything.
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """Each part with its path, in which a null stands for the path of `value`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield f"\0[{phrases.shortened(repr(key), 40)}]", item
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield f"\0[{index}]", item
    elif isinstance(value, MethodType):
        yield "\0.__self__", value.__self__
    elif isinstance(value, FunctionType):
        yield "\0.__defaults__", value.__defaults__
        yield "\0.__kwdefaults__", value.__kwdefaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield f"\0.<closure>.{name}", cell.cell_contents
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(attributes.get("_modules"), dict):  # How torch.nn.Module holds its layers.
        attributes |= attributes.pop("_modules")
    for name in getattr(type(value), "__slots__", ()):
        attributes[name] = getattr(value, name, None)
    for name, item in attributes.items():
        if not (isinstance(value, type) and name in ("__dict__", "__weakref__", "_abc_impl")):
            yield f"\0.{name}", item
    if type(value).__module__ == "__main__":
        yield "type(\0)", type(value)


def meaning_warning(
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
