"""Looks up attributes, items and a function's source, without running any of the user's code."""

import ast
import collections
import functools
import inspect
import linecache
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

from xla_magic import origins
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.parts import Step

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
SEQUENCES = (list, tuple, range, collections.deque)
_SHORT = 16
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Unknown:
    """A value that only running the code would give. It may be any part of its `sources`."""

    __slots__ = ("sources",)

    def __init__(self, computed_from: Iterable[object] = ()) -> None:
        self.sources: dict[int, object] = {}
        self._add(computed_from, depth=2)

    def _add(self, values: Iterable[Any], depth: int) -> None:
        """A short container may be one that the statement makes, so its members count as well."""
        for value in values:
            if type(value) is Unknown:
                self.sources.update(value.sources)
            elif type(value) not in kinds.ATOMS:
                self.sources[id(value)] = value
                if depth and type(value) in (list, tuple, dict) and len(value) <= _SHORT:
                    self._add(value.values() if type(value) is dict else value, depth - 1)


def attribute(owner: Any, name: str) -> Any:
    """Give a method bound to its owner. What a property would compute is unknown."""
    if type(owner) is Unknown:
        return owner
    if name in ("data", "grad") and kinds.is_tensor(owner):
        return owner if name == "data" else parts.read(owner).attributes.get(name, Unknown())
    if kinds.is_model(owner):
        for table in ("_modules", "_parameters", "_buffers"):
            if name in vars(owner).get(table, ()):
                return vars(owner)[table][name]
    stored = inspect.getattr_static(owner, name, Unknown([owner]))
    if stored is not kinds.vars_of_class(type(owner), name):
        return _of_class(stored, owner) if issubclass(type(owner), type) else stored
    if type(stored) is FunctionType:
        return MethodType(stored, owner)
    if inspect.ismemberdescriptor(stored):
        return getattr(owner, name, Unknown())
    if hasattr(type(stored), "__get__") and type(stored) not in (staticmethod, classmethod):
        return Unknown([owner])
    return _of_class(stored, type(owner))


def _of_class(stored: Any, kind: type) -> Any:
    if type(stored) is staticmethod:
        return stored.__func__
    return MethodType(stored.__func__, kind) if type(stored) is classmethod else stored


def item(owner: Any, key: Any) -> Any:
    if type(owner) is not Unknown and type(key) in kinds.ATOMS:
        try:
            if type(owner) in SEQUENCES:
                return owner[key]
            if issubclass(type(owner), dict):
                return dict.__getitem__(owner, key)
            if kinds.is_model(owner):
                layers = vars(owner)["_modules"]
                return list(layers.values())[key] if type(key) is int else layers[key]
            return parts.read(owner).take(Step("item", key))
        except (LookupError, TypeError):
            pass
    return Unknown([owner])


def definition_of(code: CodeType) -> Definition | None:
    """Find a function's source. Give None if it has none, or if its file was edited since."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    is_users_file = os.path.isfile(code.co_filename) and origins.is_users(code.co_filename)
    if is_users_file and _outline(code) not in _compiled(text):
        return None
    candidates = _definitions(text).get((code.co_name, code.co_firstlineno), [])
    return candidates[0] if len(candidates) == 1 else None


@functools.lru_cache(maxsize=128)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    """List a file's functions by their names and their first lines, as compiled code has them."""
    by_place: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Lambda):
            by_place.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = node.decorator_list[0] if node.decorator_list else node
            by_place.setdefault((node.name, first.lineno), []).append(node)
    return by_place


@functools.lru_cache(maxsize=128)
def _compiled(text: str) -> set[object]:
    return set(map(_outline, facts.all_code(facts.compiled(text))))


def _outline(code: CodeType) -> object:
    """This is the same for a function whether its cell was compiled whole or in statements."""
    constants = tuple(repr(part) for part in code.co_consts if type(part) in kinds.ATOMS)
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, constants


def imported(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Any:
    """Give what an import statement binds, if its module is loaded already."""
    if isinstance(statement, ast.Import):
        name = alias.name if alias.asname else alias.name.partition(".")[0]
        return sys.modules.get(name, Unknown())
    if statement.level or statement.module not in sys.modules:
        return Unknown()
    return attribute(sys.modules[statement.module], alias.name)


def unwrapped(called: Any, arguments: list[Any]) -> tuple[Any, list[Any]]:
    """Give the plain function behind something that is called, and the arguments that it gets."""
    kind = type(called)
    if kind is MethodType:
        return unwrapped(called.__func__, [called.__self__, *arguments])
    if kind is functools.partial:
        return unwrapped(called.func, [*called.args, *arguments])
    if kind is FunctionType:
        # A decorator that keeps the function's name, such as torch.no_grad(), is taken to call it.
        inner = vars(called).get("__wrapped__")
        return unwrapped(inner, arguments) if inner else (called, arguments)
    if issubclass(kind, type):
        return kinds.vars_of_class(called, "__init__"), [Unknown(), *arguments]
    method = kinds.vars_of_class(kind, "forward" if kinds.is_model(called) else "__call__")
    if type(method) is FunctionType:
        return unwrapped(method, [called, *arguments])
    return called, arguments


def parameters(
    function: FunctionType, arguments: list[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Give the values of a function's parameters in one call, as far as they are known."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    given = dict(function.__kwdefaults__ or {})
    given.update(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    if not keywords.keys() <= set(named):
        given = {}  # They may be the members of a `*arguments` or `**options` that is not known.
    given.update(zip(positional, arguments, strict=False))
    if code.co_flags & inspect.CO_VARARGS and "*" not in keywords:
        given[code.co_varnames[len(named)]] = tuple(arguments[len(positional) :])
    given.update({name: keywords[name] for name in named if name in keywords})
    return given


def compare(left: Any, operation: ast.cmpop, right: Any) -> Any:
    """Give the value of a comparison, if that needs no code of the user's."""
    if type(left) is Unknown or type(right) is Unknown:
        return Unknown()
    if isinstance(operation, ast.Is | ast.IsNot):
        return (left is right) == isinstance(operation, ast.Is)
    if type(operation) in _COMPARISONS and {type(left), type(right)} <= kinds.ATOMS:
        return _COMPARISONS[type(operation)](left, right)
    return Unknown()
