"""What a run's record says of where it came from, so that it can be found and compared."""

import collections
import dataclasses
import hashlib
import mmap
import os
import pickle
import re
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from xla_magic import origins, phrases
from xla_magic.diagnostics import suppress
from xla_magic.options.flags import Options
from xla_magic.options.value_types import Each
from xla_magic.protocol.events import About
from xla_magic.state.code.program import Program
from xla_magic.state.edits import fingerprints, kinds

Fields = dict[str, str]
"""Values by name, as in {"CFG.lr": "0.1"}. All but numbers are written as digests."""
_MOST_COMPARED_BYTES = 16 << 20
_MOST_PICKLED_BYTES = 1 << 20
_MOST_PARAMETERS = 200
_MOST_TEXTS = 2000
_DEFAULTS = vars(Options())
_SECRET = re.compile(
    r"token(?!s|iz)|secret|passw|pwd|credential|auth|(?<![a-z])(api_?)?key(?!s)|pin\b"
    r"|(?<![a-z])(pw|pass|passphrase|login)(?![a-z])",
    re.I,
)
_CONFIGURATION = re.compile(r"cfg|conf|args(?!\[)|opts|options|params|settings|hyper", re.I)
texts: collections.OrderedDict[str, str] = collections.OrderedDict()
"""This process's latest text parameters, by the digests under which they are stored."""


def is_secret(name: str, value: object) -> bool:
    """Whether the name suggests a secret, or the value is that of an environment variable."""
    is_inherited = isinstance(value, str) and len(value) > 3 and value in os.environ.values()
    return is_inherited or bool(_SECRET.search(name))


def notebook(namespace: Mapping[str, Any]) -> str:
    known = (namespace.get(name) for name in ("__vsc_ipynb_file__", "__session__", "__file__"))
    path = next(filter(None, known), None) or os.environ.get("JPY_SESSION_NAME", "")
    return os.path.basename(str(path))


def about(program: Program, options: Options, sizes: Mapping[str, tuple[int, int]]) -> About:
    """Describe a run. `sizes` has the variables that it was sent."""
    values = {name: program.namespace[name] for name in sorted(sizes)}
    function = ""
    if program.call:
        called, args = program.call
        function = f"{getattr(called, '__qualname__', type(called).__name__)}()"
        values |= {f"args[{index}]": value for index, value in enumerate(args)}
    inputs: Fields = {}
    for name, value in values.items():
        if options.each and sum(sizes.get(name, ())) < _MOST_COMPARED_BYTES:
            fields = _fields(name, value)
            inputs |= {path: _digest(part) for path, part in fields if not is_secret(path, part)}
    given = flags(options)
    if "env" in given:
        given["env"] = list(given["env"])  # The values may be secret.
    return About(
        options.name or "",
        notebook(program.namespace),
        function,
        _parameters(values),
        options.keep,
        {name: repr(value) for name, value in given.items()},
        item_fields(options.each) if options.each else [],
        inputs,
    )


def _parameters(values: Mapping[str, Any]) -> dict[str, str]:
    """Give the numbers, and the short texts. Text may be private, so it is stored as a digest.

    The exception is a plain word in a configuration, such as the name of an optimizer.
    """
    stored: dict[str, str] = {}
    for root, whole in values.items():
        is_configuration = bool(_CONFIGURATION.search(f"{root} {type(whole).__name__}"))
        for name, value in _fields(root, whole):
            if len(stored) >= _MOST_PARAMETERS or is_secret(name, value):
                continue
            if text := _stored_form(value, shows_words=is_configuration and name != root):
                stored[name] = text
    return stored


def item_fields(each: Each) -> list[Fields]:
    """Describe each item. A secret counts only if it tells items apart, as it does in a label."""
    items: list[Fields] = [{}]
    for axis in (each, *each.others):
        columns = [
            {name: _digest(part) for name, part in _fields(axis.name, item)} for item in axis.items
        ]
        items = [fields | column for fields in items for column in columns]
    for name in filter(_SECRET.search, items[0].keys() - {*each.names, *varying_fields(items)}):
        for fields in items:
            del fields[name]
    return items


def varying_fields(items: Sequence[Fields]) -> set[str]:
    """Name what tells the items apart. A whole variable of --each always counts."""
    names = {name for item in items for name in item}
    return {name for name in names if "." not in name or len({row.get(name) for row in items}) > 1}


