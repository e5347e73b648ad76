"""Pickling for the user's classes, so that none of the code that made them runs again."""

import abc
import enum
import itertools
import types
from typing import Any

from cloudpickle import cloudpickle

from xla_magic import origins
from xla_magic.integrations.integration import Reduced
from xla_magic.state.pickle import unpickling

_PLAIN_METACLASSES = (type, abc.ABCMeta, enum.EnumMeta)
_ENUMS_OWN = ("_name_", "__objclass__", "_sort_order_", "_inverted_")


def is_rebuilt_exactly(kind: type) -> bool:
    """Say no if a library takes part in making this class, and may keep notes of it elsewhere."""
    metaclass = next(itertools.filterfalse(origins.is_users_definition, type.mro(type(kind))))
    hooked = [
        base
        for base in kind.__mro__[1:-1]
        if "__init_subclass__" in vars(base) and not origins.is_users_definition(base)
    ]
    return (metaclass in _PLAIN_METACLASSES or metaclass.__module__ == "typing") and all(
        base.__module__ == "typing" for base in hooked
    )


def reduce(kind: Any) -> Reduced:
    """Pickle a class without cloudpickle's id, by which two ranks in a process would share it."""
    make, all_arguments, (attributes, slots), *_, fill = cloudpickle._dynamic_class_reduce(kind)
    *arguments, _, extra = all_arguments
    attributes.pop("__slotnames__", None)  # A cache that appears once an instance is pickled.
    members = {}
    if issubclass(kind, enum.Enum):
        arguments[3] = {name: member.value for name, member in kind.__members__.items()}
        for name, member in kind.__members__.items():
            members[name] = {k: v for k, v in vars(member).items() if k not in _ENUMS_OWN}
            attributes.pop(name, None)
        attributes.pop("_hashable_values_", None)
        made: Reduced = make, (*arguments, None, extra)
    elif all(name not in attributes for name in _slots(kind)):
        metaclass, name, bases, first = arguments
        if "__slots__" in vars(kind) and not issubclass(kind, tuple):  # NamedTuple sets its own.
            first = first | {"__slots__": vars(kind)["__slots__"]}
        made = _class, (metaclass, name, bases, first)
    else:
        made = make, (*arguments, None, extra)
    state = fill, attributes, slots, members
    return _quietly, (kind.__bases__, *made), state, None, None, _fill


def _slots(kind: type) -> list[str]:
    slots = vars(kind).get("__slots__", ())
    return [slots] if isinstance(slots, str) else [*slots]


def _quietly(bases: tuple[type, ...], make: Any, arguments: tuple[Any, ...]) -> Any:
    """Make a class without the user's `__init_subclass__`. What that did is sent along."""
    known = unpickling.current().definitions
    hooks = {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in bases
        for ancestor in base.__mro__
        if "__init_subclass__" in vars(ancestor) and known.token_of(ancestor)
    }
    for ancestor in hooks:
        type.__delattr__(ancestor, "__init_subclass__")
    try:
        return make(*arguments)
    finally:
        for ancestor, hook in hooks.items():
            type.__setattr__(ancestor, "__init_subclass__", hook)


def _class(metaclass: Any, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> Any:
    known = unpickling.current().definitions
    library: Any = next(base for base in type.mro(metaclass) if not known.token_of(base))
    if library is metaclass:
        return types.new_class(
            name, bases, {"metaclass": metaclass}, lambda ns: ns.update(attributes)
        )
    kind = library.__new__(metaclass, name, bases, attributes)
    library.__init__(kind, name, bases, attributes)
    return kind


def _fill(kind: Any, state: tuple[Any, dict[str, Any], Any, dict[str, dict[str, Any]]]) -> None:
    fill, attributes, slots, members = state
    fill(kind, (attributes, slots))
    for name, fields in members.items():
        vars(kind[name]).update(fields)
