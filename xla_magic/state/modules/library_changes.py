"""Finds what the notebook and its modules have put into libraries, and repeats it in a rank.

The user's own functions, classes and their instances are recognised wherever they are. A number or
a string does not show who put it there, so those count where the user's code names them.
"""

from __future__ import annotations

import collections
import functools
import importlib
import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.patches.import_hook import when_imported
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state import process_state
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.kinds import ATOMS
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.modules.vocabulary import Vocabulary

EACH_PROCESS_OWN = frozenset(
    [
        "os",
        "posix",
        "sys",
        "__main__",
        "xla_magic",
        "IPython",
        "ipykernel",
        "ipywidgets",
        "traitlets",
        "comm",
        "importlib",
        "logging",
        "warnings",
        "threading",
        "multiprocessing",
        "asyncio",
        "atexit",
        "signal",
        "linecache",
        "weakref",
        "typing",
        "abc",
        "enum",
        "cloudpickle",
        "pytest",
        "_pytest",
        "hypothesis",
    ]
)
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch.fx", "torch.jit", "torch._library")
"""They remember the user's code that they have seen, which is no setting."""
_DEPTH = 3
_LARGEST = 20_000
_ABSENT = object()


class Place(NamedTuple):
    route: Route
    """From a module to an object."""
    how: str
    key: Any

    def __str__(self) -> str:
        last = Step("attribute" if self.how == "attribute" else "item", self.key)
        return parts.describe((*self.route, last) if self.how != "member" else self.route)


class _Scan(NamedTuple):
    live: list[Any]
    copies: list[Any]
    found: dict[Place, Any]


class LibraryScanner:
    """Looks again only into the modules in which something has changed."""

    def __init__(self) -> None:
        self._scans: dict[str, _Scan] = {}
        self._seen: tuple[dict[str, ModuleType], set[str]] = {}, set()
        self._modules: list[tuple[str, ModuleType]] = []

    def find(self, words: Vocabulary, values: Iterable[object]) -> dict[Place, Any]:
        """`values` are the variables of the notebook and its modules."""
        roots, packages, has_definitions = [], {"builtins", "copyreg", "torch"}, False
        for value in values:
            if type(value) in ATOMS or type(value) is dict or type(value) is list:
                continue
            has_definitions = has_definitions or is_users(value)
            if route := _route_to(value):
                roots.append((route, value))
                packages.add(route[0].key.partition(".")[0])
        packages |= {name.partition(".")[0] for name in words.imports}
        roots += [((Step("module", n),), sys.modules[n]) for n in words.imports if is_library(n)]
        found = dict(_named(roots, words))
        if has_definitions or words.has_definitions:
            for name, module in self._modules_of(packages):
                found |= self._scan(name, module)
        return found

    def _modules_of(self, packages: set[str]) -> list[tuple[str, ModuleType]]:
        if self._seen != (sys.modules, packages):
            self._seen = dict(sys.modules), packages
            self._modules = [
                (name, module)
                for name, module in self._seen[0].items()
                if name.partition(".")[0] in packages and is_library(name)
            ]
        return self._modules

    def _scan(self, name: str, module: ModuleType) -> dict[Place, Any]:
        scan = self._scans.get(name)
        try:
            if scan and scan.live == scan.copies:
                return scan.found
        except Exception:  # Two values differ, and comparing them may raise anything.
            pass
        scan = self._scans[name] = _scan(name, module)
        return scan.found


def is_users(value: Any, depth: int = 2) -> bool:
    """Whether it is the user's function or class, an instance of such a class, or a wrapper."""
    kind = type(value)
    if kind in ATOMS:
        return False
    if kind is FunctionType or issubclass(kind, type):
        if origins.is_users_definition(value):
            return True
        within = [vars(value).get("__wrapped__")] if kind is FunctionType else []
    elif issubclass(kind, tuple):
        within = list(itertools.islice(tuple.__iter__(value), 8))
    elif kind in (MethodType, functools.partial, property, staticmethod, classmethod):
        within = list(parts.read(value).attributes.values())
    elif origins.is_users_definition(kind):
        return True
    else:  # A library's descriptor may hold the user's class, as an accessor of pandas does.
        within = list(_dictionary(value).values()) if "__get__" in vars(kind) else []
    return bool(depth) and any(is_users(own, depth - 1) for own in within)