def _digest(value: object) -> str:
    """Write a number as it is. Other values get a digest that is the same in every kernel."""
    if _is_number(value):
        return repr(value)
    data = mmap.mmap(-1, _MOST_PICKLED_BYTES)
    pickler = _ValuePickler(data, protocol=5)
    pickler.fast = True  # Else the bytes would depend on which equal parts are one object.
    with suppress(Exception):  # It is too large, it has a cycle, or a __reduce__ has raised.
        pickler.dump(value)
    start = data[: data.tell()] or ascii(_brief(value)).encode()
    return f"<{hashlib.sha256(start).hexdigest()[:16]}>"


class _ValuePickler(pickle.Pickler):
    """Replaces what pickles differently in each kernel. A model counts by its layers alone."""

    def persistent_id(self, value: Any) -> object:
        if type(value) in (set, frozenset):
            return sorted(map(_digest, value))
        if kinds.of(value) is kinds.Kind.DATA:
            return value.shape, fingerprints.of_data([value])[0].digests
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__.co_code, value.__code__.co_consts, value.__defaults__, cells
        return _brief(value) if kinds.is_code(value) or kinds.is_model(value) else None


def flags(options: Options) -> dict[str, Any]:
    """Give the flags that were set. Items of --each that are not numbers are only counted."""
    given = {name: value for name, value in vars(options).items() if value != _DEFAULTS[name]}
    if options.each:
        given["each"] = {}
        for axis in (options.each, *options.each.others):
            are_numbers = all(map(_is_number, axis.items))
            given["each"][axis.name] = list(axis.items) if are_numbers else len(axis.items)
    return given


def item_labels(names: Sequence[str], items: Sequence[Sequence[object]]) -> tuple[str, ...]:
    """Label each item of --each, as in "lr=0.1, fold=2". An item has a value for each name."""
    columns = [_short_texts(column) for column in zip(*items, strict=True)]
    labels = [", ".join(map("{}={}".format, names, row)) for row in zip(*columns, strict=True)]
    counts = collections.Counter(labels)
    for index, label in enumerate(labels):
        if counts[label] > 1:
            labels[index] = f"{label} #{index}"
    return tuple(labels)


def _short_texts(values: Sequence[Any]) -> list[str]:
    """Write each value briefly. Long configurations show only the entries that differ."""
    briefs = [_brief(value) for value in values]
    if max(map(len, briefs)) > 40 and len(values) > 1:
        rows = [dict(_fields("", value)) for value in values]
        keys = [key for key in rows[0] if key and len({_brief(row.get(key)) for row in rows}) > 1]
        for index, row in enumerate(rows):
            if entries := [f"{key.lstrip('.')}={_brief(row.get(key))}" for key in keys]:
                briefs[index] = f"({', '.join(entries)})"
    return phrases.told_apart(briefs, 40)


def _brief(item: Any) -> str:
    if isinstance(item, type | types.FunctionType):
        return item.__name__
    return re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(item).split()))[:2000]


def _fields(name: str, value: Any) -> list[tuple[str, Any]]:
    """Give the entries of a configuration, or else the value itself."""
    kind = type(value)
    is_record = kind.__name__ in ("Namespace", "SimpleNamespace") or dataclasses.is_dataclass(kind)
    is_class = kind is type and value.__bases__ == (object,) and origins.is_users_definition(value)
    entries = value if kind is dict else None
    if is_record or is_class or (kind is types.ModuleType and origins.is_users_module(value)):
        entries = getattr(value, "__dict__", None)
    if entries is None or len(entries) > 100:
        return [(name, value)]
    return [(f"{name}.{key}", part) for key, part in entries.items() if str(key)[:1] != "_"]


def _stored_form(value: Any, *, shows_words: bool) -> str:
    """Write a parameter for the run's record. Return "" for a value that is no parameter."""
    kind = type(value)
    if kind in (list, tuple) and len(value) <= 8:
        are_numbers = all(type(part) in (int, float) and abs(part) < 1e15 for part in value)
        return repr(value) if are_numbers else ""
    if isinstance(value, getattr(sys.modules.get("numpy"), "number", ())):
        return str(value)
    if kind is str and shows_words and re.fullmatch("[A-Za-z]{0,10}", value):
        return repr(value)
    if kind is str and len(value) <= 100:
        digest = f"<text {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]}>"
        texts[digest] = repr(value)
        if len(texts) > _MOST_TEXTS:
            texts.popitem(last=False)
        return digest
    return repr(value) if kind is float or _is_number(value) else ""


def _is_number(value: Any) -> bool:
    """Whether the value is None, or a number whose repr is short and gives it back."""
    return value is None or (type(value) in (bool, int, float) and abs(value) < 1 << 64)
