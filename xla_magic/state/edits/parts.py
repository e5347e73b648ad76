"""Reads and writes what an object holds directly, without running its own accessors."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds
from xla_magic.state.edits.kinds import ATOMS, Kind
from xla_magic.state.pickle import library_objects, rank_dependent_objects, torch_modules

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
"""Of classes and modules: what Python keeps there for itself."""


class Step(NamedTuple):
    """From an object to one of its parts. A key that is no atom is named by its position."""

    how: Literal["variable", "module", "attribute", "item", "nth key", "nth value"]
    key: Any


Route = tuple[Step, ...]


@dataclass(slots=True)
class Parts:
    """A shallow copy. The members of a set are the keys of `items`."""

    attributes: dict[str, Any] = field(default_factory=dict)
    items: dict[Any, Any] | list[Any] | None = None
    derived: dict[str, Any] | None = None
    """What its `__getstate__` gives besides its attributes."""

    def edges(self) -> Iterator[tuple[Step, Any]]:
        """The parts that are no atoms."""
        for name, part in self.attributes.items():
            if type(part) not in ATOMS:
                yield Step("attribute", name), part
        if isinstance(self.items, list):
            if not ATOMS.issuperset(map(type, self.items)):
                for index, part in enumerate(self.items):
                    if type(part) not in ATOMS:
                        yield Step("item", index), part
        elif self.items and not ATOMS.issuperset(map(type, (*self.items, *self.items.values()))):
            for index, (key, part) in enumerate(self.items.items()):
                is_named = kinds.of(key) is Kind.VALUE and type(key) in (*ATOMS, tuple)
                if not is_named:
                    yield Step("nth key", index), key
                if type(part) not in ATOMS:
                    yield (Step("item", key) if is_named else Step("nth value", index)), part

    def take(self, step: Step) -> Any:
        """Raises LookupError or TypeError where there is no such part."""
        items: Any = self.items
        if step.how in ("attribute", "item"):
            return (self.attributes if step.how == "attribute" else items)[step.key]
        if not isinstance(items, dict):
            raise LookupError(step)
        return list(items if step.how == "nth key" else items.values())[step.key]

    def is_same(self, other: Parts) -> bool:
        return are_same(self.attributes, other.attributes) and are_same(self.items, other.items)


def are_same(old: Any, new: Any) -> bool:
    """Whether two lists or dictionaries hold the very same objects."""
    if old is None or new is None:
        return old is new
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return False
    return isinstance(old, list) or all(map(operator.is_, old.values(), new.values()))


def describe(route: Route) -> str:
    """As the user would write it."""
    text = ""
    for before, (how, key) in zip((None, *route), route, strict=False):
        if how == "attribute":
            text += "" if key in ("_modules", "_parameters", "_buffers") else f".{key}"
        elif how == "item":
            is_layer = before and before.key in ("_modules", "_parameters", "_buffers")
            text += f".{key}" if is_layer else f"[{key!r}]"
        else:
            text += "[...]" if how.startswith("nth") else key
    return text


def read(value: Any, *, is_passive: bool = False) -> Parts:
    """A passive look does not ask the user's `__getstate__` which attributes count."""
    kind = type(value)
    if kind is dict or kind is list:
        return Parts({}, value.copy())
    if kind is types.FunctionType:
        return Parts(vars(value) | {name: getattr(value, name) for name in FUNCTION_FIELDS})
    if issubclass(kind, type | types.ModuleType):
        own = {name: part for name, part in vars(value).items() if name not in _BOOKKEEPING}
        return Parts(own | {"__bases__": value.__bases__} if issubclass(kind, type) else own)
    sort = kinds.of(value)
    if sort is Kind.HOLDER:
        if issubclass(kind, tuple | frozenset):
            return Parts({"__class__": kind}, list(_base(kind).__iter__(value)))
        return Parts({n: getattr(value, n) for n in _HOLDER_FIELDS if hasattr(value, n)})
    if sort is not Kind.PLAIN and not kinds.is_a(kind, "torch", "Tensor"):
        return Parts()
    if torch_modules.is_script(value):
        return Parts(torch_modules.script_state(value))
    parts = read_plainly(value)
    if sort is Kind.PLAIN and not (is_passive and kinds.has_users_pickling(kind)):
        _hide_what_stays_behind(value, parts)
    return parts


