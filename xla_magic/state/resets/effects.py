"""What a statement will find and write, as far as that can be told without running it.

The statement has not run yet, so what it will have written is laid over the real objects. Looking
up a value runs none of the user's code: what a property would compute, for example, is `Unknown`.
"""

import ast
import builtins
import collections
import inspect
import operator
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType, MemberDescriptorType, MethodDescriptorType, MethodType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets.tracked import Tracked
from xla_magic.state.resets.writes import ANY_VALUE, ANY_VARIABLE, EMPTY, Write

SHORT = 16
"""Each member of a container of up to this many items is looked at."""
SEQUENCES = (list, tuple, range, collections.deque)
DICTIONARY = Step("attribute", "__dict__")
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Unknown:
    """A value that only running the code would give. It may be any part of its `sources`."""

    dictionary_of: object = None
    """If it is the `__dict__` of an object, this is that object."""
    instance_of: type | None = None
    """If it is an instance that the statement makes, this is its class."""

    def __init__(self, computed_from: Iterable[object] = ()) -> None:
        self.sources: dict[int, Any] = {}
        self._add(computed_from, depth=2)

    def part(self, step: Step) -> Any:
        if self.instance_of and step.how == "attribute":
            method = kinds.vars_of_class(self.instance_of, step.key)
            if type(method) is FunctionType:
                return MethodType(method, self)
        if step.how != "attribute" or len(self.sources) > SHORT:
            return Unknown([self])
        dictionaries = map(parts.dictionary_of, self.sources.values())
        return Unknown([self, *(dictionary.get(step.key) for dictionary in dictionaries)])

    def _add(self, values: Iterable[Any], depth: int) -> None:
        """A container's members count too, since a function or a method of theirs may be called."""
        for value in values:
            if type(value) is Unknown:
                self.sources.update(value.sources)
            elif type(value) not in kinds.ATOMS:
                self.sources[id(value)] = value
                if depth and type(value) in (list, tuple, dict) and len(value) <= SHORT:
                    self._add(value.values() if type(value) is dict else value, depth - 1)


UNSET = Unknown()
"""This is the value of a variable that has none yet."""


@dataclass
class Reading:
    """What one statement writes. It holds none of the notebook's objects."""

    stretches: list[list[Write]] = field(default_factory=lambda: [[]])
    """The writes before the statement's first launch, those before its second, and so on."""
    has_unsure_launch: bool = False
    mentioned: set[str] = field(default_factory=set)


class Effects:
    """A global variable counts here as an item of its namespace."""

    def __init__(self, namespace: dict[str, Any], tracked: Tracked) -> None:
        self.namespace = namespace
        self.tracked = tracked
        self._written: dict[tuple[int, Step], Any] = {}
        self._owners: list[object] = []
        """Those of `_written` are held, so that their ids stay their own."""
        self._edited: set[int] = set()
        """The ids of the containers that have an item in `_written`."""
        self._searched: dict[tuple[int, ...], frozenset[int]] = {}
        self.reading = Reading()
        self.refilled: dict[int, object] = {}
        """The containers whose items will have changed, by their ids."""
        self.has_run_unknown = False
        """Whether a library's code will have run by this point, and may have changed anything."""

    def get(self, owner: Any, step: Step) -> Any:
        """Give an attribute or an item as it will be at this point."""
        if type(step.key) not in kinds.ATOMS:
            return Unknown([owner])
        if type(owner) is Unknown and not owner.instance_of:
            return owner.part(step)
        if (id(owner), step) in self._written:
            return self._written[id(owner), step]
        if step == DICTIONARY:
            dictionary = Unknown([owner])
            dictionary.dictionary_of = owner
            return dictionary
        if type(owner) is Unknown:
            return owner.part(step)
        if step.how == "item" and self._is_refilled(owner):
            return Unknown([owner])
        value = _item(owner, step.key) if step.how == "item" else attribute(owner, step.key)
        return Unknown() if self.has_run_unknown and type(value) in kinds.ATOMS else value

    def is_unchanged(self, container: object) -> bool:
        """Say whether it will still have all the items that it has now."""
        return not self._is_refilled(container) and id(container) not in self._edited

    def _is_refilled(self, container: Any) -> bool:
        """A dictionary that the statement makes may have keys that are not known."""
        is_made = type(container) is dict and len(container) <= SHORT
        return id(container) in self.refilled or (is_made and Unknown in map(type, container))

    def get_global(self, space: dict[str, Any], name: str) -> Any:
        self.reading.mentioned.add(name)
        value = space.get(name, vars(builtins).get(name, UNSET))
        return self._written.get((id(space), Step("item", name)), value)

    def blur(self, owner: object, step: Step, value: object = None) -> None:
        """Note that a part may have this value, or one that is computed from its old one."""
        if type(step.key) in kinds.ATOMS:
            self._lay_over(owner, step, Unknown([value, self.get(owner, step)]))

    def set(self, owner: Any, step: Step, value: Any, *, is_sure: bool) -> None:
        """Note a write to an attribute or an item."""
        if type(owner) is Unknown and owner.dictionary_of is not None and type(step.key) is str:
            owner = owner.dictionary_of
            step = Step("attribute", step.key)
        is_own = type(owner) is Unknown and owner.instance_of and step.how == "attribute"
        if step is EVERYTHING or not kinds.is_plain_key(step.key):
            self.refilled[id(owner)] = owner
        elif is_sure or (is_own and (id(owner), step) not in self._written):
            self._lay_over(owner, step, Unknown() if value is ANY_VALUE else value)
        else:
            self.blur(owner, step, value)
        if not is_own:
            known = value if type(value) in kinds.ATOMS or value is EMPTY else ANY_VALUE
            self.reading.stretches[-1] += self._addressed(Write(step, is_sure, known), owner)

    def _lay_over(self, owner: object, step: Step, value: object) -> None:
        self._written[id(owner), step] = value
        self._owners.append(owner)
        if step.how == "item":
            self._edited.add(id(owner))

    def _addressed(self, write: Write, owner: Any) -> list[Write]:
        """Say whose part it is. An item may really be a variable, or belong to the environment."""
        how, key = write.step
        if type(owner) is not Unknown and how == "item" and kinds.of(owner) is ObjectKind.DATA:
            # All of its data is one part. An array may be a view of another's.
            arrays = [owner] if kinds.is_tensor(owner) else [owner, owner.base]
            return [Write(EVERYTHING, write.is_sure, owner=id(array)) for array in arrays]
        if owner is self.namespace and type(key) is not str:
            return [Write(ANY_VARIABLE, False, write.value)]
        if not kinds.is_plain_key(key):  # Any of its parts may be meant.
            write = Write(EVERYTHING, is_sure=False)
        if type(owner) is Unknown:
            return [write._replace(is_sure=False, within=self._within(owner, write.step))]
        if how == "item" and type(key) is str:
            if owner is self.namespace:
                return [write._replace(step=Step("variable", key))]
            if owner is os.environ:
                return [write._replace(step=Step("setting", f"${key}"))]
            name = owner.get("__name__") if type(owner) is dict else None
            if type(name) is str and parts.dictionary_of(sys.modules.get(name)) is owner:
                return [write._replace(step=Step("attribute", key), owner=id(sys.modules[name]))]
        if write.step != EVERYTHING and kinds.of(owner) is ObjectKind.OPAQUE:
            write = Write(EVERYTHING, is_sure=False)  # A frame's column cannot be sent alone.
        return [write._replace(owner=id(owner))]

    def _within(self, owner: Unknown, step: Step) -> frozenset[int]:
        """Give the ids of the objects that an unknown one may be, or may lie within."""
        sources = tuple(owner.sources)
        if not self.tracked.may_have(step):
            return frozenset(sources)
        if sources not in self._searched:
            self._owners.append(owner)
            within = self.tracked.within(owner.sources.values())
            self._searched[sources] = frozenset(within.union(sources))
        return self._searched[sources]


