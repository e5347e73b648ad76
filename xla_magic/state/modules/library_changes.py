"""Finds what the notebook and its modules have put into libraries.

The user's own functions, classes and their instances are recognised wherever they are, as after
`@timm.register_model`. A number or a string does not show who put it there. So such a value counts
only where the user's code names it, as in `Image.MAX_IMAGE_PIXELS = None`. If that was the
library's own value after all, the rank gets the value that it already has.

A finding is the route to a part, and that part's value. `library_edits` repeats it in a rank.
"""

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import ItemsView, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state import process_state
from xla_magic.state.code.facts import Facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.kinds import ATOMS
from xla_magic.state.edits.parts import Route, Step, dictionary_of
from xla_magic.state.edits.walk import Walk

Findings = dict[Route, Any]
_PER_PROCESS = frozenset(
    [
        *("os", "posix", "sys", "__main__", "importlib", "linecache", "atexit", "signal"),
        *("threading", "multiprocessing", "asyncio", "logging", "warnings"),
        *("weakref", "typing", "abc", "enum", "cloudpickle", "xla_magic"),
        *("IPython", "ipykernel", "ipywidgets", "traitlets", "comm"),
        *("pytest", "_pytest", "hypothesis"),
    ]
)
"""What these packages hold belongs to each process, or travels in another way."""
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch.fx", "torch.jit", "torch._library")
"""They remember the user's code that they have seen, which is no setting."""
_BOOKKEEPING = frozenset(
    [
        *("_", "__builtins__", "__annotations__", "__dataclass_fields__"),
        *("__spec__", "__loader__", "__path__", "__all__"),
        *("_import_structure", "_class_to_module"),  # The index of a package that imports lazily.
    ]
)
"""No registry has one of these names, and each launch would have to compare all their tables."""
_REGISTRY_DEPTH = 3
_SETTING_DEPTH = 6
_DATA = ATOMS | {dict, list}
_DATA_SIZE = 20_000
"""A container of this many items is a library's data, and no registry. The manual states it."""


class _Scan(NamedTuple):
    """What one module held. While its tables equal their copies, it need not be searched again."""

    tables: list[Any]
    copies: list[Any]
    findings: Findings


class LibraryScanner:
    def __init__(self) -> None:
        self.replayed: Findings = {}
        """An exported script has put these there. Its text does not name them."""
        self._scans: dict[str, _Scan] = {}
        self._listed_for: tuple[dict[str, ModuleType], set[str]] = {}, set()
        self._modules: list[tuple[str, ModuleType]] = []

    def find(self, facts: Facts, values: Iterable[object]) -> Findings:
        """Search the libraries that the user's code imports, or that its variables come from."""
        roots = []
        has_definitions = facts.has_definitions
        for value in values:
            if type(value) not in _DATA:
                has_definitions = has_definitions or is_users(value)
                if route := _route_to(value):
                    roots.append((route, value))
        roots += [((Step("module", n),), sys.modules[n]) for n in facts.imports if is_library(n)]
        findings = self.replayed | dict(_named_values(roots, facts))
        if has_definitions:
            used = ["builtins", "copyreg", "torch", *facts.imports, *(r[0].key for r, _ in roots)]
            for name, module in self._modules_of({name.partition(".")[0] for name in used}):
                findings |= self._scan(name, module)
        return findings

    def _modules_of(self, packages: set[str]) -> list[tuple[str, ModuleType]]:
        if self._listed_for != (sys.modules, packages):
            loaded = dict(sys.modules)
            self._listed_for = loaded, packages
            self._modules = [
                (name, module)
                for name, module in loaded.items()
                if name.partition(".")[0] in packages and is_library(name)
            ]
        return self._modules

    def _scan(self, name: str, module: ModuleType) -> Findings:
        scan = self._scans.get(name)
        try:
            if scan and scan.tables == scan.copies:
                return scan.findings
        except Exception:  # Two values differ, and comparing them may raise anything.
            pass
        scan = self._scans[name] = _scan(name, module)
        return scan.findings


