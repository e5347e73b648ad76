"""What a call does: which function it runs, and what Python's and libraries' functions write."""

import ast
import builtins
import dis
import functools
import inspect
import linecache
import os
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.state import process_state
from xla_magic.state.code import cell_module, facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets.effects import SEQUENCES, Listing, Unknown, attribute
from xla_magic.state.resets.writes import ANY_VALUE, EMPTY

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Store = tuple[Any, Step, object]
"""An object, its part that is written to, and the value."""
MOST_STEPS = 4000
"""After this many statements, loops and functions are read once more, and give only doubts."""
HARMLESS = frozenset(map(id, (print, len, isinstance, int, float, str, min, max, abs, round)))
"""The ids of functions that change nothing."""
_WHOLESALE = frozenset({"clear", "fill", "seed", "manual_seed"})
"""Methods that set all that their object holds."""
_INERT_BUILTINS = vars(builtins).keys() - {"exec", "eval", "setattr", "delattr", "getattr"}
_ITEM_STORES = {dis.opmap["STORE_SUBSCR"], dis.opmap.get("STORE_SLICE")}
_SEEDERS = ("set_seed", "seed_everything", "set_random_seed")
_WALKS = ("parameters", "named_parameters", "modules", "named_modules", "children", "buffers")


class CallSite(NamedTuple):
    function: Any
    owner: Any
    """What stands before the dot, if the call has one."""
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[Any, Any]
    """An `*arguments` or `**options` that is not known is in here too, under an Unknown key."""

    def given(self) -> list[Any]:
        return [*self.arguments, *self.keywords.values()]

    def unwrapped(self) -> "CallSite":
        """Give the call of the plain function that is behind a method, a class or a wrapper."""
        called = self.function
        kind = type(called)
        if kind is MethodType:
            return self._passed_to(called.__func__, called.__self__)
        if kind is functools.partial:
            call = self._replace(keywords=called.keywords | self.keywords)
            return call._passed_to(called.func, *called.args)
        if kind is FunctionType:
            # A decorator that keeps the function's name, as torch.no_grad() does, will call it.
            return self._passed_to(called.__wrapped__) if "__wrapped__" in vars(called) else self
        if issubclass(kind, type):
            return self._passed_to(kinds.vars_of_class(called, "__init__"), Unknown())
        method = kinds.vars_of_class(kind, "forward" if kinds.is_model(called) else "__call__")
        return self._passed_to(method, called) if type(method) is FunctionType else self

    def _passed_to(self, function: object, *first: object) -> "CallSite":
        return self._replace(function=function, arguments=(*first, *self.arguments)).unwrapped()

    def possible_methods(self) -> list[MethodType]:
        """If the owner is not known, give the methods of this name of all that it may be."""
        if type(self.owner) is not Unknown:
            return []
        classes = set(map(type, self.owner.sources.values()))
        methods = (kinds.vars_of_class(kind, self.name) for kind in classes)
        return [
            MethodType(method, self.owner) for method in methods if type(method) is FunctionType
        ]

    def parameters(self) -> dict[str, Any]:
        """Give the values of a plain function's parameters, as far as they are known."""
        with suppress(TypeError):
            return inspect.getcallargs(self.function, *self.arguments, **self.keywords)
        code = self.function.__code__
        return dict(zip(code.co_varnames[: code.co_argcount], self.arguments, strict=False))

    def is_magic(self, name: str) -> bool:
        return self.name.endswith("_magic") and self._texts()[:1] == [name]

    def is_launch(self) -> bool:
        if self.name == "run_cell_magic":
            return self.is_magic("xla_spawn")
        is_function = self.name == "spawn" and type(self.function) is FunctionType
        return is_function and origins.is_ours(self.function.__code__.co_filename)

    def code_within(self) -> list[str]:
        """Give the text that `exec` or a magic such as %%time is about to run."""
        if self.function is exec:
            return self._texts()
        if self.is_magic("capture"):  # It runs a cell, whose statements are read in their turn.
            return []
        return cell_module.code_in_magic(self.name, self._texts())

    def _texts(self) -> list[str]:
        return list(self.arguments) if {*map(type, self.arguments)} == {str} else []


def uses_only_builtins(code: CodeType, target: str, namespace: dict[str, Any]) -> bool:
    """Say whether an assignment can write only its target. This is much quicker than reading."""
    names = {name for inner in facts.all_code(code) for name in inner.co_names} - {target}
    is_shadowed = not namespace.keys().isdisjoint(names)
    return names <= _INERT_BUILTINS and not is_shadowed and not callable(namespace.get(target))


def result(call: CallSite) -> Any:
    """Give the value of a call that only lists or looks up. For any other, give None."""
    function, owner, name, arguments, keywords = call
    if keywords or type(owner) is Unknown:
        return None
    given = [type(argument) for argument in arguments]
    if function is range and {*given} == {int}:
        return range(*arguments)
    if function is getattr and given[1:2] == [str] and given[0] is not Unknown:
        return attribute(*arguments[:2])
    if id(function) in map(id, (enumerate, zip, list, tuple)) and {*given} <= {*SEQUENCES}:
        is_short = all(len(argument) < MOST_STEPS for argument in arguments)
        return Listing(function(*arguments)) if is_short else None
    is_view = name in ("items", "keys", "values") and type(owner) is dict
    if is_view and len(owner) < MOST_STEPS:
        return Listing(getattr(owner, name)())
    return _walk(owner, name) if name in _WALKS and not arguments else None


