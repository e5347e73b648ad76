"""Reads and writes what an object holds directly, without running its own accessors."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds
from xla_magic.state.edits.kinds import ATOMS, ObjectKind
from xla_magic.state.pickle import library_objects, rank_dependent_objects, tensors

FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__", "__closure__")
READ_ONLY = ("__closure__", "__bases__")
_TENSOR_FIELDS = ("requires_grad", "grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_HOLDER_FIELDS = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset", "__wrapped__")
_BOOKKEEPING = frozenset(
    [
        "__dict__",
        "__weakref__",
        "_abc_impl",
        "__slotnames__",
        "__annotations__",
        "__builtins__",
        "__spec__",
        "__loader__",
        "__cached__",
        "__file__",
        "__path__",
        "__name__",
        "__package__",
        "__warningregistry__",
    ]
)
"""Python keeps these in classes and modules for itself."""
LAYER_TABLES = ("_modules", "_parameters", "_buffers")
"""A torch model holds `model.head` as `model._modules["head"]`."""

_NO_DICTIONARY: Mapping[str, Any] = types.MappingProxyType({})


class Step(NamedTuple):
    """Leads from an object to one of its parts.

    The first four kinds begin a route. A key that is no atom is named by its position.
    """

    how: (
        Literal["variable", "module", "counterpart", "setting"]
        | Literal["attribute", "item", "member", "nth key", "nth value"]
    )
    key: Any


Route = tuple[Step, ...]


@dataclass(slots=True)
class Parts:
    """What an object holds directly. The members of a set are the keys of `items`."""

    attributes: dict[str, Any] = field(default_factory=dict)
    items: dict[Any, Any] | list[Any] | None = None
    derived: dict[str, Any] | None = None
    """What its `__getstate__` gives besides its attributes."""

    def flat_items(self) -> list[Any]:
        """List the items. A dictionary's keys and values come in turn."""
        if isinstance(self.items, dict):
            return list(itertools.chain.from_iterable(self.items.items()))
        return self.items or []

    def flat(self) -> list[Any]:
        return [*self.attributes.values(), *self.flat_items()]

    def has_only_atoms(self) -> bool:
        """Say whether all items are numbers or texts. This is quick even for millions."""
        return ATOMS.issuperset(map(type, self.flat_items()))

    def edges(self) -> Iterator[tuple[Step, Any]]:
        """Give each part that is no atom, with the step to it."""
        for name, part in self.attributes.items():
            if type(part) not in ATOMS:
                yield Step("attribute", name), part
        if not self.items or self.has_only_atoms():
            return
        if isinstance(self.items, list):
            for index, part in enumerate(self.items):
                if type(part) not in ATOMS:
                    yield Step("item", index), part
            return
        for index, (key, part) in enumerate(self.items.items()):
            step = Step("item", key)
            if not kinds.is_plain_key(key):
                yield Step("nth key", index), key
                step = Step("nth value", index)
            if type(part) not in ATOMS:
                yield step, part

    def take(self, step: Step) -> Any:
        """Give one part. Raise LookupError or TypeError if there is none such."""
        items: Any = self.items
        if step.how == "attribute":
            return self.attributes[step.key]
        if step.how == "item":
            return items[step.key]
        return list(dict.keys(items) if step.how == "nth key" else dict.values(items))[step.key]

    def map(self, convert: Callable[[Any], Any]) -> Parts:
        """Give these parts with each one converted, and each key too."""
        attributes = {name: convert(part) for name, part in self.attributes.items()}
        if isinstance(self.items, dict):
            return Parts(attributes, {convert(key): convert(v) for key, v in self.items.items()})
        return Parts(attributes, self.items and [convert(part) for part in self.items])

    def is_same(self, other: Parts) -> bool:
        return are_same(self.attributes, other.attributes) and are_same(self.items, other.items)


def are_same(old: Any, new: Any) -> bool:
    """Say whether two lists or dictionaries hold the very same objects."""
    if old is None or new is None:
        return old is new
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return False
    return isinstance(old, list) or all(map(operator.is_, old.values(), new.values()))


def describe(route: Route) -> str:
    """Write a route as the user would, such as `model.head` or `history[3]`."""
    text = ""
    is_layer = False
    for how, key in route:
        if how in ("variable", "module"):
            text += key
        elif how.startswith("nth"):
            text += "[...]"
        elif how == "item" and key is not ...:
            text += f".{key}" if is_layer else f"[{key!r}]"
        elif how == "attribute" and key not in LAYER_TABLES:
            text += f".{key}"
        is_layer = how == "attribute" and key in LAYER_TABLES
    return text


def read(value: Any, *, is_passive: bool = False) -> Parts:
    """Give the parts of an object that would travel in its pickle.

    A passive look does not ask the user's `__getstate__` which attributes those are.
    """
    cls = type(value)
    if cls is dict or cls is list:
        return Parts({}, value.copy())
    if cls is types.FunctionType:
        return Parts(vars(value) | {name: getattr(value, name) for name in FUNCTION_FIELDS})
    if issubclass(cls, type | types.ModuleType):
        attributes = {name: part for name, part in vars(value).items() if name not in _BOOKKEEPING}
        if issubclass(cls, type):
            attributes["__bases__"] = value.__bases__
        return Parts(attributes)
    kind = kinds.of(value)
    if kind is ObjectKind.HOLDER:
        if issubclass(cls, tuple | frozenset):
            return Parts({"__class__": cls}, list(base_of(cls).__iter__(value)))
        return Parts({n: getattr(value, n) for n in _HOLDER_FIELDS if hasattr(value, n)})
    if kind is not ObjectKind.PLAIN and not kinds.is_tensor(value):
        return Parts()
    if tensors.is_script(value):
        return Parts(tensors.script_state(value))
    parts = read_plainly(value)
    if kind is ObjectKind.PLAIN and not (is_passive and kinds.has_users_pickling(cls)):
        _hide_what_stays_behind(value, parts)
    return parts