def is_users(value: Any, depth: int = 2) -> bool:
    """Say whether it is the user's function or class, an instance of such a class, or a wrapper."""
    kind = type(value)
    wrapped: Iterable[object] = ()
    if kind in ATOMS:
        return False
    if kind is FunctionType or issubclass(kind, type):
        if origins.is_users_definition(value):
            return True
        if kind is FunctionType:
            wrapped = [vars(value).get("__wrapped__")]
    elif issubclass(kind, tuple):
        wrapped = itertools.islice(tuple.__iter__(value), 8)
    elif kind in (MethodType, functools.partial, property, staticmethod, classmethod):
        wrapped = parts.read(value).attributes.values()
    elif origins.is_users_definition(kind):
        return True
    elif "__get__" in vars(kind):  # A descriptor may hold the user's class, as an accessor does.
        wrapped = dictionary_of(value).values()
    return depth > 0 and any(is_users(part, depth - 1) for part in wrapped)


def imported_objects(facts: Facts) -> dict[int, Route]:
    """Give the route to each object that the user's code may have imported from a library."""
    routes: dict[int, Route] = {}
    for name in sorted(facts.imports & sys.modules.keys() - {"__main__"}):
        if origins.is_users_module(sys.modules[name]):
            continue
        attributes = dictionary_of(sys.modules[name])
        keys = list(attributes) if "*" in facts.strings else facts.names & attributes.keys()
        for key in keys:
            if type(attributes[key]) not in ATOMS:
                routes[id(attributes[key])] = Step("module", name), Step("attribute", key)
    return routes


def is_library(name: str) -> bool:
    module = sys.modules.get(name)
    if name.partition(".")[0] in _PER_PROCESS or name.startswith(_COMPILERS):
        return False
    return issubclass(type(module), ModuleType) and not origins.is_users_module(module)


def _route_to(value: Any) -> Route:
    """Give the route to a library's module, class or function. For anything else it is empty."""
    if issubclass(type(value), ModuleType):
        name = dictionary_of(value).get("__name__", "")
        if sys.modules.get(name) is value and is_library(name):
            return (Step("module", name),)
    elif kinds.is_code(value):
        home = str(value.__module__)
        name = str(getattr(value, "__name__", ""))
        if is_library(home) and dictionary_of(sys.modules[home]).get(name) is value:
            return Step("module", home), Step("attribute", name)
    return ()


def _walk(roots: Iterable[tuple[Route, Any]]) -> Walk[tuple[Route, Any]]:
    """Walk objects with their routes. The depth bounds it, and the size of a library."""
    return Walk(roots, key=lambda entry: id(entry[1]), limit=float("inf"))


def _named_values(roots: list[tuple[Route, Any]], facts: Facts) -> Iterator[tuple[Route, Any]]:
    """Go along the names that the user's code has, to the plain values that it may have set."""
    stored = facts.stored - {*GIVEN_NAMES}
    mentioned = facts.names | stored
    search = _walk(roots)
    for route, owner in search:
        if process_state.is_singleton(owner) or len(route) > _SETTING_DEPTH:
            continue
        if issubclass(type(owner), dict) and dict.__len__(owner) < _DATA_SIZE:
            for key in facts.strings & dict.keys(owner):
                value = dict.__getitem__(owner, key)
                if type(value) is dict:
                    search.add([((*route, Step("item", key)), value)])
                elif _is_plain(value):
                    yield (*route, Step("item", key)), value
        elif type(owner) in (list, set) and len(owner) < _DATA_SIZE:
            members = [text for text in owner if type(text) is str and text in facts.strings]
            yield from (((*route, Step("member", text)), text) for text in members)
        attributes = dictionary_of(owner)
        for name in mentioned & attributes.keys():
            value = attributes[name]
            home = _route_to(value)
            is_original = home and home[-1].key.rpartition(".")[2] == name
            if name in stored and name[:2] != "__" and not is_original and _is_setting(value, name):
                yield (*route, Step("attribute", name)), value
            elif home or _has_settings(value):
                search.add([(home or (*route, Step("attribute", name)), value)])


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, set):
        return all(map(_is_plain, value))
    return type(value) in ATOMS