def _walk(owner: Any, name: str) -> Listing | None:
    """List a model's layers or tensors, if torch's code alone can do that."""
    methods = (kinds.vars_of_class(type(owner), walk) for walk in _WALKS)
    if not kinds.is_model(owner) or any(map(origins.is_users_definition, methods)):
        return None
    return Listing(getattr(owner, name)())


def settings(call: CallSite) -> list[str]:
    """Name the parts of the process's state that the call sets, as `torch.manual_seed` does."""
    if type(call.function) is FunctionType and call.function.__name__ in _SEEDERS:
        return ["random", "numpy", "torch"]
    if call.name not in process_state.SETTER_NAMES | _WHOLESALE:
        return []
    return list(filter(None, map(process_state.setter_of, (call.function, call.owner))))


def stores(call: CallSite) -> list[Store]:
    """List what a function of Python's or of a library writes."""
    function, owner, name, arguments, _ = call
    padded: list[Any] = [*arguments, Unknown(), Unknown(), Unknown()]
    first, second, third = padded[:3]
    is_model = kinds.is_model(owner)
    # torch marks a method that changes its tensor with an underscore, as in `zero_`.
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "share_memory_"
    if function is setattr or function is delattr:
        return [(first, Step("attribute", second), third)]
    if name == "requires_grad_":
        tensors = _walk(owner, "parameters") or [owner]
        return [(tensor, Step("attribute", "requires_grad"), ANY_VALUE) for tensor in tensors]
    if name in _WHOLESALE or (is_in_place and not is_model):
        return [(owner, EVERYTHING, EMPTY if name == "clear" else ANY_VALUE)]
    if name in ("train", "eval") and (is_model or type(owner) is Unknown):
        layers = _walk(owner, "modules") or [owner]
        return [(layer, Step("attribute", "training"), ANY_VALUE) for layer in layers]
    if name == "load_state_dict" and type(owner) is not Unknown and not is_model:
        # Loading a model's weights shows in their versions. A scheduler has only numbers.
        return [
            (owner, Step("attribute", key), ANY_VALUE)
            for key, part in parts.read(owner).attributes.items()
            if type(part) in (*kinds.ATOMS, list) and (type(first) is not dict or key in first)
        ]
    if not (issubclass(type(owner), dict | set | Unknown) or owner is os.environ):
        return []
    if name == "update":
        if type(first) is set:
            first = dict.fromkeys(first, ANY_VALUE)
        elif not issubclass(type(first), dict):
            first = {Unknown(): ANY_VALUE} if arguments else {}
        entries = (*dict.items(first), *call.keywords.items())
        return [(owner, Step("item", key), value) for key, value in entries]
    return [(owner, Step("item", first), ANY_VALUE)] if name in ("pop", "add", "discard") else []


def possible_stores(code: CodeType, space: dict[str, Any], given: Unknown) -> Iterator[Store]:
    """Give all that some code may write, for when its source cannot be followed."""
    for inner in facts.all_code(code):
        anything = Unknown([given, *map(space.get, inner.co_names)])
        for name in facts.named_by(inner, "STORE_GLOBAL", "STORE_NAME"):
            yield space, Step("item", name), ANY_VALUE
        for name in facts.named_by(inner, "STORE_ATTR"):
            yield anything, Step("attribute", name), ANY_VALUE
        if _ITEM_STORES & {*inner.co_code[::2]} or _WHOLESALE & {*inner.co_names}:
            yield anything, EVERYTHING, ANY_VALUE


def definition_of(code: CodeType) -> Definition | None:
    """Find a function's source. Give None if it has none, or if its file was edited since."""
    path = code.co_filename
    linecache.checkcache(path)
    text = "".join(linecache.getlines(path))
    if os.path.isfile(path) and origins.is_users(path) and _outline(code) not in _outlines(text):
        return None
    return _definitions(text).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=128)
def _definitions(text: str) -> dict[tuple[str, int], Definition | None]:
    """List a file's functions by their names and first lines. Two that share both give None."""
    by_place: dict[tuple[str, int], Definition | None] = {}
    for node in ast.walk(facts.parsed(text)):
        if isinstance(node, Definition):
            first = (*getattr(node, "decorator_list", ()), node)[0]
            place = getattr(node, "name", "<lambda>"), first.lineno
            by_place[place] = None if place in by_place else node
    return by_place


@functools.lru_cache(maxsize=128)
def _outlines(text: str) -> set[object]:
    return set(map(_outline, facts.all_code(facts.compiled(text))))


def _outline(code: CodeType) -> object:
    """This is the same for a function whether its file was compiled whole or in statements."""
    constants = tuple(repr(part) for part in code.co_consts if type(part) in kinds.ATOMS)
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, constants