def imported(words: Vocabulary) -> dict[int, Place]:
    """By id, where each object is that the user's code may have imported from a library."""
    found = {}
    for name in sorted(words.imports & sys.modules.keys() - {"__main__"}):
        if origins.is_users_module(sys.modules[name]):
            continue
        own = _dictionary(sys.modules[name])
        for key in list(own) if "*" in words.strings else own.keys() & words.names:
            if type(value := own[key]) not in ATOMS:
                found[id(value)] = Place((Step("module", name),), "attribute", key)
    return found


def look_up(place: Place) -> Any:
    importlib.import_module(place.route[0].key)
    return getattr(_follow(place.route), place.key)


def apply(
    found: dict[Place, Any], gone: Collection[Place], originals: dict[tuple[int, Any], Any]
) -> None:
    """Each when its module is imported, which the cell may never need."""
    for place in (*gone, *found):
        put = functools.partial(_put, place, found.get(place, _ABSENT), originals)
        when_imported(place.route[0].key, put)


def _put(place: Place, value: Any, originals: dict[tuple[int, Any], Any], _: object) -> None:
    try:
        _write(place, value, originals)
    except Exception as error:  # This runs inside the user's `import`.
        warnings.warn(
            f"The notebook's `{place}` did not reach the rank. {type(error).__name__}: {error}",
            stacklevel=1,
        )


def _write(place: Place, value: Any, originals: dict[tuple[int, Any], Any]) -> None:
    owner, key = _follow(place.route), place.key
    if place.how == "member":
        if (value is _ABSENT) == (key in owner):
            add = owner.add if isinstance(owner, set) else owner.append
            (owner.remove if value is _ABSENT else add)(key)
        return
    is_item = place.how == "item"
    held = (owner if is_item else _dictionary(owner)).get(key, _ABSENT)
    first = originals.setdefault((id(owner), key), held)
    write: Callable[..., object] = type(owner).__setitem__ if is_item else setattr
    if (value := first if value is _ABSENT else value) is not _ABSENT:
        write(owner, key, value)
    else:
        (parts.delete_item if is_item else parts.delete_attribute)(owner, key)


def _follow(route: Route) -> Any:
    found: Any = sys.modules[route[0].key]
    for how, key in route[1:]:
        found = getattr(found, key) if how == "attribute" else found[key]
    return found


def is_library(name: str) -> bool:
    module = sys.modules.get(name)
    is_own = name.partition(".")[0] in EACH_PROCESS_OWN or name.startswith(_COMPILERS)
    is_module = issubclass(type(module), ModuleType)
    return is_module and not is_own and not origins.is_users_module(module)


def _dictionary(value: object) -> Any:
    """An object may warn or import when it is asked for anything, even by `isinstance`."""
    if issubclass(type(value), type):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _route_to(value: Any) -> Route | None:
    """For a library's module, or a class that is found in one by its name."""
    if issubclass(type(value), ModuleType):
        name = _dictionary(value).get("__name__", "")
        return (
            (Step("module", name),) if sys.modules.get(name) is value and is_library(name) else None
        )
    if not issubclass(type(value), type | FunctionType) or not is_library(str(value.__module__)):
        return None
    is_there = _dictionary(sys.modules[value.__module__]).get(value.__name__) is value
    return (
        (Step("module", value.__module__), Step("attribute", value.__name__)) if is_there else None
    )


def _named(roots: list[tuple[Route, Any]], words: Vocabulary) -> Iterator[tuple[Place, Any]]:
    """Goes along the names that the user's code has, to the plain values that it may have set."""
    waiting, seen = collections.deque(roots), set[int]()
    stored = words.stored - {*GIVEN_NAMES}
    while waiting:
        route, owner = waiting.popleft()
        if id(owner) in seen or process_state.is_process_own(owner) or len(route) > 6:
            continue
        seen.add(id(owner))
        if issubclass(type(owner), dict):
            for key in words.strings & dict.keys(owner) if len(owner) < _LARGEST else ():
                value = dict.__getitem__(owner, key)
                if type(value) is dict:
                    waiting.append(((*route, Step("item", key)), value))
                elif _is_plain(value):
                    yield Place(route, "item", key), value
        elif type(owner) in (list, set) and len(owner) < _LARGEST:
            for member in (own for own in owner if type(own) is str and own in words.strings):
                yield Place(route, "member", member), member
        own = _dictionary(owner)
        for name in own.keys() & (words.names | stored):
            value = own[name]
            further = _route_to(value)
            is_original = further and further[-1].key.rpartition(".")[2] == name
            if name in stored and name[:2] != "__" and not is_original and _is_setting(value, name):
                yield Place(route, "attribute", name), value
            elif further or _has_settings(value):
                waiting.append((further or (*route, Step("attribute", name)), value))