def _is_setting(value: Any, name: str) -> bool:
    """Say no for what the library must have put there, such as a method."""
    if issubclass(type(value), ModuleType):
        return False
    if callable(value) or hasattr(type(value), "__get__"):
        return is_users(value) or (bool(_route_to(value)) and value.__name__ != name)
    return kinds.of(value) is not kinds.ObjectKind.OPAQUE


def _has_settings(value: object) -> bool:
    kind = type(value)
    if kind in ATOMS or issubclass(kind, type | FunctionType) or is_users(value):
        return False
    if issubclass(kind, ModuleType):  # Such as `torch.backends.cudnn`, which is in another's place.
        return is_library(dictionary_of(value).get("__name__", ""))
    return issubclass(kind, dict | list | set) or kinds.of(value) is kinds.ObjectKind.PLAIN


def _scan(name: str, module: ModuleType) -> _Scan:
    """Search one module, its classes and its registries for the user's definitions."""
    scan = _Scan([], [], {})
    containers: list[tuple[Route, Any, Any]] = []
    search = _walk([((Step("module", name),), module)])
    for route, owner in search:
        for how, table in _tables(owner):
            # The items of a subclass of dict are a view, so that none of its own methods run.
            is_view = isinstance(table, ItemsView)
            copy = dict(table) if is_view else table.copy()
            scan.tables.append(table)
            scan.copies.append(copy.items() if is_view else copy)
            if how != "attribute":
                containers.append((route, how, copy))
            for key, value in _entries(copy):
                if (type(value) in ATOMS and type(key) in ATOMS) or _is_cache(how, key):
                    continue
                if is_users(value) or (how == "item" and is_users(key)):
                    with contextlib.suppress(TypeError):  # A list's member need not be hashable.
                        scan.findings[(*route, Step(how, key))] = value
                elif how == "member" or type(key) not in ATOMS or len(route) > _REGISTRY_DEPTH:
                    continue
                elif _may_register(value, name):
                    search.add([((*route, Step(how, key)), value)])
    _add_siblings(scan.findings, containers)
    return scan


def _entries(table: Any) -> Iterable[tuple[Any, Any]]:
    """A member of a list or a set is its own key."""
    return table.items() if isinstance(table, dict) else zip(table, table, strict=True)


def _is_cache(how: str, key: object) -> bool:
    if how != "attribute" or not isinstance(key, str):
        return False
    return "cache" in key.lower() or key in _BOOKKEEPING


def _may_register(value: Any, module: str) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return bool(vars(value).get("__module__") == module)
    if issubclass(kind, dict | list | set):
        return True
    if issubclass(kind, FunctionType | ModuleType) or not kind.__dictoffset__:
        return False
    package = str(vars(kind).get("__module__")).partition(".")[0]
    return package not in _PER_PROCESS and kinds.can_change(value)


def _tables(owner: Any) -> Iterator[tuple[Any, Any]]:
    """Give the live tables of an object's parts, each with the kind of step into it."""
    kind = type(owner)
    if kind not in (dict, list, set) and dictionary_of(owner):
        yield "attribute", dictionary_of(owner)
    if kind in (dict, list, set, collections.OrderedDict, collections.defaultdict):
        if len(owner) < _DATA_SIZE:
            yield "item" if isinstance(owner, dict) else "member", owner
    elif issubclass(kind, dict) and dict.__len__(owner) < _DATA_SIZE:
        yield "item", dict.items(owner)


def _add_siblings(findings: Findings, containers: list[tuple[Route, Any, Any]]) -> None:
    """A registry often keeps more about an entry, under the same name in other tables."""
    if names := {key for *_, (how, key) in findings if how == "item" and type(key) is str}:
        for route, how, table in containers:
            for key, value in _entries(table):
                if type(key) is str and key in names:
                    findings[(*route, Step(how, key))] = value