def read_plainly(value: Any) -> Parts:
    """Give an instance's attributes and items as they are stored."""
    return Parts(_attributes(value), _items(value))


def _attributes(value: Any) -> dict[str, Any]:
    own = _own_dictionary(value)
    attributes = {} if own is None or own is value else dict(own)
    for name in _fields(type(value)):
        try:
            if name != "grad" or value.is_leaf:
                attributes[name] = object.__getattribute__(value, name)
        except (AttributeError, ValueError):  # An empty slot or cell.
            continue
    return attributes


def _items(value: Any) -> dict[Any, Any] | list[Any] | None:
    base = _base(type(value))
    if base is object:
        return None
    if issubclass(base, dict):
        return dict(base.items(value))
    return dict.fromkeys(set.__iter__(value)) if base is set else list(base.__iter__(value))


def _hide_what_stays_behind(value: Any, parts: Parts) -> None:
    """An attribute that is not pickled belongs to each process."""
    kind, attributes = type(value), parts.attributes
    for name in (*rank_dependent_objects.own_attributes(value), *library_objects.unsent(value)):
        attributes.pop(name, None)
    if not _has_own_state(kind):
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
def _has_own_state(kind: type) -> bool:
    method = kinds.vars_of_class(kind, "__getstate__")
    is_torchs = str(getattr(method, "__module__", "")).startswith(("torch.nn", "torch.optim.opt"))
    return isinstance(method, types.FunctionType) and not is_torchs


def _own_dictionary(value: Any) -> dict[str, Any] | None:
    try:
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return own


@kinds.per_class
def _fields(kind: type) -> tuple[str, ...]:
    """The attributes that are not in an instance's dictionary."""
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
def _base(kind: type) -> Any:
    """The built-in container that it is, if any."""
    known = (collections.OrderedDict, *kinds.CONTAINERS, tuple, frozenset)
    return next((base for base in known if issubclass(kind, base)), object)


def set_attribute(owner: Any, name: str, value: object) -> None:
    kind = type(owner)
    if name in READ_ONLY or (name == "__class__" and kind is value):
        return
    if issubclass(kind, type):
        type.__setattr__(owner, name, value)
    elif kind is types.FunctionType:
        setattr(owner, name, value)
    elif torch_modules.is_script(owner):
        torch_modules.set_tensors(owner, [(name, value)])
    elif name in _fields(kind) or (own := _own_dictionary(owner)) is None:
        object.__setattr__(owner, name, value)
    else:
        own[name] = value


def delete_attribute(owner: Any, name: str) -> None:
    with suppress(AttributeError, KeyError, TypeError):
        if isinstance(owner, type):
            type.__delattr__(owner, name)
        elif name in _fields(type(owner)) or (own := _own_dictionary(owner)) is None:
            object.__delattr__(owner, name)
        else:
            del own[name]


def set_item(owner: Any, key: Any, value: object) -> None:
    base = _base(type(owner))
    if base is set:
        set.add(owner, key)
    elif issubclass(base, dict) or key < base.__len__(owner):
        base.__setitem__(owner, key, value)
    else:  # The other side has shortened the list.
        base.append(owner, value)


def delete_item(owner: Any, key: Any) -> None:
    base = _base(type(owner))
    if base.__contains__(owner, key):
        (set.remove if base is set else base.__delitem__)(owner, key)


def extend(owner: Any, items: list[Any]) -> None:
    _base(type(owner)).extend(owner, items)


def set_items(owner: Any, items: dict[Any, Any] | list[Any]) -> None:
    base = _base(type(owner))
    base.clear(owner)
    if isinstance(items, list):
        base.extend(owner, items)
    elif base is dict or base is set:
        base.update(owner, items)
    else:
        for key, value in items.items():
            base.__setitem__(owner, key, value)


def rebuild(holder: Any, parts: Parts) -> Any:
    """A holder like this one, with other parts."""
    kind, own = type(holder), parts.attributes
    if isinstance(holder, tuple | frozenset):
        with suppress(TypeError):  # One of torch's named results.
            return _base(kind).__new__(own["__class__"], parts.items)
        return kind(parts.items)
    if kind is types.MethodType:
        return kind(own["__func__"], own["__self__"])
    if kind is functools.partial:
        return kind(own["func"], *own["args"], **own["keywords"])
    return holder