def _is_plain(value: object) -> bool:
    kind = type(value)
    return kind in ATOMS or (kind in (tuple, list, set) and all(map(_is_plain, value)))  # type: ignore[call-overload]


def _is_setting(value: Any, name: str) -> bool:
    """No for what the library must have put there, such as a method."""
    if issubclass(type(value), ModuleType):
        return False
    if callable(value) or hasattr(type(value), "__get__"):
        return is_users(value) or (bool(_route_to(value)) and value.__name__ != name)
    return kinds.of(value) is not kinds.Kind.OPAQUE


def _has_settings(value: object) -> bool:
    kind = type(value)
    if kind in ATOMS or issubclass(kind, type | FunctionType) or is_users(value):
        return False
    if issubclass(kind, ModuleType):  # Such as `torch.backends.cudnn`, which is in another's place.
        return is_library(_dictionary(value).get("__name__", ""))
    return issubclass(kind, dict | list | set) or kinds.of(value) is kinds.Kind.PLAIN


def _scan(name: str, module: ModuleType) -> _Scan:
    scan = _Scan([], [], {})
    waiting = collections.deque[tuple[Route, Any]]([((Step("module", name),), module)])
    seen, containers = {id(module)}, list[tuple[Route, Any]]()
    while waiting:
        route, owner = waiting.popleft()
        for how, held in _tables(owner):
            scan.live.append(held)
            scan.copies.append(copy := held.copy())
            if how != "attribute":
                containers.append((route, copy))
            for key, value in (
                copy.items() if isinstance(copy, dict) else zip(copy, copy, strict=True)
            ):
                if (type(value) in ATOMS and type(key) in ATOMS) or _is_cache(how, key):
                    continue
                if is_users(value) or (how == "item" and is_users(key)):
                    with suppress(TypeError):  # A list's member need not be hashable.
                        scan.found[Place(route, how, key)] = value
                elif how == "member" or type(key) not in ATOMS or len(route) > _DEPTH:
                    continue
                elif id(value) not in seen and _may_register(value, name):
                    seen.add(id(value))
                    waiting.append(((*route, Step(how, key)), value))
    scan.found.update(_siblings(scan.found, containers))
    return scan


def _is_cache(how: str, key: object) -> bool:
    if how != "attribute" or not isinstance(key, str):
        return False
    return "cache" in key.lower() or key in ("__builtins__", "__annotations__", "_", "__spec__")


def _may_register(value: Any, module: str) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return bool(vars(value).get("__module__") == module)
    if issubclass(kind, dict | list | set):
        return True
    if issubclass(kind, FunctionType | ModuleType) or not kind.__dictoffset__:
        return False
    home = str(vars(kind).get("__module__"))
    return (
        home.partition(".")[0] not in EACH_PROCESS_OWN and kinds.of(value) is not kinds.Kind.VALUE
    )


def _tables(owner: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(owner)
    if kind not in (dict, list, set) and (own := _dictionary(owner)):
        yield "attribute", own
    if kind in (dict, list, set, collections.OrderedDict, collections.defaultdict):
        if len(owner) < _LARGEST:
            yield "item" if isinstance(owner, dict) else "member", owner
    elif issubclass(kind, dict) and dict.__len__(owner) < _LARGEST:
        yield "item", _Items(owner)


class _Items:
    """The entries of a subclass of dict, as they are stored."""

    def __init__(self, owner: dict[Any, Any]) -> None:
        self._owner = owner

    def copy(self) -> dict[Any, Any]:
        return dict(dict.items(self._owner))

    def __eq__(self, other: object) -> bool:
        return self.copy() == other


def _siblings(
    found: dict[Place, Any], containers: list[tuple[Route, Any]]
) -> Iterator[tuple[Place, Any]]:
    """A registry often keeps more about an entry, under the same name in other tables."""
    names = {place.key for place in found if place.how == "item" and type(place.key) is str}
    for route, held in containers if names else ():
        for key in [key for key in held if type(key) is str and key in names]:
            is_table = isinstance(held, dict)
            yield (
                Place(route, "item" if is_table else "member", key),
                held[key] if is_table else key,
            )