def attribute(owner: Any, name: str) -> Any:
    """Give an attribute, or a method that is bound to its owner."""
    if name in ("data", "grad") and kinds.is_tensor(owner):
        return owner if name == "data" else parts.read(owner).attributes.get(name, Unknown())
    if name in ("loc", "iloc", "at", "iat") and kinds.of(owner) is ObjectKind.OPAQUE:
        return owner  # A write through a data frame's indexer is a write to the frame.
    if kinds.is_model(owner):
        for table in parts.LAYER_TABLES:
            if name in vars(owner).get(table, ()):
                return vars(owner)[table][name]
    stored = inspect.getattr_static(owner, name, Unknown([owner]))
    inner = stored.__func__ if type(stored) in (staticmethod, classmethod) else stored
    if type(inner) in (FunctionType, MemberDescriptorType, MethodDescriptorType):
        # Only Python's own code binds these.
        base: Any = type if issubclass(type(owner), type) else object
        with suppress(AttributeError):
            return base.__getattribute__(owner, name)
    if hasattr(type(stored), "__get__") and stored is kinds.vars_of_class(type(owner), name):
        return Unknown([owner])
    return stored


def inherited(kind: type, owner: object, name: str) -> Any:
    """Give the method that `super()` finds within this class."""
    actual = (owner.instance_of or kind) if type(owner) is Unknown else type(owner)
    bases = actual.__mro__ if kind in actual.__mro__ else kind.__mro__
    for base in bases[bases.index(kind) + 1 :]:
        if name in vars(base):
            method = vars(base)[name]
            return MethodType(method, owner) if type(method) is FunctionType else Unknown()
    return Unknown()


def operation(node: ast.expr, operands: list[Any]) -> Any:
    """Give the value of an operator's expression, as far as Python alone would compute it."""
    classes = set(map(type, operands))
    match node:
        case ast.Compare(_, [ast.Is() | ast.IsNot() as how]) if Unknown not in classes:
            return (operands[0] is operands[1]) == isinstance(how, ast.Is)
        case ast.Compare(_, [how]) if type(how) in _COMPARISONS and classes <= kinds.ATOMS:
            with suppress(TypeError):  # It may not be reached, as in `limit and limit > 0`.
                return _COMPARISONS[type(how)](*operands)
        case ast.BoolOp() | ast.IfExp() | ast.Starred() | ast.Await() | ast.Set():
            return Unknown(operands)
        case ast.BinOp(_, ast.Add()) if not classes.isdisjoint(SEQUENCES):
            return Unknown(operands)
    return Unknown()  # Arithmetic makes new objects.


def imported(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Any:
    """Give what an import statement binds, if its module is loaded already."""
    if isinstance(statement, ast.Import):
        name = alias.name if alias.asname else alias.name.partition(".")[0]
        return sys.modules.get(name, Unknown())
    if statement.level or statement.module not in sys.modules:
        return Unknown()
    return attribute(sys.modules[statement.module], alias.name)


def _item(owner: Any, key: Any) -> Any:
    try:
        if type(owner) in SEQUENCES:
            return owner[key]
        if issubclass(type(owner), dict):
            return dict.get(owner, key, Unknown())
        if kinds.is_model(owner):
            layers = vars(owner)["_modules"]
            return list(layers.values())[key] if type(key) is int else layers[key]
        return parts.read(owner, is_passive=True).take(Step("item", key))
    except (LookupError, TypeError):
        return Unknown([owner])
