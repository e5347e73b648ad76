"""What a call does: which function it runs, and what Python's and libraries' functions write."""

import ast
import builtins
import dis
import functools
import inspect
import itertools
import linecache
import os
import re
from collections.abc import Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.state import process_state
from xla_magic.state.code import cell_module, facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets.effects import SEQUENCES, Unknown, attribute
from xla_magic.state.resets.tracked import Tracked
from xla_magic.state.resets.writes import ANY_VALUE, EMPTY

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Store = tuple[Any, Step, object]
"""An object, its part that is written to, and the value."""
MOST_STEPS = 1000
"""After this many statements, loops and functions are read once more, and give only doubts."""
HARMLESS = frozenset(map(id, (print, len, isinstance, int, float, str, min, max, abs, round)))
"""The ids of functions that change nothing."""
_WHOLESALE = frozenset({"clear", "fill", "seed", "manual_seed", "set_state", "setstate"})
"""Methods that set all that their object holds."""
_RESETTING_METHOD = re.compile("reset|^set_|^zero_grad$|^__set")
_MAKES_NEW_DATA = re.compile("clone|deepcopy|zeros|ones|full|array|tensor|abs|predict.*|.*_like")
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

    @classmethod
    def of(cls, function: Any, name: str = "") -> "CallSite":
        """Give a call with no arguments yet. If the function is a method, find its owner."""
        if type(function) in (MethodType, BuiltinMethodType):
            return cls(function, function.__self__, getattr(function, "__name__", name), (), {})
        return cls(function, None, name, (), {})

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
            instance = Unknown(self.given())
            instance.instance_of = called
            method = kinds.vars_of_class(called, "__init__")
            if type(method) is FunctionType and method.__code__.co_filename == "<string>":
                method = kinds.vars_of_class(called, "__post_init__")  # It is a dataclass.
            return self._passed_to(method, instance)
        method = kinds.vars_of_class(kind, "forward" if kinds.is_model(called) else "__call__")
        return self._passed_to(method, called) if type(method) is FunctionType else self

    def _passed_to(self, function: object, *first: object) -> "CallSite":
        return self._replace(function=function, arguments=(*first, *self.arguments)).unwrapped()

    def is_worth_reading(self, tracked: Tracked) -> bool:
        """The user's functions are, and a library's methods that reset an object of the ranks'."""
        if type(self.function) is not FunctionType:
            return False
        if origins.is_users_definition(self.function):
            return True
        is_on_ranks = self.owner in tracked or type(self.owner) is Unknown
        return is_on_ranks and bool(_RESETTING_METHOD.search(self.name))

    def makes_instance(self) -> bool:
        return issubclass(type(self.function), type) and origins.is_users_definition(self.function)

    def unknown_result(self) -> Unknown:
        if _MAKES_NEW_DATA.fullmatch(self.name):
            return Unknown()
        if kinds.is_model(self.function):  # Its output is none of its weights.
            return Unknown(self.given())
        copied = {ObjectKind.OPAQUE}  # A data frame's methods give new frames.
        if self.name == "copy":
            copied.add(ObjectKind.DATA)
        owners = Unknown([self.owner]).sources.values()
        shared = [owner for owner in owners if kinds.of_class(type(owner)) not in copied]
        return Unknown([*shared, *self.given()])

    def possible_methods(self) -> list[MethodType]:
        """If the owner is not known, give the methods of this name of all that it may be."""
        if type(self.owner) is not Unknown:
            return []
        sources = self.owner.sources.values()
        classes = set(map(type, sources))
        for source in sources:
            members = source.values() if type(source) is dict else source
            if type(source) in (*SEQUENCES, dict):
                classes.update(map(type, itertools.islice(members, MOST_STEPS)))
        methods = []
        for kind in classes:
            method = kinds.vars_of_class(kind, self.name)
            is_plain = kinds.of_class(kind) is ObjectKind.PLAIN
            if type(method) is FunctionType and (is_plain or origins.is_users_definition(method)):
                methods.append(MethodType(method, self.owner))
        return methods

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


def setter(owner: Any, step: Step, value: object) -> CallSite | None:
    """Give the call that an assignment makes, if its object's class has code for that."""
    kind = type(owner)
    if kind in (dict, list, Unknown) or kinds.is_model(owner):
        return None
    name = "__setattr__" if step.how == "attribute" else "__setitem__"
    declared = kinds.vars_of_class(kind, step.key) if step.how == "attribute" else None
    if type(declared) is property:
        return CallSite(declared.fset, owner, name, (owner, value), {})
    method = kinds.vars_of_class(kind, name)
    if method is dict.__setitem__ and name == "__setattr__":
        return CallSite(None, owner, "update", ({step.key: value},), {})
    if type(method) is FunctionType and kinds.of(owner) is ObjectKind.PLAIN:
        return CallSite(method, owner, name, (owner, step.key, value), {})
    return None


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
        return list(function(*arguments)) if is_short else None
    is_copy = (name == "copy" and type(owner) is dict) or (function is dict and given == [dict])
    if is_copy or (name == "state_dict" and kinds.is_model(owner)):
        return {Unknown(): Unknown([owner, *arguments])}  # It is new, but its values are not.
    is_view = name in ("items", "keys", "values") and type(owner) is dict
    if is_view and len(owner) < MOST_STEPS:
        return list(getattr(owner, name)())
    return _walk(owner, name) if name in _WALKS and not arguments else None


def _walk(owner: Any, name: str) -> list[Any] | None:
    """List a model's layers or tensors, if torch's code alone can do that."""
    methods = (kinds.vars_of_class(type(owner), walk) for walk in _WALKS)
    if not kinds.is_model(owner) or any(map(origins.is_users_definition, methods)):
        return None
    return list(getattr(owner, name)())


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
    if id(owner) in map(id, kinds.CONTAINERS) and arguments:  # As in `list.clear(history)`.
        owner = arguments[0]
        arguments = arguments[1:]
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
    is_initializer = type(function) is FunctionType and function.__module__ == "torch.nn.init"
    if name == "copyto" or (is_in_place and is_initializer):
        return [(first, EVERYTHING, ANY_VALUE)]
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
    if name in ("pop", "add", "discard", "__setitem__"):
        return [(owner, Step("item", first), ANY_VALUE)]
    return []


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
