"""What a run's record says of where it came from, so that it can be found and compared."""

import ast
import collections
import dataclasses
import hashlib
import os
import re
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from xla_magic import origins, phrases
from xla_magic.client import user_modules
from xla_magic.diagnostics import suppress
from xla_magic.options.flags import Options
from xla_magic.options.value_types import Each
from xla_magic.protocol.events import About
from xla_magic.state import digests
from xla_magic.state.code.program import Program
from xla_magic.state.digests import UNREAD, Digests, is_number
from xla_magic.state.edits import kinds
from xla_magic.store.provenance import Fields

_MOST_READ = 25_000
_MOST_READ_FOR_ITEMS = 4_000_000
"""How many objects get into the digests. A sweep is long, and a mixed one costs more."""
_MOST_FILES = 200
_FLAGS_OF_RESULTS = ("nprocs", "device", "backend", "spmd", "data_parallel", "ranks", "hosts")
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
    inputs = {"the cell and all that it uses": UNREAD}
    with suppress(Exception):  # The user's objects may raise anything, and the run must go on.
        inputs = _inputs(
            program, options, sorted(values.items(), key=lambda pair: sizes.get(pair[0], ()))
        )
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


def _inputs(program: Program, options: Options, values: Sequence[tuple[str, Any]]) -> Fields:
    """Describe all that the run is made from. `values` are its variables, the smallest first."""
    reader = Digests(_MOST_READ_FOR_ITEMS if options.each else _MOST_READ)
    inputs = {}
    if program.cell:
        inputs["the cell"] = reader.of(ast.dump(program.cell.tree))
        reader.facts.imports |= program.names.imports
        reader.facts.strings.update(re.findall(r"[\"'](\w+)[\"']", program.cell.source))
    elif program.call:
        inputs["the function"] = reader.of(program.call[0])
    # The notebook may have changed a module that only the cell imports.
    imported = [(name, sys.modules.get(name)) for name in sorted(program.names.imports)]
    values = [*(pair for pair in imported if origins.is_users_module(pair[1])), *values]
    modules = (value for _, value in values if type(value) is types.ModuleType)
    reader.facts.imports.update(module.__name__ for module in modules)
    named = {path: part for name, value in values for path, part in _all_fields(name, value)}
    if options.each:
        named = {path: part for path, part in named.items() if path not in options.each.names}
    inputs |= _digests(reader, named)
    variables = {f"${name}": os.environ[name] for name in reader.facts.strings & os.environ.keys()}
    variables |= {f"--env {name}": value for name, value in options.env.items()}
    inputs |= _digests(reader, variables)
    for name in _FLAGS_OF_RESULTS:
        if (value := vars(options)[name]) != _DEFAULTS[name]:
            inputs[f"--{name.replace('_', '-')}"] = reader.of(value)
    if options.keep:
        inputs["what the kept ranks held"] = UNREAD
    files = user_modules.digests_of(reader.facts.imports)
    if len(files) > _MOST_FILES:
        return inputs | {"the source files": reader.of(files)}
    return inputs | {f"the file {name}": digest for name, digest in files.items()}


def _digests(reader: Digests, values: Mapping[str, Any]) -> Fields:
    fields = {}
    for name, value in values.items():
        if type(value) in kinds.ATOMS and _SECRET.search(name):
            fields["values whose names suggest a secret"] = UNREAD
        else:
            fields[name] = reader.of(value)
    return fields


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
    exact = Digests(_MOST_READ_FOR_ITEMS)
    by_name = Digests(_MOST_READ_FOR_ITEMS, by_name=True)

    def describe(value: object) -> str:
        """Write the digest by which the item is found, and then any that tells more."""
        first = by_name.of(value)
        if first == UNREAD:
            first = Digests(1).of(_brief(value))
        return "=".join(dict.fromkeys([first, exact.of(value)]))

    for axis in (each, *each.others):
        columns = [
            {name: describe(part) for name, part in _fields(axis.name, item)} for item in axis.items
        ]
        items = [fields | column for fields in items for column in columns]
    for name in filter(_SECRET.search, items[0].keys() - {*each.names, *varying_fields(items)}):
        for fields in items:
            del fields[name]
    return items


def varying_fields(items: Sequence[Fields]) -> set[str]:
    """Name what tells the items apart. A whole variable of --each always counts."""
    names = {name for item in items for name in item}
    return {
        name
        for name in names
        if "." not in name or len({identity(fields, name) for fields in items}) > 1
    }


def identity(item: Fields, name: str) -> str:
    return item.get(name, "").partition("=")[0]


def flags(options: Options) -> dict[str, Any]:
    """Give the flags that were set. Items of --each that are not numbers are only counted."""
    given = {name: value for name, value in vars(options).items() if value != _DEFAULTS[name]}
    if options.each:
        given["each"] = {}
        for axis in (options.each, *options.each.others):
            are_numbers = all(map(is_number, axis.items))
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
    """Give the public entries of a configuration, or else the value itself."""
    entries = _entries(value)
    if entries is None:
        return [(name, value)]
    return [(f"{name}.{key}", part) for key, part in entries.items() if str(key)[:1] != "_"]


def _all_fields(name: str, value: Any) -> list[tuple[str, Any]]:
    """Give the fields, and under the value's own name whatever they leave out."""
    entries = _entries(value)
    if entries is None:
        return [(name, value)]
    rest: list[object] = [item for item in entries.items() if str(item[0])[:1] == "_"]
    return [*_fields(name, value), (name, rest)]


def _entries(value: Any) -> dict[Any, Any] | None:
    """Give a configuration's entries, including those that it inherits. Others have None."""
    kind = type(value)
    entries = None
    is_record = kind.__name__ in ("Namespace", "SimpleNamespace") or dataclasses.is_dataclass(kind)
    if kind is dict:
        entries = value
    elif kind is types.ModuleType and origins.is_users_module(value):
        entries = digests.members_of(value)
    elif kind is type and _is_users_alone(value):
        entries = _inherited(value)
    elif is_record or (_CONFIGURATION.search(kind.__name__) and _is_users_alone(kind)):
        entries = _inherited(kind) | vars(value) if hasattr(value, "__dict__") else None
    return entries if entries is None or len(entries) <= 100 else None


def _is_users_alone(kind: type) -> bool:
    return kind is not object and all(map(origins.is_users_definition, kind.__mro__[:-1]))


def _inherited(kind: type) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for base in filter(origins.is_users_definition, reversed(kind.__mro__)):
        members |= digests.members_of(base)
    return members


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
    return repr(value) if kind is float or is_number(value) else ""
