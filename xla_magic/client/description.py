"""What a run's record says of where it came from, so that it can be found and compared."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import os
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from xla_magic import origins, phrases
from xla_magic.options.flags import Options
from xla_magic.state.code.program import Program

_MOST_PARAMETERS, _MOST_TEXTS = 200, 2000
_DEFAULTS = Options()
_SECRET = re.compile(
    r"token(?!s|iz)|secret|passw|pwd|credential|auth|(?<![a-z])(api_?)?key(?!s)|pin\b"
    r"|(?<![a-z])(pw|pass|passphrase|login)(?![a-z])",
    re.I,
)
_CONFIGURATION = re.compile(r"cfg|conf|args(?!\[)|opts|options|params|settings|hyper", re.I)
texts: collections.OrderedDict[str, str] = collections.OrderedDict()
"""This process's latest text parameters, by the digests under which they are stored."""


def is_secret(name: str, value: object) -> bool:
    """By its name, or because it is an environment variable's value."""
    is_inherited = isinstance(value, str) and len(value) > 3 and value in os.environ.values()
    return is_inherited or bool(_SECRET.search(name))


def notebook(namespace: Mapping[str, Any]) -> str:
    known = (namespace.get(name) for name in ("__vsc_ipynb_file__", "__session__", "__file__"))
    path = next(filter(None, known), None) or os.environ.get("JPY_SESSION_NAME", "")
    return os.path.basename(str(path))


def function(program: Program) -> str:
    called = program.call[0] if program.call else None
    return f"{getattr(called, '__qualname__', type(called).__name__)}()" if called else ""


def parameters(program: Program, sent: Collection[str]) -> dict[str, str]:
    """Give the numbers, and the short texts. Text may be private, so it is stored as a digest.

    The exception is a plain word in a configuration, such as the name of an optimizer.
    """
    values = {name: program.namespace[name] for name in sorted(sent)}
    values |= {f"args[{n}]": own for n, own in enumerate(program.call[1] if program.call else ())}
    found: dict[str, str] = {}
    for root, whole in values.items():
        is_configuration = bool(_CONFIGURATION.search(f"{root} {type(whole).__name__}"))
        for name, value in _fields(root, whole):
            if (
                len(found) < _MOST_PARAMETERS
                and not is_secret(name, value)
                and (text := _small(value, shows_words=is_configuration and name != root))
            ):
                found[name] = text
    return found


def flags(options: Options) -> dict[str, Any]:
    """Those that were given. `each` has each name's items if they are numbers, else their count."""
    found = {name: own for name, own in vars(options).items() if own != getattr(_DEFAULTS, name)}
    if each := options.each:
        found["each"] = {
            own.name: list(own.items) if all(map(_is_number, own.items)) else len(own.items)
            for own in (each, *each.others)
        }
    return found


def stored_flags(options: Options) -> dict[str, str]:
    return {name: repr([*own] if name == "env" else own) for name, own in flags(options).items()}


def item_labels(names: Sequence[str], items: Sequence[Sequence[object]]) -> tuple[str, ...]:
    """`items` has a value for each name. Of dicts, a label shows the entries that differ."""
    columns = [_differences(column) for column in zip(*items, strict=True)]
    labels = [", ".join(map("{}={}".format, names, row)) for row in zip(*columns, strict=True)]
    counts = collections.Counter(labels)
    return tuple(own if counts[own] == 1 else f"{own} #{n}" for n, own in enumerate(labels))


def _differences(column: Sequence[Any]) -> list[str]:
    briefs = [_brief(own) for own in column]
    if max(map(len, briefs)) > 40 and len(column) > 1:
        rows = [dict(_fields("", own)) for own in column]
        keys = [key for key in rows[0] if key and len({_brief(row.get(key)) for row in rows}) > 1]
        shown = [
            ", ".join(f"{key.lstrip('.')}={_brief(row.get(key))}" for key in keys) for row in rows
        ]
        briefs = [f"({own})" for own in shown] if keys else briefs
    return phrases.told_apart(briefs, 40)


def _brief(item: Any) -> str:
    if isinstance(item, type | types.FunctionType):
        return item.__name__
    return re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(item).split()))[:2000]


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The entries of a configuration, or else the value itself."""
    kind = type(value)
    is_record = kind.__name__ in ("Namespace", "SimpleNamespace") or dataclasses.is_dataclass(kind)
    is_class = kind is type and value.__bases__ == (object,) and origins.is_users_definition(value)
    own = (
        value
        if kind is dict
        else getattr(value, "__dict__", None)
        if is_record or is_class
        else None
    )
    if own is None or len(own) > 100:
        yield name, value
    else:
        yield from ((f"{name}.{key}", part) for key, part in own.items() if str(key)[:1] != "_")


def _small(value: Any, *, shows_words: bool) -> str:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= 8:
        return (
            repr(value)
            if all(type(own) in (int, float) and abs(own) < 1e15 for own in value)
            else ""
        )
    if isinstance(value, getattr(sys.modules.get("numpy"), "number", ())):
        return str(value)
    is_word = kind is str and shows_words and re.fullmatch("[A-Za-z]{0,10}", value)
    if kind is str and len(value) <= 100 and not is_word:
        digest = f"<text {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]}>"
        texts[digest] = repr(value)
        if len(texts) > _MOST_TEXTS:
            texts.popitem(last=False)
        return digest
    return repr(value) if is_word or kind is float or _is_number(value) else ""


def _is_number(value: Any) -> bool:
    """One that its repr gives back, or None."""
    return value is None or (type(value) in (bool, int, float) and abs(value) < 1 << 64)