def read_plainly(value: Any) -> Parts:
    """Give an instance's attributes and items as they are stored."""
    stored = dictionary_of(value)
    parts = Parts({} if stored is value else dict(stored))
    for name in _fields(type(value)):
        try:
            if name != "grad" or value.is_leaf:
                parts.attributes[name] = object.__getattribute__(value, name)
        except (AttributeError, ValueError):  # An empty slot or cell.
            continue
    base = base_of(type(value))
    if issubclass(base, dict):
        parts.items = dict(base.items(value))
    elif base is set:
        parts.items = dict.fromkeys(set.__iter__(value))
    elif base is not object:
        parts.items = list(base.__iter__(value))
    return parts


def _hide_what_stays_behind(value: Any, parts: Parts) -> None:
    """Drop the attributes that are not pickled, since each process has its own."""
    attributes = parts.attributes
    for name in (*rank_dependent_objects.per_rank(value), *library_objects.unsent(value)):
        attributes.pop(name, None)
    if not _has_getstate(type(value)):
        return
    with suppress(Exception):  # It may raise anything, and then it is not pickled this way.
        state = value.__getstate__()
        if not isinstance(state, dict):
            state = {"state": state}
        for name in attributes.keys() - {"__class__"}:
            if state.get(name, state) is not attributes[name]:
                del attributes[name]
        parts.derived = {name: state[name] for name in state if name not in attributes} or None


@kinds.per_class
def _has_getstate(kind: type) -> bool:
    method = kinds.vars_of_class(kind, "__getstate__")
    is_torchs = str(getattr(method, "__module__", "")).startswith(("torch.nn", "torch.optim.opt"))
    # A model or an optimizer is sent whole. Other classes there, such as hooks, are not.
    is_sent_whole = is_torchs and kinds.vars_of_class(kind, "state_dict") is not None
    return isinstance(method, types.FunctionType) and not is_sent_whole


def dictionary_of(value: Any) -> Mapping[str, Any]:
    """Give an object's `__dict__`. Some objects warn or import when asked in the usual way."""
    if issubclass(type(value), type):
        return vars(value)  # type: ignore[no-any-return]
    try:
        stored: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_DICTIONARY
    return stored


@kinds.per_class
def _fields(kind: type) -> tuple[str, ...]:
    """Name the attributes that are not in an instance's dictionary."""
    if kind is types.CellType:
        return ("cell_contents",)
    if kinds.is_a(kind, "torch", "Tensor"):
        return "__class__", *_TENSOR_FIELDS
    slots = [
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and name != "__dict__"
    ]
    return "__class__", *slots


@kinds.per_class
def base_of(kind: type) -> Any:
    """Give the built-in container that a class derives from, or else `object`."""
    known = (collections.OrderedDict, *kinds.CONTAINERS, tuple, frozenset)
    return next((base for base in known if issubclass(kind, base)), object)


def set_attribute(owner: Any, name: str, value: object) -> None:
    kind = type(owner)
    if name in READ_ONLY or (name == "__class__" and kind is value):
        return
    stored = dictionary_of(owner)
    if issubclass(kind, type):
        try:
            type.__setattr__(owner, name, value)
        except TypeError:  # A metaclass in native code may not be bypassed.
            setattr(owner, name, value)
    elif kind is types.FunctionType:
        setattr(owner, name, value)
    elif tensors.is_script(owner):
        tensors.set_tensors(owner, [(name, value)])
    elif isinstance(stored, dict) and name not in _fields(kind):
        stored[name] = value
    else:
        object.__setattr__(owner, name, value)


def delete_attribute(owner: Any, name: str) -> None:
    stored = dictionary_of(owner)
    with suppress(AttributeError, KeyError, TypeError):
        if isinstance(owner, type):
            type.__delattr__(owner, name)
        elif isinstance(stored, dict) and name not in _fields(type(owner)):
            del stored[name]
        else:
            object.__delattr__(owner, name)


def set_item(owner: Any, key: Any, value: object) -> None:
    base = base_of(type(owner))
    if base is set:
        set.add(owner, key)
    elif issubclass(base, dict) or key < base.__len__(owner):
        base.__setitem__(owner, key, value)
    else:  # The other side has shortened the list.
        base.append(owner, value)


def set_items(owner: Any, items: dict[Any, Any] | list[Any]) -> None:
    base = base_of(type(owner))
    base.clear(owner)
    if isinstance(items, list):
        base.extend(owner, items)
    elif base is dict or base is set:
        base.update(owner, items)
    else:
        for key, value in items.items():
            base.__setitem__(owner, key, value)


def rebuild(holder: Any, parts: Parts) -> Any:
    """Make a holder like this one, with other parts."""
    kind = type(holder)
    fields = parts.attributes
    if isinstance(holder, tuple | frozenset):
        with suppress(TypeError):  # One of torch's named results.
            return base_of(kind).__new__(fields["__class__"], parts.items)
        return kind(parts.items)
    if kind is types.MethodType:
        return kind(fields["__func__"], fields["__self__"])
    if kind is functools.partial:
        return kind(fields["func"], *fields["args"], **fields["keywords"])
    return holder
